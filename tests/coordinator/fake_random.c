/* The seeded part of fake.h: numbers, configurations and requests. */
#include <assert.h>

#include "coordinator/engine/cache/groups.h"
#include "tests/coordinator/fake_model.h"
#include "tests/unit.h"

uint64_t fake_random(uint64_t *state)
{
    return *state = mix(*state, 1);
}

int32_t fake_between(uint64_t *state, int32_t low, int32_t high)
{
    assert(low <= high);
    return low + (int32_t)(fake_random(state) % (uint64_t)(high - low + 1));
}

bool fake_one_in(uint64_t *state, int32_t n)
{
    return fake_between(state, 1, n) == 1;
}

lks_speculation fake_speculation(uint64_t *random)
{
    lks_speculation speculation = {.tokens = fake_between(random, 1, LKS_MAX_DRAFTS)};

    speculation.model = !fake_one_in(random, 4);
    speculation.rejection = fake_one_in(random, 3);
    speculation.fixed = fake_one_in(random, 4);
    return speculation;
}

void fake_groups_random(lks_engine_config *config, uint64_t *random, fake_layout layout,
                        int32_t widest)
{
    enum { MOST_GROUPS = 8 }; /* that FAKE_MAX_PAGES has room for */
    int32_t *windows = config->windows;

    config->n_groups = 1;
    if (layout == FAKE_MIXED)
        config->n_groups = fake_between(random, 2, fake_one_in(random, 6) ? MOST_GROUPS : 3);
    windows[0] = 0;
    if (layout == FAKE_WINDOWED || (layout == FAKE_MIXED && fake_one_in(random, 3)))
        widest = windows[0] = fake_between(random, 1, widest);
    for (int32_t g = 1; g < config->n_groups; g++)
        windows[g] = fake_one_in(random, 5) ? windows[g - 1] : fake_between(random, 1, widest);
}

static void add_state(lks_engine_config *config, uint64_t *random)
{
    config->state_pages = fake_between(random, 1, 5);
    config->state_spacing =
        config->page_size * fake_between(random, 1, config->page_size < 4 ? 8 : 2);
    config->reserves_states = fake_one_in(random, 2);
    config->n_pages += config->state_pages *
                       (config->reserves_states ? config->max_seqs : fake_between(random, 1, 12));
}

lks_engine_config fake_config_random(uint64_t *random, int32_t most_seqs, fake_layout layout,
                                     lks_speculation speculation)
{
    const bool caching = *random % 8 != 0;
    const int32_t page_size = 1 << fake_between(random, 0, 4);
    const int32_t max_seqs = fake_between(random, 1, most_seqs);
    lks_engine_config config = fake_config(page_size, 0, max_seqs, fake_between(random, 4, 100));

    fake_groups_random(&config, random, layout, 30);

    const int32_t most = layout == FAKE_MIXED ? LKS_MAX(384, 40 * config.n_groups) : 256;

    config.n_pages = LKS_CEIL_DIV(fake_between(random, 40 * config.n_groups, most), page_size);
    config.prefix_caching = caching;
    config.speculation = speculation;
    if (layout == FAKE_RECURRENT)
        add_state(&config, random);
    return config;
}

void fake_play_with_speculation(fake_game *play, uint64_t n_seeds)
{
    static const fake_layout layouts[] = {FAKE_FULL, FAKE_MIXED, FAKE_WINDOWED, FAKE_FULL,
                                          FAKE_MIXED};
    uint64_t random = 1;

    for (uint64_t seed = 1; seed <= n_seeds; seed++)
        play(seed, layouts[seed % LKS_COUNT(layouts)], fake_speculation(&random));
}

void fake_play_with_state(fake_game *play, uint64_t n_seeds)
{
    uint64_t random = 2;

    for (uint64_t seed = 1; seed <= n_seeds; seed++)
        play(seed, FAKE_RECURRENT, seed % 2 ? fake_speculation(&random) : (lks_speculation){0});
}

static void random_prompt(fake_request *r, uint64_t *random, int32_t most)
{
    uint64_t stem = (uint64_t)fake_between(random, 1, 3);
    const int32_t length = fake_between(random, 1, most);
    const int32_t common = fake_one_in(random, 2) ? length : fake_between(random, 0, length);

    r->n_prompt = length;
    for (int32_t i = 0; i < length; i++)
        r->prompt[i] = fake_between(i < common ? &stem : random, 0, 2);
    if (fake_one_in(random, 12))
        r->prompt[fake_between(random, 0, length - 1)] = FAKE_OVERFLOW;
}

void fake_request_random(fake_request *r, uint64_t *random, const lks_engine_config *config)
{
    static const lks_salt salts[] = {{0}, {0}, {0}, {"a", 1, 0}, {"a\0", 2, 0}};
    const int32_t room = LKS_MIN(96, lks_cache_room(config));
    lks_sampling *s = &r->sampling;

    random_prompt(r, random, LKS_MIN(room, 56));
    *s = lks_sampling_defaults();
    s->max_tokens = fake_one_in(random, 10) ? 0 : fake_between(random, 1, room - r->n_prompt + 1);
    s->min_tokens = fake_one_in(random, 3) ? fake_between(random, 0, s->max_tokens) : 0;
    s->ignore_eos = fake_one_in(random, 2);
    s->logprobs = fake_between(random, -1, 2);
    s->prompt_logprobs = fake_one_in(random, 4) ? fake_between(random, 0, 2) : -1;
    s->cache_salt = salts[fake_between(random, 0, LKS_COUNT(salts) - 1)];
    s->routed_experts = r->n_prompt % 4 == 0;
    s->routes_start = s->max_tokens % 3 * r->n_prompt * 2 / 3; /* 0, in the prompt, or past it */
    s->stop_token_ids = r->stop_ids;
    s->logit_bias = r->biases;
    if (fake_one_in(random, 3))
        return; /* Equal requests then give equal output, and so compute equal pages. */

    s->seed = fake_random(random);
    s->choice = (uint32_t)fake_between(random, 0, 3);
    s->params.top_k = fake_between(random, -1, 5);
    s->params.temperature = (float)fake_between(random, 0, 20) / 10;
    s->params.top_p = (float)fake_between(random, 0, 10) / 10;
    s->params.min_p = (float)fake_between(random, 0, 10) / 10;
    s->params.repetition_penalty = (float)fake_between(random, 1, 20) / 10;
    s->params.frequency_penalty = (float)fake_between(random, -20, 20) / 10;
    s->params.presence_penalty = (float)fake_between(random, -20, 20) / 10;
    s->n_stop_token_ids = (size_t)fake_between(random, 0, 3);
    s->n_logit_bias = (size_t)fake_between(random, 0, 3);
    for (int32_t i = 0; i < 3; i++) {
        r->stop_ids[i] = fake_between(random, 44, 49);
        r->biases[i] = (lks_token_bias){10 * i + fake_between(random, 0, 9),
                                        (float)fake_between(random, -150, 150)};
    }
}
