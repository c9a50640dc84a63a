/* A parsed template. Lists of nodes are linked through `next`. Nothing changes after parsing. */
#pragma once

#include "text/jinja/value.h"

typedef enum {
    /* Expressions */
    LKS_N_LITERAL,   /* value */
    LKS_N_NAME,      /* name */
    LKS_N_CONTAINER, /* of type `variant`: the list a, which for a dict is key, value, ... */
    LKS_N_ATTRIBUTE, /* a.name */
    LKS_N_ITEM,      /* a[b] */
    LKS_N_SLICE,     /* a[b:c:d]; a bound may be NULL */
    LKS_N_CALL,      /* a(b, ...) */
    LKS_N_FILTER,    /* a | name(b, ...) */
    LKS_N_TEST,      /* a is name(b, ...) */
    LKS_N_NAMED,     /* name=a, among arguments or parameters; a parameter's a may be NULL */
    LKS_N_UNPACK,    /* among arguments: *a if `variant` is 1, and **a if it is 2 */
    LKS_N_NOT,       /* not a */
    LKS_N_SIGN,      /* a times `variant`, which is 1 or -1 */
    LKS_N_AND,       /* a and b */
    LKS_N_OR,        /* a or b */
    LKS_N_OPERATOR,  /* a `variant` b */
    LKS_N_COMPARE,   /* a, then the list b of operators that have only their b: a < x <= y */
    LKS_N_CHOICE,    /* b if a else c; c may be NULL */
    LKS_N_CAPTURE,   /* the text that the statements a write */

    /* Statements */
    LKS_N_PRINT, /* a */
    LKS_N_IF,    /* if a: b, else: c */
    LKS_N_FOR,   /* for a in b if `filter`: c, else: d */
    LKS_N_SET,   /* a = b, where a is a name, a tuple of targets or a namespace's attribute */
    LKS_N_MACRO, /* name(a, ...): b */
    LKS_N_BREAK,
    LKS_N_CONTINUE,
} lks_node_kind;

typedef struct lks_node {
    lks_node_kind kind;
    int line, variant;
    lks_text name;
    lks_value value;
    struct lks_node *a, *b, *c, *d, *filter, *next;
} lks_node;
