/* /tokenize and /detokenize, with vLLM's fields. */
#include "coordinator/http/body.h"
#include "coordinator/http/routes.h"
#include "coordinator/json_text.h"

typedef lks_status answer_fn(lks_exchange *x, json_t *body, lks_request *request, lks_error *err);

/* Both routes need the tokenizer, and an empty request to read the body into. */
static lks_status with_request(answer_fn *answer, lks_exchange *x, json_t *body, lks_error *err)
{
    const lks_assets *assets = x->server->runtime->assets;
    lks_request request;

    if (!assets->tokenizer)
        return lks_fail(err, LKS_EINVAL, "there is no tokenizer under --skip-tokenizer-init");
    lks_request_init(&request, assets);

    const lks_status rc = answer(x, body, &request, err);

    lks_request_free(&request);
    return rc;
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
    LKS_TRY(lks_request_set_input(request, runtime->assets, body, err));

    lks_buf_printf(&x->text,
                   "{\"count\":%zu,\"max_model_len\":%d,\"tokens\":", request->prompt.count,
                   runtime->capacity.max_model_len);
    lks_json_ids(&x->text, request->prompt.items, request->prompt.count);
    lks_buf_puts(&x->text, pieces ? ",\"token_strs\":" : ",\"token_strs\":null");
    if (pieces)
        put_pieces(&x->text, runtime->assets->tokenizer, &request->prompt);
    lks_buf_putc(&x->text, '}');
    return LKS_OK;
}

lks_status lks_route_tokenize(lks_exchange *x, json_t *body, lks_error *err)
{
    return with_request(tokenize, x, body, err);
}

static lks_status read_tokens(json_t *body, const lks_assets *assets, lks_token_list *ids,
                              lks_error *err)
{
    const json_t *tokens = json_object_get(body, "tokens");

    if (!lks_is_given(tokens))
        return lks_fail(err, LKS_EINVAL, "tokens is missing");
    if (!json_is_array(tokens))
        return lks_wrong_value("tokens", "a list of token ids", tokens, err);
    LKS_TRY(lks_read_ids("tokens", tokens, ids, err));
    LKS_TRY(lks_check_token_ids("tokens", ids->items, ids->count, assets->vocab, err));
    return lks_tokenizer_check_decode(assets->tokenizer, "tokens", ids->items, ids->count, err);
}

static lks_status detokenize(lks_exchange *x, json_t *body, lks_request *request, lks_error *err)
{
    static const char *const own[] = {"tokens", NULL};
    const lks_assets *assets = x->server->runtime->assets;
    lks_buf text = {0};

    request->skip_special_tokens = false;
    LKS_TRY(lks_request_read(request, body, own, err));
    LKS_TRY(read_tokens(body, assets, &request->prompt, err));

    lks_tokenizer_decode(assets->tokenizer, request->prompt.items, request->prompt.count,
                         request->skip_special_tokens, &text);
    lks_buf_puts(&x->text, "{\"prompt\":");
    lks_json_string(&x->text, text.data, text.size);
    lks_buf_putc(&x->text, '}');
    lks_buf_free(&text);
    return LKS_OK;
}

lks_status lks_route_detokenize(lks_exchange *x, json_t *body, lks_error *err)
{
    return with_request(detokenize, x, body, err);
}
