#include "cli/generate/transcript.h"

static const char *const closers[] = {
    [LKS_PART_CONTENT] = "", [LKS_PART_REASONING] = "\n</think>", [LKS_PART_CALL] = ")"};

static void open_part(lks_transcript *t, const lks_part *part, lks_buf *out)
{
    if (t->begun)
        lks_buf_printf(out, "%s%s", closers[t->kind],
                       t->kind == LKS_PART_REASONING ? "\n\n" : "\n");
    if (part->kind == LKS_PART_REASONING)
        lks_buf_puts(out, "<think>\n");
    else if (part->name)
        lks_buf_printf(out, "%s(", part->name);
    *t = (lks_transcript){.begun = true, .kind = part->kind};
}

void lks_transcript_add(lks_transcript *t, const lks_parts *parts, bool ended, lks_buf *out)
{
    for (size_t i = 0; i < parts->count; i++) {
        const lks_part *part = &parts->items[i];

        if (!t->begun || part->kind != t->kind || part->name)
            open_part(t, part, out);
        lks_buf_add(out, part->text.data, part->text.size);
    }
    if (ended) {
        lks_buf_puts(out, closers[t->kind]);
        *t = (lks_transcript){0};
    }
}
