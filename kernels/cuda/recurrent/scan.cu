/* The gated delta net over long runs, with the state in registers from the first token to the last.
 *
 * The columns of S do not depend on one another, so one sequence can fill the GPU. A block takes 16
 * columns of up to three value heads that share a key head: 128 blocks for each published model.
 * Four of its warps run the recurrence, one on each scheduler. The other four convolve and
 * normalise the next tile of tokens, in the cycles that those leave.
 *
 * It writes o and S. The histories and the gated norm are left to delta_net.cu. */
#include <algorithm>

#include "kernels/cuda/recurrent/delta_net.cuh"

namespace lks::delta
{
namespace
{

constexpr int WARPS = 4, TEAM = 32 * WARPS, THREADS = 2 * TEAM;
constexpr int BLOCK_COLUMNS = WARPS * WARP_COLUMNS, SLICES = DIM / BLOCK_COLUMNS;
constexpr int MOST_HEADS = 3;
constexpr int TILE = 16;                                    /* tokens */
constexpr int PITCH = 2 * DIM + MOST_HEADS * BLOCK_COLUMNS; /* q, k, and each head's part of v */

enum { BOTH_TEAMS = 1, PRODUCERS }; /* barriers */

struct Prepared {
    float q[DIM], k[DIM];
    Float4 v[BLOCK_COLUMNS], decay, beta; /* by head */
    float kq;
};

struct Shared {
    Prepared tiles[2][TILE + 1]; /* Consumers read one token ahead. */
    uint16_t inputs[2][HISTORY + TILE][PITCH];
};

/* A block's part of the state. */
struct Share {
    int heads, first_head, first_column;

    __device__ explicit Share(int heads)
        : heads(heads), first_head(blockIdx.x / SLICES * heads),
          first_column(blockIdx.x % SLICES * BLOCK_COLUMNS)
    {
    }
};

/* Tells the compiler that a warp stays together, so that it need not test for that at shuffles. */
__device__ __forceinline__ int uniform(int value)
{
    return __shfl_sync(ALL_LANES, value, 0);
}

/* Deals the long runs among the grid's rows. All lanes of a warp must call it. */
template <class F>
__device__ __forceinline__ void for_long_runs(const lks_delta_net_args &a, F f)
{
    unsigned dealt = 0;

    for (int first = 0; first < a.n_runs; first += 32) {
        const int own = first + threadIdx.x % 32;
        unsigned left =
            __ballot_sync(ALL_LANES, own < a.n_runs && a.runs[own].n_tokens > SHORT_RUN);

        for (; left; left &= left - 1) {
            if (dealt++ % gridDim.y == blockIdx.y)
                f(a.runs[first + __ffs(left) - 1]);
        }
    }
}

/* Where 16 bytes of each row of inputs come from, and where they go. */
struct Chunk {
    int head, part, channel, place;
};

/* Queues the copy of a tile's inputs from token `first` on, and of the history before them. */
__device__ void fetch_tile(const lks_delta_net_args &a, const lks_state_run &run, int first,
                           const Chunk &chunk, uint16_t (*inputs)[PITCH])
{
    const int rows = HISTORY + min(TILE, run.n_tokens - first);
    const uint16_t *x = row_of(a, a.x, run.first_row) +
                        lks_delta_channel(&a, chunk.head, chunk.part) + chunk.channel;

#pragma unroll 1
    for (int row = threadIdx.x / 32 % WARPS; row < rows; row += WARPS) {
        const int t = first - HISTORY + row;
        const bool stored = t < 0 && run.load != LKS_NO_STATE;
        const uint16_t *from =
            stored ? history_in(a, run.load, chunk.head, chunk.part, row) + chunk.channel
                   : x + int64_t(max(t, 0)) * a.stride;

        copy_async(shared_address(&inputs[row][chunk.place]), from, t >= 0 || stored);
    }
}

template <class T>
__device__ __forceinline__ Float4 convolve(const Taps &taps, const uint16_t (*inputs)[PITCH],
                                           int place)
{
    return taps.convolve<T>({half4(inputs[0], place), half4(inputs[1], place),
                             half4(inputs[2], place), half4(inputs[3], place)});
}

template <class T>
__device__ __forceinline__ void produce(const lks_delta_net_args &a, Share share, Shared &s)
{
    const int thread = threadIdx.x % TEAM, lane = thread % 32;

    /* Of v, and of the gates, a thread has four columns of one head, in every eighth token. */
    const int quad = thread % 4, own = thread / 4 % 4, phase = thread / 16;
    const int head = share.first_head + min(own, share.heads - 1);
    const Chunk of_keys = {share.first_head, lane / 16, lane % 16 * 8, lane * 8};
    const Chunk of_v = {share.first_head + lane / 2, LKS_DELTA_V, share.first_column + lane % 2 * 8,
                        2 * DIM + lane * 8};
    const Decay decay(a, head);
    Taps q_taps, k_taps, v_taps;
    int turn = 0;

    q_taps.load(a, lks_delta_channel(&a, head, LKS_DELTA_Q) + 4 * lane);
    k_taps.load(a, lks_delta_channel(&a, head, LKS_DELTA_K) + 4 * lane);
    v_taps.load(a, lks_delta_channel(&a, head, LKS_DELTA_V) + share.first_column + 4 * quad);
    for_long_runs(a, [&](const lks_state_run &stored) {
        const lks_state_run run = {stored.first_row, uniform(stored.n_tokens), stored.load, 0, {}};

        for (int first = -TILE; first < run.n_tokens; first += TILE) {
            uint16_t(*next)[PITCH] = s.inputs[(first / TILE + 1) % 2];

            if (first + TILE < run.n_tokens) {
                fetch_tile(a, run, first + TILE, of_keys, next);
                if (lane < 2 * share.heads)
                    fetch_tile(a, run, first + TILE, of_v, next);
            }
            commit_copies();
            if (first < 0)
                continue;

            const uint16_t(*inputs)[PITCH] = s.inputs[first / TILE % 2];
            const int tokens = min(TILE, run.n_tokens - first), gated = phase + 8 * (quad % 2);
            const uint16_t *row = row_of(a, a.x, run.first_row + first + min(gated, tokens - 1));
            const uint16_t raw_a = row[a.a_column + head], raw_b = row[a.b_column + head];
            Prepared *tile = s.tiles[turn++ % 2];

            wait_for_copies<1>();
            sync_named(PRODUCERS, TEAM);
#pragma unroll 1
            for (int t = uniform(thread / 32); t < tokens; t += WARPS) {
                const Float4 q = normalised(convolve<T>(q_taps, inputs + t, 4 * lane), LKS_DELTA_Q);
                const Float4 k =
                    normalised(convolve<T>(k_taps, inputs + t, DIM + 4 * lane), LKS_DELTA_K);

                float4_at(tile[t].q, 4 * lane) = q;
                float4_at(tile[t].k, 4 * lane) = k;
                tile[t].kq = dot(k, q);
            }
#pragma unroll 1
            for (int t = phase; own < share.heads && t < tokens; t += 8) {
                const Float4 v =
                    convolve<T>(v_taps, inputs + t, 2 * DIM + own * BLOCK_COLUMNS + 4 * quad);

#pragma unroll
                for (int c = 0; c < 4; c++)
                    tile[t].v[4 * quad + c].at[own] = v.at[c];
            }
            if (quad < 2) {
                tile[gated].decay.at[own] = decay(unpack<T>(raw_a).x);
                tile[gated].beta.at[own] = sigmoid(unpack<T>(raw_b).x);
            }
            sync_named(BOTH_TEAMS, THREADS);
        }
    });
}

__device__ __forceinline__ Token read_token(const Prepared &p, int column)
{
    Token x;

    x.q.read(p.q);
    x.k.read(p.k);
    x.kq = p.kq;
    x.v = p.v[column];
    x.decay = p.decay;
    x.beta = p.beta;
    return x;
}

/* A branch around the store would keep the compiler from overlapping one token with the next. */
__device__ __forceinline__ void store_if(bool wanted, uint16_t *to, lks_dtype dtype, float x)
{
    const uint16_t bits = dtype == LKS_BF16 ? pack<bf16>(x, 0) : pack<f16>(x, 0);

    asm volatile("{ .reg .pred p;\n"
                 "setp.ne.b32 p, %0, 0;\n"
                 "@p st.global.b16 [%1], %2; }" ::"r"(int(wanted)),
                 "l"(to), "h"(bits));
}

/* Runs the tokens of a tile from `first` up to `end`. The eight lanes of a column all get each
 * head's o, so the first few write one each. */
template <int HEADS>
__device__ __forceinline__ void run_tokens(const lks_delta_net_args &a, Rows (&state)[HEADS],
                                           const Prepared *tile, int first, int end, int column,
                                           uint16_t *out)
{
    const int own = threadIdx.x % 32 / WARP_COLUMNS;
    const bool writes = a.out && own < HEADS;
    Token next = read_token(tile[first], column);

#pragma unroll 2
    for (int t = first; t < end; t++) {
        const Token token = next;

        next = read_token(tile[t + 1], column);

        const Float4 o = advance(state, token);
        float chosen = o.at[0];
#pragma unroll
        for (int h = 1; h < HEADS; h++)
            chosen = own == h ? o.at[h] : chosen;
        store_if(writes, out + t * a.value_heads * DIM, a.dtype, chosen);
    }
}

template <int HEADS>
__device__ __forceinline__ void consume(const lks_delta_net_args &a, Share share, const Shared &s)
{
    const int column = threadIdx.x / 32 * WARP_COLUMNS + threadIdx.x % WARP_COLUMNS;
    const int own = threadIdx.x % 32 / WARP_COLUMNS, out_stride = a.value_heads * DIM;
    const auto column_of = [&](int32_t state, int h) {
        return column_in(a, state, share.first_head + h, share.first_column + column);
    };
    int turn = 0;

    for_long_runs(a, [&](const lks_state_run &run) {
        const int n_tokens = uniform(run.n_tokens), n_stores = uniform(run.n_stores);
        const int64_t first_out = int64_t(run.first_row) * out_stride +
                                  (share.first_head + own) * DIM + share.first_column + column;
        int store = 0, due = n_stores ? uniform(run.stores[0].after) : INT_MAX;
        Rows state[HEADS] = {};

#pragma unroll
        for (int h = 0; h < HEADS && run.load != LKS_NO_STATE; h++)
            state[h].load(column_of(run.load, h));
        for (int first = 0; first < n_tokens; first += TILE) {
            const Prepared *tile = s.tiles[turn++ % 2];
            uint16_t *out =
                static_cast<uint16_t *>(a.out) + first_out + int64_t(first) * out_stride;

            sync_named(BOTH_TEAMS, THREADS);
            for (int t = 0, end; t < min(TILE, n_tokens - first); t = end) {
                end = min(TILE, min(n_tokens, due) - first);
                run_tokens(a, state, tile, t, end, column, out);
                while (due == first + end) {
#pragma unroll
                    for (int h = 0; h < HEADS; h++)
                        state[h].store(column_of(run.stores[store].state, h));
                    due = ++store < n_stores ? uniform(run.stores[store].after) : INT_MAX;
                }
            }
        }
    });
}

struct Args {
    lks_delta_net_args net;
    int heads; /* of a block */
};

/* One kernel serves every dtype and number of heads, so that neither team is compiled twice. */
__global__ void __launch_bounds__(THREADS, 1) scan(const __grid_constant__ Args args)
{
    extern __shared__ uint4 memory[];
    Shared &s = *reinterpret_cast<Shared *>(memory);
    const lks_delta_net_args &a = args.net;
    const Share share(args.heads);
    const bool produces = uniform(threadIdx.x / TEAM);

    pdl_wait();
    if (produces && a.dtype == LKS_BF16)
        produce<bf16>(a, share, s);
    else if (produces)
        produce<f16>(a, share, s);
    else if (share.heads == 1)
        consume<1>(a, share, s);
    else if (share.heads == 2)
        consume<2>(a, share, s);
    else
        consume<MOST_HEADS>(a, share, s);
}

/* More heads in a block share the work on q and k, and fewer leave fewer multiprocessors idle. */
int choose_heads(const lks_delta_net_args &a, int multiprocessors)
{
    const auto time = [&](int heads) {
        return LKS_CEIL_DIV(a.value_heads / heads * SLICES, multiprocessors) * (heads + 1);
    };
    int best = 1;

    for (int heads = 2; heads <= MOST_HEADS; heads++) {
        if (a.value_heads / a.key_heads % heads == 0 && time(heads) < time(best))
            best = heads;
    }
    return best;
}

} // namespace

void launch_scan(Device &d, const lks_delta_net_args &a)
{
    const int heads = choose_heads(a, d.multiprocessors), blocks = a.value_heads / heads * SLICES;
    const int abreast = std::clamp(d.multiprocessors / blocks, 1, a.n_runs);
    /* Two blocks on one multiprocessor would take twice as long, while another stood idle. */
    const size_t shared = std::max(sizeof(Shared), d.max_shared / 2 + 1024);

    d.launch("delta_net's scan", {dim3(blocks, abreast), THREADS, shared},
             a.dtype == LKS_F32 ? nullptr : scan, Args{a, heads});
}

} // namespace lks::delta
