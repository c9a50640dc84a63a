/* One choice's output: turns the engine's results for it into the deltas that front ends take.
 * Whatever a choice must remember from one step to the next lives here. */
#pragma once

#include "coordinator/engine/engine.h"
#include "coordinator/request/fingerprint.h"
#include "coordinator/request/request.h"

/* How far a choice has come. Times are by lks_now. */
typedef struct {
    int32_t n_deltas, n_tokens;
    double first_token, latest_token;
} lks_output_progress;

/* What one step added to one choice. All is borrowed for the call. */
typedef struct {
    int32_t prompt, choice; /* which of those submitted together, and which of its n */
    const lks_scored_token *tokens;
    int32_t n_tokens;
    int32_t n_drafts, n_accepted; /* as in lks_result, and cut with the tokens */
    const char *text;             /* valid UTF-8 and final; it may lag behind the tokens */
    size_t text_size;
    const lks_parts *parts;         /* of a chat, whose text is only the content; else empty */
    int32_t reasoning_tokens;       /* how many of the tokens were reasoning, markers included */
    const lks_scored_token *scores; /* of the prompt, in order from position 1; choice 0 only */
    int32_t n_scores;
    const uint16_t *routes; /* as in lks_result; they stop short of the choice's last token */
    int32_t n_routes, first_route;
    size_t route_bytes; /* of each */
    int32_t prompt_tokens, cached_tokens;
    const lks_weights_name *weights; /* that computed the tokens and the scores */

    double started, now;        /* when the choice's first step was sent, and this one reported */
    lks_output_progress before; /* this delta */

    lks_finish_reason finish;
    int stop_string;    /* which of the request's ended it, or LKS_NO_STOP */
    int32_t stop_token; /* which of its stop_token_ids ended it, or -1 */
    bool last;          /* every choice of every prompt has finished */
} lks_delta;

/* Of its text, or of a chat's content, reasoning and calls. */
static inline size_t lks_delta_bytes(const lks_delta *delta)
{
    return LKS_MAX(delta->text_size, lks_parts_bytes(delta->parts));
}

/* Called from lks_service_pump. May submit and cancel, but not pump or destroy. */
typedef void lks_delta_handler(void *context, const lks_delta *delta);

typedef struct {
    lks_delta_handler *handler;
    void *context;
    const lks_model_files *model;
    lks_detokenizer *detokenizer; /* NULL without a tokenizer */
    lks_reply_parser *parser;     /* NULL but for a chat */
    int32_t prompt_tokens;
    bool prefix_stops; /* see lks_request_sequence */
    bool show_stop;
    bool needs_end; /* see lks_constraint_needs_end */
    double started; /* 0 until its first result */
    int32_t cached_tokens;
    lks_output_progress progress;
} lks_output;

/* What a delta points to, which must outlive its output. Zero is empty. */
typedef struct {
    lks_buf text;
    lks_parts parts;
} lks_delta_storage;

/* The request is borrowed for the call, and the model for the output's life. */
lks_output *lks_output_create(const lks_model_files *model, const lks_request *request,
                              int32_t choice, lks_delta_handler *handler, void *context);

/* Accepts NULL. */
void lks_output_destroy(lks_output *output);

/* Takes the result of a step that was sent and reported at these times. False if it holds nothing
 * to tell. Otherwise it fills what one choice can know of *delta, whose text is kept in `storage`.
 * The delta may finish a choice that the result does not, as at a stop string. */
bool lks_output_advance(lks_output *output, const lks_result *result, double sent, double now,
                        lks_delta_storage *storage, lks_delta *delta);
