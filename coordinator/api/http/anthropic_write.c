/* The dialect of Anthropic's /v1/messages. */
#include "coordinator/api/http/blocks.h"
#include "coordinator/api/http/dialect.h"
#include "coordinator/api/http/provenance.h"
#include "coordinator/request/json_text.h"
#include "text/big_numbers.h"

/* Clients drop a thinking block that has no signature. Nothing checks it when it comes back. */
#define SIGNATURE "\"signature\":\"unsigned\""

static const struct {
    const char *type, *empty;        /* of a block, and its other members when it opens */
    const char *delta_type, *member; /* of a piece */
} kinds[] = {
    [LKS_PART_CONTENT] = {"text", "\"text\":\"\"", "text_delta", "text"},
    [LKS_PART_REASONING] = {"thinking", "\"thinking\":\"\",\"signature\":\"\"", "thinking_delta",
                            "thinking"},
    [LKS_PART_CALL] = {"tool_use", "\"input\":{}", "input_json_delta", "partial_json"},
};

static const char *error_type(int status)
{
    static const struct {
        int status;
        const char *type;
    } types[] = {{401, "authentication_error"}, {403, "permission_error"}, {404, "not_found_error"},
                 {413, "request_too_large"},    {429, "rate_limit_error"}, {500, "api_error"},
                 {503, "overloaded_error"}};

    for (size_t i = 0; i < LKS_COUNT(types); i++)
        if (types[i].status == status)
            return types[i].type;
    return "invalid_request_error";
}

static void write_error(const lks_exchange *x, const lks_api_error *error, lks_buf *out)
{
    /* Clients shorten a conversation when they see these words. */
    lks_buf_printf(out, "{\"type\":\"error\",\"error\":{\"type\":\"%s\",\"message\":\"%s",
                   error_type(error->status),
                   error->cause.status == LKS_ECONTEXT ? "prompt is too long: " : "");
    lks_json_characters(out, error->cause.message, strlen(error->cause.message));
    lks_buf_puts(out, "\"}");
    lks_put_member(out, "request_id", lks_text_of(lks_call_bare_id(x->call)));
    lks_buf_putc(out, '}');
}

static void write_failure(lks_exchange *x, const lks_api_error *error, lks_buf *out)
{
    lks_buf_puts(out, "event: error\ndata: ");
    write_error(x, error, out);
    lks_buf_puts(out, "\n\n");
}

/* Anthropic's input_tokens leaves out those that were cached. */
static void put_usage(lks_buf *out, const lks_generation *g, size_t output, int32_t thinking)
{
    const size_t cached = (size_t)g->completion->answers[0].cached_tokens;

    lks_buf_printf(out,
                   ",\"usage\":{\"input_tokens\":%zu,\"cache_read_input_tokens\":%zu,"
                   "\"cache_creation_input_tokens\":0,\"output_tokens\":%zu,"
                   "\"output_tokens_details\":{\"thinking_tokens\":%d}}",
                   g->completion->prompt_tokens - cached, cached, output, thinking);
}

static void put_final_usage(lks_buf *out, const lks_generation *g)
{
    put_usage(out, g, g->completion->output_tokens, lks_blocks_choice(g)->reasoning_tokens);
}

static const char *stop_reason(const lks_exchange *x)
{
    const lks_generation *g = x->state;
    const size_t length = g->completion->prompt_tokens + g->completion->output_tokens;
    const lks_choice *choice = lks_blocks_choice(g);

    if (choice->finish != LKS_REASON_STOP)
        return length == (size_t)x->server->runtime->capacity.max_model_len
                   ? "model_context_window_exceeded"
                   : "max_tokens";
    if (choice->stop_string != LKS_NO_STOP)
        return "stop_sequence";
    return choice->n_calls > 0 ? "tool_use" : "end_turn";
}

static void put_stop(lks_buf *out, const lks_exchange *x)
{
    const lks_generation *g = x->state;
    const lks_stop_string *stops = g->completion->requests.items[0].stops.items;
    const int which = lks_blocks_choice(g)->stop_string;

    lks_buf_printf(out, "\"stop_reason\":\"%s\"", stop_reason(x));
    if (which == LKS_NO_STOP)
        lks_buf_puts(out, ",\"stop_sequence\":null");
    else
        lks_put_member(out, "stop_sequence", (lks_text){stops[which].text, stops[which].size});
}

/* Up to the first of its blocks. */
static void put_message_start(lks_buf *out, const lks_generation *g)
{
    lks_buf_add(out, g->completion->envelope.data, g->completion->envelope.size);
    lks_put_provenance(out, g->completion);
    lks_buf_puts(out, ",\"type\":\"message\",\"role\":\"assistant\",\"content\":[");
}

static void put_block_start(lks_buf *out, const lks_part *block)
{
    lks_buf_printf(out, "{\"type\":\"%s\"", kinds[block->kind].type);
    if (block->kind == LKS_PART_CALL) {
        lks_put_member(out, "id", lks_text_of(block->id));
        lks_put_member(out, "name", lks_text_of(block->name));
    }
}

/* The arguments go as the model wrote them. Those that were cut short are no object, and the
 * stop_reason says so. */
static void put_input(lks_buf *out, lks_text arguments)
{
    json_t *parsed = lks_json_load_big(arguments, JSON_ALLOW_NUL, NULL);

    lks_buf_puts(out, ",\"input\":");
    if (json_is_object(parsed))
        lks_buf_add(out, arguments.data, arguments.size);
    else
        lks_buf_puts(out, "{}");
    json_decref(parsed);
}

static void write_whole(lks_exchange *x)
{
    const lks_generation *g = x->state;
    lks_buf *out = &x->text;

    put_message_start(out, g);
    for (size_t i = 0; i < lks_blocks_choice(g)->parts.count; i++) {
        const lks_part *block = lks_block_at(g, i);

        lks_buf_puts(out, i ? "," : "");
        put_block_start(out, block);
        if (block->kind == LKS_PART_CALL)
            put_input(out, lks_buf_text(&block->text));
        else
            lks_put_member(out, kinds[block->kind].member, lks_buf_text(&block->text));
        lks_buf_puts(out, block->kind == LKS_PART_REASONING ? "," SIGNATURE "}" : "}");
    }
    lks_buf_puts(out, "],");
    put_stop(out, x);
    put_final_usage(out, g);
    lks_buf_putc(out, '}');
}

static void start_message(lks_generation *g, lks_buf *out)
{
    lks_event_start(g, "message_start", out);
    lks_buf_puts(out, ",\"message\":");
    put_message_start(out, g);
    lks_buf_puts(out, "],\"stop_reason\":null,\"stop_sequence\":null");
    put_usage(out, g, 0, 0);
    lks_buf_putc(out, '}');
    lks_event_end(out);
}

static void open_block(lks_generation *g, size_t index, lks_buf *out)
{
    const lks_part *block = lks_block_at(g, index);

    lks_event_start(g, "content_block_start", out);
    lks_buf_printf(out, ",\"index\":%zu,\"content_block\":", index);
    put_block_start(out, block);
    lks_buf_printf(out, ",%s}", kinds[block->kind].empty);
    lks_event_end(out);
}

static void start_delta(lks_generation *g, size_t index, const char *type, lks_buf *out)
{
    lks_event_start(g, "content_block_delta", out);
    lks_buf_printf(out, ",\"index\":%zu,\"delta\":{\"type\":\"%s\"", index, type);
}

static void add_to_block(lks_generation *g, size_t index, lks_text piece, lks_buf *out)
{
    const lks_part_kind kind = lks_block_at(g, index)->kind;

    start_delta(g, index, kinds[kind].delta_type, out);
    lks_put_member(out, kinds[kind].member, piece);
    lks_buf_putc(out, '}');
    lks_event_end(out);
}

static void close_block(lks_generation *g, size_t index, lks_buf *out)
{
    if (lks_block_at(g, index)->kind == LKS_PART_REASONING) {
        start_delta(g, index, "signature_delta", out);
        lks_buf_puts(out, "," SIGNATURE "}");
        lks_event_end(out);
    }
    lks_event_start(g, "content_block_stop", out);
    lks_buf_printf(out, ",\"index\":%zu", index);
    lks_event_end(out);
}

static void write_news(lks_exchange *x, int32_t prompt, int32_t choice)
{
    static const lks_block_writer writer = {start_message, open_block, add_to_block, close_block};

    (void)prompt, (void)choice;
    lks_blocks_write_news(x->state, &writer, &x->text);
}

static void write_closing(lks_exchange *x)
{
    lks_generation *g = x->state;
    lks_buf *out = &x->text;

    lks_event_start(g, "message_delta", out);
    lks_buf_puts(out, ",\"delta\":{");
    put_stop(out, x);
    lks_buf_putc(out, '}');
    put_final_usage(out, g);
    if (g->completion->mixed || g->completion->return_weight_versions)
        lks_put_provenance(out, g->completion);
    lks_event_end(out);
    lks_event_start(g, "message_stop", out);
    lks_event_end(out);
}

const lks_dialect lks_anthropic_dialect = {.takes_x_api_key = true,
                                           .id_header = "Request-Id",
                                           .keeps_output = true,
                                           .write_error = write_error,
                                           .write_failure = write_failure,
                                           .begin = lks_blocks_write_envelope,
                                           .write_whole = write_whole,
                                           .write_news = write_news,
                                           .write_closing = write_closing};
