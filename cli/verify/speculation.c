#include "cli/verify/speculation.h"

#include <inttypes.h>
#include <string.h>

enum { SHORT_PROMPT = 64, MEDIUM_PROMPT = 256, BRIEF_TOKENS = 7, CPU_DRAFTS = 2 };

/* For each lks_hits, the lks_speculation.spoil that gives it if the draft is the model itself. */
static const int32_t spoils[LKS_N_HITS] = {[LKS_SOMETIMES] = 3, [LKS_NEVER] = 1};

static bool drafts_itself(const lks_trial *t)
{
    const lks_model_files *model = t->runtime->model;

    return model->draft.dir && strcmp(model->draft.dir, model->dir) == 0;
}

static void speculate(lks_trial *t, bool rejection, size_t longest_prompt)
{
    const lks_speculation *most = &t->runtime->capacity.speculation;

    /* A GPU has graphs for the most drafts, and a CPU pays for each in full. */
    t->speculation = (lks_speculation){
        .tokens = t->runtime->launcher->cuda ? most->tokens : LKS_MIN(most->tokens, CPU_DRAFTS),
        .model = most->model,
        .rejection = rejection,
        .fixed = true,
    };
    t->longest_prompt = longest_prompt;
}

static lks_guesses all_guesses(const lks_trial *t)
{
    lks_guesses sum = {0};

    for (int i = 0; i < t->probes->count; i++) {
        sum.right += t->tallies[i].guesses.right;
        sum.wrong += t->tallies[i].guesses.wrong;
    }
    return sum;
}

/* Gives the guesses of drafts that were meant to be right so often, and whether they were. */
static void note_hits(lks_trial *t, lks_hits hits, lks_guesses g)
{
    t->occurred &= (g.right > 0) == (hits != LKS_NEVER) && (g.wrong > 0) == (hits != LKS_ALWAYS);
    lks_buf_printf(&t->evidence, "%s %" PRIu64 " of %" PRIu64, hits == LKS_ALWAYS ? "" : ",",
                   g.right, g.right + g.wrong);
}

static void note_guesses(lks_trial *t)
{
    const lks_guesses g = all_guesses(t);
    const uint64_t graph_steps = t->runtime->totals.graph_steps;

    t->occurred &= g.right + g.wrong > 0;
    lks_buf_printf(&t->evidence, "; %" PRIu64 " of %" PRIu64 " drafts right", g.right,
                   g.right + g.wrong);
    if (graph_steps > 0)
        lks_buf_printf(&t->evidence, ", %" PRIu64 " steps as graphs", graph_steps);
}

/* A few tokens more than one round's are enough: a plain one, the round, and a round that is cut.
 * If the bits differ it stops there, leaves the answers to be judged, and clears *same. */
static lks_status sweep(lks_trial *t, bool *same, lks_error *err)
{
    const int32_t least = t->probes->quick ? t->speculation.tokens : 1;
    const int32_t last = t->probes->quick ? least : t->runtime->capacity.speculation.tokens;

    *same = true;
    for (int32_t k = least; k <= last && *same; k++) {
        t->speculation.tokens = k;
        t->answers.max_tokens = LKS_MIN(k + 4, t->probes->max_tokens);
        LKS_TRY(lks_traffic_batched(t, err));
        *same = lks_answers_equal(t->probes, t->baseline, &t->answers, &t->evidence);
        lks_buf_truncate(&t->evidence, 0);
    }
    if (*same && least < last)
        lks_buf_printf(&t->evidence, "K = %d to %d", least, last);
    else
        lks_buf_printf(&t->evidence, "K = %d", t->speculation.tokens);
    t->occurred = true;
    return LKS_OK;
}

lks_status lks_match_ngrams(lks_trial *t, lks_error *err)
{
    bool same;

    speculate(t, false, SHORT_PROMPT);
    t->speculation.model = false;
    LKS_TRY(sweep(t, &same, err));
    lks_buf_puts(&t->evidence, "; drafts right:");
    for (lks_hits hits = 0; hits < LKS_N_HITS; hits++)
        note_hits(t, hits, t->tallies[LKS_FIRST_NGRAM_PROBE + hits].guesses);
    return LKS_OK;
}

lks_status lks_match_draft_model(lks_trial *t, lks_error *err)
{
    lks_guesses guesses[LKS_N_HITS] = {0};
    bool same = true;

    speculate(t, false, SHORT_PROMPT);
    if (!drafts_itself(t)) {
        LKS_TRY(sweep(t, &same, err));
        note_guesses(t);
        return LKS_OK;
    }
    for (lks_hits hits = 0; hits < LKS_N_HITS && same; hits++) {
        memset(t->tallies, 0, sizeof t->tallies);
        t->speculation.spoil = spoils[hits];
        LKS_TRY(sweep(t, &same, err));
        guesses[hits] = all_guesses(t);
    }
    lks_buf_puts(&t->evidence, "; drafts right:");
    for (lks_hits hits = 0; hits < LKS_N_HITS; hits++)
        note_hits(t, hits, guesses[hits]);
    return LKS_OK;
}

static lks_status run(lks_trial *t, lks_trial_function *traffic, lks_error *err)
{
    LKS_TRY(traffic(t, err));
    note_guesses(t);
    return LKS_OK;
}

static lks_status run_briefly(lks_trial *t, bool rejection, lks_trial_function *traffic,
                              lks_error *err)
{
    speculate(t, rejection, SHORT_PROMPT);
    t->answers.max_tokens = LKS_MIN(BRIEF_TOKENS, t->probes->max_tokens);
    return run(t, traffic, err);
}

static lks_status match_under_load(lks_trial *t, size_t longest_prompt, lks_trial_function *traffic,
                                   lks_error *err)
{
    speculate(t, false, longest_prompt);
    t->speculation.spoil = drafts_itself(t) ? spoils[LKS_SOMETIMES] : 0;
    return run(t, traffic, err);
}

lks_status lks_match_briefly(lks_trial *t, lks_error *err)
{
    return run_briefly(t, false, lks_traffic_batched, err);
}

lks_status lks_match_in_chunks(lks_trial *t, lks_error *err)
{
    return match_under_load(t, 0, lks_traffic_chunks_and_hits, err);
}

lks_status lks_match_preempted(lks_trial *t, lks_error *err)
{
    return match_under_load(t, MEDIUM_PROMPT, lks_traffic_preempted, err);
}

/* The probes go on from recurrent states that rounds have saved. */
lks_status lks_match_displaced(lks_trial *t, lks_error *err)
{
    return match_under_load(t, 0, lks_traffic_displaced, err);
}

lks_status lks_rejection_baseline(lks_trial *t, lks_error *err)
{
    speculate(t, true, MEDIUM_PROMPT);
    return run(t, lks_traffic_batched, err);
}

lks_status lks_rejection_alone(lks_trial *t, lks_error *err)
{
    return run_briefly(t, true, lks_traffic_alone, err);
}

lks_status lks_rejection_batched(lks_trial *t, lks_error *err)
{
    return run_briefly(t, true, lks_traffic_batched, err);
}

lks_status lks_rejection_preempted(lks_trial *t, lks_error *err)
{
    speculate(t, true, MEDIUM_PROMPT);
    return run(t, lks_traffic_preempted, err);
}
