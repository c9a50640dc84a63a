/* Turns one sequence's tokens into text as they arrive, and watches it for stop strings.
 * One thread at a time.
 *
 * Every delta is valid UTF-8 and final. Joined, the deltas are the text that the tokens add to the
 * prompt, cut at a stop string. Held back are only bytes that may yet become a character and a
 * tail that may yet become a stop string. An answer that is not streamed joins the same deltas. */
#pragma once

#include "text/tokenizer.h"
#include "text/utf8.h"

enum {
    LKS_MAX_STOP_STRINGS = 64, /* in one request */
    LKS_MAX_STOP_BYTES = 4096, /* in one stop string */
    LKS_NO_STOP = -1,
};

typedef struct {
    const char *text;
    size_t size;
} lks_stop_string;

typedef struct {
    const int32_t *prompt; /* context: a first word keeps its leading space after a prompt */
    size_t prompt_count;
    const lks_stop_string *stops; /* must pass lks_stops_check */
    size_t stop_count;
    uint32_t min_tokens; /* a match that ends within the first min_tokens tokens does not stop */
    bool include_stop_str_in_output;
    bool skip_special_tokens;
    /* Unless NULL, picks special tokens that stay in the text all the same. As when they are
     * skipped, no stop string is found in them. */
    bool (*keeps)(const void *context, lks_text token);
    /* Unless NULL, is shown the text that has not been given out, and can exempt it from stop
     * strings. */
    bool (*is_header)(const void *context, lks_text text);
    const void *context; /* must outlive the detokenizer */
} lks_detokenizer_options;

typedef struct lks_detokenizer lks_detokenizer;

/* LKS_EINVAL for an empty string, invalid UTF-8, or one of the limits above. */
lks_status lks_stops_check(const lks_stop_string *stops, size_t count, lks_error *err);

/* The caller owns the result. The tokenizer must outlive it; `options` is borrowed for the call. */
lks_detokenizer *lks_detokenizer_create(const lks_tokenizer *tokenizer,
                                        const lks_detokenizer_options *options);

/* Takes the next token and appends the text that is now final to *delta. Returns the index of the
 * stop string that it completed (the first in the list, if several), or LKS_NO_STOP. After a stop
 * the detokenizer adds nothing more. Do not push an EOS or stop token whose text is to stay hidden.
 */
int lks_detokenizer_push(lks_detokenizer *detokenizer, int32_t id, lks_buf *delta);

/* Appends what was held back. Call it when the sequence has ended, for whatever reason. */
void lks_detokenizer_finish(lks_detokenizer *detokenizer, lks_buf *delta);

/* Accepts NULL. */
void lks_detokenizer_destroy(lks_detokenizer *detokenizer);
