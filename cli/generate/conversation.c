#include "cli/generate/conversation.h"

#include <string.h>

lks_status lks_conversation_check(const lks_model_files *model, const char *system_prompt,
                                  lks_error *err)
{
    json_t *messages = lks_conversation_start(system_prompt);
    const bool valid = !system_prompt || json_array_size(messages) > 0;

    json_decref(messages);
    if (!valid)
        return lks_fail(err, LKS_EINVAL, "--system-prompt is not valid UTF-8");
    if (!model->chat)
        return lks_fail(err, LKS_EINVAL, "cannot chat: %s", model->chat_error.message);
    return LKS_OK;
}

json_t *lks_conversation_start(const char *system_prompt)
{
    json_t *messages = json_array();

    if (system_prompt)
        lks_conversation_add(messages, "system", system_prompt, strlen(system_prompt));
    return messages;
}

void lks_conversation_lead(json_t *messages, const char *system_prompt)
{
    const char *role = json_string_value(json_object_get(json_array_get(messages, 0), "role"));

    if (system_prompt && role && strcmp(role, "system") != 0 && strcmp(role, "developer") != 0)
        json_array_insert_new(messages, 0,
                              json_pack("{ss ss}", "role", "system", "content", system_prompt));
}

bool lks_conversation_add(json_t *messages, const char *role, const char *text, size_t size)
{
    json_t *message = json_pack("{ss ss%}", "role", role, "content", size ? text : "", size);

    return json_array_append_new(messages, message) == 0;
}
