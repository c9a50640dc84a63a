/* The gated delta net over long runs, with the state in registers from the first token to the last.
 *
 * The columns of S do not depend on one another, so one sequence can fill the GPU. A block takes 16
 * columns of up to three value heads that share a key head: 128 blocks for Qwen3.5-27B.
 * Four of its warps run the recurrence, one on each scheduler. The other four make the next tile of
 * tokens ready. They get few of the schedulers' cycles, so q and k, which eight blocks or more
 * share, are convolved and normalised by a kernel before this one.
 *
 * It writes o and S. The rest of the state and the gated norm are left to delta_net.cu. */
#include <algorithm>

#include "kernels/cuda/recurrent/delta_net.cuh"

namespace lks::delta
{
namespace
{

constexpr int WARPS = 4, TEAM = 32 * WARPS, THREADS = 2 * TEAM;
constexpr int BLOCK_COLUMNS = WARPS * WARP_COLUMNS, SLICES = DIM / BLOCK_COLUMNS;
constexpr int MOST_HEADS = 3;
constexpr int TILE = 16;     /* tokens */
constexpr int KEYS_TILE = 8; /* the same, for a warp of prepare_keys */

/* Neighbouring lanes then read the same rows of q and k, which halves the loads' cost. */
constexpr int GAP = WARP_COLUMNS;
using Column = Rows<GAP>;

struct alignas(16) Keys {
    float q[DIM], k[DIM];
    float kq;
};

struct Prepared {
    Keys keys;
    Float4 v[BLOCK_COLUMNS], decay, beta; /* by head */
};

using Tile = Prepared[TILE + 1]; /* Consumers read one token ahead. */

/* A block's part of the state. */
struct Share {
    int heads, first_head, first_column;

    __device__ explicit Share(int heads)
        : heads(heads), first_head(blockIdx.x / SLICES * heads),
          first_column(blockIdx.x % SLICES * BLOCK_COLUMNS)
    {
    }
};

/* With the updates in its log. */
__device__ __forceinline__ void load_column(const lks_delta_net_args &a, const lks_state_run &run,
                                            int head, int column, Column &state)
{
    const Head stored = {a, run.load, head};
    const lks_delta_log_header &header = header_of(stored);
    const unsigned end = lks_delta_log_slot(run.position, head);

    state.load(column_of(stored, column));
#pragma unroll 1
    for (unsigned i = header.first; i < end; i++) {
        const lks_delta_update &update = update_of(stored, i);
        Column k;

        k.read(update.k);
        state.update(header.decays[i], k, update.d[column]);
    }
}

/* Calls f with each long run. All lanes of a warp must call it. */
template <class F>
__device__ __forceinline__ void for_long_runs(const lks_delta_net_args &a, F f)
{
    for (int first = 0; first < a.n_runs; first += 32) {
        const int own = first + threadIdx.x % 32;
        unsigned left =
            __ballot_sync(ALL_LANES, own < a.n_runs && a.runs[own].n_tokens > SHORT_RUN);

        for (; left; left &= left - 1)
            f(a.runs[first + __ffs(left) - 1]);
    }
}

/* The same for those that are dealt to this row of the grid. */
template <class F>
__device__ __forceinline__ void for_own_runs(const lks_delta_net_args &a, F f)
{
    unsigned dealt = 0;

    for_long_runs(a, [&](const lks_state_run &run) {
        if (dealt++ % gridDim.y == blockIdx.y)
            f(run);
    });
}

/* Four channels of a run's inputs. */
struct Channels {
    const lks_delta_net_args &a;
    int head, part, first, load;
    const uint16_t *x;

    __device__ Channels(const lks_delta_net_args &a, const lks_state_run &run, int head, int part,
                        int first)
        : a(a), head(head), part(part), first(first), load(run.load),
          x(row_of(a, a.x, run.first_row) + lks_delta_channel(&a, head, part) + first)
    {
    }

    __device__ __forceinline__ uint2 at(int t) const
    {
        return half4(x, int64_t(t) * a.stride);
    }

    __device__ __forceinline__ Window before(int t) const
    {
        Window window = {};

#pragma unroll
        for (int row = 0; row < HISTORY; row++) {
            if (t + row >= HISTORY)
                window.rows[row] = at(t + row - HISTORY);
            else if (load != LKS_NO_STATE)
                window.rows[row] = history_of(Head{a, load, head}, part, t + row, first);
        }
        return window;
    }
};

__device__ __forceinline__ Keys *keys_of(const lks_delta_net_args &a, int row, int key_head)
{
    return static_cast<Keys *>(a.workspace) + int64_t(row) * a.key_heads + key_head;
}

template <class T>
__device__ __forceinline__ void prepare_keys_tile(const lks_delta_net_args &a,
                                                  const lks_state_run &run, int first, int end,
                                                  const Taps &q_taps, const Taps &k_taps)
{
    const int head = blockIdx.y * (a.value_heads / a.key_heads), channel = threadIdx.x % 32 * 4;
    const Channels qs(a, run, head, LKS_DELTA_Q, channel), ks(a, run, head, LKS_DELTA_K, channel);
    Keys *keys = keys_of(a, run.first_row + first, blockIdx.y);
    Window q_window = qs.before(first), k_window = ks.before(first);
    uint2 next_q = qs.at(first), next_k = ks.at(first);

#pragma unroll 1
    for (int t = first; t < end; t++, keys += a.key_heads) {
        const uint2 raw_q = next_q, raw_k = next_k;

        next_q = qs.at(min(t + 1, end - 1));
        next_k = ks.at(min(t + 1, end - 1));

        const Float4 q = normalised(q_window.convolve<T>(q_taps, raw_q), LKS_DELTA_Q);
        const Float4 k = normalised(k_window.convolve<T>(k_taps, raw_k), LKS_DELTA_K);
        float4_at(keys->q, channel) = q;
        float4_at(keys->k, channel) = k;
        keys->kq = dot(k, q);
    }
}

/* Launch: a row of the grid for each key head, whose warps take the long runs' tiles in turn. */
template <class T>
__global__ void __launch_bounds__(TEAM) prepare_keys(const __grid_constant__ lks_delta_net_args a)
{
    const int warps = gridDim.x * WARPS, channel = blockIdx.y * DIM + threadIdx.x % 32 * 4;
    int first = uniform(blockIdx.x * WARPS + threadIdx.x / 32) * KEYS_TILE;
    Taps q_taps, k_taps;

    q_taps.load(a, channel);
    k_taps.load(a, channel + a.key_heads * DIM);
    pdl_wait();
    for_long_runs(a, [&](const lks_state_run &run) {
        const int n_tokens = uniform(run.n_tokens);

        for (; first < n_tokens; first += warps * KEYS_TILE)
            prepare_keys_tile<T>(a, run, first, min(first + KEYS_TILE, n_tokens), q_taps, k_taps);
        first -= LKS_ROUND_UP(n_tokens, KEYS_TILE);
    });
}

/* Queues the copies, for the producers together. */
__device__ __forceinline__ void fetch_keys(const lks_delta_net_args &a, const Keys *first,
                                           int tokens, Prepared *tile)
{
    constexpr int THREADS_EACH = TEAM / TILE;
    const int t = threadIdx.x % TEAM / THREADS_EACH;
    const char *from = reinterpret_cast<const char *>(first + t * a.key_heads);

#pragma unroll
    for (int i = 0; i < int(sizeof(Keys)); i += 16 * THREADS_EACH) {
        const int byte = i + threadIdx.x % THREADS_EACH * 16;

        if (t < tokens && byte < int(sizeof(Keys)))
            copy_async(shared_address(&tile[t].keys) + byte, from + byte, true);
    }
    commit_copies();
}

/* A thread takes two tokens of each tile, and in them four columns of one head's v. Two of the four
 * threads that share a head also take a token's gates. */
template <class T>
__device__ __forceinline__ void produce(const lks_delta_net_args &a, Share share, Tile *tiles)
{
    const int pair = threadIdx.x % TEAM / 16 * 2, own = threadIdx.x / 4 % 4, quad = threadIdx.x % 4;
    const int head = share.first_head + min(own, share.heads - 1);
    const int key_head = head / (a.value_heads / a.key_heads);
    const int column = share.first_column + 4 * quad;
    const Decay decay(a, head);
    Taps taps;
    int turn = 0;

    taps.load(a, lks_delta_channel(&a, head, LKS_DELTA_V) + column);
    for_own_runs(a, [&](const lks_state_run &run) {
        const int n_tokens = uniform(run.n_tokens), first_row = run.first_row;
        const Channels vs(a, run, head, LKS_DELTA_V, column);

        for (int first = 0; first < n_tokens; first += TILE) {
            const int t = min(first + pair, n_tokens - 1), next = min(t + 1, n_tokens - 1);
            const uint16_t *row = row_of(a, a.x, first_row + (quad ? next : t));
            const uint16_t raw_a = row[a.a_column + head], raw_b = row[a.b_column + head];
            const uint2 inputs[] = {vs.at(t), vs.at(next)};
            Prepared *tile = tiles[turn++ % 2];
            Window window = vs.before(t);

            fetch_keys(a, keys_of(a, first_row + first, key_head), n_tokens - first, tile);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const Float4 v = window.convolve<T>(taps, inputs[i]);

#pragma unroll
                for (int c = 0; c < 4; c++)
                    tile[pair + i].v[4 * quad + c].at[own] = v.at[c];
            }
            if (quad < 2) {
                tile[pair + quad].decay.at[own] = decay(unpack<T>(raw_a).x);
                tile[pair + quad].beta.at[own] = sigmoid(unpack<T>(raw_b).x);
            }
            wait_for_copies<0>();
            sync_named(0, THREADS);
        }
    });
}

__device__ __forceinline__ Token<GAP> read_token(const Prepared &p, int column)
{
    Token<GAP> x;

    x.q.read(p.keys.q);
    x.k.read(p.keys.k);
    x.kq = p.keys.kq;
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

/* Runs the tokens of a tile from `first` up to `end`. A scheduler has no other warp to turn to, so
 * each token's o crosses the lanes while the next token's sums are made. */
template <int HEADS>
__device__ __forceinline__ void run_tokens(const lks_delta_net_args &a, Column (&state)[HEADS],
                                           const Prepared *tile, int first, int end, int column,
                                           uint16_t *out)
{
    const bool writes = a.out && Column::lane() < HEADS;
    const int stride = a.value_heads * DIM;
    Token<GAP> next = read_token(tile[first], column);
    Output<GAP, HEADS> last;

    out += (first - 1) * stride;
#pragma unroll 2
    for (int t = first; t < end; t++, out += stride) {
        const Token<GAP> token = next;

        next = read_token(tile[t + 1], column);
        store_if(writes && t > first, out, a.dtype, last.join());

        const Response r = respond(state, token);
        last = {token, r};
#pragma unroll
        for (int h = 0; h < HEADS; h++)
            state[h].update(token.decay.at[h], token.k, r.d.at[h]);
    }
    store_if(writes, out, a.dtype, last.join());
}

template <int HEADS>
__device__ __forceinline__ void consume(const lks_delta_net_args &a, Share share, const Tile *tiles)
{
    const int column = threadIdx.x / 32 * WARP_COLUMNS + Column::column();
    const int own = Column::lane(), out_stride = a.value_heads * DIM;
    const auto column_in = [&](int32_t state, int h) {
        return column_of(Head{a, state, share.first_head + h}, share.first_column + column);
    };
    int turn = 0;

    for_own_runs(a, [&](const lks_state_run &run) {
        const int n_tokens = uniform(run.n_tokens), n_stores = uniform(run.n_stores);
        const int64_t first_out = int64_t(run.first_row) * out_stride +
                                  (share.first_head + own) * DIM + share.first_column + column;
        int store = 0, due = n_stores ? uniform(run.stores[0].after) : INT_MAX;
        Column state[HEADS] = {};

#pragma unroll
        for (int h = 0; h < HEADS && run.load != LKS_NO_STATE; h++)
            load_column(a, run, share.first_head + h, share.first_column + column, state[h]);
        for (int first = 0; first < n_tokens; first += TILE) {
            const Prepared *tile = tiles[turn++ % 2];
            uint16_t *out =
                static_cast<uint16_t *>(a.out) + first_out + int64_t(first) * out_stride;

            sync_named(0, THREADS);
            for (int t = 0, end; t < min(TILE, n_tokens - first); t = end) {
                end = min(TILE, min(n_tokens, due) - first);
                run_tokens(a, state, tile, t, end, column, out);
                while (due == first + end) {
#pragma unroll
                    for (int h = 0; h < HEADS; h++)
                        state[h].store(column_in(run.stores[store].state, h));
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
    Tile *tiles = reinterpret_cast<Tile *>(memory);
    const lks_delta_net_args &a = args.net;
    const Share share(args.heads);
    const bool produces = uniform(threadIdx.x / TEAM);

    pdl_wait();
    if (produces && a.dtype == LKS_BF16)
        produce<bf16>(a, share, tiles);
    else if (produces)
        produce<f16>(a, share, tiles);
    else if (share.heads == 1)
        consume<1>(a, share, tiles);
    else if (share.heads == 2)
        consume<2>(a, share, tiles);
    else
        consume<MOST_HEADS>(a, share, tiles);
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
    const size_t shared = std::max(2 * sizeof(Tile), d.max_shared / 2 + 1024);
    const int tiles = LKS_CEIL_DIV(a.rows, KEYS_TILE);
    const auto keys_kernel = LKS_FOR_DTYPE(a.dtype, prepare_keys<T>);
    const int resident = keys_kernel ? d.multiprocessors * d.occupancy({{}, TEAM}, keys_kernel) : 1;
    const int key_blocks = std::clamp(resident / a.key_heads, 1, LKS_CEIL_DIV(tiles, WARPS));

    static_assert(sizeof(Keys) == sizeof(float) * (2 * DIM + 4), "lks_delta_workspace_bytes");
    d.launch("delta_net's keys", {dim3(key_blocks, a.key_heads), TEAM}, keys_kernel, a);
    d.launch("delta_net's scan", {dim3(blocks, abreast), THREADS, shared},
             keys_kernel ? scan : nullptr, Args{a, heads});
}

} // namespace lks::delta
