/* Parts: a request's fields as JSON, and bytes that steer a walk through its masks. The engine's
 * library has no probes, so the fuzzer sees only the code around it. */
#include "coordinator/request/request.h"
#include "tests/fuzz/fuzz.h"

enum { EOS = 256, VOCAB = 257, WORDS = 9, LONGEST_WALK = 64 };

static lks_model_files model = {
    .config.sampling.params = LKS_SAMPLER_DEFAULTS, .vocab = VOCAB, .n_eos = 1, .eos = {EOS}};
static const lks_engine_config config = {.vocab = VOCAB, .n_eos = 1, .eos = {EOS}};

/* A token for each byte. */
static void load_model(void)
{
    lks_buf file = {0};
    lks_error err;

    lks_buf_puts(&file, "{\"model\": {\"vocab\": {");
    for (int byte = 0; byte < 256; byte++)
        lks_buf_printf(&file, "%s\"<0x%02X>\": %d", byte ? "," : "", byte, byte);
    lks_buf_puts(&file, "}, \"merges\": [], \"byte_fallback\": true},"
                        " \"decoder\": {\"type\": \"ByteFallback\"},"
                        " \"added_tokens\": [{\"content\": \"</s>\", \"special\": true}]}");
    fuzz_file("tokenizer.json", lks_buf_text(&file));
    lks_buf_free(&file);
    if (lks_tokenizer_load(fuzz_folder(), &model.tokenizer, &err) != LKS_OK)
        abort();
    model.grammars = lks_grammar_compiler_create(model.tokenizer, VOCAB, model.eos, 1);
}

/* The first allowed token from `wish` on, or -1. */
static int32_t next_token(const lks_constraint *c, void **state, const int32_t *output, int32_t n,
                          int32_t wish)
{
    uint32_t mask[WORDS] = {[WORDS - 1] = 1};

    memset(mask, 0xff, (WORDS - 1) * sizeof *mask);
    c->narrow(c, state, output, n, mask);
    for (int32_t i = 0; i < VOCAB; i++) {
        const int32_t token = (wish + i) % VOCAB;

        if (mask[token / 32] >> token % 32 & 1)
            return token;
    }
    return -1;
}

/* A schema's answer that reaches EOS must be JSON, unless the request chose its own white space. */
static void check_answer(const lks_request *request, const lks_buf *text)
{
    const lks_constraint_spec *spec = &request->constraint;
    json_error_t error;

    if (!spec->source || spec->kind != LKS_GRAMMAR_JSON || !strstr(spec->source, "{1,32}\"}}"))
        return;

    json_t *answer = json_loadb(text->data, text->size, JSON_DECODE_ANY | JSON_ALLOW_NUL, &error);

    assert(answer || json_error_code(&error) == json_error_numeric_overflow ||
           json_error_code(&error) == json_error_null_byte_in_key);
    json_decref(answer);
}

static void walk(const lks_request *request, lks_text wishes)
{
    const lks_constraint *c = request->sampling.constraint;
    int32_t output[LONGEST_WALK];
    void *state = NULL, *fresh = NULL;
    lks_buf text = {0};

    for (int32_t n = 0; n < LONGEST_WALK; n++) {
        const int32_t wish = (size_t)n < wishes.size ? (unsigned char)wishes.data[n] : EOS;

        output[n] = next_token(c, &state, output, n, wish);
        if (output[n] == EOS) {
            /* A mask depends on the tokens alone, and not on the masks before it. */
            assert(next_token(c, &fresh, output, n, wish) == EOS);
            c->free_state(fresh);
            check_answer(request, &text);
        }
        if (output[n] < 0 || output[n] == EOS)
            break;
        lks_buf_putc(&text, (char)output[n]);
    }
    c->free_state(state);
    lks_buf_free(&text);
}

void fuzz_one(lks_text input)
{
    const lks_text text = fuzz_part(&input);
    json_t *fields = json_loadb(text.data, text.size, LKS_REQUEST_JSON_FLAGS, NULL);
    lks_request request;
    lks_error err = {0};

    if (!model.grammars)
        load_model();
    lks_request_init(&request, &model);
    if (fields &&
        fuzz_ok(lks_request_read(&request, fields, (const char *const[]){NULL}, &err), &err) &&
        fuzz_ok(lks_requests_compile(&request, 1, &model, &config, &err), &err) &&
        request.sampling.constraint)
        walk(&request, input);
    lks_request_free(&request);
    json_decref(fields);
}
