#include "coordinator/request/reply/parts.h"

void lks_parts_add(lks_parts *parts, lks_part_kind kind, int32_t call, lks_text text)
{
    const lks_part *last = parts->count > 0 ? &parts->items[parts->count - 1] : NULL;

    if (text.size == 0)
        return;
    if (!last || last->kind != kind || last->call != call)
        LKS_PUSH(parts, (lks_part){.kind = kind, .call = call});
    lks_buf_add(&parts->items[parts->count - 1].text, text.data, text.size);
}

void lks_parts_open_call(lks_parts *parts, int32_t call, const char *id, const char *name)
{
    const lks_part part = {
        .kind = LKS_PART_CALL, .call = call, .id = lks_strdup(id), .name = lks_strdup(name)};

    LKS_PUSH(parts, part);
}

void lks_parts_extend(lks_parts *parts, const lks_parts *more)
{
    for (size_t i = 0; i < more->count; i++) {
        const lks_part *part = &more->items[i];

        if (part->name)
            lks_parts_open_call(parts, part->call, part->id, part->name);
        lks_parts_add(parts, part->kind, part->call, lks_buf_text(&part->text));
    }
}

void lks_parts_join(const lks_parts *parts, lks_part_kind kind, lks_buf *text)
{
    for (size_t i = 0; i < parts->count; i++)
        if (parts->items[i].kind == kind)
            lks_buf_add(text, parts->items[i].text.data, parts->items[i].text.size);
}

size_t lks_parts_bytes(const lks_parts *parts)
{
    size_t bytes = 0;

    for (size_t i = 0; i < parts->count; i++) {
        const lks_part *part = &parts->items[i];

        bytes += part->text.size + (part->name ? strlen(part->id) + strlen(part->name) : 0);
    }
    return bytes;
}

void lks_parts_clear(lks_parts *parts)
{
    for (size_t i = 0; i < parts->count; i++) {
        lks_buf_free(&parts->items[i].text);
        free(parts->items[i].id);
        free(parts->items[i].name);
    }
    free(parts->items);
    *parts = (lks_parts){0};
}
