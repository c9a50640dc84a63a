/* The arithmetic of fake.h's model, which the device and the plain loop share. A context's low bit
 * says that it holds FAKE_OVERFLOW. */
#pragma once

#include "base/half.h"
#include "kernels/batch.h"
#include "tests/coordinator/fake.h"

static inline uint64_t mix(uint64_t a, uint64_t b)
{
    a = (a ^ b * 0xd6e8feb86659fd93) + 0x9e3779b97f4a7c15;
    a = (a ^ a >> 30) * 0xbf58476d1ce4e5b9;
    a = (a ^ a >> 27) * 0x94d049bb133111eb;
    return a ^ a >> 31;
}

static inline uint64_t kv_entry(uint64_t context, int32_t token)
{
    return mix(context, (uint64_t)token) << 1 | (token == FAKE_OVERFLOW);
}

static inline uint64_t extend(uint64_t context, uint64_t entry)
{
    return mix(context, entry) << 1 | ((context | entry) & 1);
}

static inline int32_t first_seen(const lks_engine_config *config, int32_t group, int32_t position)
{
    return config->windows[group] ? LKS_MAX(position + 1 - config->windows[group], 0) : 0;
}

/* Entries must come in order of position. */
static inline void remember(fake_history *h, int32_t group, int32_t position, uint64_t entry)
{
    h->entries[position][group] = entry;
    h->all_before[group] = extend(h->all_before[group], entry);
}

/* The hash of a group's entries that `position` sees before its own. */
static inline uint64_t seen_before(const lks_engine_config *config, const fake_history *h,
                                   int32_t group, int32_t position)
{
    uint64_t context = 0;

    if (!config->windows[group])
        return h->all_before[group];
    for (int32_t p = first_seen(config, group, position); p < position; p++)
        context = extend(context, h->entries[p][group]);
    return context;
}

/* Adds a token's entries to the history, and returns the context that predicts the next token. */
static inline uint64_t forward(const lks_engine_config *config, fake_history *h, int32_t position,
                               int32_t token)
{
    uint64_t context = seen_before(config, h, 0, position);

    for (int32_t g = 1; g < config->n_groups; g++)
        context = extend(context, seen_before(config, h, g, position));
    if (config->state_pages) {
        h->state = mix(h->state, (uint64_t)token);
        context = extend(context, h->state << 1);
    }
    for (int32_t g = 0; g < config->n_groups; g++)
        remember(h, g, position, kv_entry(context + (uint64_t)g, token));
    return extend(context, h->entries[position][0]);
}

static inline bool is_finite(uint64_t context)
{
    return !(context & 1) || (context >> 1) % 8 != 0;
}

static inline uint64_t hash_floats(uint64_t key, const float *values, size_t n)
{
    for (size_t i = 0; i < n; i++)
        key = mix(key, lks_float_bits(values[i]));
    return key;
}

static inline bool among(int32_t token, const int32_t *ids, size_t n)
{
    for (size_t i = 0; i < n; i++)
        if (ids[i] == token)
            return true;
    return false;
}

/* Attempts go on until one gives a token that is not masked. */
static inline int32_t draw(uint64_t context, uint64_t key, int attempt, int32_t vocab)
{
    const int32_t token = (int32_t)(mix(mix(context, key), (uint64_t)attempt) % (uint64_t)vocab);

    return token == FAKE_OVERFLOW ? 0 : token;
}

static inline float logprob_of(uint64_t context, int32_t token)
{
    return -(float)(mix(context, (uint64_t)token) >> 40);
}

typedef struct {
    int32_t token, finish, rank, n_top;
    float logprob;
    lks_top_token top[LKS_DEFAULT_TOP_LOGPROBS];
} fake_row;

static inline fake_row describe(uint64_t context, int32_t token, int32_t n_top)
{
    fake_row sampled = {.token = token, .logprob = logprob_of(context, token)};

    sampled.rank = n_top < 0 ? 0 : 1 + (int32_t)(context % 40);
    for (; sampled.n_top < n_top; sampled.n_top++) {
        sampled.top[sampled.n_top].token = draw(context, 0, sampled.n_top, 50);
        sampled.top[sampled.n_top].logprob = logprob_of(context, sampled.n_top);
    }
    return sampled;
}
