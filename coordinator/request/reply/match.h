/* Matches the patterns of text/reply_format.h against text that is still arriving. More text never
 * changes a yes or a no, and a match is bounded in length, so it is cheap to try again. */
#pragma once

#include "text/utf8.h"

enum { LKS_MAX_NAME_BYTES = 128 }; /* of a function or an argument */

typedef enum { LKS_MATCH_NO, LKS_MATCH_YES, LKS_MATCH_UNDECIDED } lks_verdict;

typedef struct {
    size_t size;
    lks_text name, key; /* what %n, and %k or %b, stood for; empty if the pattern has none */
} lks_match;

/* At the start of `text`. If the reply has `ended`, the verdict is yes or no. */
lks_verdict lks_match_pattern(const char *pattern, lks_text text, bool ended, lks_match *out);

/* Whether all of `text` matches. */
bool lks_matches_whole(const char *pattern, lks_text text);
