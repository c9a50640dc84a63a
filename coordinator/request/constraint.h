/* What a request's output is held to: a grammar, a list of allowed tokens, bad words, and a budget
 * for reasoning. docs/structured-output.md has the fields. Safe from any thread. */
#pragma once

#include "coordinator/engine/sampling.h"
#include "text/grammar/grammar.h"
#include "text/grammar/schema.h"

enum { LKS_MAX_BAD_WORDS = 1024, LKS_MAX_BAD_WORD_BYTES = 256 };

/* The part of the output that no grammar holds. It is there if the prompt has opened it, or if the
 * output's first token is `start`, and it lasts up to and including `end`. */
typedef struct {
    bool exists;
    bool open;     /* the prompt ends inside it */
    int32_t start; /* -1: only the prompt can open it */
    int32_t end;
    int32_t budget; /* `end` is forced after this many tokens of it; -1: never */
} lks_reasoning_span;

/* Zero holds the output to nothing. Owns all that it points to. */
typedef struct {
    lks_grammar_kind kind;
    char *source;      /* NULL without a grammar */
    const char *field; /* that asked for the grammar, for errors; static */
    bool free_text;    /* the grammar allows any text, so a stop string spoils nothing */
    lks_schema_options schema_defaults; /* the server's; borrowed */
    lks_reasoning_span reasoning;
    lks_token_list allowed; /* empty: all */
    json_t *bad_words;      /* a list of strings, or NULL */
} lks_constraint_spec;

/* Takes `source`, in place of any earlier grammar. */
void lks_constraint_set_grammar(lks_constraint_spec *spec, const char *field, lks_grammar_kind kind,
                                char *source);

/* Refuses a request that asks for two grammars. */
lks_status lks_check_one_grammar(const json_t *request, lks_error *err);

/* Each reads the field of its name, which is not null. */
lks_status lks_read_response_format(lks_constraint_spec *spec, json_t *value, lks_error *err);
lks_status lks_read_structured_outputs(lks_constraint_spec *spec, json_t *value, lks_error *err);
lks_status lks_read_allowed_token_ids(lks_constraint_spec *spec, json_t *value, lks_error *err);
lks_status lks_read_bad_words(lks_constraint_spec *spec, json_t *value, lks_error *err);

void lks_constraint_spec_free(lks_constraint_spec *spec);

/* Appends the grammar as the body of a Lark rule, for a larger grammar to hold. */
void lks_constraint_write_rule(const lks_constraint_spec *spec, lks_buf *out);

static inline bool lks_constraint_is_asked(const lks_constraint_spec *spec)
{
    return spec->source || spec->allowed.count > 0 || json_array_size(spec->bad_words) > 0 ||
           (spec->reasoning.exists && spec->reasoning.budget >= 0);
}

/* Whether a stop string or a stop token would leave the answer incomplete. */
static inline bool lks_constraint_needs_end(const lks_constraint_spec *spec)
{
    return spec->source && !spec->free_text;
}

/* Checks and compiles the spec, which may take seconds. Sets sampling->constraint, unless there is
 * nothing to hold the output to. `sampling` has been checked, and `compiler` is NULL without a
 * tokenizer. */
lks_status lks_constraint_build(const lks_constraint_spec *spec, lks_grammar_compiler *compiler,
                                const lks_engine_config *config, lks_sampling *sampling,
                                lks_error *err);

/* How many tokens of output[n] a built constraint's grammar allows, if it has one; else all. With
 * `stops`, the last one ends the sequence. */
int32_t lks_constraint_follow(const lks_constraint *constraint, const int32_t *output, int32_t n,
                              bool stops);
