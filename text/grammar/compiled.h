/* The inside of a grammar, which compiler.c makes and matcher.c follows. */
#pragma once

#include <stdatomic.h>
#include <sys/queue.h>

#include "text/grammar/grammar.h"
#include "text/grammar/llguidance.h"

struct lks_grammar {
    atomic_int holders;
    /* Only ever copied. A matcher that texts shared would carry lexer states from one to the next,
     * and whether a mask passes the limits on work would then depend on other requests. */
    llg_matcher *start;
    size_t mask_bytes;

    /* For the cache. */
    TAILQ_ENTRY(lks_grammar) link;
    int32_t owner;
    lks_grammar_kind kind;
    char *source;
    size_t bytes;
};
