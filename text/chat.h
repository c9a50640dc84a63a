/* A checkpoint's chat template, rendered as transformers' apply_chat_template renders it.
 * Immutable once loaded: any number of threads may render at once. Rendering is bounded in steps,
 * depth, memory and output (text/jinja/jinja.h). */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <time.h>

#include "base/buf.h"
#include "base/error.h"

typedef struct lks_chat lks_chat;

typedef struct {
    const json_t *messages; /* an array of objects; their null fields are left out */
    const json_t *kwargs;   /* an object of more variables (chat_template_kwargs), or NULL */
    bool add_generation_prompt;
    bool continue_final_message; /* the text ends with the last message's content */
    struct tm now;               /* what strftime_now formats */
    bool *used_date;             /* unless NULL, is told whether the template called that */
} lks_chat_request;

/* The template is `override` (a file's name or the template itself) unless that is NULL, else the
 * folder's chat_template.jinja, else the one in its tokenizer_config.json or chat_template.json.
 * harmony.jinja stands in for gpt-oss's. LKS_ENOTFOUND means that there is none. The caller owns
 * *out, which is NULL on failure. */
lks_status lks_chat_load(const char *folder, const char *override, lks_chat **out, lks_error *err);

/* The same for the template named "tool_use", which some checkpoints keep for chats with tools. */
lks_status lks_chat_load_for_tools(const char *folder, lks_chat **out, lks_error *err);

/* Accepts NULL. */
void lks_chat_destroy(lks_chat *chat);

/* Gives the variables that a request's kwargs start from, before the chat is shared. As in vLLM, a
 * request's null or "auto" leaves such a default in force. `kwargs` is copied. */
lks_status lks_chat_set_defaults(lks_chat *chat, const json_t *kwargs, lks_error *err);

/* The template as it was read, which the chat owns. */
const char *lks_chat_source(const lks_chat *chat, size_t *size);

/* Whether the template's code has this word: as a name or a string, which is how it would read a
 * variable or a field, or as a string alone. */
bool lks_chat_has_field(const lks_chat *chat, const char *name);
bool lks_chat_has_string(const lks_chat *chat, const char *string);

/* For a fingerprint: a hash of the template and of the variables that it starts with. */
uint64_t lks_chat_identity(const lks_chat *chat);

/* Appends the prompt to *text, which a failure leaves as it was. Encode it without special
 * tokens: the template writes them. The request's JSON is only read. LKS_EINVAL carries the message
 * of the template's raise_exception, or says what failed on which line; LKS_EFULL names a limit,
 * and LKS_EUNSUPPORTED a part of Jinja. All are the request's failure alone. */
lks_status lks_chat_render(const lks_chat *chat, const lks_chat_request *request, lks_buf *text,
                           lks_error *err);
