/* The sampler, on the cases of sample_cases.c, and its noise. */
#include "base/half.h"
#include "kernels/noise.h"
#include "tests/kernels/sample_cases.h"
#include "tests/kernels/tests.h"

static int set_words(int vocab)
{
    return LKS_ROUND_UP(vocab, LKS_VOCAB_BLOCK) / 32;
}

static sample_result *run_sample(lks_device *dev, const sample_inputs *in, int first, int rows,
                                 int shard_tokens)
{
    const int vocab = (int)in->logits.columns, shards = LKS_CEIL_DIV(vocab, shard_tokens);
    const matrix logits = poisoned(LKS_F32, shards, (int64_t)rows * shard_tokens + 64);
    const size_t bytes = dev->k->sample_workspace(dev, rows, vocab);
    lks_sampled_token *sampled =
        memset(host_alloc((size_t)rows, sizeof *sampled), 0x55, rows * sizeof *sampled);
    const size_t n_tops = (size_t)rows * LKS_MAX_TOP_LOGPROBS;
    lks_top_token *tops = host_alloc(n_tops, sizeof *tops);
    sample_result *results = host_alloc((size_t)rows, sizeof *results);

    for (int r = 0; r < rows; r++) {
        for (int v = 0; v < vocab; v += shard_tokens)
            memcpy(address(logits, v / shard_tokens, (int64_t)r * shard_tokens),
                   address(in->logits, first + r, v),
                   (size_t)LKS_MIN(shard_tokens, vocab - v) * sizeof(float));
    }

    const lks_sample_args a = {
        .state = upload_state(dev, in->state),
        .rows = rows,
        .vocab = vocab,
        .shard_tokens = shard_tokens,
        .shard_stride = logits.columns,
        .logits = upload(dev, logits),
        .logit_rows = UPLOAD(dev, in->rows + first, rows),
        .workspace = upload_bytes(dev, host_alloc(bytes, 1), bytes),
        .sampled = UPLOAD(dev, sampled, rows),
        .max_top = LKS_MAX_TOP_LOGPROBS,
        .listed = UPLOAD(dev, in->listed, in->state.max_seqs * LKS_MAX_TOP_LOGPROBS),
        .tops = UPLOAD(dev, tops, n_tops),
        .unused = UPLOAD(dev, in->unused, set_words(vocab)),
        .suppressed = UPLOAD(dev, in->suppressed, set_words(vocab)),
        .suppressed_first = UPLOAD(dev, in->suppressed_first, set_words(vocab)),
        .masks = {UPLOAD(dev, in->masks.of_seq, in->state.max_seqs),
                  UPLOAD(dev, in->masks.sets, N_MASKS * in->masks.stride), in->masks.stride},
        .purpose = in->purpose,
        .probs = in->probs.data ? upload(dev, poisoned(LKS_F32, rows, in->probs.columns)) : NULL,
        .probs_stride = in->probs.columns,
        .given = UPLOAD(dev, in->given, in->n_given),
        .n_given = in->n_given};

    /* Twice: neither the logits nor the workspace may keep anything from the first time. */
    for (int i = 0; i < 2; i++)
        dev->k->sample(dev, &a);
    download_bytes(dev, sampled, a.sampled, (size_t)rows * sizeof *sampled);
    download_bytes(dev, tops, a.tops, n_tops * sizeof *tops);
    for (int r = 0; r < rows; r++) {
        const lks_sampled_token s = sampled[r];

        results[r] = (sample_result){s.token, s.finish, s.rank, s.n_top, .logprob = s.logprob};
        memcpy(results[r].top, tops + (size_t)r * LKS_MAX_TOP_LOGPROBS, sizeof results[r].top);
    }
    if (a.probs)
        expect_close("probs", download(dev, a.probs, in->probs), in->probs,
                     (tolerance){1e-5, 1e-11});
    return results;
}

static bool same_logprob(float got, float want, bool exact)
{
    return lks_float_bits(got) == lks_float_bits(want) ||
           (!exact && isfinite(want) && fabsf(got - want) <= 1e-5f + 1e-6f * fabsf(want));
}

/* NULL if they agree. */
static const char *difference(const sample_result *got, const sample_result *want, bool exact)
{
    if (got->token != want->token || got->finish != want->finish)
        return label("token %d and finish %d, not %d and %d", got->token, got->finish, want->token,
                     want->finish);
    if (want->token < 0)
        return NULL;
    if (!same_logprob(got->logprob, want->logprob, exact))
        return label("logprob %.9g, not %.9g", got->logprob, want->logprob);
    if (got->rank != want->rank || got->n_top != want->n_top)
        return label("rank %d and n_top %d, not %d and %d", got->rank, got->n_top, want->rank,
                     want->n_top);
    for (int i = 0; i < want->n_top; i++) {
        if (got->top[i].token != want->top[i].token ||
            !same_logprob(got->top[i].logprob, want->top[i].logprob, exact))
            return label("top[%d] is %d at %.9g, not %d at %.9g", i, got->top[i].token,
                         got->top[i].logprob, want->top[i].token, want->top[i].logprob);
    }
    return NULL;
}

static void expect_sampled(const char *what, const sample_result *got, const sample_result *want,
                           int first, int rows, bool exact)
{
    for (int r = 0; r < rows; r++) {
        const char *why = difference(&got[r], &want[first + r], exact);

        if (why)
            report("%s: row %d (%s%s): %s", what, first + r, sample_case_name(first + r),
                   is_processed(first + r) ? ", processed" : "", why);
    }
}

/* Unused tokens, whatever their logits, must give the bits that -inf gives. */
static void check_unused(sample_inputs in)
{
    static const float junk[] = {100, NAN, INFINITY};
    const int rows = (int)in.logits.rows, vocab = (int)in.logits.columns;
    uint32_t *unused = host_alloc(set_words(vocab), sizeof *unused);
    sample_inputs marked = in;

    marked.logits = converted(in.logits, LKS_F32);
    marked.unused = unused;
    for (int v = 0; v < vocab; v++) {
        if (random_below(4))
            continue;
        unused[v / 32] |= 1U << v % 32;
        for (int r = 0; r < rows; r++) {
            set(in.logits, r, v, -INFINITY);
            set(marked.logits, r, v, junk[v % LKS_COUNT(junk)]);
        }
    }
    expect_sampled("unused tokens", run_sample(rig.subject, &marked, 0, rows, LKS_VOCAB_BLOCK),
                   run_sample(rig.subject, &in, 0, rows, LKS_VOCAB_BLOCK), 0, rows, true);
}

/* Suppresses half of the tokens, and a quarter more in the rows that follow a prompt. Returns the
 * inputs with -inf in their place. */
static sample_inputs suppress(sample_inputs *in)
{
    const int rows = (int)in->logits.rows, vocab = (int)in->logits.columns;
    sample_inputs dropped = *in;

    dropped.logits = converted(in->logits, LKS_F32);
    dropped.suppressed = host_alloc(set_words(vocab), sizeof(uint32_t)); /* for the same formula */
    in->suppressed = host_alloc(set_words(vocab), sizeof(uint32_t));
    in->suppressed_first = host_alloc(set_words(vocab), sizeof(uint32_t));
    for (int v = 0; v < vocab; v++) {
        const int kind = random_below(4);

        in->suppressed[v / 32] |= (uint32_t)(kind < 2) << v % 32;
        in->suppressed_first[v / 32] |= (uint32_t)(kind == 2) << v % 32;
        for (int r = 0; r < rows; r++) {
            if (isfinite(get(in->logits, r, v)) && (kind < 2 || (kind == 2 && r % 3 == 0)))
                set(dropped.logits, r, v, -INFINITY);
        }
    }
    for (int r = 0; r < rows; r++) {
        if (in->rows[r].seq >= 0)
            in->state.seqs[in->rows[r].seq].prompt_length = in->rows[r].position - (r % 3 != 0);
    }
    return dropped;
}

/* Gives each sequence no mask, or one that allows most tokens, few or a single one. Returns the
 * inputs with -inf in the others' place. */
static sample_inputs mask(sample_inputs *in)
{
    const int rows = (int)in->logits.rows, vocab = (int)in->logits.columns;
    const int64_t stride = (int64_t)set_words(vocab);
    int32_t *of_seq = host_alloc((size_t)in->state.max_seqs, sizeof *of_seq);
    const size_t bytes = (size_t)(N_MASKS * stride) * sizeof(uint32_t);
    uint32_t *sets = host_alloc(bytes, 1);
    sample_inputs dropped = *in;

    for (int v = 0; v < vocab; v++) {
        sets[v / 32] |= (uint32_t)(random_below(8) != 0) << v % 32;
        sets[stride + v / 32] |= (uint32_t)(random_below(50) == 0) << v % 32;
        sets[2 * stride + v / 32] |= (uint32_t)(v == vocab - 1) << v % 32;
    }
    for (int seq = 0; seq < in->state.max_seqs; seq++)
        of_seq[seq] = random_below(N_MASKS + 1) - 1;
    in->masks = (lks_token_masks){of_seq, sets, stride};
    dropped.masks = in->masks; /* that allow all, for the same formula */
    dropped.masks.sets = memset(host_alloc(bytes, 1), 0xff, bytes);
    dropped.logits = converted(in->logits, LKS_F32);
    for (int r = 0; r < rows; r++) {
        const int which = in->rows[r].seq < 0 ? -1 : of_seq[in->rows[r].seq];

        for (int v = 0; which >= 0 && v < vocab; v++)
            if (isfinite(get(in->logits, r, v)) && !(sets[which * stride + v / 32] >> v % 32 & 1))
                set(dropped.logits, r, v, -INFINITY);
    }
    return dropped;
}

/* The draw must be the one without the tokens that `bar` bars, and raw scores those with them. */
static void check_barred(const char *what, sample_inputs plain,
                         sample_inputs (*bar)(sample_inputs *))
{
    const int rows = (int)plain.logits.rows;
    sample_inputs in = plain;
    const sample_inputs dropped = bar(&in);
    const sample_result *got = run_sample(rig.subject, &in, 0, rows, LKS_VOCAB_BLOCK);
    const sample_result *raw = run_sample(rig.subject, &plain, 0, rows, LKS_VOCAB_BLOCK);
    sample_result *want = run_sample(rig.subject, &dropped, 0, rows, LKS_VOCAB_BLOCK);

    for (int r = 0; r < rows; r++) {
        const lks_logit_row row = in.rows[r];
        const lks_seq *seq = &in.state.seqs[LKS_MAX(row.seq, 0)];

        if (row.seq < 0 || row.position < (is_processed(r) ? seq->prompt_length : seq->length)) {
            want[r] = raw[r];
        } else if (!is_processed(r) && want[r].token >= 0) {
            memcpy(want[r].top, raw[r].top, sizeof want[r].top);
            want[r].logprob = want[r].token == raw[r].token ? raw[r].logprob : got[r].logprob;
            want[r].rank = want[r].token == raw[r].token ? raw[r].rank : got[r].rank;
        }
    }
    expect_sampled(what, got, want, 0, rows, true);
}

/* Scoring the token that a row sampled must give its bits, in either mode. */
static void check_rescoring(sample_inputs in, const sample_result *sampled)
{
    const int rows = (int)in.logits.rows;
    const lks_batch_state before = in.state;

    in.state = host_state(rows, MAX_LEN, 16);
    in.state.logit_bias = before.logit_bias;
    memcpy(in.state.seqs, before.seqs, (size_t)rows * sizeof(lks_seq));
    memcpy(in.state.tokens, before.tokens, (size_t)rows * MAX_LEN * sizeof(int32_t));
    for (int r = 0; r < rows; r++) {
        if (sampled[r].token < 0)
            continue;
        in.state.seqs[in.rows[r].seq].length = MAX_LEN;
        in.state.tokens[in.rows[r].seq * MAX_LEN + in.rows[r].position] = sampled[r].token;
    }
    expect_sampled("rescored", run_sample(rig.subject, &in, 0, rows, LKS_VOCAB_BLOCK), sampled, 0,
                   rows, true);
}

/* Where nothing is processed, the two modes must agree to the bit. */
static void check_plain(sample_inputs in)
{
    const int rows = (int)in.logits.rows;
    const sample_result *got[2];

    in.state.seqs = memcpy(host_alloc((size_t)rows, sizeof(lks_seq)), in.state.seqs,
                           (size_t)rows * sizeof(lks_seq));
    for (int processed = 0; processed < 2; processed++) {
        for (int i = 0; i < rows; i++) {
            lks_seq *seq = &in.state.seqs[i];

            seq->params = (lks_sampler_params)LKS_SAMPLER_DEFAULTS;
            seq->params.temperature = (float)(i % 2);
            seq->n_bias = seq->min_length = 0;
            seq->processed = processed;
        }
        got[processed] = run_sample(rig.subject, &in, 0, rows, LKS_VOCAB_BLOCK);
    }
    expect_sampled("nothing processed", got[1], got[0], 0, rows, true);
}

static void check_sample(int vocab, int seeds)
{
    const int rows = 2 * seeds * n_sample_cases;
    const int whole = LKS_ROUND_UP(vocab, LKS_VOCAB_BLOCK);
    sample_inputs in = {0};
    const sample_result *want = make_sample_batch(&in, rows, vocab);
    const sample_result *got = run_sample(rig.subject, &in, 0, rows, whole);
    expect_sampled("the reference", got, want, 0, rows, false);
    if (rig.cpu)
        expect_sampled("the CPU", got, run_sample(rig.cpu, &in, 0, rows, whole), 0, rows, false);
    expect_sampled("the twin", run_sample(rig.twin, &in, 0, rows, whole), got, 0, rows, true);
    for (int shard = LKS_VOCAB_BLOCK; shard < whole; shard *= 3)
        expect_sampled(label("shards of %d", shard), run_sample(rig.subject, &in, 0, rows, shard),
                       got, 0, rows, true);
    for (int r = 0; r < 2 * n_sample_cases; r += rig.size == SMALL ? 9 : 3)
        expect_sampled("alone", run_sample(rig.subject, &in, r, 1, whole), got, r, 1, true);
    run_sample(rig.subject, &in, 0, 0, whole);
    check_rescoring(in, got);
    check_plain(in);
    check_barred("suppressed tokens", in, suppress);
    check_barred("masks", in, mask);
    check_unused(in);
}

void test_sample(void **state)
{
    static const struct {
        case_size size;
        int vocab, seeds;
    } cases[] = {{SMALL, 1, 1},    {MEDIUM, 11, 4},    {MEDIUM, 1003, 4}, {MEDIUM, 2048, 1},
                 {SMALL, 6151, 1}, {MEDIUM, 50257, 1}, {LARGE, 128256, 1}};

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        if (begin_case(cases[i].size, "sample: %d tokens", cases[i].vocab))
            check_sample(cases[i].vocab, cases[i].seeds);
    }
    end_cases();
}

static void check_for_rejection(int vocab, uint32_t purpose, bool probs, bool given)
{
    const int rows = 2 * n_sample_cases;
    sample_inputs in = {.purpose = purpose};

    if (probs)
        in.probs = poisoned(LKS_F32, rows, vocab + 3);
    if (given) {
        in.n_given = rows - 20;
        in.given = host_alloc((size_t)in.n_given, sizeof *in.given);
    }
    for (int r = 0; r < in.n_given; r++)
        in.given[r] = random_below(4) ? random_below(vocab) : -1;

    const sample_result *want = make_sample_batch(&in, rows, vocab);
    expect_sampled("the reference", run_sample(rig.subject, &in, 0, rows, LKS_VOCAB_BLOCK), want, 0,
                   rows, false);
}

void test_sample_for_rejection(void **state)
{
    static const struct {
        const char *name;
        case_size size;
        int vocab;
        uint32_t purpose;
        bool probs, given;
    } cases[] = {
        {"other noise", SMALL, 203, LKS_NOISE_DRAFT, false, false},
        {"probabilities", SMALL, 11, LKS_NOISE_SAMPLE, true, false},
        {"given tokens", SMALL, 11, LKS_NOISE_SAMPLE, false, true},
        {"a draft", SMALL, 2051, LKS_NOISE_DRAFT, true, false},
        {"all at once", MEDIUM, 1003, LKS_NOISE_DRAFT, true, true},
        {"a large draft", LARGE, 152064, LKS_NOISE_DRAFT, true, false},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        if (begin_case(cases[i].size, "sample for rejection: %s", cases[i].name))
            check_for_rejection(cases[i].vocab, cases[i].purpose, cases[i].probs, cases[i].given);
    }
    end_cases();
}

/* Draws that differ in one coordinate of the noise alone must follow the softmax. */
static void check_distribution(const char *coordinate)
{
    enum { VOCAB = 11, ROWS = 1000, CALLS = 8 };
    const double limit = 35.56; /* chi-square with 10 degrees of freedom passes it once in 10^4 */
    const float temperature = 1.5f;
    sample_inputs in = {host_state(ROWS, ROWS + 1, 256), poisoned(LKS_F32, ROWS, VOCAB),
                        .rows = host_alloc(ROWS, sizeof(lks_logit_row))};
    double counts[VOCAB] = {0}, total = 0, chi_square = 0;

    for (int i = 0; i < ROWS * VOCAB; i++)
        set(in.logits, 0, i, 0.6 * (i % VOCAB));
    for (uint32_t call = 0; call < CALLS; call++) {
        for (int r = 0; r < ROWS; r++) {
            in.state.seqs[r] = (lks_seq){.length = strcmp(coordinate, "position") ? 1 : 1 + r,
                                         .seed_low = strcmp(coordinate, "seed") ? 0 : (uint32_t)r,
                                         .choice = strcmp(coordinate, "choice") ? 0 : (uint32_t)r,
                                         .seed_high = call,
                                         .params.temperature = temperature,
                                         .params.top_p = 1,
                                         .params.repetition_penalty = 1};
            in.rows[r] = (lks_logit_row){r, in.state.seqs[r].length};
        }

        const sample_result *sampled = run_sample(rig.subject, &in, 0, ROWS, LKS_VOCAB_BLOCK);
        for (int r = 0; r < ROWS; r++)
            counts[(unsigned)sampled[r].token % VOCAB]++;
    }
    for (int v = 0; v < VOCAB; v++)
        total += exp(get(in.logits, 0, v) / temperature);
    for (int v = 0; v < VOCAB; v++) {
        const double expected = ROWS * CALLS * exp(get(in.logits, 0, v) / temperature) / total;

        chi_square += pow(counts[v] - expected, 2) / expected;
    }
    if (chi_square > limit)
        report("chi-square is %.1f, above %.1f", chi_square, limit);
}

void test_sample_distribution(void **state)
{
    static const char *const coordinates[] = {"seed", "choice", "position"};

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(coordinates); i++) {
        if (begin_case(MEDIUM, "sample: the distribution over each %s", coordinates[i]))
            check_distribution(coordinates[i]);
    }
    end_cases();
}

void test_noise(void **state)
{
    /* The known answers for Philox4x32-10 that its authors publish with Random123. */
    static const struct {
        const char *name;
        uint32_t counter[4], key[2], want[4];
    } cases[] = {
        {"zeros", {0, 0, 0, 0}, {0, 0}, {0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}},
        {"ones",
         {~0U, ~0U, ~0U, ~0U},
         {~0U, ~0U},
         {0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}},
        {"digits of pi",
         {0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344},
         {0xa4093822, 0x299f31d0},
         {0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}},
    };
    static const uint32_t extremes[] = {0, 1, 1U << 31, ~0U - 4096};

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        const uint32_t *c = cases[i].counter, *key = cases[i].key;
        const lks_bits got = lks_noise(key[0], key[1], c[2], c[1], c[0], c[3]);

        if (begin_case(SMALL, "noise: Philox of %s", cases[i].name))
            expect_ints("words", (const int32_t *)got.word, (const int32_t *)cases[i].want, 4);
    }
    if (begin_case(SMALL, "noise: Gumbel at its ends")) {
        for (size_t i = 0; i < LKS_COUNT(extremes); i++) {
            const double want = -log(-log1p(-(extremes[i] + 0.5) / 0x1p32));

            if (!(fabs(lks_gumbel(extremes[i]) - want) < 1e-4))
                report("%#x gives %g, not %g", extremes[i], lks_gumbel(extremes[i]), want);
        }
        if (!isfinite(lks_gumbel(~0U)))
            report("the largest bits give %g", lks_gumbel(~0U));
    }
    end_cases();
}
