/* The part of translation.h that builds the chat's messages and tools. */
#include <stdio.h>

#include "coordinator/api/http/translation.h"

void lks_translation_at(lks_translation *t, const char *list, size_t index)
{
    snprintf(t->place, sizeof t->place, "%s[%zu]", list, index);
}

void lks_join_line(lks_buf *text, lks_text piece)
{
    if (text->size > 0 && piece.size > 0)
        lks_buf_putc(text, '\n');
    lks_buf_add(text, piece.data, piece.size);
}

/* Notes where the next item of one of the chat's lists comes from. */
static void note_origin(const lks_translation *t, json_t *origins, const char *list)
{
    char *place = lks_format("%s[%zu]", list, json_array_size(json_object_get(t->chat, list)));

    json_object_set_new(origins, place, json_string(t->place));
    free(place);
}

static void add_message(lks_translation *t, json_t *message)
{
    json_array_append_new(json_object_get(t->chat, "messages"), message);
}

void lks_translation_end_message(lks_translation *t)
{
    if (!t->role)
        return;

    const bool is_late = json_array_size(json_object_get(t->chat, "messages")) > 0;
    const char *role = is_late && strcmp(t->role, "system") == 0 ? "developer" : t->role;
    json_t *reasoning =
        t->reasoning.size > 0 ? json_stringn(t->reasoning.data, t->reasoning.size) : NULL;

    add_message(t, json_pack("{ss ss% so* so*}", "role", role, "content",
                             lks_buf_text(&t->content).data, t->content.size, "reasoning",
                             reasoning, "tool_calls", t->calls));
    t->role = NULL;
    t->calls = NULL;
    lks_buf_free(&t->content);
    lks_buf_free(&t->reasoning);
}

static void speak_as(lks_translation *t, const char *role)
{
    if (t->role && strcmp(t->role, role) == 0)
        return;
    lks_translation_end_message(t);
    note_origin(t, t->message_origins, "messages");
    t->role = role;
}

void lks_translation_add_text(lks_translation *t, const char *role, lks_text text)
{
    /* An empty system message would take the place of the template's own. */
    if (text.size == 0 && strcmp(role, "system") == 0)
        return;
    speak_as(t, role);
    lks_join_line(&t->content, text);
}

void lks_translation_add_reasoning(lks_translation *t, lks_text text)
{
    if (text.size == 0)
        return;
    speak_as(t, "assistant");
    lks_join_line(&t->reasoning, text);
}

void lks_translation_add_call(lks_translation *t, lks_text id, lks_text name, json_t *arguments)
{
    speak_as(t, "assistant");
    if (!t->calls)
        t->calls = json_array();
    json_array_append_new(t->calls, json_pack("{ss% ss s{ss% sO}}", "id", id.data, id.size, "type",
                                              "function", "function", "name", name.data, name.size,
                                              "arguments", arguments));
}

void lks_translation_add_result(lks_translation *t, json_t *call_id, lks_text text)
{
    lks_translation_end_message(t);
    note_origin(t, t->message_origins, "messages");
    add_message(t, json_pack("{ss sO* ss%}", "role", "tool", "tool_call_id", call_id, "content",
                             text.data, text.size));
}

static json_t *if_given(json_t *value)
{
    return lks_is_given(value) ? value : NULL;
}

lks_status lks_translation_add_tool(lks_translation *t, lks_text name, json_t *description,
                                    json_t *parameters, json_t *strict, lks_error *err)
{
    /* Now, and not when the chat is read, because a tool grows in translation. */
    if (json_array_size(json_object_get(t->chat, "tools")) == LKS_MAX_TOOLS)
        return lks_fail(err, LKS_EINVAL, "there are more tools than the limit of %d",
                        LKS_MAX_TOOLS);
    if (!json_object_get(t->chat, "tools"))
        json_object_set_new(t->chat, "tools", json_array());
    note_origin(t, t->generation->origins, "tools");
    json_array_append_new(json_object_get(t->chat, "tools"),
                          json_pack("{ss s{ss% sO* sO* sO*}}", "type", "function", "function",
                                    "name", name.data, name.size, "description",
                                    if_given(description), "parameters", if_given(parameters),
                                    "strict", if_given(strict)));
    return LKS_OK;
}

void lks_translation_keep_tools(lks_translation *t, const json_t *names)
{
    const json_t *all = json_object_get(t->chat, "tools");
    json_t *kept = json_array(), *origins = t->generation->origins;

    for (size_t i = 0; i < json_array_size(all); i++) {
        const json_t *function = json_object_get(json_array_get(all, i), "function");
        char before[32], after[32];

        if (!json_object_get(names, json_string_value(json_object_get(function, "name"))))
            continue;
        snprintf(before, sizeof before, "tools[%zu]", i);
        snprintf(after, sizeof after, "tools[%zu]", json_array_size(kept));
        json_object_set(origins, after, json_object_get(origins, before));
        json_array_append(kept, json_array_get(all, i));
    }
    json_object_set_new(t->chat, "tools", kept);
}

void lks_translation_choose_tool(lks_translation *t, lks_text name)
{
    json_object_set_new(
        t->chat, "tool_choice",
        json_pack("{ss s{ss%}}", "type", "function", "function", "name", name.data, name.size));
}

void lks_translation_move(lks_translation *t, const char *field, const char *member,
                          const char *becomes)
{
    json_t *value = json_object_get(json_object_get(t->body, field), member);

    if (!lks_is_given(value))
        return;
    json_object_set(t->chat, becomes, value);
    json_object_set_new(t->generation->origins, becomes, json_sprintf("%s.%s", field, member));
}
