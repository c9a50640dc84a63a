/* Tries a compilation in a copy of the process, under grammar.h's limits.
 *
 * The engine's own limits leave gaps: a chain of $refs overflows any stack, and nothing can
 * interrupt a compilation or cap its memory. Whatever a grammar does to the copy, the server is
 * unharmed. And since compiling is deterministic, what passed there is safe to do again here. */
#pragma once

#include <stddef.h>

#include "base/error.h"

/* Runs work(context) in the copy, where it may take no lock that another thread might have held.
 * *kept is the heap memory that it left allocated. LKS_EINVAL names the limit that it passed. */
lks_status lks_grammar_trial(void (*work)(void *), void *context, size_t *kept, lks_error *err);
