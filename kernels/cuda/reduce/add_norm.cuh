/* The arithmetic of the tree's top and of the norms, which every path between ranks shares. */
#pragma once

#include "kernels/cuda/block_reduce.cuh"
#include "kernels/cuda/fp8.cuh"
#include "kernels/layers.h"

namespace lks
{

constexpr int MAX_NORM_THREADS = 1024;

template <class T>
__device__ __forceinline__ uint2 add_pairs(uint2 a, uint2 b)
{
    return {add_pairs<T>(a.x, b.x), add_pairs<T>(a.y, b.y)};
}

/* The root of the nodes that are there, as lks_partials defines it. V holds 4 or 8 elements. */
template <class T, class V, int N>
__device__ __forceinline__ V join(V (&node)[N], bool (&there)[N])
{
#pragma unroll
    for (int gap = 1; gap < N; gap *= 2) {
#pragma unroll
        for (int i = 0; i < N; i += 2 * gap) {
            if (there[i + gap])
                node[i] = there[i] ? add_pairs<T>(node[i], node[i + gap]) : node[i + gap];
            there[i] |= there[i + gap];
        }
    }
    return node[0];
}

/* A vector of the root from element `index` on, if all parts start at multiples of STEP. All loads
 * are issued before the first sum. */
template <class T, int STEP = 1, class V = uint4>
__device__ __forceinline__ V root(const lks_partials &parts, int64_t index)
{
    constexpr int N = LKS_LEAVES / STEP;
    V node[N] = {};
    bool there[N];

#pragma unroll
    for (int i = 0; i < N; i++) {
        const T *part = static_cast<const T *>(parts.at[i * STEP]);

        there[i] = part != nullptr;
        if (there[i])
            node[i] = *reinterpret_cast<const V *>(part + index);
    }
    return join<T>(node, there);
}

/* The block that norms a row. It decides the order of the sums, so only the width decides it. */
struct NormBlock {
    int chunks, threads;

    explicit NormBlock(int hidden)
        : chunks(LKS_CEIL_DIV(hidden, 8 * MAX_NORM_THREADS)),
          threads(LKS_ROUND_UP(LKS_CEIL_DIV(hidden, 8 * chunks), 32))
    {
        static_assert(LKS_MAX_HIDDEN <= 2 * 8 * MAX_NORM_THREADS);
    }
};

/* Calls f(chunk, column) for each eight columns that this thread of a NormBlock holds. */
template <int CHUNKS, class F>
__device__ __forceinline__ void each_norm_chunk(int hidden, F f)
{
#pragma unroll
    for (int i = 0; i < CHUNKS; i++) {
        const int column = 8 * (i * blockDim.x + threadIdx.x);

        if (column < hidden)
            f(i, column);
    }
}

__device__ __forceinline__ Float8 times(Float8 x, float factor)
{
#pragma unroll
    for (float &value : x.at)
        value *= factor;
    return x;
}

__device__ __forceinline__ Float8 times(Float8 x, const Float8 factors)
{
#pragma unroll
    for (int i = 0; i < 8; i++)
        x.at[i] *= factors.at[i];
    return x;
}

/* Writes a NormBlock's row to a.fp8_out. Two neighbouring threads hold each 16 columns. */
template <class T, int CHUNKS>
__device__ __forceinline__ void store_fp8_row(const lks_add_norm_args &a, unsigned row,
                                              const uint4 (&values)[CHUNKS])
{
    const bool odd = threadIdx.x % 2;
    float top = LKS_FP8_FLOOR;

    each_norm_chunk<CHUNKS>(a.hidden,
                            [&](int i, int) { top = largest(unpack<T>(values[i]), top); });

    const Fp8Rounding rounding = {block_reduce(top, Max())};
    each_norm_chunk<CHUNKS>(a.hidden, [&](int i, int column) {
        const uint2 own = rounding.codes(unpack<T>(values[i]));
        const uint32_t other = __shfl_xor_sync(3u << (threadIdx.x & 30), odd ? own.x : own.y, 1);

        static_cast<uint2 *>(a.fp8_out)[(int64_t(row) * a.hidden + column) / 8] =
            odd ? interleave(other, own.y) : interleave(own.x, other);
    });
    if (threadIdx.x == 0)
        fp8_scales(a.fp8_out, a.rows, a.hidden)[row] = rounding.scale();
}

/* Maths:  see lks_add_norm_args. rstd = 1 / sqrt(mean((h - mean)²) + eps).
 * Launch: a NormBlock for output row `out_row`, with a thread for each 8 * CHUNKS columns. The row
 *         stays in registers between the passes.
 * Order:  thread i sums its columns in ascending order: 8i to 8i + 7, then those one block further.
 *         block_reduce joins the threads.
 *
 * root_at(index) gives eight elements of the root. Nothing that may be in flight is read before
 * wait(). With ROOMY, there are registers to load the norm's weight into before that. */
template <class T, int CHUNKS, bool ROOMY, class Wait, class Root>
__device__ __forceinline__ void add_norm_row(const lks_add_norm_args &a, unsigned out_row,
                                             Wait wait, Root root_at)
{
    const auto each_chunk = [&](auto f) { each_norm_chunk<CHUNKS>(a.hidden, f); };
    Float8 h[CHUNKS], norm_weight[CHUNKS];
    uint4 out[CHUNKS];
    const auto load_weight = [&](int i, int column) {
        norm_weight[i] = float8(a.norm_weight, column);
    };
    const float scale = a.first && a.first_scale != 0 ? a.first_scale : 1;
    float sum = 0, squares = 0;

    if constexpr (ROOMY)
        each_chunk(load_weight);
    else
        each_chunk([&](int, int column) { prefetch_l2(a.norm_weight + column); });
    const int64_t token = a.gather ? a.gather[out_row] : out_row, row = token * a.hidden;
    wait();

    each_chunk([&](int i, int column) {
        if (!a.first)
            h[i] = float8(a.residual, row + column);
        else if (a.position_table)
            h[i] = float8(a.position_table, int64_t(a.positions[token]) * a.hidden + column);
        else
            h[i] = {};
        Float8 branch = times(unpack<T>(root_at(row + column)), scale);
        if (a.bias)
            branch += float8(a.bias, column);
        h[i] += branch;
        if (float *residual = lks_new_residual(&a))
            float8(residual, int64_t(out_row) * a.hidden + column) = h[i];
#pragma unroll
        for (const float x : h[i].at)
            sum += x;
    });
    if constexpr (!ROOMY)
        each_chunk(load_weight);

    const float mean = a.norm == LKS_NORM_LAYER ? block_reduce(sum, Sum()) / a.hidden : 0;
    each_chunk([&](int i, int) {
#pragma unroll
        for (float &x : h[i].at) {
            x -= mean;
            squares = fmaf(x, x, squares);
        }
    });
    const float rstd = rsqrtf(block_reduce(squares, Sum()) / a.hidden + a.eps);
    each_chunk([&](int i, int column) {
        h[i] = times(times(h[i], rstd), norm_weight[i]);
        if (a.norm_bias)
            h[i] += float8(a.norm_bias, column);
        half8(a.out, int64_t(out_row) * a.hidden + column) = out[i] = pack<T>(h[i]);
    });
    if (a.fp8_out)
        store_fp8_row<T>(a, out_row, out);
}

/* The same with an lks_branch_norm. Each of its sums of squares has that order too. */
template <class T, int CHUNKS, class Wait, class Root>
__device__ __forceinline__ void norm_add_norm_row(const lks_add_norm_args &a, unsigned out_row,
                                                  Wait wait, Root root_at)
{
    const lks_branch_norm &n = a.branch_norm;
    const auto each_chunk = [&](auto f) { each_norm_chunk<CHUNKS>(a.hidden, f); };
    Float8 b[CHUNKS], old[CHUNKS], weight[CHUNKS];
    const auto rms_norm = [&](const float *weights) {
        float squares = 0;

        each_chunk([&](int i, int column) {
            weight[i] = float8(weights, column); /* in flight during the sum */
#pragma unroll
            for (const float x : b[i].at)
                squares = fmaf(x, x, squares);
        });
        const float rstd = rsqrtf(block_reduce(squares, Sum()) / a.hidden + a.eps);
        each_chunk([&](int i, int) { b[i] = times(b[i], rstd); });
    };
    const int64_t token = a.gather ? a.gather[out_row] : out_row, row = token * a.hidden;
    const float scalar = n.layer_scalar ? *n.layer_scalar : 1;

    each_chunk([&](int, int column) {
        prefetch_l2(n.weight + column);
        prefetch_l2(a.norm_weight + column);
    });
    wait();

    each_chunk([&](int i, int column) {
        old[i] = float8(a.residual, row + column);
        b[i] = unpack<T>(root_at(row + column));
        if (a.bias)
            b[i] += float8(a.bias, column);
    });
    if (n.inner_weight) {
        rms_norm(n.inner_weight);
        each_chunk([&](int i, int column) {
            b[i] = times(b[i], weight[i]);
            b[i] += unpack<T>(half8(n.sibling, row + column));
        });
    }
    rms_norm(n.weight);
    each_chunk([&](int i, int column) {
        old[i] += times(b[i], weight[i]);
        b[i] = times(old[i], scalar);
        if (float *residual = lks_new_residual(&a))
            float8(residual, int64_t(out_row) * a.hidden + column) = b[i];
    });
    rms_norm(a.norm_weight);
    each_chunk([&](int i, int column) {
        const int64_t at = int64_t(out_row) * a.hidden + column;

        half8(a.out, at) = pack<T>(times(b[i], weight[i]));
#pragma unroll
        for (const lks_extra_norm &extra : n.extra)
            if (extra.out)
                half8(extra.out, at) = pack<T>(times(b[i], float8(extra.weight, column)));
    });
}

} // namespace lks
