#include "coordinator/request/json_text.h"

#include <math.h>
#include <string.h>
#include <utf8proc.h>

static void put_character(lks_buf *out, int32_t code, const char *bytes, size_t size)
{
    static const char escaped[] = "\"\\\n\r\t", letters[] = "\"\\nrt";
    const char *escape = code > 0 && code < 0x80 ? strchr(escaped, code) : NULL;
    /* Some readers of JSON lines also split at these. */
    const bool breaks_line = code == 0x85 || code == 0x2028 || code == 0x2029;

    if (escape)
        lks_buf_printf(out, "\\%c", letters[escape - escaped]);
    else if (code < ' ' || breaks_line)
        lks_buf_printf(out, "\\u%04x", (unsigned)code);
    else
        lks_buf_add(out, bytes, size);
}

void lks_json_characters(lks_buf *out, const char *text, size_t size)
{
    for (size_t at = 0; at < size;) {
        int32_t code;
        const utf8proc_ssize_t length =
            utf8proc_iterate((const uint8_t *)text + at, (utf8proc_ssize_t)(size - at), &code);

        if (length > 0)
            put_character(out, code, text + at, (size_t)length);
        else
            lks_buf_puts(out, "\\ufffd");
        at += (size_t)LKS_MAX(length, 1);
    }
}

void lks_json_string(lks_buf *out, const char *text, size_t size)
{
    lks_buf_putc(out, '"');
    lks_json_characters(out, text, size);
    lks_buf_putc(out, '"');
}

void lks_json_ids(lks_buf *out, const int32_t *ids, size_t count)
{
    lks_buf_putc(out, '[');
    for (size_t i = 0; i < count; i++)
        lks_buf_printf(out, "%s%d", i ? "," : "", ids[i]);
    lks_buf_putc(out, ']');
}

void lks_json_logprob(lks_buf *out, float logprob)
{
    const double value = fmaxf(logprob, LKS_LOGPROB_FLOOR);

    lks_buf_printf(out, value == floor(value) ? "%.1f" : "%.17g", value);
}
