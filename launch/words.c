#include "launch/words.h"

#include <string.h>

#include "base/buf.h"

static const char space[] = " \t\r\n";

/* Moves *text past the word. */
static lks_status read_word(const char **text, lks_buf *word, lks_error *err)
{
    const char *c = *text;
    char quote = 0;

    for (; *c && (quote || !strchr(space, *c)); c++) {
        if (*c == '\\' && quote != '\'') {
            if (!*++c)
                return lks_fail(err, LKS_EINVAL, "it ends in a backslash");
            lks_buf_putc(word, *c);
        } else if (*c == quote) {
            quote = 0;
        } else if (!quote && (*c == '\'' || *c == '"')) {
            quote = *c;
        } else {
            lks_buf_putc(word, *c);
        }
    }
    *text = c;
    return quote ? lks_fail(err, LKS_EINVAL, "a %c is not closed", quote) : LKS_OK;
}

lks_status lks_words_split(const char *text, lks_words *words, lks_error *err)
{
    lks_status rc = LKS_OK;

    while (rc == LKS_OK && *(text += strspn(text, space))) {
        lks_buf word = {0};

        rc = read_word(&text, &word, err);
        LKS_PUSH(words, word.data ? word.data : lks_strdup(""));
    }
    return rc;
}

const char *lks_words_keep(lks_words *words, char *word)
{
    LKS_PUSH(words, word);
    return word;
}

void lks_words_free(lks_words *words)
{
    for (size_t i = 0; i < words->count; i++)
        free(words->items[i]);
    free(words->items);
    *words = (lks_words){0};
}
