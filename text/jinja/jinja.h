/* The part of Jinja that chat templates use, set up as transformers sets up jinja2: trim_blocks,
 * lstrip_blocks, loop controls, no escaping and no mutation. docs/tokenizers.md lists it.
 * A template is immutable: any number of threads may render one at once.
 *
 *   source -> lexer -> parser -> tree (ast.h) -> statements.c and expressions.c -> text
 *
 * Neither templates nor their variables are trusted. Passing a limit is LKS_EFULL. */
#pragma once

#include <jansson.h>
#include <time.h>

#include "base/error.h"
#include "text/utf8.h"

enum {
    LKS_JINJA_MAX_SOURCE = 1 << 20,
    LKS_JINJA_MAX_STEPS = 20 * 1000 * 1000, /* nodes evaluated, items visited, 16 bytes read */
    LKS_JINJA_MAX_DEPTH = 256,              /* of syntax, calls and data together */
    LKS_JINJA_MAX_MEMORY = 256 << 20,
    LKS_JINJA_MAX_STRING = 16 << 20, /* the output, or any string on the way to it */
};

typedef struct lks_template lks_template;

/* The caller owns *out, which is NULL on failure. `source` is copied. */
lks_status lks_template_compile(lks_text source, lks_template **out, lks_error *err);

/* Accepts NULL. */
void lks_template_destroy(lks_template *template);

/* Whether the source has this identifier, or this string literal, in a tag. */
bool lks_template_has_name(const lks_template *template, const char *name);
bool lks_template_has_string(const lks_template *template, const char *string);

typedef struct {
    struct tm now; /* what strftime_now formats */
    bool read;     /* set when it does */
} lks_template_clock;

/* Appends to *text, which a failure leaves as it was. `variables` is an object, and is only read.
 */
lks_status lks_template_render(const lks_template *template, const json_t *variables,
                               lks_template_clock *clock, lks_buf *text, lks_error *err);
