/* Splits one choice's text into content, reasoning and tool calls as it arrives, by the rules of
 * text/reply_format.h. Plain and streamed replies both come from here. One thread at a time.
 *
 * What it gives out is final, and does not depend on how the text was cut into pieces. It holds
 * back text that may yet become a marker, and a call until that has parsed: one that does not is
 * given out as the text that it was. Only a call that a grammar holds goes out as it is written.
 * The time is linear in the text's length. */
#pragma once

#include <jansson.h>

#include "coordinator/request/reply/parts.h"
#include "text/reply_format.h"

/* Zero passes all text on as content. */
typedef struct {
    const lks_reasoning_format *reasoning; /* or NULL */
    const lks_call_format *calls;          /* or NULL */
    json_t *functions; /* by name, each with "parameters" and "strict" as in a request's tools */
    lks_reply_place start;
    bool one_call; /* the reply ends with its first */
    bool hide_reasoning;
    bool calls_constrained;   /* by a grammar; those of strict functions to their schemas */
    bool content_constrained; /* so it has no markers, whatever it seems to have */
} lks_reply_options;

typedef struct lks_reply_parser lks_reply_parser;

/* `options` is copied, and shares its functions. The calls' ids depend on `id_seed` alone. */
lks_reply_parser *lks_reply_parser_create(const lks_reply_options *options, uint64_t id_seed);

/* Takes valid UTF-8, and adds to *out what is now final. */
void lks_reply_parser_push(lks_reply_parser *parser, lks_text text, lks_parts *out);

/* Adds what was held back. Call it when the text has ended, for whatever reason. */
void lks_reply_parser_finish(lks_reply_parser *parser, lks_parts *out);

/* Whether the text ended inside a call that had begun to go out. */
bool lks_reply_parser_cut_a_call(const lks_reply_parser *parser);

bool lks_reply_parser_is_reasoning(const lks_reply_parser *parser);

/* Whether this text, if it came next, would be part of a message's header, as Harmony has them, or
 * of the name that opens Gemma's reasoning. */
bool lks_reply_parser_is_header(const lks_reply_parser *parser, lks_text next);

/* Whether it has read the one call that was allowed, and will ignore any more text. */
bool lks_reply_parser_is_done(const lks_reply_parser *parser);

/* Whether the rules have this special token, which must then be left in the text. */
bool lks_reply_parser_reads(const lks_reply_parser *parser, lks_text token);

/* Accepts NULL. */
void lks_reply_parser_destroy(lks_reply_parser *parser);
