/* The sampler's pass over all the logits: steps 1 to 5 of kernels/sample.h, and a Group for each
 * 128 tokens.
 *
 * Launch: a block for each LKS_VOCAB_BLOCK tokens of each row, and in it a warp for each group.
 * Order:  a lane sums its four exponentials in ascending order, and warp_reduce joins the lanes.
 *
 * Penalties need no table of counts: a block finds its own tokens in the sequence's history. */
#include "kernels/cuda/sampling/sample.cuh"

namespace lks
{
namespace
{

constexpr int GROUP_THREADS = 128, STEP = 4 * GROUP_THREADS, GROUPS_EACH = LKS_VOCAB_BLOCK / STEP;

struct Adjustments {
    float bias[LKS_VOCAB_BLOCK];    /* -inf for a masked token */
    uint32_t seen[LKS_VOCAB_BLOCK]; /* twice the count in the output, plus 1 if in the prompt */
};

__device__ void collect(const lks_batch_state &state, lks_logit_row row, int first, Adjustments &to)
{
    const lks_seq &seq = state.seqs[row.seq];
    const int32_t *history = state.tokens + int64_t(row.seq) * state.max_len;
    const lks_logit_bias *biases = state.logit_bias + int64_t(row.seq) * LKS_MAX_LOGIT_BIAS;
    const auto mine = [&](int token) { return unsigned(token - first) < LKS_VOCAB_BLOCK; };

    for (int i = threadIdx.x; i < LKS_VOCAB_BLOCK; i += GROUP_THREADS) {
        to.bias[i] = 0;
        to.seen[i] = 0;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < seq.n_bias; i += GROUP_THREADS)
        if (mine(biases[i].token))
            to.bias[biases[i].token - first] = biases[i].bias;
    for (int i = threadIdx.x + (seq.params.repetition_penalty != 1 ? 0 : seq.prompt_length);
         lks_sampler_penalises(&seq.params) && i < row.position; i += GROUP_THREADS) {
        const int token = history[i];

        if (mine(token) && i < seq.prompt_length)
            atomicOr(&to.seen[token - first], 1);
        else if (mine(token))
            atomicAdd(&to.seen[token - first], 2);
    }
    __syncthreads();
    for (int i = threadIdx.x; row.position < seq.min_length && i < seq.n_masked; i += GROUP_THREADS)
        if (mine(seq.stop_ids[i]))
            atomicExch(&to.bias[seq.stop_ids[i] - first], -INFINITY);
    __syncthreads();
}

__device__ float adjust(const lks_seq &seq, float z, float bias, uint32_t seen)
{
    z += bias;
    if (seen)
        z = z > 0 ? z / seq.params.repetition_penalty : z * seq.params.repetition_penalty;
    if (seen / 2)
        z = z - seq.params.frequency_penalty * float(seen / 2) - seq.params.presence_penalty;
    return z;
}

__device__ float warp_max(const float (&x)[4])
{
    return from_ordered(
        __reduce_max_sync(ALL_LANES, ordered(fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])))));
}

/* The lowest token that has the value `most`. */
__device__ int first_with(float most, int token, const float (&x)[4])
{
    int first = INT_MAX;

#pragma unroll
    for (int i = 3; i >= 0; i--)
        first = x[i] == most ? token + i : first;
    return __reduce_min_sync(ALL_LANES, first);
}

__device__ Ranked warp_best(Ranked r)
{
    const uint32_t high = __reduce_max_sync(ALL_LANES, uint32_t(r >> 32));

    return Ranked(high) << 32 | __reduce_max_sync(ALL_LANES, r >> 32 == high ? uint32_t(r) : 0);
}

/* Sets y_max and best, from the adjusted logits. `y_row` is NULL if nothing will read them. */
__device__ void nominate(const lks_seq &seq, bool greedy, Noise noise, int vocab, float *y_row,
                         int token, float (&y)[4], Group &group)
{
    if (!greedy) {
#pragma unroll
        for (float &x : y)
            x /= seq.params.temperature;
    }
    if (y_row)
        *reinterpret_cast<float4 *>(y_row + token) = {y[0], y[1], y[2], y[3]};
    group.y_max = warp_max(y);
    if (greedy)
        group.best = ranked(group.y_max, first_with(group.y_max, token, y));
    else if (lks_uses_top_k(&seq, vocab))
        group.best = ~Ranked(0); /* So few groups are left that noise for all would be wasted. */
    else
        group.best = warp_best(draw_four(noise, token, y, [](float, int) { return true; }));
}

template <bool REJECTION>
__global__ void __launch_bounds__(GROUP_THREADS) summarize(const __grid_constant__ Sampler s)
{
    __shared__ Adjustments adjustments;
    const int r = blockIdx.y, first = blockIdx.x * LKS_VOCAB_BLOCK, mine = 4 * threadIdx.x;
    float z[GROUPS_EACH][4];

    pdl_launch_dependents();
    pdl_wait();
    const lks_logit_row row = s.args.logit_rows[r];
    if (row.seq < 0)
        return;

    const float *logits = s.logit(r, first) + mine;
#pragma unroll
    for (int g = 0; g < GROUPS_EACH; g++)
        s.load_raw(logits + g * STEP, first + mine + g * STEP, z[g]);

    const lks_seq &seq = s.args.state.seqs[row.seq];
    const bool processed = lks_is_processed(&s.args, row), greedy = lks_is_greedy(&seq);
    const bool needs_y = processed || row.position >= seq.length;
    const bool adjusts = needs_y && lks_adjusts(&seq, row.position);
    const bool keeps_y =
        processed || lks_truncates(&seq, s.args.vocab) || (REJECTION && s.args.probs);
    const uint32_t *suppressed_first =
        row.position == seq.prompt_length ? s.args.suppressed_first : nullptr;
    const uint32_t *mask = lks_mask_of(&s.args.masks, row.seq);
    const bool alters = adjusts || s.args.suppressed || suppressed_first || mask;
    Group *groups = s.groups + int64_t(r) * s.n_groups + (first + mine) / GROUP_TOKENS;
    if (adjusts)
        collect(s.args.state, row, first, adjustments);

#pragma unroll
    for (int g = 0; g < GROUPS_EACH; g++) {
        const int at = mine + g * STEP;
        Group group = {warp_max(z[g]), 0, 0, 0};
        const float most = group.raw_max == -INFINITY ? 0 : group.raw_max;

        /* A NaN or +inf makes the sum NaN, which is how it is noticed. */
#pragma unroll
        for (const float x : z[g])
            group.raw_sum += exp2_fast((x - most) * float(M_LOG2E));
        group.raw_sum = warp_reduce(group.raw_sum, Sum());
        if (alters) {
            const uint32_t suppressed = bits_from(s.args.suppressed, first + at) |
                                        bits_from(suppressed_first, first + at) |
                                        (mask ? ~bits_from(mask, first + at) : 0);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                if (suppressed >> i & 1)
                    z[g][i] = -INFINITY;
                if (adjusts)
                    z[g][i] =
                        adjust(seq, z[g][i], adjustments.bias[at + i], adjustments.seen[at + i]);
            }
        }
        if (needs_y)
            nominate(seq, greedy, noise_of<REJECTION>(s, seq, row.position), s.args.vocab,
                     keeps_y ? s.y_row(r) : nullptr, first + at, z[g], group);
        if (threadIdx.x % 32 == 0)
            groups[g * STEP / GROUP_TOKENS] = group;
    }
}

} // namespace

void summarize_groups(Device &d, const Sampler &s)
{
    d.launch("the sampler",
             {dim3(s.n_groups * GROUP_TOKENS / LKS_VOCAB_BLOCK, s.args.rows), GROUP_THREADS},
             for_rejection(s.args) ? summarize<true> : summarize<false>, s);
}

} // namespace lks
