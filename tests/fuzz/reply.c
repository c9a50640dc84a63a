/* Parts: a digit for the formats, a byte of options, the reply, the schema of the tool f, and the
 * cuts: one follows each character unless its byte there is even. */
#include "tests/coordinator/reply_transcript.h"
#include "tests/fuzz/fuzz.h"
#include "text/big_numbers.h"

static lks_reply_options read_options(lks_text *input)
{
    static const char *const names[][2] = {{"qwen3", "hermes"},     {"qwen3", "qwen3_xml"},
                                           {"none", "llama3_json"}, {"mistral", "mistral"},
                                           {"gemma4", "gemma4"},    {"openai_gptoss", "openai"},
                                           {"qwen3", "none"},       {"none", "none"}};
    const char *const *chosen = names[(unsigned char)fuzz_selector(input) % LKS_COUNT(names)];
    const unsigned bits = (unsigned char)fuzz_selector(input);
    lks_reply_format format;
    lks_error err;

    lks_reply_format_choose(lks_text_of(""), chosen[0], chosen[1], &format, &err);
    return (lks_reply_options){.reasoning = format.reasoning,
                               .calls = format.calls,
                               .calls_constrained = bits & 1,
                               .content_constrained = bits & 2,
                               .one_call = bits & 4,
                               .start = bits & 8 ? LKS_IN_REASONING : LKS_AT_OPENING};
}

static void check_parts(const lks_reply_options *options, const lks_parts *parts)
{
    int32_t n_calls = 0;

    for (size_t i = 0; i < parts->count; i++) {
        const lks_part *part = &parts->items[i];

        assert(fuzz_is_utf8(lks_buf_text(&part->text)) && part->text.size > 0);
        if (part->kind != LKS_PART_CALL)
            continue;

        json_t *arguments = lks_json_load_big(lks_buf_text(&part->text), JSON_ALLOW_NUL, NULL);

        /* Under a grammar, a call is trusted to parse. */
        assert(json_is_object(arguments) || options->calls_constrained);
        assert(part->call == n_calls && *part->name && fuzz_is_utf8(lks_text_of(part->name)));
        n_calls++;
        json_decref(arguments);
    }
    assert(n_calls <= 1 || !options->one_call);
}

void fuzz_one(lks_text input)
{
    lks_reply_options options = read_options(&input);
    const lks_text reply = fuzz_part(&input), schema = fuzz_part(&input);
    LKS_VEC(size_t) cuts = {0};

    if (!fuzz_is_utf8(reply))
        return;
    options.functions = json_pack("{s{so* sb}}", "f", "parameters",
                                  json_loadb(schema.data, schema.size, 0, NULL), "strict", true);
    for (size_t at = 0, i = 0; at < reply.size; i++) {
        lks_utf8_next(reply.data, &at);
        if (i >= input.size || input.data[i] % 2)
            LKS_PUSH(&cuts, at);
    }

    lks_parts whole = reply_parse(&options, reply, NULL, 0);
    lks_parts cut = reply_parse(&options, reply, cuts.items, cuts.count);
    lks_buf texts[] = {reply_transcript(&whole), reply_transcript(&cut)};

    assert(lks_text_equal(lks_buf_text(&texts[0]), lks_buf_text(&texts[1])));
    check_parts(&options, &whole);
    /* Without reasoning or a call, nothing is lost. */
    if (!options.reasoning && whole.count == 1 && whole.items[0].kind == LKS_PART_CONTENT)
        assert(lks_text_equal(lks_buf_text(&whole.items[0].text), reply));
    lks_buf_free(&texts[0]);
    lks_buf_free(&texts[1]);
    lks_parts_clear(&whole);
    lks_parts_clear(&cut);
    json_decref(options.functions);
    free(cuts.items);
}
