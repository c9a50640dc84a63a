/* A sequence's own recurrent state: where it comes from when the sequence takes a slot.
 *
 * Keys and values can be shared up to any token, but a state is right for one position only. So a
 * sequence starts at the latest position for which there is an exact copy, or at 0 from zeros. A
 * fork may thus start before the end of the pages that it shares. It then writes keys and values
 * that are there already, with the same bits. saves.h decides which copies are made. */
#pragma once

#include "coordinator/engine/state.h"

/* Checking. For a run that takes a slot, once it has its prefix: sets its source, and moves its
 * start back to that. */
void lks_recurrent_find_source(const lks_engine *engine, lks_flight_run *run);

/* Whether the sequence's own state is the one after `position` tokens, once its runs are done. */
bool lks_recurrent_is_at(const lks_sequence *seq, int32_t position);

/* Applying, before any page is taken: keeps the runs' sources from eviction. If the pool has no
 * room for both a source and its copy, the first run takes the source's pages for its own. */
void lks_recurrent_pin_sources(lks_engine *engine, const lks_plan *plan, lks_flight *flight);

/* Applying, before any run starts: gives each run that takes a slot its state. */
void lks_recurrent_load(lks_engine *engine, lks_flight *flight);

/* Applying, once the step has all its copies. */
void lks_recurrent_unpin_sources(lks_flight *flight);

/* Makes the cached state near the end of the sequence's prompt the last to be evicted, whoever
 * saved it. The next turn of a chat starts there if the template rewrites the answer. */
void lks_recurrent_touch_prompt_end(lks_engine *engine, const lks_sequence *seq);

/* Gives up the sequence's state and its references to saved ones. Call it before it drops its
 * pages, which are of use only as long as those states are. */
void lks_recurrent_drop(lks_engine *engine, lks_sequence *seq);
