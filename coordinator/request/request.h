/* One generation request, and its JSON form, which has the fields of vLLM's completions API.
 * docs/requests.md lists them. Safe from any thread, so a long prompt can be read off the loop.
 *
 *     lks_request_init        the model's defaults
 *     lks_request_read        once for each layer of fields: flags, say, and then a batch line
 *     lks_request_set_prompt  or lks_request_set_messages
 *     lks_request_complete
 *     lks_requests_compile    then submit it
 *
 * A failure is LKS_EINVAL, LKS_EUNSUPPORTED or LKS_ECONTEXT, with a message that names the field.
 * The error's `field` has it too, but may be empty if it is the prompt or the messages. */
#pragma once

#include <jansson.h>

#include "coordinator/engine/sampling.h"
#include "coordinator/request/constraint.h"
#include "coordinator/request/tools.h"
#include "coordinator/runtime/model_files.h"
#include "text/detokenizer.h"

/* For json_load*. Never JSON_DECODE_INT_AS_REAL: seeds need all of their bits. */
enum { LKS_REQUEST_JSON_FLAGS = JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES };

enum { LKS_MAX_UNKNOWN_FIELDS = 64 }; /* that one object may have */

/* Null means absent, in every field. */
static inline bool lks_is_given(const json_t *value)
{
    return value && !json_is_null(value);
}

/* Owns all of its arrays. */
typedef struct {
    lks_token_list prompt;
    lks_token_list output_prefix; /* counts toward max_tokens; sampling.output_prefix stays 0 */
    lks_sampling sampling;    /* max_tokens and min_tokens are negative until given or completed */
    int32_t model_max_tokens; /* of the generation config; INT32_MAX if it has none */
    int32_t model_min_tokens, max_logprobs;
    bool max_tokens_is_limit; /* see lks_generation_config */
    int32_t n;
    int64_t priority;
    int32_t api_key; /* which of the server's it came with, from 0; 0 with one key or none */
    bool has_seed;
    LKS_VEC(lks_stop_string) stops;
    bool include_stop_str_in_output, skip_special_tokens;
    int8_t add_special_tokens; /* -1 until it is given: yes for a prompt, and no for a chat */
    bool echo;
    lks_constraint_spec constraint;
    lks_buf echoed; /* the prompt's text, under `echo` */

    int32_t truncate_prompt_tokens;   /* to keep; -1: as many as fit; 0: all */
    bool truncate_right;              /* cut the prompt's end, and not its start */
    size_t added_before, added_after; /* of the prompt's tokens: BOS and the like, around a text */
    const lks_tokenizer *tokenizer;   /* borrowed; or NULL */

    /* For messages. */
    bool add_generation_prompt, continue_final_message;
    json_t *chat_template_kwargs;
    lks_tools tools;
    bool parallel_tool_calls, include_reasoning;
    const char *reasoning_effort;  /* static; or NULL */
    int32_t thinking_token_budget; /* -1: none */

    /* Set with the messages. */
    bool is_chat;
    char chat_date[LKS_DATE_SIZE]; /* the one that the template used, or "" */
    lks_reply_options reply;
} lks_request;

void lks_request_init(lks_request *request, const lks_model_files *model);

/* Removes the stop strings, for a caller that brings its own in place of the model's. */
void lks_request_clear_stops(lks_request *request);

/* Takes the members of a JSON object. Null leaves a field as it is, and a list replaces a list.
 * `others` ends with NULL, and names the members that the caller reads itself. Of the rest, a field
 * of OpenAI's or vLLM's fails if it asks for something, and so does a near miss of a known name.
 * Any other is ignored, and logged the first time. */
lks_status lks_request_read(lks_request *request, json_t *object, const char *const *others,
                            lks_error *err);

/* Only the rule for unknown fields, for a caller that will hand the others on under new names. */
lks_status lks_request_check_names(json_t *object, const char *const *others, lks_error *err);

/* `prompt` is a string or a list of token ids. NULL is reported as missing. */
lks_status lks_request_set_prompt(lks_request *request, const lks_model_files *model,
                                  const json_t *prompt, lks_error *err);

/* Renders a chat with the model's template. NULL is reported as missing. */
lks_status lks_request_set_messages(lks_request *request, const lks_model_files *model,
                                    const json_t *messages, lks_error *err);

/* One of the two above, for an object that has either "prompt" or "messages". */
lks_status lks_request_set_input(lks_request *request, const lks_model_files *model,
                                 const json_t *object, lks_error *err);

/* Truncates the prompt if that was asked for. Fills in a missing seed, and a missing max_tokens
 * with `max_tokens`, the model's or what the context has left, whichever is least. Then checks all
 * of the request. */
lks_status lks_request_complete(lks_request *request, const lks_engine_config *config,
                                int32_t max_tokens, lks_error *err);

/* Makes sampling.constraint of each completed request that needs one. That may take seconds. */
lks_status lks_requests_compile(lks_request *requests, size_t count, const lks_model_files *model,
                                const lks_engine_config *config, lks_error *err);

void lks_request_free(lks_request *request);

/* For a caller that reads fields of its own. The first fails with "NAME must be WANTED, not VALUE".
 * The second appends a list's ids, without checking them against the vocabulary. */
lks_status lks_wrong_value(const char *name, const char *wanted, const json_t *value,
                           lks_error *err);
lks_status lks_read_ids(const char *name, const json_t *list, lks_token_list *ids, lks_error *err);

/* The rule for unknown fields, for an inner object. `known` ends with NULL. */
lks_status lks_check_members(json_t *object, const char *const *known, lks_error *err);

/* Takes 32.0 too, which is how data frames write a column with gaps. */
bool lks_as_integer(const json_t *value, int64_t low, int64_t high, int64_t *out);

/* A request field that `generate` takes as a flag: "max_tokens" is --max-tokens. */
typedef struct {
    const char *name;
    const char *value; /* for the help text, such as "N"; NULL for --NAME and --no-NAME */
    const char *help;
} lks_request_flag;

/* The index-th of them, or false past the last. */
bool lks_request_flag_at(size_t index, lks_request_flag *out);

/* Adds a field to `object` from the text of its flag. See lks_field_setting. */
lks_status lks_request_add_flag(json_t *object, const char *name, const char *text, lks_error *err);

/* Between the files that implement this one. */
bool lks_is_listed(const char *name, const char *const *names);
lks_status lks_request_check_unread(const json_t *object, const char *name,
                                    const char *const *fields, const char *const *others,
                                    int *n_ignored, lks_error *err);
void lks_request_truncate(lks_request *request, int32_t context, int32_t default_tokens);
