/* Attention for tiles of at most 16 rows for a KV head. See attention.cuh for the maths and
 * the order.
 *
 * Launch: the plan gives every block an equal work item, whatever the sequences'
 *         lengths. Four warps share a span: each scores 32 of its keys, and then multiplies all of
 *         p by a quarter of v's columns. Loads run two stages ahead: the next K loads behind the
 *         softmax, and the next V behind the scores. The first span loads while rope_append still
 *         runs, unless it may have new keys or is the block's only one.
 *
 * A block that has a head's first span folds as it goes. One that starts further on cannot, as the
 * fold runs left to right, so it saves each span's state for merge.cu. */
#pragma once

#include "kernels/cuda/attention/decode_tile.cuh"

namespace lks
{

/* What a kernel can do. */
enum Variant { CAUSAL, SHARED_PREFIX, MASKED /* or with ALiBi */, ANY };

/* One span of one KV head, for one decode tile. */
struct KvTile {
    DecodeTile of;
    int decode_tile, head, index; /* among the head's spans */

    __device__ __forceinline__ int rows(const Attention &a) const
    {
        return of.seq.q_len * a.heads.group;
    }

    __device__ __forceinline__ Halves halves(const Attention &a) const
    {
        return {rows(a) > DECODE_ROWS / 2};
    }

    __device__ __forceinline__ Query query(const Attention &a, int half) const
    {
        return Query(a, of.seq, head, row_of(half));
    }

    /* Leaves some parts of the thread's rows for merge.cu, from the part `first` on. */
    template <int D, class Part>
    __device__ __forceinline__ void save(const Attention &a, const RowState (&state)[2],
                                         const Part *parts, int first, int count) const
    {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int number = of.first_state + (head * of.spans + index) * rows(a) + row_of(half);
            auto *to = reinterpret_cast<float2 *>(a.plan.states + int64_t(number) * (D + 4));

            if (row_of(half) >= rows(a))
                continue;
#pragma unroll
            for (int i = 0; i < count; i++)
                parts[i].save(half, to + (first + i) * Part::WIDTH / 2);
            if (first == 0 && threadIdx.x < 32 && threadIdx.x % 4 == 0)
                to[D / 2] = {state[half].m, state[half].l};
        }
    }
};

/* Moves along the list of KV tiles, and knows which span each stands for. */
template <Variant VARIANT>
struct Cursor : KvTile {
    SpanWalk walk;
    Seen seen;

    __device__ __forceinline__ Cursor(const Attention &a, const DecodeTile &in,
                                      const WorkItem &start)
        : KvTile{in, start.decode_tile, start.head, start.index},
          walk(a.mask, Viewers(a, in.seq, head, 0, DECODE_ROWS, 1), shared_spans() + start.skip)
    {
        find_span(a);
    }

    __device__ __forceinline__ int shared_spans() const
    {
        return VARIANT == SHARED_PREFIX || VARIANT == ANY ? of.shared_spans : 0;
    }

    __device__ __forceinline__ void advance(const Attention &a)
    {
        if (++index < of.spans)
            return find_span(a);
        if (++head == a.heads.kv_heads) {
            head = 0;
            of = a.plan.decode_tiles[++decode_tile];
        }
        *this = Cursor(a, of, {decode_tile, head, 0, 0, 0});
    }

    __device__ __forceinline__ Keys keys(const Attention &a) const
    {
        return Keys(a, of.seq, head, seen.span, seen.halves);
    }

  private:
    __device__ __forceinline__ void find_span(const Attention &a)
    {
        if constexpr (VARIANT >= MASKED)
            seen = walk.next(a.mask);
        else
            seen = {shared_spans() + index, 3};
    }
};

/* A thread's share of the spans that 16 rows have folded. */
template <int D, class Part>
struct Total {
    static constexpr int PARTS = D / Part::WIDTH;

    RowState state[2];
    Part parts[PARTS];

    /* Starts from the state that the prefix pass left. */
    __device__ __forceinline__ void load_prefix(const Attention &a, const KvTile &at)
    {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const Query mine = at.query(a, half);

            if (!mine.valid)
                continue;
            const float2 *from =
                a.prefix_state(at.of.first_token + mine.token - at.of.seq.q_start, mine.head);
#pragma unroll
            for (int i = 0; i < PARTS; i++)
                parts[i].load(half, from + i * Part::WIDTH / 2);
            state[half] = {from[D / 2].x, from[D / 2].y};
        }
    }

    template <class T>
    __device__ __forceinline__ void store(const Attention &a, const KvTile &at) const
    {
        at.halves(a).each([&](int half) {
            const Query mine = at.query(a, half);
            const float inverse = state[half].inverse(a, mine);

#pragma unroll
            for (int i = 0; i < PARTS; i++)
                parts[i].template store<T>(half, mine.out(a) + i * Part::WIDTH, mine.valid,
                                           inverse);
        });
    }
};

template <bool PLAIN>
__device__ __forceinline__ RowMasks<PLAIN> masks_of(const Attention &a, const KvTile &at)
{
    RowMasks<PLAIN> masks;

#pragma unroll
    for (int half = 0; half < 2; half++)
        masks.set(a, half, at.query(a, half));
    return masks;
}

/* The most blocks that a multiprocessor should hold. Small tiles need more to keep memory busy. */
__host__ __device__ constexpr int blocks_each(int head_dim, Cache cache)
{
    const int row_bytes = cache == FP8_CACHE ? head_dim : 2 * head_dim;

    return cache != EITHER_CACHE && row_bytes <= 128 ? MOST_DECODE_BLOCKS : 2;
}

/* Waits for the kernel before, and starts to load a work item's queries and first two stages. */
template <class Block, Variant VARIANT>
__device__ __forceinline__ void begin_loads(const Attention &a, Block &block, Cursor<VARIANT> at,
                                            const Keys &keys, int kv_tiles, uint64_t policy)
{
    const Sequence seq = at.of.seq;
    const int head = at.head;
    /* Not q_len: the keys of a sequence's other decode tiles are new too. */
    const bool early = kv_tiles > 1 && (at.seen.span + 1) * SPAN <= seq.kv_len - a.decode_tokens;

    if (!early) {
        block.prefetch(a, keys);
        pdl_wait();
        block.load_queries(a, seq, head);
    }
#pragma unroll
    for (int stage = 0; stage < 2; stage++) {
        block.load(a, keys, stage, policy);
        commit_copies();
    }
    if (early) {
        at.advance(a);
        block.prefetch(a, at.keys(a));
        pdl_wait();
        block.load_queries(a, seq, head);
        commit_copies();
        commit_copies(); /* The first wait leaves one group on its way. */
    }
}

template <class T, int D, Cache CACHE, Variant VARIANT>
__global__ void __launch_bounds__(DECODE_THREADS, LKS_MAX(blocks_each(D, CACHE), D <= 128 ? 3 : 2))
    decode_attention(const __grid_constant__ Attention a)
{
    using Block = DecodeBlock<T, D, CACHE>;
    constexpr int PARTS = Block::PARTS;
    extern __shared__ __align__(128) char memory[];
    Block &block = *reinterpret_cast<Block *>(memory);
    const uint64_t policy = l2_policy(true);
    const WorkItem item = a.plan.items[blockIdx.x];

    pdl_launch_dependents();
    if (item.kv_tiles == 0) {
        if (blockIdx.x == 0)
            pdl_wait();
        return;
    }
    Cursor<VARIANT> at(a, a.plan.decode_tiles[item.decode_tile], item);
    Keys keys = at.keys(a);
    block.clear_weights();
    begin_loads(a, block, at, keys, item.kv_tiles, policy);

    auto masks = masks_of<(VARIANT < MASKED)>(a, at);
    Total<D, typename Block::Part> total;
    bool leads = at.index == 0;
    for (int left = item.kv_tiles; left > 0; left--) {
        Cursor<VARIANT> next = at;
        const Keys these = keys;
        const Halves halves = at.halves(a);
        RowState span[2];
        Fold folds[2];
        float s[16] = {};
        /* Fills the tile that `done` has left with the stage two on, which may be the next span's.
         */
        const auto refill = [&](int done) {
            if (done + 2 < 2 * PARTS)
                block.load(a, these, done + 2, policy);
            else if (left > 1)
                block.load(a, keys, done + 2 - 2 * PARTS, policy);
            commit_copies();
        };

        if (at.index == 0 && at.shared_spans())
            total.load_prefix(a, at);
        if (left > 1) {
            next.advance(a);
            keys = next.keys(a);
        }
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            block.wait(a, part);
            block.score(part, s);
            if (part == PARTS - 1) {
                masks.apply(a, at.seen.span * SPAN + threadIdx.x / 32 * 32, s);
                halves.each([&](int half) { block.share_maximum(half, s); });
            }
            __syncthreads();
            if (part == PARTS - 1 && left > 1 && next.index == 0)
                block.load_queries(a, next.of.seq, next.head);
            refill(part);
        }
        halves.each([&](int half) { span[half].m = block.weigh(a, half, s); });
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            block.wait(a, PARTS + part);
            const typename Block::Part o = block.gather(part);
            if (part == 0)
                halves.each([&](int half) { span[half].l = block.add_sums(half); });
            __syncthreads();
            refill(PARTS + part);

            if (!leads) {
                at.template save<D>(a, span, &o, part, 1);
                continue;
            }
            halves.each([&](int half) {
                if (part == 0)
                    folds[half] = total.state[half].fold(span[half]);
                total.parts[part].fold(half, folds[half], o);
            });
        }
        if (at.index == at.of.spans - 1) {
            if (leads)
                total.template store<T>(a, at);
            total = {};
            leads = true;
            masks = masks_of<(VARIANT < MASKED)>(a, next);
        } else if (leads && left == 1) {
            at.template save<D>(a, total.state, total.parts, 0, PARTS);
        }
        at = next;
    }
}

struct DecodeLaunch {
    void (*kernel)(Attention);
    Grid grid;
    int blocks_each;
};

template <int D, Cache CACHE, Variant VARIANT>
DecodeLaunch decode_launch(const Device &d, lks_dtype dtype)
{
    constexpr int EACH = blocks_each(D, CACHE);
    /* Where one more block just fits, some multiprocessors get too many and others too few, which
     * costs a tenth. So it asks for room that no more can have. */
    const size_t room = D > 64 || EACH > 2 ? d.max_shared / (EACH + 1) + 1024 : 0;

    return {LKS_FOR_DTYPE(dtype, decode_attention<T, D, CACHE, VARIANT>),
            {1, DECODE_THREADS, LKS_MAX(sizeof(DecodeBlock<bf16, D, CACHE>), room)},
            EACH};
}

/* No kernel if the portable one must serve. */
DecodeLaunch hopper_decode(const Device &d, lks_dtype dtype, int head_dim, bool fp8,
                           Variant variant);

} // namespace lks
