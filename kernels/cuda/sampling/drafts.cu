/* The proposers of kernels/speculate.h. */
#include "kernels/cuda/block_reduce.cuh"
#include "kernels/cuda/device.cuh"
#include "kernels/speculate_rules.h"

namespace lks
{
namespace
{

constexpr int DRAFT_THREADS = 1024, PROPOSE_THREADS = 128;

/* Launch: a thread for each row. */
__global__ void __launch_bounds__(PROPOSE_THREADS) propose_drafts(const lks_propose_args a)
{
    const int64_t r = blockIdx.x * PROPOSE_THREADS + threadIdx.x;

    pdl_launch_dependents();
    pdl_wait();
    if (r < a.rows)
        lks_propose_row(&a, r);
}

/* How many tokens before `end` equal the last ones, given that one does. */
__device__ int match_length(const int32_t *tokens, int length, int end)
{
    int n = 1;

    while (n < min(end, LKS_LONGEST_NGRAM) && tokens[end - 1 - n] == tokens[length - 1 - n])
        n++;
    return n;
}

/* Each thread works back from the end, so it can stop at a match of the greatest length. */
__device__ int best_end(const int32_t *tokens, int length)
{
    constexpr int IN_FLIGHT = 8;
    const int32_t last = tokens[length - 1];
    int best = length - 1, longest = 0;

    for (int from = length - 1 - threadIdx.x; from > 0 && longest < LKS_LONGEST_NGRAM;
         from -= IN_FLIGHT * DRAFT_THREADS) {
        unsigned matches = 0;

#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            matches |= unsigned(tokens[max(from - i * DRAFT_THREADS - 1, 0)] == last) << i;
        for (; matches; matches &= matches - 1) {
            const int end = from - (__ffs(matches) - 1) * DRAFT_THREADS;
            const int n = end > 0 ? match_length(tokens, length, end) : 0;

            if (n > longest)
                longest = n, best = end;
        }
    }
    return int32_t(block_reduce(int64_t(longest) << 32 | best, Max()));
}

/* Launch: a block for each run. */
__global__ void __launch_bounds__(DRAFT_THREADS) look_back(const lks_ngram_args a)
{
    const int j = threadIdx.x;
    int32_t draft = 0;

    pdl_launch_dependents();
    pdl_wait();
    const int64_t seq = a.runs[blockIdx.x].seq;
    if (seq >= 0 && a.state.seqs[seq].finish == LKS_RUNNING) {
        int32_t *tokens = a.state.tokens + seq * a.state.max_len;
        const int length = a.state.seqs[seq].length, end = best_end(tokens, length);

        /* Drafts that are copies of drafts repeat the tokens from `end` on. */
        if (j < a.k)
            tokens[length + j] = draft = tokens[end + j % (length - end)];
    }
    if (j < a.k)
        a.drafts[blockIdx.x * a.k + j] = draft;
}

} // namespace

void propose(lks_device *dev, const lks_propose_args *args)
{
    device(dev).launch("propose", {LKS_CEIL_DIV(args->rows, PROPOSE_THREADS), PROPOSE_THREADS},
                       propose_drafts, *args);
}

void ngram(lks_device *dev, const lks_ngram_args *args)
{
    device(dev).launch("ngram", {args->n_runs, DRAFT_THREADS}, look_back, *args);
}

} // namespace lks
