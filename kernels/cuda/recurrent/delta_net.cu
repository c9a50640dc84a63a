/* The gated delta net. A step of decodes, or of rounds of drafts, is one launch, which reads and
 * writes each state once. A step with longer runs has scan.cu before it and the gated norm after.
 */
#include "kernels/cuda/recurrent/delta_net.cuh"

namespace lks
{
namespace delta
{
namespace
{

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr int COLUMNS = DIM / (WARPS * WARP_COLUMNS); /* of a lane */

/* Beside its columns of S, a warp may have a task. The first three convolve q, k and v. */
enum { GATES = LKS_DELTA_PARTS, NORM };

static_assert(NORM < WARPS && LKS_STATE_TILE % (2 * WARP_COLUMNS * DIM * sizeof(float)) == 0);

/* One token, which is little enough for a block to wait beside a GEMM's. */
template <class T>
struct alignas(16) Shared {
    float mixed[LKS_DELTA_PARTS][DIM];
    T o[DIM];
    float decay, beta;
};

/* A lane's columns come in pairs that share a tile of the state. */
__device__ __forceinline__ int own_column(int c)
{
    return (threadIdx.x / 32 * COLUMNS + c) * WARP_COLUMNS + threadIdx.x % WARP_COLUMNS;
}

template <class F>
__device__ __forceinline__ void for_columns(const lks_delta_net_args &a, int32_t state, int head,
                                            F f)
{
#pragma unroll
    for (int c = 0; c < COLUMNS; c += 2) {
        float *first = column_in(a, state, head, own_column(c));

        f(c, first);
        f(c + 1, first + WARP_COLUMNS * DIM);
    }
}

/* Of the warp's part. */
__device__ __forceinline__ void store_history(const lks_delta_net_args &a, int32_t state, int head,
                                              const Window &history)
{
#pragma unroll
    for (int row = 0; row < HISTORY; row++)
        half4(history_in(a, state, head, threadIdx.x / 32, row), threadIdx.x % 32 * 4) =
            history.rows[row];
}

/* For a long run. `old` is the history that it began with, which a store may overwrite. */
__device__ __forceinline__ void
store_histories(const lks_delta_net_args &a, const lks_state_run &run, int head, const Window &old)
{
    const int channel = lks_delta_channel(&a, head, threadIdx.x / 32) + threadIdx.x % 32 * 4;

    for (int i = 0; i < run.n_stores; i++) {
        const lks_state_store store = run.stores[i];
        Window history;

#pragma unroll
        for (int row = 0; row < HISTORY; row++) {
            const int t = store.after - HISTORY + row;

            history.rows[row] = t >= 0    ? half4(row_of(a, a.x, run.first_row + t), channel)
                                : t == -1 ? old.rows[2]
                                          : old.rows[1];
        }
        store_history(a, store.state, head, history);
    }
}

/* The run's blocks share the work. */
__device__ void keep_rows(const lks_delta_net_args &a, const lks_state_run &run, int index,
                          int head)
{
    const lks_delta_keep &keep = a.keep;
    const int first = run.first_row + run.n_tokens - keep.rows, size = keep.rows * keep.columns;

    for (int i = 8 * (head * THREADS + threadIdx.x); i < size; i += 8 * THREADS * a.value_heads)
        half8(keep.out, int64_t(index) * size + i) =
            half8(row_of(a, a.x, first + i / keep.columns), i % keep.columns);
}

/* What a warp's task takes from a row: four channels, or a and b. */
__device__ __forceinline__ uint2 fetch_input(const lks_delta_net_args &a, int row, int head,
                                             int task)
{
    const uint16_t *x = row_of(a, a.x, row);
    const int channel = threadIdx.x % 32 * 4;

    if (task < LKS_DELTA_PARTS)
        return half4(x, lks_delta_channel(&a, head, task) + channel);
    if (task == GATES)
        return {x[a.a_column + head], x[a.b_column + head]};
    return task == NORM && a.out ? half4(row_of(a, a.z, row), head * DIM + channel) : uint2{};
}

template <class T>
__device__ __forceinline__ Token read_token(const Shared<T> &s)
{
    const float *q = s.mixed[LKS_DELTA_Q], *k = s.mixed[LKS_DELTA_K];
    Token x;

    x.q.read(q);
    x.k.read(k);
    x.kq = dot(float4_at(k, threadIdx.x % 32 * 4), float4_at(q, threadIdx.x % 32 * 4));
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
        x.v.at[c] = s.mixed[LKS_DELTA_V][own_column(c)];
        x.decay.at[c] = s.decay;
        x.beta.at[c] = s.beta;
    }
    return x;
}

/* Launch: a block for each value head of each run. Of a long run it only stores the histories and
 * keeps the rows. The state is on its way to the registers while the GEMM before it runs. */
template <class T>
__global__ void __launch_bounds__(THREADS, 2) step(const __grid_constant__ lks_delta_net_args a)
{
    __shared__ Shared<T> s;
    const int head = blockIdx.x % a.value_heads, index = blockIdx.x / a.value_heads;
    const int task = threadIdx.x / 32, channel = threadIdx.x % 32 * 4;
    const lks_state_run &run = a.runs[index];
    const int first_row = run.first_row, load = run.load;
    const int tokens = run.n_tokens <= SHORT_RUN ? run.n_tokens : 0;
    Rows state[COLUMNS] = {};
    Window window = {};
    Taps taps = {}; /* The norm's warp keeps its weights here, for want of registers. */

    pdl_launch_dependents();
    if (run.n_tokens == 0)
        return pdl_wait();
    if (tokens && load != LKS_NO_STATE)
        for_columns(a, load, head, [&](int c, const float *column) { state[c].load(column); });
#pragma unroll
    for (int row = 0; row < HISTORY && task < LKS_DELTA_PARTS && load != LKS_NO_STATE; row++)
        window.rows[row] = half4(history_in(a, load, head, task, row), channel);
    if (task < LKS_DELTA_PARTS)
        taps.load(a, lks_delta_channel(&a, head, task) + channel);
    else if (task == NORM && a.out)
        taps.of[0] = float4_at(a.norm_weight, channel);

    const Decay decay(a, head);
    pdl_wait();

    uint2 next = fetch_input(a, first_row, head, task);
    for (int t = 0; t < tokens; t++) {
        const uint2 input = next;

        if (t + 1 < tokens)
            next = fetch_input(a, first_row + t + 1, head, task);
        if (task < LKS_DELTA_PARTS) {
            const Float4 u = window.convolve<T>(taps, input);

            float4_at(s.mixed[task], channel) = task == LKS_DELTA_V ? u : normalised(u, task);
        } else if (task == GATES) {
            s.decay = decay(unpack<T>(input.x).x);
            s.beta = sigmoid(unpack<T>(input.y).x);
        }
        __syncthreads();

        const Float4 o = advance(state, read_token(s));
#pragma unroll
        for (int c = 0; c < COLUMNS; c++)
            s.o[own_column(c)] = T(o.at[c]);
        __syncthreads();
        if (task == NORM && a.out) {
            const uint2 whole = half4(s.o, channel);

            half4(a.out, (int64_t(first_row + t) * a.value_heads + head) * DIM + channel) =
                a.longest_run > SHORT_RUN ? whole : gated_norm<T>(a, taps.of[0], whole, input);
        }
        for (int i = 0; i < run.n_stores; i++) {
            const lks_state_store store = run.stores[i];

            if (store.after != t + 1)
                continue;
            for_columns(a, store.state, head, [&](int c, float *to) { state[c].store(to); });
            if (task < LKS_DELTA_PARTS)
                store_history(a, store.state, head, window);
        }
    }
    if (!tokens && task < LKS_DELTA_PARTS)
        store_histories(a, run, head, window);
    if (index < a.keep.runs)
        keep_rows(a, run, index, head);
}

/* Launch: a warp for each head of each row, in place. */
template <class T>
__global__ void __launch_bounds__(THREADS) norm_heads(const __grid_constant__ lks_delta_net_args a)
{
    const int row = blockIdx.x, channel = threadIdx.x % 32 * 4;
    const Float4 weight = float4_at(a.norm_weight, channel);
    const uint16_t *z = row_of(a, a.z, row);
    uint16_t *out = static_cast<uint16_t *>(a.out) + int64_t(row) * a.value_heads * DIM;

    pdl_launch_dependents();
    pdl_wait();
    for (int i = threadIdx.x / 32 * DIM + channel; i < a.value_heads * DIM; i += WARPS * DIM)
        half4(out, i) = gated_norm<T>(a, weight, half4(out, i), half4(z, i));
}

} // namespace
} // namespace delta

void delta_net(lks_device *dev, const lks_delta_net_args *args)
{
    const bool scans = args->longest_run > delta::SHORT_RUN;
    Device &d = device(dev);

    if (!args->value_heads || !args->n_runs)
        return;
    if (scans)
        delta::launch_scan(d, *args);
    d.launch("delta_net", {args->n_runs * args->value_heads, delta::THREADS},
             LKS_FOR_DTYPE(args->dtype, delta::step<T>), *args);
    if (scans && args->out)
        d.launch("delta_net's norm", {args->rows, delta::THREADS},
                 LKS_FOR_DTYPE(args->dtype, delta::norm_heads<T>), *args);
}

} // namespace lks
