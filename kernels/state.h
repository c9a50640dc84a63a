/* Recurrent state: where it lies, and where each run of a step reads and writes it.
 *
 * A state is all that a rank's recurrent layers keep of one sequence. It is a string of bytes whose
 * layout is theirs, and it is stored in pages of the KV pool. A table lists those pages. Each page
 * has a block of the state in each of its cache layers:
 *
 *     bytes    [ block 0 | block 1 | block 2 | block 3 | block 4 | ...      with two cache layers
 *     page       table[0]  table[0]  table[1]  table[1]  table[2]
 *     layer      0         1         0         1         0
 *
 * Between steps, a sequence's own state is the one after exactly lks_seq.computed tokens. */
#pragma once

#include "kernels/batch.h"

enum {
    LKS_STATE_TILE = 4096, /* bytes that are contiguous, from any multiple of this */
    LKS_NO_STATE = -1,
};

typedef struct {
    char *memory;
    int64_t layer_stride, page_stride; /* in bytes; multiples of 16 */
    int32_t layers;
    int32_t block_shift;   /* a block has 1 << block_shift bytes, at least LKS_STATE_TILE */
    const int32_t *tables; /* end to end. A state is named by the index of its first entry */
} lks_state_pool;

LKS_ANY_DEVICE char *lks_state_block(const lks_state_pool *pool, int32_t page, uint32_t layer)
{
    return pool->memory + layer * pool->layer_stride + page * pool->page_stride;
}

LKS_ANY_DEVICE char *lks_state_at(const lks_state_pool *pool, int32_t state, int64_t offset)
{
    const uint32_t block = (uint32_t)(offset >> pool->block_shift), layers = (uint32_t)pool->layers;

    return lks_state_block(pool, pool->tables[state + block / layers], block % layers) +
           (offset & (((int64_t)1 << pool->block_shift) - 1));
}

typedef struct {
    int32_t after; /* this many of the run's tokens, from 1 to n_tokens */
    int32_t state;
} lks_state_store;

/* What a recurrent layer does for one run. It starts from the state `load`, goes through the rows
 * from first_row on, and brings its part of each store's state up to date. It writes nowhere else.
 * A store may name `load`. No other run of the call reads or writes what this one writes. */
typedef struct {
    int32_t first_row;
    int32_t n_tokens; /* 0 if the run was dropped: no state is then read or written */
    int32_t position; /* of the first */
    int32_t load;     /* LKS_NO_STATE at a sequence's start, where the state is all zeros */
    int32_t n_stores; /* a decode has one, to `load`; a round that is being verified has none */
    lks_state_store stores[1 + LKS_MAX_STATE_SAVES]; /* `after` never falls, but may repeat */
} lks_state_run;

/* There is a table of `state_pages` entries for each sequence slot, and one for each save of each
 * run of the step. */
enum { LKS_STATE_TABLES_PER_SEQ = 1 + LKS_MAX_STATE_SAVES };

LKS_ANY_DEVICE int32_t lks_own_state(int state_pages, int seq)
{
    return seq * LKS_STATE_TABLES_PER_SEQ * state_pages;
}

LKS_ANY_DEVICE int32_t lks_saved_state(int state_pages, int run, int save)
{
    return (run * LKS_STATE_TABLES_PER_SEQ + 1 + save) * state_pages;
}

/* A round (speculate.h) must not leave a wrong draft in the state. So its forward pass stores
 * nothing for its last drafts + 1 rows, and the layers keep those rows' inputs. After commit they
 * go through the ones that counted once more. */
typedef enum {
    LKS_STATES_RUN,    /* a forward pass */
    LKS_STATES_DRAFT,  /* one of a draft model that only proposes: it stores nothing */
    LKS_STATES_REPLAY, /* after commit, of the rounds: round b's rows start at b * (drafts + 1) */
} lks_states_phase;

/* Fills out[n_runs], from what prepare gave for the same runs. The first `rounds` are rounds. */
typedef struct {
    lks_states_phase phase;
    int n_runs, rounds, drafts;
    int state_pages;
    const lks_seq *seqs;
    const lks_run *runs;
    const int32_t *q_start, *kv_len;
    /* [n_runs][LKS_MAX_STATE_SAVES], rising: the numbers of computed tokens at which to save the
     * state, if the run gets that far. 0 for none. */
    const int32_t *saves;
    lks_state_run *out;
} lks_plan_states_args;

/* Copies the blocks of page from[i] to page to[i], for i < n_pages. No page is in both lists. */
typedef struct {
    lks_state_pool pool;
    int n_pages;
    const int32_t *from, *to;
} lks_copy_states_args;
