/* tokenizer_driver FOLDER
 *
 * A request gives "text" (and "add_special") to encode, or "ids". The reply has the ids, their
 * "text", and the "deltas" of a stream that takes the first "prompt" of them as its prompt.
 * "skip_special", "stop", "include_stop" and "min_tokens" are optional. */
#include "tests/text/driver.h"
#include "text/detokenizer.h"

static bool flag(const json_t *request, const char *key)
{
    return json_is_true(json_object_get(request, key));
}

static void stream_ids(const lks_tokenizer *tokenizer, const lks_token_list *ids,
                       const json_t *request, json_t *reply)
{
    const json_t *list = json_object_get(request, "stop");
    lks_stop_string stops[LKS_MAX_STOP_STRINGS];
    const lks_detokenizer_options options = {
        .prompt = ids->items,
        .prompt_count = (size_t)json_integer_value(json_object_get(request, "prompt")),
        .stops = stops,
        .stop_count = LKS_MIN(json_array_size(list), LKS_COUNT(stops)),
        .min_tokens = (uint32_t)json_integer_value(json_object_get(request, "min_tokens")),
        .include_stop_str_in_output = flag(request, "include_stop"),
        .skip_special_tokens = flag(request, "skip_special")};
    json_t *deltas = json_array();
    lks_buf delta = {0};
    int stop = LKS_NO_STOP;

    for (size_t i = 0; i < options.stop_count; i++)
        stops[i] = (lks_stop_string){json_string_value(json_array_get(list, i)),
                                     json_string_length(json_array_get(list, i))};
    lks_detokenizer *stream = lks_detokenizer_create(tokenizer, &options);
    for (size_t i = options.prompt_count; i < ids->count && stop == LKS_NO_STOP; i++) {
        stop = lks_detokenizer_push(stream, ids->items[i], &delta);
        json_array_append_new(deltas, driver_take_text(&delta));
    }
    lks_detokenizer_finish(stream, &delta);
    json_array_append_new(deltas, driver_take_text(&delta));
    lks_detokenizer_destroy(stream);
    json_object_set_new(reply, "deltas", deltas);
    json_object_set_new(reply, "stop", json_integer(stop));
}

static lks_status answer(void *tokenizer, const json_t *request, json_t *reply, lks_error *err)
{
    const json_t *text = json_object_get(request, "text"), *given = json_object_get(request, "ids");
    lks_token_list ids = {0};
    lks_buf decoded = {0};
    lks_status rc = LKS_OK;

    for (size_t i = 0; i < json_array_size(given); i++)
        LKS_PUSH(&ids, (int32_t)json_integer_value(json_array_get(given, i)));
    if (text)
        rc = lks_tokenizer_encode(tokenizer, json_string_value(text), json_string_length(text),
                                  flag(request, "add_special"), &ids, err);
    if (rc == LKS_OK) {
        json_t *list = json_array();

        for (size_t i = 0; i < ids.count; i++)
            json_array_append_new(list, json_integer(ids.items[i]));
        lks_tokenizer_decode(tokenizer, ids.items, ids.count, flag(request, "skip_special"),
                             &decoded);
        json_object_set_new(reply, "ids", list);
        json_object_set_new(reply, "text", driver_take_text(&decoded));
        json_object_set_new(reply, "eos", json_integer(lks_tokenizer_eos(tokenizer)));
        json_object_set_new(reply, "size", json_integer(lks_tokenizer_size(tokenizer)));
        stream_ids(tokenizer, &ids, request, reply);
    }
    free(ids.items);
    return rc;
}

int main(int argc, char **argv)
{
    lks_tokenizer *tokenizer;
    lks_error err;

    if (argc != 2 || lks_tokenizer_load(argv[1], &tokenizer, &err) != LKS_OK) {
        fprintf(stderr, "%s\n", argc != 2 ? "usage: tokenizer_driver FOLDER" : err.message);
        return 2;
    }
    const int status = driver_serve(answer, tokenizer);
    lks_tokenizer_destroy(tokenizer);
    return status;
}
