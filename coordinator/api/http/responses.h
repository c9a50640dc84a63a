/* Between the files that read /v1/responses. Each is a lks_field_rule's function. */
#pragma once

#include "coordinator/api/http/translation.h"

lks_status lks_responses_read_instructions(lks_translation *t, json_t *text, lks_error *err);
lks_status lks_responses_read_input(lks_translation *t, json_t *input, lks_error *err);
lks_status lks_responses_read_tools(lks_translation *t, json_t *tools, lks_error *err);
lks_status lks_responses_read_tool_choice(lks_translation *t, json_t *choice, lks_error *err);

/* The name by which the model knows a tool that is in the namespace `space`, which may be NULL.
 * It reads the object's "name". The caller frees *out, even on failure. */
lks_status lks_responses_tool_name(const json_t *object, const json_t *space, lks_buf *out,
                                   lks_error *err);

/* Whether the model is offered a tool of this type. The others are run by OpenAI, or known only to
 * its models. They are refused, or left out if Codex sent them. */
bool lks_responses_is_offered(const json_t *tool);
