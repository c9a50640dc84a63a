/* Plans attention on the device, from the lengths that only the device knows: sorts the sequences
 * into decode tiles and prefill tiles, and gives each block of decode an equal work item. */
#include "kernels/cuda/attention/plan.cuh"

#include "kernels/cuda/attention/mask.cuh"
#include "kernels/cuda/block_reduce.cuh"

namespace lks
{
namespace
{

constexpr int PLAN_THREADS = 512;

/* The most spans that a KV head of a decoding sequence sees through a block-sparse mask.
 * Launch: a block for each sequence, and a warp for each KV head. */
__global__ void __launch_bounds__(PLAN_THREADS) count_spans(const __grid_constant__ PlanArgs args)
{
    const Attention &a = args.a;
    int most = 0;

    pdl_wait();
    const Sequence seq = args.sequence(blockIdx.x);
    if (seq.q_len == 0 || seq.q_len > a.decode_tokens)
        return;
    for (int head = threadIdx.x / 32; head < a.heads.kv_heads; head += PLAN_THREADS / 32) {
        SpanWalk walk(a.mask, Viewers(a, seq, head, 0, seq.q_len * a.heads.group, 1));
        int count = 0;

        while (walk.next(a.mask).halves)
            count++;
        most = max(most, count);
    }
    most = block_reduce(most, Max());
    if (threadIdx.x == 0)
        a.plan.seen_spans[blockIdx.x] = most;
}

/* At most `count` of a sequence's tokens, from `first` on. */
__device__ Sequence some_tokens(const Sequence &seq, int first, int count)
{
    const int end = min(first + count, seq.q_len);

    return {seq.q_start + first, end - first, seq.kv_len - seq.q_len + end, seq.page_start};
}

struct DecodeWork {
    int64_t decode_tiles, heads, kv_tiles;
};

/* Sorts the sequences into decode tiles and prefill tiles. */
__device__ DecodeWork list_work(const PlanArgs &args)
{
    const Attention &a = args.a;
    const lks_heads &heads = a.heads;
    const Plan &plan = a.plan;
    const int tile_tokens = DECODE_ROWS / heads.group;
    int64_t decode_tiles = 0, kv_tiles = 0, states = 0, prefill_tiles = 0;

    for (int first = 0; first < args.batch.n_seqs; first += PLAN_THREADS) {
        const int b = first + threadIdx.x;
        const Sequence seq = args.sequence(b);
        const int rows = seq.q_len * heads.group, step = a.row_step;
        const bool decodes = rows > 0 && seq.q_len <= a.decode_tokens;
        const Prefix prefix = decodes && a.shares ? plan.prefixes[b] : Prefix{};
        const int first_span = prefix.spans + oldest_key(a.mask, seq.kv_len - seq.q_len) / SPAN;
        const int spans = decodes && a.mask.block ? plan.seen_spans[b]
                                                  : LKS_CEIL_DIV(seq.kv_len, SPAN) - first_span;
        const int my_decode_tiles = decodes ? LKS_CEIL_DIV(seq.q_len, tile_tokens) : 0;
        const int64_t kv_tiles_each = decodes ? spans * heads.kv_heads : 0;
        const int my_prefill_tiles = decodes ? 0 : LKS_CEIL_DIV(rows, PREFILL_ROWS * step) * step;
        const int64_t decode_tile = block_offset<int64_t>(my_decode_tiles, decode_tiles);
        const int64_t kv_tile = block_offset(kv_tiles_each * my_decode_tiles, kv_tiles);
        const int64_t state = block_offset(kv_tiles_each * rows, states);
        const int64_t prefill_tile = block_offset<int64_t>(my_prefill_tiles, prefill_tiles);
        const bool has_room = state + kv_tiles_each * rows <= plan.n_states;

        for (int i = 0; i < my_decode_tiles; i++) {
            const int64_t first_state = state + kv_tiles_each * i * tile_tokens * heads.group;

            plan.decode_tiles[decode_tile + i] = {some_tokens(seq, i * tile_tokens, tile_tokens),
                                                  spans,
                                                  has_room ? int(first_state) : -1,
                                                  kv_tile + kv_tiles_each * i,
                                                  prefix.spans,
                                                  prefix.first_token + i * tile_tokens};
        }
        for (int i = 0; i < my_prefill_tiles; i++)
            plan.prefill_tiles[prefill_tile + my_prefill_tiles - 1 - i] = {
                seq, i / step * step * PREFILL_ROWS + i % step};
    }
    if (threadIdx.x == 0)
        *plan.n_prefill_tiles = int(prefill_tiles);
    return {decode_tiles, decode_tiles * heads.kv_heads, kv_tiles};
}

/* Where a work item's equal share of the KV tiles starts. If all but a few blocks can have the same
 * number of heads, those few stay idle: then nothing is cut while the sequences are equally long.
 */
__device__ int64_t share_start(const Plan &plan, DecodeWork work, int index)
{
    const int64_t each = LKS_CEIL_DIV(work.heads, plan.n_items);

    if (32 * work.heads >= 31 * each * plan.n_items)
        return work.kv_tiles * index * each / work.heads;
    return work.kv_tiles * index / min(work.kv_tiles, int64_t(plan.n_items));
}

/* The KV tile at which a work item starts: its equal share, or the start of that head if the decode
 * tile may not be cut. */
__device__ int64_t find_start(const Plan &plan, DecodeWork work, int index, WorkItem &item)
{
    const int64_t kv_tile = work.kv_tiles ? share_start(plan, work, index) : 0;

    item = {};
    if (kv_tile >= work.kv_tiles)
        return work.kv_tiles;
    for (int end = int(work.decode_tiles); end - item.decode_tile > 1;) {
        const int middle = (item.decode_tile + end) / 2;

        (plan.decode_tiles[middle].first_kv_tile <= kv_tile ? item.decode_tile : end) = middle;
    }
    const DecodeTile of = plan.decode_tiles[item.decode_tile];
    const int within = int(kv_tile - of.first_kv_tile);

    item.head = within / of.spans;
    item.index = of.first_state < 0 ? 0 : within % of.spans;
    item.skip = item.index;
    return of.first_kv_tile + item.head * of.spans + item.index;
}

/* A work item that leads a head and ends inside it leaves that head to be merged. */
__device__ void split_work(const lks_heads &heads, const Plan &plan, DecodeWork work)
{
    int merges = 0;

    for (int first = 0; first < plan.n_items; first += PLAN_THREADS) {
        const int i = first + threadIdx.x;
        WorkItem mine, next;
        const int64_t start = find_start(plan, work, i, mine);

        mine.kv_tiles = int(find_start(plan, work, i + 1, next) - start);
        if (i < plan.n_items)
            plan.items[i] = mine;

        const bool cuts = next.index > 0 && mine.kv_tiles >= next.index;
        const int merge = block_offset<int>(cuts, merges);
        if (cuts) {
            const DecodeTile of = plan.decode_tiles[next.decode_tile];
            const int folded = next.head * of.spans + next.index - 1;

            plan.merges[merge] = {of.seq, next.head,
                                  of.first_state + folded * of.seq.q_len * heads.group,
                                  of.spans - next.index + 1};
            for (int t = 0; t < of.seq.q_len; t++)
                plan.merge_of[(of.seq.q_start + t) * heads.kv_heads + next.head] = merge;
        }
    }
    if (threadIdx.x == 0)
        *plan.n_merges = merges;
}

/* Launch: one block. */
__global__ void __launch_bounds__(PLAN_THREADS) make_plan(const __grid_constant__ PlanArgs args)
{
    pdl_wait();
    for (int i = threadIdx.x; i < args.batch.rows * args.a.heads.kv_heads; i += PLAN_THREADS)
        args.a.plan.merge_of[i] = -1;

    const DecodeWork work = list_work(args);
    __syncthreads();
    split_work(args.a.heads, args.a.plan, work);
}

/* Under a block-sparse mask, finding a work item's first span takes a walk, which the layers share.
 * Launch: a warp for each work item. */
__global__ void __launch_bounds__(32) skip_hidden_spans(const __grid_constant__ Attention a)
{
    pdl_wait();

    WorkItem &item = a.plan.items[blockIdx.x];
    if (item.index == 0)
        return;

    const Viewers viewers(a, a.plan.decode_tiles[item.decode_tile].seq, item.head, 0, DECODE_ROWS,
                          1);
    SpanWalk walk(a.mask, viewers);
    for (int i = item.index; i > 0; i--)
        walk.next(a.mask);

    const int span = walk.next(a.mask).span;
    if (threadIdx.x == 0)
        item.skip = span - oldest_key(a.mask, viewers.first_position) / SPAN;
}

} // namespace

void plan_tiles(Device &d, const PlanArgs &args)
{
    if (args.a.mask.block)
        d.launch("attention's plan", {args.batch.n_seqs, PLAN_THREADS}, count_spans, args);
    d.launch("attention's plan", {1, PLAN_THREADS}, make_plan, args);
    if (args.a.mask.block)
        d.launch("attention's plan", {args.a.plan.n_items, 32}, skip_hidden_spans, args.a);
}

} // namespace lks
