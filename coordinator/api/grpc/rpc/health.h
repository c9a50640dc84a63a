/* The grpc.health.v1 service. It needs no authorization, as probes send none. The whole server and
 * each of its services have one status, which starts as NOT_SERVING. */
#pragma once

#include "coordinator/api/grpc/rpc/rpc.h"

typedef struct lks_health lks_health;

/* Adds the service. Destroy it after `rpc`. */
lks_health *lks_health_create(lks_rpc *rpc);
void lks_health_destroy(lks_health *health);

void lks_health_set(lks_health *health, bool serving);
