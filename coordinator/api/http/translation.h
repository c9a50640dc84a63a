/* Turns another API's request into the body of a chat completion, which is then read like any
 * other. A field that the API's table does not name goes through as it is. Safe off the loop. */
#pragma once

#include "coordinator/api/http/generation.h"

typedef struct {
    json_t *body; /* the client's; borrowed */
    json_t *chat; /* what it becomes */
    lks_generation *generation;
    const lks_model_files *model;

    json_t *message_origins; /* like the generation's `origins`, but too many to keep */
    char place[64];          /* of what is being added, such as "input[4]" */

    /* The message being gathered. There is none if `role` is NULL. */
    const char *role;
    lks_buf content, reasoning;
    json_t *calls;
} lks_translation;

/* One of an API's own fields. With only a name, it is a label or a hint, and is dropped. */
typedef struct {
    const char *name;
    const char *becomes; /* the chat's field, which gets its value unless there is a function */
    lks_status (*translate)(lks_translation *t, json_t *value, lks_error *err);
    const char *refusal; /* why it must be false, zero or empty */
} lks_field_rule;

typedef struct {
    const lks_field_rule *rules; /* in the order that they apply */
    size_t n_rules;
    const char *input;                  /* the field that has the messages */
    void (*finish)(lks_translation *t); /* after the rules; may be NULL */
} lks_translator;

/* Attaches a generation to the exchange, and reads the body into its completion. */
lks_status lks_translate(const lks_translator *api, lks_exchange *exchange, json_t *body,
                         lks_error *err);

/* Only counts the prompt's tokens, which may be more than the context holds. */
lks_status lks_translate_count(const lks_translator *api, lks_exchange *exchange, json_t *body,
                               size_t *n_tokens, lks_error *err);

/* Each adds to the message being gathered, after starting one if that has another role. Texts are
 * joined by newlines. `role` is static. System text that follows any other message becomes a
 * developer's, which is moved to the front for a template that needs it there. */
void lks_translation_add_text(lks_translation *t, const char *role, lks_text text);
void lks_translation_add_reasoning(lks_translation *t, lks_text text);
void lks_translation_add_call(lks_translation *t, lks_text id, lks_text name, json_t *arguments);

/* A tool's result, which is a message of its own. */
void lks_translation_add_result(lks_translation *t, json_t *call_id, lks_text text);

void lks_translation_end_message(lks_translation *t);

/* Offers a function to the model. `description`, `parameters` and `strict` may be NULL. */
lks_status lks_translation_add_tool(lks_translation *t, lks_text name, json_t *description,
                                    json_t *parameters, json_t *strict, lks_error *err);

/* Withdraws the functions whose names are not keys of the object `names`. */
void lks_translation_keep_tools(lks_translation *t, const json_t *names);

/* Makes the model call this one. */
void lks_translation_choose_tool(lks_translation *t, lks_text name);

/* Makes a member of one of the body's fields, if it is given, a field of the chat. */
void lks_translation_move(lks_translation *t, const char *field, const char *member,
                          const char *becomes);

/* Sets `place`. */
void lks_translation_at(lks_translation *t, const char *list, size_t index);

/* A member that must be a string. */
lks_status lks_member_text(const json_t *object, const char *name, lks_text *out, lks_error *err);

/* Checks a field that must be an object, with the rule for unknown fields. `known` ends with NULL.
 */
lks_status lks_check_object(const char *name, json_t *value, const char *const *known,
                            lks_error *err);

/* Fails for an object whose "type" is missing or cannot be served. `instead` says what can. */
lks_status lks_refuse_type(const json_t *object, const char *instead, lks_error *err);

/* Appends `piece`, after a newline unless either is empty. */
void lks_join_line(lks_buf *text, lks_text piece);
