/* Parts: a selector, a text, a stop string, tokenizer_config.json, special_tokens_map.json, and
 *
 *     j   tokenizer.json
 *     t   the lines of a tiktoken file that follow those of the 256 bytes */
#include "tests/fuzz/fuzz.h"
#include "text/detokenizer.h"
#include "text/tiktoken.h"

static void write_tiktoken(lks_text more)
{
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    lks_buf file = {0};

    for (int byte = 0; byte < 256; byte++)
        lks_buf_printf(&file, "%c%c== %d\n", digits[byte >> 2], digits[(byte & 3) << 4], byte);
    lks_buf_add(&file, more.data, more.size);
    fuzz_file(LKS_TIKTOKEN_FILE, lks_buf_text(&file));
    lks_buf_free(&file);
}

/* Loading makes 100,352 ids of even the shortest such file, so most are only read. */
static bool goes_on_to_load(size_t size)
{
    json_t *pipeline;
    lks_error err = {0};
    const bool ok = fuzz_ok(lks_tiktoken_read(fuzz_folder(), &pipeline, &err), &err);

    json_decref(pipeline);
    return ok && size % 32 == 0;
}

/* A stream's deltas are each UTF-8, and join to the whole text, cut at the stop string. */
static void check_stream(const lks_tokenizer *tokenizer, const lks_token_list *ids, lks_text whole,
                         lks_text stop, bool skip_special)
{
    const lks_stop_string wanted = {stop.data, stop.size};
    lks_error err = {0};
    /* The mark for a last, unfinished character comes after the sequence's end: it stops nothing.
     */
    const bool stops = fuzz_ok(lks_stops_check(&wanted, 1, &err), &err) &&
                       lks_text_find(stop, 0, lks_text_of(LKS_REPLACEMENT_CHAR)) == stop.size;
    lks_detokenizer *stream = lks_detokenizer_create(
        tokenizer, &(lks_detokenizer_options){
                       .stops = &wanted, .stop_count = stops, .skip_special_tokens = skip_special});
    lks_buf joined = {0};

    for (size_t i = 0; i < ids->count; i++) {
        const size_t before = joined.size;

        lks_detokenizer_push(stream, ids->items[i], &joined);
        assert(fuzz_is_utf8(lks_text_slice(lks_buf_text(&joined), before, joined.size)));
    }
    lks_detokenizer_finish(stream, &joined);
    if (stops)
        whole.size = lks_text_find(whole, 0, stop);
    assert(lks_text_equal(lks_buf_text(&joined), whole));
    lks_detokenizer_destroy(stream);
    lks_buf_free(&joined);
}

/* `original` is what the ids must decode to, if that is known. */
static void check_decoding(const lks_tokenizer *tokenizer, const lks_token_list *ids, lks_text stop,
                           const lks_text *original)
{
    const bool skip_special = !original && ids->count % 2;
    lks_buf text = {0};

    lks_tokenizer_decode(tokenizer, ids->items, ids->count, skip_special, &text);
    assert(fuzz_is_utf8(lks_buf_text(&text)));
    assert(!original || lks_text_equal(lks_buf_text(&text), *original));
    check_stream(tokenizer, ids, lks_buf_text(&text), stop, skip_special);
    lks_buf_free(&text);
}

static void check_text(const lks_tokenizer *tokenizer, lks_text text, lks_text stop, bool lossless)
{
    const int32_t size = lks_tokenizer_size(tokenizer);
    char *alone = lks_memdup(text.data, text.size); /* so that ASan knows where it ends */
    lks_token_list ids = {0};
    lks_error err = {0};

    assert(lks_tokenizer_eos(tokenizer) < size);
    if (fuzz_ok(lks_tokenizer_encode(tokenizer, alone, text.size, true, &ids, &err), &err)) {
        assert(fuzz_is_utf8(text));
        for (size_t i = 0; i < ids.count; i++)
            assert(ids.items[i] >= 0 && ids.items[i] < size);
        check_decoding(tokenizer, &ids, stop, lossless ? &text : NULL);
    } else {
        assert(ids.count == 0);
    }

    /* A model may sample any ids, and some that the tokenizer lacks. */
    ids.count = 0;
    for (size_t i = 0; i < text.size; i++)
        LKS_PUSH(&ids, (uint8_t)text.data[i] % (size + 1));
    check_decoding(tokenizer, &ids, stop, NULL);
    free(ids.items);
    free(alone);
}

void fuzz_one(lks_text input)
{
    const size_t size = input.size;
    const bool tiktoken = fuzz_selector(&input) == 't';
    const lks_text text = fuzz_part(&input);
    const lks_text stop = fuzz_part(&input);
    const lks_text settings = fuzz_part(&input);
    const lks_text specials = fuzz_part(&input);
    lks_tokenizer *tokenizer;
    lks_error err = {0};

    fuzz_file("tokenizer_config.json", settings);
    fuzz_file("special_tokens_map.json", specials);
    fuzz_file(tiktoken ? "tokenizer.json" : LKS_TIKTOKEN_FILE, lks_text_of(""));
    if (tiktoken)
        write_tiktoken(input);
    else
        fuzz_file("tokenizer.json", input);
    if ((tiktoken && !goes_on_to_load(size)) ||
        !fuzz_ok(lks_tokenizer_load(fuzz_folder(), &tokenizer, &err), &err))
        return;
    /* Added tokens may swallow the spaces beside them. */
    check_text(tokenizer, text, stop, tiktoken && settings.size + specials.size == 0);
    lks_tokenizer_destroy(tokenizer);
}
