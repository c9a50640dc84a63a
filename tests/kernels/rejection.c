/* The rejection sampler against the textbook's loop, given the same uniforms. Probabilities are
 * multiples of 2^-30, so that sums in double are exact and every back end must agree with it. */
#include "kernels/noise.h"
#include "tests/kernels/state.h"
#include "tests/kernels/tests.h"

/* What is odd about a round, at the first draft that is made to fail. */
typedef enum {
    ORDINARY,
    BY_CHANCE,      /* none is made to pass or fail */
    TIE,            /* u * D equals P */
    NO_RESIDUAL,    /* P equals D */
    NO_MASS,        /* P is all zeros */
    LEAST_UNIFORM,  /* for the last token, with zeros before the first that has mass */
    MOST_UNIFORM,   /* and with zeros after the last */
    ON_AN_EDGE,     /* the threshold equals the sum through token 1023, or through the first */
    NEGATIVE_DRAFT, /* and then one past the vocabulary */
    LARGE_DRAFT,
    NOT_PROBABILITIES, /* a NaN, infinities, and values below 0 and above 1 */
    NOT_A_UNIFORM,
    DROPPED, /* if the uniforms come from the noise */
    ODDITIES,
} oddity;

typedef struct {
    int rounds, k, vocab;
    int32_t *drafts;
    matrix d, p;
    double *u; /* [rounds][k + 1] */
    lks_seq *seqs;
    lks_logit_row *rows;
} rejection_inputs;

typedef struct {
    const char *name;
    bool one_hot, from_noise;
    int offset; /* of P in its allocation */
} rejection_mode;

static void fill_row(float *row, int vocab)
{
    for (int v = 0; v < vocab; v++)
        row[v] = (float)(random_below(3) ? random_below((1 << 30) / vocab) : 0) * 0x1p-30f;
}

static void make_odd(oddity odd, int vocab, float *p, float *d, int32_t *x, double *last_u)
{
    static const float junk[] = {NAN, INFINITY, -INFINITY, -0.5f, 3};
    static const double beyond[] = {1, -1, 7, NAN};
    const size_t bytes = (size_t)vocab * sizeof *p;

    switch (odd) {
    case NO_RESIDUAL:
        memcpy(d, p, bytes);
        break;
    case NO_MASS:
        memset(p, 0, bytes);
        break;
    case LEAST_UNIFORM:
        p[0] = 0, *last_u = 0;
        break;
    case MOST_UNIFORM:
        p[vocab - 1] = 0, *last_u = 1 - 0x1p-24;
        break;
    case ON_AN_EDGE:
        memset(p, 0, bytes), memset(d, 0, bytes);
        p[vocab > 1024 ? 1023 : 0] = p[vocab - 1] = 0.5f, *last_u = 0.5;
        break;
    case NEGATIVE_DRAFT:
    case LARGE_DRAFT:
        *x = odd == LARGE_DRAFT ? vocab : -1;
        break;
    case NOT_PROBABILITIES:
        for (size_t i = 0; i < LKS_COUNT(junk); i++)
            p[random_below(vocab)] = d[random_below(vocab)] = junk[i];
        break;
    case NOT_A_UNIFORM:
        *last_u = beyond[random_below(LKS_COUNT(beyond))];
        break;
    default:
        break;
    }
}

static void make_round(const rejection_inputs *in, int64_t round)
{
    const oddity odd = (oddity)(round % ODDITIES);
    const int k = in->k, fails = (int)(round % (k + 1)), position = random_below(1 << 20);
    double *u = &in->u[round * (k + 1)];

    in->seqs[round].seed_low = random_bits();
    in->seqs[round].seed_high = random_bits();
    in->seqs[round].choice = (uint32_t)random_below(3);
    u[k] = random_below(1 << 24) * 0x1p-24;
    for (int i = 0; i <= k; i++) {
        float *p = address(in->p, round * (k + 1) + i, 0);
        float *d = address(in->d, i < k ? round * k + i : in->d.rows - 1, 0);
        int32_t *x = &in->drafts[i < k ? round * k + i : in->d.rows - 1];

        in->rows[round * (k + 1) + i] =
            (lks_logit_row){odd == DROPPED ? -1 : (int)round, position + i};
        fill_row(p, in->vocab);
        fill_row(d, in->vocab);
        *x = random_below(in->vocab);
        if (i < k)
            u[i] = odd == TIE ? 0.5 : random_below(1 << 24) * 0x1p-24;
        if (i < fails && odd != BY_CHANCE)
            p[*x] = 1;
        if (i == fails && odd != BY_CHANCE)
            d[*x] = odd == TIE ? 1 : 0.25f, p[*x] = odd == TIE ? 0.5f : 0;
        if (i == fails)
            make_odd(odd, in->vocab, p, d, x, &u[k]);
    }
}

/* D and the drafts have a spare row, which stands beside each round's last row of P. */
static rejection_inputs make_inputs(int rounds, int k, int vocab)
{
    const int64_t rows = (int64_t)rounds * (k + 1), drafts = (int64_t)rounds * k + 1;
    const rejection_inputs in = {rounds,
                                 k,
                                 vocab,
                                 host_alloc((size_t)drafts, sizeof(int32_t)),
                                 poisoned(LKS_F32, drafts, vocab),
                                 poisoned(LKS_F32, rows, vocab),
                                 host_alloc((size_t)rows, sizeof(double)),
                                 host_alloc((size_t)rounds, sizeof(lks_seq)),
                                 host_alloc((size_t)rows, sizeof(lks_logit_row))};

    for (int round = 0; round < rounds; round++)
        make_round(&in, round);
    return in;
}

/* For accepting at row i, or for recovering there. */
static double uniform_at(const rejection_inputs *in, const rejection_mode *mode, int64_t round,
                         int i, uint32_t purpose)
{
    const int64_t first = round * (in->k + 1);
    const lks_seq *seq = &in->seqs[round];
    const lks_bits bits = lks_noise(seq->seed_low, seq->seed_high, seq->choice,
                                    (uint32_t)in->rows[first + i].position, 0, purpose);

    if (!mode->from_noise)
        return in->u[first + (purpose == LKS_NOISE_ACCEPT ? i : in->k)];
    if (purpose == LKS_NOISE_ACCEPT)
        return ((bits.word[0] >> 9) + 0.5) / 0x1p23;
    return bits.word[0] / 0x1p32 + (bits.word[1] >> 11) / 0x1p53;
}

static float draft_probability(const rejection_inputs *in, const rejection_mode *mode, int64_t row,
                               int v)
{
    return mode->one_hot ? (float)(v == in->drafts[row]) : (float)get(in->d, row, v);
}

/* -1 if no token has any weight. */
static int32_t inverse_cdf(const float *w, int vocab, double u)
{
    double total = 0, sum = 0;
    int32_t token = -1;

    for (int v = 0; v < vocab; v++)
        total += w[v] > 0 ? fminf(w[v], 1) : 0;
    for (int v = 0; v < vocab && !(sum > fmax(u, 0) * total); v++) {
        if (w[v] > 0) {
            sum += fminf(w[v], 1);
            token = v;
        }
    }
    return token;
}

static int reference_round(const rejection_inputs *in, const rejection_mode *mode, int64_t round,
                           float *w, int32_t *out)
{
    const int k = in->k, vocab = in->vocab;
    int n = 0;

    for (; n < k; n++) {
        const int32_t x = in->drafts[round * k + n];
        const float u = (float)uniform_at(in, mode, round, n, LKS_NOISE_ACCEPT);

        if (x < 0 || x >= vocab ||
            !(u * draft_probability(in, mode, round * k + n, x) <
              get(in->p, round * (k + 1) + n, x)))
            break;
        out[n] = x;
    }

    const float *p = address(in->p, round * (k + 1) + n, 0);
    const double u = uniform_at(in, mode, round, n, LKS_NOISE_RECOVER);
    for (int v = 0; v < vocab; v++)
        w[v] = n < k ? p[v] - draft_probability(in, mode, round * k + n, v) : p[v];
    out[n] = inverse_cdf(w, vocab, u);
    if (out[n] < 0)
        out[n] = inverse_cdf(p, vocab, u);
    out[n] = LKS_MAX(out[n], 0);
    return n;
}

static void check_rejection(const rejection_inputs *in, const rejection_mode *mode)
{
    lks_device *dev = rig.subject;
    const size_t mark = memory_mark();
    const int rounds = in->rounds, k = in->k, rows = rounds * (k + 1);
    int32_t *out = poisoned(LKS_F32, rounds, k + 1).data; /* All ones is -1. */
    int32_t *accepted = host_alloc((size_t)rounds, sizeof *accepted);
    float *uniforms = host_alloc((size_t)rows, sizeof *uniforms);
    float *w = host_alloc((size_t)in->vocab, sizeof *w);

    for (int i = 0; i < rows; i++)
        uniforms[i] = (float)in->u[i];
    for (int64_t round = 0; round < rounds; round++) {
        if (!mode->from_noise || round % ODDITIES != DROPPED)
            accepted[round] = reference_round(in, mode, round, w, &out[round * (k + 1)]);
    }

    const lks_rejection_args a = {
        .rounds = rounds,
        .k = k,
        .vocab = in->vocab,
        .drafts = UPLOAD(dev, in->drafts, rounds * k),
        .draft_probs =
            mode->one_hot ? NULL : UPLOAD(dev, (float *)in->d.data, (in->d.rows - 1) * in->vocab),
        .target_probs = (float *)upload_at(dev, in->p, mode->offset) + mode->offset,
        .uniforms = mode->from_noise ? NULL : UPLOAD(dev, uniforms, rows),
        .seqs = mode->from_noise ? UPLOAD(dev, in->seqs, rounds) : NULL,
        .logit_rows = mode->from_noise ? UPLOAD(dev, in->rows, rows) : NULL,
        .out = upload(dev, random_matrix(LKS_F32, 1, rows, 1)),
        .accepted = mode->offset ? NULL : upload(dev, random_matrix(LKS_F32, 1, rounds, 1))};
    dev->k->rejection_sample(dev, &a);
    EXPECT_WORDS(label("%s: the tokens", mode->name), a.out, out, rows);
    if (a.accepted)
        EXPECT_WORDS(label("%s: the counts", mode->name), a.accepted, accepted, rounds);
    release_since(mark);
}

void test_rejection(void **state)
{
    static const rejection_mode modes[] = {
        {"given uniforms", false, false, 0}, {"one-hot drafts", true, false, 0},
        {"from the noise", false, true, 0},  {"one-hot, from the noise", true, true, 0},
        {"unaligned", false, false, 1},
    };
    static const struct {
        case_size size;
        int rounds, k, vocab;
    } cases[] = {
        {SMALL, 0, 4, 8},
        {SMALL, 26, 1, 1},
        {SMALL, 13, 0, 7},
        {SMALL, 65, 4, 12},
        {MEDIUM, 500, 8, 3},
        {MEDIUM, 300, LKS_MAX_REJECTION_DRAFTS, 4},
        {SMALL, 39, 2, 1024},
        {SMALL, 39, 2, 1025},
        {SMALL, 26, 1, 3076},
        {MEDIUM, 26, 1, 50257},
        {MEDIUM, 8, 1, 152064},
        {LARGE, 260, 4, 32000},
        {LARGE, 26, 1, LKS_MAX_VOCAB},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        if (!begin_case(cases[i].size, "rejection: %d rounds of %d, %d tokens", cases[i].rounds,
                        cases[i].k, cases[i].vocab))
            continue;
        const rejection_inputs in = make_inputs(cases[i].rounds, cases[i].k, cases[i].vocab);

        for (size_t m = 0; m < LKS_COUNT(modes); m++)
            check_rejection(&in, &modes[m]);
    }
    end_cases();
}
