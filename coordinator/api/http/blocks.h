/* What the replies of /v1/responses and /v1/messages share: one choice, as a list of blocks of
 * reasoning, text and calls, and a stream of named events in which each block opens, grows and
 * closes. A block is a part of the choice, and none is dropped once it is sent. */
#pragma once

#include "coordinator/api/http/generation.h"

static inline const lks_choice *lks_blocks_choice(const lks_generation *g)
{
    return &g->completion->answers[0].choices[0];
}

static inline const lks_part *lks_block_at(const lks_generation *g, size_t index)
{
    return &lks_blocks_choice(g)->parts.items[index];
}

/* How an API writes the events. `start` comes once, before any block. */
typedef struct {
    void (*start)(lks_generation *g, lks_buf *out);
    void (*open)(lks_generation *g, size_t index, lks_buf *out);
    void (*add)(lks_generation *g, size_t index, lks_text piece, lks_buf *out);
    void (*close)(lks_generation *g, size_t index, lks_buf *out);
} lks_block_writer;

/* Appends the events for all that is new. */
void lks_blocks_write_news(lks_generation *g, const lks_block_writer *writer, lks_buf *out);

/* Writes the completion's envelope: "{", and the members that name the reply and let it be
 * repeated. */
void lks_blocks_write_envelope(lks_exchange *exchange);

/* An event is its start, any more members with a comma before each, and its end. */
void lks_event_start(lks_generation *g, const char *type, lks_buf *out);
void lks_event_end(lks_buf *out);

/* Appends ,"NAME":"TEXT". */
void lks_put_member(lks_buf *out, const char *name, lks_text text);
