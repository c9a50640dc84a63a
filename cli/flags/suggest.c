#include "cli/flags/suggest.h"

#include <string.h>

#include "base/spelling.h"

enum { UNRELATED, A_PART, TWO_SLIPS, ONE_SLIP, THE_SAME };

static void hyphenate(const char *name, char out[LKS_MAX_SPELLING])
{
    size_t i = 0;

    for (; name[i] && i < LKS_MAX_SPELLING - 1; i++)
        out[i] = (char)(name[i] == '_' ? '-' : name[i]);
    out[i] = '\0';
}

/* One word is too little to go by, unless it is the whole first one: "host" is no "hostfile". */
static bool is_part(const char *typed, const char *name)
{
    const size_t length = strlen(typed), whole = strlen(name);
    const bool several_words = strchr(typed, '-') != NULL;

    if (length == 0 || length >= whole)
        return false;
    if (strncmp(typed, name, length) == 0)
        return several_words || name[length] == '-';
    return several_words && name[whole - length - 1] == '-' &&
           strcmp(typed, name + whole - length) == 0;
}

static size_t closeness(const char *typed, const char *name, bool by_part)
{
    const size_t length = strlen(typed), slips = lks_edit_distance(typed, name);
    const size_t allowed = length >= 10 ? 2 : length >= 4;

    if (slips <= allowed)
        return THE_SAME - slips;
    return by_part && is_part(typed, name) ? A_PART : UNRELATED;
}

void lks_suggest(lks_suggestion *best, const char *typed, const char *name, bool by_part)
{
    char a[LKS_MAX_SPELLING], b[LKS_MAX_SPELLING];

    hyphenate(typed, a);
    hyphenate(name, b);

    const size_t close = closeness(a, b, by_part);

    if (close >= best->closeness)
        *best = (lks_suggestion){close > best->closeness ? name : NULL, close};
}
