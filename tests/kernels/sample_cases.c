#include "tests/kernels/sample_cases.h"

#include "kernels/noise.h"

enum { PROMPT = 12, LENGTH = 40, FAVOURITES = 8 };

/* A draw won by less than this could go either way on another back end. */
#define NEAR_TIE 1e-3

/* A row's favourites are a few random tokens that make up its history, stop tokens and biases. */
typedef enum {
    PEAKED,     /* the favourites stand out, some more than others */
    NEGATIVE,   /* the same, all below zero */
    HUGE_RANGE, /* the same, times 100 */
    TIED,       /* the favourites stand out, all alike */
    ZEROS,      /* +0 and -0 */
    STEPS,      /* five distinct values */
    RAMP,       /* distinct and nearly flat, with the luckiest tokens at the edge of the cut */
    SPARSE,     /* -inf but for the favourites */
    WITH_NAN,   /* one, in the last place */
    WITH_INFINITY,
    ALL_MINUS_INFINITY,
} pattern;

typedef struct {
    const char *name;
    pattern logits;
    float temperature;
    int top_k;
    float cut_p; /* 1 - top_p, so that zero is off */
    float min_p;
    float repetition, frequency, presence; /* a repetition of 0 stands for 1 */
    int n_top, n_bias, n_masked, min_length;
    int drafts; /* between the sequence's end and the row */
    bool scored, dropped;
    bool output; /* the scored token is past the prompt */
    bool listed;
} sample_case;

static const sample_case sample_cases[] = {
    {"greedy", PEAKED, .n_top = -1},
    {"greedy with a rank", NEGATIVE, .n_top = 0},
    {"greedy below 1e-5, tied", TIED, 9e-6f, .n_top = 5},
    {"greedy among zeros", ZEROS, .n_top = 20},
    {"greedy with filters", PEAKED, .top_k = 3, .cut_p = 0.5f, .min_p = 0.1f},
    {"dropped", WITH_NAN, .dropped = true},
    {"plain", PEAKED, 1, .n_top = 20},
    {"cold", PEAKED, 0.01f, .n_top = -1},
    {"hot", PEAKED, 7, .n_top = 1},
    {"flat", ZEROS, 1, .n_top = -1},
    {"huge logits", HUGE_RANGE, 50, .n_top = 3},
    {"mostly -inf", SPARSE, 2, .top_k = 50, .cut_p = 0.1f, .n_top = 20},
    {"masked", PEAKED, .n_masked = 6, .min_length = LENGTH + 1},
    {"masked and drawn", TIED, 1, .n_masked = 6, .min_length = MAX_LEN},
    {"masked no longer", PEAKED, .n_masked = FAVOURITES, .min_length = LENGTH},
    {"all masked", SPARSE, .n_masked = LKS_MAX_STOP_IDS, .min_length = MAX_LEN},
    {"all masked and drawn", SPARSE, 1, 5, 0.1f, .n_masked = FAVOURITES, .min_length = MAX_LEN},
    {"biased", PEAKED, .n_bias = 5, .n_top = 2},
    {"every bias", TIED, 1, .n_bias = LKS_MAX_LOGIT_BIAS},
    {"repetition", PEAKED, .repetition = 1.7f},
    {"repetition below zero", NEGATIVE, 1, .repetition = 1.3f},
    {"repetition rewarded", NEGATIVE, 1, .repetition = 0.6f},
    {"frequency", PEAKED, .frequency = 0.7f},
    {"frequency rewarded", TIED, 1, .frequency = -0.5f},
    {"presence", TIED, .presence = 0.4f},
    {"penalised drafts", TIED, 1, .repetition = 1.2f, .frequency = 0.3f, .n_top = 20, .drafts = 3},
    {"masked after drafts", PEAKED, .n_masked = FAVOURITES, .min_length = LENGTH + 2, .drafts = 1},
    {"unmasked by drafts", PEAKED, .n_masked = FAVOURITES, .min_length = LENGTH + 2, .drafts = 2},
    {"min_p", RAMP, 1, .min_p = 0.995f},
    {"min_p after temperature", PEAKED, 4, .min_p = 0.5f},
    {"min_p 1", TIED, 3, .min_p = 1},
    {"top_k 1", PEAKED, 9, .top_k = 1},
    {"top_k 2", RAMP, 1, .top_k = 2},
    {"top_k 50", RAMP, 1, .top_k = 50},
    {"top_k 1000", RAMP, 1, .top_k = 1000},
    {"top_k 5000", RAMP, 1, .top_k = 5000},
    {"top_k past the vocabulary", PEAKED, 5, .top_k = INT32_MAX},
    {"top_k inside a small tie", TIED, 5, .top_k = 3},
    {"top_k inside a large tie", STEPS, 5, .top_k = 50, .n_top = 20},
    {"top_k among zeros", ZEROS, 1, .top_k = 2},
    {"top_p 0", TIED, 5, .cut_p = 1},
    {"top_p of a peaked row", PEAKED, 1, .cut_p = 0.2f},
    {"top_p 0.1", RAMP, 1, .cut_p = 0.9f},
    {"top_p 0.95", RAMP, 1, .cut_p = 0.05f},
    {"top_p inside a small tie", TIED, 0.25f, .cut_p = 0.55f},
    {"top_p at a whole token", TIED, 0.125f, .cut_p = 0.75f},
    {"top_p inside a large tie", STEPS, 2, .cut_p = 0.6f},
    {"top_p among zeros", ZEROS, 1, .cut_p = 0.99f},
    {"top_p after top_k", RAMP, 1, 700, .cut_p = 0.4f},
    {"top_p after min_p", RAMP, 1, .cut_p = 0.4f, .min_p = 0.995f},
    {"alternatives past top_k", PEAKED, 1, .top_k = 3, .n_top = 6},
    {"alternatives past min_p", PEAKED, 2, .min_p = 0.4f, .n_top = 20},
    {"alternatives past top_p, tied", TIED, 0.25f, .cut_p = 0.55f, .n_top = 10},
    {"alternatives past top_p 0", PEAKED, 1, .cut_p = 1, .n_top = 2},
    {"alternatives with masks", PEAKED, .frequency = 1, .n_top = 20, .n_masked = 3,
     .min_length = MAX_LEN},
    {"every step", PEAKED, 3, 40, 0.2f, 0.02f, 1.2f, 0.3f, 0.2f, 7, 20, 2, .min_length = MAX_LEN},
    {"scored", PEAKED, .n_top = -1, .scored = true},
    {"scored in spite of filters", PEAKED, 0.5f, 1, 0.9f, 0.5f, 2, 1, 1, 5, 9, 8, MAX_LEN,
     .scored = true},
    {"scored among ties", STEPS, .n_top = 20, .scored = true},
    {"scored output", PEAKED, 1, .n_top = 3, .scored = true, .output = true},
    {"scored output that is dropped", PEAKED, 0.5f, 1, .n_top = 3, .scored = true, .output = true},
    {"scored output, listed", TIED, 2, .cut_p = 0.3f, .frequency = 0.5f, .n_top = 9, .n_bias = 2,
     .scored = true, .output = true, .listed = true},
    {"a prompt lists nothing", PEAKED, 2, .n_top = 4, .scored = true, .listed = true},
    {"listed", PEAKED, 1, .n_top = 30, .listed = true},
    {"all listed", PEAKED, 2, .top_k = 5, .n_top = LKS_MAX_TOP_LOGPROBS, .listed = true},
    {"all alternatives", PEAKED, 2, .n_top = LKS_MAX_TOP_LOGPROBS},
    {"many alternatives, tied", STEPS, 1, .cut_p = 0.9f, .n_top = 300},
    {"many alternatives of -inf", SPARSE, .n_top = 700},
    {"scored NaN", WITH_NAN, .scored = true},
    {"NaN", WITH_NAN, .n_top = 5},
    {"NaN and drawn", WITH_NAN, 1, 50, .cut_p = 0.1f},
    {"+inf", WITH_INFINITY, 1, .n_top = 5},
    {"nothing but -inf", ALL_MINUS_INFINITY, 1, .cut_p = 0.1f},
};

const int n_sample_cases = LKS_COUNT(sample_cases);

static const sample_case *case_of(int64_t row)
{
    return &sample_cases[(size_t)row % LKS_COUNT(sample_cases)];
}

const char *sample_case_name(int64_t row)
{
    return case_of(row)->name;
}

bool is_processed(int64_t row)
{
    return (size_t)row / LKS_COUNT(sample_cases) % 2;
}

static float logit_for(pattern p, int place, int vocab)
{
    const bool favourite = place < FAVOURITES;
    const float peaked = favourite ? 12 + 2 * random_float() : 4 * random_float();

    switch (p) {
    case NEGATIVE:
        return peaked - 20;
    case HUGE_RANGE:
        return peaked * 100;
    case TIED:
        return favourite ? 12 : peaked;
    case ZEROS:
        return place % 2 ? 0.0f : -0.0f;
    case STEPS:
        return (float)(place % 5 - 2);
    case RAMP:
        return -0.01f * (float)place / (float)vocab;
    case SPARSE:
        return favourite ? peaked : -INFINITY;
    case ALL_MINUS_INFINITY:
        return -INFINITY;
    default:
        return peaked;
    }
}

/* The tokens on each side of the prompt's end and of the sequence's end occur nowhere else. */
static int favourite_at(int position)
{
    if (position < PROMPT)
        return position == PROMPT - 1 ? 0 : 1 + random_below(3);
    if (position < LENGTH - 1)
        return position == PROMPT ? 5 : 2 + random_below(3);
    return position < LENGTH ? 6 : 7;
}

static void make_seq(const sample_case *c, lks_batch_state *state, int64_t index,
                     const int32_t *order, int vocab)
{
    const bool in_prompt = c->scored && !c->output;
    lks_seq *seq = &state->seqs[index];

    *seq = (lks_seq){.length = LENGTH,
                     .computed = LENGTH - 1,
                     .prompt_length = in_prompt ? LENGTH : PROMPT,
                     .min_length = c->min_length,
                     .max_length = MAX_LEN,
                     .params.temperature = c->temperature,
                     .params.top_p = 1 - c->cut_p,
                     .params.min_p = c->min_p,
                     .params.top_k = c->top_k,
                     .params.repetition_penalty = c->repetition ? c->repetition : 1,
                     .params.frequency_penalty = c->frequency,
                     .params.presence_penalty = c->presence,
                     .n_top = in_prompt ? 1 : c->n_top,
                     .n_prompt_top = in_prompt ? c->n_top : 1,
                     .listed = c->listed,
                     .n_bias = LKS_MIN(c->n_bias, vocab),
                     .n_stop = c->n_masked / 2,
                     .n_masked = c->n_masked};
    seq->seed_high = random_bits();
    seq->choice = (uint32_t)random_below(3);
    for (int i = 0; i < LKS_MAX_STOP_IDS; i++)
        seq->stop_ids[i] = order[i % vocab];
    for (int i = 0; i < LKS_MAX_LOGIT_BIAS; i++)
        state->logit_bias[index * LKS_MAX_LOGIT_BIAS + i] =
            (lks_logit_bias){order[i % vocab], 4 * random_float()};
    for (int i = 0; i < MAX_LEN; i++)
        state->tokens[index * MAX_LEN + i] = order[favourite_at(i) % vocab];
}

static void swap_logits(float *logits, int a, int b)
{
    const float kept = logits[a];

    logits[a] = logits[b];
    logits[b] = kept;
}

/* Makes the luckiest token the first to be dropped, and the next luckiest the last to be kept. A
 * cut that is off by one in either direction then changes the winner. */
static void put_luck_at_the_edge(const sample_inputs *in, lks_logit_row row, float *logits)
{
    const int vocab = (int)in->logits.columns;
    const reference_result edge = reference_sample(
        &in->state, row, logits, vocab, (reference_options){in->purpose, -1, NULL, NULL});
    float luck[2] = {-INFINITY, -INFINITY};
    int lucky[2] = {0, 0};

    if (edge.first_dropped < 0)
        return;
    for (int v = 0; v < vocab; v++) {
        const float noise = reference_noise(&in->state.seqs[row.seq], row.position, v, in->purpose);

        for (int i = 1; i >= 0 && noise > luck[i]; i--) {
            luck[1] = luck[i], lucky[1] = lucky[i];
            luck[i] = noise, lucky[i] = v;
        }
    }
    swap_logits(logits, lucky[0], edge.first_dropped);
    swap_logits(logits, lucky[1], edge.last_kept == lucky[0] ? edge.first_dropped : edge.last_kept);
}

/* Fills in one row and its sequence, and returns the sampled token that it must give. */
static sample_result make_row(sample_inputs *in, int r, int seq)
{
    const sample_case *c = case_of(r);
    const int vocab = (int)in->logits.columns;
    const int32_t *order = random_order(vocab);
    float *logits = address(in->logits, r, 0);
    int32_t *listed = in->listed + (int64_t)seq * LKS_MAX_TOP_LOGPROBS;
    const int first = c->output ? PROMPT : 1;
    reference_options options = {in->purpose, -1, in->probs.data ? address(in->probs, r, 0) : NULL,
                                 listed};
    reference_result want;

    make_seq(c, &in->state, seq, order, vocab);
    in->state.seqs[seq].processed = is_processed(r);
    for (int i = 0; i < LKS_MAX_TOP_LOGPROBS; i++)
        listed[i] = order[3 * i % vocab];
    for (int place = 0; place < vocab; place++)
        logits[order[place]] = logit_for(c->logits, place, vocab);
    if (c->logits == WITH_NAN)
        logits[vocab - 1] = NAN;
    if (c->logits == WITH_INFINITY)
        logits[order[0]] = INFINITY;
    in->rows[r] =
        (lks_logit_row){c->dropped ? -1 : seq,
                        c->scored ? first + random_below(LENGTH - first) : LENGTH + c->drafts};
    do {
        in->state.seqs[seq].seed_low = random_bits();
        if (c->logits == RAMP)
            put_luck_at_the_edge(in, in->rows[r], logits);
        want = reference_sample(&in->state, in->rows[r], logits, vocab, options);
    } while (want.margin < NEAR_TIE);
    if (r >= in->n_given || in->given[r] < 0)
        return want.result;
    if (want.last_kept >= 0 && r % 2) /* the others' tokens may well have been dropped */
        in->given[r] = want.last_kept;
    options.given = in->given[r];
    return reference_sample(&in->state, in->rows[r], logits, vocab, options).result;
}

const sample_result *make_sample_batch(sample_inputs *in, int rows, int vocab)
{
    const int32_t *seqs = random_order(rows);
    sample_result *want = host_alloc((size_t)rows, sizeof *want);

    in->state = host_state(rows, MAX_LEN, 16);
    in->logits = poisoned(LKS_F32, rows, vocab);
    in->listed = host_alloc((size_t)rows * LKS_MAX_TOP_LOGPROBS, sizeof *in->listed);
    in->rows = host_alloc((size_t)rows, sizeof *in->rows);
    for (int r = 0; r < rows; r++)
        want[r] = make_row(in, r, seqs[r]);
    return want;
}
