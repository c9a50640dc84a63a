/* Saved states: exact copies of a sequence's recurrent state, in pages of the pool.
 *
 *       take --> pinned --unpin--> idle --evict--> lost
 *                   ^-----pin------'
 *
 * A state is pinned only while a plan is applied. So between plans its pages count as available,
 * whoever refers to it, and the pool evicts it in its turn among the idle pages. The device runs
 * steps in order, so that is safe even while a step in flight has yet to write or read it.
 *
 * A state at the end of a prefix that requests share is *favoured* while it is being written or a
 * sequence holds that prefix: it is evicted only when nothing else is left. */
#pragma once

#include <sys/queue.h>

#include "coordinator/engine/cache/pool.h"

/* The pool owns it. Others only read it. It is freed with no reference and no node left. */
struct lks_saved_state {
    int32_t position; /* it is the state after this many tokens */
    enum { LKS_SAVED_PINNED, LKS_SAVED_IDLE, LKS_SAVED_FAVOURED, LKS_SAVED_LOST } status;
    int32_t references;
    int32_t hits;          /* sequences that have started from it, up to LKS_SHARED_HITS */
    lks_prefix_node *node; /* at whose end the prefix cache has it, or NULL */
    uint64_t idle_since;
    lks_pool *pool;
    TAILQ_ENTRY(lks_saved_state) link; /* among those of its status */
    int32_t pages[];                   /* [state_pages]; others' once it is lost */
};

enum { LKS_SHARED_HITS = 2 }; /* from this many on, its prefix counts as shared */

/* These four accept NULL. */
lks_saved_state *lks_saved_retain(lks_saved_state *state);
void lks_saved_release(lks_saved_state *state);
static inline bool lks_saved_exists(const lks_saved_state *state)
{
    return state && state->status != LKS_SAVED_LOST;
}
/* Makes an idle state the last to be evicted, and unpins a pinned one. */
void lks_saved_touch(lks_saved_state *state);

/* The caller has a reference, and the state exists. */
void lks_saved_pin(lks_saved_state *state);
void lks_saved_count_hits(lks_saved_state *state, int32_t hits);

/* Puts it into the prefix cache, at a node that has its page and no state. */
void lks_saved_store(lks_saved_state *state, lks_prefix_node *node);

/* Makes it lost. Its pages become free. */
void lks_saved_evict(lks_saved_state *state);

/* Makes it lost, and leaves the caller as the holder of its pages. */
void lks_saved_take_over(lks_saved_state *state);
