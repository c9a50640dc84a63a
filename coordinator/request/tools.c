#include "coordinator/request/tools.h"

#include "coordinator/request/reply/match.h"
#include "coordinator/request/request.h"
#include "text/files.h"

static const char *const efforts[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};

static lks_status check_function(json_t *function, lks_error *err)
{
    static const char *const known[] = {"name", "description", "parameters", "strict", NULL};
    const json_t *name = json_object_get(function, "name");
    const json_t *description = json_object_get(function, "description");
    const json_t *parameters = json_object_get(function, "parameters");
    const json_t *strict = json_object_get(function, "strict");

    LKS_TRY(lks_check_members(function, known, err));
    if (!lks_is_given(name))
        return lks_fail(err, LKS_EINVAL, "name is missing");
    if (!json_is_string(name) || !lks_matches_whole("%n", lks_field_text(name)))
        return lks_wrong_value(
            "name", "1 to 128 bytes without blanks, commas, quotes, backslashes or brackets", name,
            err);
    if (lks_is_given(description) && !json_is_string(description))
        return lks_wrong_value("description", "a string", description, err);
    if (lks_is_given(parameters) && !json_is_object(parameters))
        return lks_wrong_value("parameters", "a JSON schema", parameters, err);
    if (lks_is_given(strict) && !json_is_boolean(strict))
        return lks_wrong_value("strict", "true or false", strict, err);
    return LKS_OK;
}

/* `names` holds those of the tools before it. */
static lks_status check_tool(const json_t *tool, json_t *names, lks_error *err)
{
    const json_t *type = json_object_get(tool, "type");
    json_t *function = json_object_get(tool, "function");
    const char *name = json_string_value(json_object_get(function, "name"));

    if (lks_is_given(type) && !lks_field_is(tool, "type", "function"))
        return lks_wrong_value("type", "\"function\"", type, err);
    if (!json_is_object(function))
        return lks_wrong_value("a tool", "{\"type\": \"function\", \"function\": {\"name\": ...}}",
                               tool, err);
    LKS_TRY(check_function(function, err));
    if (json_object_get(names, name))
        return lks_fail(err, LKS_EINVAL, "an earlier tool is also named '%s'", name);
    json_object_set_new(names, name, json_true());
    return LKS_OK;
}

lks_status lks_read_tools(lks_tools *tools, json_t *value, lks_error *err)
{
    const size_t count = json_array_size(value);
    lks_status rc = LKS_OK;

    if (!json_is_array(value))
        return lks_wrong_value("tools", "a list", value, err);
    if (count > LKS_MAX_TOOLS)
        return lks_fail(err, LKS_EINVAL, "there are %zu tools, and the limit is %d", count,
                        LKS_MAX_TOOLS);

    json_t *names = json_object();

    for (size_t i = 0; i < count && rc == LKS_OK; i++)
        if (check_tool(json_array_get(value, i), names, err) != LKS_OK)
            rc = lks_error_wrap(err, "tools[%zu]", i);
    json_decref(names);
    json_decref(tools->list);
    tools->list = rc == LKS_OK && count > 0 ? json_incref(value) : NULL;
    return rc;
}

lks_status lks_read_tool_choice(lks_tools *tools, json_t *value, lks_error *err)
{
    static const char *const words[] = {
        [LKS_CHOICE_AUTO] = "auto", [LKS_CHOICE_NONE] = "none", [LKS_CHOICE_REQUIRED] = "required"};
    json_t *name = json_object_get(json_object_get(value, "function"), "name");

    for (size_t i = 0; i < LKS_COUNT(words) && json_is_string(value); i++) {
        if (lks_text_is(lks_field_text(value), words[i])) {
            tools->choice = (lks_tool_choice)i;
            return LKS_OK;
        }
    }
    if (!json_is_string(name))
        return lks_wrong_value("tool_choice",
                               "\"none\", \"auto\", \"required\" or {\"type\": \"function\", "
                               "\"function\": {\"name\": ...}}",
                               value, err);
    json_decref(tools->named);
    tools->named = json_incref(name);
    tools->choice = LKS_CHOICE_NAMED;
    return LKS_OK;
}

lks_status lks_read_reasoning_effort(const char **effort, const json_t *value, lks_error *err)
{
    for (size_t i = 0; i < LKS_COUNT(efforts) && json_is_string(value); i++) {
        if (lks_text_is(lks_field_text(value), efforts[i])) {
            *effort = efforts[i];
            return LKS_OK;
        }
    }
    return lks_wrong_value("reasoning_effort", "none, minimal, low, medium, high, xhigh or max",
                           value, err);
}

const char *lks_nearest_effort(const lks_chat *chat, const char *effort)
{
    const int count = (int)LKS_COUNT(efforts);
    int asked = 0, best = 0; /* "none" stands for no level, and none for it. */

    for (int i = 0; i < count; i++)
        asked = strcmp(effort, efforts[i]) == 0 ? i : asked;
    for (int i = 1; i < count && asked > 0; i++)
        if (lks_chat_has_string(chat, efforts[i]) && (!best || abs(i - asked) <= abs(best - asked)))
            best = i;
    return efforts[best ? best : asked];
}

static lks_status check_model(const lks_model_files *model, lks_error *err)
{
    if (!lks_chat_has_field(lks_model_files_chat(model, true), "tools"))
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "tools cannot be used: the chat template would not show them to the model. "
                        "Use a model that calls tools or another --chat-template, or force a "
                        "call with tool_choice");
    if (!model->reply_format.calls)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "tools cannot be used: the format of this model's calls is not known. Name "
                        "it with --tool-call-parser");
    return LKS_OK;
}

/* Adds the functions that may be called. Returns whether any is held to its schema. */
static bool add_functions(const lks_tools *tools, bool all_strict, json_t *functions)
{
    bool any_strict = false;

    for (size_t i = 0; i < json_array_size(tools->list); i++) {
        json_t *function = json_object_get(json_array_get(tools->list, i), "function");
        const json_t *name = json_object_get(function, "name");
        const bool strict = all_strict || json_is_true(json_object_get(function, "strict"));

        if (tools->choice == LKS_CHOICE_NAMED && !json_equal(name, tools->named))
            continue;
        json_object_set_new(functions, json_string_value(name),
                            json_pack("{sO* sb}", "parameters",
                                      json_object_get(function, "parameters"), "strict", strict));
        any_strict |= strict;
    }
    return any_strict;
}

lks_status lks_tools_prepare_reply(const lks_tools *tools, const lks_model_files *model,
                                   lks_reply_options *reply, lks_error *err)
{
    const lks_reply_format *format = &model->reply_format;
    const bool forced = lks_tools_force_call(tools);

    if (forced && !tools->list)
        return lks_fail_field(err, "tool_choice", LKS_EINVAL,
                              "tool_choice asks for a call, but there are no tools");
    if (!tools->list || tools->choice == LKS_CHOICE_NONE)
        return LKS_OK;
    if (!forced)
        LKS_TRY_FIELD(err, "tools", check_model(model, err));
    reply->calls = format->calls ? format->calls : lks_plain_call_format;
    reply->one_call |= format->one_call || !format->calls || tools->choice == LKS_CHOICE_NAMED;
    reply->functions = json_object();
    reply->calls_constrained =
        add_functions(tools, forced || model->tool_strict_level == LKS_STRICT_PARAMETER,
                      reply->functions) ||
        model->tool_strict_level == LKS_STRICT_FUNCTION || reply->content_constrained;
    if (json_object_size(reply->functions) == 0)
        return lks_fail_field(err, "tool_choice", LKS_EINVAL,
                              "tool_choice names '%.128s', which is not among the tools",
                              json_string_value(tools->named));
    return LKS_OK;
}

bool lks_tools_are_shown(const lks_tools *tools, const lks_model_files *model)
{
    return tools->list && !(tools->choice == LKS_CHOICE_NONE && model->hide_unusable_tools);
}

json_t *lks_template_variables(const lks_model_files *model, json_t *kwargs, const lks_tools *tools,
                               const char *effort)
{
    json_t *variables = effort ? json_pack("{ss sb}", "reasoning_effort", effort, "enable_thinking",
                                           strcmp(effort, "none") != 0)
                               : json_object();

    json_object_update(variables, kwargs);
    if (lks_tools_are_shown(tools, model))
        json_object_set(variables, "tools", tools->list);
    return variables;
}

void lks_tools_free(lks_tools *tools)
{
    json_decref(tools->list);
    json_decref(tools->named);
    *tools = (lks_tools){0};
}
