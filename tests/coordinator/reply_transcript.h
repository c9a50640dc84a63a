/* What the reply parser's test and its fuzz target share. */
#pragma once

#include "coordinator/request/reply/parser.h"

/* Parses a reply that is cut at these rising offsets, and gathers the pieces as a client would. */
static inline lks_parts reply_parse(const lks_reply_options *options, lks_text reply,
                                    const size_t *cuts, size_t n_cuts)
{
    lks_reply_parser *parser = lks_reply_parser_create(options, 0);
    lks_parts all = {0}, piece = {0};

    for (size_t i = 0; i <= n_cuts; i++) {
        lks_reply_parser_push(
            parser, lks_text_slice(reply, i ? cuts[i - 1] : 0, i < n_cuts ? cuts[i] : reply.size),
            &piece);
        if (i == n_cuts)
            lks_reply_parser_finish(parser, &piece);
        lks_parts_extend(&all, &piece);
        lks_parts_clear(&piece);
    }
    lks_reply_parser_destroy(parser);
    return all;
}

/* (reasoning), [content], and a call's name followed by its arguments. */
static inline lks_buf reply_transcript(const lks_parts *parts)
{
    static const char *const before[] = {"[", "(", "?"}, *const after[] = {"]", ")", ""};
    lks_buf text = {0};

    for (size_t i = 0; i < parts->count; i++) {
        const lks_part *part = &parts->items[i];

        lks_buf_puts(&text, part->name ? part->name : before[part->kind]);
        lks_buf_add(&text, part->text.data, part->text.size);
        lks_buf_puts(&text, after[part->kind]);
    }
    return text;
}
