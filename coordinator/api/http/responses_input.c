/* Turns the items of a response's input into messages. */
#include <stdio.h>

#include "coordinator/api/http/responses.h"
#include "text/files.h"

static lks_status text_of_part(const json_t *part, lks_text *out, lks_error *err)
{
    static const char *const types[] = {"input_text",     "output_text",  "text",
                                        "reasoning_text", "summary_text", NULL};
    const char *type = json_string_value(json_object_get(part, "type"));

    if (lks_field_is(part, "type", "refusal"))
        return lks_member_text(part, "refusal", out, err);
    if (!type || !lks_is_listed(type, types))
        return lks_refuse_type(part, "only text can go here", err);
    return lks_member_text(part, "text", out, err);
}

/* Appends a member that is a string or a list of parts. */
static lks_status join_parts(const json_t *item, const char *name, lks_buf *out, lks_error *err)
{
    const json_t *parts = json_object_get(item, name);
    lks_text text = lks_field_text(parts);

    if (text.data)
        lks_join_line(out, text);
    else if (!json_is_array(parts))
        return lks_wrong_value(name, "a string or a list of parts", parts ? parts : json_null(),
                               err);
    for (size_t i = 0; i < json_array_size(parts); i++) {
        if (text_of_part(json_array_get(parts, i), &text, err) != LKS_OK)
            return lks_error_wrap(err, "%s[%zu]", name, i);
        lks_join_line(out, text);
    }
    return LKS_OK;
}

/* Each function for an item gets an empty buffer to work in. */
typedef lks_status item_reader(lks_translation *t, const json_t *item, lks_buf *text,
                               lks_error *err);

/* A reply that has text and no calls is over. */
static void end_finished_reply(lks_translation *t)
{
    if (t->content.size > 0 && !t->calls)
        lks_translation_end_message(t);
}

/* System text in a row is one message, as most templates take only one. So are the reasoning, text
 * and calls of one reply. */
static lks_status add_message(lks_translation *t, const json_t *item, lks_buf *text, lks_error *err)
{
    const json_t *given = json_object_get(item, "role");
    const bool is_system =
        lks_field_is(item, "role", "system") || lks_field_is(item, "role", "developer");
    const bool is_reply = lks_field_is(item, "role", "assistant");

    if (!is_system && !is_reply && !lks_field_is(item, "role", "user"))
        return lks_wrong_value("role", "user, assistant, system or developer",
                               given ? given : json_null(), err);
    LKS_TRY(join_parts(item, "content", text, err));
    if (is_reply)
        end_finished_reply(t);
    else if (!is_system)
        lks_translation_end_message(t);
    lks_translation_add_text(t,
                             is_system  ? "system"
                             : is_reply ? "assistant"
                                        : "user",
                             lks_buf_text(text));
    return LKS_OK;
}

/* Only OpenAI can read its encrypted_content. */
static lks_status add_reasoning(lks_translation *t, const json_t *item, lks_buf *text,
                                lks_error *err)
{
    if (lks_is_given(json_object_get(item, "content")))
        LKS_TRY(join_parts(item, "content", text, err));
    if (text->size == 0 && lks_is_given(json_object_get(item, "summary")))
        LKS_TRY(join_parts(item, "summary", text, err));
    end_finished_reply(t);
    lks_translation_add_reasoning(t, lks_buf_text(text));
    return LKS_OK;
}

static lks_status add_call(lks_translation *t, const json_t *item, lks_buf *name, lks_error *err)
{
    const bool is_custom = lks_field_is(item, "type", "custom_tool_call");
    lks_text id, given;

    LKS_TRY(lks_member_text(item, "call_id", &id, err));
    LKS_TRY(lks_member_text(item, is_custom ? "input" : "arguments", &given, err));
    LKS_TRY(lks_responses_tool_name(item, json_object_get(item, "namespace"), name, err));

    json_t *arguments = is_custom ? json_pack("{sO}", "input", json_object_get(item, "input"))
                                  : json_incref(json_object_get(item, "arguments"));

    lks_translation_add_call(t, id, lks_buf_text(name), arguments);
    json_decref(arguments);
    return LKS_OK;
}

static lks_status add_output(lks_translation *t, const json_t *item, lks_buf *text, lks_error *err)
{
    json_t *id = json_object_get(item, "call_id");

    LKS_TRY(join_parts(item, "output", text, err));
    lks_translation_add_result(t, json_is_string(id) ? id : NULL, lks_buf_text(text));
    return LKS_OK;
}

static lks_status add_item(lks_translation *t, const json_t *item, lks_buf *text, lks_error *err)
{
    static const struct {
        const char *type;
        item_reader *read;
    } kinds[] = {{"message", add_message},       {"reasoning", add_reasoning},
                 {"function_call", add_call},    {"function_call_output", add_output},
                 {"custom_tool_call", add_call}, {"custom_tool_call_output", add_output}};
    const bool has_type = lks_is_given(json_object_get(item, "type"));

    if (!has_type && json_object_get(item, "role"))
        return add_message(t, item, text, err);
    for (size_t i = 0; i < LKS_COUNT(kinds); i++)
        if (lks_field_is(item, "type", kinds[i].type))
            return kinds[i].read(t, item, text, err);
    if (has_type ? lks_field_is(item, "type", "item_reference") : !!json_object_get(item, "id"))
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "this server stores no items, so send the item itself; most clients do "
                        "if store is false");
    return lks_refuse_type(item, "send messages, reasoning, and calls with their outputs", err);
}

lks_status lks_responses_read_instructions(lks_translation *t, json_t *text, lks_error *err)
{
    if (!json_is_string(text))
        return lks_wrong_value("instructions", "a string", text, err);
    snprintf(t->place, sizeof t->place, "instructions");
    lks_translation_add_text(t, "system", lks_field_text(text));
    return LKS_OK;
}

lks_status lks_responses_read_input(lks_translation *t, json_t *input, lks_error *err)
{
    lks_status rc = LKS_OK;
    lks_buf text = {0};

    snprintf(t->place, sizeof t->place, "input");
    if (json_is_string(input))
        lks_translation_add_text(t, "user", lks_field_text(input));
    else if (!json_is_array(input))
        return lks_wrong_value("input", "a string or a list of items", input, err);
    for (size_t i = 0; i < json_array_size(input) && rc == LKS_OK; i++) {
        lks_translation_at(t, "input", i);
        lks_buf_truncate(&text, 0);
        if (add_item(t, json_array_get(input, i), &text, err) != LKS_OK)
            rc = lks_error_wrap(err, "%s", t->place);
    }
    lks_buf_free(&text);
    return rc;
}
