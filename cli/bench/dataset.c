#include "cli/bench/dataset.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "cli/bench/lengths.h"
#include "cli/synthetic.h"
#include "coordinator/request/json_text.h"
#include "coordinator/runtime/model_files.h"
#include "model/hub.h"

/* The conversations that vLLM's benchmark keeps, and how many it takes. */
enum { MIN_TOKENS = 4, MAX_PROMPT_TOKENS = 1024, MAX_TOTAL_TOKENS = 2048, DEFAULT_PROMPTS = 1000 };
enum { PREFIX_TEXT = LKS_MAX_WORKLOAD_REQUESTS }; /* a number that no request's own text has */

typedef struct {
    const lks_bench_options *bench;
    const char *served_name;
    char *dir;
    lks_tokenizer *tokenizer; /* may be NULL for a table of lengths */
    json_t *fields;           /* that all requests have */
    lks_dataset *out;
} reader;

static lks_status read_fields(reader *r, lks_error *err)
{
    static const char *const ours[] = {"model",           "prompt", "max_tokens",
                                       "prompt_logprobs", "stream", "stream_options"};
    const char *text = r->bench->extra_body ? r->bench->extra_body : "{}";
    json_error_t why;

    r->fields = json_loads(text, JSON_REJECT_DUPLICATES, &why);
    if (!json_is_object(r->fields))
        return lks_fail(err, LKS_EINVAL, "--extra-body must be a JSON object: %s",
                        r->fields ? "this is a list" : why.text);
    for (size_t i = 0; i < LKS_COUNT(ours); i++)
        if (json_object_get(r->fields, ours[i]))
            return lks_fail(err, LKS_EINVAL,
                            "--extra-body cannot set %s, which the benchmark chooses", ours[i]);
    json_object_update_missing_new(r->fields,
                                   json_pack("{si so* sb s{sb}}", "temperature", 0, "ignore_eos",
                                             r->bench->ignore_eos ? json_true() : NULL, "stream",
                                             true, "stream_options", "include_usage", true));
    return LKS_OK;
}

static int append(const char *text, size_t size, void *body)
{
    lks_buf_add(body, text, size);
    return 0;
}

/* Returns the body, which lacks the prompt's value and the closing brace. */
static lks_buf *add_sample(const reader *r, lks_sample sample)
{
    const json_int_t n = json_integer_value(json_object_get(r->fields, "n"));

    sample.choices = (int32_t)LKS_MAX(1, LKS_MIN(n, INT32_MAX));
    lks_buf_puts(&sample.body, "{\"model\":");
    lks_json_string(&sample.body, r->served_name, strlen(r->served_name));
    lks_buf_putc(&sample.body, ',');
    json_dump_callback(r->fields, append, &sample.body, JSON_COMPACT | JSON_EMBED);
    lks_buf_printf(&sample.body, ",\"max_tokens\":%d,\"prompt\":", sample.max_tokens);
    LKS_PUSH(r->out, sample);
    return &r->out->items[r->out->count - 1].body;
}

/* As lks_model_files has it. With a tokenizer, the model may be one that only the server can run.
 */
static lks_status find_vocab(const reader *r, int32_t *vocab, lks_error *err)
{
    lks_config config;
    const lks_status rc = lks_config_load(r->dir, &config, err);

    *vocab = rc == LKS_OK ? config.vocab : INT32_MAX;
    if (!r->tokenizer)
        return rc;
    *vocab = LKS_MIN(*vocab, lks_tokenizer_size(r->tokenizer));
    return LKS_OK;
}

/* Each id is followed by a comma. Seed 0 gives the texts of lks_workload_time. */
static void add_ids(const reader *r, int32_t vocab, uint32_t text, int32_t count, lks_buf *body)
{
    lks_request request =
        lks_synthetic_request(vocab, (uint64_t)r->bench->seed << 32 | text, count, 0);

    for (size_t i = 0; i < request.prompt.count; i++)
        lks_buf_printf(body, "%d,", request.prompt.items[i]);
    lks_request_free(&request);
}

static void add_lengths(const reader *r, int32_t vocab, lks_lengths lengths)
{
    const int32_t shared = r->bench->random_prefix_len;
    const uint32_t text = (uint32_t)r->out->count;
    lks_buf *body = add_sample(r, (lks_sample){.number = lengths.line,
                                               .prompt_tokens = shared + lengths.prompt_tokens,
                                               .max_tokens = lengths.output_tokens});

    lks_buf_putc(body, '[');
    add_ids(r, vocab, PREFIX_TEXT, shared, body);
    add_ids(r, vocab, text, lengths.prompt_tokens, body);
    lks_buf_truncate(body, body->size - 1);
    if (lengths.prompt_logprobs >= 0)
        lks_buf_printf(body, "],\"prompt_logprobs\":%d}", lengths.prompt_logprobs);
    else
        lks_buf_puts(body, "]}");
}

static lks_status read_table(const reader *r, size_t wanted, lks_error *err)
{
    lks_workload workload = {0};
    int32_t vocab;

    LKS_TRY(find_vocab(r, &vocab, err));

    lks_status rc = lks_workload_read(r->bench->workload, &workload, err);
    const size_t count = LKS_MIN(workload.count, wanted);

    if (rc == LKS_OK && count * (size_t)r->bench->random_prefix_len > LKS_MAX_WORKLOAD_TOKENS)
        rc =
            lks_fail(err, LKS_EFULL, "--random-prefix-len adds more than %d tokens to %zu requests",
                     LKS_MAX_WORKLOAD_TOKENS, count);
    for (size_t i = 0; rc == LKS_OK && i < count; i++)
        add_lengths(r, vocab, workload.items[i]);
    free(workload.items);
    return rc;
}

/* 0 if there is no text, or the tokenizer does not take it. */
static size_t count_tokens(const reader *r, const json_t *text, bool add_special)
{
    lks_token_list tokens = {0};
    lks_error ignored;

    if (!text ||
        lks_tokenizer_encode(r->tokenizer, json_string_value(text), json_string_length(text),
                             add_special, &tokens, &ignored) != LKS_OK)
        tokens.count = 0;
    free(tokens.items);
    return tokens.count;
}

/* The first turn after any system prompt is the prompt, and the next gives the output's length. */
static lks_status add_conversation(const reader *r, uint64_t number, const json_t *turns,
                                   lks_error *err)
{
    const char *from = json_string_value(json_object_get(json_array_get(turns, 0), "from"));
    const size_t first = from && strcmp(from, "system") == 0;

    if (!json_is_array(turns))
        return lks_fail(err, LKS_EFORMAT,
                        "entry %" PRIu64 " has no \"conversations\" list, as ShareGPT's do",
                        number);
    for (size_t i = first; i < LKS_MIN(first + 2, json_array_size(turns)); i++)
        if (!json_is_string(json_object_get(json_array_get(turns, i), "value")))
            return lks_fail(err, LKS_EFORMAT,
                            "turn %zu of conversation %" PRIu64 " has no text as its \"value\"",
                            i + 1, number);

    const json_t *prompt = json_object_get(json_array_get(turns, first), "value");
    const json_t *reply = json_object_get(json_array_get(turns, first + 1), "value");
    const size_t in = count_tokens(r, prompt, true), out = count_tokens(r, reply, false);

    if (LKS_MIN(in, out) < MIN_TOKENS || in > MAX_PROMPT_TOKENS || in + out > MAX_TOTAL_TOKENS)
        return LKS_OK;

    lks_buf *body = add_sample(
        r,
        (lks_sample){.number = number, .prompt_tokens = (int32_t)in, .max_tokens = (int32_t)out});

    lks_json_string(body, json_string_value(prompt), json_string_length(prompt));
    lks_buf_putc(body, '}');
    return LKS_OK;
}

/* Skips what lies between the objects of a JSON array or of JSON lines, and a byte-order mark. */
static bool has_more(FILE *file)
{
    int c;

    do
        c = getc(file);
    while (c > 0 && strchr("[,] \t\r\n\xef\xbb\xbf", c));
    return c != EOF && ungetc(c, file) != EOF;
}

/* One at a time, as the usual file has 670 MB and only its start is needed. */
static lks_status read_conversations(const reader *r, FILE *file, size_t wanted, lks_error *err)
{
    for (uint64_t number = 1; r->out->count < wanted && has_more(file); number++) {
        json_error_t why;
        json_t *entry = json_loadf(file, JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, &why);

        if (!entry)
            return lks_fail(err, LKS_EFORMAT,
                            "conversation %" PRIu64 " is not JSON (%s); a table of lengths goes in "
                            "--workload",
                            number, why.text);

        const lks_status rc =
            add_conversation(r, number, json_object_get(entry, "conversations"), err);

        json_decref(entry);
        LKS_TRY(rc);
    }
    if (ferror(file))
        return lks_fail(err, LKS_EIO, "%s", strerror(errno));
    if (r->out->count == 0)
        return lks_fail(err, LKS_EFORMAT,
                        "no conversation has a first turn of %d to %d tokens and a second of at "
                        "least %d, with at most %d together",
                        MIN_TOKENS, MAX_PROMPT_TOKENS, MIN_TOKENS, MAX_TOTAL_TOKENS);
    return LKS_OK;
}

static lks_status read_sharegpt(const reader *r, size_t wanted, lks_error *err)
{
    const char *path = r->bench->dataset_path;
    FILE *file = fopen(path, "re");

    if (!file)
        return lks_fail(err, LKS_EIO, "cannot read %s: %s", path, strerror(errno));

    const lks_status rc = read_conversations(r, file, wanted, err);

    fclose(file);
    return rc == LKS_OK ? rc : lks_error_wrap(err, "%s", path);
}

static lks_status read_all(reader *r, const lks_options *options, lks_error *err)
{
    const lks_hub_options hub = {.revision = options->revision,
                                 .cache_dir = options->download_dir,
                                 .skip_weights = true,
                                 .skip_tokenizer = options->skip_tokenizer_init};
    const size_t wanted = (size_t)r->bench->num_prompts;

    LKS_TRY(read_fields(r, err));
    LKS_TRY(options->tokenizer || options->tokenizer_revision
                ? lks_model_files_find_tokenizer(options, &r->dir, err)
                : lks_hub_resolve(options->model, &hub, &r->dir, err));
    if (!options->skip_tokenizer_init) {
        const lks_status rc = lks_tokenizer_load(r->dir, &r->tokenizer, err);

        if (rc != LKS_OK && (rc != LKS_ENOTFOUND || !r->bench->workload))
            return rc;
    }
    LKS_TRY(r->bench->workload ? read_table(r, wanted ? wanted : SIZE_MAX, err)
                               : read_sharegpt(r, wanted ? wanted : DEFAULT_PROMPTS, err));
    if (r->out->count < wanted)
        lks_warn("the file has only %zu of the %zu requests; none is sent twice", r->out->count,
                 wanted);
    return LKS_OK;
}

lks_status lks_dataset_read(const lks_options *options, const lks_bench_options *bench,
                            const char *served_name, lks_dataset *out, lks_error *err)
{
    reader r = {.bench = bench, .served_name = served_name, .out = out};
    const lks_status rc = read_all(&r, options, err);

    lks_tokenizer_destroy(r.tokenizer);
    json_decref(r.fields);
    free(r.dir);
    return rc;
}

void lks_dataset_free(lks_dataset *dataset)
{
    for (size_t i = 0; i < dataset->count; i++)
        lks_buf_free(&dataset->items[i].body);
    free(dataset->items);
    *dataset = (lks_dataset){0};
}
