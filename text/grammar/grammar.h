/* Grammars, and the masks of the tokens that they allow. llguidance does the work.
 *
 * In a mask, token v is allowed if bit v % 32 of word v / 32 is set. EOS is allowed exactly where
 * the text so far is complete. A mask depends only on the grammar and the tokens before it. */
#pragma once

#include "text/tokenizer.h"

enum {
    LKS_MAX_GRAMMAR_BYTES = 1 << 20, /* of its source */
    /* What compiling one may take. */
    LKS_GRAMMAR_SECONDS = 2,           /* of CPU time */
    LKS_GRAMMAR_STACK = 4 << 20,       /* half of lks_start_thread's */
    LKS_GRAMMAR_MEMORY = 512 << 20,    /* at its peak */
    LKS_MAX_COMPILED_BYTES = 64 << 20, /* once it is done: each sequence takes a copy */
};

typedef enum {
    LKS_GRAMMAR_JSON, /* from lks_schema_write */
    LKS_GRAMMAR_REGEX,
    LKS_GRAMMAR_LARK,
} lks_grammar_kind;

/* For a fingerprint: a hash of the engine's library. */
extern const char lks_grammar_engine_id[];

/* Compiles grammars for one vocabulary, and keeps those last used. Safe from any thread. */
typedef struct lks_grammar_compiler lks_grammar_compiler;

/* Immutable, and counted: any number of threads may use one at once. */
typedef struct lks_grammar lks_grammar;

/* One text's way through a grammar. One thread at a time. */
typedef struct lks_matcher lks_matcher;

/* Borrows the tokenizer. Masks cover `vocab` tokens. Nothing is loaded before the first grammar. */
lks_grammar_compiler *lks_grammar_compiler_create(const lks_tokenizer *tokenizer, int32_t vocab,
                                                  const int32_t *eos, int32_t n_eos);

/* Accepts NULL. Grammars may outlive it. */
void lks_grammar_compiler_destroy(lks_grammar_compiler *compiler);

const lks_tokenizer *lks_grammar_compiler_tokenizer(const lks_grammar_compiler *compiler);

/* The caller releases *out, which is NULL on failure. LKS_EINVAL: the grammar is wrong, allows no
 * text, or is past a limit. Each `owner` has entries of its own in the cache, so that none can
 * probe another's. */
lks_status lks_grammar_compile(lks_grammar_compiler *compiler, int32_t owner, lks_grammar_kind kind,
                               const char *source, lks_grammar **out, lks_error *err);

/* Accepts NULL. */
void lks_grammar_release(lks_grammar *grammar);

/* At the start of the text. It needs the grammar no longer. */
lks_matcher *lks_matcher_create(const lks_grammar *grammar);

/* Accepts NULL. */
void lks_matcher_destroy(lks_matcher *matcher);

/* Both fail for good if a token is not allowed, or if they pass the engine's limits on work. */
lks_status lks_matcher_accept(lks_matcher *matcher, int32_t token, lks_error *err);
lks_status lks_matcher_mask(lks_matcher *matcher, uint32_t *mask, lks_error *err);
