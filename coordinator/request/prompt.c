/* The part of request.h that makes a request's prompt, from text, token ids or messages. */
#include "coordinator/request/messages.h"
#include "coordinator/request/reply/constrain.h"
#include "coordinator/request/request.h"
#include "text/files.h"

static void clear_prompt(lks_request *request)
{
    request->prompt.count = request->added_before = request->added_after = 0;
    request->chat_date[0] = '\0';
    lks_buf_free(&request->echoed);
    json_decref(request->reply.functions);
    request->reply = (lks_reply_options){0};
    request->is_chat = false;
}

static lks_status refuse_chat_fields(const lks_request *request, lks_error *err)
{
    const char *field = request->tools.list                     ? "tools"
                        : lks_tools_force_call(&request->tools) ? "tool_choice"
                        : request->reasoning_effort             ? "reasoning_effort"
                        : !request->include_reasoning           ? "include_reasoning"
                        : request->thinking_token_budget >= 0   ? "thinking_token_budget"
                                                                : NULL;

    return field ? lks_fail_field(err, field, LKS_EUNSUPPORTED,
                                  "%s is for a chat: send messages in place of the prompt", field)
                 : LKS_OK;
}

static lks_status set_text(lks_request *request, const lks_model_files *model, const char *text,
                           size_t size, bool add_special_tokens, lks_error *err)
{
    if (request->add_special_tokens >= 0)
        add_special_tokens = request->add_special_tokens;
    if (add_special_tokens)
        lks_tokenizer_count_added(model->tokenizer, text, size, &request->added_before,
                                  &request->added_after);
    if (request->echo)
        lks_buf_add(&request->echoed, text, size);
    return lks_tokenizer_encode(model->tokenizer, text, size, add_special_tokens, &request->prompt,
                                err);
}

static lks_status set_ids(lks_request *request, const lks_model_files *model, const json_t *ids,
                          lks_error *err)
{
    LKS_TRY(lks_read_ids("prompt", ids, &request->prompt, err));
    if (!request->echo || !model->tokenizer)
        return LKS_OK;
    LKS_TRY(lks_tokenizer_check_decode(model->tokenizer, "prompt", request->prompt.items,
                                       request->prompt.count, err));
    lks_tokenizer_decode(model->tokenizer, request->prompt.items, request->prompt.count, false,
                         &request->echoed);
    return LKS_OK;
}

lks_status lks_request_set_prompt(lks_request *request, const lks_model_files *model,
                                  const json_t *prompt, lks_error *err)
{
    clear_prompt(request);
    if (!lks_is_given(prompt))
        return lks_fail(err, LKS_EINVAL, "prompt is missing");
    LKS_TRY(refuse_chat_fields(request, err));
    if (json_is_array(prompt))
        return set_ids(request, model, prompt, err);
    if (!json_is_string(prompt))
        return lks_wrong_value("prompt", "a string or a list of token ids", prompt, err);
    if (!model->tokenizer)
        return lks_fail(err, LKS_EINVAL,
                        "prompt must be a list of token ids under --skip-tokenizer-init");
    if (set_text(request, model, json_string_value(prompt), json_string_length(prompt), true,
                 err) != LKS_OK)
        return lks_error_wrap(err, "prompt");
    return LKS_OK;
}

static lks_status prepare_reply(lks_request *request, const lks_model_files *model, lks_error *err)
{
    request->is_chat = true;
    request->reply = (lks_reply_options){.reasoning = model->reply_format.reasoning,
                                         .one_call = !request->parallel_tool_calls,
                                         .hide_reasoning = !request->include_reasoning,
                                         .content_constrained = request->constraint.source != NULL};
    return lks_tools_prepare_reply(&request->tools, model, &request->reply, err);
}

static lks_reply_place reply_start(const lks_model_files *model, const lks_chat_request *chat,
                                   lks_text prompt)
{
    const json_t *last = json_array_get(chat->messages, json_array_size(chat->messages) - 1);
    const lks_text begun = lks_field_text(json_object_get(last, "content"));

    return lks_reply_format_start(&model->reply_format, prompt,
                                  chat->continue_final_message ? &begun : NULL);
}

/* Some templates refuse all but a few levels of effort, and agents send one of their own choosing.
 * `variables` are the chat's kwargs. */
static lks_status render(const lks_request *request, const lks_chat *template,
                         const lks_chat_request *chat, json_t *variables, lks_buf *text,
                         lks_error *err)
{
    const char *effort = request->reasoning_effort;
    const char *nearest = effort ? lks_nearest_effort(template, effort) : NULL;

    if (!effort || strcmp(nearest, effort) == 0 ||
        json_object_get(request->chat_template_kwargs, "reasoning_effort"))
        return lks_messages_render(template, chat, text, err);

    json_t *copy = json_deep_copy(chat->messages); /* Rendering changes their roles. */
    lks_chat_request trial = *chat;

    trial.messages = copy;

    const lks_status rc = lks_messages_render(template, &trial, text, err);

    json_decref(copy);
    if (rc != LKS_EINVAL)
        return rc;
    json_object_set_new(variables, "reasoning_effort", json_string(nearest));
    return lks_messages_render(template, chat, text, err);
}

lks_status lks_request_set_messages(lks_request *request, const lks_model_files *model,
                                    const json_t *messages, lks_error *err)
{
    const lks_chat *template =
        lks_model_files_chat(model, lks_tools_are_shown(&request->tools, model));
    json_t *prepared;
    lks_buf text = {0};
    bool used_date = false;

    clear_prompt(request);
    if (!lks_is_given(messages))
        return lks_fail(err, LKS_EINVAL, "messages is missing");
    if (!model->chat || !model->tokenizer)
        return lks_fail(err, LKS_EINVAL, "messages cannot be used: %s", model->chat_error.message);
    LKS_TRY(lks_messages_check_fields(template, messages, err));
    LKS_TRY(prepare_reply(request, model, err));
    LKS_TRY(lks_messages_prepare(messages, &prepared, err));

    json_t *variables = lks_template_variables(model, request->chat_template_kwargs,
                                               &request->tools, request->reasoning_effort);
    const lks_chat_request chat = {.messages = prepared,
                                   .kwargs = variables,
                                   .add_generation_prompt = request->add_generation_prompt,
                                   .continue_final_message = request->continue_final_message,
                                   .now = lks_model_files_date(model),
                                   .used_date = &used_date};
    lks_status rc = render(request, template, &chat, variables, &text, err);

    if (used_date)
        strftime(request->chat_date, sizeof request->chat_date, "%Y-%m-%d", &chat.now);
    if (rc == LKS_OK)
        request->reply.start = reply_start(model, &chat, lks_buf_text(&text));
    /* The template writes the special tokens. */
    if (rc == LKS_OK &&
        set_text(request, model, text.data ? text.data : "", text.size, false, err) != LKS_OK)
        rc = lks_error_wrap(err, "messages");
    lks_buf_free(&text);
    json_decref(prepared);
    json_decref(variables);
    if (rc == LKS_EFULL) /* A limit of the template, which no second try would get past. */
        rc = err->status = LKS_EINVAL;
    return rc == LKS_OK ? lks_reply_constrain(request, err) : rc;
}

lks_status lks_request_set_input(lks_request *request, const lks_model_files *model,
                                 const json_t *object, lks_error *err)
{
    const json_t *prompt = json_object_get(object, "prompt");
    const json_t *messages = json_object_get(object, "messages");

    if (!lks_is_given(messages))
        return lks_request_set_prompt(request, model, prompt, err);
    if (lks_is_given(prompt))
        return lks_fail(err, LKS_EINVAL, "give either prompt or messages, not both");
    return lks_request_set_messages(request, model, messages, err);
}
