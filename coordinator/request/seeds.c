#include "coordinator/request/seeds.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "coordinator/engine/sampling.h"

static bool fixed;
static uint64_t fixed_seed;
/* One count for all keys would tell each, by its seeds, how many requests the others have made. */
static atomic_uint_fast64_t drawn[LKS_MAX_API_KEYS];

void lks_seeds_fix(uint64_t seed)
{
    fixed = true;
    fixed_seed = seed;
}

lks_status lks_seeds_draw(int32_t api_key, uint64_t *out, lks_error *err)
{
    if (fixed) {
        const uint64_t place[] = {(uint64_t)api_key, drawn[api_key]++};

        *out = XXH3_64bits_withSeed(place, sizeof place, fixed_seed);
    } else if (getentropy(out, sizeof *out) != 0) {
        return lks_fail(err, LKS_EIO, "cannot draw a random seed: %s", strerror(errno));
    }
    *out %= UINT64_C(1) << 53;
    return LKS_OK;
}
