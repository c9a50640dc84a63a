/* The steps of one group that is ready: first a replay's, and then the engine's. A failure is a
 * fault, for the caller to recover from. */
#pragma once

#include "coordinator/runtime/state.h"

/* For a group that has just become ready: it needs a replay of what the engine holds, if any. */
lks_status lks_runtime_catch_up(lks_runtime *rt, lks_error *err);

/* Unless the runtime is held: starts the replay that is due, or sends the steps that waited. */
lks_status lks_runtime_go_on(lks_runtime *rt, lks_error *err);

void lks_runtime_withhold(lks_runtime *rt, const Lks__Wire__Step *step);

lks_status lks_runtime_send_step(lks_runtime *rt, Lks__Wire__Step step, lks_error *err);

/* Sets *done if this completes a step of the engine's. May keep *report, and then leaves it NULL.
 */
lks_status lks_runtime_take_step_report(lks_runtime *rt, Lks__Wire__Report **report,
                                        Lks__Wire__StepDone **done, lks_error *err);

/* Frees *report, unless it is NULL, and leaves it so. */
void lks_drop_report(Lks__Wire__Report **report);

/* Drops what the runtime has of its present workers. */
void lks_runtime_forget_workers(lks_runtime *rt);

void lks_runtime_forget_source(lks_runtime *rt);

/* Sends the masks that the workers wait for, once the step before theirs has been reported. */
lks_status lks_runtime_send_masks(lks_runtime *rt, lks_error *err);
