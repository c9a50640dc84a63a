#include "cli/generate/settings.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "base/half.h"

/* Stored hashes have a word for each of the sampler's first fields. A later field counts only when
 * it is not at its default, so that adding one leaves them valid. */
enum { FIXED_FIELDS = 7 };

static uint64_t hash_pair(int32_t token, float value)
{
    const uint32_t pair[] = {(uint32_t)token, lks_float_bits(value)};

    return XXH3_64bits(pair, sizeof pair);
}

/* The two below are sums, as the order of their items means nothing. */

static uint64_t hash_stop_ids(const lks_sampling *s)
{
    uint64_t sum = 0;

    for (size_t i = 0; i < s->n_stop_token_ids; i++)
        sum += hash_pair(s->stop_token_ids[i], 0);
    return sum;
}

static uint64_t hash_biases(const lks_sampling *s)
{
    uint64_t sum = 0;

    for (size_t i = 0; i < s->n_logit_bias; i++)
        sum += hash_pair(s->logit_bias[i].token, s->logit_bias[i].bias);
    return sum;
}

static uint64_t hash_stops(const lks_request *request)
{
    uint64_t hash = 0;

    for (size_t i = 0; i < request->stops.count; i++)
        hash =
            XXH3_64bits_withSeed(request->stops.items[i].text, request->stops.items[i].size, hash);
    return hash;
}

static uint64_t word_of(const lks_sampler_params *params, const lks_sampler_field *field)
{
    const double value = lks_sampler_get(params, field);

    return field->is_integer ? (uint64_t)value : lks_float_bits((float)value);
}

/* How the text is split. 0 for a request without tools that shows its reasoning. */
static uint64_t reading_of(const lks_request *request)
{
    const lks_reply_options *reply = &request->reply;
    const bool named = request->tools.choice == LKS_CHOICE_NAMED; /* has its own finish_reason */
    const uint64_t calls = reply->calls ? 1 + reply->one_call + named : 0;

    return 2 * calls + reply->hide_reasoning;
}

static uint64_t hash_constraint(const lks_constraint_spec *spec)
{
    const uint64_t facts[] = {
        spec->source ? XXH3_64bits_withSeed(spec->source, strlen(spec->source), spec->kind) : 0,
        XXH3_64bits(spec->allowed.items, spec->allowed.count * sizeof *spec->allowed.items),
        (uint64_t)(spec->reasoning.exists ? spec->reasoning.budget : -1)};
    uint64_t hash = XXH3_64bits(facts, sizeof facts);

    for (size_t i = 0; i < json_array_size(spec->bad_words); i++) {
        const json_t *word = json_array_get(spec->bad_words, i);

        hash = XXH3_64bits_withSeed(json_string_value(word), json_string_length(word), hash);
    }
    return hash;
}

/* Of the fields for training; 0 for a request that has none. */
static uint64_t hash_training(const lks_request *request)
{
    const lks_sampling *s = &request->sampling;
    const lks_token_list *prefix = &request->output_prefix;
    const uint64_t routes = s->routed_experts ? 1 + (uint64_t)s->routes_start : 0;
    const uint64_t facts[] = {
        routes, s->choice, XXH3_64bits(prefix->items, prefix->count * sizeof *prefix->items),
        XXH3_64bits(s->logprob_token_ids, s->n_logprob_token_ids * sizeof(int32_t))};

    return routes || s->choice || prefix->count || s->n_logprob_token_ids
               ? XXH3_64bits(facts, sizeof facts)
               : 0;
}

lks_settings_hash lks_hash_settings(const lks_request *request)
{
    const lks_sampling *s = &request->sampling;
    const uint64_t others[] = {
        hash_biases(s),
        hash_stops(request),
        hash_stop_ids(s),
        s->ignore_eos,
        request->include_stop_str_in_output,
        request->skip_special_tokens,
        XXH3_64bits(request->echoed.data, request->echoed.size),
        (uint64_t)LKS_MAX(s->logprobs, 0),
        (uint64_t)s->prompt_logprobs,
        s->processed_logprobs,
    };
    const uint64_t reading = reading_of(request), training = hash_training(request);
    uint64_t words[4 + LKS_COUNT(others) + 2 * (size_t)LKS_N_SAMPLER_FIELDS];
    size_t n = 0;
    lks_settings_hash hash;

    words[n++] = (uint64_t)s->min_tokens;
    for (size_t i = 0; i < LKS_N_SAMPLER_FIELDS; i++) {
        const lks_sampler_field *field = &lks_sampler_fields[i];

        if (i >= FIXED_FIELDS && lks_sampler_get(&s->params, field) == field->neutral)
            continue;
        if (i >= FIXED_FIELDS)
            words[n++] = i;
        words[n++] = word_of(&s->params, field);
    }
    for (size_t i = 0; i < LKS_COUNT(others); i++)
        words[n++] = others[i];
    if (reading != 0)
        words[n++] = reading;
    if (lks_constraint_is_asked(&request->constraint))
        words[n++] = hash_constraint(&request->constraint);
    if (training != 0)
        words[n++] = training;
    snprintf(hash.hex, sizeof hash.hex, "%016" PRIx64, XXH3_64bits(words, n * sizeof *words));
    return hash;
}
