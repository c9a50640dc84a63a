/* The dialect of /v1/responses. Each block is an item of the output. */
#include <inttypes.h>
#include <stdio.h>
#include <time.h>

#include "coordinator/api/http/blocks.h"
#include "coordinator/api/http/dialect.h"
#include "coordinator/api/http/provenance.h"
#include "text/files.h"

typedef struct {
    const char *type, *id_prefix;
    const char *part;   /* the start of the one part that holds its text, if it has parts */
    const char *member; /* that holds its text */
    const char *events; /* the stem of the names of those that carry its text */
    const char *more;   /* other members of the item */
} item_kind;

static const item_kind message = {
    "message", "msg",         "{\"type\":\"output_text\",\"annotations\":[],\"logprobs\":[]",
    "text",    "output_text", ",\"role\":\"assistant\""};
static const item_kind reasoning = {
    "reasoning", "rs", "{\"type\":\"reasoning_text\"", "text", "reasoning_text", ",\"summary\":[]"};
static const item_kind function_call = {"function_call",           "fc", NULL, "arguments",
                                        "function_call_arguments", ""};
static const item_kind custom_call = {"custom_tool_call",       "ctc", NULL, "input",
                                      "custom_tool_call_input", ""};

/* NULL unless the block calls a tool that was offered. */
static const json_t *tool_of(const lks_generation *g, const lks_part *block)
{
    return block->kind == LKS_PART_CALL ? json_object_get(g->tools, block->name) : NULL;
}

static const item_kind *kind_at(const lks_generation *g, size_t index)
{
    const lks_part *block = lks_block_at(g, index);

    if (block->kind != LKS_PART_CALL)
        return block->kind == LKS_PART_REASONING ? &reasoning : &message;
    return lks_field_flag(tool_of(g, block), "custom", false) ? &custom_call : &function_call;
}

/* A client sends the items back, so a run that is repeated must give them the same ids. */
static void put_id(lks_buf *out, const char *name, const lks_generation *g, size_t index)
{
    lks_buf_printf(out, ",\"%s\":\"%s_%016" PRIx64 "%04zx\"", name, kind_at(g, index)->id_prefix,
                   g->item_hash, index);
}

/* All of an item's text. That of a custom tool's call is the one argument of its function. */
static void put_text(lks_buf *out, const char *name, const lks_generation *g, size_t index)
{
    const lks_text text = lks_buf_text(&lks_block_at(g, index)->text);
    json_t *arguments = kind_at(g, index) == &custom_call
                            ? json_loadb(text.data, text.size, JSON_ALLOW_NUL, NULL)
                            : NULL;
    const lks_text input = lks_field_text(json_object_get(arguments, "input"));

    lks_put_member(out, name, input.data ? input : text);
    json_decref(arguments);
}

static void put_body(lks_buf *out, const lks_generation *g, size_t index, bool done)
{
    if (done)
        put_text(out, kind_at(g, index)->member, g, index);
    else
        lks_put_member(out, kind_at(g, index)->member, lks_text_of(""));
}

static void put_part(lks_buf *out, const lks_generation *g, size_t index, bool done)
{
    lks_buf_puts(out, kind_at(g, index)->part);
    put_body(out, g, index, done);
    lks_buf_putc(out, '}');
}

static void put_call(lks_buf *out, const lks_generation *g, const lks_part *block)
{
    const json_t *tool = tool_of(g, block), *space = json_object_get(tool, "namespace");

    lks_put_member(out, "call_id", lks_text_of(block->id));
    lks_put_member(out, "name",
                   tool ? lks_field_text(json_object_get(tool, "name")) : lks_text_of(block->name));
    if (space)
        lks_put_member(out, "namespace", lks_field_text(space));
}

static bool was_cut(const lks_generation *g)
{
    return lks_blocks_choice(g)->finish == LKS_REASON_LENGTH;
}

static void put_item(lks_buf *out, const lks_generation *g, size_t index, bool done)
{
    const item_kind *kind = kind_at(g, index);
    const bool cut = was_cut(g) && index + 1 == lks_blocks_choice(g)->parts.count;

    lks_buf_printf(out, "{\"type\":\"%s\"", kind->type);
    put_id(out, "id", g, index);
    lks_buf_printf(out, ",\"status\":\"%s\"%s",
                   !done ? "in_progress"
                   : cut ? "incomplete"
                         : "completed",
                   kind->more);
    if (kind->part) {
        lks_buf_puts(out, ",\"content\":[");
        if (done)
            put_part(out, g, index, true);
        lks_buf_putc(out, ']');
    } else {
        put_call(out, g, lks_block_at(g, index));
        put_body(out, g, index, done);
    }
    lks_buf_putc(out, '}');
}

/* Leaves the object open. */
static void put_response(lks_buf *out, const lks_generation *g, const char *status, size_t n_items)
{
    lks_buf_add(out, g->completion->envelope.data, g->completion->envelope.size);
    lks_put_provenance(out, g->completion);
    lks_buf_add(out, g->settings.data, g->settings.size);
    lks_buf_printf(out, ",\"status\":\"%s\",\"output\":[", status);
    for (size_t i = 0; i < n_items; i++) {
        lks_buf_puts(out, i ? "," : "");
        put_item(out, g, i, true);
    }
    lks_buf_putc(out, ']');
}

static void put_finished_response(lks_buf *out, const lks_generation *g)
{
    const lks_completion *c = g->completion;
    const lks_choice *choice = lks_blocks_choice(g);

    put_response(out, g, was_cut(g) ? "incomplete" : "completed", choice->parts.count);
    lks_buf_printf(out,
                   ",\"error\":null,\"incomplete_details\":%s,\"usage\":{\"input_tokens\":%zu,"
                   "\"input_tokens_details\":{\"cached_tokens\":%d,\"cache_write_tokens\":0},"
                   "\"output_tokens\":%zu,\"output_tokens_details\":{\"reasoning_tokens\":%d},"
                   "\"total_tokens\":%zu}}",
                   was_cut(g) ? "{\"reason\":\"max_output_tokens\"}" : "null", c->prompt_tokens,
                   c->answers[0].cached_tokens, c->output_tokens, choice->reasoning_tokens,
                   c->prompt_tokens + c->output_tokens);
}

static void begin(lks_exchange *x)
{
    lks_blocks_write_envelope(x);
    lks_buf_printf(&lks_exchange_completion(x)->envelope,
                   ",\"object\":\"response\",\"created_at\":%lld", (long long)time(NULL));
}

static void write_whole(lks_exchange *x)
{
    put_finished_response(&x->text, x->state);
}

static void start_event(lks_generation *g, const char *type, lks_buf *out)
{
    lks_event_start(g, type, out);
    lks_buf_printf(out, ",\"sequence_number\":%zu", g->n_events - 1);
}

static void start_response_event(lks_generation *g, const char *type, lks_buf *out)
{
    start_event(g, type, out);
    lks_buf_puts(out, ",\"response\":");
}

static void start_response(lks_generation *g, lks_buf *out)
{
    static const char *const types[] = {"response.created", "response.in_progress"};

    for (size_t i = 0; i < LKS_COUNT(types); i++) {
        start_response_event(g, types[i], out);
        put_response(out, g, "in_progress", 0);
        lks_buf_puts(out, ",\"error\":null,\"incomplete_details\":null,\"usage\":null}");
        lks_event_end(out);
    }
}

static void put_item_event(lks_generation *g, size_t index, bool done, lks_buf *out)
{
    start_event(g, done ? "response.output_item.done" : "response.output_item.added", out);
    lks_buf_printf(out, ",\"output_index\":%zu,\"item\":", index);
    put_item(out, g, index, done);
    lks_event_end(out);
}

/* An event about what is inside an item: response.STEM.STAGE. */
static void start_inner_event(lks_generation *g, size_t index, const char *stem, const char *stage,
                              lks_buf *out)
{
    char type[64];

    snprintf(type, sizeof type, "response.%s.%s", stem, stage);
    start_event(g, type, out);
    put_id(out, "item_id", g, index);
    lks_buf_printf(out, ",\"output_index\":%zu%s", index,
                   kind_at(g, index)->part ? ",\"content_index\":0" : "");
}

static void put_part_event(lks_generation *g, size_t index, bool done, lks_buf *out)
{
    if (!kind_at(g, index)->part)
        return;
    start_inner_event(g, index, "content_part", done ? "done" : "added", out);
    lks_buf_puts(out, ",\"part\":");
    put_part(out, g, index, done);
    lks_event_end(out);
}

static void start_text_event(lks_generation *g, size_t index, const char *stage, lks_buf *out)
{
    start_inner_event(g, index, kind_at(g, index)->events, stage, out);
    if (kind_at(g, index) == &message)
        lks_buf_puts(out, ",\"logprobs\":[]");
}

static void open_item(lks_generation *g, size_t index, lks_buf *out)
{
    put_item_event(g, index, false, out);
    put_part_event(g, index, false, out);
}

static void add_to_item(lks_generation *g, size_t index, lks_text piece, lks_buf *out)
{
    if (kind_at(g, index) == &custom_call) /* Its input is known only once its JSON is whole. */
        return;
    start_text_event(g, index, "delta", out);
    lks_put_member(out, "delta", piece);
    lks_event_end(out);
}

static void close_item(lks_generation *g, size_t index, lks_buf *out)
{
    if (kind_at(g, index) == &custom_call) {
        start_text_event(g, index, "delta", out);
        put_text(out, "delta", g, index);
        lks_event_end(out);
    }
    start_text_event(g, index, "done", out);
    put_body(out, g, index, true);
    lks_event_end(out);
    put_part_event(g, index, true, out);
    put_item_event(g, index, true, out);
}

static void write_news(lks_exchange *x, int32_t prompt, int32_t choice)
{
    static const lks_block_writer writer = {start_response, open_item, add_to_item, close_item};

    (void)prompt, (void)choice;
    lks_blocks_write_news(x->state, &writer, &x->text);
}

static void write_closing(lks_exchange *x)
{
    lks_generation *g = x->state;

    start_response_event(g, was_cut(g) ? "response.incomplete" : "response.completed", &x->text);
    put_finished_response(&x->text, g);
    lks_event_end(&x->text);
}

/* Leaves the object open. */
static void put_cause(lks_buf *out, const lks_api_error *error)
{
    lks_buf_printf(out, "\"code\":\"%s\"",
                   error->status == 429 ? "rate_limit_exceeded" : "server_error");
    lks_put_member(out, "message", lks_text_of(error->cause.message));
}

/* OpenAI's SDK raises at an event that has an "error", and Codex waits for response.failed. */
static void write_failure(lks_exchange *x, const lks_api_error *error, lks_buf *out)
{
    lks_generation *g = x->state;

    if (g->n_events == 0)
        start_response(g, out);
    start_event(g, "error", out);
    lks_buf_putc(out, ',');
    put_cause(out, error);
    lks_buf_puts(out, ",\"param\":null,\"error\":{");
    put_cause(out, error);
    lks_buf_putc(out, '}');
    lks_event_end(out);

    start_response_event(g, "response.failed", out);
    put_response(out, g, "failed", g->n_closed);
    lks_buf_puts(out, ",\"incomplete_details\":null,\"usage\":null,\"error\":{");
    put_cause(out, error);
    lks_buf_puts(out, "}}");
    lks_event_end(out);
}

const lks_dialect lks_responses_dialect = {.keeps_output = true,
                                           .write_error = lks_write_openai_error,
                                           .write_failure = write_failure,
                                           .begin = begin,
                                           .write_whole = write_whole,
                                           .write_news = write_news,
                                           .write_closing = write_closing};
