/* Server reflection, as grpc.reflection.v1 and v1alpha, whose messages are the same. */
#pragma once

#include "coordinator/api/grpc/rpc/rpc.h"

typedef struct lks_reflection lks_reflection;

/* Adds the services. `descriptors` is a packed FileDescriptorSet, whose files import nothing and
 * declare no extension. Destroy the result after `rpc`. */
lks_reflection *lks_reflection_create(lks_rpc *rpc, const void *descriptors, size_t size);
void lks_reflection_destroy(lks_reflection *reflection);
