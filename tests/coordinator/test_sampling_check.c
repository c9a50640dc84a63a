#include <math.h>

#include "tests/coordinator/fake.h"
#include "tests/unit.h"

/* A NULL message means that the request is accepted. */
static lks_error expect(const char *name, const lks_sampling *sampling, const int32_t *prompt,
                        size_t n_prompt, const char *message)
{
    lks_engine_config config = fake_config(16, 8, 4, 64);
    lks_error err = {0};
    lks_status rc;

    config.vocab = 2000;
    rc = lks_sampling_check(sampling, prompt, n_prompt, &config, &err);
    if ((rc == LKS_OK) != !message || (message && !strstr(err.message, message)))
        fail_msg("%s: got '%s', want '%s'", name, err.message, message ? message : "");
    return err;
}

static const int32_t zeros[300];

#define FLOAT(field) #field, offsetof(lks_sampling, params.field), true
#define INT(field) #field, offsetof(lks_sampling, field), false

static void numbers_are_checked_at_their_edges(void **state)
{
    static const struct {
        const char *name;
        size_t offset;
        bool is_float;
        float good[2], bad[3];
    } cases[] = {
        {FLOAT(temperature), {0, 1e30f}, {-0.1f, NAN, INFINITY}},
        {FLOAT(top_p), {0, 1}, {-0.001f, 1.001f, NAN}},
        {FLOAT(min_p), {0, 1}, {-0.001f, 1.001f, NAN}},
        {FLOAT(repetition_penalty), {1e-6f, 1e6f}, {1e-40f, 2e6f, NAN}},
        {FLOAT(frequency_penalty), {-2, 2}, {-2.01f, 2.01f, NAN}},
        {FLOAT(presence_penalty), {-2, 2}, {-2.01f, 2.01f, NAN}},
        {"top_k", offsetof(lks_sampling, params.top_k), false, {-1, 1e9f}, {-2, -3, -2e9f}},
        {INT(logprobs), {-1, 20}, {-2, 21, 2e9f}},
        {INT(prompt_logprobs), {-1, 20}, {-2, 21, 2e9f}},
        {INT(max_tokens), {0, 128}, {-1, 129, 2e9f}},
        {INT(min_tokens), {0, 16}, {-1, 17, 2e9f}},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        for (size_t j = 0; j < 5; j++) {
            const float value = j < 2 ? cases[i].good[j] : cases[i].bad[j - 2];
            lks_sampling sampling = lks_sampling_defaults();
            char *field = (char *)&sampling + cases[i].offset;

            if (cases[i].is_float)
                memcpy(field, &value, sizeof value);
            else
                memcpy(field, &(int32_t){(int32_t)value}, sizeof(int32_t));
            expect(cases[i].name, &sampling, zeros, 1, j < 2 ? NULL : cases[i].name);
        }
    }
}

static void lengths_must_fit_the_context_and_the_cache(void **state)
{
    static const struct {
        const char *name;
        int32_t length, max_tokens;
        const char *message;
    } cases[] = {
        {"empty", 0, 1, "prompt is empty"},
        {"fills the cache", 128, 1, NULL},
        {"only scored, fills the cache", 128, 0, NULL},
        {"a token over the cache", 128, 2, "KV cache holds 128 tokens"},
        {"over the context", 257, 0, "context length is 256 tokens, but the prompt has 257"},
        {"grows over the context", 200, 57, "lower max_tokens to 56"},
        {"overflows 32 bits", 2, INT32_MAX, "maximum context length is 256"},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_sampling sampling = lks_sampling_defaults();

        sampling.max_tokens = cases[i].max_tokens;

        const lks_error err =
            expect(cases[i].name, &sampling, zeros, (size_t)cases[i].length, cases[i].message);

        if (cases[i].message)
            assert_int_equal(err.status, cases[i].length > 0 ? LKS_ECONTEXT : LKS_EINVAL);
    }
}

static void every_field_with_ids_checks_both_bounds(void **state)
{
    static const struct {
        const char *name;
        int32_t id;
        bool good;
    } cases[] = {{"below", -1, false},
                 {"first", 0, true},
                 {"last", 1999, true},
                 {"past the end", 2000, false}};

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        const lks_token_bias bias = {cases[i].id, 1};
        const lks_sampling plain = lks_sampling_defaults();
        lks_sampling stops = plain, biased = plain;

        stops.stop_token_ids = &cases[i].id;
        stops.n_stop_token_ids = 1;
        biased.logit_bias = &bias;
        biased.n_logit_bias = 1;
        expect(cases[i].name, &plain, &cases[i].id, 1, cases[i].good ? NULL : "prompt holds");
        expect(cases[i].name, &stops, zeros, 1, cases[i].good ? NULL : "stop_token_ids holds");
        expect(cases[i].name, &biased, zeros, 1, cases[i].good ? NULL : "logit_bias holds");
    }
}

static void lists_have_limits(void **state)
{
    static const struct {
        const char *name;
        int32_t first_stop, n_stops, n_biases, salt_size;
        const char *message;
    } cases[] = {
        {"all at their limits", 100, 62, 1024, 1024, NULL},
        {"stops that include the EOS tokens", 0, 64, 0, 0, NULL},
        {"no room for the EOS tokens", 100, 63, 0, 0, "stop_token_ids has 63 ids"},
        {"too many stops", 0, 65, 0, 0, "stop_token_ids has 65 ids"},
        {"too many biases", 0, 0, 1025, 0, "logit_bias has 1025 entries"},
        {"long salt", 0, 0, 0, 1025, "cache_salt has 1025 bytes"},
    };
    lks_sampling sampling = lks_sampling_defaults();
    lks_token_bias biases[1025];
    int32_t ids[1025];

    (void)state;
    for (int32_t i = 0; i < 1025; i++)
        biases[i] = (lks_token_bias){ids[i] = i, -INFINITY};
    sampling.logit_bias = biases;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        sampling.stop_token_ids = ids + cases[i].first_stop;
        sampling.n_stop_token_ids = (size_t)cases[i].n_stops;
        sampling.n_logit_bias = (size_t)cases[i].n_biases;
        sampling.cache_salt = (lks_salt){(const char *)ids, (size_t)cases[i].salt_size, 0};
        expect(cases[i].name, &sampling, zeros, 1, cases[i].message);
    }
    sampling.cache_salt.size = 0;
    sampling.n_logit_bias = 10;
    biases[9].token = 3;
    expect("repeated bias", &sampling, zeros, 1, "logit_bias names token 3 twice");
    biases[2].bias = NAN;
    expect("NaN bias", &sampling, zeros, 1, "logit_bias for token 2 is not a number");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(numbers_are_checked_at_their_edges),
        cmocka_unit_test(lengths_must_fit_the_context_and_the_cache),
        cmocka_unit_test(every_field_with_ids_checks_both_bounds),
        cmocka_unit_test(lists_have_limits),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
