#include "coordinator/engine/sampling.h"

#include <math.h>
#include <string.h>

#include "base/mem.h"
#include "coordinator/engine/cache/groups.h"

lks_sampling lks_sampling_defaults(void)
{
    return (lks_sampling){
        .max_tokens = 16, .params = LKS_SAMPLER_DEFAULTS, .logprobs = -1, .prompt_logprobs = -1};
}

static lks_status check_alternatives(const char *name, int32_t count,
                                     const lks_engine_config *config, lks_error *err)
{
    if (count >= -1 && count <= lks_max_logprobs(config))
        return LKS_OK;
    return lks_fail_field(err, name, LKS_EINVAL, "%s must be from 0 to %d, not %d (--max-logprobs)",
                          name, lks_max_logprobs(config), count);
}

static lks_status check_numbers(const lks_sampling *s, const lks_engine_config *config,
                                lks_error *err)
{
    LKS_TRY(lks_check_number("max_tokens", s->max_tokens, 0, INFINITY, err));
    LKS_TRY(lks_check_number("min_tokens", s->min_tokens, 0, INFINITY, err));
    LKS_TRY(lks_sampler_check(&s->params, err));
    if (s->n_logprob_token_ids > (size_t)lks_max_logprobs(config))
        return lks_fail_field(err, "logprob_token_ids", LKS_EINVAL,
                              "logprob_token_ids has %zu ids, but the limit is %d (--max-logprobs)",
                              s->n_logprob_token_ids, lks_max_logprobs(config));
    LKS_TRY(check_alternatives("logprobs", s->logprobs, config, err));
    LKS_TRY(check_alternatives("prompt_logprobs", s->prompt_logprobs, config, err));
    if (s->min_tokens > (int64_t)s->max_tokens + s->output_prefix)
        return lks_fail_field(err, "min_tokens", LKS_EINVAL,
                              "min_tokens (%d) must not exceed max_tokens (%d)", s->min_tokens,
                              s->max_tokens);
    return LKS_OK;
}

lks_status lks_check_token_ids(const char *field, const int32_t *ids, size_t n, int32_t vocab,
                               lks_error *err)
{
    for (size_t i = 0; i < n; i++)
        if (ids[i] < 0 || ids[i] >= vocab)
            return lks_fail(err, LKS_EINVAL,
                            "%s holds the token id %d, but the model's ids are from 0 to %d", field,
                            ids[i], vocab - 1);
    return LKS_OK;
}

static lks_status check_stop_ids(const lks_sampling *s, const lks_engine_config *config,
                                 lks_error *err)
{
    int32_t ids[LKS_MAX_STOP_IDS];
    int n_stop;

    if (s->n_stop_token_ids > LKS_MAX_STOP_IDS ||
        lks_sampling_stop_ids(s, config, ids, &n_stop) < 0)
        return lks_fail(err, LKS_EINVAL,
                        "stop_token_ids has %zu ids, but the limit is %d, including the model's "
                        "%d EOS tokens",
                        s->n_stop_token_ids, LKS_MAX_STOP_IDS, config->n_eos);
    return lks_check_token_ids("stop_token_ids", s->stop_token_ids, s->n_stop_token_ids,
                               config->vocab, err);
}

static int compare_ids(const void *a, const void *b)
{
    return *(const int32_t *)a - *(const int32_t *)b;
}

/* Sorts ids[n]. */
static lks_status check_distinct(const char *field, int32_t *ids, size_t n, lks_error *err)
{
    qsort(ids, n, sizeof *ids, compare_ids);
    for (size_t i = 1; i < n; i++)
        if (ids[i] == ids[i - 1])
            return lks_fail(err, LKS_EINVAL, "%s names token %d twice", field, ids[i]);
    return LKS_OK;
}

/* After check_numbers. */
static lks_status check_logprob_ids(const lks_sampling *s, int32_t vocab, lks_error *err)
{
    const size_t n = s->n_logprob_token_ids;
    int32_t ids[LKS_MAX_TOP_LOGPROBS];

    for (size_t i = 0; i < n; i++)
        ids[i] = s->logprob_token_ids[i];
    LKS_TRY(lks_check_token_ids("logprob_token_ids", s->logprob_token_ids, n, vocab, err));
    return check_distinct("logprob_token_ids", ids, n, err);
}

static lks_status check_logit_bias(const lks_sampling *s, int32_t vocab, lks_error *err)
{
    const size_t n = s->n_logit_bias;
    int32_t ids[LKS_MAX_LOGIT_BIAS];

    if (n > LKS_MAX_LOGIT_BIAS)
        return lks_fail(err, LKS_EINVAL, "logit_bias has %zu entries, but the limit is %d", n,
                        LKS_MAX_LOGIT_BIAS);
    for (size_t i = 0; i < n; i++) {
        ids[i] = s->logit_bias[i].token;
        LKS_TRY(lks_check_token_ids("logit_bias", &ids[i], 1, vocab, err));
        if (isnan(s->logit_bias[i].bias))
            return lks_fail(err, LKS_EINVAL, "logit_bias for token %d is not a number", ids[i]);
    }
    return check_distinct("logit_bias", ids, n, err);
}

static lks_status check_length(size_t n_prompt, int32_t max_tokens, const lks_engine_config *config,
                               lks_error *err)
{
    const size_t limit = (size_t)config->max_model_len;
    const size_t room = (size_t)lks_cache_room(config);
    /* The last token of the output is never computed. */
    const size_t in_cache = n_prompt + (size_t)LKS_MAX(max_tokens - 1, 0);

    if (n_prompt == 0)
        return lks_fail(err, LKS_EINVAL, "prompt is empty: it needs at least one token");
    if (n_prompt > limit)
        return lks_fail(err, LKS_ECONTEXT,
                        LKS_CONTEXT_IS ", but the prompt has %zu tokens; shorten it", limit,
                        n_prompt);
    if (n_prompt + (size_t)max_tokens > limit)
        return lks_fail(err, LKS_ECONTEXT,
                        LKS_CONTEXT_IS ", but the prompt has %zu tokens and max_tokens is %d; "
                                       "shorten the prompt or lower max_tokens to %zu",
                        limit, n_prompt, max_tokens, limit - n_prompt);
    if (in_cache > room)
        return lks_fail(err, LKS_ECONTEXT,
                        LKS_CONTEXT_IS
                        " here, as the whole KV cache holds %zu tokens, but the "
                        "prompt has %zu tokens and max_tokens is %d; shorten the prompt, lower "
                        "max_tokens or enlarge the cache",
                        room + 1, room, n_prompt, max_tokens);
    return LKS_OK;
}

static lks_status check_routes(const lks_sampling *s, const lks_engine_config *config,
                               lks_error *err)
{
    enum { MOST_BYTES = 128 << 20 }; /* in one step's report: half of what a message may hold */
    const size_t rounds = (size_t)LKS_MIN(config->max_seqs, config->max_step_tokens);
    const size_t rows = (size_t)config->max_step_tokens + rounds * config->speculation.tokens;

    if (!s->routed_experts)
        return LKS_OK;
    if (!config->n_experts)
        return lks_fail(err, LKS_EINVAL, "return_routed_experts needs a model with experts");
    if (s->routes_start < 0)
        return lks_fail(err, LKS_EINVAL, "routed_experts cannot start at position %d",
                        s->routes_start);
    if (rows * lks_route_bytes(config) > MOST_BYTES)
        return lks_fail(
            err, LKS_EINVAL,
            "return_routed_experts needs steps of at most %zu tokens with this model; lower "
            "--max-num-batched-tokens",
            MOST_BYTES / lks_route_bytes(config));
    return LKS_OK;
}

lks_status lks_sampling_check(const lks_sampling *sampling, const int32_t *prompt, size_t n_prompt,
                              const lks_engine_config *config, lks_error *err)
{
    LKS_TRY(check_numbers(sampling, config, err));
    LKS_TRY(check_length(n_prompt, sampling->max_tokens, config, err));
    LKS_TRY(lks_check_token_ids("prompt", prompt, n_prompt, config->vocab, err));
    if ((size_t)sampling->output_prefix >= n_prompt)
        return lks_fail(
            err, LKS_EINVAL,
            "output_prefix_length is %d, but must leave the prompt one of its %zu tokens",
            sampling->output_prefix, n_prompt);
    LKS_TRY_FIELD(err, "logprob_token_ids", check_logprob_ids(sampling, config->vocab, err));
    LKS_TRY_FIELD(err, "stop_token_ids", check_stop_ids(sampling, config, err));
    LKS_TRY_FIELD(err, "return_routed_experts", check_routes(sampling, config, err));
    LKS_TRY_FIELD(err, "logit_bias", check_logit_bias(sampling, config->vocab, err));
    if (sampling->cache_salt.size > LKS_MAX_CACHE_SALT)
        return lks_fail_field(err, "cache_salt", LKS_EINVAL,
                              "cache_salt has %zu bytes, but the limit is %d",
                              sampling->cache_salt.size, LKS_MAX_CACHE_SALT);
    return LKS_OK;
}

static const void *append(char **end, const void *data, size_t size)
{
    char *at = *end;

    if (size > 0)
        memcpy(at, data, size);
    *end += size;
    return at;
}

lks_sampling *lks_sampling_copy(const lks_sampling *sampling)
{
    const size_t stops = sampling->n_stop_token_ids * sizeof(int32_t);
    const size_t listed = sampling->n_logprob_token_ids * sizeof(int32_t);
    const size_t biases = sampling->n_logit_bias * sizeof(lks_token_bias);
    const size_t salt = sampling->cache_salt.size;
    lks_sampling *copy = lks_alloc(1, sizeof *copy + stops + listed + biases + salt);
    char *end = (char *)(copy + 1);

    *copy = *sampling;
    copy->stop_token_ids = append(&end, sampling->stop_token_ids, stops);
    copy->logprob_token_ids = append(&end, sampling->logprob_token_ids, listed);
    copy->logit_bias = append(&end, sampling->logit_bias, biases);
    copy->cache_salt.data = append(&end, sampling->cache_salt.data, salt);
    lks_constraint_hold(copy->constraint);
    return copy;
}

void lks_sampling_destroy(lks_sampling *copy)
{
    lks_constraint_release(copy->constraint);
    free(copy);
}

/* Adds those of `more` that ids[n] lacks. Returns the new count; -1, once out of room, stays. */
static int add_distinct(int32_t *ids, int n, const int32_t *more, size_t n_more)
{
    for (size_t i = 0; i < n_more && n >= 0; i++) {
        int at = 0;

        while (at < n && ids[at] != more[i])
            at++;
        if (at == LKS_MAX_STOP_IDS)
            return -1;
        if (at == n)
            ids[n++] = more[i];
    }
    return n;
}

int lks_sampling_stop_ids(const lks_sampling *sampling, const lks_engine_config *config,
                          int32_t *ids, int *n_stop)
{
    const int own = add_distinct(ids, 0, sampling->stop_token_ids, sampling->n_stop_token_ids);
    const int all = add_distinct(ids, own, config->eos, (size_t)config->n_eos);

    *n_stop = sampling->ignore_eos ? own : all;
    return all;
}
