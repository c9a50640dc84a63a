/* Plans attention on the device, from the lengths that only the device knows, and picks the kernels
 * that run the plan. A plan decides who computes a span, never how. */
#include <algorithm>

#include "kernels/cuda/attention/mask.cuh"
#include "kernels/cuda/block_reduce.cuh"

namespace lks
{
namespace
{

constexpr int THREADS = 512;
constexpr size_t MAX_STATE_BYTES = 128 << 20;
constexpr int MAX_DECODE_TILES = 5; /* of one sequence: enough for 8 drafts in groups of 8 heads */

/* How many decode tiles a sequence may become. Each reads the keys again, so this pays only while
 * prefill, with a block for each sequence and KV head, would leave most multiprocessors idle. */
int decode_tiles_each(const Device &d, const lks_heads &heads, int seqs)
{
    return std::clamp(d.multiprocessors / 2 / LKS_MAX(seqs * heads.kv_heads, 1), 1,
                      MAX_DECODE_TILES);
}

int most_tiles(const lks_heads &heads, int seqs, int rows)
{
    return int(int64_t(rows) * heads.group / PREFILL_ROWS) + seqs * heads.group;
}

/* Divides the workspace at `start`, and returns its size. */
size_t lay_out(const Device &d, const lks_attention_limits &limits, void *start, Plan &plan)
{
    const lks_heads &heads = limits.heads;
    const size_t state_bytes = sizeof(float) * (heads.head_dim + 4);
    const int decode_tiles =
        std::clamp(d.multiprocessors, limits.max_seqs, limits.max_seqs * MAX_DECODE_TILES);
    const size_t all_states =
        size_t(decode_tiles) * heads.kv_heads * LKS_CEIL_DIV(limits.max_kv_len, SPAN) * DECODE_ROWS;
    size_t used = 0;
    const auto take = [&](auto *&part, size_t count) {
        part = reinterpret_cast<std::decay_t<decltype(part)>>(uintptr_t(start) + used);
        used += LKS_ROUND_UP(count * sizeof *part, 256);
    };

    /* As many blocks as are resident at once. */
    plan.n_items = d.multiprocessors * (heads.head_dim <= 128 ? 2 : 1);
    plan.n_states = int(LKS_MIN(all_states, MAX_STATE_BYTES / state_bytes));
    take(plan.items, plan.n_items);
    take(plan.decode_tiles, decode_tiles);
    take(plan.seen_spans, limits.max_seqs);
    take(plan.n_merges, 1);
    take(plan.merges, plan.n_items);
    take(plan.n_prefill_tiles, 1);
    take(plan.prefill_tiles, most_tiles(heads, limits.max_seqs, limits.max_rows));
    take(plan.states, plan.n_states * state_bytes / sizeof(float));
    return used;
}

/* All that a batch's kernels have in common. */
Attention describe(const Device &d, const lks_attention_batch &batch)
{
    const lks_mask &m = batch.mask;
    Attention a = {};

    a.heads = batch.limits.heads;
    a.mask = m;
    a.decode_tokens = DECODE_ROWS / a.heads.group * decode_tiles_each(d, a.heads, batch.n_seqs);
    a.row_step = m.block && m.offset_step && m.heads_per_offset < a.heads.group ? a.heads.group : 1;
    a.page_shift = __builtin_ctz(a.heads.page_size);
    a.pages = batch.pages;
    lay_out(d, batch.limits, batch.workspace, a.plan);
    return a;
}

struct PlanArgs {
    lks_attention_batch batch;
    Attention a;
};

/* Empty if it is skipped. */
__device__ Sequence sequence(const lks_attention_batch &batch, int b)
{
    if (b >= batch.n_seqs || batch.kv_len[b] == 0)
        return {};
    return {batch.q_start[b], batch.q_start[b + 1] - batch.q_start[b], batch.kv_len[b],
            batch.page_start[b]};
}

/* The most spans that a KV head of a decoding sequence sees through a block-sparse mask.
 * Launch: a block for each sequence, and a warp for each KV head. */
__global__ void __launch_bounds__(THREADS) count_spans(const __grid_constant__ PlanArgs args)
{
    const Attention &a = args.a;
    int most = 0;

    pdl_wait();
    const Sequence seq = sequence(args.batch, blockIdx.x);
    if (seq.q_len == 0 || seq.q_len > a.decode_tokens)
        return;
    for (int head = threadIdx.x / 32; head < a.heads.kv_heads; head += THREADS / 32) {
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
    int64_t decode_tiles, kv_tiles;
};

/* Sorts the sequences into decode tiles and prefill tiles. */
__device__ DecodeWork list_work(const lks_attention_batch &batch, const Attention &a)
{
    const lks_heads &heads = a.heads;
    const Plan &plan = a.plan;
    const int tile_tokens = DECODE_ROWS / heads.group;
    int64_t decode_tiles = 0, kv_tiles = 0, states = 0, prefill_tiles = 0;

    for (int first = 0; first < batch.n_seqs; first += THREADS) {
        const int b = first + threadIdx.x;
        const Sequence seq = sequence(batch, b);
        const int rows = seq.q_len * heads.group, step = a.row_step;
        const bool decodes = rows > 0 && seq.q_len <= a.decode_tokens;
        const int spans = decodes && a.mask.block
                              ? plan.seen_spans[b]
                              : LKS_CEIL_DIV(seq.kv_len, SPAN) -
                                    oldest_key(a.mask, seq.kv_len - seq.q_len) / SPAN;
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
                                                  spans, has_room ? int(first_state) : -1,
                                                  kv_tile + kv_tiles_each * i};
        }
        for (int i = 0; i < my_prefill_tiles; i++)
            plan.prefill_tiles[prefill_tile + my_prefill_tiles - 1 - i] = {
                seq, i / step * step * PREFILL_ROWS + i % step};
    }
    if (threadIdx.x == 0)
        *plan.n_prefill_tiles = int(prefill_tiles);
    return {decode_tiles, kv_tiles};
}

/* The KV tile at which a work item starts: its equal share, or the start of that head if the decode
 * tile may not be cut. */
__device__ int64_t find_start(const Plan &plan, DecodeWork work, int index, WorkItem &item)
{
    const int64_t busy = min(work.kv_tiles, int64_t(plan.n_items));

    item = {};
    if (index >= busy)
        return work.kv_tiles;

    const int64_t kv_tile = work.kv_tiles * index / busy;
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

    for (int first = 0; first < plan.n_items; first += THREADS) {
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
        }
    }
    if (threadIdx.x == 0)
        *plan.n_merges = merges;
}

/* Launch: one block. */
__global__ void __launch_bounds__(THREADS) make_plan(const __grid_constant__ PlanArgs args)
{
    pdl_wait();

    const DecodeWork work = list_work(args.batch, args.a);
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

size_t attention_workspace(lks_device *dev, const lks_attention_limits *limits)
{
    Plan plan;

    return lay_out(device(dev), *limits, nullptr, plan);
}

void attention_plan(lks_device *dev, const lks_attention_batch *batch)
{
    Device &d = device(dev);

    if (!batch->limits.heads.q_heads || !batch->rows)
        return;

    const PlanArgs args = {*batch, describe(d, *batch)};
    if (batch->mask.block)
        d.launch("attention's plan", {batch->n_seqs, THREADS}, count_spans, args);
    d.launch("attention's plan", {1, THREADS}, make_plan, args);
    if (batch->mask.block)
        d.launch("attention's plan", {args.a.plan.n_items, 32}, skip_hidden_spans, args.a);
    d.serialize();
}

void attention(lks_device *dev, const lks_attention_args *args)
{
    Device &d = device(dev);
    const lks_attention_batch &batch = args->batch;
    const lks_heads &heads = batch.limits.heads;

    if (!heads.q_heads || !batch.rows)
        return;
    if (!with_head_size(heads.head_dim, [](auto) {}))
        return d.fail(LKS_EUNSUPPORTED, "attention has no kernel for head size %d", heads.head_dim);

    Attention a = describe(d, batch);
    a.q = args->q;
    a.q_stride = args->q_stride;
    a.scale = args->scale;
    a.exponent = args->scale * 1.44269504f;
    a.slopes = args->slopes;
    a.cache = args->cache;
    a.out = args->out;

    const bool prefills = batch.max_q_len > a.decode_tokens;
    const bool all_alike = batch.rows == int64_t(batch.n_seqs) * batch.max_q_len;
    if (!prefills || !all_alike) {
        attend_decode(d, batch.dtype, a);
        merge_states(d, batch.dtype, a, LKS_MIN(batch.max_q_len * heads.group, DECODE_ROWS));
    }
    if (prefills) {
        const int prefill_tiles = most_tiles(heads, batch.n_seqs, batch.rows);

        if (!d.hopper || !attend_prefill_hopper(d, batch.dtype, a, prefill_tiles))
            attend_prefill(d, batch.dtype, a, prefill_tiles);
    }
}

} // namespace lks
