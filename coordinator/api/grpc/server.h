/* Lockstep's gRPC server: the lockstep.v1 API, health and reflection. The loop's thread only.
 *
 *     lks_grpc_create    before the model loads: health is NOT_SERVING, the API is UNAVAILABLE
 *     lks_grpc_start     once the server has its runtime
 *     lks_grpc_drain     optional; then wait until lks_grpc_idle
 *     lks_grpc_destroy   before the service, the runtime, the tasks and the loop go */
#pragma once

#include "coordinator/api/server.h"

typedef struct lks_grpc lks_grpc;

/* Listens at the address of --grpc. The caller owns *out, which is NULL on failure. */
lks_status lks_grpc_create(lks_server *server, lks_grpc **out, lks_error *err);

void lks_grpc_start(lks_grpc *grpc);

/* Stands in for lks_service_pump, with a timeout of 0, under an external scheduler. */
lks_status lks_grpc_pump(lks_grpc *grpc, bool *busy, lks_error *err);

/* For the time that the workers are restarted. */
void lks_grpc_set_health(lks_grpc *grpc, bool serving);

/* Health turns to NOT_SERVING. An external scheduler may go on with the sequences that it has. */
void lks_grpc_drain(lks_grpc *grpc);

/* Whether stopping now would cut off no answer. It can turn true by the passing of time alone. */
bool lks_grpc_idle(const lks_grpc *grpc);

/* Open calls end with UNAVAILABLE and `why`, which may be NULL. Accepts NULL. */
void lks_grpc_destroy(lks_grpc *grpc, const char *why);
