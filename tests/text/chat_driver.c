/* chat_driver FOLDER
 *
 * A request has "messages", and may have "kwargs", "add_generation_prompt",
 * "continue_final_message" and a "template" that overrides the folder's. The reply has the "text".
 * The date is Thursday 29 February 2024, 13:05:09. */
#include "tests/text/driver.h"
#include "text/chat.h"

static lks_status answer(void *folder, const json_t *request, json_t *reply, lks_error *err)
{
    static const struct tm now = {.tm_year = 124,
                                  .tm_mon = 1,
                                  .tm_mday = 29,
                                  .tm_wday = 4,
                                  .tm_yday = 59,
                                  .tm_hour = 13,
                                  .tm_min = 5,
                                  .tm_sec = 9};
    const lks_chat_request chat_request = {
        .messages = json_object_get(request, "messages"),
        .kwargs = json_object_get(request, "kwargs"),
        .add_generation_prompt = json_is_true(json_object_get(request, "add_generation_prompt")),
        .continue_final_message = json_is_true(json_object_get(request, "continue_final_message")),
        .now = now};
    lks_buf text = {0};
    lks_chat *chat;

    LKS_TRY(
        lks_chat_load(folder, json_string_value(json_object_get(request, "template")), &chat, err));
    const lks_status rc = lks_chat_render(chat, &chat_request, &text, err);
    json_object_set_new(reply, "text", driver_take_text(&text));
    lks_chat_destroy(chat);
    return rc;
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fputs("usage: chat_driver FOLDER\n", stderr);
        return 2;
    }
    return driver_serve(answer, argv[1]);
}
