#include "coordinator/api/http/logprobs.h"

#include "coordinator/request/json_text.h"
#include "text/utf8.h"

static lks_text bytes_of(const lks_completion *c, int32_t token)
{
    lks_text bytes = {"", 0};

    if (c->tokenizer)
        bytes.data = lks_tokenizer_bytes(c->tokenizer, token, &bytes.size);
    return bytes;
}

/* A completion spells out a part of a character, as OpenAI does, because its tokens are keys. */
static void put_token(lks_buf *out, const lks_completion *c, int32_t token, bool spell_parts)
{
    const lks_text bytes = bytes_of(c, token);

    if (c->tokens_as_ids) {
        lks_buf_printf(out, "\"token_id:%d\"", token);
    } else if (spell_parts && lks_utf8_valid(bytes.data, bytes.size) < bytes.size) {
        lks_buf_puts(out, "\"bytes:");
        for (size_t i = 0; i < bytes.size; i++)
            lks_buf_printf(out, "\\\\x%02x", (unsigned char)bytes.data[i]);
        lks_buf_putc(out, '"');
    } else {
        lks_json_string(out, bytes.data, bytes.size);
    }
}

typedef struct {
    int32_t token, rank;
    float logprob;
} ranked;

/* Fills list[LKS_MAX_TOP_LOGPROBS + 1] as vLLM orders it: the token itself, and then the others
 * among the best `wanted`. Returns how many there are. */
static int alternatives(const lks_score_list *scores, const lks_score *score, int32_t wanted,
                        ranked *list)
{
    int count = 0;

    list[count++] = (ranked){score->token, score->rank, score->logprob};
    for (int32_t i = 0; i < LKS_MIN(score->n_top, wanted); i++) {
        const lks_alternative *top = &scores->tops.items[score->first_top + (size_t)i];

        if (top->token != score->token)
            list[count++] = (ranked){top->token, i + 1, top->logprob};
    }
    return count;
}

/* The four lists of a completion's logprobs, as they grow. */
typedef struct {
    const lks_completion *completion;
    lks_cursor *cursor;
    int32_t wanted; /* alternatives in each row */
    lks_buf tokens, logprobs, tops, offsets, scratch;
} columns;

typedef struct {
    lks_text bytes;
    float logprob;
    int index;
} key;

static int by_bytes_then_best(const void *left, const void *right)
{
    const key *a = left, *b = right;

    if (a->bytes.size != b->bytes.size)
        return a->bytes.size < b->bytes.size ? -1 : 1;
    if (!lks_text_equal(a->bytes, b->bytes))
        return memcmp(a->bytes.data, b->bytes.data, a->bytes.size);
    if (a->logprob != b->logprob)
        return a->logprob > b->logprob ? -1 : 1;
    return a->index - b->index;
}

/* Two tokens may have the same bytes. The better one gets the key, or else the earlier, and the
 * other's token becomes -1. */
static void drop_repeats(const lks_completion *c, ranked *list, int count)
{
    key keys[LKS_MAX_TOP_LOGPROBS + 1];

    for (int i = 0; i < count; i++)
        keys[i] = (key){bytes_of(c, list[i].token), list[i].logprob, i};
    qsort(keys, (size_t)count, sizeof *keys, by_bytes_then_best);
    for (int i = 1; i < count; i++)
        if (lks_text_equal(keys[i - 1].bytes, keys[i].bytes))
            list[keys[i].index].token = -1;
}

static void put_top_object(lks_buf *out, const lks_completion *c, const lks_score_list *scores,
                           const lks_score *score, int32_t wanted)
{
    ranked list[LKS_MAX_TOP_LOGPROBS + 1];
    const int count = alternatives(scores, score, wanted, list);

    if (!c->tokens_as_ids)
        drop_repeats(c, list, count);
    for (int i = 0, written = 0; i < count; i++) {
        if (list[i].token < 0)
            continue;
        lks_buf_putc(out, written++ ? ',' : '{');
        put_token(out, c, list[i].token, true);
        lks_buf_putc(out, ':');
        lks_json_logprob(out, list[i].logprob);
    }
    lks_buf_putc(out, '}');
}

/* `score` is NULL for a prompt's first token, which nothing predicts. */
static void add_row(columns *t, int32_t token, const lks_score_list *scores, const lks_score *score)
{
    const char *comma = t->tokens.size ? "," : "";

    lks_buf_puts(&t->tokens, comma);
    put_token(&t->tokens, t->completion, token, true);
    lks_buf_printf(&t->offsets, "%s%zu", comma, t->cursor->offset);
    lks_buf_puts(&t->logprobs, score ? comma : "null");
    lks_buf_puts(&t->tops, score ? comma : "null");
    if (score) {
        lks_json_logprob(&t->logprobs, score->logprob);
        put_top_object(&t->tops, t->completion, scores, score, t->wanted);
    }
}

static size_t count_characters(const lks_buf *text)
{
    size_t count = 0;

    for (size_t i = 0; i < text->size; i++)
        count += (text->data[i] & 0xC0) != 0x80;
    return count;
}

static void advance(columns *t, lks_detokenizer *decoder, int32_t token)
{
    lks_buf_truncate(&t->scratch, 0);
    if (decoder)
        lks_detokenizer_push(decoder, token, &t->scratch);
    t->cursor->offset += count_characters(&t->scratch);
}

static lks_detokenizer *open_decoder(const lks_completion *c,
                                     const lks_detokenizer_options *options)
{
    return c->tokenizer ? lks_detokenizer_create(c->tokenizer, options) : NULL;
}

static void add_prompt(columns *t, const lks_request *request, const lks_score_list *scores)
{
    const lks_completion *c = t->completion;
    /* As in vLLM, truncation leaves what the tokenizer added out of the rows too. */
    const bool bare = request->truncate_prompt_tokens != 0;
    const size_t end = request->prompt.count - (bare ? request->added_after : 0);
    lks_detokenizer *decoder = open_decoder(c, &(lks_detokenizer_options){0});

    for (size_t i = bare ? request->added_before : 0; i < end; i++) {
        const int32_t token = request->prompt.items[i];

        add_row(t, token, scores, i > 0 ? &scores->scores.items[i - 1] : NULL);
        if (i >= request->added_before) /* What the tokenizer added is not in the text. */
            advance(t, decoder, token);
    }
    lks_detokenizer_destroy(decoder);
    t->cursor->offset = count_characters(&request->echoed);
}

static void add_output(columns *t, const lks_request *request, const lks_score_list *scores)
{
    const lks_detokenizer_options options = {.prompt = request->prompt.items,
                                             .prompt_count = request->prompt.count,
                                             .skip_special_tokens = request->skip_special_tokens};

    t->wanted = request->sampling.logprobs;
    if (!t->cursor->decoder)
        t->cursor->decoder = open_decoder(t->completion, &options);
    for (size_t i = 0; i < scores->scores.count; i++) {
        add_row(t, scores->scores.items[i].token, scores, &scores->scores.items[i]);
        advance(t, t->cursor->decoder, scores->scores.items[i].token);
    }
}

static void put_column(lks_buf *out, const char *start, lks_buf *column)
{
    lks_buf_puts(out, start);
    lks_buf_add(out, lks_buf_text(column).data, column->size);
    lks_buf_free(column);
}

void lks_put_completion_logprobs(lks_buf *out, lks_completion *c, size_t index, bool prompt,
                                 const lks_score_list *output)
{
    const size_t which = index / (size_t)c->n;
    columns t = {.completion = c, .cursor = &c->cursors[index], .wanted = c->logprobs};

    if (prompt)
        add_prompt(&t, &c->requests.items[which], &c->answers[which].prompt);
    if (output)
        add_output(&t, &c->requests.items[which], output);
    put_column(out, "{\"tokens\":[", &t.tokens);
    put_column(out, "],\"token_logprobs\":[", &t.logprobs);
    put_column(out, "],\"top_logprobs\":[", &t.tops);
    put_column(out, "],\"text_offset\":[", &t.offsets);
    lks_buf_puts(out, "]}");
    lks_buf_free(&t.scratch);
}

/* Leaves the object open. */
static void put_chat_token(lks_buf *out, const lks_completion *c, lks_alternative item, bool comma)
{
    const lks_text bytes = bytes_of(c, item.token);

    lks_buf_puts(out, comma ? ",{\"token\":" : "{\"token\":");
    put_token(out, c, item.token, false);
    lks_buf_puts(out, ",\"logprob\":");
    lks_json_logprob(out, item.logprob);
    lks_buf_puts(out, ",\"bytes\":[");
    for (size_t i = 0; i < bytes.size; i++)
        lks_buf_printf(out, "%s%d", i ? "," : "", (unsigned char)bytes.data[i]);
    lks_buf_putc(out, ']');
}

/* As in vLLM, the token itself leads those of logprob_token_ids. */
static void put_chat_tops(lks_buf *out, const lks_completion *c, const lks_score_list *scores,
                          const lks_score *score)
{
    const bool leads = c->requests.items[0].sampling.n_logprob_token_ids > 0;

    if (leads) {
        put_chat_token(out, c, (lks_alternative){score->token, score->logprob}, false);
        lks_buf_putc(out, '}');
    }
    for (int32_t k = 0; k < score->n_top; k++) {
        const lks_alternative top = scores->tops.items[score->first_top + (size_t)k];

        if (leads && top.token == score->token)
            continue;
        put_chat_token(out, c, top, leads || k > 0);
        lks_buf_putc(out, '}');
    }
}

void lks_put_chat_logprobs(lks_buf *out, const lks_completion *c, const lks_score_list *output)
{
    lks_buf_puts(out, "{\"content\":[");
    for (size_t i = 0; i < output->scores.count; i++) {
        const lks_score *score = &output->scores.items[i];

        put_chat_token(out, c, (lks_alternative){score->token, score->logprob}, i > 0);
        lks_buf_puts(out, ",\"top_logprobs\":[");
        put_chat_tops(out, c, output, score);
        lks_buf_puts(out, "]}");
    }
    lks_buf_puts(out, "],\"refusal\":null}");
}

void lks_put_prompt_logprobs(lks_buf *out, const lks_completion *c, const lks_score_list *prompt)
{
    lks_buf_puts(out, "[null");
    for (size_t i = 0; i < prompt->scores.count; i++) {
        const lks_score *score = &prompt->scores.items[i];
        ranked list[LKS_MAX_TOP_LOGPROBS + 1];
        const int count = alternatives(prompt, score, c->prompt_logprobs, list);

        for (int k = 0; k < count; k++) {
            lks_buf_printf(out, "%s\"%d\":{\"logprob\":", k ? "," : ",{", list[k].token);
            lks_json_logprob(out, list[k].logprob);
            lks_buf_printf(out, ",\"rank\":%d,\"decoded_token\":", list[k].rank);
            put_token(out, c, list[k].token, false);
            lks_buf_putc(out, '}');
        }
        lks_buf_putc(out, '}');
    }
    lks_buf_putc(out, ']');
}
