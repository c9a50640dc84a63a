#include "coordinator/request/reply/match.h"

enum { MAX_SPACE_BYTES = 64 };

static bool is_member(char class, unsigned char c)
{
    if (class == ' ')
        return c == ' ' || c == '\n' || c == '\t' || c == '\r';
    if (class == '\n')
        return c == '\n';

    const char *excluded = class == 'k' ? "<>" : class == 'b' ? "<>{}[],:\"" : "<>{}[],\"\\ ";

    return c >= ' ' && !strchr(excluded, c);
}

/* Moves *at over at most `most` bytes of a class. False if more of them may yet come. */
static bool skip_run(char class, size_t most, lks_text text, bool ended, size_t *at)
{
    const size_t limit = *at + most;

    while (*at < LKS_MIN(limit, text.size) && is_member(class, (unsigned char)text.data[*at]))
        ++*at;
    return *at == limit || *at < text.size || ended;
}

static lks_verdict match_placeholder(char class, lks_text text, bool ended, lks_match *match)
{
    const size_t start = match->size;

    if (class == '$')
        return start < text.size ? LKS_MATCH_NO : ended ? LKS_MATCH_YES : LKS_MATCH_UNDECIDED;
    if (!skip_run(class, LKS_MAX_NAME_BYTES + 1, text, ended, &match->size))
        return LKS_MATCH_UNDECIDED;
    if (match->size == start || match->size - start > LKS_MAX_NAME_BYTES)
        return LKS_MATCH_NO;
    if (class != 'w')
        *(class == 'n' ? &match->name : &match->key) = lks_text_slice(text, start, match->size);
    return LKS_MATCH_YES;
}

lks_verdict lks_match_pattern(const char *pattern, lks_text text, bool ended, lks_match *out)
{
    lks_verdict verdict = LKS_MATCH_YES;

    *out = (lks_match){0};
    for (const char *p = pattern; *p && verdict == LKS_MATCH_YES; p++) {
        if (*p == '%') {
            verdict = match_placeholder(*++p, text, ended, out);
        } else if (*p == ' ' || *p == '\n') {
            if (!skip_run(*p, *p == ' ' ? MAX_SPACE_BYTES : 1, text, ended, &out->size))
                verdict = LKS_MATCH_UNDECIDED;
        } else if (out->size == text.size) {
            verdict = ended ? LKS_MATCH_NO : LKS_MATCH_UNDECIDED;
        } else if (text.data[out->size++] != *p) {
            verdict = LKS_MATCH_NO;
        }
    }
    return verdict;
}

bool lks_matches_whole(const char *pattern, lks_text text)
{
    lks_match match;

    return lks_match_pattern(pattern, text, true, &match) == LKS_MATCH_YES &&
           match.size == text.size;
}
