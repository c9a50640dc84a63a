/* The plain loop of fake.h: what one request must give, with no pages, steps or drafts. */
#include <math.h>

#include "tests/coordinator/fake_model.h"
#include "tests/unit.h"

static uint64_t sampling_key(const lks_sampling *s, int32_t prompt_length)
{
    const float floats[] = {s->params.temperature,
                            s->params.top_p,
                            s->params.min_p,
                            s->params.repetition_penalty,
                            s->params.frequency_penalty,
                            s->params.presence_penalty};
    uint64_t key = mix(mix(s->seed, s->choice), (uint64_t)LKS_MAX(s->params.top_k, 0));

    key = hash_floats(mix(key, (uint64_t)prompt_length), floats, LKS_COUNT(floats));
    for (size_t i = 0; i < s->n_logit_bias; i++) {
        const float bias = s->logit_bias[i].bias;
        const float clamped = fabsf(bias) > 100 ? copysignf(100, bias) : bias;

        key = hash_floats(mix(key, (uint64_t)s->logit_bias[i].token), &clamped, 1);
    }
    return key;
}

static void append(fake_answer *a, int32_t token)
{
    const int32_t p = a->final_length++;

    a->tokens[p] = token;
    a->context[p + 1] = forward(a->config, &a->history, p, token);
}

static lks_finish_reason generate(fake_answer *a)
{
    const lks_sampling *s = a->sampling;
    const uint64_t key = sampling_key(s, a->prompt_length);

    for (; s->prompt_logprobs >= 0 && a->final_scores + 1 < a->prompt_length; a->final_scores++)
        if (!is_finite(a->context[a->final_scores + 1]))
            return LKS_REASON_NONFINITE;
    for (int attempt = 0; a->final_length - a->prompt_length < s->max_tokens;) {
        const uint64_t context = a->context[a->final_length];
        const int32_t token = draw(context, key, attempt++, a->config->vocab);
        const bool stop = among(token, s->stop_token_ids, s->n_stop_token_ids);
        const bool eos = among(token, a->config->eos, (size_t)a->config->n_eos);

        if (!is_finite(context))
            return LKS_REASON_NONFINITE;
        if ((stop || eos) && a->final_length - a->prompt_length < s->min_tokens)
            continue;
        append(a, token);
        attempt = 0;
        if (stop || (eos && !s->ignore_eos))
            return LKS_REASON_STOP;
    }
    return LKS_REASON_LENGTH;
}

void fake_answer_init(fake_answer *a, const lks_engine_config *config, const int32_t *tokens,
                      int32_t length, int32_t prompt_length, const lks_sampling *sampling)
{
    const size_t most = (size_t)prompt_length + (size_t)sampling->max_tokens;

    *a = (fake_answer){.config = config,
                       .sampling = lks_sampling_copy(sampling),
                       .tokens = lks_alloc(most, sizeof(int32_t)),
                       .history.entries = lks_alloc(most, sizeof *a->history.entries),
                       .context = lks_alloc(most + 1, sizeof(uint64_t)),
                       .prompt_length = prompt_length,
                       .length = length,
                       .next_route = sampling->routed_experts ? sampling->routes_start : INT32_MAX};
    for (int32_t i = 0; i < length; i++)
        append(a, tokens[i]);
    a->final_reason = generate(a);
}

void fake_answer_free(fake_answer *a)
{
    if (a->sampling)
        lks_sampling_destroy(a->sampling);
    free(a->tokens);
    free(a->history.entries);
    free(a->context);
    *a = (fake_answer){0};
}

static void expect_token(const fake_answer *a, int32_t position, int32_t n_top,
                         const lks_scored_token *got)
{
    const fake_row want = describe(a->context[position], a->tokens[position], n_top);

    assert_int_equal(got->token, want.token);
    assert_true(got->logprob == want.logprob);
    assert_int_equal(got->rank, want.rank);
    assert_int_equal(got->n_top, want.n_top);
    for (int32_t i = 0; i < want.n_top; i++) {
        assert_int_equal(got->top_tokens[i], want.top[i].token);
        assert_true(got->top_logprobs[i] == want.top[i].logprob);
    }
}

static void take_routes(fake_answer *a, const lks_result *result)
{
    assert_int_equal(result->n_routes, LKS_MAX(result->computed - a->next_route, 0));
    if (result->n_routes == 0)
        return;
    assert_int_equal(result->first_route, a->next_route);
    assert_memory_equal(result->routes, &a->context[a->next_route + 1],
                        (size_t)result->n_routes * sizeof *a->context);
    a->next_route = result->computed;
}

void fake_answer_take(fake_answer *a, const lks_result *result)
{
    assert_false(result->skipped);
    assert_int_equal(a->reason, LKS_REASON_NONE);
    assert_in_range(a->n_scores + result->n_scores, 0, a->final_scores);
    assert_in_range(a->length + result->n_tokens, 1, a->final_length);
    if (result->n_scores > 0)
        assert_int_equal(result->first_score, a->n_scores + 1);
    for (int32_t i = 0; i < result->n_scores; i++)
        expect_token(a, ++a->n_scores, a->sampling->prompt_logprobs, &result->scores[i]);
    for (int32_t i = 0; i < result->n_tokens; i++)
        expect_token(a, a->length++, a->sampling->logprobs, &result->tokens[i]);
    assert_int_equal(result->length, a->length);
    take_routes(a, result);

    a->reason = result->finish;
    if (a->reason != LKS_REASON_NONE) {
        assert_int_equal(a->reason, a->final_reason);
        assert_int_equal(a->length, a->final_length);
        assert_int_equal(a->n_scores, a->final_scores);
    }
}
