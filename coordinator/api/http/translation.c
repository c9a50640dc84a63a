#include "coordinator/api/http/translation.h"

#include "coordinator/api/http/body.h"
#include "text/files.h"

#define CHAT_ONLY "only /v1/chat/completions reports it"

static lks_status check_one_choice(lks_translation *t, json_t *n, lks_error *err)
{
    int64_t one;

    (void)t;
    if (lks_as_integer(n, 1, 1, &one))
        return LKS_OK;
    return lks_fail(err, LKS_EUNSUPPORTED, "n must be 1: only /v1/chat/completions has choices");
}

/* A chat's own fields. These APIs have no place for what most of them ask. */
static const lks_field_rule shared_rules[] = {
    {"stream", .becomes = "stream"},
    {.name = "stream_options"},
    {"n", .translate = check_one_choice},
    {"echo", .refusal = CHAT_ONLY},
    {"logprobs", .refusal = CHAT_ONLY},
    {"top_logprobs", .refusal = CHAT_ONLY},
    {"logprob_token_ids", .refusal = CHAT_ONLY},
    {"prompt_logprobs", .refusal = CHAT_ONLY},
    {"return_prompt_text", .refusal = CHAT_ONLY},
    {"return_routed_experts", .refusal = CHAT_ONLY},
    {"return_token_ids", .refusal = CHAT_ONLY},
};

/* NULL past the last. */
static const lks_field_rule *rule_at(const lks_translator *api, size_t index)
{
    if (index < api->n_rules)
        return &api->rules[index];
    index -= api->n_rules;
    return index < LKS_COUNT(shared_rules) ? &shared_rules[index] : NULL;
}

/* The rule for unknown fields, with this API's names among those that a slip may mean. */
static lks_status check_unknown_fields(const lks_translator *api, json_t *body, lks_error *err)
{
    const char **own = lks_alloc(api->n_rules + LKS_COUNT(shared_rules) + 1, sizeof *own);

    for (size_t i = 0; rule_at(api, i); i++)
        own[i] = rule_at(api, i)->name;

    const lks_status rc = lks_request_check_names(body, own, err);

    free(own);
    return rc;
}

static bool asks_for_nothing(const json_t *value)
{
    return !json_is_true(value) && json_number_value(value) == 0 && !json_string_length(value) &&
           !json_array_size(value) && !json_object_size(value);
}

static lks_status apply(lks_translation *t, const lks_field_rule *rule, lks_error *err)
{
    json_t *value = json_object_get(t->body, rule->name);

    if (!lks_is_given(value))
        return LKS_OK;
    if (rule->refusal && !asks_for_nothing(value))
        return lks_fail(err, LKS_EUNSUPPORTED, "%s is not supported: %s", rule->name,
                        rule->refusal);
    if (rule->becomes)
        json_object_set_new(t->generation->origins, rule->becomes, json_string(rule->name));
    if (rule->translate)
        return rule->translate(t, value, err);
    if (rule->becomes)
        json_object_set(t->chat, rule->becomes, value);
    return LKS_OK;
}

static lks_status make_chat(const lks_translator *api, lks_translation *t, lks_error *err)
{
    LKS_TRY(check_unknown_fields(api, t->body, err));
    if (!lks_is_given(json_object_get(t->body, api->input)))
        return lks_fail_field(err, api->input, LKS_EINVAL, "%s is missing", api->input);
    for (size_t i = 0; rule_at(api, i); i++)
        json_object_del(t->chat, rule_at(api, i)->name);
    json_object_set_new(t->chat, "messages", json_array());
    for (size_t i = 0; rule_at(api, i); i++)
        LKS_TRY_FIELD(err, rule_at(api, i)->name, apply(t, rule_at(api, i), err));
    lks_translation_end_message(t);
    if (api->finish)
        api->finish(t);
    return LKS_OK;
}

static lks_status reword(const lks_translation *t, lks_error *err)
{
    lks_reword_error(t->message_origins, err);
    lks_reword_error(t->generation->origins, err);
    return err->status;
}

static lks_translation start(lks_exchange *x, json_t *body)
{
    lks_generation *g = lks_generation_attach(x);

    g->origins = json_object();
    return (lks_translation){.body = body,
                             .chat = json_copy(body),
                             .generation = g,
                             .model = x->server->runtime->model,
                             .message_origins = json_object()};
}

static void release(lks_translation *t)
{
    json_decref(t->chat);
    json_decref(t->message_origins);
    json_decref(t->calls);
    lks_buf_free(&t->content);
    lks_buf_free(&t->reasoning);
}

lks_status lks_translate(const lks_translator *api, lks_exchange *x, json_t *body, lks_error *err)
{
    lks_translation t = start(x, body);
    lks_status rc = make_chat(api, &t, err);

    if (rc == LKS_OK && lks_completion_create_fitted(x->server, x->api_key, t.chat,
                                                     &t.generation->completion, err) != LKS_OK)
        rc = reword(&t, err);
    release(&t);
    return rc;
}

static lks_status count_chat(const lks_translation *t, const lks_model_files *model,
                             size_t *n_tokens, lks_error *err)
{
    static const char *const own[] = {"messages", "stream", NULL};
    lks_request request;

    lks_request_init(&request, model);

    const bool ok = lks_request_read(&request, t->chat, own, err) == LKS_OK &&
                    lks_request_set_input(&request, model, t->chat, err) == LKS_OK;

    *n_tokens = request.prompt.count;
    lks_request_free(&request);
    if (ok)
        return LKS_OK;
    lks_body_blame_input(err, "messages");
    return reword(t, err);
}

lks_status lks_translate_count(const lks_translator *api, lks_exchange *x, json_t *body,
                               size_t *n_tokens, lks_error *err)
{
    lks_translation t = start(x, body);
    lks_status rc = make_chat(api, &t, err);

    if (rc == LKS_OK)
        rc = count_chat(&t, x->server->runtime->model, n_tokens, err);
    release(&t);
    return rc;
}

lks_status lks_member_text(const json_t *object, const char *name, lks_text *out, lks_error *err)
{
    const json_t *value = json_object_get(object, name);

    *out = lks_field_text(value);
    if (!lks_is_given(value))
        return lks_fail(err, LKS_EINVAL, "%s is missing", name);
    return out->data ? LKS_OK : lks_wrong_value(name, "a string", value, err);
}

lks_status lks_check_object(const char *name, json_t *value, const char *const *known,
                            lks_error *err)
{
    if (!json_is_object(value))
        return lks_wrong_value(name, "an object", value, err);
    return lks_check_members(value, known, err) == LKS_OK ? LKS_OK
                                                          : lks_error_wrap(err, "%s", name);
}

lks_status lks_refuse_type(const json_t *object, const char *instead, lks_error *err)
{
    lks_text type;

    if (!json_is_object(object))
        return lks_wrong_value("it", "an object with a type", object, err);
    LKS_TRY(lks_member_text(object, "type", &type, err));
    return lks_fail(err, LKS_EUNSUPPORTED, "the type '%.40s' is not supported: %s", type.data,
                    instead);
}
