/* The gated delta net over short runs: decodes, and rounds of drafts.
 *
 * An item is one value head of one run. A block takes a range of them in turn, and its warps have
 * three roles:
 *
 *     8 holders   keep S in their registers, apply its log and run the recurrence
 *     3 mixers    convolve q, k and v; the last also does the gated norm
 *     1 scout     finds the next items' states and sends for them, and works out the gates
 *
 * All of them meet twice for each token: when its inputs are in shared memory, and when o is.
 * While memory is busy, even a load that hits L2 takes over 1 µs. So inputs and tables are read at
 * least one item ahead.
 *
 * A Source says how states get to the block. Items are numbered from 0 in each block.
 *
 *     AHEAD                   how many items the scout is ahead of the others
 *     BESIDE_GEMM             whether the block starts well before its inputs exist
 *     prefetch(tile, bytes)   a lane's tile of the next state that will be fetched
 *     fetch(n, tile, bytes)   the same, once nobody reads the state of item n - AHEAD
 *     wait(n, item)           that state, as something with an at()
 *     read(column, from)      a lane's rows of a column of it */
#pragma once

#include <algorithm>

#include "kernels/cuda/recurrent/delta_net.cuh"

namespace lks::delta
{

constexpr int HOLDERS = 8, SCOUT = HOLDERS + LKS_DELTA_PARTS, STEP_THREADS = 32 * (SCOUT + 1);
constexpr int COLUMNS = DIM / (HOLDERS * WARP_COLUMNS); /* of a lane, side by side */
constexpr int HEAD_TILES = LKS_DELTA_HEAD_BYTES / LKS_STATE_TILE;

/* Neighbouring lanes share a column, so that they load whole lines of S. */
constexpr int GAP = 1;
using Column = Rows<GAP>;

void launch_staged_step(Device &d, const lks_delta_net_args &a);

/* A block has at most 32 items, so that the lanes of a warp can look after one each. */
inline int step_blocks(const Device &d, const lks_delta_net_args &a)
{
    const int items = a.n_runs * a.value_heads;

    return std::min(items, LKS_CEIL_DIV(items, 32 * d.multiprocessors) * d.multiprocessors);
}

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

/* The block's item for this lane. It has no tokens if there is none, or if its run is long. */
__device__ __forceinline__ Item own_item(const lks_delta_net_args &a)
{
    const unsigned items = a.n_runs * a.value_heads, lane = threadIdx.x % 32;
    const unsigned each = items / gridDim.x, extra = items % gridDim.x;
    const unsigned number = blockIdx.x * each + min(blockIdx.x, extra) + lane;
    Item item = {{}, int(number / a.value_heads), int(number % a.value_heads)};

    if (lane < each + (blockIdx.x < extra))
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

/* A warp's way through the items that its lanes look after. */
struct Queue {
    unsigned lanes;

    __device__ __forceinline__ explicit Queue(const Item &own)
        : lanes(__ballot_sync(ALL_LANES, own.run.n_tokens))
    {
    }

    __device__ __forceinline__ bool empty() const
    {
        return !lanes;
    }

    __device__ __forceinline__ bool is_first() const
    {
        return int(threadIdx.x % 32) == __ffs(lanes) - 1;
    }

    __device__ __forceinline__ int of_first(int own) const
    {
        return __shfl_sync(ALL_LANES, own, __ffs(lanes) - 1);
    }

    __device__ __forceinline__ void pop()
    {
        lanes &= lanes - 1;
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

template <class Source>
struct alignas(16) Shared {
    float mixed[LKS_DELTA_PARTS][DIM]; /* A column's o replaces its v. */
    float decay, beta;
    FoundItem items[Source::AHEAD + 1]; /* The scout writes one between a token's two meetings. */

    __device__ __forceinline__ FoundItem &item(unsigned n)
    {
        return items[n % (Source::AHEAD + 1)];
    }
};

__device__ __forceinline__ void meet()
{
    sync_named(0, STEP_THREADS);
}

/* Calls f(n, item, its tokens) for each of the block's items, once the scout has found the first.
 */
template <class Source, class F>
__device__ __forceinline__ void for_items(Shared<Source> &s, F f)
{
    meet();
    for (unsigned n = 0; const int tokens = uniform(s.item(n).run.n_tokens); n++)
        f(n, s.item(n), tokens);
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

/* With the updates in its log, up to the slot `end`. */
template <class Source, class H>
__device__ __forceinline__ void load_state(const H &stored, unsigned end, Column (&state)[COLUMNS])
{
    const float *columns = column_of(stored, own_columns());

#pragma unroll
    for (int c = 0; c < COLUMNS; c++)
        Source::read(state[c], columns + c * DIM);
#pragma unroll 1
    for (unsigned i = header_of(stored).first; i < end; i++) {
        const lks_delta_update &update = update_of(stored, i);
        const float decay = header_of(stored).decays[i];
        const Float4 d = float4_at(update.d, own_columns());
        Column k;

        k.read(update.k);
#pragma unroll
        for (int c = 0; c < COLUMNS; c++)
            state[c].update(decay, k, d.at[c]);
    }
}

/* With an empty log. `position` is that of the next token. */
__device__ __forceinline__ void store_state(const Target &target, int position,
                                            const Column (&state)[COLUMNS])
{
    float *columns = column_of(target, own_columns());

#pragma unroll
    for (int c = 0; c < COLUMNS; c++)
        state[c].store(columns + c * DIM);
    if (threadIdx.x == 0)
        header_of(target).first = lks_delta_log_slot(position, target.item.head);
}

template <class Source>
__device__ __forceinline__ Token<GAP> read_token(const Shared<Source> &s)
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

template <class Source>
__device__ __forceinline__ void hold(const lks_delta_net_args &a, Shared<Source> &s,
                                     const Source &source)
{
    for_items(s, [&](unsigned n, const FoundItem &item, int tokens) {
        const auto &stored = source.wait(n, item);
        Column state[COLUMNS] = {};

        if (uniform(item.loads()))
            load_state<Source>(stored, item.slot, state);
        for (int t = 0; t < tokens; t++) {
            meet();

            const Token<GAP> x = read_token(s);
            const Response r = respond(state, x);
            const float o = Output<GAP, COLUMNS>(x, r).join();
            __syncwarp();
            if (Column::lane() < COLUMNS)
                s.mixed[LKS_DELTA_V][own_columns() + Column::lane()] = o;
            meet();

            if (Column::lane() == 0 && t < item.appended)
                float4_at(update_of(item, item.slot + t).d, own_columns()) = r.d;
            if (t + 1 == tokens && !uniform(item.writes_s))
                return;
#pragma unroll
            for (int c = 0; c < COLUMNS; c++)
                state[c].update(x.decay.at[c], x.k, r.d.at[c]);
            item.for_stores(t + 1, [&](lks_state_store store) {
                if (!item.appends(store))
                    store_state({a, item, store.state}, item.run.position + t + 1, state);
            });
        }
    });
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

/* What a mixer has read ahead: the next token's inputs, and the next item's taps. */
struct Upcoming {
    const lks_delta_net_args &a;
    const bool norms;
    const Item own;
    const int own_channel;
    Queue queue;
    Taps taps = {};
    uint2 x = {}, z = {};

    __device__ __forceinline__ Upcoming(const lks_delta_net_args &a, int part)
        : a(a), norms(part == LKS_DELTA_V && a.out), own(own_item(a)),
          own_channel(lks_delta_channel(&a, own.head, part)), queue(own)
    {
    }

    __device__ __forceinline__ void read_taps()
    {
        if (!queue.empty())
            taps.load(a, queue.of_first(own_channel) + own_channels());
    }

    /* Token t of the first item in the queue. */
    __device__ __forceinline__ void read_inputs(int t)
    {
        const int row = queue.of_first(own.run.first_row) + t;
        const int channel = queue.of_first(own_channel), head = queue.of_first(own.head);

        if (!queue.empty())
            x = half4(row_of(a, a.x, row), channel + own_channels());
        if (!queue.empty() && norms)
            z = half4(row_of(a, a.z, row), head * DIM + own_channels());
    }

    __device__ __forceinline__ void start()
    {
        pdl_wait();
        read_inputs(0);
    }

    __device__ __forceinline__ void move_past(int t, int tokens)
    {
        if (t + 1 == tokens) {
            queue.pop();
            read_taps();
        }
        read_inputs(t + 1 == tokens ? 0 : t + 1);
    }
};

template <class T, class Source>
__device__ __forceinline__ void mix(const lks_delta_net_args &a, Shared<Source> &s,
                                    const Source &source, int part)
{
    const int own = own_channels();
    Upcoming next(a, part);
    const Float4 norm_weight = next.norms ? float4_at(a.norm_weight, own) : Float4{};

    next.read_taps();
    for_items(s, [&](unsigned n, const FoundItem &item, int tokens) {
        Window window = {};

        if (n == 0 && !Source::BESIDE_GEMM)
            next.start();

        const auto &stored = source.wait(n, item);
#pragma unroll
        for (int row = 0; row < HISTORY && item.loads(); row++)
            window.rows[row] = history_of(stored, part, row, own);
        if (n == 0 && Source::BESIDE_GEMM)
            next.start();
        for (int t = 0; t < tokens; t++) {
            const uint2 z = next.z;
            Float4 u = window.convolve<T>(next.taps, next.x);

            if (part != LKS_DELTA_V)
                u = normalised(u, part);
            float4_at(s.mixed[part], own) = u;
            meet();

            next.move_past(t, tokens);
            if (part == LKS_DELTA_K && t < item.appended)
                float4_at(update_of(item, item.slot + t).k, own) = u;
            item.for_stores(t + 1, [&](lks_state_store store) {
                window.store(Target{a, item, store.state}, part, own);
            });
            meet();

            if (next.norms) {
                const int64_t row = item.run.first_row + t;
                const uint2 o = pack4<T>(float4_at(s.mixed[LKS_DELTA_V], own));

                half4(a.out, (row * a.value_heads + item.head) * DIM + own) =
                    a.longest_run > SHORT_RUN ? o : gated_norm<T>(a, norm_weight, o, z);
            }
        }
        keep_rows(a, item.run, item.index, item.head, part);
    });
}

/* The next item that the scout will send for. A lane has one tile of its state. */
struct Sighting {
    const lks_delta_net_args &a;
    const Item &own;
    Queue queue;
    char *tile;
    int bytes; /* of the whole state, up to the end of its log; 0 if it loads none */

    __device__ __forceinline__ Sighting(const lks_delta_net_args &a, const Item &own)
        : a(a), own(own), queue(own)
    {
        find();
    }

    __device__ __forceinline__ void find()
    {
        const int load = queue.of_first(own.run.load), head = queue.of_first(own.head);
        const int slot = queue.of_first(own.slot), lane = threadIdx.x % 32;

        bytes = queue.empty() || load == LKS_NO_STATE ? 0 : lks_delta_update_offset(slot);
        tile = bytes && lane < HEAD_TILES ? lks_delta_at(&a, load, head, lane * LKS_STATE_TILE)
                                          : nullptr;
    }

    __device__ __forceinline__ void move_on()
    {
        queue.pop();
        find();
    }

    /* Makes it the block's item n. */
    template <class Source>
    __device__ __forceinline__ void send_for(unsigned n, Shared<Source> &s,
                                             const Source &source) const
    {
        FoundItem &item = s.item(n);

        if (threadIdx.x % 32 < HEAD_TILES)
            item.tiles[threadIdx.x % 32] = tile;
        if (queue.is_first())
            static_cast<Item &>(item) = own;
        if (queue.empty())
            item.run.n_tokens = 0;
        else
            source.fetch(n, tile, bytes);
    }
};

/* How many of a state's first `bytes` are in this lane's tile; may be negative. */
__device__ __forceinline__ int in_own_tile(int bytes)
{
    return min(bytes - int(threadIdx.x % 32) * LKS_STATE_TILE, LKS_STATE_TILE);
}

/* Every lane has the next gates of its own item, and works on them in each turn. */
template <class T, class Source>
__device__ __forceinline__ void scout(const lks_delta_net_args &a, Shared<Source> &s,
                                      const Source &source)
{
    const Item own = own_item(a);
    const uint16_t *x = row_of(a, a.x, own.run.first_row) + own.head;
    Sighting next(a, own);
    uint16_t raw_a = 0, raw_b = 0;
    Queue queue(own);

#pragma unroll 1
    for (int n = 0; n < Source::AHEAD; n++) {
        if (n)
            next.move_on();
        next.send_for(n, s, source);
    }
    meet();

    const Decay own_decay(a, own.head);
    for (unsigned n = 0; !queue.empty(); n++, queue.pop()) {
        const int tokens = queue.of_first(own.run.n_tokens);
        const bool owns = queue.is_first();

        next.move_on();
        source.prefetch(next.tile, next.bytes);
        if (n == 0)
            pdl_wait();
        if (n == 0 && own.run.n_tokens)
            raw_a = x[a.a_column], raw_b = x[a.b_column];
        for (int t = 0; t < tokens; t++) {
            const float decay = own_decay(unpack<T>(raw_a).x), beta = sigmoid(unpack<T>(raw_b).x);

            if (owns)
                s.decay = decay, s.beta = beta;
            meet();

            if (owns && t + 1 < tokens) {
                x += a.stride;
                raw_a = x[a.a_column], raw_b = x[a.b_column];
            }
            if (owns && t < own.appended)
                header_of(s.item(n)).decays[own.slot + t] = decay;
            if (t == 0)
                next.send_for(n + Source::AHEAD, s, source);
            meet();
        }
    }
    pdl_wait(); /* for a launch without items */
}

/* The body of a kernel. Launch: step_blocks() of STEP_THREADS. */
template <class T, class Source>
__device__ __forceinline__ void run_step(const lks_delta_net_args &a, Shared<Source> &s,
                                         const Source &source)
{
    const int warp = uniform(threadIdx.x / 32);

    pdl_launch_dependents();
    if (warp < HOLDERS)
        hold(a, s, source);
    else if (warp < SCOUT)
        mix<T>(a, s, source, warp - HOLDERS);
    else
        scout<T>(a, s, source);
}

} // namespace lks::delta
