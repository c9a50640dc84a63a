#include "worker/step/upload.h"

#include <string.h>

#include "base/mem.h"

enum {
    SEGMENT_WORDS = sizeof(lks_segment) / sizeof(int32_t),
    RUN_WORDS = sizeof(lks_run) / sizeof(int32_t),
    LONGEST_SEGMENT = 4096, /* one block of a GPU copies a segment */
    STRIDE = 1 << 20,       /* the workspace is addressed as rows of this many words */
};

/* Words fill the staging buffer from the front, and segments from the back until they are sent. */
typedef struct {
    lks_device *dev;
    const lks_workspace *space;
    int32_t *staging;
    size_t capacity, run_words, used;
    size_t n_segments;
    lks_status status;
    lks_error *err;
} packer;

static size_t segments_start(const packer *p)
{
    return p->capacity - p->n_segments * SEGMENT_WORDS;
}

static void send(packer *p)
{
    const size_t start = LKS_ROUND_UP(p->used, SEGMENT_WORDS);
    const size_t words = p->n_segments * SEGMENT_WORDS;
    int32_t *inbox = p->space->inbox;

    memmove(p->staging + start, p->staging + segments_start(p), words * sizeof(int32_t));
    p->dev->k->copy(p->dev, inbox, p->staging, (start + words) * sizeof(int32_t));
    if (p->n_segments)
        p->dev->k->scatter(p->dev, &(lks_scatter_args){.n_segments = (int)p->n_segments,
                                                       .segments = (lks_segment *)(inbox + start),
                                                       .ragged = inbox,
                                                       .table = (int32_t *)p->space->memory,
                                                       .stride = STRIDE});
    p->used = p->run_words;
    p->n_segments = 0;
}

/* Has `bytes` of host memory written to `to`, which is in the state. */
static void put(packer *p, const void *to, const void *from, size_t bytes)
{
    const size_t first = ((const char *)to - p->space->memory) / sizeof(int32_t);
    const size_t words = bytes / sizeof(int32_t);

    for (size_t done = 0; done < words; done += LONGEST_SEGMENT) {
        const size_t count = LKS_MIN(LONGEST_SEGMENT, words - done), at = first + done;

        if (LKS_ROUND_UP(p->used + count, SEGMENT_WORDS) + SEGMENT_WORDS > segments_start(p)) {
            send(p);
            p->status = p->dev->k->sync(p->dev, p->err);
        }

        const lks_segment segment = {(int32_t)(at / STRIDE), (int32_t)(at % STRIDE),
                                     (int32_t)p->used, (int32_t)count};
        memcpy(p->staging + p->used, (const int32_t *)from + done, count * sizeof(int32_t));
        p->used += count;
        p->n_segments++;
        memcpy(p->staging + segments_start(p), &segment, sizeof segment);
    }
}

static lks_seq seq_of(const Lks__Wire__Admit *admit)
{
    lks_seq seq = {
        .length = (int32_t)admit->n_tokens,
        .computed = (int32_t)admit->computed,
        .finish = LKS_RUNNING,
        .prompt_length = (int32_t)admit->prompt_length,
        .min_length = (int32_t)LKS_MIN(admit->min_length, INT32_MAX),
        .max_length = (int32_t)admit->max_length,
        .seed_low = (uint32_t)admit->seed,
        .seed_high = (uint32_t)(admit->seed >> 32),
        .choice = admit->choice,
        .n_top = admit->n_top,
        .n_prompt_top = admit->n_prompt_top,
        .listed = admit->n_listed_tops > 0,
        .processed = admit->processed != 0,
        .n_bias = (int32_t)admit->n_bias_tokens,
        .n_stop = (int32_t)admit->n_stop,
        .n_masked = (int32_t)admit->n_stop_ids,
    };

    memcpy(&seq.params, admit->params.data, sizeof seq.params);
    for (size_t i = 0; i < admit->n_stop_ids; i++)
        seq.stop_ids[i] = admit->stop_ids[i];
    return seq;
}

static void put_admit(packer *p, const lks_setup *setup, const Lks__Wire__Admit *admit)
{
    const lks_batch_state *state = &p->space->step.state;
    const lks_seq seq = seq_of(admit);
    const size_t slot = admit->slot;
    lks_logit_bias bias[LKS_MAX_LOGIT_BIAS];

    for (size_t i = 0; i < admit->n_bias_tokens; i++)
        bias[i] = (lks_logit_bias){admit->bias_tokens[i], admit->bias_values[i]};
    put(p, state->seqs + slot, &seq, sizeof seq);
    put(p, state->tokens + slot * state->max_len, admit->tokens, admit->n_tokens * sizeof(int32_t));
    put(p, state->logit_bias + slot * LKS_MAX_LOGIT_BIAS, bias,
        admit->n_bias_tokens * sizeof *bias);
    if (admit->n_state_pages)
        put(p, p->space->state_tables + lks_own_state((int)admit->n_state_pages, (int)slot),
            admit->state_pages, admit->n_state_pages * sizeof(int32_t));
    put(p, p->space->listed_tops + slot * setup->max_top, admit->listed_tops,
        admit->n_listed_tops * sizeof(int32_t));
}

static void put_pages(packer *p, const Lks__Wire__Step *step)
{
    const lks_batch_state *state = &p->space->step.state;

    for (size_t i = 0, next = 0; i < step->n_page_slots; next += step->page_counts[i++]) {
        const int32_t *table =
            lks_page_table(state, (int)step->page_slots[i], (int)lks_page_group(step, i));

        if (step->page_counts[i])
            put(p, table + step->page_firsts[i], step->pages + next,
                step->page_counts[i] * sizeof(int32_t));
    }
}

static void put_states(packer *p, const Lks__Wire__Step *step, int state_pages)
{
    const lks_workspace *space = p->space;
    const size_t n_positions = step->n_run_slots * LKS_MAX_STATE_SAVES;
    uint32_t *positions = lks_alloc(n_positions + 1, sizeof *positions);
    int save = 0;

    for (size_t i = 0; i < step->n_save_runs; i++) {
        const int run = (int)step->save_runs[i];

        save = i > 0 && step->save_runs[i - 1] == step->save_runs[i] ? save + 1 : 0;
        positions[run * LKS_MAX_STATE_SAVES + save] = step->save_positions[i];
        put(p, space->state_tables + lks_saved_state(state_pages, run, save),
            step->save_pages + i * state_pages, state_pages * sizeof(int32_t));
    }
    put(p, space->state_saves, positions, n_positions * sizeof *positions);
    put(p, space->state_from, step->state_from, step->n_state_from * sizeof(int32_t));
    put(p, space->state_to, step->state_to, step->n_state_to * sizeof(int32_t));
    free(positions);
}

/* Run i as the target sees it, in list 0, or as pass `list` - 1 of the draft model does. */
static lks_run run_of(const Lks__Wire__Step *step, int list, size_t i)
{
    const int32_t seq = (int32_t)step->run_slots[i], tokens = (int32_t)step->run_tokens[i];
    const int32_t drafts = i < step->rounds ? (int32_t)step->drafts : 0;

    if (list == 0)
        return (lks_run){seq, tokens + drafts, (int32_t)step->run_logits[i] + drafts, 0};
    if (step->draft_follows)
        return (lks_run){seq, tokens + list - 1, 1, 0};
    if (list == 1)
        return (lks_run){seq, (int32_t)step->draft_tokens[i], drafts > 0,
                         -(int32_t)step->draft_lags[i]};
    return (lks_run){seq, 1, 1, tokens + list - 2};
}

lks_status lks_upload(lks_device *dev, const lks_setup *setup, const lks_workspace *space,
                      const Lks__Wire__Step *step, int n_runs, int32_t *staging, lks_error *err)
{
    const lks_drafting drafting = lks_drafting_of(step);
    const int lists = 1 + lks_draft_passes(&drafting);
    const size_t run_words = (size_t)lists * n_runs * RUN_WORDS;
    packer p = {dev, space, staging, lks_upload_words(setup), run_words, run_words, 0, LKS_OK, err};
    lks_run *run = (lks_run *)staging;

    for (int list = 0; list < lists; list++) {
        for (size_t i = 0; i < (size_t)n_runs; i++, run++) {
            *run = run_of(step, list, i < step->n_run_slots ? i : 0);
            if (i >= step->n_run_slots)
                run->seq = -1;
        }
    }
    for (size_t i = 0; i < step->n_admits; i++)
        put_admit(&p, setup, step->admits[i]);
    put_pages(&p, step);
    if (setup->state_pages)
        put_states(&p, step, setup->state_pages);
    send(&p);
    return p.status;
}
