/* Writes a grammar in llguidance's dialect of Lark, in which text never matches a marker token such
 * as <tool_call>. One tokenizer has a marker as a token, and another spells it out. */
#pragma once

#include "text/grammar/schema.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

/* Set the first three, and zero the rest. The caller frees `source`. */
typedef struct {
    const lks_tokenizer *tokenizer;
    const lks_schema_options *schema_options;
    /* The engine's lexer takes the longest match and never goes back. So where a literal may start
     * as some JSON does, it must be cut into the same lexemes, or it would shut that JSON out. */
    bool beside_json;
    lks_buf source;
} lks_lark;

/* The marker token that `text` starts with, or -1. With `whole`, it must be all of the text. */
int32_t lks_marker_token(const lks_tokenizer *tokenizer, const char *text, bool whole);

/* Appends the symbols for exactly this text, markers and all. */
void lks_lark_literal(lks_lark *lark, const char *text);

/* Adds the terminal `name`: any text, but none that is empty or holds `marker`. */
void lks_lark_text_without(lks_lark *lark, const char *name, const char *marker);

/* Adds the rule `name`: any text up to the first `marker`, and that. */
void lks_lark_until(lks_lark *lark, const char *name, const char *marker);
