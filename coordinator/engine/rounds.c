/* Decides which runs of a step are rounds of speculation, and what the draft model computes.
 *
 * A round is a run that drafts tokens and verifies them. How many it accepts is not known until it
 * is reported, so `computed` counts one token for it, and the sequence holds pages for all of its
 * drafts. For the same reason the draft model's position is kept as a lag behind `computed`: the
 * device can resolve that before the host can.
 *
 * The draft model samples a round's last draft and does not compute its KV. So it is one token
 * behind after a round that accepts every draft, and level after any other. The engine always takes
 * the lag to be 1, which at worst computes one token's KV twice, with the same bits. */
#include "coordinator/engine/state.h"

/* A request's first token is not held up for drafts. Nor has a masked run any: their masks would
 * depend on tokens that only the device knows. */
static bool can_be_round(const lks_flight_run *run)
{
    return run->samples && !run->masked && run->start + run->n_tokens > run->seq->prompt_length;
}

lks_draft_stats lks_rounds_choose(const lks_engine *engine, lks_flight_run *runs, size_t n_runs)
{
    const lks_speculation *speculation = &engine->config.speculation;
    lks_draft_stats step = {.drafts = speculation->tokens};
    bool masks = false, all_masked = true;

    if (speculation->tokens == 0)
        return step;
    for (const lks_flight_run *run = runs; run < runs + n_runs; run++) {
        step.decodes += can_be_round(run);
        step.prefills |= run->n_tokens > can_be_round(run);
        masks |= run->masked;
        all_masked &= run->masked || run->n_tokens == 0;
    }
    if (!speculation->rejection && masks && all_masked)
        step.drafts = 0; /* The draft model need not keep up. */
    else if (!speculation->rejection && !speculation->fixed)
        step.drafts = lks_draft_length_choose(&engine->draft_length, &step);
    for (lks_flight_run *run = runs; run < runs + n_runs; run++)
        run->n_drafts = can_be_round(run) ? step.drafts : 0;
    return step;
}

/* Shortens the lag of a draft model that would have to start behind group 0's sliding window. It
 * then reads stale pages in place of the freed ones, which makes its drafts worse and changes no
 * output. It also skips the shared pages: two sequences could write unequal values to one at the
 * same time, and the ranks would then disagree on the drafts. */
static void skip_lost_pages(const lks_engine *engine, lks_sequence *seq)
{
    int32_t first = seq->held.behind[0];

    if (lks_pages_behind(seq->config, 0, seq->computed - seq->draft_lag + 1) >= first)
        return;
    for (int32_t i = first; i < seq->held.length; i++)
        if (lks_pool_holders(engine->pool, seq->tables[0][i]) > 1)
            first = i + 1;
    seq->draft_lag = LKS_MIN(seq->draft_lag, seq->computed - first * seq->config->page_size);
}

bool lks_rounds_plan_model(const lks_engine *engine, lks_flight *flight)
{
    const lks_engine_config *config = &engine->config;
    int32_t spare = config->max_step_tokens + LKS_MIN(config->max_seqs, config->max_step_tokens);
    lks_flight_run *const end = flight->items + flight->count;
    bool catches_up = false;

    for (lks_flight_run *run = flight->items; run < end; run++) {
        if (run->n_tokens == 0)
            continue;
        skip_lost_pages(engine, run->seq);
        run->draft_lag = run->seq->draft_lag;
        run->draft_tokens = LKS_MIN(run->draft_lag, 1) + run->n_tokens;
        spare -= run->draft_tokens;
    }
    for (lks_flight_run *run = flight->items; run < end; run++) {
        const int32_t missing = run->draft_lag + run->n_tokens - run->draft_tokens;
        const int32_t more = LKS_MIN(missing, spare);

        run->draft_tokens += more;
        spare -= more;
        catches_up |= missing > 0;
        if (more < missing)
            run->n_drafts = 0;
    }
    return catches_up;
}
