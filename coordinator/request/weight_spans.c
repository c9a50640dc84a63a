#include "coordinator/request/weight_spans.h"

#include <string.h>

#include "coordinator/request/json_text.h"

void lks_weight_spans_add(lks_weight_spans *spans, const lks_weights_name *name, int32_t count)
{
    lks_weight_span *last = spans->count ? &spans->items[spans->count - 1] : NULL;
    const int32_t start = last ? last->end : 0;

    if (count == 0)
        return;
    if (last && strcmp(last->name.fingerprint.text, name->fingerprint.text) == 0 &&
        strcmp(last->name.version, name->version) == 0) {
        last->end += count;
        return;
    }
    spans->items = lks_realloc(spans->items, spans->count + 1, sizeof *spans->items);
    spans->items[spans->count++] = (lks_weight_span){start, start + count, *name};
}

void lks_common_weights_add(lks_common_weights *common, const lks_weight_spans *spans, size_t first)
{
    for (size_t i = spans->count; i > 0 && (size_t)spans->items[i - 1].end > first; i--) {
        const char *fingerprint = spans->items[i - 1].name.fingerprint.text;

        common->mixed |= common->fingerprint && strcmp(common->fingerprint, fingerprint) != 0;
        common->fingerprint = fingerprint;
    }
}

void lks_weight_spans_write(lks_buf *out, const lks_weight_spans *spans, int32_t shift,
                            const char *date)
{
    lks_buf_putc(out, '[');
    for (size_t i = 0; i < spans->count; i++) {
        const lks_weight_span *span = &spans->items[i];

        lks_buf_puts(out, i ? ",{\"version\":" : "{\"version\":");
        lks_json_string(out, span->name.version, strlen(span->name.version));
        lks_buf_printf(out, ",\"fingerprint\":\"%s\",\"start\":%d,\"end\":%d}",
                       lks_dated_fingerprint(span->name.fingerprint.text, date).text,
                       span->start + shift, span->end + shift);
    }
    lks_buf_putc(out, ']');
}
