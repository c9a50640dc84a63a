#include <inttypes.h>

#include "cli/generate/conversation.h"
#include "cli/generate/defaults.h"
#include "cli/generate/format.h"
#include "cli/generate/result.h"

static const char *const own_fields[] = {"id", "prompt", "messages", NULL};

/* Under --chat. Token ids stay as they are. */
static void turn_prompt_into_messages(json_t *fields)
{
    const json_t *prompt = json_object_get(fields, "prompt");

    if (!json_is_string(prompt) || lks_is_given(json_object_get(fields, "messages")))
        return;

    json_t *messages = json_array();

    lks_conversation_add(messages, "user", json_string_value(prompt), json_string_length(prompt));
    json_object_set_new(fields, "messages", messages);
    json_object_del(fields, "prompt");
}

static lks_status read_line(lks_batch_item *item, json_t *fields, lks_error *err)
{
    const lks_batch_setup *setup = item->setup;
    lks_request *request = item->requests = lks_alloc(1, sizeof *request);
    lks_answer *answer = item->answers = lks_alloc(1, sizeof *answer);

    item->n_requests = 1;
    if (!item->id)
        item->id = lks_format("%" PRIu64, LKS_MAX(item->line, 1));
    lks_request_init(request, setup->runtime->model);
    LKS_TRY(lks_request_read(request, setup->defaults, own_fields, err));
    LKS_TRY(lks_request_read(request, fields, own_fields, err));
    if (setup->options->chat)
        turn_prompt_into_messages(fields);
    lks_conversation_lead(json_object_get(fields, "messages"), setup->options->system_prompt);
    LKS_TRY(lks_request_set_input(request, setup->runtime->model, fields, err));
    item->drawn_seed = !request->has_seed;
    LKS_TRY(lks_request_complete(request, &setup->runtime->capacity, LKS_BATCH_MAX_TOKENS, err));
    LKS_TRY(
        lks_requests_compile(request, 1, setup->runtime->model, &setup->runtime->capacity, err));
    item->n_results = request->n;
    lks_answer_init(answer, request->n);
    for (int32_t i = 0; i < request->n && request->echoed.size > 0; i++)
        lks_buf_add(&answer->choices[i].text, request->echoed.data, request->echoed.size);
    return LKS_OK;
}

static void gather(lks_batch_item *item, const lks_delta *delta)
{
    lks_answer_add(item->answers, delta);
}

static void write_result(lks_batch_item *item, int32_t index, lks_buf *out)
{
    lks_result_line(out, item->id, item->requests, item->answers, index, item->setup->runtime);
}

static void write_error(const lks_batch_item *item, lks_buf *out)
{
    lks_error_line(out, item->id ? item->id : "null", item->error->message);
}

static void free_line(lks_batch_item *item)
{
    if (item->n_requests == 0)
        return;
    lks_request_free(item->requests);
    lks_answer_free(item->answers);
    free(item->requests);
    free(item->answers);
    item->n_requests = 0;
}

const lks_batch_format lks_native_format = {"id",         read_line,   gather,
                                            write_result, write_error, free_line};
