/* Reads Anthropic's /v1/messages and /v1/messages/count_tokens. */
#include <stdio.h>

#include "coordinator/api/http/body.h"
#include "coordinator/api/http/routes.h"
#include "coordinator/api/http/translation.h"
#include "text/files.h"

/* Claude Code starts its system prompt with this and a hash that changes with each request, which
 * would keep the rest out of the prefix cache. */
#define BILLING_HEADER "x-anthropic-billing-header"

#define STATELESS "this server keeps no conversation, so send all of its messages"

static lks_status text_of_block(const json_t *block, lks_text *out, lks_error *err)
{
    if (!lks_field_is(block, "type", "text"))
        return lks_refuse_type(block, "only text can go here", err);
    return lks_member_text(block, "text", out, err);
}

static void add_text(lks_translation *t, const char *role, lks_text text)
{
    if (strcmp(role, "system") == 0 && lks_text_starts_with(text, lks_text_of(BILLING_HEADER)))
        text = lks_text_slice(
            text, LKS_MIN(lks_text_find(text, 0, lks_text_of("\n")) + 1, text.size), text.size);
    lks_translation_add_text(t, role, text);
}

static lks_status join_result(const json_t *content, lks_buf *out, lks_error *err)
{
    lks_text text = lks_field_text(content);

    if (text.data)
        lks_join_line(out, text);
    else if (lks_is_given(content) && !json_is_array(content))
        return lks_wrong_value("content", "a string or a list of blocks", content, err);
    for (size_t i = 0; i < json_array_size(content); i++) {
        if (text_of_block(json_array_get(content, i), &text, err) != LKS_OK)
            return lks_error_wrap(err, "content[%zu]", i);
        lks_join_line(out, text);
    }
    return LKS_OK;
}

static lks_status add_tool_result(lks_translation *t, const json_t *block, lks_error *err)
{
    lks_buf text = {0};
    lks_text id;

    LKS_TRY(lks_member_text(block, "tool_use_id", &id, err));
    if (lks_field_flag(block, "is_error", false)) /* No template has a place for the flag. */
        lks_buf_puts(&text, "Error:");

    const lks_status rc = join_result(json_object_get(block, "content"), &text, err);

    lks_translation_add_result(t, json_object_get(block, "tool_use_id"), lks_buf_text(&text));
    lks_buf_free(&text);
    return rc;
}

static lks_status add_tool_use(lks_translation *t, const json_t *block, lks_error *err)
{
    json_t *input = json_object_get(block, "input");
    lks_text id, name;

    LKS_TRY(lks_member_text(block, "id", &id, err));
    LKS_TRY(lks_member_text(block, "name", &name, err));
    if (!json_is_object(input))
        return lks_wrong_value("input", "an object", input ? input : json_null(), err);
    lks_translation_add_call(t, id, name, input);
    return LKS_OK;
}

static lks_status add_block(lks_translation *t, const char *role, const json_t *block,
                            lks_error *err)
{
    const bool is_reply = strcmp(role, "assistant") == 0, is_user = strcmp(role, "user") == 0;
    lks_text text;

    if (is_user && lks_field_is(block, "type", "tool_result"))
        return add_tool_result(t, block, err);
    if (is_reply && lks_field_is(block, "type", "tool_use"))
        return add_tool_use(t, block, err);
    if (is_reply && lks_field_is(block, "type", "redacted_thinking"))
        return LKS_OK; /* Only Anthropic can read it. */
    if (is_reply && lks_field_is(block, "type", "thinking")) {
        LKS_TRY(lks_member_text(block, "thinking", &text, err));
        lks_translation_add_reasoning(t, text);
        return LKS_OK;
    }
    if (!lks_field_is(block, "type", "text"))
        return lks_refuse_type(block,
                               is_user    ? "a user's blocks are text and tool_result"
                               : is_reply ? "an assistant's blocks are text, thinking and tool_use"
                                          : "a system's blocks are text",
                               err);
    LKS_TRY(lks_member_text(block, "text", &text, err));
    add_text(t, role, text);
    return LKS_OK;
}

static lks_status add_content(lks_translation *t, const char *role, const char *name,
                              const json_t *content, lks_error *err)
{
    if (json_is_string(content))
        add_text(t, role, lks_field_text(content));
    else if (!json_is_array(content))
        return lks_wrong_value(name, "a string or a list of blocks",
                               content ? content : json_null(), err);
    for (size_t i = 0; i < json_array_size(content); i++)
        if (add_block(t, role, json_array_get(content, i), err) != LKS_OK)
            return lks_error_wrap(err, "%s[%zu]", name, i);
    return LKS_OK;
}

static lks_status read_system(lks_translation *t, json_t *system, lks_error *err)
{
    snprintf(t->place, sizeof t->place, "system");
    return add_content(t, "system", "system", system, err);
}

static lks_status add_message(lks_translation *t, const json_t *message, lks_error *err)
{
    static const char *const roles[] = {"user", "assistant", "system"};
    const json_t *role = json_object_get(message, "role");

    for (size_t i = 0; i < LKS_COUNT(roles); i++)
        if (lks_field_is(message, "role", roles[i]))
            return add_content(t, roles[i], "content", json_object_get(message, "content"), err);
    return lks_wrong_value("role", "user, assistant or system", role ? role : json_null(), err);
}

/* As at Anthropic, messages in a row with one role are one, and the reply goes on from a last one
 * that is the assistant's. */
static lks_status read_messages(lks_translation *t, json_t *messages, lks_error *err)
{
    if (json_array_size(messages) == 0)
        return lks_wrong_value("messages", "a list of at least one message", messages, err);
    for (size_t i = 0; i < json_array_size(messages); i++) {
        lks_translation_at(t, "messages", i);
        if (add_message(t, json_array_get(messages, i), err) != LKS_OK)
            return lks_error_wrap(err, "%s", t->place);
    }
    if (t->role && strcmp(t->role, "assistant") == 0 && t->content.size > 0 && !t->calls)
        json_object_update_missing_new(t->chat, json_pack("{sb sb}", "continue_final_message", true,
                                                          "add_generation_prompt", false));
    return LKS_OK;
}

static lks_status add_tool(lks_translation *t, const json_t *tool, lks_error *err)
{
    json_t *schema = json_object_get(tool, "input_schema");
    lks_text name;

    if (lks_is_given(json_object_get(tool, "type")) && !lks_field_is(tool, "type", "custom"))
        return lks_refuse_type(tool, "give the tool an input_schema, and no type", err);
    LKS_TRY(lks_member_text(tool, "name", &name, err));
    if (!json_is_object(schema))
        return lks_wrong_value("input_schema", "an object", schema ? schema : json_null(), err);
    return lks_translation_add_tool(t, name, json_object_get(tool, "description"), schema,
                                    json_object_get(tool, "strict"), err);
}

static lks_status read_tools(lks_translation *t, json_t *tools, lks_error *err)
{
    if (!json_is_array(tools))
        return lks_wrong_value("tools", "a list", tools, err);
    for (size_t i = 0; i < json_array_size(tools); i++) {
        lks_translation_at(t, "tools", i);
        if (add_tool(t, json_array_get(tools, i), err) != LKS_OK)
            return lks_error_wrap(err, "%s", t->place);
    }
    return LKS_OK;
}

static lks_status choose_tool(lks_translation *t, const json_t *choice, lks_error *err)
{
    bool one_call = false;
    lks_text name;

    LKS_TRY(lks_body_boolean(choice, "disable_parallel_tool_use", &one_call, err));
    if (one_call)
        json_object_set(t->chat, "parallel_tool_calls", json_false());
    if (lks_field_is(choice, "type", "tool")) {
        LKS_TRY(lks_member_text(choice, "name", &name, err));
        lks_translation_choose_tool(t, name);
    } else if (lks_field_is(choice, "type", "any")) {
        json_object_set_new(t->chat, "tool_choice", json_string("required"));
    } else if (lks_field_is(choice, "type", "auto") || lks_field_is(choice, "type", "none")) {
        json_object_set(t->chat, "tool_choice", json_object_get(choice, "type"));
    } else {
        return lks_refuse_type(choice, "use auto, any, tool or none", err);
    }
    return LKS_OK;
}

static lks_status read_tool_choice(lks_translation *t, json_t *choice, lks_error *err)
{
    static const char *const known[] = {"type", "name", "disable_parallel_tool_use", NULL};

    LKS_TRY(lks_check_object("tool_choice", choice, known, err));
    return choose_tool(t, choice, err) == LKS_OK ? LKS_OK : lks_error_wrap(err, "tool_choice");
}

static lks_status read_output_format(lks_translation *t, json_t *format, lks_error *err)
{
    static const char *const known[] = {"type", "schema", NULL};
    json_t *schema = json_object_get(format, "schema");

    LKS_TRY(lks_check_object("format", format, known, err));
    if (!lks_field_is(format, "type", "json_schema") || !lks_is_given(schema))
        return lks_wrong_value("format", "{\"type\": \"json_schema\", \"schema\": SCHEMA}", format,
                               err);
    json_object_set_new(t->chat, "response_format",
                        json_pack("{ss s{ss sO}}", "type", "json_schema", "json_schema", "name",
                                  "output", "schema", schema));
    return LKS_OK;
}

static lks_status read_output_config(lks_translation *t, json_t *config, lks_error *err)
{
    static const char *const known[] = {"effort", "format", "task_budget", NULL};
    json_t *format = json_object_get(config, "format");

    LKS_TRY(lks_check_object("output_config", config, known, err));
    lks_translation_move(t, "output_config", "effort", "reasoning_effort");
    if (lks_is_given(format) && read_output_format(t, format, err) != LKS_OK)
        return lks_error_wrap(err, "output_config");
    return LKS_OK;
}

/* The client's own chat_template_kwargs win. */
static void set_thinking(lks_translation *t, bool thinks)
{
    json_t *given = json_object_get(t->chat, "chat_template_kwargs");
    json_t *own = json_pack("{sb}", "enable_thinking", thinks);

    if (!lks_is_given(given) || json_object_update(own, given) == 0)
        json_object_set(t->chat, "chat_template_kwargs", own);
    /* Some models reason whatever they are told, and a client that has not asked for it expects
     * the first block to be the answer. */
    if (json_is_false(json_object_get(own, "enable_thinking")))
        json_object_update_missing_new(t->chat, json_pack("{sb}", "include_reasoning", false));
    json_decref(own);
}

static lks_status read_thinking(lks_translation *t, json_t *thinking, lks_error *err)
{
    static const char *const known[] = {"type", "budget_tokens", "display", NULL};
    static const char *const on[] = {"enabled", "adaptive", NULL};
    static const char *const off[] = {"disabled", "between_tools", NULL};
    const char *type = json_string_value(json_object_get(thinking, "type"));

    LKS_TRY(lks_check_object("thinking", thinking, known, err));
    if (!type || (!lks_is_listed(type, on) && !lks_is_listed(type, off))) {
        lks_refuse_type(thinking, "use enabled, adaptive or disabled", err);
        return lks_error_wrap(err, "thinking");
    }
    set_thinking(t, lks_is_listed(type, on));
    lks_translation_move(t, "thinking", "budget_tokens", "thinking_token_budget");
    return LKS_OK;
}

/* Some templates have no enable_thinking, and turn reasoning off by the effort "none". */
static void switch_by_effort(lks_translation *t)
{
    const lks_chat *template =
        lks_model_files_chat(t->model, json_object_get(t->chat, "tools") != NULL);
    const json_t *thinks =
        json_object_get(json_object_get(t->chat, "chat_template_kwargs"), "enable_thinking");

    if (!template || !json_is_boolean(thinks) || lks_chat_has_field(template, "enable_thinking") ||
        !lks_chat_has_field(template, "reasoning_effort") || !lks_chat_has_string(template, "none"))
        return;
    if (json_is_false(thinks) || !lks_is_given(json_object_get(t->chat, "reasoning_effort")))
        json_object_set_new(
            t->chat, "reasoning_effort",
            json_string(json_is_true(thinks) ? lks_nearest_effort(template, "medium") : "none"));
}

/* As at Anthropic, a model does not think unless it is asked to. */
static void finish(lks_translation *t)
{
    if (!lks_is_given(json_object_get(t->body, "thinking")) &&
        !lks_is_given(json_object_get(t->chat, "reasoning_effort")))
        set_thinking(t, false);
    switch_by_effort(t);
}

static const lks_field_rule rules[] = {
    {"container", .refusal = "this server runs no code"},
    {"mcp_servers", .refusal = "this server calls no other, so list the tools in tools"},
    {"compaction", .refusal = STATELESS},
    {"thread", .refusal = STATELESS},
    {"system", .translate = read_system},
    {"messages", .translate = read_messages},
    {"tools", .translate = read_tools},
    {"tool_choice", .translate = read_tool_choice},
    {"stop_sequences", .becomes = "stop"},
    {"output_format", "response_format", .translate = read_output_format},
    {"output_config", "response_format", .translate = read_output_config},
    {"thinking", .translate = read_thinking},
    {.name = "cache_control"},
    {.name = "context_management"},
    {.name = "diagnostics"},
    {.name = "inference_geo"},
    {.name = "speed"},
};

static const lks_translator api = {rules, LKS_COUNT(rules), "messages", finish};

lks_status lks_route_read_anthropic(lks_exchange *x, json_t *body, lks_error *err)
{
    return lks_translate(&api, x, body, err);
}

lks_status lks_route_count_anthropic(lks_exchange *x, json_t *body, lks_error *err)
{
    size_t count;

    LKS_TRY(lks_translate_count(&api, x, body, &count, err));
    lks_buf_printf(&x->text, "{\"input_tokens\":%zu}", count);
    return LKS_OK;
}
