/* Recursive descent over Jinja's grammar, with jinja2's precedence. */
#pragma once

#include "text/jinja/ast.h"
#include "text/jinja/lexer.h"

typedef struct {
    lks_render *run;
    lks_lexer lexer;
    lks_lexeme current;
    int conditionals; /* `if` blocks around this place */
    bool in_loop;
} lks_parser;

/* Returns the list of statements, in the run's memory. `source` must be valid UTF-8. */
const lks_node *lks_parse_template(lks_render *run, lks_text source);

/* ---- For the parser's own files ---- */

lks_node *lks_parser_node(lks_parser *p, lks_node_kind kind, lks_node *a);
void lks_parser_advance(lks_parser *p);

/* About a name or a symbol that is spelt `word`. */
bool lks_parser_sees(const lks_parser *p, const char *word);
bool lks_parser_accept(lks_parser *p, const char *word);
void lks_parser_expect(lks_parser *p, const char *word);

lks_text lks_parser_name(lks_parser *p);
noreturn void lks_parser_unexpected(lks_parser *p, const char *wanted);

typedef lks_node *lks_parse_fn(lks_parser *p);
lks_parse_fn lks_parse_expression;
lks_parse_fn lks_parse_or; /* an expression without `x if c else y` at its top */

/* One item, or with commas a tuple of them. */
lks_node *lks_parse_tuple(lks_parser *p, lks_parse_fn *item);

/* Items with commas between them, up to and including `closer`. */
lks_node *lks_parse_list(lks_parser *p, lks_parse_fn *item, const char *closer);

/* Any number of `| filter` after `node`. */
lks_node *lks_parse_filters(lks_parser *p, lks_node *node);
