/* A whole reply and a stream's events are written by the same functions, so that they agree. Each
 * has every member of vLLM's, with null for what was not asked for or what Lockstep lacks. */
#include <inttypes.h>

#include "coordinator/api/http/completion.h"
#include "coordinator/api/http/logprobs.h"
#include "coordinator/api/http/provenance.h"
#include "coordinator/request/json_text.h"
#include "coordinator/request/reply/message.h"
#include "coordinator/request/routed_experts.h"
#include "text/utf8.h"

/* One choice, and which parts of it to write. */
typedef struct {
    size_t index; /* in the reply, which counts through the choices of all prompts */
    const lks_request *request;
    const lks_score_list *prompt; /* or NULL */
    lks_choice *output;           /* or NULL */
} view;

static view view_of(const lks_completion *c, size_t prompt, size_t choice, bool scores, bool output)
{
    const lks_answer *answer = &c->answers[prompt];

    return (view){prompt * (size_t)c->n + choice, &c->requests.items[prompt],
                  scores ? &answer->prompt : NULL, output ? &answer->choices[choice] : NULL};
}

void lks_completion_write_envelope(lks_completion *c, const lks_server *server, const char *id)
{
    const char *date = c->requests.items[0].chat_date;
    lks_buf *out = &c->envelope;

    lks_buf_puts(out, c->stream ? "data: {\"id\":" : "{\"id\":");
    lks_json_string(out, id, strlen(id));
    lks_buf_printf(out, ",\"object\":\"%s\",\"created\":%lld,\"model\":",
                   !c->chat    ? "text_completion"
                   : c->stream ? "chat.completion.chunk"
                               : "chat.completion",
                   (long long)time(NULL));
    lks_json_string(out, server->model_name, strlen(server->model_name));
    if (date[0])
        lks_buf_printf(out, ",\"chat_template_date\":\"%s\"", date);
    c->fingerprint = lks_reply_fingerprint(server->runtime, "");
}

/* The seed of these requests is one number if they share it, and otherwise a list. */
static void put_seed_and_open_choices(lks_buf *out, const lks_request *requests, size_t count)
{
    bool shared = true;

    lks_buf_puts(out, ",\"seed\":");
    for (size_t i = 1; i < count; i++)
        shared &= requests[i].sampling.seed == requests[0].sampling.seed;
    for (size_t i = 0; i < (shared ? 1 : count); i++)
        lks_buf_printf(out, "%s%" PRId64,
                       shared ? ""
                       : i    ? ","
                              : "[",
                       (int64_t)requests[i].sampling.seed);
    lks_buf_puts(out, shared ? ",\"choices\":[" : "],\"choices\":[");
}

/* For what speaks of the whole reply. */
static void put_envelope(lks_buf *out, const lks_completion *c)
{
    lks_buf_add(out, c->envelope.data, c->envelope.size);
    lks_put_reply_fingerprint(out, c);
    put_seed_and_open_choices(out, c->requests.items, c->requests.count);
}

static const lks_answer *answer_of(const lks_completion *c, const view *v)
{
    return &c->answers[v->index / (size_t)c->n];
}

static void put_event_envelope(lks_buf *out, const lks_completion *c, const view *v)
{
    lks_buf_add(out, c->envelope.data, c->envelope.size);
    if (v->output)
        lks_put_event_fingerprint(out, c, &v->output->weights,
                                  c->cursors[v->index].sent_tokens -
                                      v->output->output.scores.count);
    else
        lks_put_event_fingerprint(out, c, &answer_of(c, v)->prompt_weights, 0);
    put_seed_and_open_choices(out, v->request, 1);
}

/* Leaves the object open. */
static void put_counts(lks_buf *out, size_t prompt_tokens, size_t output_tokens)
{
    lks_buf_printf(
        out, ",\"usage\":{\"prompt_tokens\":%zu,\"completion_tokens\":%zu,\"total_tokens\":%zu",
        prompt_tokens, output_tokens, prompt_tokens + output_tokens);
}

static void put_usage(lks_buf *out, const lks_completion *c)
{
    size_t cached = 0;

    for (size_t i = 0; i < c->requests.count; i++)
        cached += (size_t)c->answers[i].cached_tokens;
    put_counts(out, c->prompt_tokens, c->output_tokens);
    lks_buf_printf(out, ",\"prompt_tokens_details\":{\"cached_tokens\":%zu", cached);
    lks_buf_puts(out,
                 c->stream ? "}" : ",\"created_cache_tokens\":null,\"multimodal_tokens\":null}");
    if (c->requests.items[0].reply.reasoning)
        lks_buf_printf(out, ",\"completion_tokens_details\":{\"reasoning_tokens\":%zu}",
                       c->reasoning_tokens);
    else if (!c->stream)
        lks_buf_puts(out, ",\"completion_tokens_details\":null");
    lks_buf_putc(out, '}');
}

/* As in vLLM, a completion has these in each choice, and a chat beside its choices. They are all
 * null unless `shown`. */
static void put_prompt_fields(lks_buf *out, const lks_completion *c, const view *v, bool shown)
{
    lks_buf_puts(out, ",\"prompt_token_ids\":");
    if (shown && c->return_token_ids)
        lks_json_ids(out, v->request->prompt.items, v->request->prompt.count);
    else
        lks_buf_puts(out, "null");

    if (shown && c->prompt_logprobs >= 0) {
        lks_buf_puts(out, ",\"prompt_logprobs\":");
        lks_put_prompt_logprobs(out, c, v->prompt);
    } else if (!c->stream) {
        lks_buf_puts(out, ",\"prompt_logprobs\":null");
    }

    if (shown)
        lks_put_prompt_weight_versions(out, c, answer_of(c, v), c->stream);

    if (shown && c->return_prompt_text) {
        lks_buf_puts(out, ",\"prompt_text\":");
        lks_json_string(out, c->prompt_text.data, c->prompt_text.size);
    } else if (c->chat) {
        lks_buf_puts(out, ",\"prompt_text\":null");
    }
}

static void put_text(lks_buf *out, const view *v)
{
    const lks_text none = {"", 0};
    const lks_text echoed = v->prompt ? lks_buf_text(&v->request->echoed) : none;
    const lks_text output = v->output ? lks_buf_text(&v->output->text) : none;

    if (echoed.size + output.size == 0 && v->output && v->output->parts.count > 0) {
        lks_buf_puts(out, "null"); /* There is only reasoning, or calls. */
        return;
    }
    lks_buf_putc(out, '"');
    lks_json_characters(out, echoed.data, echoed.size);
    lks_json_characters(out, output.data, output.size);
    lks_buf_putc(out, '"');
}

static void put_message(lks_buf *out, const lks_completion *c, const view *v)
{
    lks_buf_puts(out, c->stream ? ",\"delta\":{" : ",\"message\":{");
    if (v->prompt) {
        lks_buf_puts(out, "\"role\":");
        lks_json_string(out, c->role, strlen(c->role));
        lks_buf_putc(out, ',');
    }
    lks_buf_puts(out, "\"content\":");
    put_text(out, v);
    if (!c->stream)
        lks_buf_puts(out, ",\"refusal\":null,\"audio\":null,\"function_call\":null");

    const bool reasoned = v->output && lks_message_put_parts(out, &v->output->parts, c->stream);

    lks_buf_puts(out, reasoned || c->stream ? "}" : ",\"reasoning\":null}");
}

static void put_logprobs(lks_buf *out, lks_completion *c, const view *v)
{
    const lks_score_list *output = v->output ? &v->output->output : NULL;
    const bool prompt = v->prompt && c->echo && !c->chat;

    lks_buf_puts(out, ",\"logprobs\":");
    if (c->logprobs < 0 || (!output && !prompt))
        lks_buf_puts(out, "null");
    else if (!c->chat)
        lks_put_completion_logprobs(out, c, v->index, prompt, output);
    else
        lks_put_chat_logprobs(out, c, output);
}

static void put_finish(lks_buf *out, const lks_completion *c, const view *v)
{
    const lks_choice *choice = v->output;

    if (!choice || choice->finish == LKS_REASON_NONE) {
        lks_buf_puts(out, c->chat ? ",\"finish_reason\":null"
                                  : ",\"finish_reason\":null,\"stop_reason\":null");
        return;
    }
    lks_buf_printf(out, ",\"finish_reason\":\"%s\",\"stop_reason\":",
                   lks_choice_finish_name(choice, v->request));
    if (choice->stop_string != LKS_NO_STOP) {
        const lks_stop_string *stop = &v->request->stops.items[choice->stop_string];

        lks_json_string(out, stop->text, stop->size);
    } else if (choice->stop_token >= 0) {
        lks_buf_printf(out, "%d", choice->stop_token);
    } else {
        lks_buf_puts(out, "null");
    }
}

static void put_token_ids(lks_buf *out, const lks_completion *c, const view *v)
{
    /* Without a tokenizer, the ids are all that there is. */
    if (!c->return_token_ids && c->tokenizer) {
        lks_buf_puts(out, ",\"token_ids\":null");
        return;
    }
    lks_buf_puts(out, ",\"token_ids\":[");
    for (size_t i = 0; v->output && i < v->output->output.scores.count; i++)
        lks_buf_printf(out, "%s%d", i ? "," : "", v->output->output.scores.items[i].token);
    lks_buf_putc(out, ']');
}

static void put_choice(lks_buf *out, lks_completion *c, const view *v)
{
    lks_buf_printf(out, "{\"index\":%zu", v->index);
    if (c->chat) {
        put_message(out, c, v);
    } else {
        lks_buf_puts(out, ",\"text\":");
        put_text(out, v);
    }
    put_logprobs(out, c, v);
    put_finish(out, c, v);
    if (!c->chat || v->output)
        put_token_ids(out, c, v);
    if (!c->chat)
        put_prompt_fields(out, c, v, v->prompt != NULL);
    if (!c->stream) {
        lks_buf_puts(out, ",\"routed_experts\":");
        lks_json_routed_experts(out, v->request, &c->answers[v->index / (size_t)c->n],
                                (int32_t)(v->index % (size_t)c->n), c->config);
    }
    if (!c->chat || (v->output && v->output->finish != LKS_REASON_NONE))
        lks_put_weight_versions(out, c, v->output);
    lks_buf_putc(out, '}');
}

void lks_completion_write_whole(lks_completion *c, lks_buf *out)
{
    const view first = view_of(c, 0, 0, true, true);

    put_envelope(out, c);
    for (size_t prompt = 0; prompt < c->requests.count; prompt++) {
        for (size_t choice = 0; choice < (size_t)c->n; choice++) {
            const view v = view_of(c, prompt, choice, true, true);

            lks_buf_puts(out, v.index ? "," : "");
            put_choice(out, c, &v);
        }
    }
    lks_buf_putc(out, ']');
    if (c->chat)
        put_prompt_fields(out, c, &first, true);
    put_usage(out, c);
    lks_buf_puts(out, ",\"service_tier\":null,\"kv_transfer_params\":null,"
                      "\"ec_transfer_params\":null,\"metrics\":null}");
}

static void put_event(lks_buf *out, lks_completion *c, const view *v)
{
    put_event_envelope(out, c, v);
    put_choice(out, c, v);
    lks_buf_putc(out, ']');
    if (c->chat && v->prompt)
        put_prompt_fields(out, c, v, v->index == 0);
    else
        lks_buf_puts(out, ",\"kv_transfer_params\":null");
    if (c->continuous_usage) {
        put_counts(out, v->request->prompt.count, c->cursors[v->index].sent_tokens);
        lks_buf_putc(out, '}');
    } else if (c->include_usage) {
        lks_buf_puts(out, ",\"usage\":null");
    }
    lks_buf_puts(out, "}\n\n");
}

void lks_completion_write_opening(lks_completion *c, lks_buf *out)
{
    if (!c->chat && !c->echo && !c->return_token_ids && c->prompt_logprobs < 0)
        return;
    for (size_t prompt = 0; prompt < c->requests.count; prompt++) {
        for (size_t choice = 0; choice < (size_t)c->n; choice++) {
            const view v = view_of(c, prompt, choice, true, false);

            put_event(out, c, &v);
        }
    }
}

void lks_completion_write_news(lks_completion *c, int32_t prompt, int32_t choice, lks_buf *out)
{
    const view v = view_of(c, (size_t)prompt, (size_t)choice, false, true);
    lks_cursor *cursor = &c->cursors[v.index];
    lks_score_list *tokens = &v.output->output;

    if (cursor->ended || (tokens->scores.count == 0 && !v.output->finish))
        return;
    cursor->ended = v.output->finish != LKS_REASON_NONE;
    cursor->sent_tokens += tokens->scores.count;
    put_event(out, c, &v);
    tokens->scores.count = tokens->tops.count = 0;
    lks_buf_truncate(&v.output->text, 0);
    lks_parts_clear(&v.output->parts);
}

void lks_completion_write_usage_event(const lks_completion *c, lks_buf *out)
{
    put_envelope(out, c);
    lks_buf_putc(out, ']');
    put_usage(out, c);
    lks_buf_puts(out, "}\n\n");
}
