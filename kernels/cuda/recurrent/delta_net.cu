/* The gated delta net. A step of decodes, or of rounds of drafts, is one launch of `step`. One with
 * longer runs has scan.cu before that, and `finish` after it.
 *
 * An item of `step` is one value head of one short run. A block takes its items in turn, and its
 * warps have three roles:
 *
 *     8 holders    keep S in their registers, apply its log and run the recurrence
 *     3 mixers     convolve q, k and v; the last also does the gated norm
 *     1 scout      finds the next items' states and asks L2 for them, and works out the gates
 *
 * All of them meet twice for each token: when its inputs are in shared memory, and when o is.
 * The time goes to reading states, so the scout keeps memory busy while the others compute. A block
 * is small enough to run beside a GEMM's: it loads its first state while the GEMM before it ends,
 * and the one after it loads weights meanwhile. */
#include <algorithm>

#include "kernels/cuda/recurrent/delta_net.cuh"

namespace lks
{
namespace delta
{
namespace
{

constexpr int HOLDERS = 8, SCOUT = HOLDERS + LKS_DELTA_PARTS, THREADS = 32 * (SCOUT + 1);
constexpr int COLUMNS = DIM / (HOLDERS * WARP_COLUMNS); /* of a lane, side by side */
constexpr int BLOCK_ITEMS = 32; /* at most: one for each lane of the scout */
constexpr int HEAD_TILES = LKS_DELTA_HEAD_BYTES / LKS_STATE_TILE;

/* Neighbouring lanes share a column, so that they load whole lines of S. */
constexpr int GAP = 1;
using Column = Rows<GAP>;

struct Item {
    lks_state_run run; /* A block's last item is followed by one with no tokens. */
    int index, head;   /* of the run, and the value head */
    int8_t slot;       /* in the log, of the first token */
    int8_t appended;   /* tokens whose updates go to the log */
    bool writes_s;

    __device__ __forceinline__ bool loads() const
    {
        return run.load != LKS_NO_STATE;
    }

    __device__ __forceinline__ bool appends(lks_state_store store) const
    {
        return store.state == run.load && store.after <= appended;
    }

    /* Calls f with each store that comes after so many tokens. */
    template <class F>
    __device__ __forceinline__ void for_stores(int after, F f) const
    {
#pragma unroll 1
        for (int i = 0; i < run.n_stores; i++) {
            if (run.stores[i].after == after)
                f(run.stores[i]);
        }
    }
};

/* With the tiles of the state that it loads. */
struct FoundItem : Item {
    char *tiles[HEAD_TILES];

    __device__ __forceinline__ char *at(unsigned offset) const
    {
        char *tile = tiles[offset / LKS_STATE_TILE];

        __builtin_assume(__isGlobal(tile));
        return tile + offset % LKS_STATE_TILE;
    }
};

/* Where one of an item's stores goes. Only a save has to look at the tables. */
struct Target {
    const lks_delta_net_args &a;
    const FoundItem &item;
    int32_t state;

    __device__ __forceinline__ char *at(int offset) const
    {
        return state == item.run.load ? item.at(offset)
                                      : lks_delta_at(&a, state, item.head, offset);
    }
};

struct alignas(16) Shared {
    float mixed[LKS_DELTA_PARTS][DIM]; /* A column's o replaces its v. */
    float decay, beta;
    FoundItem items[2]; /* The scout writes the next between a token's two meetings. */
};

static_assert(sizeof(Shared) <= 2048, "what a GEMM's block leaves");

__device__ __forceinline__ void meet()
{
    sync_named(0, THREADS);
}

template <class F>
__device__ __forceinline__ void for_items(const Shared &s, F f)
{
    meet();
    for (int turn = 0; const int tokens = uniform(s.items[turn].run.n_tokens); turn ^= 1)
        f(s.items[turn], tokens);
}

/* The first of a lane's four channels of a head. */
__device__ __forceinline__ int own_channels()
{
    return threadIdx.x % 32 * 4;
}

__device__ __forceinline__ int own_columns()
{
    return (threadIdx.x / 32 * WARP_COLUMNS + Column::column()) * COLUMNS;
}

/* With the updates in its log. */
__device__ __forceinline__ void load_state(const FoundItem &item, Column (&state)[COLUMNS])
{
    const unsigned end = item.slot;
    const float *columns = column_of(item, own_columns());

#pragma unroll
    for (int c = 0; c < COLUMNS; c++)
        state[c].load(columns + c * DIM);
#pragma unroll 1
    for (unsigned i = header_of(item).first; i < end; i++) {
        const lks_delta_update &update = update_of(item, i);
        const float decay = header_of(item).decays[i];
        const Float4 d = float4_at(update.d, own_columns());
        Column k;

        k.read(update.k);
#pragma unroll
        for (int c = 0; c < COLUMNS; c++)
            state[c].update(decay, k, d.at[c]);
    }
}

__device__ __forceinline__ Token<GAP> read_token(const Shared &s)
{
    Token<GAP> x;

    x.k.read(s.mixed[LKS_DELTA_K]);
    x.q.read(s.mixed[LKS_DELTA_Q]);
    x.kq = dot(x.k, x.q);
    x.v = float4_at(s.mixed[LKS_DELTA_V], own_columns());
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
        x.decay.at[c] = s.decay;
        x.beta.at[c] = s.beta;
    }
    return x;
}

__device__ __forceinline__ void hold(const lks_delta_net_args &a, Shared &s, const FoundItem &item,
                                     int tokens)
{
    Column state[COLUMNS] = {};

    if (uniform(item.loads()))
        load_state(item, state);
    for (int t = 0; t < tokens; t++) {
        meet();

        const Token<GAP> x = read_token(s);
        const Response r = respond(state, x);
        __syncwarp();
        if (Column::first() == 0)
            float4_at(s.mixed[LKS_DELTA_V], own_columns()) = r.o;
        meet();

        if (Column::first() == 0 && t < item.appended)
            float4_at(update_of(item, item.slot + t).d, own_columns()) = r.d;
        if (t + 1 == tokens && !uniform(item.writes_s))
            return;
#pragma unroll
        for (int c = 0; c < COLUMNS; c++)
            state[c].update(x.decay.at[c], x.k, r.d.at[c]);
        item.for_stores(t + 1, [&](lks_state_store store) {
            if (item.appends(store))
                return;

            const Target target = {a, item, store.state};
            float *columns = column_of(target, own_columns());
#pragma unroll
            for (int c = 0; c < COLUMNS; c++)
                state[c].store(columns + c * DIM);
            if (threadIdx.x == 0)
                header_of(target).first = lks_delta_log_slot(item.run.position + t + 1, item.head);
        });
    }
}

/* The run's heads share the work, and each has the warps of q and k for it. */
__device__ __forceinline__ void keep_rows(const lks_delta_net_args &a, const lks_state_run &run,
                                          int index, int head, int part)
{
    constexpr int TEAM = 64;
    const lks_delta_keep &keep = a.keep;
    const int first = run.first_row + run.n_tokens - keep.rows, size = keep.rows * keep.columns;
    const int own = head * TEAM + part * 32 + threadIdx.x % 32;

    if (index >= keep.runs || part == LKS_DELTA_V)
        return;
    for (int i = 8 * own; i < size; i += 8 * TEAM * a.value_heads)
        half8(keep.out, int64_t(index) * size + i) =
            half8(row_of(a, a.x, first + i / keep.columns), i % keep.columns);
}

template <class T>
__device__ __forceinline__ void mix(const lks_delta_net_args &a, Shared &s, const FoundItem &item,
                                    int tokens, int part)
{
    const int own = own_channels(), head = item.head, first_row = item.run.first_row;
    const int channel = lks_delta_channel(&a, head, part) + own;
    const bool norms = part == LKS_DELTA_V && a.out;
    const Float4 norm_weight = norms ? float4_at(a.norm_weight, own) : Float4{};
    Window window = {};
    Taps taps;

    taps.load(a, channel);
#pragma unroll
    for (int row = 0; row < HISTORY && item.loads(); row++)
        window.rows[row] = history_of(item, part, row, own);
    pdl_wait();

    uint2 next = half4(row_of(a, a.x, first_row), channel);
    for (int t = 0; t < tokens; t++) {
        const int row = first_row + t;
        const uint2 input = next,
                    z = norms ? half4(row_of(a, a.z, row), head * DIM + own) : uint2{};

        if (t + 1 < tokens)
            next = half4(row_of(a, a.x, row + 1), channel);

        Float4 u = window.convolve<T>(taps, input);
        if (part != LKS_DELTA_V)
            u = normalised(u, part);
        float4_at(s.mixed[part], own) = u;
        meet();

        if (part == LKS_DELTA_K && t < item.appended)
            float4_at(update_of(item, item.slot + t).k, own) = u;
        item.for_stores(t + 1, [&](lks_state_store store) {
            window.store(Target{a, item, store.state}, part, own);
        });
        meet();

        if (norms) {
            const uint2 o = pack4<T>(float4_at(s.mixed[LKS_DELTA_V], own));

            half4(a.out, (int64_t(row) * a.value_heads + head) * DIM + own) =
                a.longest_run > SHORT_RUN ? o : gated_norm<T>(a, norm_weight, o, z);
        }
    }
    keep_rows(a, item.run, item.index, head, part);
}

/* The block's item that this lane of the scout looks after. It has no tokens if there is none.
 * Each round of items is dealt one block further on than the last, which gives every block its
 * share of the heads that write S. */
__device__ __forceinline__ Item own_item(const lks_delta_net_args &a)
{
    const unsigned round = threadIdx.x % 32;
    const unsigned number = round * gridDim.x + (blockIdx.x + round) % gridDim.x;
    Item item = {{}, int(number / a.value_heads), int(number % a.value_heads)};

    if (item.index < a.n_runs)
        item.run = a.runs[item.index];
    if (item.run.n_tokens > SHORT_RUN)
        item.run.n_tokens = 0;
    item.slot = lks_delta_log_slot(item.run.position, item.head);
#pragma unroll
    for (int i = 0; i < 1 + LKS_MAX_STATE_SAVES; i++) {
        const lks_state_store store = item.run.stores[i];
        const bool fits = store.state == item.run.load && item.slot + store.after <= LKS_DELTA_LOG;

        if (i < item.run.n_stores && fits)
            item.appended = store.after;
        else if (i < item.run.n_stores)
            item.writes_s = true;
    }
    return item;
}

/* Sets of items are masks of the scout's lanes. These take the first of one. */
struct Scout {
    const lks_delta_net_args &a;
    const Item own;

    /* A tile for each lane, or null. */
    __device__ __forceinline__ char *find_tile(unsigned items) const
    {
        const int lane = threadIdx.x % 32, owner = __ffs(items) - 1;
        const int load = __shfl_sync(ALL_LANES, own.run.load, owner);
        const int head = __shfl_sync(ALL_LANES, own.head, owner);

        return items && load != LKS_NO_STATE && lane < HEAD_TILES
                   ? lks_delta_at(&a, load, head, lane * LKS_STATE_TILE)
                   : nullptr;
    }

    __device__ __forceinline__ void prefetch(unsigned items) const
    {
        const int slot = __shfl_sync(ALL_LANES, own.slot, __ffs(items) - 1);
        const int end = lks_delta_update_offset(slot);
        const int bytes = min(end - int(threadIdx.x % 32) * LKS_STATE_TILE, LKS_STATE_TILE);
        const char *tile = find_tile(items);

#pragma unroll 1
        for (int i = 0; tile && i < bytes; i += 128)
            prefetch_l2(tile + i);
    }

    __device__ __forceinline__ void publish(unsigned items, char *tile, FoundItem &to) const
    {
        const int lane = threadIdx.x % 32;

        if (lane < HEAD_TILES)
            to.tiles[lane] = tile;
        if (!items)
            to.run.n_tokens = 0;
        else if (lane == __ffs(items) - 1)
            static_cast<Item &>(to) = own;
    }
};

template <class T>
__device__ __forceinline__ void scout(const lks_delta_net_args &a, Shared &s)
{
    const Scout scout = {a, own_item(a)};
    unsigned left = __ballot_sync(ALL_LANES, scout.own.run.n_tokens);

    scout.publish(left, scout.find_tile(left), s.items[0]);
    meet();

    const Decay own_decay(a, scout.own.head);
    for (int turn = 0; left; turn ^= 1) {
        const FoundItem &item = s.items[turn];
        const bool owns = threadIdx.x % 32 == __ffs(left) - 1;
        const int tokens = uniform(item.run.n_tokens);
        const uint16_t *x = row_of(a, a.x, item.run.first_row) + item.head;

        left &= left - 1;

        char *next_tile = scout.find_tile(left);
        pdl_wait();
        for (int t = 0; t < tokens; t++, x += a.stride) {
            const uint16_t raw_a = x[a.a_column], raw_b = x[a.b_column];

            if (t == 0)
                scout.prefetch(left);

            const float decay = own_decay(unpack<T>(raw_a).x);
            if (owns) {
                s.decay = decay;
                s.beta = sigmoid(unpack<T>(raw_b).x);
            }
            meet();

            if (t == 0)
                scout.publish(left, next_tile, s.items[turn ^ 1]);
            if (owns && t < item.appended)
                header_of(item).decays[item.slot + t] = decay;
            meet();
        }
    }
    pdl_wait();
}

/* So few registers leave room for a GEMM's block. CUDA 12.3 cannot ask for that. */
#if CUDART_VERSION >= 12040
#define LKS_STEP_BOUNDS __maxnreg__(104)
#else
#define LKS_STEP_BOUNDS __launch_bounds__(THREADS)
#endif

template <class T>
__global__ void LKS_STEP_BOUNDS step(const __grid_constant__ lks_delta_net_args a)
{
    __shared__ Shared s;
    const int warp = uniform(threadIdx.x / 32);

    pdl_launch_dependents();
    if (warp < HOLDERS)
        for_items(s, [&](const FoundItem &item, int tokens) { hold(a, s, item, tokens); });
    else if (warp < SCOUT)
        for_items(s, [&](const FoundItem &item, int tokens) {
            mix<T>(a, s, item, tokens, warp - HOLDERS);
        });
    else
        scout<T>(a, s);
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
    const int waves = LKS_CEIL_DIV(items, delta::BLOCK_ITEMS * d.multiprocessors);

    if (!items)
        return;
    if (scans)
        delta::launch_scan(d, *args);
    d.launch("delta_net", {std::min(items, waves * d.multiprocessors), delta::THREADS},
             LKS_FOR_DTYPE(args->dtype, delta::step<T>), *args);
    if (scans)
        d.launch("delta_net's end",
                 {items + (args->out ? args->rows : 0), 32 * delta::FINISH_WARPS},
                 LKS_FOR_DTYPE(args->dtype, delta::finish<T>), *args);
}

} // namespace lks
