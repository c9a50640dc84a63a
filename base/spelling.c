#include "base/spelling.h"

#include <string.h>

#include "base/macros.h"

size_t lks_edit_distance(const char *a, const char *b)
{
    const size_t a_length = strnlen(a, LKS_MAX_SPELLING), b_length = strnlen(b, LKS_MAX_SPELLING);
    /* d[i][j] is the distance between the first i bytes of a and the first j of b. */
    unsigned char d[LKS_MAX_SPELLING + 1][LKS_MAX_SPELLING + 1];

    for (size_t j = 0; j <= b_length; j++)
        d[0][j] = (unsigned char)j;
    for (size_t i = 1; i <= a_length; i++) {
        d[i][0] = (unsigned char)i;
        for (size_t j = 1; j <= b_length; j++) {
            int best = LKS_MIN(d[i - 1][j], d[i][j - 1]) + 1;

            best = LKS_MIN(best, d[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = LKS_MIN(best, d[i - 2][j - 2] + 1);
            d[i][j] = (unsigned char)best;
        }
    }
    return d[a_length][b_length];
}

bool lks_is_near_miss(const char *typed, const char *name)
{
    const size_t length = strlen(name), slips = lks_edit_distance(typed, name);

    return slips > 0 && slips <= (length >= 10 ? 2 : length >= 4);
}
