#include "tests/kernels/sample_reference.h"

#include "base/mem.h"
#include "kernels/noise.h"

typedef struct {
    float value;
    int token;
} entry;

static int best_first(const void *left, const void *right)
{
    const entry *a = left, *b = right;

    return a->value != b->value ? (a->value < b->value ? 1 : -1) : a->token - b->token;
}

float reference_noise(const lks_seq *seq, int position, int token, uint32_t purpose)
{
    const lks_bits bits = lks_noise(seq->seed_low, seq->seed_high, seq->choice, (uint32_t)position,
                                    (uint32_t)token / 4, purpose);

    return lks_gumbel(bits.word[token % 4]);
}

/* Steps 1 to 4 for one token. */
static float adjusted(const lks_batch_state *state, lks_logit_row row, int token, float z)
{
    const int64_t index = row.seq;
    const lks_seq *seq = &state->seqs[index];
    const lks_logit_bias *bias = &state->logit_bias[index * LKS_MAX_LOGIT_BIAS];
    int anywhere = 0, in_output = 0;

    for (int i = 0; i < seq->n_masked; i++) {
        if (seq->stop_ids[i] == token && row.position < seq->min_length)
            z = -INFINITY;
    }
    for (int i = 0; i < seq->n_bias; i++) {
        if (bias[i].token == token)
            z += bias[i].bias;
    }
    for (int i = 0; i < row.position; i++) {
        if (state->tokens[index * state->max_len + i] == token) {
            anywhere++;
            in_output += i >= seq->prompt_length;
        }
    }
    if (anywhere)
        z = z > 0 ? z / seq->params.repetition_penalty : z * seq->params.repetition_penalty;
    if (in_output) {
        z -= seq->params.frequency_penalty * (float)in_output;
        z -= seq->params.presence_penalty;
    }
    return z;
}

static double mass(const entry *sorted, int i)
{
    return floor(exp((double)sorted[i].value - sorted[0].value) * 0x1p40);
}

/* Steps 6 to 8: how many of the sorted tokens stay. */
static int survivors(const lks_seq *seq, const entry *sorted, int n)
{
    double total = 0, before = 0;
    int kept = 0;

    while (seq->params.min_p > 0 && sorted[n - 1].value - sorted[0].value < logf(seq->params.min_p))
        n--;
    while (seq->params.top_k > 0 && n > seq->params.top_k &&
           sorted[n - 1].value < sorted[seq->params.top_k - 1].value)
        n--;
    if (seq->params.top_p == 1)
        return n;
    for (int i = 0; i < n; i++)
        total += mass(sorted, i);
    do
        before += mass(sorted, kept++);
    while (kept < n && before < seq->params.top_p * total);
    return kept;
}

/* For these two, the first `kept` of the sorted tokens are the distribution. */
static void write_probs(float *probs, int vocab, const entry *sorted, int kept)
{
    double total = 0;

    if (!probs)
        return;
    for (int v = 0; v < vocab; v++)
        probs[v] = 0;
    for (int i = 0; i < kept; i++)
        total += mass(sorted, i);
    for (int i = 0; i < kept; i++)
        probs[sorted[i].token] = (float)(mass(sorted, i) / total);
}

static int place_of(const entry *sorted, int token)
{
    int at = 0;

    while (sorted[at].token != token)
        at++;
    return at;
}

static float logprob_at(const entry *sorted, int at, int kept, double sum)
{
    return at < kept ? (float)((double)sorted[at].value - sorted[0].value - log(sum)) : -INFINITY;
}

static void report(sample_result *result, const entry *sorted, int vocab, int kept, int wanted,
                   const int32_t *listed)
{
    double sum = 0;
    int at = place_of(sorted, result->token);

    for (int i = 0; i < kept; i++)
        sum += exp((double)sorted[i].value - sorted[0].value);
    result->logprob = logprob_at(sorted, at, kept, sum);
    while (at > 0 && sorted[at - 1].value == sorted[at].value)
        at--;
    result->rank = wanted >= 0 ? at + 1 : 0;
    for (int i = 0; i < LKS_MIN(wanted, vocab); i++, result->n_top++) {
        at = listed ? place_of(sorted, listed[i]) : i;
        result->top[i] = (lks_top_token){sorted[at].token, logprob_at(sorted, at, kept, sum)};
    }
}

/* Sorts the entries by y, and returns how many of them stay. */
static int draw(const lks_batch_state *state, lks_logit_row row, entry *entries, int vocab,
                uint32_t purpose, reference_result *out)
{
    const lks_seq *seq = &state->seqs[row.seq];
    const bool greedy = seq->params.temperature < 1e-5f;

    for (int i = 0; i < vocab; i++)
        entries[i].value = adjusted(state, row, entries[i].token, entries[i].value) /
                           (greedy ? 1 : seq->params.temperature);
    qsort(entries, (size_t)vocab, sizeof *entries, best_first);
    out->result.token = entries[0].value == -INFINITY ? -1 : entries[0].token;
    if (greedy || out->result.token < 0)
        return vocab;

    const int kept = survivors(seq, entries, vocab);
    double best = -INFINITY;

    out->last_kept = entries[kept - 1].token;
    out->first_dropped = kept < vocab ? entries[kept].token : -1;
    for (int i = 0; i < kept; i++) {
        const double score = (double)entries[i].value +
                             reference_noise(seq, row.position, entries[i].token, purpose);

        out->margin = score > best ? score - best : fmin(out->margin, best - score);
        if (score > best) {
            best = score;
            out->result.token = entries[i].token;
        }
    }
    return kept;
}

reference_result reference_sample(const lks_batch_state *state, lks_logit_row row,
                                  const float *logits, int vocab, reference_options options)
{
    reference_result out = {{.token = -1}, INFINITY, -1, -1};
    double most = -INFINITY, sum = 0;

    write_probs(options.probs, vocab, &(entry){0, 0}, 1);
    if (row.seq < 0)
        return out;

    const lks_seq *seq = &state->seqs[row.seq];
    const bool scored = row.position < seq->length;
    const bool output = !scored || row.position >= seq->prompt_length;
    const bool processed = output && seq->processed;
    const int wanted = output ? seq->n_top : seq->n_prompt_top;
    entry *entries = lks_alloc((size_t)vocab, sizeof *entries);
    int kept = vocab;

    for (int v = 0; v < vocab; v++) {
        entries[v] = (entry){logits[v], v};
        most = fmax(most, logits[v]);
    }
    for (int v = 0; v < vocab; v++)
        sum += exp(logits[v] - most); /* NaN just when the row is unusable */
    if (!isnan(sum) && (processed || !scored))
        kept = draw(state, row, entries, vocab, options.purpose, &out);
    if (!isnan(sum) && scored && (!processed || out.result.token >= 0))
        out.result.token = state->tokens[(int64_t)row.seq * state->max_len + row.position];
    if (!scored && out.result.token >= 0) {
        write_probs(options.probs, vocab, entries, seq->params.temperature < 1e-5f ? 1 : kept);
        out.result.token = options.given >= 0 ? options.given : out.result.token;
    }
    if (out.result.token >= 0 && !processed) {
        for (int v = 0; v < vocab; v++)
            entries[v] = (entry){logits[v], v};
        qsort(entries, (size_t)vocab, sizeof *entries, best_first);
    }
    if (out.result.token >= 0)
        report(&out.result, entries, vocab, processed ? kept : vocab, wanted,
               output && seq->listed ? options.listed : NULL);
    else
        out.result.finish = LKS_FINISH_NONFINITE;
    free(entries);
    return out;
}
