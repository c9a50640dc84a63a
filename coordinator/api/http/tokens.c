/* /tokenize, /detokenize and /tokenizer_info, with vLLM's fields. */
#include "coordinator/api/http/body.h"
#include "coordinator/api/http/routes.h"
#include "coordinator/request/json_text.h"
#include "text/files.h"

#define NO_TOKENIZER "there is no tokenizer under --skip-tokenizer-init"

typedef lks_status answer_fn(lks_exchange *x, json_t *body, lks_request *request, lks_error *err);

/* Both routes need the tokenizer, and an empty request to read the body into. */
static lks_status with_request(answer_fn *answer, const char *input, lks_exchange *x, json_t *body,
                               lks_error *err)
{
    const lks_model_files *model = x->server->runtime->model;
    lks_request request;

    if (!model->tokenizer)
        return lks_fail(err, LKS_EINVAL, NO_TOKENIZER);
    lks_request_init(&request, model);

    const lks_status rc = answer(x, body, &request, err);

    lks_request_free(&request);
    return rc == LKS_OK ? rc : lks_body_blame_input(err, input);
}

static void put_pieces(lks_buf *out, const lks_tokenizer *tokenizer, const lks_token_list *ids)
{
    lks_buf_putc(out, '[');
    for (size_t i = 0, size; i < ids->count; i++) {
        const char *piece = lks_tokenizer_piece(tokenizer, ids->items[i], &size);

        lks_buf_puts(out, i ? "," : "");
        lks_json_string(out, piece, size);
    }
    lks_buf_putc(out, ']');
}

static lks_status tokenize(lks_exchange *x, json_t *body, lks_request *request, lks_error *err)
{
    static const char *const own[] = {"prompt", "messages", "return_token_strs", NULL};
    const lks_runtime *runtime = x->server->runtime;
    const json_t *prompt = json_object_get(body, "prompt");
    bool pieces = false;

    if (lks_is_given(prompt) && !json_is_string(prompt))
        return lks_wrong_value("prompt", "a string", prompt, err);
    LKS_TRY(lks_body_boolean(body, "return_token_strs", &pieces, err));
    LKS_TRY(lks_request_read(request, body, own, err));
    LKS_TRY(lks_request_set_input(request, runtime->model, body, err));

    lks_buf_printf(&x->text,
                   "{\"count\":%zu,\"max_model_len\":%d,\"tokens\":", request->prompt.count,
                   runtime->capacity.max_model_len);
    lks_json_ids(&x->text, request->prompt.items, request->prompt.count);
    lks_buf_puts(&x->text, pieces ? ",\"token_strs\":" : ",\"token_strs\":null");
    if (pieces)
        put_pieces(&x->text, runtime->model->tokenizer, &request->prompt);
    if (request->chat_date[0])
        lks_buf_printf(&x->text, ",\"chat_template_date\":\"%s\"", request->chat_date);
    lks_buf_putc(&x->text, '}');
    return LKS_OK;
}

lks_status lks_route_tokenize(lks_exchange *x, json_t *body, lks_error *err)
{
    const bool chat = lks_is_given(json_object_get(body, "messages")) &&
                      !lks_is_given(json_object_get(body, "prompt"));

    return with_request(tokenize, chat ? "messages" : "prompt", x, body, err);
}

static lks_status read_tokens(json_t *body, const lks_model_files *model, lks_token_list *ids,
                              lks_error *err)
{
    const json_t *tokens = json_object_get(body, "tokens");

    if (!lks_is_given(tokens))
        return lks_fail(err, LKS_EINVAL, "tokens is missing");
    if (!json_is_array(tokens))
        return lks_wrong_value("tokens", "a list of token ids", tokens, err);
    LKS_TRY(lks_read_ids("tokens", tokens, ids, err));
    /* The embedding's padding can be among a reply's best tokens, so it has to pass. */
    LKS_TRY(lks_check_token_ids("tokens", ids->items, ids->count, model->config.vocab, err));
    return lks_tokenizer_check_decode(model->tokenizer, "tokens", ids->items, ids->count, err);
}

static lks_status detokenize(lks_exchange *x, json_t *body, lks_request *request, lks_error *err)
{
    static const char *const own[] = {"tokens", NULL};
    const lks_model_files *model = x->server->runtime->model;
    lks_buf text = {0};

    request->skip_special_tokens = false;
    LKS_TRY(lks_request_read(request, body, own, err));
    LKS_TRY(read_tokens(body, model, &request->prompt, err));

    lks_tokenizer_decode(model->tokenizer, request->prompt.items, request->prompt.count,
                         request->skip_special_tokens, &text);
    lks_buf_puts(&x->text, "{\"prompt\":");
    lks_json_string(&x->text, text.data, text.size);
    lks_buf_putc(&x->text, '}');
    lks_buf_free(&text);
    return LKS_OK;
}

lks_status lks_route_detokenize(lks_exchange *x, json_t *body, lks_error *err)
{
    return with_request(detokenize, "tokens", x, body, err);
}

/* A setting as vLLM shows it: a token's object is its text, and a whole number is an integer. */
static json_t *shown_setting(json_t *value)
{
    const lks_text token = lks_field_token(value);
    const char *name;
    json_t *item;
    int64_t integer;

    if (token.data)
        return json_stringn(token.data, token.size);
    if (json_is_real(value) && json_real_value(value) >= (double)INT64_MAX)
        return json_integer(INT64_MAX); /* transformers writes 10^30 for no limit. */
    if (lks_as_integer(value, INT64_MIN, INT64_MAX, &integer))
        return json_integer(integer);
    if (!json_is_array(value) && !json_is_object(value))
        return json_copy(value);

    json_t *shown = json_is_array(value) ? json_array() : json_object();

    for (size_t i = 0; i < json_array_size(value); i++)
        json_array_append_new(shown, shown_setting(json_array_get(value, i)));
    json_object_foreach (value, name, item) {
        json_object_set_new(shown, name, shown_setting(item));
    }
    return shown;
}

static void write_tokenizer_info(lks_exchange *x)
{
    /* Paths on the machine that saved the tokenizer, and a template that may not be in force. */
    static const char *const hidden[] = {"name_or_path",   "vocab_file",
                                         "merges_file",    "special_tokens_map_file",
                                         "tokenizer_file", "chat_template"};
    const lks_model_files *model = x->server->runtime->model;
    json_t *info = shown_setting((json_t *)lks_tokenizer_settings(model->tokenizer));
    size_t size = 0;
    const char *template = model->chat ? lks_chat_source(model->chat, &size) : NULL;

    for (size_t i = 0; i < LKS_COUNT(hidden); i++)
        json_object_del(info, hidden[i]);
    if (template)
        json_object_set_new(info, "chat_template", json_stringn(template, size));
    if (!json_is_string(json_object_get(info, "tokenizer_class")))
        json_object_set_new(info, "tokenizer_class", json_string("PreTrainedTokenizerFast"));

    char *text = json_dumps(info, JSON_COMPACT);

    lks_buf_puts(&x->text, text);
    free(text);
    json_decref(info);
}

void lks_route_tokenizer_info(lks_exchange *x)
{
    if (x->server->runtime->model->tokenizer)
        lks_exchange_work(x, 0, write_tokenizer_info, lks_exchange_reply_json);
    else
        lks_exchange_fail(x, 400, NULL, NO_TOKENIZER);
}
