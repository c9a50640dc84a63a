/* Requests of made-up token ids, for verify and bench. They need no tokenizer. */
#pragma once

#include "coordinator/request/request.h"

/* A complete, greedy request that ignores EOS. Its token i depends on `text` and i alone, so two
 * requests of one text share a prefix. Release it with lks_request_free. */
lks_request lks_synthetic_request(int32_t vocab, uint64_t text, int32_t length, int32_t max_tokens);
