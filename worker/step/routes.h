/* Brings the routes that a step asks for to the host, and into its report. Every rank has the same
 * ones, so only rank 0 does this. */
#pragma once

#include "base/mem.h"
#include "worker/model/model.h"

typedef struct {
    int first, count;
} lks_row_span;

/* For one step in flight. Zero is ready for use, and reports nothing. */
typedef struct {
    int32_t *pinned; /* laid out as the workspace's routes */
    size_t stride;
    LKS_VEC(lks_row_span) wanted;
    LKS_VEC(uint16_t) packed;
} lks_routes;

/* Does nothing for a model without experts. Free *out whether or not this succeeds. */
lks_status lks_routes_create(const lks_model *model, lks_routes *out, lks_error *err);

/* Call it once the step's forward pass is queued, with the rows that this has, padding included. */
void lks_routes_queue(lks_routes *routes, const lks_model *model, const Lks__Wire__Step *step,
                      int rows);

/* Once the device is done with the step. The bytes are borrowed until the next call. */
ProtobufCBinaryData lks_routes_pack(lks_routes *routes, const lks_config *config);

void lks_routes_free(lks_routes *routes, lks_device *dev);
