/* How long the runtime waits for its workers, and the descriptor that wakes an event loop. */
#pragma once

#include "coordinator/runtime/state.h"

lks_status lks_runtime_open_events(lks_runtime *rt, lks_error *err);

/* Whether the group's descriptor wakes the event loop. It does from the start. */
bool lks_runtime_watch_group(lks_runtime *rt);
void lks_runtime_ignore_group(lks_runtime *rt);

/* The seconds that the group's present stage, or a step, may take; 0 for no limit. */
int lks_runtime_time_limit(const lks_runtime *rt);

/* Gives the workers lks_runtime_time_limit from now, if anything is due from them. */
void lks_runtime_reset_deadline(lks_runtime *rt);

/* Has the event loop woken by the deadline. */
void lks_runtime_arm_timer(struct lks_runtime_state *s);

int lks_runtime_cut_to_deadline(const lks_attempt *a, int timeout_ms);
