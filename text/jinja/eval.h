/* Walks a parsed template. */
#pragma once

#include "text/jinja/ast.h"

/* The template, each pass of a loop, each call of a macro and each captured block has a scope.
 * `set` writes to the innermost one; an `if` has none of its own. */
typedef struct lks_scope {
    lks_values variables; /* a dictionary */
    struct lks_scope *outer;
} lks_scope;

lks_scope *lks_scope_create(lks_render *run, lks_scope *outer);

lks_value lks_evaluate(lks_render *run, lks_scope *scope, const lks_node *expression);

/* The text that a list of statements writes. */
lks_text lks_execute(lks_render *run, lks_scope *scope, const lks_node *statements);
