/* The masks of the oldest step in flight: the only one whose sequences' tokens are all known. */
#include "base/clock.h"
#include "coordinator/engine/state.h"

void lks_flight_list_masked(lks_flight *flight, const lks_plan *plan, int32_t vocab,
                            lks_masked_runs *masked)
{
    masked->count = 0;
    for (size_t i = 0; i < flight->count; i++) {
        lks_flight_run *run = &flight->items[i];

        if (!run->masked)
            continue;
        if (lks_plan_mask(plan, i))
            run->given_mask = lks_memdup(plan->masks[i], lks_mask_words(vocab) * sizeof(uint32_t));
        LKS_PUSH(masked, run);
        run->mask_number = (int32_t)masked->count;
    }
}

uint64_t lks_engine_oldest_step(const lks_engine *engine)
{
    return engine->load.steps + 1 - (uint64_t)engine->load.in_flight;
}

static const lks_masked_runs *oldest_masked(const lks_engine *engine)
{
    return &engine->masked[lks_engine_oldest_step(engine) % LKS_MAX_IN_FLIGHT];
}

size_t lks_engine_count_masks(const lks_engine *engine)
{
    return engine->load.in_flight > 0 ? oldest_masked(engine)->count : 0;
}

static void apply_constraint(const lks_flight_run *run, uint32_t *mask)
{
    lks_sequence *seq = run->seq;
    const int32_t first = lks_sequence_output_start(seq);
    const int32_t position = run->samples ? seq->length : run->start + run->n_tokens;
    const lks_constraint *constraint = seq->sampling->constraint;
    const double start = lks_now();

    constraint->narrow(constraint, &seq->constraint_state, seq->tokens + first, position - first,
                       mask);
    seq->mask_seconds += (lks_now() - start - seq->mask_seconds) / 8;
}

void lks_engine_fill_mask(lks_engine *engine, size_t index, uint32_t *mask)
{
    const int32_t vocab = engine->config.vocab;
    const size_t words = lks_mask_words(vocab);
    lks_flight_run *run = oldest_masked(engine)->items[index];

    if (run->given_mask)
        memcpy(mask, run->given_mask, words * sizeof *mask);
    else
        memset(mask, 0xff, words * sizeof *mask);
    mask[words - 1] &= UINT32_MAX >> (32 * words - (size_t)vocab);
    if (run->seq->sampling->constraint && !lks_flight_run_skipped(run))
        apply_constraint(run, mask);
    run->allows_nothing = lks_mask_is_empty(mask, words);
}
