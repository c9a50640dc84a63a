/* The residual stream: embedding, the top of the reduction tree, norms and the logits' cap. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/reduce/add_norm.cuh"

namespace lks
{
namespace
{

constexpr int THREADS = 256, HALF_TREE = LKS_LEAVES / 2, CAPS_PER_THREAD = 8;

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

template <class T>
__global__ void __launch_bounds__(THREADS) combine_parts(const __grid_constant__ lks_combine_args a)
{
    const int64_t index = 8 * (int64_t(blockIdx.x) * THREADS + threadIdx.x);

    pdl_launch_dependents();
    pdl_wait();
    if (index < a.count)
        half8(a.out, index) = root<T>(a.parts, index);
}

/* A count of blocks would say the same, but no one count suits every chip. */
#if CUDART_VERSION >= 12040
#define LKS_MOST_REGISTERS(count) __maxnreg__(count)
#else
#define LKS_MOST_REGISTERS(count) __launch_bounds__(MAX_NORM_THREADS)
#endif

/* Launch: a block for each row. With 56 registers, it fits beside a GEMM of two warpgroups. */
template <class T, int CHUNKS, int STEP>
__global__ void LKS_MOST_REGISTERS(STEP == HALF_TREE ? 32
                                   : CHUNKS == 1     ? 56
                                                     : 64)
    add_norm_rows(const __grid_constant__ lks_add_norm_args a)
{
    constexpr bool ROOMY = CHUNKS == 1 && STEP == 1;

    pdl_launch_dependents();
    add_norm_row<T, CHUNKS, ROOMY>(
        a, blockIdx.x, [] { pdl_wait(); },
        [&](int64_t index) { return root<T, STEP>(a.parts, index); });
}

template <class T, int CHUNKS>
__global__ void __launch_bounds__(MAX_NORM_THREADS, 1)
    norm_add_norm_rows(const __grid_constant__ lks_add_norm_args a)
{
    pdl_launch_dependents();
    norm_add_norm_row<T, CHUNKS>(
        a, blockIdx.x, [] { pdl_wait(); }, [&](int64_t index) { return root<T>(a.parts, index); });
}

/* Launch: a row of blocks for each row. */
__global__ void __launch_bounds__(THREADS) cap_rows(const lks_soft_cap_args a)
{
    float *row = a.x + blockIdx.x * a.stride, x[CAPS_PER_THREAD];
    const int first = blockIdx.y * CAPS_PER_THREAD * THREADS + threadIdx.x;

    pdl_launch_dependents();
    pdl_wait();
#pragma unroll
    for (int i = 0; i < CAPS_PER_THREAD; i++)
        x[i] = first + i * THREADS < a.columns ? row[first + i * THREADS] : 0;
#pragma unroll
    for (int i = 0; i < CAPS_PER_THREAD; i++)
        if (first + i * THREADS < a.columns)
            row[first + i * THREADS] = a.cap * tanhf(x[i] / a.cap);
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
    const NormBlock block(args->hidden);

    if (args->branch_norm.weight)
        return device(dev).launch("add_norm", {args->rows, block.threads},
                                  block.chunks > 1
                                      ? LKS_FOR_DTYPE(args->dtype, norm_add_norm_rows<T, 2>)
                                      : LKS_FOR_DTYPE(args->dtype, norm_add_norm_rows<T, 1>),
                                  *args);

    /* Prefill's usual two parts need so few registers that twice the rows fit. */
    bool halves = args->rows > device(dev).multiprocessors;

    for (int i = 0; i < LKS_LEAVES; i++)
        halves &= i % HALF_TREE == 0 || !args->parts.at[i];
    device(dev).launch("add_norm", {args->rows, block.threads},
                       block.chunks > 1 ? LKS_FOR_DTYPE(args->dtype, add_norm_rows<T, 2, 1>)
                       : halves         ? LKS_FOR_DTYPE(args->dtype, add_norm_rows<T, 1, HALF_TREE>)
                                        : LKS_FOR_DTYPE(args->dtype, add_norm_rows<T, 1, 1>),
                       *args);
}

void soft_cap(lks_device *dev, const lks_soft_cap_args *args)
{
    const dim3 blocks(args->rows, LKS_CEIL_DIV(args->columns, CAPS_PER_THREAD * THREADS));

    device(dev).launch("soft_cap", {blocks, THREADS}, cap_rows, *args);
}

} // namespace lks
