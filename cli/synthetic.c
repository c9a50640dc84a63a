#include "cli/synthetic.h"

#include <xxhash.h>

lks_request lks_synthetic_request(int32_t vocab, uint64_t text, int32_t length, int32_t max_tokens)
{
    lks_request request = {.sampling = lks_sampling_defaults(), .n = 1, .has_seed = true};

    request.sampling.max_tokens = max_tokens;
    request.sampling.params.temperature = 0;
    request.sampling.ignore_eos = true;
    for (int32_t i = 0; i < length; i++)
        LKS_PUSH(&request.prompt,
                 (int32_t)(XXH3_64bits_withSeed(&i, sizeof i, text) % (uint64_t)vocab));
    return request;
}
