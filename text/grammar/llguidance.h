/* The part of llguidance's C API that is used, as of version 1.9. Its wheel has no header.
 * cmake/Llguidance.cmake checks that the library exports each function of the list. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

typedef struct llg_tokenizer llg_tokenizer;
typedef struct llg_matcher llg_matcher;

#define LLG_SPECIAL_PREFIX '\xff' /* before a token's bytes: no text matches it */

typedef struct {
    size_t struct_size;
    uint32_t vocab_size, eos;
    const uint32_t *token_sizes;
    const char *token_bytes;
    const char *tokenizer_json;
    bool tokenize_assumes_string;
    void (*tokenize)(void);
    bool tokenize_greedily;
    const void *tokenize_context;
    const char *const *slices;
    const uint32_t *more_eos;
    uint32_t n_more_eos;
} llg_tokenizer_init;

typedef struct {
    const llg_tokenizer *tokenizer;
    uint32_t log_buffer_level, log_stderr_level;
    bool fast_forward, backtrack;
    struct {
        size_t max_items_in_row;
        uint64_t initial_lexer_fuel, step_lexer_fuel;
        size_t step_max_items, max_lexer_states, max_grammar_size;
        bool precompute_large_lexemes, verbose_errors;
    } limits;
} llg_constraint_init;

#define LLG_FUNCTIONS(X)                                                                           \
    X(llg_tokenizer *, new_tokenizer_v2, const llg_tokenizer_init *, char *, size_t)               \
    X(void, free_tokenizer, llg_tokenizer *)                                                       \
    X(void, constraint_init_set_defaults, llg_constraint_init *, const llg_tokenizer *)            \
    X(llg_matcher *, new_matcher, const llg_constraint_init *, const char *, const char *)         \
    X(llg_matcher *, clone_matcher, const llg_matcher *)                                           \
    X(void, free_matcher, llg_matcher *)                                                           \
    X(const char *, matcher_get_error, llg_matcher *)                                              \
    X(int32_t, matcher_consume_token, llg_matcher *, uint32_t)                                     \
    X(int32_t, matcher_compute_mask_into, llg_matcher *, uint32_t *, size_t)

/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declaration */
#define LLG_MEMBER(result, name, ...) result (*name)(__VA_ARGS__);

/* Filled by lks_llguidance_load. */
extern struct lks_llguidance {
    LLG_FUNCTIONS(LLG_MEMBER)
} lks_llg;

/* Loads the library, the first time. Safe from any thread. */
lks_status lks_llguidance_load(lks_error *err);

/* Turns a matcher's error into LKS_EINVAL. */
lks_status lks_llguidance_check(llg_matcher *matcher, lks_error *err);
