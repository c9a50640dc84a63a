/* The parts of state.h's kernels that both back ends share. */
#pragma once

#include <stdbool.h>

#include "kernels/state.h"

/* Stores the saves among the `kept` tokens from position `start`, and then the sequence's state. */
LKS_ANY_DEVICE void lks_plan_stores(const lks_plan_states_args *a, int b, int start, int kept)
{
    lks_state_run *out = &a->out[b];

    for (int i = 0; i < LKS_MAX_STATE_SAVES; i++) {
        const int after = a->saves[b * LKS_MAX_STATE_SAVES + i] - start;

        if (after > 0 && after <= kept) {
            out->stores[out->n_stores].after = after;
            out->stores[out->n_stores++].state = lks_saved_state(a->state_pages, b, i);
        }
    }
    if (kept > 0) {
        out->stores[out->n_stores].after = kept;
        out->stores[out->n_stores++].state = lks_own_state(a->state_pages, a->runs[b].seq);
    }
}

LKS_ANY_DEVICE void lks_plan_state_run(const lks_plan_states_args *a, int b)
{
    const bool replays = a->phase == LKS_STATES_REPLAY;
    const int tail = b < a->rounds ? a->drafts + 1 : 0;
    const lks_run run = a->runs[b];
    lks_state_run *out = &a->out[b];

    out->first_row = replays ? b * tail : a->q_start[b];
    out->n_tokens = out->position = out->n_stores = 0;
    out->load = LKS_NO_STATE;
    if (a->kv_len[b] == 0)
        return;

    const int start = a->kv_len[b] - (replays ? tail : run.n_tokens);

    out->n_tokens = replays ? a->seqs[run.seq].computed - start : run.n_tokens;
    out->position = start;
    if (start > 0)
        out->load = lks_own_state(a->state_pages, run.seq);
    if (a->phase != LKS_STATES_DRAFT)
        lks_plan_stores(a, b, start, out->n_tokens - (replays ? 0 : tail));
}
