#include "coordinator/request/fingerprint.h"

#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

lks_fingerprint lks_dated_fingerprint(const char *own, const char *date)
{
    lks_fingerprint out;

    if (*date)
        snprintf(out.text, sizeof out.text, "fp_%016" PRIx64,
                 (uint64_t)XXH3_64bits_withSeed(date, strlen(date), XXH3_64bits(own, strlen(own))));
    else
        snprintf(out.text, sizeof out.text, "%s", own);
    return out;
}

lks_fingerprint lks_reply_fingerprint(const lks_runtime *runtime, const char *date)
{
    return lks_dated_fingerprint(runtime->fingerprint, date);
}

lks_weights_name lks_name_weights(const lks_runtime *runtime)
{
    lks_weights_name name;

    memcpy(name.fingerprint.text, runtime->fingerprint, sizeof name.fingerprint.text);
    memcpy(name.version, runtime->weight_version, sizeof name.version);
    return name;
}
