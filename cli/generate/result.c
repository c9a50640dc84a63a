#include "cli/generate/result.h"

#include <inttypes.h>
#include <string.h>

#include "cli/generate/settings.h"
#include "coordinator/request/fingerprint.h"
#include "coordinator/request/json_text.h"
#include "coordinator/request/reply/message.h"
#include "coordinator/request/routed_experts.h"

static void put_ids(lks_buf *out, const lks_request *request, const lks_score_list *output)
{
    lks_buf_puts(out, ", \"prompt_token_ids\": [");
    for (size_t i = 0; i < request->prompt.count; i++)
        lks_buf_printf(out, "%s%d", i ? ", " : "", request->prompt.items[i]);
    lks_buf_puts(out, "], \"token_ids\": [");
    for (size_t i = 0; i < output->scores.count; i++)
        lks_buf_printf(out, "%s%d", i ? ", " : "", output->scores.items[i].token);
    lks_buf_putc(out, ']');
}

static void put_alternatives(lks_buf *out, const lks_score_list *list, const lks_score *score,
                             const lks_tokenizer *tokenizer)
{
    lks_buf text = {0};

    lks_buf_putc(out, '[');
    for (int32_t i = 0; i < score->n_top; i++) {
        const lks_alternative *top = &list->tops.items[score->first_top + (size_t)i];

        lks_buf_printf(out, "%s{\"token_id\": %d", i ? ", " : "", top->token);
        if (tokenizer) {
            lks_buf_truncate(&text, 0);
            lks_tokenizer_text(tokenizer, top->token, &text);
            lks_buf_puts(out, ", \"token\": ");
            lks_json_string(out, text.data, text.size);
        }
        lks_buf_puts(out, ", \"logprob\": ");
        lks_json_logprob(out, top->logprob);
        lks_buf_putc(out, '}');
    }
    lks_buf_putc(out, ']');
    lks_buf_free(&text);
}

/* Writes "logprobs", and "top_logprobs" if `tops`. Nothing predicts a prompt's first token. */
static void put_scores(lks_buf *out, const lks_score_list *list, bool of_prompt, bool tops,
                       const lks_tokenizer *tokenizer)
{
    const char *prefix = of_prompt ? "prompt_" : "", *first = of_prompt ? "null" : "";

    lks_buf_printf(out, ", \"%slogprobs\": [%s", prefix, first);
    for (size_t i = 0; i < list->scores.count; i++) {
        lks_buf_puts(out, i || of_prompt ? ", " : "");
        lks_json_logprob(out, list->scores.items[i].logprob);
    }
    lks_buf_putc(out, ']');
    if (!tops)
        return;
    lks_buf_printf(out, ", \"%stop_logprobs\": [%s", prefix, first);
    for (size_t i = 0; i < list->scores.count; i++) {
        lks_buf_puts(out, i || of_prompt ? ", " : "");
        put_alternatives(out, list, &list->scores.items[i], tokenizer);
    }
    lks_buf_putc(out, ']');
}

static void put_finish(lks_buf *out, const lks_request *request, const lks_choice *choice)
{
    lks_buf_printf(out, ", \"finish_reason\": \"%s\"", lks_choice_finish_name(choice, request));
    if (choice->stop_string != LKS_NO_STOP) {
        const lks_stop_string *stop = &request->stops.items[choice->stop_string];

        lks_buf_puts(out, ", \"stop_reason\": ");
        lks_json_string(out, stop->text, stop->size);
    } else if (choice->stop_token >= 0) {
        lks_buf_printf(out, ", \"stop_reason\": %d", choice->stop_token);
    }
}

void lks_result_line(lks_buf *out, const char *id, const lks_request *request,
                     const lks_answer *answer, int32_t index, const lks_runtime *runtime)
{
    const lks_tokenizer *tokenizer = runtime->model->tokenizer;
    const lks_sampling *sampling = &request->sampling;
    const lks_choice *choice = &answer->choices[index];

    lks_buf_printf(out, "{\"id\": %s", id);
    if (request->n > 1)
        lks_buf_printf(out, ", \"index\": %d", index);
    lks_buf_puts(out, ", \"text\": ");
    lks_json_string(out, choice->text.data, choice->text.size);
    lks_message_put_parts(out, &choice->parts, false);
    put_ids(out, request, &choice->output);
    put_scores(out, &choice->output, false, sampling->logprobs > 0, tokenizer);
    if (sampling->prompt_logprobs >= 0)
        put_scores(out, &answer->prompt, true, sampling->prompt_logprobs > 0, tokenizer);
    if (sampling->routed_experts) {
        lks_buf_puts(out, ", \"routed_experts\": ");
        lks_json_routed_experts(out, request, answer, index, &runtime->capacity);
    }
    lks_buf_printf(out, ", \"seed\": %" PRId64, (int64_t)sampling->seed);
    lks_buf_printf(out, ", \"settings_hash\": \"%s\"", lks_hash_settings(request).hex);
    lks_buf_printf(out, ", \"fingerprint\": \"%s\"",
                   lks_reply_fingerprint(runtime, request->chat_date).text);
    if (request->chat_date[0])
        lks_buf_printf(out, ", \"chat_template_date\": \"%s\"", request->chat_date);
    put_finish(out, request, choice);
    lks_buf_puts(out, "}\n");
}

void lks_error_line(lks_buf *out, const char *id, const char *message)
{
    lks_buf_printf(out, "{\"id\": %s, \"error\": ", id);
    lks_json_string(out, message, strlen(message));
    lks_buf_puts(out, "}\n");
}
