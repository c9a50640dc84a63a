/* Reads /v1/responses and /v1/responses/input_tokens. */
#include <xxhash.h>

#include "coordinator/api/http/responses.h"
#include "coordinator/api/http/routes.h"
#include "text/files.h"

#define STATELESS "this server stores no responses, so send the whole conversation as input"

static lks_status read_reasoning(lks_translation *t, json_t *reasoning, lks_error *err)
{
    /* The reasoning itself is sent, so no summary is. */
    static const char *const known[] = {"effort",  "summary", "generate_summary",
                                        "context", "mode",    NULL};

    LKS_TRY(lks_check_object("reasoning", reasoning, known, err));
    lks_translation_move(t, "reasoning", "effort", "reasoning_effort");
    return LKS_OK;
}

static lks_status read_text(lks_translation *t, json_t *text, lks_error *err)
{
    static const char *const known[] = {"format", "verbosity", NULL};
    json_t *format = json_object_get(text, "format");

    LKS_TRY(lks_check_object("text", text, known, err));
    lks_translation_move(t, "text", "format", "response_format");
    if (lks_field_is(format, "type", "json_schema")) {
        json_t *inner = json_copy(format);

        json_object_del(inner, "type");
        json_object_set_new(t->chat, "response_format",
                            json_pack("{ss so}", "type", "json_schema", "json_schema", inner));
    }
    return LKS_OK;
}

static lks_status read_truncation(lks_translation *t, json_t *truncation, lks_error *err)
{
    if (lks_field_is(t->body, "truncation", "auto"))
        json_object_set_new(t->chat, "truncate_prompt_tokens", json_integer(-1));
    else if (!lks_field_is(t->body, "truncation", "disabled"))
        return lks_wrong_value("truncation", "\"auto\" or \"disabled\"", truncation, err);
    return LKS_OK;
}

/* The others belong to tools that are not offered, or to reasoning, which is sent as it is. */
static lks_status check_include(lks_translation *t, json_t *include, lks_error *err)
{
    (void)t;
    if (!json_is_array(include))
        return lks_wrong_value("include", "a list", include, err);
    for (size_t i = 0; i < json_array_size(include); i++)
        if (lks_text_is(lks_field_text(json_array_get(include, i)), "message.output_text.logprobs"))
            return lks_fail(err, LKS_EUNSUPPORTED,
                            "include: only /v1/chat/completions reports log-probabilities");
    return LKS_OK;
}

static const lks_field_rule rules[] = {
    {"previous_response_id", .refusal = STATELESS},
    {"conversation", .refusal = STATELESS},
    {"previous_input_messages", .refusal = STATELESS},
    {"background", .refusal = "this server stores no responses, so wait for this one or stream it"},
    {"context_management", .refusal = "this server does not compact a conversation"},
    {"prompt", .refusal = "this server stores no prompts, so use instructions and input"},
    {"messages", .refusal = "here they go in input"},
    {"instructions", .translate = lks_responses_read_instructions},
    {"input", "messages", .translate = lks_responses_read_input},
    {"tools", .translate = lks_responses_read_tools},
    {"tool_choice", .translate = lks_responses_read_tool_choice},
    {"max_output_tokens", .becomes = "max_tokens"},
    {"reasoning", .translate = read_reasoning},
    {"text", .translate = read_text},
    {"truncation", .translate = read_truncation},
    {"include", .translate = check_include},
    {.name = "client_metadata"},
    {.name = "max_tool_calls"}, /* It counts only the calls of OpenAI's own tools. */
    {.name = "store"},          /* True is OpenAI's default. The reply says false. */
};

static const lks_translator api = {rules, LKS_COUNT(rules), "input", NULL};

static void put_setting(lks_buf *out, const char *name, const json_t *value, const char *otherwise)
{
    char *text = lks_is_given(value) ? json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY) : NULL;

    lks_buf_printf(out, ",\"%s\":%s", name, text ? text : otherwise);
    free(text);
}

static void write_settings(lks_buf *out, const json_t *body, const lks_sampling *sampling)
{
    static const struct {
        const char *name, *otherwise;
    } repeated[] = {{"instructions", "null"},
                    {"max_output_tokens", "null"},
                    {"metadata", "{}"},
                    {"parallel_tool_calls", "true"},
                    {"reasoning", "null"},
                    {"text", "{\"format\":{\"type\":\"text\"}}"},
                    {"tool_choice", "\"auto\""},
                    {"truncation", "\"disabled\""},
                    {"user", "null"}};
    const json_t *tools = json_object_get(body, "tools");
    json_t *offered = json_array();

    for (size_t i = 0; i < LKS_COUNT(repeated); i++)
        put_setting(out, repeated[i].name, json_object_get(body, repeated[i].name),
                    repeated[i].otherwise);
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (lks_responses_is_offered(json_array_get(tools, i)))
            json_array_append(offered, json_array_get(tools, i));
    put_setting(out, "tools", offered, "[]");
    json_decref(offered);
    lks_buf_printf(out,
                   ",\"temperature\":%.7g,\"top_p\":%.7g,\"background\":false,\"store\":false,"
                   "\"previous_response_id\":null",
                   (double)sampling->params.temperature, (double)sampling->params.top_p);
}

lks_status lks_route_read_responses(lks_exchange *x, json_t *body, lks_error *err)
{
    LKS_TRY(lks_translate(&api, x, body, err));

    lks_generation *g = x->state;
    const lks_request *request = &g->completion->requests.items[0];

    write_settings(&g->settings, body, &request->sampling);
    g->completion->prompt_bytes += g->settings.size;
    g->item_hash = XXH3_64bits_withSeed(request->prompt.items,
                                        request->prompt.count * sizeof *request->prompt.items,
                                        request->sampling.seed);
    return LKS_OK;
}

lks_status lks_route_count_responses(lks_exchange *x, json_t *body, lks_error *err)
{
    size_t count;

    LKS_TRY(lks_translate_count(&api, x, body, &count, err));
    lks_buf_printf(&x->text, "{\"object\":\"response.input_tokens\",\"input_tokens\":%zu}", count);
    return LKS_OK;
}
