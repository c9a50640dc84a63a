/* The messages of a chat that is typed, as a JSON array that lks_request_set_messages takes. */
#pragma once

#include <jansson.h>

#include "coordinator/runtime/model_files.h"

/* Whether the model can chat, and `system_prompt`, which may be NULL, is text. */
lks_status lks_conversation_check(const lks_model_files *model, const char *system_prompt,
                                  lks_error *err);

/* It holds the checked `system_prompt`, if there is one. The caller owns it. */
json_t *lks_conversation_start(const char *system_prompt);

/* Puts the checked `system_prompt` before a request's own messages, unless it is NULL or they start
 * with one. Anything that is no list of messages stays as it is. */
void lks_conversation_lead(json_t *messages, const char *system_prompt);

/* False, and nothing is added, unless the text is UTF-8. */
bool lks_conversation_add(json_t *messages, const char *role, const char *text, size_t size);
