/* The kernels that keep the batch's state. See kernels/batch.h. */
#include "kernels/cuda/block_reduce.cuh"
#include "kernels/cuda/device.cuh"

namespace lks
{
namespace
{

constexpr int THREADS = 256;

/* Launch: a block for each segment. */
__global__ void __launch_bounds__(THREADS) scatter_segments(const lks_scatter_args a)
{
    pdl_wait();

    const lks_segment s = a.segments[blockIdx.x];
    for (int j = threadIdx.x; j < s.count; j += THREADS)
        a.table[s.row * a.stride + s.column + j] = a.ragged[s.start + j];
}

__device__ int length_after(const lks_batch_state &state, lks_run run)
{
    if (run.seq < 0 || state.seqs[run.seq].finish != LKS_RUNNING)
        return 0;
    return state.seqs[run.seq].computed + run.skip + run.n_tokens;
}

/* Launch: a block for each run. Each sums the runs before it for itself, which is quicker than a
 * second launch. */
__global__ void __launch_bounds__(THREADS) prepare_runs(const __grid_constant__ lks_prepare_args a)
{
    const lks_batch_state &state = a.state;
    const int b = blockIdx.x;
    int row = 0, logit = 0, page = 0;

    pdl_wait();
    for (int i = threadIdx.x; i < b; i += THREADS) {
        row += a.runs[i].n_tokens;
        logit += a.runs[i].n_logits;
        page += LKS_CEIL_DIV(length_after(state, a.runs[i]), state.page_size);
    }
    row = block_reduce(row, Sum());
    logit = block_reduce(logit, Sum());
    page = block_reduce(page, Sum());

    const lks_run run = a.runs[b];
    const int kv_len = length_after(state, run), pages = LKS_CEIL_DIV(kv_len, state.page_size);
    const int start = kv_len - run.n_tokens;
    const int32_t *history = state.tokens + int64_t(run.seq) * state.max_len;

    if (threadIdx.x == 0) {
        if (b == 0)
            a.q_start[0] = a.logit_start[0] = a.page_start[0] = 0;
        a.q_start[b + 1] = row + run.n_tokens;
        a.logit_start[b + 1] = logit + run.n_logits;
        a.page_start[b + 1] = page + pages;
        a.kv_len[b] = kv_len;
    }
    for (int j = threadIdx.x; j < run.n_tokens; j += THREADS) {
        a.tokens[row + j] = kv_len ? history[start + j] : 0;
        a.positions[row + j] = kv_len ? start + j : 0;
    }
    for (int group = 0; group < state.n_groups; group++) {
        const int32_t *table = lks_page_table(&state, run.seq, group);
        const int size = state.page_size;

        for (int j = threadIdx.x; j < pages; j += THREADS)
            a.pages[group][page + j] = table[j];
        for (int j = threadIdx.x; j < run.n_tokens; j += THREADS)
            a.kv_slots[group][row + j] =
                kv_len ? table[(start + j) / size] * size + (start + j) % size : -1;
    }
    for (int j = threadIdx.x; j < run.n_logits; j += THREADS) {
        a.gather[logit + j] = row + run.n_tokens - run.n_logits + j;
        a.logit_rows[logit + j] =
            kv_len ? lks_logit_row{run.seq, kv_len - run.n_logits + j + 1} : lks_logit_row{-1, 0};
    }
}

/* How the sequence ends if this sampled token, at `position`, counts. */
__device__ int finish_after(const lks_seq &seq, const lks_sampled_token &result, int position)
{
    bool stops = false;

    if (result.finish == LKS_FINISH_NONFINITE)
        return LKS_FINISH_NONFINITE;
    for (int i = 0; i < seq.n_stop; i++)
        stops |= seq.stop_ids[i] == result.token;
    if (stops)
        return LKS_FINISH_STOP;
    return position + 1 >= seq.max_length ? LKS_FINISH_LENGTH : LKS_RUNNING;
}

static_assert(LKS_MAX_DRAFTS < 32);

/* Launch: a warp for each run, and in it a lane for each sampled row. */
__global__ void __launch_bounds__(THREADS) commit_runs(const lks_commit_args a)
{
    const int b = (blockIdx.x * THREADS + threadIdx.x) / 32, lane = threadIdx.x % 32;

    pdl_wait();
    if (b >= a.n_runs || a.kv_len[b] == 0)
        return;

    const lks_run run = a.runs[b];
    lks_seq &seq = a.state.seqs[run.seq];
    lks_sampled_token *sampled = a.sampled + a.logit_start[b];
    int32_t *tokens = a.state.tokens + int64_t(run.seq) * a.state.max_len;
    const int kv_len = a.kv_len[b], length = seq.length, position = length + lane;
    const int n_sampled = min(max(kv_len + 1 - length, 0), run.n_logits);
    const int scored = run.n_logits - n_sampled;
    int finish = LKS_RUNNING;
    bool broken = false, is_draft = false;

    for (int j = lane; j < scored; j += 32)
        broken |= sampled[j].finish == LKS_FINISH_NONFINITE;
    if (lane < n_sampled) {
        finish = finish_after(seq, sampled[scored + lane], position);
        is_draft = position < kv_len && sampled[scored + lane].token == tokens[position];
    }
    broken = __any_sync(ALL_LANES, broken);

    /* The last row has no draft, so some lane ends the rows that count. */
    const unsigned ends = __ballot_sync(ALL_LANES, !is_draft || finish != LKS_RUNNING);
    const int counted = broken ? 0 : min(__ffs(ends), n_sampled);
    const bool appends = lane < counted && finish != LKS_FINISH_NONFINITE;
    const int appended = __popc(__ballot_sync(ALL_LANES, appends));

    if (appends) {
        tokens[position] = sampled[scored + lane].token;
        sampled[scored + lane].finish = finish;
        sampled[scored + lane].accepted = is_draft;
    } else if (lane >= counted && lane < n_sampled) {
        sampled[scored + lane].token = -1;
        sampled[scored + lane].finish = LKS_RUNNING;
    }
    if (lane == max(counted - 1, 0)) {
        seq.length = length + appended;
        seq.computed = appended ? length + appended - 1 : kv_len;
        seq.finish = broken ? LKS_FINISH_NONFINITE : finish;
    }
}

} // namespace

void scatter(lks_device *dev, const lks_scatter_args *args)
{
    device(dev).launch("scatter", {args->n_segments, THREADS}, scatter_segments, *args);
}

void prepare(lks_device *dev, const lks_prepare_args *args)
{
    device(dev).launch("prepare", {args->n_runs, THREADS}, prepare_runs, *args);
    device(dev).serialize();
}

void commit(lks_device *dev, const lks_commit_args *args)
{
    device(dev).launch("commit", {LKS_CEIL_DIV(32 * args->n_runs, THREADS), THREADS}, commit_runs,
                       *args);
}

} // namespace lks
