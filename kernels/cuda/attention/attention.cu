/* Lays out attention's workspace, and launches the kernels that make a plan and that run it. */
#include <algorithm>

#include "kernels/cuda/attention/plan.cuh"

namespace lks
{
namespace
{

constexpr int PREFIX_TOKENS_EACH =
    2; /* of a full batch; a group that finds no room is not shared */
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
size_t lay_out(Device &d, const lks_attention_limits &limits, void *start, Plan &plan)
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

    plan.n_items = resident_decode_blocks(d, heads.head_dim, limits.fp8_cache);
    plan.n_states = int(LKS_MIN(all_states, MAX_STATE_BYTES / state_bytes));
    take(plan.items,
         MOST_DECODE_BLOCKS * d.multiprocessors); /* so that one size serves either cache */
    take(plan.decode_tiles, decode_tiles);
    take(plan.seen_spans, limits.max_seqs);
    take(plan.n_merges, 1);
    take(plan.merges, MOST_DECODE_BLOCKS * d.multiprocessors);
    take(plan.merge_of, size_t(limits.max_rows) * heads.kv_heads);
    take(plan.n_prefill_tiles, 1);
    take(plan.prefill_tiles, most_tiles(heads, limits.max_seqs, limits.max_rows));
    take(plan.states, plan.n_states * state_bytes / sizeof(float));
    if (limits.shared_prefixes) {
        plan.max_prefix_tokens = LKS_MIN(limits.max_rows, PREFIX_TOKENS_EACH * limits.max_seqs);
        take(plan.prefixes, limits.max_seqs);
        take(plan.n_prefix_tiles, 1);
        take(plan.prefix_tiles, most_tiles(heads, limits.max_seqs, plan.max_prefix_tokens));
        take(plan.prefix_tokens, plan.max_prefix_tokens);
        take(plan.prefix_states,
             size_t(plan.max_prefix_tokens) * heads.q_heads * state_bytes / sizeof(float));
    }
    return used;
}

/* All that a batch's kernels have in common. */
Attention describe(Device &d, const lks_attention_batch &batch)
{
    const lks_mask &m = batch.mask;
    Attention a = {};

    a.heads = batch.limits.heads;
    a.mask = m;
    a.decode_tokens = DECODE_ROWS / a.heads.group * decode_tiles_each(d, a.heads, batch.n_seqs);
    a.row_step = m.block && m.offset_step && m.heads_per_offset < a.heads.group ? a.heads.group : 1;
    a.page_shift = __builtin_ctz(a.heads.page_size);
    a.shares = a.decode_tokens && may_share_prefixes(d, batch);
    a.pages = batch.pages;
    lay_out(d, batch.limits, batch.workspace, a.plan);
    return a;
}

void run_prefill(Device &d, lks_dtype dtype, const Attention &a, int most_tiles)
{
    const int head_dim = a.heads.head_dim;
    const int blocks =
        LKS_MIN(most_tiles * a.heads.kv_heads * slices_of(head_dim), d.multiprocessors);

    if (!d.hopper || !has_hopper_prefill(head_dim))
        attend_prefill(d, dtype, a, blocks);
    else if (head_dim <= 128)
        attend_prefill_hopper(d, dtype, a, blocks);
    else
        attend_prefill_hopper_wide(d, dtype, a, blocks);
}

/* The prefill kernel, on the tiles of shared_prefix.cu. */
void run_prefix_pass(Device &d, const lks_attention_batch &batch, Attention a)
{
    a.plan.prefill_tiles = a.plan.prefix_tiles;
    a.plan.n_prefill_tiles = a.plan.n_prefix_tiles;
    a.prefix_pass = true;
    run_prefill(d, batch.dtype, a, most_tiles(a.heads, batch.n_seqs, batch.rows));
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
    if (args.a.shares)
        plan_shared_prefixes(d, args);
    plan_tiles(d, args);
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
    if (args->slopes && batch.shared_prefixes)
        return d.fail(LKS_EUNSUPPORTED, "attention cannot share prefixes under ALiBi");

    Attention a = describe(d, batch);
    a.q = args->q;
    a.q_stride = args->q_stride;
    a.scale = args->scale;
    a.exponent = args->scale * LOG2_E;
    a.slopes = args->slopes;
    a.sinks = args->sinks;
    a.cache = args->cache;
    a.page_words = a.cache.page_stride / (a.cache.scales ? 2 : 1);
    a.out = args->out;

    const bool prefills = batch.max_q_len > a.decode_tokens;
    const bool all_alike = batch.rows == int64_t(batch.n_seqs) * batch.max_q_len;
    if (!prefills || !all_alike) {
        if (a.shares)
            run_prefix_pass(d, batch, a);
        attend_decode(d, batch.dtype, a);
        if (!args->fp8.scratch)
            merge_states(d, batch, a);
    }
    if (prefills)
        run_prefill(d, batch.dtype, a, most_tiles(heads, batch.n_seqs, batch.rows));
    if (args->fp8.scratch)
        merge_states_to_fp8(d, batch, a, args->fp8);
}

} // namespace lks
