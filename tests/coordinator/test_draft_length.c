/* The choice of drafts, on a made-up device whose best choice can be worked out. */
#include "coordinator/engine/draft_length.h"
#include "tests/coordinator/fake.h"
#include "tests/unit.h"

enum { MOST = 4, LONGEST_ANSWER = 512 };

typedef struct {
    int decodes;
    double chance;     /* that a draft is right */
    double draft_cost; /* in plain steps */
    double catch_up;   /* the draft model's cost for each plain step that it missed */
    int stalled_step;  /* one that takes 50 times as long, counted from 1 */
} load;

static lks_draft_stats carry_out(lks_draft_stats step, load l, uint64_t *random)
{
    step.seconds = 0.005 * (1 + l.draft_cost * step.drafts);
    for (int i = 0; i < l.decodes; i++) {
        int n = 0;

        while (n < step.drafts && fake_between(random, 0, 999) < 1000 * l.chance)
            n++;
        step.accepted += n;
        step.rejected += n < step.drafts;
        step.emitted += n + 1;
    }
    return step;
}

/* Tokens for each plain step's time. As in the engine, a step is chosen before the last is seen. */
static double speed(lks_draft_length *tuner, load l, int steps)
{
    lks_draft_stats in_flight = {0};
    double tokens = 0, seconds = 0;
    uint64_t random = 1;
    int missed = 0;

    for (int i = 1; i <= steps; i++) {
        lks_draft_stats step = {.decodes = l.decodes};

        step.drafts = lks_draft_length_choose(tuner, &step);
        lks_draft_length_learn(tuner, &in_flight);
        in_flight = carry_out(step, l, &random);
        in_flight.catches_up = step.drafts && missed;
        in_flight.seconds += step.drafts ? 0.005 * l.catch_up * missed : 0;
        missed = step.drafts ? 0 : LKS_MIN(missed + 1, LONGEST_ANSWER);
        tokens += (double)in_flight.emitted / l.decodes;
        seconds += in_flight.seconds;
        in_flight.seconds *= i == l.stalled_step ? 50 : 1;
    }
    return 0.005 * tokens / seconds;
}

static double best_speed(load l)
{
    double best = 1, tokens = 1, all_right = 1;

    for (int k = 1; k <= MOST; k++) {
        all_right *= l.chance;
        tokens += all_right;
        best = LKS_MAX(best, tokens / (1 + l.draft_cost * k));
    }
    return best;
}

static void comes_near_the_best_fixed_choice(void **state)
{
    static const struct {
        const char *name;
        load load;
        int steps;
        double share;
    } cases[] = {
        {"a useless draft", {1, 0, 0.1, 0, 0}, 512, 0.98},
        {"a useless draft, in a batch", {8, 0, 0.1, 0, 0}, 512, 0.98},
        {"a useless and dear draft", {1, 0, 0.6, 0, 0}, 2000, 0.98},
        {"a good draft under heavy load", {256, 0.7, 1.0, 0, 0}, 2000, 0.98},
        {"a good draft that is too dear", {1, 0.6, 0.8, 0, 0}, 2000, 0.97},
        {"a good draft", {1, 0.8, 0.1, 0, 0}, 2000, 0.95},
        {"a middling draft, best at one token", {8, 0.5, 0.3, 0, 0}, 2000, 0.95},
        {"too dear, and dear to catch up", {8, 0.6, 0.8, 0.1, 0}, 20000, 0.98},
        {"a stall among rounds", {1, 0.8, 0.2, 0, 50}, 500, 0.9},
        {"a stall in the first round", {1, 0.8, 0.2, 0, 4}, 500, 0.9},
        {"a stall in the first plain step", {8, 0.4, 0.8, 0, 1}, 500, 0.97},
        {"the largest batch", {LKS_MAX_SEQUENCES, 0.5, 1.0, 0, 0}, 10, 0.99},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_draft_length tuner;

        lks_draft_length_init(&tuner, MOST);

        const double got = speed(&tuner, cases[i].load, cases[i].steps);

        if (got < cases[i].share * best_speed(cases[i].load))
            fail_msg("%s: %.3f, where %.3f is best", cases[i].name, got, best_speed(cases[i].load));
    }
}

static void drafts_again_once_it_pays(void **state)
{
    const load useless = {4, 0, 0.1, 0, 0}, good = {4, 0.8, 0.1, 0, 0};
    lks_draft_length tuner;

    (void)state;
    lks_draft_length_init(&tuner, MOST);
    speed(&tuner, useless, 1000);
    speed(&tuner, good, 400);
    assert_true(speed(&tuner, good, 1000) > 0.95 * best_speed(good));
    assert_true(speed(&tuner, useless, 4000) > 0.97);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(comes_near_the_best_fixed_choice),
        cmocka_unit_test(drafts_again_once_it_pays),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
