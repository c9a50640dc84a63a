/* The flags of speculative decoding, and what the coordinator needs from a draft model's folder. */
#pragma once

#include "coordinator/engine/sampling.h"
#include "coordinator/runtime/options.h"
#include "model/identity.h"
#include "text/tokenizer.h"

typedef struct {
    char *dir; /* NULL without --draft-model */
    lks_config config;
    lks_identity *identity;
} lks_draft;

/* What those flags ask for. */
lks_speculation lks_speculation_choose(const lks_options *options);

/* Downloads the model if need be, and checks its config and weights. `context` picks longrope's
 * table. Close *out even on failure. */
lks_status lks_draft_open(const lks_options *options, int32_t context, lks_draft *out,
                          lks_error *err);

/* Refuses a draft that does not know each of the target's first `vocab` ids as the same token.
 * If `tokenizer`, the target's, is NULL or the draft has none, only their number is compared. */
lks_status lks_draft_check_vocab(const lks_draft *draft, const lks_tokenizer *tokenizer,
                                 int32_t vocab, lks_error *err);

/* The longest context that it can compute. */
int32_t lks_draft_context(const lks_draft *draft);

void lks_draft_close(lks_draft *draft);
