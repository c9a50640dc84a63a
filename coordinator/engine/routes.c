#include "coordinator/engine/routes.h"

#include <assert.h>

void lks_routes_ask(lks_message *message, lks_flight_run *run)
{
    const lks_sequence *seq = run->seq;

    /* Drafts that are accepted, in flight or in this run, would take it further. */
    run->routed = seq->sampling->routed_experts && seq->computed + seq->drafts > seq->next_route;
    run->first_route_row = message->route_rows;
    if (run->routed)
        lks_message_routes(message, lks_routes_rows(run));
}

size_t lks_routes_bytes(const lks_engine_config *config, const lks_flight *flight)
{
    size_t rows = 0;

    for (size_t i = 0; i < flight->count; i++)
        rows += (size_t)lks_routes_rows(&flight->items[i]);
    return rows * lks_route_bytes(config);
}

void lks_routes_take(const lks_flight_run *run, const Lks__Wire__StepDone *done, lks_result *result)
{
    lks_sequence *seq = run->seq;
    const int32_t start = result->computed - result->n_computed;

    if (result->computed <= seq->next_route)
        return;
    assert(run->routed && start <= seq->next_route);

    const size_t row = (size_t)(run->first_route_row + seq->next_route - start);
    result->routes = (const void *)(done->routes.data + row * lks_route_bytes(seq->config));
    result->first_route = seq->next_route;
    result->n_routes = result->computed - seq->next_route;
    seq->next_route = result->computed;
}
