#include "cli/verify/probes.h"

#include "base/half.h"
#include "cli/synthetic.h"

enum { QUICK_TOKENS = 4, FULL_TOKENS = 24 };

static const struct {
    const char *name;
    int32_t length;
    bool ends_past; /* `length` is a page boundary, which only the last decode crosses */
    int32_t shared; /* leading tokens from the text that probes share */
    float temperature, top_p, min_p, penalty;
    int32_t top_k, logprobs;
    int32_t forced; /* it and its prompt have only this many of the first tokens */
    bool scores_prompt, biased, processed, unrepeated;
} recipes[LKS_MAX_PROBES] = {
    {"greedy", 256, .ends_past = true, .logprobs = 5},
    {"scored prompt", 32, .ends_past = true, .temperature = 1, .logprobs = 3,
     .scores_prompt = true},
    {"top-k and top-p", 390, .shared = 270, .temperature = 0.8f, .top_p = 0.9f, .top_k = 50,
     .logprobs = -1},
    {"one token", 1, .temperature = 1.2f, .min_p = 0.02f, .logprobs = LKS_PROBE_LOGPROBS},
    {"penalties", 300, .shared = 270, .temperature = 0.7f, .top_p = 0.95f, .penalty = 0.6f,
     .logprobs = 2, .biased = true, .processed = true},
    {"processed log-probabilities", 7, .temperature = 0.9f, .top_p = 0.8f, .penalty = 0.2f,
     .logprobs = 5, .processed = true},
    [LKS_FIRST_NGRAM_PROBE + LKS_ALWAYS] = {"one token repeated", 5, .forced = 1, .logprobs = 2},
    [LKS_FIRST_NGRAM_PROBE + LKS_SOMETIMES] = {"coin tosses", 3, .forced = 2, .temperature = 1e6f,
                                               .top_k = 2, .logprobs = 2},
    [LKS_FIRST_NGRAM_PROBE +
        LKS_NEVER] = {"no token repeated", 13, .unrepeated = true, .penalty = 2, .logprobs = 2},
    {"long", 1150, .shared = 270, .logprobs = 2},
    {"whole pages", 256, .shared = 256, .logprobs = -1},
    {"long scored prompt", 135, .temperature = 1, .penalty = -0.4f, .logprobs = 1,
     .scores_prompt = true},
};

static void add_biases(lks_request *request)
{
    const lks_token_bias biases[] = {{0, 3}, {1, -100}};
    const int32_t listed[] = {1, 0};

    request->sampling.logprob_token_ids = lks_memdup(listed, sizeof listed);
    request->sampling.n_logprob_token_ids = LKS_COUNT(listed);
    request->sampling.logit_bias = lks_memdup(biases, sizeof biases);
    request->sampling.n_logit_bias = LKS_COUNT(biases);
    request->sampling.min_tokens = 2;
}

static void force_tokens(lks_request *request, int32_t count)
{
    lks_token_bias *biases = lks_alloc((size_t)count, sizeof *biases);

    for (int32_t token = 0; token < count; token++)
        biases[token] = (lks_token_bias){token, 100};
    request->sampling.logit_bias = biases;
    request->sampling.n_logit_bias = (size_t)count;
    for (size_t at = 0; at < request->prompt.count; at++)
        request->prompt.items[at] %= count;
}

static lks_request make_request(int i, int32_t vocab, int32_t context, int32_t max_tokens)
{
    const int32_t wanted = recipes[i].length - (recipes[i].ends_past ? max_tokens - 2 : 0);
    const int32_t length = LKS_MIN(wanted, context - max_tokens);
    lks_request request = lks_synthetic_request(vocab, (uint64_t)i + 1, length, max_tokens);
    lks_request shared = lks_synthetic_request(vocab, 0, LKS_MIN(recipes[i].shared, length), 0);
    lks_sampling *s = &request.sampling;

    for (size_t at = 0; at < shared.prompt.count; at++)
        request.prompt.items[at] = shared.prompt.items[at];
    lks_request_free(&shared);
    s->seed = UINT64_C(0x0123456789abcdef) * (uint64_t)(i + 1);
    s->params.temperature = recipes[i].temperature;
    s->params.top_p = recipes[i].top_p > 0 ? recipes[i].top_p : 1;
    s->params.min_p = recipes[i].min_p;
    s->params.top_k = recipes[i].top_k;
    s->params.repetition_penalty = recipes[i].unrepeated ? 1e3f : 1 + recipes[i].penalty / 2;
    s->params.frequency_penalty = s->params.presence_penalty = recipes[i].penalty;
    s->logprobs = recipes[i].logprobs;
    s->prompt_logprobs = recipes[i].scores_prompt ? s->logprobs : -1;
    s->processed_logprobs = recipes[i].processed;
    if (recipes[i].biased)
        add_biases(&request);
    if (recipes[i].forced)
        force_tokens(&request, recipes[i].forced);
    return request;
}

void lks_probes_init(lks_probes *probes, int32_t vocab, int32_t context, bool quick, bool ngrams)
{
    const int few = LKS_FIRST_NGRAM_PROBE + (ngrams ? LKS_N_HITS : 0);

    *probes = (lks_probes){.quick = quick,
                           .count = quick ? few : LKS_MAX_PROBES,
                           .max_tokens = quick ? QUICK_TOKENS : FULL_TOKENS};
    for (int i = 0; i < probes->count; i++) {
        probes->names[i] = recipes[i].name;
        probes->requests[i] = make_request(i, vocab, context, probes->max_tokens);
        probes->context = LKS_MAX(probes->context,
                                  (int32_t)probes->requests[i].prompt.count + probes->max_tokens);
    }
}

void lks_probes_free(lks_probes *probes)
{
    for (int i = 0; i < probes->count; i++)
        lks_request_free(&probes->requests[i]);
    probes->count = 0;
}

int32_t lks_probes_pages(const lks_probes *probes, size_t longest_prompt, int32_t n_output,
                         int32_t page_size)
{
    int32_t pages = 0;

    for (int i = 0; i < probes->count; i++) {
        const size_t length = probes->requests[i].prompt.count;

        if (!longest_prompt || length <= longest_prompt)
            pages += LKS_CEIL_DIV((int32_t)length + n_output, page_size);
    }
    return pages;
}

static bool same_pair(const char *what, lks_alternative want, lks_alternative got, lks_buf *out)
{
    if (want.token == got.token && lks_float_bits(want.logprob) == lks_float_bits(got.logprob))
        return true;
    lks_buf_printf(out, "%s %d with log-probability %.9g, but the baseline has %d with %.9g", what,
                   got.token, got.logprob, want.token, want.logprob);
    return false;
}

static bool same_score(const lks_score_list *wanted, size_t i, const lks_score_list *list, size_t j,
                       lks_buf *out)
{
    if (j >= list->scores.count) {
        lks_buf_puts(out, "missing");
        return false;
    }

    const lks_score *want = &wanted->scores.items[i], *got = &list->scores.items[j];

    if (!same_pair("id", (lks_alternative){want->token, want->logprob},
                   (lks_alternative){got->token, got->logprob}, out))
        return false;
    if ((want->rank > 0 && got->rank != want->rank) || got->n_top != want->n_top) {
        lks_buf_printf(out, "rank %d and %d alternatives, but the baseline has %d and %d",
                       got->rank, got->n_top, want->rank, want->n_top);
        return false;
    }
    for (size_t k = 0; k < (size_t)want->n_top; k++)
        if (!same_pair("alternative", wanted->tops.items[want->first_top + k],
                       list->tops.items[got->first_top + k], out))
            return false;
    return true;
}

/* Compares `wanted` with `list` from its entry `offset` on. Tokens are numbered from `first`. */
static bool same_scores(const char *name, const char *part, size_t first,
                        const lks_score_list *wanted, const lks_score_list *list, size_t offset,
                        lks_buf *out)
{
    const size_t before = out->size;

    for (size_t i = 0; i < wanted->scores.count; i++) {
        lks_buf_printf(out, "request '%s', %s token %zu: ", name, part, first + i);
        if (!same_score(wanted, i, list, offset + i, out))
            return false;
        lks_buf_truncate(out, before);
    }
    return true;
}

bool lks_answers_equal(const lks_probes *probes, const lks_answers *baseline,
                       const lks_answers *answers, lks_buf *difference)
{
    for (int i = 0; i < probes->count; i++) {
        if (answers->left_out >> i & 1)
            continue;

        const lks_answer *want = &baseline->of[i], *got = &answers->of[i];
        const lks_score_list *output = answers->scored ? &got->prompt : &got->choices->output;
        const size_t offset = answers->scored ? probes->requests[i].prompt.count - 1 : 0;
        lks_score_list wanted = want->choices->output;

        if (answers->max_tokens)
            wanted.scores.count = (size_t)answers->max_tokens;
        if (answers->scored && probes->requests[i].sampling.processed_logprobs)
            continue; /* A prompt's scores are always raw. */
        if (!same_scores(probes->names[i], "prompt", 1, &want->prompt, &got->prompt, 0,
                         difference) ||
            !same_scores(probes->names[i], "output", 0, &wanted, output, offset, difference))
            return false;
        if (output->scores.count > offset + wanted.scores.count) {
            lks_buf_printf(difference, "request '%s' has too many tokens", probes->names[i]);
            return false;
        }
    }
    return true;
}

void lks_answers_free(lks_answers *answers)
{
    for (int i = 0; i < LKS_MAX_PROBES; i++)
        lks_answer_free(&answers->of[i]);
    *answers = (lks_answers){0};
}
