#include "coordinator/engine/draft_length.h"

#include "base/macros.h"

enum {
    FREE_ROWS = 128,   /* about what a GPU computes while it reads the weights anyway */
    STALE_STEPS = 512, /* times are then measured afresh, since contexts grow and shrink */
    MEASURE_STEPS = 4, /* more plain steps in a row than this are a pause */
    LEAST_PAUSE = 64,  /* plain steps before drafting is tried again */
};

static const double try_share = 0.01;   /* of the time may be lost to trying */
static const double least_gain = 1.03;  /* below this, a difference may be noise */
static const double decay = 0.98;       /* of the counts of drafts, from one step to the next */
static const double guessed_cost = 0.1; /* of one draft, in plain steps */

/* An optimistic guess, which a few rounds outweigh. */
static void reset_acceptance(lks_draft_length *tuner)
{
    tuner->accepted = 1.5;
    tuner->tried = 2;
}

void lks_draft_length_init(lks_draft_length *tuner, int most_drafts)
{
    *tuner = (lks_draft_length){.most = most_drafts};
    reset_acceptance(tuner);
}

static int size_class(int decodes)
{
    const int shift = LKS_MAX(29 - __builtin_clz((unsigned)decodes), 0);

    return 4 * shift + (decodes >> shift) - 1;
}

/* The time of a step with k drafts, in plain steps. 0 if there are no times to go by. */
static double measured_cost(const lks_draft_length *tuner, int decodes, int k)
{
    const double *seconds = tuner->times[size_class(decodes)].seconds;
    int nearest = 0;

    for (int i = 1; i <= tuner->most; i++)
        if (seconds[i] > 0 && (nearest == 0 || i - k < k - nearest))
            nearest = i;
    if (nearest == 0 || seconds[0] == 0)
        return 0;
    return 1 + LKS_MAX(seconds[nearest] / seconds[0] - 1, 0) * k / nearest;
}

static double cost(const lks_draft_length *tuner, int decodes, int k)
{
    const double measured = measured_cost(tuner, decodes, k);

    if (measured > 0)
        return measured;
    return guessed_cost * k +
           (double)LKS_MAX(decodes * (k + 1), FREE_ROWS) / LKS_MAX(decodes, FREE_ROWS);
}

int lks_draft_length_choose(const lks_draft_length *tuner, const lks_draft_stats *step)
{
    const double chance = tuner->accepted / tuner->tried;
    double tokens = 1, best_gain = least_gain;
    int best = 0;

    if (step->decodes == 0)
        return tuner->last;
    if (!step->prefills && tuner->times[size_class(step->decodes)].seconds[0] == 0)
        return 0;
    /* With no measured time to go by, a pause lasts until the time lost is made up: the draft model
     * has to catch up before each try, so tries are dear. */
    if (tuner->plain_steps > MEASURE_STEPS && tuner->time_lost > 0 &&
        measured_cost(tuner, step->decodes, 1) == 0)
        return 0;
    for (int k = 1; k <= tuner->most; k++) {
        tokens = 1 + chance * tokens;

        const double gain = tokens / cost(tuner, step->decodes, k);

        if (gain > best_gain) {
            best_gain = gain;
            best = k;
        }
    }
    return best;
}

static void learn_time(lks_draft_times *times, const lks_draft_stats *step)
{
    double *seconds = &times->seconds[step->drafts];

    if (++times->steps == STALE_STEPS)
        *times = (lks_draft_times){0};
    /* A disturbance only ever adds time, so a faster step is believed sooner. */
    if (*seconds == 0 || step->seconds < 0.75 * *seconds)
        *seconds = step->seconds;
    else if (step->seconds < *seconds)
        *seconds += (step->seconds - *seconds) / 2;
    else
        *seconds += LKS_MIN(step->seconds - *seconds, *seconds) / 8;
}

void lks_draft_length_learn(lks_draft_length *tuner, const lks_draft_stats *step)
{
    if (step->decodes == 0 || step->emitted == 0)
        return;

    lks_draft_times *times = &tuner->times[size_class(step->decodes)];
    const bool timed = !step->prefills && times->seconds[0] > 0;
    const double spent =
        timed ? step->seconds / times->seconds[0] : cost(tuner, step->decodes, step->drafts);
    const double loss = step->drafts ? spent - (double)step->emitted / step->decodes : -try_share;

    tuner->last = step->drafts;
    tuner->time_lost = LKS_MAX(tuner->time_lost + loss, 0);
    tuner->plain_steps = step->drafts ? 0 : LKS_MIN(tuner->plain_steps + 1, LEAST_PAUSE);
    if (!step->prefills && !step->catches_up)
        learn_time(times, step);
    if (step->accepted + step->rejected > 0) {
        tuner->accepted = decay * tuner->accepted + step->accepted;
        tuner->tried = decay * tuner->tried + step->accepted + step->rejected;
    } else if (tuner->plain_steps == LEAST_PAUSE && tuner->time_lost == 0) {
        reset_acceptance(tuner);
    }
}
