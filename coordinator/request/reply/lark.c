#include "coordinator/request/reply/lark.h"

#include <ctype.h>

#include "coordinator/request/json_text.h"

#define ANY "(?s:.*)"

/* Finds the first marker token of `text`, and the bytes that it takes. -1 if there is none. */
static int32_t find_marker(const lks_tokenizer *tokenizer, lks_text text, size_t *start,
                           size_t *end)
{
    lks_token_list ids = {0};
    lks_error ignored; /* The formats' text is short and valid. */
    int32_t found = -1;

    *start = *end = text.size;
    lks_tokenizer_encode(tokenizer, text.data, text.size, false, &ids, &ignored);
    for (size_t i = 0; i < ids.count && found < 0; i++) {
        lks_text piece;

        piece.data = lks_tokenizer_piece(tokenizer, ids.items[i], &piece.size);
        if (lks_tokenizer_is_marker(tokenizer, ids.items[i]) &&
            (*start = lks_text_find(text, 0, piece)) < text.size) {
            *end = *start + piece.size;
            found = ids.items[i];
        }
    }
    free(ids.items);
    return found;
}

int32_t lks_marker_token(const lks_tokenizer *tokenizer, const char *text, bool whole)
{
    size_t start, end;
    const int32_t token = find_marker(tokenizer, lks_text_of(text), &start, &end);

    return start == 0 && (!whole || !text[end]) ? token : -1;
}

static void put_lexemes(lks_lark *lark, lks_text text)
{
    for (size_t at = 0, end; at < text.size; at = end) {
        if (!lark->beside_json)
            end = text.size;
        else if (text.data[at] == '"')
            end = LKS_MIN(lks_text_find(text, at + 1, lks_text_of("\"")) + 1, text.size);
        else
            end = at + 1;
        lks_buf_putc(&lark->source, ' ');
        lks_json_string(&lark->source, text.data + at, end - at);
        if (lark->beside_json && text.data[at] == ' ') /* The JSON may have skipped it. */
            lks_buf_putc(&lark->source, '?');
    }
}

void lks_lark_literal(lks_lark *lark, const char *text)
{
    for (size_t start, end; *text; text += end) {
        const int32_t token = find_marker(lark->tokenizer, lks_text_of(text), &start, &end);

        put_lexemes(lark, (lks_text){text, start});
        if (token >= 0)
            lks_buf_printf(&lark->source, " <[%d]>", token);
    }
}

static void put_escaped(lks_buf *out, const char *ascii)
{
    for (; *ascii; ascii++)
        lks_buf_printf(out, isalnum((unsigned char)*ascii) ? "%c" : "\\x%02x", *ascii);
}

void lks_lark_text_without(lks_lark *lark, const char *name, const char *marker)
{
    lks_buf_printf(&lark->source, "%s: /(?s:.+)/", name);
    if (*marker) {
        lks_buf_puts(&lark->source, " & ~/" ANY);
        put_escaped(&lark->source, marker);
        lks_buf_puts(&lark->source, ANY "/");
    }
    lks_buf_putc(&lark->source, '\n');
}

/* The parser reads text, so a marker token must not be spelt out before it either. */
void lks_lark_until(lks_lark *lark, const char *name, const char *marker)
{
    const int32_t token = lks_marker_token(lark->tokenizer, marker, true);

    if (token < 0) {
        lks_buf_printf(&lark->source, "%s[lazy]: /" ANY, name);
        put_escaped(&lark->source, marker);
        lks_buf_puts(&lark->source, "/\n");
        return;
    }

    char *before = lks_format("BEFORE_%s", name);

    for (char *c = before; *c; c++)
        *c = (char)toupper((unsigned char)*c);
    lks_buf_printf(&lark->source, "%s: %s? <[%d]>\n", name, before, token);
    lks_lark_text_without(lark, before, marker);
    free(before);
}
