/* Parts: chat_template.jinja, a request, tokenizer_config.json. The request is an object with
 * "messages", "kwargs" and "continue", or else a fixed one stands in. */
#include "tests/fuzz/fuzz.h"
#include "text/chat.h"

#define EARLIER "earlier text"

static const char usual_request[] =
    "{\"messages\": [{\"role\": \"system\", \"content\": \" Be brief.\\n\"},"
    " {\"role\": \"user\", \"content\": \"\\u00df \\u20ac \\ud83d\\ude00\\u0000<'\\\">\"}],"
    " \"kwargs\": {\"n\": 3, \"x\": -2.5, \"s\": \"a b,\\u00e9\", \"l\": [3, 1, [2]],"
    " \"d\": {\"b\": null, \"a\": true}}}";

static void check_rendering(const lks_chat *chat, const json_t *fields)
{
    const bool goes_on = json_is_true(json_object_get(fields, "continue"));
    const lks_chat_request request = {.messages = json_object_get(fields, "messages"),
                                      .kwargs = json_object_get(fields, "kwargs"),
                                      .add_generation_prompt = !goes_on,
                                      .continue_final_message = goes_on,
                                      .now = {.tm_year = 125, .tm_mday = 1}};
    json_t *before = json_deep_copy(fields);
    lks_buf texts[2] = {0};

    for (size_t i = 0; i < LKS_COUNT(texts); i++) {
        lks_error err = {0};

        lks_buf_puts(&texts[i], EARLIER);
        if (!fuzz_ok(lks_chat_render(chat, &request, &texts[i], &err), &err))
            assert(texts[i].size == strlen(EARLIER));
    }

    const lks_text text = lks_buf_text(&texts[0]);

    /* A rendering changes neither the template nor the request. */
    assert(lks_text_equal(text, lks_buf_text(&texts[1])) && json_equal(before, fields));
    assert(lks_text_starts_with(text, lks_text_of(EARLIER)) && fuzz_is_utf8(text));
    lks_buf_free(&texts[0]);
    lks_buf_free(&texts[1]);
    json_decref(before);
}

void fuzz_one(lks_text input)
{
    const lks_text source = fuzz_part(&input);
    const lks_text request = fuzz_part(&input);
    lks_error err = {0};
    lks_chat *chat;

    fuzz_file("chat_template.jinja", source);
    fuzz_file("tokenizer_config.json", input);
    if (!fuzz_ok(lks_chat_load(fuzz_folder(), NULL, &chat, &err), &err))
        return;

    json_t *fields = json_loadb(request.data, request.size, JSON_ALLOW_NUL, NULL);

    if (!fields)
        fields = json_loads(usual_request, JSON_ALLOW_NUL, NULL);
    check_rendering(chat, fields);
    json_decref(fields);
    lks_chat_destroy(chat);
}
