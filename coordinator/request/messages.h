/* Turns the messages of OpenAI's chat API into a prompt, by way of the chat template. Text that
 * would not reach the prompt is an error. */
#pragma once

#include <jansson.h>

#include "text/chat.h"

/* Refuses a misspelt field, unless the template reads it. */
lks_status lks_messages_check_fields(const lks_chat *chat, const json_t *messages, lks_error *err);

/* In the copy each content is one string, and each tool call's arguments are an object. What a
 * text model cannot take, such as an image, is refused by name. The caller owns *out, which is
 * NULL on failure. */
lks_status lks_messages_prepare(const json_t *messages, json_t **out, lks_error *err);

/* Renders a request of prepared messages into *text, which the caller frees even on failure. Their
 * developer role is changed to system, unless the template names it and takes them as they are. */
lks_status lks_messages_render(const lks_chat *chat, const lks_chat_request *request, lks_buf *text,
                               lks_error *err);
