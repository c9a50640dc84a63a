/* Attention for tiles of at most 16 rows for a KV head. See attention.cuh for the maths and
 * the order.
 *
 * Launch: the plan gives every block an equal work item, whatever the sequences'
 *         lengths. Four warps share a span: each scores 32 of its keys, and then multiplies all of
 *         p by a quarter of v's columns. The next K loads behind the softmax, and the next V behind
 *         the scores.
 *
 * A block that has a head's first span folds as it goes. One that starts further on cannot, as the
 * fold runs left to right, so it saves each span's state for merge.cu. */
#include <algorithm>

#include "kernels/cuda/attention/mask.cuh"

namespace lks
{
namespace
{

constexpr int THREADS = SPAN, WARPS = THREADS / 32;

/* Each is a kernel of its own, as code slows a short step even where it is jumped over. */
enum Variant { CAUSAL, SHARED_PREFIX, MASKED /* or with ALiBi */ };

/* 16 rows in shared memory that are an odd number of chunks apart, for ldmatrix. */
template <int COLUMNS>
struct Padded {
    static constexpr int PITCH = 2 * COLUMNS + 16;
    uint32_t start;

    __device__ __forceinline__ uint32_t operator()(int row, int chunk) const
    {
        return start + row * PITCH + 16 * chunk;
    }

    /* This lane's address for the A operand at `column`. */
    __device__ __forceinline__ uint32_t operand(int column) const
    {
        return (*this)(threadIdx.x % 16, column / 8 + threadIdx.x / 16 % 2);
    }
};

template <int D>
struct Shared {
    char k[SpanTile<D>::BYTES], v[SpanTile<D>::BYTES];
    char q[DECODE_ROWS * Padded<D>::PITCH], p[DECODE_ROWS * Padded<SPAN>::PITCH];
    float4 most[DECODE_ROWS]; /* from each warp */
    float4 sums[2][32];       /* for each row of each lane, from each warp */
};

/* One span of one KV head, for one decode tile. */
struct KvTile {
    DecodeTile of;
    int decode_tile, head, index; /* among the head's spans */

    __device__ __forceinline__ int rows(const Attention &a) const
    {
        return of.seq.q_len * a.heads.group;
    }

    template <int D>
    __device__ __forceinline__ float *state(const Attention &a, int row) const
    {
        const int number = of.first_state + (head * of.spans + index) * rows(a) + row;

        return a.plan.states + int64_t(number) * (D + 4);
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
          walk(a.mask, Viewers(a, in.seq, head, 0, DECODE_ROWS, 1), start.skip)
    {
        find_span(a);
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

    template <int D>
    __device__ __forceinline__ Keys<D> keys(const Attention &a) const
    {
        return Keys<D>(a, of.seq, head, seen.span, seen.halves);
    }

  private:
    __device__ __forceinline__ void find_span(const Attention &a)
    {
        if constexpr (VARIANT == MASKED)
            seen = walk.next(a.mask);
        else
            seen = {VARIANT == SHARED_PREFIX ? of.shared_spans + index : index, 3};
    }
};

/* A thread's part of 16 rows' softmax. Its warp has every fourth block of 16 columns. */
template <int D>
struct Partial {
    static constexpr int BLOCKS = LKS_CEIL_DIV(D / 16, WARPS);

    RowState state[2];
    float o[BLOCKS][8] = {};

    template <class F>
    static __device__ __forceinline__ void each_block(F f)
    {
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            const int column = 16 * (i * WARPS + threadIdx.x / 32);

            if (D % (16 * WARPS) == 0 || column < D)
                f(i, column);
        }
    }

    static __device__ __forceinline__ int row_of(int half)
    {
        return threadIdx.x % 32 / 4 + 8 * half;
    }

    __device__ __forceinline__ void fold(const Partial &span)
    {
        const Fold folds[2] = {state[0].fold(span.state[0]), state[1].fold(span.state[1])};

#pragma unroll
        for (int i = 0; i < 8 * BLOCKS; i++)
            o[i / 8][i % 8] = folds[i % 4 / 2](o[i / 8][i % 8], span.o[i / 8][i % 8]);
    }

    __device__ __forceinline__ void save(const Attention &a, const KvTile &at) const
    {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (row_of(half) >= at.rows(a))
                continue;
            auto *to = reinterpret_cast<float2 *>(at.state<D>(a, row_of(half)));
            each_block([&](int i, int column) {
                to[column / 2 + threadIdx.x % 4] = {o[i][2 * half], o[i][2 * half + 1]};
                to[column / 2 + threadIdx.x % 4 + 4] = {o[i][2 * half + 4], o[i][2 * half + 5]};
            });
            if (threadIdx.x < 32 && threadIdx.x % 4 == 0)
                to[D / 2] = {state[half].m, state[half].l};
        }
    }

    /* Starts from the state that the prefix pass left. */
    __device__ __forceinline__ void load_prefix(const Attention &a, const KvTile &at)
    {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const Query mine(a, at.of.seq, at.head, row_of(half));

            if (!mine.valid)
                continue;
            const float2 *from =
                a.prefix_state(at.of.first_token + mine.token - at.of.seq.q_start, mine.head);
            each_block([&](int i, int column) {
                const float2 left = from[column / 2 + threadIdx.x % 4];
                const float2 right = from[column / 2 + threadIdx.x % 4 + 4];

                o[i][2 * half] = left.x, o[i][2 * half + 1] = left.y;
                o[i][2 * half + 4] = right.x, o[i][2 * half + 5] = right.y;
            });
            state[half] = {from[D / 2].x, from[D / 2].y};
        }
    }

    template <class T>
    __device__ __forceinline__ void store(const Attention &a, const KvTile &at) const
    {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const Query mine(a, at.of.seq, at.head, row_of(half));
            const float inverse = state[half].inverse(a, mine);

            each_block([&](int i, int column) {
                store_output<T>(mine.valid ? mine.out(a) + column : nullptr, o[i], half, inverse);
            });
        }
    }
};

template <int D>
__device__ __forceinline__ void load_queries(const Attention &a, const KvTile &at, Padded<D> to)
{
    const int row = threadIdx.x / 8;
    const Query mine(a, at.of.seq, at.head, row);

    for (int chunk = threadIdx.x % 8; chunk < D / 8; chunk += 8)
        copy_async(to(row, chunk), mine.q(a) + 8 * chunk, mine.valid);
}

template <int D, bool PLAIN>
__device__ __forceinline__ RowMasks<PLAIN> masks_of(const Attention &a, const KvTile &at)
{
    RowMasks<PLAIN> masks;

#pragma unroll
    for (int half = 0; half < 2; half++)
        masks.set(a, half, Query(a, at.of.seq, at.head, Partial<D>::row_of(half)));
    return masks;
}

/* This warp's 32 keys. Leaves each row's largest score in shared memory. */
template <class T, int D, bool PLAIN>
__device__ __forceinline__ void score(const Attention &a, int span, const RowMasks<PLAIN> &masks,
                                      Shared<D> &shared, float (&s)[16])
{
    const Padded<D> q = {shared_address(shared.q)};
    const SpanTile<D> k = {shared_address(shared.k)};
    const int warp = threadIdx.x / 32;

#pragma unroll
    for (int c = 0; c < D; c += 16) {
        uint32_t queries[4], keys[4];

        load_matrices(queries, q.operand(c));
#pragma unroll
        for (int key = 0; key < 32; key += 16) {
            load_matrices(keys, k.across(32 * warp + key, c));
            mma_16x16<T>(s + key / 2, queries, keys);
        }
    }
    masks.apply(a, span * SPAN + 32 * warp, s);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float most = row_max(s, half);

        if (threadIdx.x % 4 == 0)
            (&shared.most[Partial<D>::row_of(half)].x)[warp] = most;
    }
}

/* Sets the span's m, and leaves this warp's p and their sums in shared memory. */
template <class T, int D>
__device__ __forceinline__ void weigh(const Attention &a, const float (&s)[16], Shared<D> &shared,
                                      Partial<D> &span)
{
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    uint32_t p[8];

#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int row = span.row_of(half);
        const float4 most = shared.most[row];
        auto *to = reinterpret_cast<uint32_t *>(shared.p + row * Padded<SPAN>::PITCH);

        span.state[half].m = fmaxf(fmaxf(most.x, most.y), fmaxf(most.z, most.w)) * a.exponent;
        (&shared.sums[half][lane].x)[warp] =
            exponentiate<T>(s, half, a.exponent, span.state[half].m, p);
#pragma unroll
        for (int i = 0; i < 4; i++)
            to[16 * warp + 4 * i + lane % 4] = p[2 * i + half];
    }
}

/* Sets the span's l and o. */
template <class T, int D>
__device__ __forceinline__ void gather(const Shared<D> &shared, Partial<D> &span)
{
    const Padded<SPAN> p = {shared_address(shared.p)};
    const SpanTile<D> v = {shared_address(shared.v)};

#pragma unroll
    for (int key = 0; key < SPAN; key += 16) {
        uint32_t weights[4], values[4];

        load_matrices(weights, p.operand(key));
        span.each_block([&](int i, int column) {
            load_matrices_transposed(values, v.down(key, column));
            mma_16x16<T>(span.o[i], weights, values);
        });
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float4 sums = shared.sums[half][threadIdx.x % 32];

        span.state[half].l = span_sum({sums.x, sums.y, sums.z, sums.w});
    }
}

template <class T, int D, Variant VARIANT>
__global__ void __launch_bounds__(THREADS, D <= 128 ? 3 : 2)
    decode_attention(const __grid_constant__ Attention a)
{
    constexpr bool PLAIN = VARIANT != MASKED;
    extern __shared__ __align__(128) char memory[];
    Shared<D> &shared = *reinterpret_cast<Shared<D> *>(memory);
    const Padded<D> q = {shared_address(shared.q)};
    const SpanTile<D> k = {shared_address(shared.k)}, v = {shared_address(shared.v)};
    const uint64_t policy = l2_policy(true);
    const WorkItem item = a.plan.items[blockIdx.x];

    pdl_launch_dependents();
    if (item.kv_tiles == 0) {
        if (blockIdx.x == 0)
            pdl_wait();
        return;
    }
    Cursor<VARIANT> at(a, a.plan.decode_tiles[item.decode_tile], item);
    Keys<D> keys = at.keys<D>(a);
    keys.prefetch(a, a.cache.k);
    keys.prefetch(a, a.cache.v);
    pdl_wait();
    load_queries(a, at, q);
    keys.load(a, a.cache.k, k, policy);
    commit_copies();
    keys.load(a, a.cache.v, v, policy);
    commit_copies();

    RowMasks<PLAIN> masks = masks_of<D, PLAIN>(a, at);
    Partial<D> total;
    bool leads = at.index == 0;
    for (int left = item.kv_tiles; left > 0; left--) {
        Cursor<VARIANT> next = at;
        Partial<D> span;
        float s[16] = {};

        if (VARIANT == SHARED_PREFIX && at.index == 0 && at.of.shared_spans)
            total.load_prefix(a, at);
        if (left > 1) {
            next.advance(a);
            keys = next.keys<D>(a);
        }
        wait_for_copies<1>();
        __syncthreads();
        score<T>(a, at.seen.span, masks, shared, s);
        __syncthreads();
        if (left > 1 && next.index == 0)
            load_queries(a, next, q);
        if (left > 1)
            keys.load(a, a.cache.k, k, policy);
        commit_copies();

        weigh<T>(a, s, shared, span);
        wait_for_copies<1>();
        __syncthreads();
        gather<T>(shared, span);
        __syncthreads();
        if (left > 1)
            keys.load(a, a.cache.v, v, policy);
        commit_copies();

        if (leads)
            total.fold(span);
        else
            span.save(a, at);
        if (at.index == at.of.spans - 1) {
            if (leads)
                total.template store<T>(a, at);
            total = {};
            leads = true;
            masks = masks_of<D, PLAIN>(a, next);
        } else if (leads && left == 1) {
            total.save(a, at);
        }
        at = next;
    }
}

/* Where three blocks just fit, some multiprocessors get three and others one, which costs a tenth.
 * So it asks for room that only two can have. */
template <int D>
Grid block_shape(const Device &d)
{
    return {1, THREADS, LKS_MAX(sizeof(Shared<D>), D > 64 ? d.max_shared / 3 + 1024 : 0)};
}

} // namespace

int resident_decode_blocks(Device &d, int head_dim)
{
    int each = 1;

    with_head_size(head_dim, [&](auto size) {
        constexpr int D = decltype(size)::value;

        if (sizeof(Shared<D>) <= d.max_shared)
            each = d.occupancy(block_shape<D>(d), decode_attention<bf16, D, CAUSAL>);
    });
    return std::clamp(each, 1, 2) * d.multiprocessors;
}

void attend_decode(Device &d, lks_dtype dtype, const Attention &a)
{
    with_head_size(a.heads.head_dim, [&](auto size) {
        constexpr int D = decltype(size)::value;
        Grid grid = block_shape<D>(d);

        if (sizeof(Shared<D>) > d.max_shared)
            d.fail(LKS_EUNSUPPORTED,
                   "head size %d needs %zu KiB of shared memory, and this GPU has %zu KiB", D,
                   sizeof(Shared<D>) / 1024, d.max_shared / 1024);
        grid.blocks = a.plan.n_items;
        d.launch("decode attention", grid,
                 a.shares    ? LKS_FOR_DTYPE(dtype, decode_attention<T, D, SHARED_PREFIX>)
                 : a.plain() ? LKS_FOR_DTYPE(dtype, decode_attention<T, D, CAUSAL>)
                             : LKS_FOR_DTYPE(dtype, decode_attention<T, D, MASKED>),
                 a);
    });
}

} // namespace lks
