/* The residual stream: embedding, the top of the reduction tree, and norms. */
#include "kernels/cuda/block_reduce.cuh"
#include "kernels/cuda/device.cuh"

namespace lks
{
namespace
{

constexpr int THREADS = 256, MAX_NORM_THREADS = 1024, HALF_TREE = LKS_LEAVES / 2;

/* Launch: a block for each row. */
__global__ void __launch_bounds__(THREADS) embed_rows(const lks_embed_args a)
{
    pdl_launch_dependents();
    pdl_wait();

    const int token = a.tokens[blockIdx.x] - a.first_token;
    const int hidden = a.table.k;
    const bool mine = token >= 0 && token < a.table.n;
    for (int c = 8 * threadIdx.x; c < hidden; c += 8 * THREADS)
        half8(a.out, int64_t(blockIdx.x) * hidden + c) =
            mine ? half8(a.table.data, int64_t(token) * hidden + c) : uint4{};
}

/* Eight elements of the root, if all parts start at multiples of STEP. All loads are issued before
 * the first sum. */
template <class T, int STEP = 1>
__device__ __forceinline__ uint4 root(const lks_partials &parts, int64_t index)
{
    constexpr int N = LKS_LEAVES / STEP;
    uint4 node[N] = {};
    bool there[N];

#pragma unroll
    for (int i = 0; i < N; i++) {
        there[i] = parts.at[i * STEP] != nullptr;
        if (there[i])
            node[i] = half8(parts.at[i * STEP], index);
    }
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

template <class T>
__global__ void __launch_bounds__(THREADS) combine_parts(const __grid_constant__ lks_combine_args a)
{
    const int64_t index = 8 * (int64_t(blockIdx.x) * THREADS + threadIdx.x);

    pdl_launch_dependents();
    pdl_wait();
    if (index < a.count)
        half8(a.out, index) = root<T>(a.parts, index);
}

/* Maths:  see lks_add_norm_args. rstd = 1 / sqrt(mean((h - mean)²) + eps).
 * Launch: a block for each row, with a thread for each 8 * CHUNKS columns. The row stays in
 *         registers between the passes.
 * Order:  thread i sums its columns in ascending order: 8i to 8i + 7, then those one block further.
 *         block_reduce joins the threads. The block's size depends on the width alone. */
template <class T, int CHUNKS, int STEP>
__global__ void __launch_bounds__(MAX_NORM_THREADS, STEP == HALF_TREE ? 2 : 1)
    add_norm_rows(const __grid_constant__ lks_add_norm_args a)
{
    const auto each_chunk = [&](auto f) {
#pragma unroll
        for (int i = 0; i < CHUNKS; i++) {
            const int column = 8 * (i * blockDim.x + threadIdx.x);

            if (column < a.hidden)
                f(i, column);
        }
    };
    /* Where registers allow, the norm weights are loaded while the GEMM still runs. */
    constexpr bool ROOMY = CHUNKS == 1 && STEP == 1;
    Float8 h[CHUNKS], norm_weight[CHUNKS];
    const auto load_weight = [&](int i, int column) {
        norm_weight[i] = float8(a.norm_weight, column);
    };
    const float scale = a.first && a.first_scale != 0 ? a.first_scale : 1;
    float sum = 0, squares = 0;

    pdl_launch_dependents();
    if constexpr (ROOMY)
        each_chunk(load_weight);
    else
        each_chunk([&](int, int column) { prefetch_l2(a.norm_weight + column); });
    const int64_t token = a.gather ? a.gather[blockIdx.x] : blockIdx.x, row = token * a.hidden;
    pdl_wait();

    each_chunk([&](int i, int column) {
        if (!a.first)
            h[i] = float8(a.residual, row + column);
        else if (a.position_table)
            h[i] = float8(a.position_table, int64_t(a.positions[token]) * a.hidden + column);
        else
            h[i] = {};
        Float8 branch = unpack<T>(root<T, STEP>(a.parts, row + column));
#pragma unroll
        for (float &x : branch.at)
            x *= scale;
        if (a.bias)
            branch += float8(a.bias, column);
        h[i] += branch;
        if (!a.gather)
            float8(a.residual, row + column) = h[i];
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
#pragma unroll
        for (int j = 0; j < 8; j++)
            h[i].at[j] = h[i].at[j] * rstd * norm_weight[i].at[j];
        if (a.norm_bias)
            h[i] += float8(a.norm_bias, column);
        half8(a.out, int64_t(blockIdx.x) * a.hidden + column) = pack<T>(h[i]);
    });
}

} // namespace

void embed(lks_device *dev, const lks_embed_args *args)
{
    if (device(dev).reads_as_is(args->table, args->dtype))
        device(dev).launch("embed", {args->rows, THREADS}, embed_rows, *args);
}

void combine(lks_device *dev, const lks_combine_args *args)
{
    device(dev).launch("combine", {unsigned(LKS_CEIL_DIV(args->count / 8, THREADS)), THREADS},
                       LKS_FOR_DTYPE(args->dtype, combine_parts<T>), *args);
}

void add_norm(lks_device *dev, const lks_add_norm_args *args)
{
    static_assert(LKS_MAX_HIDDEN <= 2 * 8 * MAX_NORM_THREADS);
    const int chunks = LKS_CEIL_DIV(args->hidden, 8 * MAX_NORM_THREADS);
    const int threads = LKS_ROUND_UP(LKS_CEIL_DIV(args->hidden, 8 * chunks), 32);
    /* Prefill's usual two parts need so few registers that twice the rows fit. */
    bool halves = args->rows > device(dev).multiprocessors;

    for (int i = 0; i < LKS_LEAVES; i++)
        halves &= i % HALF_TREE == 0 || !args->parts.at[i];
    device(dev).launch("add_norm", {args->rows, threads},
                       chunks > 1 ? LKS_FOR_DTYPE(args->dtype, add_norm_rows<T, 2, 1>)
                       : halves   ? LKS_FOR_DTYPE(args->dtype, add_norm_rows<T, 1, HALF_TREE>)
                                  : LKS_FOR_DTYPE(args->dtype, add_norm_rows<T, 1, 1>),
                       *args);
}

} // namespace lks
