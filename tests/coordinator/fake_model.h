/* The arithmetic of fake.h's model, which the device and the plain loop share. A context's low bit
 * says that it holds the poison. */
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
    return mix(context, (uint64_t)token) << 1 | (token == FAKE_POISON);
}

static inline uint64_t extend(uint64_t context, uint64_t entry)
{
    return mix(context, entry) << 1 | ((context | entry) & 1);
}

static inline int32_t first_seen(const lks_engine_config *config, int32_t position)
{
    return config->window ? LKS_MAX(position + 1 - config->window, 0) : 0;
}

/* The hash of the entries that `position` sees before its own. `previous` is the context of the
 * position before, which without a window is the same thing. */
static inline uint64_t seen_before(const lks_engine_config *config, const uint64_t *entries,
                                   int32_t position, uint64_t previous)
{
    uint64_t context = 0;

    if (!config->window)
        return previous;
    for (int32_t p = first_seen(config, position); p < position; p++)
        context = extend(context, entries[p]);
    return context;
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

    return token == FAKE_POISON ? 0 : token;
}

static inline float logprob_of(uint64_t context, int32_t token)
{
    return -(float)(mix(context, (uint64_t)token) >> 40);
}

static inline lks_sampled_token describe(uint64_t context, int32_t token, int32_t n_top)
{
    lks_sampled_token sampled = {.token = token, .logprob = logprob_of(context, token)};

    sampled.rank = n_top < 0 ? 0 : 1 + (int32_t)(context % 40);
    for (; sampled.n_top < n_top; sampled.n_top++) {
        sampled.top[sampled.n_top].token = draw(context, 0, sampled.n_top, 50);
        sampled.top[sampled.n_top].logprob = logprob_of(context, sampled.n_top);
    }
    return sampled;
}
