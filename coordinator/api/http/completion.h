/* A call of /v1/completions or /v1/chat/completions: what was asked, and what has come of it.
 * completion_read.c fills it in, generate.c runs it, and completion_write.c writes the reply. */
#pragma once

#include "coordinator/api/server.h"
#include "coordinator/request/answer.h"

enum { LKS_ID_BYTES = 8 }; /* the rough size of a token id in a reply */

/* How far a choice's reply has got. Its text and tokens leave the answer as they are written. */
typedef struct {
    lks_detokenizer
        *decoder; /* counts the characters before each token, for text_offset; or NULL */
    size_t offset, sent_tokens;
    bool ended;
} lks_cursor;

typedef struct {
    /* Fixed once it is read. */
    const lks_tokenizer *tokenizer; /* or NULL */
    const lks_engine_config *config;
    LKS_VEC(lks_request) requests; /* one for each prompt, with the same parameters */
    bool chat, stream, echo;
    bool fitted; /* max_tokens may pass the context's end, and is then lowered */
    bool return_weight_versions;
    bool include_usage, continuous_usage, return_token_ids, tokens_as_ids, return_prompt_text;
    int32_t n, api_key;
    int32_t logprobs, prompt_logprobs; /* the alternatives to show, or -1 */
    char *request_id;                  /* or NULL */
    char *role;                        /* of a chat's reply */
    lks_buf prompt_text;               /* a chat as it was rendered, under return_prompt_text */
    lks_buf envelope;                  /* the members that the reply, or each event, starts with */
    size_t prompt_tokens;
    size_t prompt_bytes; /* roughly what the reply will say of the prompts */

    lks_answer *answers; /* one for each request */
    lks_cursor *cursors; /* one for each choice */
    size_t n_scores, output_tokens, reasoning_tokens, output_bytes;
    enum { LKS_UNOPENED, LKS_OPENING, LKS_OPENED } opening; /* of a stream */
    bool complete;

    lks_fingerprint fingerprint; /* of the first delta, and until then the runtime's; undated */
    bool has_delta, mixed;       /* a later delta had another */
} lks_completion;

static inline size_t lks_completion_choices(const lks_completion *completion)
{
    return completion->requests.count * (size_t)completion->n;
}

/* Reads a body. The caller owns *out, which is NULL on failure. Of the server it needs only the
 * options and the runtime. Safe off the loop. */
lks_status lks_completion_create(const lks_server *server, bool chat, int32_t api_key, json_t *body,
                                 lks_completion **out, lks_error *err);

/* The same for a chat that is `fitted`. */
lks_status lks_completion_create_fitted(const lks_server *server, int32_t api_key, json_t *body,
                                        lks_completion **out, lks_error *err);

/* Its first half, for a zeroed completion whose `chat` and `api_key` are set. */
lks_status lks_completion_read(lks_completion *completion, const lks_server *server, json_t *body,
                               lks_error *err);

/* A lks_delta_handler. */
void lks_completion_gather(void *completion, const lks_delta *delta);

/* Roughly the size of the whole reply so far. */
size_t lks_completion_bytes(const lks_completion *completion);

/* Accepts NULL. */
void lks_completion_free(lks_completion *completion);

void lks_completion_write_envelope(lks_completion *completion, const lks_server *server,
                                   const char *id);

/* The reply that is not streamed. */
void lks_completion_write_whole(lks_completion *completion, lks_buf *out);

/* The events that a stream opens with: a chat's role, and what was asked for of the prompts. Of the
 * answers it reads only the prompts' scores, so output may arrive on another thread meanwhile. */
void lks_completion_write_opening(lks_completion *completion, lks_buf *out);

/* An event with what is new of one choice, if anything is. */
void lks_completion_write_news(lks_completion *completion, int32_t prompt, int32_t choice,
                               lks_buf *out);

void lks_completion_write_usage_event(const lks_completion *completion, lks_buf *out);
