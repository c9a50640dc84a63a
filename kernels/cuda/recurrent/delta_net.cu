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

/* A warp's pieces of a state: two tiles of S, and the history of its task's part. */
constexpr int TILES = 2, PIECES = TILES + HISTORY, STORES = 1 + LKS_MAX_STATE_SAVES;
constexpr int TILE_COLUMNS = COLUMNS / TILES; /* of a lane */

static_assert(NORM < WARPS && TILE_COLUMNS * WARP_COLUMNS * DIM * sizeof(float) == LKS_STATE_TILE);

struct Args {
    lks_delta_net_args net;
    int lead; /* a block brings into L2 the state of the one that is so many after it */
};

/* One token, which is little enough for a block to wait beside a GEMM's. */
template <class T>
struct alignas(16) Shared {
    float mixed[LKS_DELTA_PARTS][DIM];
    T o[DIM];
    float decay, beta;
};

__device__ __forceinline__ int own_column(int c)
{
    return (threadIdx.x / 32 * COLUMNS + c) * WARP_COLUMNS + threadIdx.x % WARP_COLUMNS;
}

/* The address of each piece that a warp reads or writes. A lane finds one, so that all of the
 * look-ups take one trip to memory, ahead of the loads of S. */
struct Pieces {
    enum { LOAD = STORES, LATER }; /* The states, after those that the run stores. */
    static_assert(LATER * PIECES + TILES <= 32);

    char *own = nullptr;
    int after = 0; /* of the lane's store */

    __device__ __forceinline__ Pieces(const lks_delta_net_args &a, int lead)
    {
        const int which = threadIdx.x % 32 / PIECES, piece = threadIdx.x % 32 % PIECES;
        const int block = min(blockIdx.x + (which == LATER ? lead : 0), gridDim.x - 1);
        const int head = block % a.value_heads, warp = threadIdx.x / 32;
        const lks_state_run &run = a.runs[block / a.value_heads];
        const lks_state_store store = run.stores[min(which, STORES - 1)];
        const int n_tokens = run.n_tokens, n_stores = run.n_stores, load = run.load;
        const int state = which >= LOAD ? load : which < n_stores ? store.state : LKS_NO_STATE;
        const int64_t offset =
            piece < TILES
                ? lks_delta_column_offset(head, 0) + (warp * TILES + piece) * LKS_STATE_TILE
                : lks_delta_history_offset(a.value_heads, 2, head, warp % LKS_DELTA_PARTS,
                                           piece - TILES);

        if (n_tokens && state != LKS_NO_STATE)
            own = lks_state_at(&a.pool, state, a.offset + offset);
        if (which < n_stores && piece == 0)
            after = store.after;
    }

    /* Null if the run has no such state. */
    __device__ __forceinline__ char *at(int which, int piece) const
    {
        return reinterpret_cast<char *>(
            __shfl_sync(ALL_LANES, reinterpret_cast<uintptr_t>(own), which * PIECES + piece));
    }

    /* The first of this lane's rows. */
    __device__ __forceinline__ float *column(int which, int c) const
    {
        return reinterpret_cast<float *>(at(which, c / TILE_COLUMNS)) +
               own_column(c) % (TILE_COLUMNS * WARP_COLUMNS) * DIM + first_lane_row();
    }

    __device__ __forceinline__ uint2 &history(int which, int row) const
    {
        return half4(at(which, TILES + row), threadIdx.x % 32 * 4);
    }

    /* Calls f with each store that comes after `least` to `most` tokens, and with that number. */
    template <class F>
    __device__ __forceinline__ void for_stores(int least, int most, F f) const
    {
        for (unsigned due = __ballot_sync(ALL_LANES, least <= after && after <= most); due;
             due &= due - 1)
            f((__ffs(due) - 1) / PIECES, __shfl_sync(ALL_LANES, after, __ffs(due) - 1));
    }

    __device__ __forceinline__ void prefetch_later() const
    {
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            if (const char *first = at(LATER, tile))
                prefetch_l2(first + threadIdx.x % 32 * (LKS_STATE_TILE / 32));
        }
    }
};

/* For a long run. `old` is the history that it began with, which a store may overwrite. */
__device__ __forceinline__ void store_histories(const lks_delta_net_args &a, int first_row,
                                                int head, const Pieces &pieces, const Window &old)
{
    const int channel = lks_delta_channel(&a, head, threadIdx.x / 32) + threadIdx.x % 32 * 4;

    pieces.for_stores(1, INT_MAX, [&](int store, int after) {
#pragma unroll
        for (int row = 0; row < HISTORY; row++) {
            const int t = after - HISTORY + row;

            pieces.history(store, row) = t >= 0    ? half4(row_of(a, a.x, first_row + t), channel)
                                         : t == -1 ? old.rows[2]
                                                   : old.rows[1];
        }
    });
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
__global__ void __launch_bounds__(THREADS, 2) step(const __grid_constant__ Args args)
{
    __shared__ Shared<T> s;
    const lks_delta_net_args &a = args.net;
    const int head = blockIdx.x % a.value_heads, index = blockIdx.x / a.value_heads;
    const int task = uniform(threadIdx.x / 32), channel = threadIdx.x % 32 * 4;
    const lks_state_run &run = a.runs[index];
    const int first_row = run.first_row, n_tokens = run.n_tokens;
    const Pieces pieces(a, args.lead);
    const Decay decay(a, head);
    Rows state[COLUMNS] = {};
    Window window = {};
    Taps taps = {}; /* The norm's warp keeps its weights here, for want of registers. */

    pdl_launch_dependents();
    if (task < LKS_DELTA_PARTS)
        taps.load(a, lks_delta_channel(&a, head, task) + channel);
    else if (task == NORM && a.out)
        taps.of[0] = float4_at(a.norm_weight, channel);

    const int tokens = uniform(n_tokens <= SHORT_RUN ? n_tokens : 0);
    const bool loads = uniform(pieces.at(Pieces::LOAD, 0) != nullptr);
#pragma unroll
    for (int row = 0; row < HISTORY && loads && task < LKS_DELTA_PARTS; row++)
        window.rows[row] = pieces.history(Pieces::LOAD, row);
#pragma unroll
    for (int c = 0; c < COLUMNS && loads && tokens; c++)
        state[c].load(pieces.column(Pieces::LOAD, c));
    if (blockIdx.x + args.lead < gridDim.x)
        pieces.prefetch_later();
    pdl_wait();
    if (uniform(n_tokens) == 0)
        return;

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
        pieces.for_stores(t + 1, t + 1, [&](int store, int) {
#pragma unroll
            for (int c = 0; c < COLUMNS; c++)
                state[c].store(pieces.column(store, c));
#pragma unroll
            for (int row = 0; row < HISTORY && task < LKS_DELTA_PARTS; row++)
                pieces.history(store, row) = window.rows[row];
        });
    }
    if (!tokens && task < LKS_DELTA_PARTS)
        store_histories(a, first_row, head, pieces, window);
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
             LKS_FOR_DTYPE(args->dtype, delta::step<T>), delta::Args{*args, d.multiprocessors});
    if (scans && args->out)
        d.launch("delta_net's norm", {args->rows, delta::THREADS},
                 LKS_FOR_DTYPE(args->dtype, delta::norm_heads<T>), *args);
}

} // namespace lks
