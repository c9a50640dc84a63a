/* Cuts a template into lexemes, one at a time, and applies Jinja's rules for white space.
 * A copy of a lexer can read ahead without moving the original. */
#pragma once

#include "text/jinja/value.h"

typedef enum {
    LKS_LEX_END,
    LKS_LEX_DATA,        /* text outside tags */
    LKS_LEX_PRINT_START, /* {{ */
    LKS_LEX_BLOCK_START, /* {% */
    LKS_LEX_TAG_END,     /* }} or %} */
    LKS_LEX_NAME,
    LKS_LEX_SYMBOL,
    LKS_LEX_LITERAL, /* a string or a number */
} lks_lexeme_kind;

typedef struct {
    lks_lexeme_kind kind;
    lks_text text;   /* as the source spells it */
    lks_value value; /* of a literal */
} lks_lexeme;

typedef struct {
    lks_render *run;
    lks_text source; /* a NUL follows it */
    size_t at, counted;
    int line;     /* at `counted` */
    char closer;  /* the first character of the open tag's end, or 0 outside tags */
    int brackets; /* open within the tag */
} lks_lexer;

/* Copies `source`, with line ends as "\n" and without the last one. */
lks_lexer lks_lexer_start(lks_render *run, lks_text source);

/* Also sets the run's line. */
lks_lexeme lks_lexer_next(lks_lexer *lexer);
