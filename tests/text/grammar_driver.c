/* grammar_driver FOLDER
 *
 * A request gives a "schema" (with "compact" or "closed"), a "regex" or a "lark" grammar. The reply
 * says of each of its "texts" whether the masks have "passed" it, token by token and then EOS. It
 * has the CPU time of each mask in "mask_us", and of "walks" random ways through the masks, the
 * "samples" that reached EOS. */
#include <string.h>
#include <time.h>

#include "tests/text/driver.h"
#include "text/grammar/grammar.h"
#include "text/grammar/schema.h"

enum { LONGEST_WALK = 400 };

typedef struct {
    lks_tokenizer *tokenizer;
    lks_grammar_compiler *compiler;
    int32_t vocab, eos;
    uint32_t *mask;
} rig;

static bool allows(const rig *r, int32_t token)
{
    return r->mask[token / 32] >> token % 32 & 1;
}

static double cpu_microseconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return 1e6 * (double)now.tv_sec + 1e-3 * (double)now.tv_nsec;
}

static bool passes(const rig *r, const lks_grammar *grammar, const json_t *text, json_t *times)
{
    lks_matcher *matcher = lks_matcher_create(grammar);
    lks_token_list ids = {0};
    lks_error err;
    bool ok = lks_tokenizer_encode(r->tokenizer, json_string_value(text), json_string_length(text),
                                   false, &ids, &err) == LKS_OK;

    LKS_PUSH(&ids, r->eos);
    for (size_t i = 0; ok && i < ids.count; i++) {
        const double start = cpu_microseconds();

        ok = (i == 0 || lks_matcher_accept(matcher, ids.items[i - 1], &err) == LKS_OK) &&
             lks_matcher_mask(matcher, r->mask, &err) == LKS_OK && allows(r, ids.items[i]);
        json_array_append_new(times, json_integer((json_int_t)(cpu_microseconds() - start)));
    }
    lks_matcher_destroy(matcher);
    free(ids.items);
    return ok;
}

/* Often takes a token that closes something, or few walks would end. */
static int32_t choose(const rig *r, unsigned *seed)
{
    const char closer = "\"}],\"}],\0\0\0\0"[rand_r(seed) % 12];
    lks_token_list ids = {0};
    lks_error err;
    int32_t token = rand_r(seed) % r->vocab;

    if (closer && lks_tokenizer_encode(r->tokenizer, &closer, 1, false, &ids, &err) == LKS_OK)
        token = allows(r, ids.items[0]) ? ids.items[0] : token;
    free(ids.items);
    if (allows(r, r->eos))
        return r->eos;
    while (!allows(r, token))
        token = (token + 1) % r->vocab;
    return token;
}

static void walk(const rig *r, const lks_grammar *grammar, unsigned seed, json_t *samples)
{
    lks_matcher *matcher = lks_matcher_create(grammar);
    int32_t ids[LONGEST_WALK];
    lks_buf text = {0};
    lks_error err;

    for (size_t n = 0; n < LONGEST_WALK && lks_matcher_mask(matcher, r->mask, &err) == LKS_OK;
         n++) {
        ids[n] = choose(r, &seed);
        if (ids[n] == r->eos) {
            lks_tokenizer_decode(r->tokenizer, ids, n, false, &text);
            json_array_append_new(samples, driver_take_text(&text));
            break;
        }
        lks_matcher_accept(matcher, ids[n], &err);
    }
    lks_matcher_destroy(matcher);
}

static lks_status compile(const rig *r, const json_t *request, lks_grammar **out, lks_error *err)
{
    const char *regex = json_string_value(json_object_get(request, "regex"));
    const char *lark = json_string_value(json_object_get(request, "lark"));
    const lks_schema_options options = {.compact = json_object_get(request, "compact"),
                                        .closed = json_object_get(request, "closed")};
    lks_buf source = {0};

    if (regex || lark)
        return lks_grammar_compile(r->compiler, 0, regex ? LKS_GRAMMAR_REGEX : LKS_GRAMMAR_LARK,
                                   regex ? regex : lark, out, err);
    LKS_TRY(lks_schema_write(json_object_get(request, "schema"), &options, &source, err));

    const lks_status rc =
        lks_grammar_compile(r->compiler, 0, LKS_GRAMMAR_JSON, source.data, out, err);

    lks_buf_free(&source);
    return rc;
}

static lks_status answer(void *context, const json_t *request, json_t *reply, lks_error *err)
{
    const json_t *texts = json_object_get(request, "texts");
    lks_grammar *grammar;

    LKS_TRY(compile(context, request, &grammar, err));

    json_t *passed = json_array(), *times = json_array(), *samples = json_array();

    for (size_t i = 0; i < json_array_size(texts); i++)
        json_array_append_new(
            passed, json_boolean(passes(context, grammar, json_array_get(texts, i), times)));
    for (unsigned i = 0; i < json_integer_value(json_object_get(request, "walks")); i++)
        walk(context, grammar, i, samples);
    json_object_set_new(reply, "passed", passed);
    json_object_set_new(reply, "mask_us", times);
    json_object_set_new(reply, "samples", samples);
    lks_grammar_release(grammar);
    return LKS_OK;
}

int main(int argc, char **argv)
{
    lks_error err;
    rig r;

    if (argc != 2 || lks_tokenizer_load(argv[1], &r.tokenizer, &err) != LKS_OK) {
        fprintf(stderr, "%s\n", argc != 2 ? "usage: grammar_driver FOLDER" : err.message);
        return 2;
    }
    r.vocab = lks_tokenizer_size(r.tokenizer);
    r.eos = lks_tokenizer_eos(r.tokenizer);
    r.mask = lks_alloc((size_t)LKS_CEIL_DIV(r.vocab, 32), sizeof *r.mask);
    r.compiler = lks_grammar_compiler_create(r.tokenizer, r.vocab, &r.eos, 1);

    const int status = driver_serve(answer, &r);

    lks_grammar_compiler_destroy(r.compiler);
    lks_tokenizer_destroy(r.tokenizer);
    free(r.mask);
    return status;
}
