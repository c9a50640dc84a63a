#include "coordinator/request/fingerprint.h"

#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

lks_fingerprint lks_reply_fingerprint(const lks_runtime *runtime, const char *date)
{
    const char *own = runtime->fingerprint;
    lks_fingerprint out;

    if (*date)
        snprintf(out.text, sizeof out.text, "fp_%016" PRIx64,
                 (uint64_t)XXH3_64bits_withSeed(date, strlen(date), XXH3_64bits(own, strlen(own))));
    else
        snprintf(out.text, sizeof out.text, "%s", own);
    return out;
}
