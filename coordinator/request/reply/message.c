#include "coordinator/request/reply/message.h"

#include "coordinator/request/json_text.h"

static void put_call(lks_buf *out, const lks_part *part, bool stream)
{
    lks_buf_putc(out, '{');
    if (stream)
        lks_buf_printf(out, "\"index\":%d,", part->call);
    if (part->name)
        lks_buf_printf(out, "\"id\":\"%s\",\"type\":\"function\",", part->id);
    lks_buf_puts(out, "\"function\":{");
    if (part->name) {
        lks_buf_puts(out, "\"name\":");
        lks_json_string(out, part->name, strlen(part->name));
        lks_buf_putc(out, ',');
    }
    lks_buf_puts(out, "\"arguments\":");
    lks_json_string(out, part->text.data, part->text.size);
    lks_buf_puts(out, "}}");
}

static void put_calls(lks_buf *out, const lks_parts *parts, bool stream)
{
    size_t count = 0;

    for (size_t i = 0; i < parts->count; i++) {
        if (parts->items[i].kind == LKS_PART_CALL) {
            lks_buf_puts(out, count++ ? "," : ",\"tool_calls\":[");
            put_call(out, &parts->items[i], stream);
        }
    }
    lks_buf_puts(out, count ? "]" : "");
}

bool lks_message_put_parts(lks_buf *out, const lks_parts *parts, bool stream)
{
    static const char *const names[] = {"reasoning", "reasoning_content"};
    lks_buf reasoning = {0};

    lks_parts_join(parts, LKS_PART_REASONING, &reasoning);

    const bool reasoned = reasoning.size > 0;

    for (size_t i = 0; i < LKS_COUNT(names) && reasoned; i++) {
        lks_buf_printf(out, ",\"%s\":", names[i]);
        lks_json_string(out, reasoning.data, reasoning.size);
    }
    lks_buf_free(&reasoning);
    put_calls(out, parts, stream);
    return reasoned;
}
