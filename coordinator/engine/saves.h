/* Which copies of recurrent states are saved. One costs as much as thousands of tokens' keys and
 * values, so there are few, each where a later sequence is likely to start:
 *
 *     [ system prompt | question       | answer                  ]
 *                     ^            ^  ^                      ^
 *                   shared    prompt  fork                 latest
 *
 * A run saves in passing, wherever in its tokens the position lies. A save takes only pages that
 * the plan leaves available, and they stay so: it never changes what a scheduler may plan. */
#pragma once

#include "coordinator/engine/state.h"

/* Applying, before any run starts: a fork that is not run copies its parent's state for later. */
void lks_saves_for_waiting_forks(lks_engine *engine, const lks_plan *plan);

/* Applying, once the runs have started and hold their pages: orders their saves. */
void lks_saves_order(lks_engine *engine, const lks_plan *plan, lks_flight *flight);

/* Of a run that computed the tokens from `start` to `end`, once those pages are published: puts
 * the states that it saved into the prefix cache. */
void lks_saves_publish(lks_engine *engine, const lks_flight_run *run, int32_t start, int32_t end);
