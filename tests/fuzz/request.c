/* Parts: a selector, and then
 *
 *     h   the bytes of an HTTP connection
 *     b   a batch file, and the results to resume from
 *     c   a body for /v1/completions; m, t and d are for a chat, /tokenize and /detokenize;
 *         r and a for /v1/responses and /v1/messages */
#include <sys/mman.h>
#include <unistd.h>

#include "cli/generate/batch.h"
#include "coordinator/api/http/body.h"
#include "coordinator/api/http/generation.h"
#include "coordinator/api/http/routes.h"
#include "tests/fuzz/fuzz.h"

static const char tokenizer_json[] =
    "{\"model\": {\"vocab\": {\"?\": 0, \"a\": 1, \"b\": 2, \"ab\": 3, \"<0xC3>\": 4, \"\\\"\": 5},"
    " \"merges\": [\"a b\"], \"unk_token\": \"?\", \"byte_fallback\": true},"
    " \"decoder\": {\"type\": \"ByteFallback\"},"
    " \"added_tokens\": [{\"content\": \"<s>\", \"special\": true}]}";
static const char chat_template[] =
    "{% for m in messages %}<s>{{ m.role }}{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}{% endfor %}{{ more }}";

/* Small, so that inputs reach them. */
static const lks_serve_options limits = {.max_body_bytes = 4096,
                                         .max_json_depth = 8,
                                         .max_n = 16,
                                         .max_prompts = 4,
                                         .max_stop_strings = 4,
                                         .max_unsent_bytes = 1 << 16};
static lks_model_files model = {.config.sampling.params = LKS_SAMPLER_DEFAULTS};
static lks_runtime runtime = {
    .model = &model,
    .capacity = {.max_model_len = 300, .page_size = 16, .n_pages = 18, .n_groups = 1}};

static void load_assets(void)
{
    lks_error err;

    fuzz_file("tokenizer.json", lks_text_of(tokenizer_json));
    if (lks_tokenizer_load(fuzz_folder(), &model.tokenizer, &err) != LKS_OK ||
        lks_chat_load(fuzz_folder(), chat_template, &model.chat, &err) != LKS_OK)
        abort();
    model.vocab = runtime.capacity.vocab = lks_tokenizer_size(model.tokenizer);
}

static void check_is_json(const lks_buf *text)
{
    json_t *json = json_loadb(text->data, text->size, JSON_ALLOW_NUL, NULL);

    assert(json_is_object(json));
    json_decref(json);
}

/* What the engine takes for granted in a request that was accepted. */
static void check_request(const lks_request *request)
{
    const lks_sampling *s = &request->sampling;

    assert(request->n >= 1 && request->prompt.count > 0 && s->min_tokens <= s->max_tokens);
    assert(s->max_tokens >= 0 && s->max_tokens <= runtime.capacity.max_model_len);
    assert(request->prompt.count + (size_t)s->max_tokens <= (size_t)runtime.capacity.max_model_len);
    assert(s->params.temperature >= 0 && s->params.top_p >= 0 && s->params.top_p <= 1 &&
           s->params.repetition_penalty > 0);
    assert(s->logprobs <= LKS_MAX_TOP_LOGPROBS && s->prompt_logprobs <= LKS_MAX_TOP_LOGPROBS);
    for (size_t i = 0; i < request->prompt.count; i++)
        assert(request->prompt.items[i] >= 0 && request->prompt.items[i] < model.vocab);
    for (size_t i = 0; i < s->n_stop_token_ids; i++)
        assert(s->stop_token_ids[i] >= 0 && s->stop_token_ids[i] < model.vocab);
    for (size_t i = 0; i < s->n_logit_bias; i++)
        assert(s->logit_bias[i].token >= 0 && s->logit_bias[i].token < model.vocab);
}

static void check_body(char selector, lks_text body)
{
    const lks_route route = {.read = selector == 'm'   ? lks_route_read_chat
                                     : selector == 'r' ? lks_route_read_responses
                                     : selector == 'a' ? lks_route_read_anthropic
                                     : selector == 't' ? lks_route_tokenize
                                     : selector == 'd' ? lks_route_detokenize
                                                       : lks_route_read_completion};
    lks_server server = {.options = &limits, .model_name = "m", .runtime = &runtime};
    lks_exchange x = {.server = &server, .route = &route};

    lks_buf_add(&x.body, body.data, body.size);
    lks_body_read(&x);

    const lks_completion *completion = x.state ? lks_exchange_completion(&x) : NULL;

    if (x.error.status)
        assert((x.error.status == 400 || x.error.status == 404) && x.error.cause.message[0]);
    else if (!completion)
        check_is_json(&x.text);
    for (size_t i = 0; !x.error.status && completion && i < completion->requests.count; i++)
        check_request(&completion->requests.items[i]);
    if (x.state)
        x.free_state(x.state);
    lks_buf_free(&x.text);
}

/* The linker puts this in the service's place, so that a batch needs no workers. */
__typeof__(lks_service_submit) __wrap_lks_service_submit;

lks_status __wrap_lks_service_submit(lks_service *service, const lks_request *requests,
                                     size_t count, lks_delta_handler *handler, void *context,
                                     lks_open_request **out, lks_error *err)
{
    (void)service, (void)handler, (void)context, (void)out;
    for (size_t i = 0; i < count; i++)
        check_request(&requests[i]);
    return lks_fail(err, LKS_ESTATE, "there are no workers");
}

/* Each line that is not blank gets one line of JSON, unless the resumed file has its result. */
static bool check_line(lks_batch *batch, const lks_line *line, bool resuming)
{
    lks_error err = {0}, failure;
    lks_buf result = {0};
    bool taken = false;

    assert(line->size > 0 && !memchr(line->text, '\n', line->size));

    const bool ok = fuzz_ok(lks_batch_add_line(batch, line, &err), &err) &&
                    fuzz_ok(lks_batch_take(batch, &result, &taken, &failure, &err), &err);

    assert(resuming || (ok && taken && result.size > 0));
    if (ok && result.size > 0) {
        assert(strchr(result.data, '\n') == result.data + result.size - 1);
        check_is_json(&result);
    }
    lks_buf_free(&result);
    return ok;
}

static void check_lines(lks_text file, lks_resume *resume)
{
    const lks_generate_options options = {.chat = file.size % 2};
    json_t *defaults = json_object();
    const lks_batch_setup setup = {&runtime, &options, "m", defaults};
    lks_batch *batch = lks_batch_create(NULL, &setup, false, resume);
    char *path = lks_format("%s/batch", fuzz_folder());
    lks_error err = {0};
    lks_lines lines;
    lks_line line;

    fuzz_file("batch", file);
    for (bool more = fuzz_ok(lks_lines_open(&lines, path, &err), &err); more;)
        more = fuzz_ok(lks_lines_next(&lines, true, &line, &err), &err) &&
               line.kind != LKS_LINE_END && check_line(batch, &line, resume != NULL);
    lks_lines_close(&lines);
    lks_batch_destroy(batch);
    json_decref(defaults);
    free(path);
}

static void check_batch(lks_text input)
{
    const lks_text file = fuzz_part(&input);
    const int results = memfd_create("results", 0);
    lks_resume *resume = NULL;
    lks_error err = {0};

    if (write(results, input.data, input.size) != (ssize_t)input.size)
        abort();
    if (input.size == 0 ||
        fuzz_ok(lks_resume_open(results, "results", input.size % 2, &resume, &err), &err))
        check_lines(file, resume);
    assert(!resume || lks_resume_size(resume) <= input.size);
    lks_resume_close(resume);
    close(results);
}

static void describe(const lks_http_message *m, lks_buf *out)
{
    const char *const strings[] = {m->method,     m->path,       m->authorization,
                                   m->request_id, m->origin,     m->requested_headers,
                                   m->host,       m->user_agent, m->x_api_key};

    for (size_t i = 0; i < LKS_COUNT(strings); i++) {
        assert(!strings[i] || !strpbrk(strings[i], "\r\n")); /* Replies repeat some of these. */
        lks_buf_printf(out, "%s\n", strings[i] ? strings[i] : "none");
    }
    lks_buf_printf(out, "%d%d%d %zu\n", m->keep_alive, m->expects_continue, m->chunked,
                   m->body.size);
    lks_buf_add(out, m->body.data, m->body.size);
}

/* Describes the requests that a reader finds when the bytes come `piece` at a time. */
static lks_buf read_connection(lks_text bytes, size_t piece)
{
    lks_http_progress progress = LKS_HTTP_MORE;
    lks_http_message message = {0};
    lks_http_fault fault = {0};
    lks_buf found = {0};

    for (size_t at = 0; at < bytes.size && progress != LKS_HTTP_FAULT; at += piece) {
        const size_t size = LKS_MIN(piece, bytes.size - at);
        char *alone = lks_memdup(bytes.data + at, size); /* so that ASan knows where it ends */
        lks_text input = {alone, size};

        do {
            progress = lks_http_read(&message, &input, &fault);
            if (progress == LKS_HTTP_WHOLE) {
                describe(&message, &found);
                lks_http_message_free(&message);
            }
        } while (progress == LKS_HTTP_HEAD || progress == LKS_HTTP_WHOLE);
        assert(progress == LKS_HTTP_FAULT ? fault.status >= 400 && fault.message : input.size == 0);
        free(alone);
    }
    lks_buf_puts(&found, progress == LKS_HTTP_FAULT ? "fault" : "");
    lks_http_message_free(&message);
    return found;
}

static void check_connection(lks_text bytes)
{
    lks_buf whole = read_connection(bytes, bytes.size);
    lks_buf cut = read_connection(bytes, 1 + bytes.size % 7);

    assert(lks_text_equal(lks_buf_text(&whole), lks_buf_text(&cut)));
    lks_buf_free(&whole);
    lks_buf_free(&cut);
}

void fuzz_one(lks_text input)
{
    const char selector = fuzz_selector(&input);

    if (!model.tokenizer)
        load_assets();
    if (selector == 'h')
        check_connection(input);
    else if (selector == 'b')
        check_batch(input);
    else
        check_body(selector, input);
}
