/* Finishes each row from its groups: log-sum-exp, steps 6 to 9 of kernels/sample.h, and the top
 * log-probabilities.
 *
 * Launch: a block for each row.
 * Order:  thread i sums groups i, i + 1024, ... and block_reduce joins the threads. All else is
 *         maxima and integer sums.
 *
 * To sample, top-p does not find its boundary. It draws from a set that contains the nucleus, and
 * asks whether the winner is inside. If so, that token also wins among the nucleus alone. If not,
 * the winner and all that rank below it are dropped, and the same noise draws again. The chance of
 * another round is at most 1 - top_p, and each one halves the mass on average. Only processed
 * log-probabilities and `probs` need the boundary, and bisect for it. */
#include "kernels/cuda/sampling/sample.cuh"

namespace lks
{
namespace
{

constexpr int THREADS = 1024, WARPS = THREADS / 32;

/* One row's values: the raw logits, or y. */
template <bool RAW>
struct Values {
    const Sampler &s;
    const Group *groups;

    static __device__ float most(const Group &group)
    {
        return RAW ? group.raw_max : group.y_max;
    }

    /* A prompt may hold an unused id, or one past `vocab`. */
    __device__ float at(int token) const
    {
        if (token >= s.args.vocab || bits_from(s.args.unused, token) & 1)
            return -INFINITY;
        return RAW ? *s.logit(blockIdx.x, token) : s.y_row(blockIdx.x)[token];
    }

    template <class F>
    __device__ void each_group(F f) const
    {
        for (int g = threadIdx.x; g < s.n_groups; g += THREADS)
            f(groups[g]);
    }

    /* Calls f(token, its four values) in the groups for which wanted(group) holds. */
    template <class Wanted, class F>
    __device__ void each_four(Wanted wanted, F f) const
    {
        constexpr int IN_FLIGHT = 4;
        const int lane = threadIdx.x % 32;

        for (int first = threadIdx.x / 32; first < s.n_groups; first += THREADS) {
            const int mine = first + lane * WARPS;

            for (unsigned todo =
                     __ballot_sync(ALL_LANES, mine < s.n_groups && wanted(groups[mine]));
                 todo;) {
                float x[IN_FLIGHT][4];
                int token[IN_FLIGHT];

#pragma unroll
                for (int i = 0; i < IN_FLIGHT; i++, todo &= todo - 1) {
                    token[i] =
                        todo ? (first + (__ffs(todo) - 1) * WARPS) * GROUP_TOKENS + 4 * lane : -1;
                    if (todo)
                        load(token[i], x[i]);
                }
#pragma unroll
                for (int i = 0; i < IN_FLIGHT; i++)
                    if (token[i] >= 0)
                        f(token[i], x[i]);
            }
        }
    }

    /* Calls f(value, token) for every value of at least `floor`. */
    template <class F>
    __device__ void each_from(float floor, F f) const
    {
        each_four([&](const Group &group) { return most(group) >= floor; },
                  [&](int token, const float(&x)[4]) {
#pragma unroll
                      for (int i = 0; i < 4; i++)
                          if (x[i] >= floor)
                              f(x[i], token + i);
                  });
    }

  private:
    __device__ void load(int token, float (&x)[4]) const
    {
        if constexpr (RAW) {
            s.load_raw(s.logit(blockIdx.x, token), token, x);
        } else {
            const float4 v = *reinterpret_cast<const float4 *>(s.y_row(blockIdx.x) + token);

            x[0] = v.x, x[1] = v.y, x[2] = v.z, x[3] = v.w;
        }
    }
};

/* The k-th largest of the keys, at least k, that each(f) passes to f. A radix select. */
template <class Key, class Each>
__device__ Key kth_key(int k, Each each)
{
    __shared__ int counts[256], digit, above;
    Key key = 0;

#pragma unroll 1
    for (int shift = 8 * sizeof(Key) - 8; shift >= 0; shift -= 8) {
        int total = 0;

        if (threadIdx.x < 256)
            counts[threadIdx.x] = 0;
        __syncthreads();
        each([&](Key x) {
            if ((x ^ key) >> shift < 256)
                atomicAdd(&counts[255 - (x >> shift & 255)], 1);
        });
        __syncthreads();
        const int count = threadIdx.x < 256 ? counts[threadIdx.x] : 0;
        const int before = block_offset(count, total);
        if (before < k && k <= before + count) {
            digit = 255 - threadIdx.x;
            above = before;
        }
        __syncthreads();
        key |= Key(digit) << shift;
        k -= above;
    }
    return key;
}

/* The same for values. */
template <class Each>
__device__ float kth_largest(int k, Each each)
{
    return from_ordered(
        kth_key<uint32_t>(k, [&](auto f) { each([&](float x) { f(ordered(x)); }); }));
}

/* At least k values reach this, and few others do: it is the k-th largest of the groups' maxima. */
template <bool RAW>
__device__ float floor_for(const Values<RAW> &values, int k)
{
    if (k > values.s.n_groups)
        return -INFINITY;
    return kth_largest(
        k, [&](auto f) { values.each_group([&](const Group &group) { f(values.most(group)); }); });
}

using Mass = unsigned long long;

/* Steps 6 to 8 for one row. What they keep is a prefix of the tokens in the order of Ranked. */
struct Filter {
    const Values<false> &y;
    float y_max, log_min_p = -INFINITY;
    Ranked lowest = ranked(-INFINITY, INT_MAX); /* that top-k keeps */
    bool uses_top_p = false;
    Mass total = 0; /* that top-p starts from */
    double nucleus = 0;

    __device__ Filter(const Values<false> &values, const lks_seq &seq, float most)
        : y(values), y_max(most)
    {
        if (lks_is_greedy(&seq))
            return;
        log_min_p = logf(seq.params.min_p);
        if (lks_uses_top_k(&seq, y.s.args.vocab)) {
            const float rough = floor_for(y, seq.params.top_k);
            const float floor = kth_largest(
                seq.params.top_k, [&](auto f) { y.each_from(rough, [&](float x, int) { f(x); }); });

            lowest = ranked(floor, INT_MAX);
        }
        uses_top_p = seq.params.top_p < 1;
        if (uses_top_p) {
            total = mass_from(lowest);
            nucleus = double(seq.params.top_p) * double(total);
        }
    }

    /* Whether it ranks at `from` or higher, and passes min_p. */
    __device__ bool allows(Ranked from, float x, int token) const
    {
        return ranked(x, token) >= from && x - y_max >= log_min_p;
    }

    __device__ Mass mass_of(float x) const
    {
        return __float2ull_rz(expf(x - y_max) * 0x1p40f);
    }

    __device__ Mass mass_from(Ranked from) const
    {
        Mass sum = 0;

        y.each_from(value_of(from), [&](float x, int token) {
            if (allows(from, x, token))
                sum += mass_of(x);
        });
        return block_reduce(sum, Sum());
    }

    /* Whether top-p keeps a token that has this mass before it. */
    __device__ bool has_room(Mass before) const
    {
        return before == 0 || double(before) < nucleus;
    }
};

/* Step 9, among the tokens that the filter allows from `lowest` on. */
__device__ int draw(const Filter &filter, Noise noise, Ranked lowest)
{
    const auto allowed = [&](float x, int token) { return filter.allows(lowest, x, token); };
    const Values<false> &y = filter.y;
    const float *row = y.s.y_row(blockIdx.x);
    Ranked best = 0;

    y.each_group([&](const Group &group) {
        if (~group.best && allowed(row[token_of(group.best)], token_of(group.best)))
            best = max(best, group.best);
    });
    /* Only a group whose own winner was dropped can hold a better token. */
    const Ranked so_far = block_reduce(best, Max());
    y.each_four([&](const Group &group) { return group.best > so_far && allowed(group.y_max, 0); },
                [&](int token, const float(&x)[4]) {
                    best = max(best, draw_four(noise, token, x, allowed));
                });
    return token_of(block_reduce(best, Max()));
}

__device__ int draw_truncated(const Filter &filter, Noise noise)
{
    for (Ranked lowest = filter.lowest;;) {
        const int token = draw(filter, noise, lowest);

        if (!filter.uses_top_p)
            return token;
        lowest = ranked(filter.y.s.y_row(blockIdx.x)[token], token) + 1;
        if (filter.has_room(filter.mass_from(lowest)))
            return token;
    }
}

/* The distribution that a token was drawn from. */
struct Processed {
    const Filter &filter;
    Ranked lowest; /* that top-p keeps */
    float total, log_sum;

    __device__ explicit Processed(const Filter &f) : filter(f), lowest(f.lowest)
    {
        Mass kept = f.uses_top_p ? f.total : f.mass_from(lowest), before = 0;

        /* The last token to stay ranks in [lowest, above). It is alone there once their masses,
         * `kept` and `before`, differ by too little for two tokens. */
        for (Ranked above = ranked(f.y_max, 0) + 1;
             f.uses_top_p && above - lowest > 1 &&
             2 * (kept - before) >= 3 * f.mass_of(value_of(lowest));) {
            const Ranked middle = lowest + (above - lowest) / 2;
            const Mass mass = f.mass_from(middle);

            if (f.has_room(mass))
                above = middle, before = mass;
            else
                lowest = middle, kept = mass;
        }
        total = float(kept);
        log_sum = logf(total * 0x1p-40f);
    }

    __device__ float logprob(float x, int token) const
    {
        return filter.allows(lowest, x, token) ? x - filter.y_max - log_sum : -INFINITY;
    }

    __device__ float probability(float x, int token) const
    {
        return filter.allows(lowest, x, token) ? float(filter.mass_of(x)) / total : 0;
    }
};

struct LogSumExp {
    float most, log_sum;

    __device__ explicit LogSumExp(const Values<true> &raw) : most(-INFINITY)
    {
        float sum = 0;

        raw.each_group([&](const Group &group) { most = fmaxf(most, group.raw_max); });
        most = block_reduce(most, Max(), -INFINITY);
        raw.each_group([&](const Group &group) {
            sum = fmaf(group.raw_sum, expf(group.raw_max - most), sum);
        });
        log_sum = logf(block_reduce(sum, Sum()));
    }

    __device__ float logprob(float z, int) const
    {
        return z - most - log_sum;
    }
};

static_assert(LKS_MAX_TOP_LOGPROBS <= THREADS);

/* For each of the first n threads: one of the n best tokens, and in *place how many beat it. */
template <bool RAW>
__device__ int one_of_the_best(const Values<RAW> &values, int n, int &place)
{
    __shared__ Ranked best[LKS_MAX_TOP_LOGPROBS];
    __shared__ int count;
    const float floor = floor_for(values, n);
    const auto each = [&](auto f) {
        values.each_from(floor, [&](float x, int token) { f(ranked(x, token)); });
    };

    if (threadIdx.x == 0)
        count = 0;
    const Ranked last = kth_key<Ranked>(n, each);
    each([&](Ranked candidate) {
        if (candidate >= last)
            best[atomicAdd(&count, 1)] = candidate;
    });
    __syncthreads();
    if (int(threadIdx.x) >= n)
        return -1;

    const Ranked mine = best[threadIdx.x];
    place = 0;
    for (int i = 0; i < n; i++)
        place += best[i] > mine;
    return token_of(mine);
}

/* Fills in the row's sampled token and its alternatives. */
template <bool RAW, class Distribution>
__device__ void report(const Values<RAW> &values, const Distribution &under, lks_logit_row row,
                       int token)
{
    const lks_sample_args &args = values.s.args;
    const int n = lks_tops_wanted(&args, row);
    const int32_t *listed = lks_listed_tops(&args, row);
    const float z = values.at(token);
    lks_sampled_token &result = args.sampled[blockIdx.x];
    int larger = 0, place = threadIdx.x, other = -1;

    if (threadIdx.x == 0) {
        result.token = token;
        result.logprob = under.logprob(z, token);
    }
    if (n < 0)
        return;
    values.each_from(z, [&](float x, int) { larger += x > z; });
    larger = block_reduce(larger, Sum());
    if (threadIdx.x == 0) {
        result.rank = larger + 1;
        result.n_top = n;
    }
    if (n > 0 && !listed)
        other = one_of_the_best(values, n, place);
    else if (place < n)
        other = listed[place];
    if (other >= 0)
        args.tops[int64_t(blockIdx.x) * args.max_top + place] = {
            other, under.logprob(values.at(other), other)};
}

/* These two fill in the row of `probs`, if there is one. */
__device__ void write_certain(const lks_sample_args &args, int token)
{
    for (int v = threadIdx.x; args.probs && v < args.vocab; v += THREADS)
        args.probs[blockIdx.x * args.probs_stride + v] = v == token;
}

__device__ void write_probs(const lks_sample_args &args, const Filter &filter)
{
    if (!args.probs)
        return;

    const Processed distribution(filter);
    float *probs = args.probs + blockIdx.x * args.probs_stride;
    filter.y.each_four([](const Group &) { return true; },
                       [&](int token, const float(&x)[4]) {
#pragma unroll
                           for (int i = 0; i < 4; i++)
                               if (token + i < args.vocab)
                                   probs[token + i] = distribution.probability(x[i], token + i);
                       });
}

/* The row's token, or -1 if none can be sampled. If `known` is not -1, that is it. A processed row
 * is reported too. */
template <bool REJECTION>
__device__ int choose(const Values<false> &y, lks_logit_row row, int known, bool processed)
{
    const lks_sample_args &args = y.s.args;
    const lks_seq &seq = args.state.seqs[row.seq];
    Ranked best = 0;
    float y_max = -INFINITY;

    y.each_group([&](const Group &group) {
        best = max(best, group.best);
        y_max = fmaxf(y_max, group.y_max);
    });
    y_max = block_reduce(y_max, Max(), -INFINITY);
    if (!isfinite(y_max))
        return -1;

    const Filter filter(y, seq, y_max);
    const int winner = known < 0 && lks_truncates(&seq, args.vocab)
                           ? draw_truncated(filter, noise_of<REJECTION>(y.s, seq, row.position))
                           : token_of(block_reduce(best, Max()));
    const int token = known < 0 ? winner : known;

    if (REJECTION && row.position >= seq.length) {
        if (lks_is_greedy(&seq))
            write_certain(args, winner);
        else
            write_probs(args, filter);
    }
    if (processed)
        report(y, Processed(filter), row, token);
    return token;
}

template <bool REJECTION>
__global__ void __launch_bounds__(THREADS) sample_tokens(const __grid_constant__ Sampler s)
{
    const Group *groups = s.groups + int64_t(blockIdx.x) * s.n_groups;
    const Values<true> raw = {s, groups};
    const lks_batch_state &state = s.args.state;
    lks_sampled_token &result = s.args.sampled[blockIdx.x];

    pdl_launch_dependents();
    pdl_wait();
    const lks_logit_row row = s.args.logit_rows[blockIdx.x];
    if (threadIdx.x == 0)
        result = {-1, 0, LKS_RUNNING, 0, 0, 0};
    if (REJECTION && row.seq < 0)
        write_certain(s.args, 0);
    if (row.seq < 0)
        return;

    const bool scored = row.position < state.seqs[row.seq].length;
    const bool processed = lks_is_processed(&s.args, row);
    const LogSumExp lse(raw);
    int token = -1;
    if (scored)
        token = state.tokens[int64_t(row.seq) * state.max_len + row.position];
    else if (REJECTION && int(blockIdx.x) < s.args.n_given)
        token = s.args.given[blockIdx.x];
    if (!isfinite(lse.log_sum))
        token = -1;
    else if (!scored || processed)
        token = choose<REJECTION>({s, groups}, row, token, processed);
    if (REJECTION && (scored || token < 0))
        write_certain(s.args, 0);
    if (token < 0 && threadIdx.x == 0)
        result.finish = LKS_FINISH_NONFINITE;
    if (token >= 0 && !processed)
        report(raw, lse, row, token);
}

int count_groups(int vocab)
{
    return LKS_ROUND_UP(vocab, LKS_VOCAB_BLOCK) / GROUP_TOKENS;
}

} // namespace

size_t sample_workspace(lks_device *, int max_rows, int vocab)
{
    return size_t(max_rows) * count_groups(vocab) * (sizeof(Group) + sizeof(float) * GROUP_TOKENS);
}

void sample(lks_device *dev, const lks_sample_args *args)
{
    Sampler s = {*args, count_groups(args->vocab), nullptr, static_cast<float *>(args->workspace)};

    s.groups = reinterpret_cast<Group *>(s.y + int64_t(args->rows) * s.n_groups * GROUP_TOKENS);
    summarize_groups(device(dev), s);
    device(dev).launch("the sampler", {args->rows, THREADS},
                       for_rejection(*args) ? sample_tokens<true> : sample_tokens<false>, s);
}

} // namespace lks
