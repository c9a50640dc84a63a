/* A list of strings that it owns, such as a command line. Zero is the empty list. */
#pragma once

#include "base/error.h"
#include "base/mem.h"

typedef LKS_VEC(char *) lks_words;

/* Appends the words of `text`, which white space separates. '...' and "..." keep it in a word, and
 * outside '...' a backslash takes the next character as it is. Nothing is expanded. */
lks_status lks_words_split(const char *text, lks_words *words, lks_error *err);

/* Takes `word`, and returns it. */
const char *lks_words_keep(lks_words *words, char *word);

void lks_words_free(lks_words *words);
