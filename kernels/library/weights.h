/* The weights that the GEMMs take: dense, or quantised and packed by lockstep_pack_weight. */
#pragma once

#include "kernels/library/call.h"

/* Checks `layout`, and returns the matrix that lies at `weight`. The caller has checked n and k. */
lks_matrix lks_check_weight(lks_op_call *call, lks_dtype dtype, int64_t n, int64_t k,
                            const void *weight, lockstep_weight_layout layout);
