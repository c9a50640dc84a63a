/* Finds the decoding sequences that begin with the same pages, so that those are read once.
 *
 * The sequences of a group lend their queries to prefill tiles over the spans that they share. This
 * prefix pass saves each row's state, and decode goes on from there with the sequence's own spans.
 * Each row still folds the same spans from left to right, so no bit depends on what is found here.
 *
 * A sequence joins one group at most. Where prefixes nest, as a system prompt and the prompts of
 * several rollouts do, it takes the one that saves it most. */
#include "kernels/cuda/attention/plan.cuh"
#include "kernels/cuda/block_reduce.cuh"

namespace lks
{
namespace
{

constexpr int PREFIX_THREADS = 1024, MOST_SPANS = PREFIX_THREADS - 1;
static_assert(LKS_SHORTEST_PREFIX == SPAN);

/* In units of the time that decode takes for one KV tile. */
struct Costs {
    int span;      /* of a prefill tile's step over one span */
    int sequences; /* that must share a span for the pass to fill the GPU as decode would */

    Costs(const Device &d, const lks_heads &heads)
        : span((d.hopper && has_hopper_prefill(heads.head_dim) ? 1 : 2) *
               slices_of(heads.head_dim)),
          sequences(LKS_CEIL_DIV(3 * span * d.multiprocessors, 2 * heads.kv_heads))
    {
    }
};

struct PrefixArgs : PlanArgs {
    Costs costs;

    /* The whole spans before a decoding sequence's first query. */
    __device__ int shareable(const Sequence &seq) const
    {
        const bool decodes = seq.q_len > 0 && seq.q_len <= a.decode_tokens;

        return decodes ? min((seq.kv_len - seq.q_len) / SPAN, MOST_SPANS) : 0;
    }

    __device__ int last_page(int spans) const
    {
        return (spans * SPAN - 1) >> a.page_shift;
    }
};

/* By bisection, as if sequences that share a page shared all before it. The prefix cache sees to
 * that, but a caller need not, so the caller of this checks the pages of the prefix that it takes.
 */
__device__ int common_spans(const PrefixArgs &args, const Sequence &x, const Sequence &y)
{
    const int32_t *pages = args.a.pages;
    int common = 0, most = min(args.shareable(x), args.shareable(y));

    for (int probe = 1; common < most; probe = (common + most + 1) / 2) {
        if (pages[x.page_start + args.last_page(probe)] ==
            pages[y.page_start + args.last_page(probe)])
            common = probe;
        else
            most = probe - 1;
    }
    return common;
}

/* Launch: a block for each sequence. Thread i weighs the prefix of MOST_SPANS - i spans. */
__global__ void __launch_bounds__(PREFIX_THREADS)
    choose_prefix(const __grid_constant__ PrefixArgs args)
{
    /* Of the sequences that have just so many spans in common with this one. */
    __shared__ int count[PREFIX_THREADS], first[PREFIX_THREADS];
    const Attention &a = args.a;
    const int spans = MOST_SPANS - threadIdx.x;

    count[spans] = 0;
    first[spans] = INT_MAX;
    pdl_wait();
    __syncthreads();

    const Sequence seq = args.sequence(blockIdx.x);
    for (int b = threadIdx.x; b < args.batch.n_seqs; b += PREFIX_THREADS) {
        if (const int common = common_spans(args, seq, args.sequence(b))) {
            atomicAdd(&count[common], 1);
            atomicMin(&first[common], b);
        }
    }
    __syncthreads();

    int all = 0;
    const int sharers = block_offset(count[spans], all) + count[spans];
    const int in_tile = min(sharers, PREFILL_ROWS / max(seq.q_len * a.heads.group, 1));
    const int saving =
        in_tile >= 2 * args.costs.span ? 64 * spans - 64 * spans * args.costs.span / in_tile : 0;
    const int best =
        block_reduce(saving ? saving * PREFIX_THREADS + spans : 0, Max()) % PREFIX_THREADS;
    const int leader = block_reduce(spans >= best ? first[spans] : INT_MAX, Min(), INT_MAX);
    bool same = true;

    for (int i = threadIdx.x; best && i <= args.last_page(best); i += PREFIX_THREADS)
        same &= a.pages[seq.page_start + i] == a.pages[args.batch.page_start[leader] + i];
    same = __syncthreads_and(same);
    if (threadIdx.x == 0)
        a.plan.prefixes[blockIdx.x] = {leader, same ? best : 0, seq.q_len};
}

/* Finds each sequence's place in its group, which is all that chose the same prefix. Returns the
 * most spans worth sharing: the pass takes as long as its longest tile, so a prefix is cut where
 * too few sequences are left to fill the GPU. */
__device__ int count_groups(const PrefixArgs &args)
{
    Prefix *prefixes = args.a.plan.prefixes;
    int most_spans = 0;

    for (int b = threadIdx.x; b < args.batch.n_seqs; b += PREFIX_THREADS) {
        const int leader = prefixes[b].leader, spans = prefixes[b].spans;
        int members = 0, as_deep = 0;
        Prefix::Group group = {b, 0, 0, -1};

        for (int i = 0; spans && i < args.batch.n_seqs; i++) {
            const Prefix &other = prefixes[i];

            as_deep += other.spans >= spans;
            if (other.leader == leader && other.spans == spans) {
                members++;
                group.first = min(group.first, i);
                group.tokens += other.q_len;
                group.before += i < b ? other.q_len : 0;
            }
        }
        if (members < 2 * args.costs.span)
            group.tokens = 0;
        else if (as_deep >= args.costs.sequences)
            most_spans = max(most_spans, spans);
        prefixes[b].group = group;
    }
    return block_reduce(most_spans, Max());
}

/* Each group's first sequence takes room for the group's tokens, and writes its tiles. */
__device__ void list_tiles(const PrefixArgs &args, int most_spans)
{
    const Plan &plan = args.a.plan;
    int all_tokens = 0, all_tiles = 0;

    for (int first = 0; first < args.batch.n_seqs; first += PREFIX_THREADS) {
        const int b = first + threadIdx.x;
        const bool is_first =
            most_spans && b < args.batch.n_seqs && plan.prefixes[b].group.first == b;
        const int tokens = is_first ? plan.prefixes[b].group.tokens : 0;
        const int start = block_offset(tokens, all_tokens);
        const bool fits = tokens > 0 && start + tokens <= plan.max_prefix_tokens;
        const int tiles = fits ? LKS_CEIL_DIV(tokens * args.a.heads.group, PREFILL_ROWS) : 0;
        const int tile = block_offset(tiles, all_tiles);

        if (!fits)
            continue;
        const Sequence gathered = {start, tokens, min(plan.prefixes[b].spans, most_spans) * SPAN,
                                   args.batch.page_start[b]};
        plan.prefixes[b].group.start = start;
        for (int i = 0; i < tiles; i++)
            plan.prefix_tiles[tile + i] = {gathered, i * PREFILL_ROWS};
    }
    if (threadIdx.x == 0)
        *plan.n_prefix_tiles = all_tiles;
}

/* Launch: one block. */
__global__ void __launch_bounds__(PREFIX_THREADS)
    group_prefixes(const __grid_constant__ PrefixArgs args)
{
    const Plan &plan = args.a.plan;

    pdl_wait();
    const int most_spans = count_groups(args);
    list_tiles(args, most_spans);
    __syncthreads();
    for (int b = threadIdx.x; b < args.batch.n_seqs; b += PREFIX_THREADS) {
        Prefix &prefix = plan.prefixes[b];
        const int start = plan.prefixes[prefix.group.first].group.start;

        prefix.spans = start < 0 ? 0 : min(prefix.spans, most_spans);
        prefix.first_token = start + prefix.group.before;
        for (int i = 0; prefix.spans && i < prefix.q_len; i++)
            plan.prefix_tokens[prefix.first_token + i] = args.batch.q_start[b] + i;
    }
}

} // namespace

bool may_share_prefixes(const Device &d, const lks_attention_batch &batch)
{
    return batch.shared_prefixes && !batch.mask.window && !batch.mask.block &&
           batch.n_seqs >= Costs(d, batch.limits.heads).sequences;
}

void plan_shared_prefixes(Device &d, const PlanArgs &plan)
{
    const PrefixArgs args = {plan, Costs(d, plan.a.heads)};

    d.launch("attention's plan", {plan.batch.n_seqs, PREFIX_THREADS}, choose_prefix, args);
    d.launch("attention's plan", {1, PREFIX_THREADS}, group_prefixes, args);
}

} // namespace lks
