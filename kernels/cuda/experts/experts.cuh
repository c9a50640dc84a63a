/* What the kernels of a layer of experts share. kernels/experts.h has the maths.
 *
 *     a GEMM           the router's logits
 *     route.cu         chooses experts, copies each token to a row for each of them, sorted by
 *                      expert, and lists those rows in tiles
 *     grouped GEMMs    up and down, over the tiles
 *     sum.cu           weighs each token's rows, and adds them into leaves
 *
 * A route is one token's choice of one expert, and its number is its place in `ids`. */
#pragma once

#include "kernels/cuda/gemm/gemm.cuh"

namespace lks
{

struct Experts : lks_experts_args {
    int first_expert, tile_tokens, logit_stride;
    bool narrowing; /* see Narrowing */
    int shared_row; /* of `sorted`: the shared expert's leaves, [n_leaves][rows], start there */

    /* The workspace. */
    float *logits;    /* [rows][logit_stride] */
    int32_t *place;   /* [routes]: its row among the sorted ones, or -1 if its expert is not here */
    int32_t *sources; /* the token of each sorted row, for FP8: the sort then copies no x */
    ExpertTile *tiles;
    int *n_tiles;
    void *sorted;    /* [][hidden]: x, until the down product overwrites it with its results */
    void *activated; /* [][width]; the shared expert's too */
    void *fp8_scratch;

    /* An id's place in the stacks, or -1. */
    __device__ __forceinline__ int local(int id) const
    {
        const unsigned index = unsigned(id) - first_expert;

        return index < unsigned(up.experts) ? int(index) : -1;
    }
};

/* Sets `ids` and `weights` from the logits, if there is a router, and then sorts. */
void route_and_sort(Device &d, const Experts &a);

/* Reads what route_and_sort() wrote without waiting for the kernel before it. */
void sum_experts(Device &d, const Experts &a);

} // namespace lks
