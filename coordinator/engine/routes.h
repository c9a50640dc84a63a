/* Routes: the experts that each token took, for the sequences that ask for them.
 *
 * The device keeps none, so a position's routes come from a run that computes it. Equal tokens
 * take equal routes, so any such run will do, and the first to be reported counts. */
#pragma once

#include "coordinator/engine/state.h"

/* Asks the message for the routes of its last run, if the run's sequence may still need them. */
void lks_routes_ask(lks_message *message, lks_flight_run *run);

/* The rows of routes that a run has in its step's report. */
static inline int32_t lks_routes_rows(const lks_flight_run *run)
{
    return run->routed ? run->n_tokens + run->n_drafts : 0;
}

/* What the report of this flight must hold. */
size_t lks_routes_bytes(const lks_engine_config *config, const lks_flight *flight);

/* Gives a result, whose other fields are set, the routes that its sequence has yet to report. */
void lks_routes_take(const lks_flight_run *run, const Lks__Wire__StepDone *done,
                     lks_result *result);
