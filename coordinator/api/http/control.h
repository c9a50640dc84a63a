/* The routes of --enable-weight-updates, which are vLLM's, and SGLang's for a folder.
 * control_read.c turns a request into an operation, and control.c runs it and answers. */
#pragma once

#include "coordinator/api/control/control.h"
#include "coordinator/api/http/exchange.h"

/* Ends with a row whose name is NULL. */
extern const lks_route lks_control_routes[];

/* The state of such an exchange. */
typedef struct {
    lks_control_request request;
    json_t *ids; /* to abort, or NULL */

    /* Once it is submitted. */
    lks_control *control;
    lks_operation *operation; /* until it has ended */
    lks_operation_kind kind;
    int level;
    unsigned memory;
} lks_control_call;

/* Those that read a body are for lks_route.read. */
lks_status lks_route_read_abort(lks_exchange *exchange, json_t *body, lks_error *err);
lks_status lks_route_read_folder(lks_exchange *exchange, json_t *body, lks_error *err);
lks_status lks_route_read_version(lks_exchange *exchange, json_t *body, lks_error *err);
lks_status lks_route_read_group(lks_exchange *exchange, json_t *body, lks_error *err);
lks_status lks_route_read_tensors(lks_exchange *exchange, json_t *body, lks_error *err);
lks_status lks_route_read_finish(lks_exchange *exchange, json_t *body, lks_error *err);

/* Gives the exchange its state. */
lks_control_call *lks_control_call_attach(lks_exchange *exchange, lks_operation_kind kind);

/* Reads the parameters that the request's kind has. `query` may be NULL. On the loop. */
lks_status lks_control_read_query(const char *query, lks_control_request *request, lks_error *err);
