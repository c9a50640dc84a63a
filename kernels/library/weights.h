/* What the GEMMs take: weights, dense or packed by lockstep_pack_weight; leaves; and epilogues. */
#pragma once

#include "kernels/library/call.h"

/* Checks `layout`, and returns the matrix that lies at `weight`. The caller has checked n and k. */
lks_matrix lks_check_weight(lks_op_call *call, lks_dtype dtype, int64_t n, int64_t k,
                            const void *weight, lockstep_weight_layout layout);

void lks_check_leaves(lks_op_call *call, int64_t leaves);

/* Copies the bounds of so many leaves to `out`. */
void lks_check_bounds(lks_op_call *call, const int64_t *bounds, int64_t leaves, int *out);

/* For a LOCKSTEP_OUTPUT_* that the caller has checked. */
lks_epilogue lks_epilogue_of(int64_t output);
