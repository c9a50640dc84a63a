/* All that the coordinator needs from a model's folder. It holds no weights.
 * Immutable once the tokenizer is loaded: any number of threads may then read it. */
#pragma once

#include "coordinator/runtime/draft.h"
#include "coordinator/runtime/launcher.h"
#include "coordinator/runtime/options.h"
#include "model/identity.h"
#include "text/chat.h"
#include "text/grammar/grammar.h"
#include "text/grammar/schema.h"
#include "text/reply_format.h"
#include "text/tokenizer.h"

enum { LKS_DATE_SIZE = sizeof "2025-01-31" };

/* What a grammar holds of calls that a request neither forces nor marks as strict. */
typedef enum { LKS_STRICT_AUTO, LKS_STRICT_FUNCTION, LKS_STRICT_PARAMETER } lks_strict_level;

typedef struct {
    char *dir;
    char *tokenizer_dir; /* NULL if it is skipped; it has the chat template too */
    lks_config config;
    lks_dtype dtype;          /* of activations and the KV cache */
    lks_identity *identity;   /* of the weights, worked out while the workers load them */
    bool tokenizer_pending;   /* lks_model_files_load_tokenizer has work to do */
    bool tokenizer_optional;  /* a folder without one is no error */
    lks_tokenizer *tokenizer; /* NULL if skipped */
    int32_t vocab;            /* the model's rows, less any padding past the tokenizer's end */
    bool processed_logprobs;  /* every request's default */
    int32_t max_logprobs;     /* for messages: see lks_max_logprobs */
    int32_t n_eos;
    int32_t eos[LKS_MAX_EOS_IDS + 3]; /* of the configs, the tokenizer and the reply format */
    lks_grammar_compiler *grammars;   /* NULL without the tokenizer */
    lks_schema_options schema_defaults;

    lks_chat *chat;       /* NULL if there is no template that can be used */
    lks_error chat_error; /* then, why */
    lks_chat *tool_chat;  /* a second template, for chats with tools; or NULL */
    struct tm chat_date;  /* what the template sees, if tm_mday is set */

    lks_reply_format reply_format;
    lks_strict_level tool_strict_level;
    bool hide_unusable_tools; /* from the template, under a tool_choice of "none" */

    lks_speculation speculation; /* for the fingerprint */
    lks_draft draft;
} lks_model_files;

/* Checks what it can of the flags without the model. */
lks_status lks_model_files_check(const lks_options *options, lks_error *err);

/* Downloads the model and its draft if need be, and checks their configs and weights. Close *out
 * even on failure. */
lks_status lks_model_files_open(const lks_options *options, const lks_launcher *launcher,
                                lks_model_files *out, lks_error *err);

/* The folder that --tokenizer names, downloaded if need be. The caller frees *dir. */
lks_status lks_model_files_find_tokenizer(const lks_options *options, char **dir, lks_error *err);

/* Apart from lks_model_files_open, so that it can run while the workers start. Loads it only once.
 */
lks_status lks_model_files_load_tokenizer(lks_model_files *model, lks_error *err);

/* Appends all that a request's result depends on here but the target's weights, for a fingerprint.
 * Needs the tokenizer to be loaded. It may wait for a draft's hash, so only one thread may call it.
 */
void lks_model_files_describe(const lks_model_files *model, lks_buf *facts);

/* The date that a template sees: the one that is set, or else today's. The time is always midnight,
 * so that the date is all that a prompt can take from the clock. */
struct tm lks_model_files_date(const lks_model_files *model);

/* Sets a date such as "2025-01-31", as --chat-template-date does. For the only thread. */
lks_status lks_model_files_set_date(lks_model_files *model, const char *date, lks_error *err);

/* Unless a date is set, sets today's as --chat-template-date would. For the only thread. */
void lks_model_files_pin_date(lks_model_files *model);

/* The template for a chat with or without tools. */
static inline const lks_chat *lks_model_files_chat(const lks_model_files *model, bool tools)
{
    return tools && model->tool_chat ? model->tool_chat : model->chat;
}

/* The context without --max-model-len, before any lack of memory lowers it. */
int32_t lks_model_files_context(const lks_model_files *model);

bool lks_model_files_is_eos(const lks_model_files *model, int32_t token);

void lks_model_files_close(lks_model_files *model);
