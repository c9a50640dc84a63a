/* Whole rounds of speculation, queued as the worker queues them. The two models have fixed logits,
 * and a frequency penalty makes each token's distribution depend on those before it. */
#include "kernels/noise.h"
#include "tests/kernels/state.h"
#include "tests/kernels/tests.h"

enum { VOCAB = 4, PROMPT = 2, MAX_LEN = 32 };
enum { DRAWN = 3, OUTCOMES = VOCAB * VOCAB * VOCAB }; /* for the distribution */

#define TEMPERATURE 1.25f
#define PENALTY 0.5f

static const float target_logits[VOCAB] = {1.0f, 0.2f, 0.6f, -0.4f};
static const float draft_logits[VOCAB] = {1.6f, -0.3f, -0.8f, 0.1f};

/* Mistakes that bias rejection sampling. */
typedef enum { NO_FAULT, RECOVER_FROM_TARGET, RECOVER_LIKE_ACCEPT, DRAFT_LIKE_ACCEPT } fault;

typedef struct {
    const char *name;
    int k;
    bool model, rejection;
    fault fault;
} method;

typedef struct {
    lks_device *dev;
    method how;
    int n_seqs;
    lks_prepare_args prepare;
    lks_sample_args sample;
    const lks_run *runs; /* [k + 1][n_seqs]: for each pass of the draft, then the target's */
    const float *draft_logits, *target_logits;
    float *draft_probs, *target_probs;
    int32_t *drafts, *out;
} pipeline;

static void *words(lks_device *dev, int count)
{
    return upload(dev, poisoned(LKS_F32, 1, count));
}

static const float *upload_logits(lks_device *dev, const float *logits, int rows)
{
    const matrix m = poisoned(LKS_F32, rows, LKS_VOCAB_BLOCK);

    for (int r = 0; r < rows; r++)
        memcpy(address(m, r, 0), logits, VOCAB * sizeof *logits);
    return upload(dev, m);
}

static pipeline make_pipeline(lks_device *dev, method how, int n)
{
    const int k = how.k, rows = n * (k + 1);
    lks_batch_state state = upload_state(dev, host_state(n, MAX_LEN, MAX_LEN));
    lks_run *runs = host_alloc((size_t)rows, sizeof *runs);
    lks_logit_row *logit_rows = words(dev, 2 * rows);

    state.n_groups = 1;
    for (int i = 0; i < rows; i++)
        runs[i] = i / n < k ? (lks_run){i % n, 1, 1, i / n} : (lks_run){i % n, k + 1, k + 1, 0};
    return (pipeline){
        .dev = dev,
        .how = how,
        .n_seqs = n,
        .prepare = {.state = state,
                    .n_runs = n,
                    .q_start = words(dev, n + 1),
                    .logit_start = words(dev, n + 1),
                    .kv_len = words(dev, n),
                    .page_start = words(dev, n + 1),
                    .tokens = words(dev, rows),
                    .positions = words(dev, rows),
                    .pages = {words(dev, n)},
                    .kv_slots = {words(dev, rows)},
                    .gather = words(dev, rows),
                    .logit_rows = logit_rows},
        .sample = {.state = state,
                   .vocab = VOCAB,
                   .shard_tokens = LKS_VOCAB_BLOCK,
                   .logit_rows = logit_rows,
                   .workspace = device_alloc(dev, dev->k->sample_workspace(dev, rows, VOCAB)),
                   .sampled = device_alloc(dev, (size_t)rows * sizeof(lks_sampled_token))},
        .runs = UPLOAD(dev, runs, rows),
        .draft_logits = upload_logits(dev, draft_logits, n),
        .target_logits = upload_logits(dev, target_logits, rows),
        .draft_probs = how.model && how.rejection ? words(dev, n * k * VOCAB) : NULL,
        .target_probs = words(dev, rows * VOCAB),
        .drafts = words(dev, n * k),
        .out = words(dev, rows)};
}

static const lks_run *prepare_pass(const pipeline *p, int pass)
{
    lks_prepare_args a = p->prepare;

    a.runs = p->runs + (int64_t)pass * p->n_seqs;
    p->dev->k->prepare(p->dev, &a);
    return a.runs;
}

static void draft_with_model(const pipeline *p, int j)
{
    lks_sample_args a = p->sample;

    a.rows = p->n_seqs;
    a.logits = p->draft_logits;
    if (p->how.rejection) {
        a.purpose = p->how.fault == DRAFT_LIKE_ACCEPT ? LKS_NOISE_ACCEPT : LKS_NOISE_DRAFT;
        a.probs = p->draft_probs + (int64_t)j * VOCAB;
        a.probs_stride = (int64_t)p->how.k * VOCAB;
    }
    prepare_pass(p, j);
    p->dev->k->sample(p->dev, &a);
    p->dev->k->propose(p->dev, &(lks_propose_args){a.state, a.rows, VOCAB, a.logit_rows, a.sampled,
                                                   0, p->drafts + j, p->how.k});
}

static const float *one_uniform_for_each_round(const pipeline *p)
{
    const int each = p->how.k + 1, rows = p->n_seqs * each;
    float *u = host_alloc((size_t)rows, sizeof *u);

    for (int i = 0; i < rows; i++)
        u[i] = i % each ? u[i - 1] : lks_uniform(random_bits());
    return UPLOAD(p->dev, u, rows);
}

/* Leaves each round's last token to the sampler, which draws it from the target. */
static const int32_t *without_last_tokens(const pipeline *p)
{
    const int each = p->how.k + 1, rows = p->n_seqs * each;
    int32_t *out = host_alloc((size_t)rows, sizeof *out);

    download_bytes(p->dev, out, p->out, (size_t)rows * sizeof *out);
    for (int i = 0; i < rows; i++) {
        if ((i + 1) % each == 0 || out[i + 1] < 0)
            out[i] = -1;
    }
    return UPLOAD(p->dev, out, rows);
}

/* Returns the tokens that the target's rows are to report. */
static const int32_t *reject(const pipeline *p, lks_sample_args a)
{
    const lks_rejection_args rejection = {
        .rounds = p->n_seqs,
        .k = p->how.k,
        .vocab = VOCAB,
        .drafts = p->drafts,
        .draft_probs = p->draft_probs,
        .target_probs = p->target_probs,
        .uniforms = p->how.fault == RECOVER_LIKE_ACCEPT ? one_uniform_for_each_round(p) : NULL,
        .seqs = a.state.seqs,
        .logit_rows = a.logit_rows,
        .out = p->out};

    a.probs = p->target_probs;
    a.probs_stride = VOCAB;
    p->dev->k->sample(p->dev, &a);
    p->dev->k->rejection_sample(p->dev, &rejection);
    return p->how.fault == RECOVER_FROM_TARGET ? without_last_tokens(p) : p->out;
}

static void queue_round(const pipeline *p)
{
    lks_device *dev = p->dev;
    lks_sample_args a = p->sample;
    const int k = p->how.k;

    for (int j = 0; p->how.model && j < k; j++)
        draft_with_model(p, j);
    if (!p->how.model && k > 0)
        dev->k->ngram(dev, &(lks_ngram_args){a.state, p->n_seqs, k, p->runs, p->drafts});

    const lks_run *runs = prepare_pass(p, k);
    a.rows = p->n_seqs * (k + 1);
    a.logits = p->target_logits;
    if (p->how.rejection) {
        a.given = reject(p, a);
        a.n_given = a.rows;
    }
    dev->k->sample(dev, &a);
    dev->k->commit(dev, &(lks_commit_args){a.state, p->n_seqs, runs, p->prepare.kv_len,
                                           p->prepare.logit_start, a.sampled});
}

/* Returns `count` tokens for each sequence, whose seeds count up from `seed`. */
static int32_t *generate(const pipeline *p, int seed, int count)
{
    const size_t n = (size_t)p->n_seqs;
    lks_seq *seqs = host_alloc(n, sizeof *seqs);
    int32_t *tokens = host_alloc(n * MAX_LEN, sizeof *tokens);

    for (size_t s = 0; s < n; s++)
        seqs[s] = (lks_seq){.length = PROMPT,
                            .computed = PROMPT - 1,
                            .prompt_length = PROMPT,
                            .max_length = PROMPT + count,
                            .seed_low = (uint32_t)(seed + s),
                            .params.temperature = TEMPERATURE,
                            .params.top_p = 1,
                            .params.repetition_penalty = 1,
                            .params.frequency_penalty = PENALTY,
                            .n_top = -1};
    p->dev->k->copy(p->dev, p->sample.state.seqs, seqs, n * sizeof *seqs);
    for (int round = 0; round < count; round++)
        queue_round(p);
    download_bytes(p->dev, tokens, p->sample.state.tokens, n * MAX_LEN * sizeof *tokens);
    for (size_t s = 0; s < n; s++)
        memmove(&tokens[s * count], &tokens[s * MAX_LEN + PROMPT], (size_t)count * sizeof *tokens);
    return tokens;
}

static int32_t *generate_on(lks_device *dev, method how, int n_seqs, int count)
{
    const pipeline p = make_pipeline(dev, how, n_seqs);

    return generate(&p, 0, count);
}

void test_rounds(void **state)
{
    enum { SEQS = 5, COUNT = 9, ALL = SEQS * COUNT };
    static const method plain = {.k = 0},
                        methods[] = {
                            {"match, one draft", 1, .model = true},
                            {"match, a draft model", LKS_MAX_DRAFTS, .model = true},
                            {"match, n-grams", 3, .model = false},
                            {"rejection, a draft model", 3, .model = true, .rejection = true},
                            {"rejection, n-grams", 2, .rejection = true},
                        };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(methods); i++) {
        const method how = methods[i];

        if (!begin_case(SMALL, "rounds: %s", how.name))
            continue;
        const int32_t *got = generate_on(rig.subject, how, SEQS, COUNT);
        if (!how.rejection)
            expect_ints("plain decoding", got, generate_on(rig.subject, plain, SEQS, COUNT), ALL);
        if (rig.cpu)
            expect_ints("the CPU", got, generate_on(rig.cpu, how, SEQS, COUNT), ALL);
        expect_ints("the twin, alone", got, generate_on(rig.twin, how, 1, COUNT), COUNT);
    }
    end_cases();
}

/* Under the target alone. The outcome's digits are its tokens, the first lowest. */
static double probability_of(int outcome)
{
    double p = 1, weights[VOCAB];

    for (int v = 0; v < VOCAB; v++)
        weights[v] = exp((double)target_logits[v] / TEMPERATURE);
    for (int i = 0; i < DRAWN; i++, outcome /= VOCAB) {
        double total = 0;

        for (int v = 0; v < VOCAB; v++)
            total += weights[v];
        p *= weights[outcome % VOCAB] / total;
        weights[outcome % VOCAB] *= exp((double)-PENALTY / TEMPERATURE);
    }
    return p;
}

static double chi_square(const int *counts, int samples)
{
    double sum = 0;

    for (int i = 0; i < OUTCOMES; i++)
        sum += pow(counts[i] - samples * probability_of(i), 2) / (samples * probability_of(i));
    return sum;
}

/* Chi-square is the samples times a squared distance. If it stays under one limit as they grow, the
 * distance falls to zero; under a bias it grows with them. */
static void check_convergence(method how)
{
    enum { SEQS = 256, FEWEST = 4096, MOST = 65536 };
    const double limit = 113.5; /* with 63 degrees of freedom it passes this once in 10^4 */
    const pipeline p = make_pipeline(rig.subject, how, SEQS);
    int counts[OUTCOMES] = {0};

    for (int samples = 0, goal = FEWEST; goal <= (how.fault ? FEWEST : MOST); goal *= 4) {
        for (; samples < goal; samples += SEQS) {
            const size_t mark = memory_mark();
            const int32_t *t = generate(&p, samples, DRAWN);

            for (int s = 0; s < SEQS; s++, t += DRAWN)
                counts[(unsigned)(t[0] + VOCAB * (t[1] + VOCAB * t[2])) % OUTCOMES]++;
            release_since(mark);
        }
        if ((chi_square(counts, samples) > limit) != (how.fault != NO_FAULT))
            report("chi-square is %.1f after %d samples, and the limit is %.1f",
                   chi_square(counts, samples), samples, limit);
    }
}

void test_rejection_distribution(void **state)
{
    static const method methods[] = {
        {"converges with a draft model", 2, true, true, NO_FAULT},
        {"converges with n-grams", 2, false, true, NO_FAULT},
        {"is biased if it recovers from the target", 2, true, true, RECOVER_FROM_TARGET},
        {"is biased if n-grams recover from the target", 2, false, true, RECOVER_FROM_TARGET},
        {"is biased if it recovers with the stream that accepts", 2, true, true,
         RECOVER_LIKE_ACCEPT},
        {"is biased if it drafts with the stream that accepts", 2, true, true, DRAFT_LIKE_ACCEPT},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(methods); i++) {
        if (begin_case(MEDIUM, "rejection %s", methods[i].name))
            check_convergence(methods[i]);
    }
    end_cases();
}
