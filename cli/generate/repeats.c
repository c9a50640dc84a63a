#include "cli/generate/repeats.h"

#include <xxhash.h>

#include "cli/generate/settings.h"

enum { REMEMBERED = 1 << 20 };

struct lks_seen_request {
    uint64_t hash, line;
};

uint64_t lks_repeats_add(lks_repeats *repeats, const lks_request *request, uint64_t line)
{
    const lks_sampling *sampling = &request->sampling;

    if (sampling->params.temperature == 0 || sampling->params.top_k == 1 ||
        sampling->max_tokens == 0)
        return 0;
    if (!repeats->seen)
        repeats->seen = lks_alloc(REMEMBERED, sizeof *repeats->seen);

    const lks_settings_hash settings = lks_hash_settings(request);
    const uint64_t hash =
        XXH3_64bits_withSeed(request->prompt.items, request->prompt.count * sizeof(int32_t),
                             XXH3_64bits_withSeed(&settings, sizeof settings, sampling->seed));
    struct lks_seen_request *place = &repeats->seen[hash % REMEMBERED];

    if (place->hash == hash)
        return place->line;
    *place = (struct lks_seen_request){hash, line};
    return 0;
}

void lks_repeats_free(lks_repeats *repeats)
{
    free(repeats->seen);
    *repeats = (lks_repeats){0};
}
