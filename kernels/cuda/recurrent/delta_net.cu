/* The gated delta net. A step of decodes, or of rounds of drafts, is one launch of step.cuh. One
 * with longer runs has scan.cu before that, and `finish` after it. */
#include "kernels/cuda/recurrent/step.cuh"

namespace lks
{
namespace delta
{
namespace
{

/* Up to so many items for each multiprocessor, running beside the GEMMs gains more than TMA. */
constexpr int MOST_DIRECT_ITEMS = 2;

/* States go straight to the registers. The block is then small enough to run beside a GEMM's: it
 * loads its first state while the GEMM before it ends, and the next loads weights meanwhile. */
struct Direct {
    static constexpr int AHEAD = 1;
    static constexpr bool BESIDE_GEMM = true;

    __device__ __forceinline__ void prefetch(const char *tile, int bytes) const
    {
#pragma unroll 1
        for (int i = 0; i < in_own_tile(bytes); i += 128)
            prefetch_l2(tile + i);
    }

    __device__ __forceinline__ void fetch(unsigned, const char *, int) const
    {
    }

    __device__ __forceinline__ const FoundItem &wait(unsigned, const FoundItem &item) const
    {
        return item;
    }

    static __device__ __forceinline__ void read(Column &column, const float *from)
    {
        column.load(from);
    }
};

static_assert(sizeof(Shared<Direct>) <= 2048, "what a GEMM's block leaves");

/* So few registers leave room for a GEMM's block. CUDA 12.3 cannot ask for that. */
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12040
#define LKS_STEP_BOUNDS __maxnreg__(104)
#else
#define LKS_STEP_BOUNDS __launch_bounds__(STEP_THREADS)
#endif

template <class T>
__global__ void LKS_STEP_BOUNDS direct_step(const __grid_constant__ lks_delta_net_args a)
{
    __shared__ Shared<Direct> s;

    run_step<T>(a, s, Direct());
}

constexpr int FINISH_WARPS = 8;

/* What the scan leaves of a long run's stores: the history and an empty log. A warp takes a part.
 */
__device__ __forceinline__ void finish_run(const lks_delta_net_args &a, int index, int head)
{
    const lks_state_run &run = a.runs[index];
    const int part = threadIdx.x / 32, own = own_channels();

    if (run.n_tokens <= SHORT_RUN || part >= LKS_DELTA_PARTS)
        return;

    const int channel = lks_delta_channel(&a, head, part) + own;
    Window old = {}; /* A store may overwrite it. */
#pragma unroll
    for (int row = 1; row < HISTORY && run.load != LKS_NO_STATE; row++)
        old.rows[row] = history_of(Head{a, run.load, head}, part, row, own);
#pragma unroll 1
    for (int i = 0; i < run.n_stores; i++) {
        const Head target = {a, run.stores[i].state, head};
        Window window;

#pragma unroll
        for (int row = 0; row < HISTORY; row++) {
            const int t = run.stores[i].after - HISTORY + row;

            window.rows[row] = t >= 0    ? half4(row_of(a, a.x, run.first_row + t), channel)
                               : t == -1 ? old.rows[2]
                                         : old.rows[1];
        }
        window.store(target, part, own);
        if (threadIdx.x == 0)
            header_of(target).first = lks_delta_log_slot(run.position + run.stores[i].after, head);
    }
    keep_rows(a, run, index, head, part);
}

/* In place. A warp takes a head at a time. */
template <class T>
__device__ __forceinline__ void norm_row(const lks_delta_net_args &a, int row)
{
    const Float4 weight = float4_at(a.norm_weight, own_channels());
    const uint16_t *z = row_of(a, a.z, row);
    uint16_t *out = static_cast<uint16_t *>(a.out) + int64_t(row) * a.value_heads * DIM;

    for (int i = threadIdx.x * 4; i < a.value_heads * DIM; i += FINISH_WARPS * DIM)
        half4(out, i) = gated_norm<T>(a, weight, half4(out, i), half4(z, i));
}

/* Launch: a block for each value head of each run, and then one for each row of `out`. */
template <class T>
__global__ void __launch_bounds__(32 * FINISH_WARPS)
    finish(const __grid_constant__ lks_delta_net_args a)
{
    const int row = blockIdx.x - a.n_runs * a.value_heads;

    pdl_launch_dependents();
    pdl_wait();
    if (row < 0)
        finish_run(a, blockIdx.x / a.value_heads, blockIdx.x % a.value_heads);
    else
        norm_row<T>(a, row);
}

} // namespace
} // namespace delta

void delta_net(lks_device *dev, const lks_delta_net_args *args)
{
    Device &d = device(dev);
    const bool scans = args->longest_run > delta::SHORT_RUN;
    const int items = args->n_runs * args->value_heads;

    if (!items)
        return;
    if (scans)
        delta::launch_scan(d, *args);
    if (d.hopper && items > delta::MOST_DIRECT_ITEMS * d.multiprocessors)
        delta::launch_staged_step(d, *args);
    else
        d.launch("delta_net", {delta::step_blocks(d, *args), delta::STEP_THREADS},
                 LKS_FOR_DTYPE(args->dtype, delta::direct_step<T>), *args);
    if (scans)
        d.launch("delta_net's end",
                 {items + (args->out ? args->rows : 0), 32 * delta::FINISH_WARPS},
                 LKS_FOR_DTYPE(args->dtype, delta::finish<T>), *args);
}

} // namespace lks
