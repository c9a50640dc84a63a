/* Turns a response's tools into plain functions, which are all that a model knows. One in a
 * namespace is called NAMESPACE__NAME, and a custom tool takes one string, "input". */
#include "coordinator/api/http/responses.h"
#include "text/files.h"

/* Each member of a namespace repeats its name, and a small body must not ask for much memory. */
enum { MAX_NAMESPACE_BYTES = 64 };

lks_status lks_responses_tool_name(const json_t *object, const json_t *space, lks_buf *out,
                                   lks_error *err)
{
    lks_text name;

    LKS_TRY(lks_member_text(object, "name", &name, err));
    if (json_string_length(space) > MAX_NAMESPACE_BYTES)
        return lks_fail(err, LKS_EINVAL, "the namespace's name passes the limit of %d bytes",
                        MAX_NAMESPACE_BYTES);
    if (json_string_length(space) > 0)
        lks_buf_printf(out, "%s__", json_string_value(space));
    lks_buf_add(out, name.data, name.size);
    return LKS_OK;
}

static bool is_callable(const json_t *tool)
{
    return lks_field_is(tool, "type", "function") || lks_field_is(tool, "type", "custom");
}

bool lks_responses_is_offered(const json_t *tool)
{
    return is_callable(tool) || lks_field_is(tool, "type", "namespace");
}

/* Codex offers hosted tools unasked, and itself checks its tools' input against their grammars. To
 * refuse either would only shut it out. No other client sends this field. */
static bool is_from_codex(const lks_translation *t)
{
    return lks_is_given(json_object_get(t->body, "client_metadata"));
}

static bool has_regex(const json_t *tool)
{
    const json_t *format = json_object_get(tool, "format");

    return lks_field_is(format, "type", "grammar") && lks_field_is(format, "syntax", "regex");
}

/* The input is a string in JSON. A schema can hold that to a regex, but not to a grammar. */
static lks_status check_format(const lks_translation *t, const json_t *tool, lks_error *err)
{
    const json_t *format = json_object_get(tool, "format");
    lks_text definition;

    if (!lks_is_given(format) || lks_field_is(format, "type", "text"))
        return LKS_OK;
    if (!lks_field_is(format, "type", "grammar"))
        return lks_refuse_type(format, "use text or grammar", err);
    LKS_TRY(lks_member_text(format, "definition", &definition, err));
    if (strlen(definition.data) != definition.size)
        return lks_fail(err, LKS_EINVAL, "definition must be a string with no NUL");
    if (!has_regex(tool) && !is_from_codex(t))
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "only the syntax regex can be enforced: use that, or put the grammar in "
                        "the tool's description");
    return LKS_OK;
}

static json_t *custom_parameters(const json_t *tool)
{
    json_t *grammar = json_object_get(json_object_get(tool, "format"), "definition");

    if (has_regex(tool))
        return json_pack("{ss s{s{ss ss++}} s[s] sb}", "type", "object", "properties", "input",
                         "type", "string", "pattern", "^(?:", json_string_value(grammar), ")$",
                         "required", "input", "additionalProperties", false);
    return json_pack("{ss s{s{ss sO*}} s[s]}", "type", "object", "properties", "input", "type",
                     "string", "description", grammar, "required", "input");
}

static lks_status add_tool(lks_translation *t, json_t *tool, json_t *space, lks_error *err)
{
    const bool is_custom = lks_field_is(tool, "type", "custom");
    lks_buf name = {0};

    if (json_object_get(tool, "function"))
        return lks_fail(err, LKS_EINVAL,
                        "a tool has its name and parameters beside its type here, not in function");
    if (is_custom && check_format(t, tool, err) != LKS_OK)
        return lks_error_wrap(err, "format");
    LKS_TRY(lks_responses_tool_name(tool, space, &name, err));

    json_t *strict = is_custom && has_regex(tool) ? json_true() : json_object_get(tool, "strict");
    json_t *parameters =
        is_custom ? custom_parameters(tool) : json_incref(json_object_get(tool, "parameters"));
    const lks_status rc = lks_translation_add_tool(
        t, lks_buf_text(&name), json_object_get(tool, "description"), parameters, strict, err);

    json_object_set_new(t->generation->tools, lks_buf_text(&name).data,
                        json_pack("{sb sO sO*}", "custom", is_custom, "name",
                                  json_object_get(tool, "name"), "namespace", space));
    json_decref(parameters);
    lks_buf_free(&name);
    return rc;
}

static lks_status add_namespace(lks_translation *t, const json_t *space, lks_error *err)
{
    const json_t *tools = json_object_get(space, "tools");
    lks_text name;

    LKS_TRY(lks_member_text(space, "name", &name, err));
    if (!json_is_array(tools))
        return lks_wrong_value("tools", "a list", tools ? tools : json_null(), err);
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *tool = json_array_get(tools, i);
        const lks_status rc = is_callable(tool)
                                  ? add_tool(t, tool, json_object_get(space, "name"), err)
                                  : lks_refuse_type(tool, "use function or custom", err);

        if (rc != LKS_OK)
            return lks_error_wrap(err, "tools[%zu]", i);
    }
    return LKS_OK;
}

static lks_status add_entry(lks_translation *t, json_t *tool, lks_error *err)
{
    if (is_callable(tool))
        return add_tool(t, tool, NULL, err);
    if (lks_field_is(tool, "type", "namespace"))
        return add_namespace(t, tool, err);
    if (is_from_codex(t) && json_is_string(json_object_get(tool, "type")))
        return LKS_OK;
    return lks_refuse_type(tool, "this server runs no tools, so use function, custom or namespace",
                           err);
}

lks_status lks_responses_read_tools(lks_translation *t, json_t *tools, lks_error *err)
{
    if (!json_is_array(tools))
        return lks_wrong_value("tools", "a list", tools, err);
    t->generation->tools = json_object();
    for (size_t i = 0; i < json_array_size(tools); i++) {
        lks_translation_at(t, "tools", i);
        if (add_entry(t, json_array_get(tools, i), err) != LKS_OK)
            return lks_error_wrap(err, "%s", t->place);
    }
    return LKS_OK;
}

static lks_status name_chosen(const lks_translation *t, const json_t *choice, lks_buf *name,
                              lks_error *err)
{
    if (!is_callable(choice))
        return lks_refuse_type(choice, "choose a function or a custom tool", err);
    LKS_TRY(lks_responses_tool_name(choice, json_object_get(choice, "namespace"), name, err));
    if (!json_object_get(t->generation->tools, lks_buf_text(name).data))
        return lks_fail(err, LKS_EINVAL, "there is no tool '%.80s'", lks_buf_text(name).data);
    return LKS_OK;
}

/* The model is shown only the tools that it may call. */
static lks_status allow_tools(lks_translation *t, const json_t *choice, lks_buf *name,
                              lks_error *err)
{
    const json_t *listed = json_object_get(choice, "tools");
    json_t *allowed = json_object();
    lks_status rc = LKS_OK;

    for (size_t i = 0; i < json_array_size(listed) && rc == LKS_OK; i++) {
        lks_buf_truncate(name, 0);
        rc = name_chosen(t, json_array_get(listed, i), name, err);
        json_object_set(allowed, lks_buf_text(name).data, json_true());
    }
    lks_translation_keep_tools(t, allowed);
    json_decref(allowed);
    lks_translation_move(t, "tool_choice", "mode", "tool_choice");
    return rc;
}

lks_status lks_responses_read_tool_choice(lks_translation *t, json_t *choice, lks_error *err)
{
    lks_status rc = LKS_OK;
    lks_buf name = {0};

    if (json_is_string(choice))
        json_object_set(t->chat, "tool_choice", choice);
    else if (lks_field_is(choice, "type", "allowed_tools"))
        rc = allow_tools(t, choice, &name, err);
    else if ((rc = name_chosen(t, choice, &name, err)) == LKS_OK)
        lks_translation_choose_tool(t, lks_buf_text(&name));
    lks_buf_free(&name);
    return rc == LKS_OK ? rc : lks_error_wrap(err, "tool_choice");
}
