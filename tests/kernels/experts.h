/* A layer of experts on the host, and what it should give. */
#pragma once

#include "tests/kernels/harness.h"

/* A stack of matrices, with its weights as plain numbers too. */
typedef struct {
    lks_matrix on_device;
    matrix decoded, bias;
} expert_stack;

typedef struct {
    lks_dtype dtype;
    int hidden, n_experts, top_k;
    lks_epilogue epilogue;
    float limit;
    bool renormalise;
    matrix router, router_bias, expert_scale;
    expert_stack up, down;
    matrix shared_up, shared_down, shared_gate;
    int shared_unit; /* columns that stay in one leaf */
} expert_layer;

typedef struct {
    int32_t *ids;
    matrix weights;
} routes;

/* Where a leaf starts among the shared expert's columns. */
int shared_leaf_start(const expert_layer *l, int leaf);

/* In float64, from the formulas of kernels/experts.h. */
routes reference_routes(const expert_layer *l, matrix x);
matrix reference_token(const expert_layer *l, matrix x, routes r, int64_t token);

/* To the bit, but for the shared expert's gate: from the subject's dense GEMMs and sums in FP32. */
matrix from_dense_gemms(const expert_layer *l, matrix x, routes r);
