/* The sampler of kernels/sample.h, whose numbered steps the comments here refer to.
 *
 * One thread takes a row. It first copies the row out of its shards, so nothing after that can
 * depend on them. A token that is dropped becomes -inf. */
#include <string.h>

#include "base/half.h"
#include "kernels/cpu/simd/simd.h"
#include "kernels/noise.h"

#define MASSLESS_BELOW (-28.0f) /* exp(-28) * 2^40 < 1 */

enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };

typedef struct {
    const lks_sample_args *args;
    const lks_simd *simd;
} sampler;

typedef struct {
    uint64_t key, weight;
} candidate;

typedef struct {
    const lks_simd *simd;
    const lks_seq *seq;
    const int32_t *history;
    const lks_logit_bias *bias;
    const uint32_t *suppressed, *suppressed_first, *mask;
    int position;
    uint32_t purpose;
    bool processed;
    int32_t given;         /* the token to report in place of a draw, or -1 */
    int n_top;             /* see lks_tops_wanted */
    const int32_t *listed; /* or NULL */
    lks_top_token *tops;
    float *probs;      /* or NULL */
    int vocab, padded; /* z holds -inf from one to the other */
    float *z;
    void *spare; /* room for `vocab` candidates */
} row;

/* Steps 3 and 4. */
static void penalise(const row *r)
{
    enum { SEEN = 1, IN_OUTPUT = 2 };
    const lks_seq *seq = r->seq;
    int32_t *marks = r->spare;

    if (!lks_sampler_penalises(&seq->params))
        return;
    memset(marks, 0, (size_t)r->vocab * sizeof *marks);
    for (int i = 0; i < r->position; i++) {
        const int32_t v = r->history[i];

        if (v < r->vocab)
            marks[v] = (marks[v] | SEEN) + (i >= seq->prompt_length ? IN_OUTPUT : 0);
    }
    for (int i = 0; i < r->position; i++) {
        const int32_t v = r->history[i];

        if (v >= r->vocab || !marks[v])
            continue;
        const int count = marks[v] / IN_OUTPUT;
        float z = r->z[v];

        z = z > 0 ? z / seq->params.repetition_penalty : z * seq->params.repetition_penalty;
        if (count > 0)
            z = z - seq->params.frequency_penalty * (float)count - seq->params.presence_penalty;
        r->z[v] = z;
        marks[v] = 0;
    }
}

static void drop_set(const row *r, const uint32_t *set)
{
    for (int first = 0; set && first < r->vocab; first += 32) {
        for (uint32_t bits = set[first / 32]; bits; bits &= bits - 1) {
            const int v = first + __builtin_ctz(bits);

            if (v < r->vocab)
                r->z[v] = -INFINITY;
        }
    }
}

static void keep_set(const row *r, const uint32_t *set)
{
    for (int v = 0; set && v < r->vocab; v++)
        r->z[v] = set[v / 32] >> v % 32 & 1 ? r->z[v] : -INFINITY;
}

/* Steps 1 to 4. */
static void adjust(const row *r)
{
    const lks_seq *seq = r->seq;

    keep_set(r, r->mask);
    drop_set(r, r->suppressed);
    if (r->position == seq->prompt_length)
        drop_set(r, r->suppressed_first);
    for (int i = 0; r->position < seq->min_length && i < seq->n_masked; i++) {
        if (seq->stop_ids[i] < r->vocab)
            r->z[seq->stop_ids[i]] = -INFINITY;
    }
    for (int i = 0; i < seq->n_bias; i++) {
        if (r->bias[i].token < r->vocab)
            r->z[r->bias[i].token] += r->bias[i].bias;
    }
    penalise(r);
}

/* A number that falls as y falls and then as the id rises. Adding zero makes -0 tie with +0. */
static uint64_t order_key(float y, int token)
{
    const uint32_t bits = lks_float_bits(y + 0.0f);

    return (uint64_t)(bits ^ (bits >> 31 ? UINT32_MAX : 1U << 31)) << 32 | ~(uint32_t)token;
}

/* Walking the candidates by falling key, the key at which their weights first add up to `need`,
 * which is from 1 to their total. A radix selection, which destroys the array. */
static uint64_t key_at_weight(candidate *c, int n, uint64_t need)
{
    for (int shift = 64 - DIGIT_BITS; n > 1; shift = LKS_MAX(0, shift - DIGIT_BITS)) {
        uint64_t weights[DIGITS] = {0}, digit = DIGITS - 1;
        int kept = 0;

        for (int i = 0; i < n; i++)
            weights[(c[i].key >> shift) % DIGITS] += c[i].weight;
        for (; weights[digit] < need; digit--)
            need -= weights[digit];
        for (int i = 0; i < n; i++) {
            const candidate next = c[i];

            c[kept] = next;
            kept += (next.key >> shift) % DIGITS == digit;
        }
        n = kept;
    }
    return c[0].key;
}

static void drop_below(const row *r, uint64_t least_key)
{
    for (int v = 0; v < r->vocab; v++) {
        const float choices[2] = {r->z[v], -INFINITY}; /* A branch here is a coin toss. */

        r->z[v] = choices[order_key(r->z[v], v) < least_key];
    }
}

/* Step 6. */
static void apply_min_p(const row *r, float best)
{
    const float least = logf(r->seq->params.min_p);

    for (int v = 0; v < r->vocab; v++) {
        if (r->z[v] - best < least)
            r->z[v] = -INFINITY;
    }
}

/* Step 7. */
static void apply_top_k(const row *r)
{
    candidate *c = r->spare;
    int n = 0;

    for (int v = 0; v < r->vocab; v++) {
        c[n] = (candidate){order_key(r->z[v], v), 1};
        n += r->z[v] > -INFINITY;
    }
    if (n > r->seq->params.top_k)
        drop_below(r, key_at_weight(c, n, (uint64_t)r->seq->params.top_k) >> 32 << 32);
}

static uint64_t mass_of(float below_best)
{
    return below_best < MASSLESS_BELOW ? 0 : (uint64_t)(int64_t)(expf(below_best) * 0x1p40f);
}

/* Step 8. The last token to stay is the one that brings the mass up to top_p. */
static void apply_top_p(const row *r, float best)
{
    candidate *c = r->spare;
    uint64_t total = 0;
    int n = 0;

    for (int v = 0; v < r->vocab; v++) {
        if (r->z[v] - best < MASSLESS_BELOW)
            continue;
        c[n] = (candidate){order_key(r->z[v], v), mass_of(r->z[v] - best)};
        total += c[n++].weight;
    }

    const uint64_t need = (uint64_t)ceil((double)r->seq->params.top_p * (double)total);
    drop_below(r, key_at_weight(c, n, LKS_MAX(need, 1)));
}

/* More than lks_gumbel(bits), which is at most -log(u), without taking a logarithm. */
static float gumbel_ceiling(uint32_t bits)
{
    return 0.7f * (float)(__builtin_clzll(2 * (uint64_t)bits + 1) - 30);
}

static lks_bits noise_of(const row *r, int token)
{
    return lks_noise(r->seq->seed_low, r->seq->seed_high, r->seq->choice, (uint32_t)r->position,
                     (uint32_t)token / 4, r->purpose);
}

/* Step 9. Starting from the likeliest token sets a bar that most others cannot reach. */
static int draw(const row *r, int likeliest)
{
    int winner = likeliest;
    float bar = r->z[winner] + lks_gumbel(noise_of(r, winner).word[winner % 4]);

    for (int first = 0; first < r->vocab; first += 4) {
        const float *y = r->z + first;
        const float most = LKS_MAX(LKS_MAX(y[0], y[1]), LKS_MAX(y[2], y[3]));

        if (most + gumbel_ceiling(0) < bar)
            continue;
        const lks_bits bits = noise_of(r, first);
        for (int i = 0; i < 4; i++) {
            if (y[i] + gumbel_ceiling(bits.word[i]) < bar)
                continue;
            const float score = y[i] + lks_gumbel(bits.word[i]);
            if (score > bar || (score == bar && first + i < winner)) {
                winner = first + i;
                bar = score;
            }
        }
    }
    return winner;
}

/* Steps 1 to 5: turns z into y, and returns its maximum. */
static float process(const row *r)
{
    adjust(r);
    if (!lks_is_greedy(r->seq))
        r->simd->divide(r->z, r->padded, r->seq->params.temperature);
    return r->simd->largest(r->z, r->padded);
}

static void write_certain(float *probs, int vocab, int token)
{
    if (!probs)
        return;
    memset(probs, 0, (size_t)vocab * sizeof *probs);
    probs[token] = 1;
}

static void write_probs(const row *r, float best)
{
    uint64_t total = 0;

    for (int v = 0; v < r->vocab; v++) {
        const uint64_t mass = mass_of(r->z[v] - best);

        r->probs[v] = (float)(int64_t)mass;
        total += mass;
    }
    for (int v = 0; v < r->vocab; v++)
        r->probs[v] /= (float)total;
}

/* Steps 6 to 9. `best` is finite. */
static int choose(const row *r, float best)
{
    const lks_seq *seq = r->seq;
    int likeliest = 0;

    while (r->z[likeliest] != best)
        likeliest++;
    if (lks_is_greedy(seq)) {
        write_certain(r->probs, r->vocab, likeliest);
        return r->given >= 0 ? r->given : likeliest;
    }
    if (seq->params.min_p > 0)
        apply_min_p(r, best);
    if (lks_uses_top_k(seq, r->vocab))
        apply_top_k(r);
    if (seq->params.top_p < 1)
        apply_top_p(r, best);
    if (r->probs)
        write_probs(r, best);
    return r->given >= 0 ? r->given : draw(r, likeliest);
}

/* A prompt may hold a token past `vocab`. */
static float value_of(const row *r, int token)
{
    return token < r->vocab ? r->z[token] : -INFINITY;
}

/* Sets the alternatives' tokens. */
static void find_tops(const row *r)
{
    lks_top_token *top = r->tops; /* `logprob` holds the logit meanwhile */
    int n = 0;

    for (int i = 0; r->listed && i < r->n_top; i++)
        top[i].token = r->listed[i];
    for (int v = 0; !r->listed && v < r->vocab && r->n_top > 0; v++) {
        if (n == r->n_top && r->z[v] <= top[n - 1].logprob)
            continue;
        int at = n < r->n_top ? n++ : n - 1;
        for (; at > 0 && top[at - 1].logprob < r->z[v]; at--)
            top[at] = top[at - 1];
        top[at] = (lks_top_token){v, r->z[v]};
    }
}

static void score_tops(const row *r, float best, float log_sum)
{
    for (int i = 0; i < r->n_top; i++)
        r->tops[i].logprob = (value_of(r, r->tops[i].token) - best) - log_sum;
}

static float log_sum_exp(const row *r, float best)
{
    double sum = 0;

    for (int first = 0; first < r->padded; first += LKS_VOCAB_BLOCK)
        sum += r->simd->sum_exp(r->z + first, LKS_MIN(LKS_VOCAB_BLOCK, r->padded - first), best);
    return (float)log(sum);
}

static const float *logit_at(const lks_sample_args *a, int64_t index, int token)
{
    return a->logits + token / a->shard_tokens * a->shard_stride + index * a->shard_tokens +
           token % a->shard_tokens;
}

static bool is_unused(const lks_sample_args *a, int token)
{
    return token >= a->vocab || (a->unused && a->unused[token / 32] >> token % 32 & 1);
}

static void load_row(const lks_sample_args *a, int64_t index, const row *r)
{
    for (int first = 0; first < a->vocab; first += a->shard_tokens)
        memcpy(r->z + first, logit_at(a, index, first),
               (size_t)LKS_MIN(a->shard_tokens, a->vocab - first) * sizeof(float));
    for (int v = r->vocab; v < r->padded; v++)
        r->z[v] = -INFINITY;
    drop_set(r, a->unused);
}

static int rank_of(const row *r, float value)
{
    int rank = 1;

    if (r->n_top < 0)
        return 0;
    for (int v = 0; v < r->vocab; v++)
        rank += r->z[v] > value;
    return rank;
}

static const lks_sampled_token nonfinite = {.token = -1, .finish = LKS_FINISH_NONFINITE};

static lks_sampled_token sample_processed(const row *r)
{
    const float best = process(r);
    lks_sampled_token result = {.n_top = LKS_MAX(r->n_top, 0)};
    uint64_t mass = 0;

    if (!isfinite(best))
        return nonfinite;
    find_tops(r);
    if (r->given >= 0) /* The filters may drop it, and what ranks above it. */
        result.rank = rank_of(r, value_of(r, r->given));
    result.token = choose(r, best);
    if (r->given < 0)
        result.rank = rank_of(r, r->z[result.token]);
    for (int v = 0; v < r->vocab; v++)
        mass += mass_of(r->z[v] - best);

    const float log_sum = (float)log((double)mass * 0x1p-40);
    score_tops(r, best, log_sum);
    result.logprob = (value_of(r, result.token) - best) - log_sum;
    return result;
}

static lks_sampled_token sample_row(const lks_sample_args *a, int64_t index, const row *r)
{
    const bool scored = r->position < r->seq->length;
    lks_sampled_token result = {.token = r->given, .n_top = LKS_MAX(r->n_top, 0)};

    load_row(a, index, r);
    const float best = r->simd->largest(r->z, r->padded);
    if (!isfinite(best))
        return nonfinite;
    if (r->processed)
        return sample_processed(r);

    const float log_sum = log_sum_exp(r, best);
    find_tops(r);
    score_tops(r, best, log_sum);
    if (!scored) {
        const float best_y = process(r);

        if (!isfinite(best_y))
            return nonfinite;
        result.token = choose(r, best_y);
    }

    /* A prompt may hold an unused id, or one past `vocab`. */
    const float logit = is_unused(a, result.token) ? -INFINITY : *logit_at(a, index, result.token);
    result.logprob = (logit - best) - log_sum;
    if (r->n_top >= 0 && !scored)
        load_row(a, index, r);
    result.rank = rank_of(r, logit);
    return result;
}

static void sample_rows(const void *context, int64_t first, int64_t end, void *scratch)
{
    const sampler *s = context;
    const lks_sample_args *a = s->args;
    const int padded = LKS_ROUND_UP(a->vocab, LKS_LANES);

    for (int64_t i = first; i < end; i++) {
        const int64_t seq = a->logit_rows[i].seq;
        float *probs = a->probs ? a->probs + i * a->probs_stride : NULL;

        if (seq < 0) {
            write_certain(probs, a->vocab, 0);
            a->sampled[i] = (lks_sampled_token){.token = -1};
            continue;
        }
        const lks_logit_row place = a->logit_rows[i];
        const int32_t *history = a->state.tokens + seq * a->state.max_len;
        const bool scored = place.position < a->state.seqs[seq].length;
        const int32_t given = i < a->n_given ? a->given[i] : -1;
        const row r = {
            .simd = s->simd,
            .seq = &a->state.seqs[seq],
            .history = history,
            .bias = a->state.logit_bias + seq * LKS_MAX_LOGIT_BIAS,
            .suppressed = a->suppressed,
            .suppressed_first = a->suppressed_first,
            .mask = lks_mask_of(&a->masks, (int)seq),
            .position = place.position,
            .purpose = a->purpose,
            .processed = lks_is_processed(a, place),
            .given = scored ? history[place.position] : given,
            .n_top = lks_tops_wanted(a, place),
            .listed = lks_listed_tops(a, place),
            .tops = a->max_top ? a->tops + i * a->max_top : NULL,
            .probs = probs,
            .vocab = a->vocab,
            .padded = padded,
            .z = scratch,
            .spare = (float *)scratch + padded,
        };
        a->sampled[i] = sample_row(a, i, &r);
        if (a->sampled[i].token < 0 || scored)
            write_certain(probs, a->vocab, 0);
    }
}

void lks_cpu_sample(lks_device *dev, const lks_sample_args *a)
{
    lks_cpu *cpu = lks_cpu_of(dev);
    const size_t padded = LKS_ROUND_UP((size_t)a->vocab, LKS_LANES);

    lks_cpu_run(cpu, &(lks_cpu_job){.run = sample_rows,
                                    .context = &(sampler){a, cpu->simd},
                                    .items = a->rows,
                                    .work = (int64_t)a->rows * a->vocab,
                                    .scratch_bytes = padded * (sizeof(float) + sizeof(candidate))});
}
