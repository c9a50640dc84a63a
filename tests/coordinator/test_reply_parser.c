/* The replies are laid out as the families' published chat templates write them. */
#include "coordinator/request/reply/parser.h"
#include "tests/coordinator/reply_transcript.h"
#include "tests/unit.h"

#define FUNCTIONS                                                                                  \
    "{\"f\": {\"strict\": true, \"parameters\": {"                                                 \
    " \"$defs\": {\"N\": {\"type\": \"integer\"}, \"Loop\": {\"$ref\": \"#/$defs/Loop\"}},"        \
    " \"properties\": {\"s\": {\"type\": \"string\"}, \"n\": {\"$ref\": \"#/$defs/N\"},"           \
    "  \"b\": {\"type\": \"boolean\"}, \"l\": {\"type\": \"array\"},"                              \
    "  \"maybe\": {\"anyOf\": [{\"type\": \"string\"}, {\"type\": \"null\"}]},"                    \
    "  \"short\": {\"type\": \"string\", \"maxLength\": 40},"                                      \
    "  \"loop\": {\"$ref\": \"#/$defs/Loop\"}}}},"                                                 \
    " \"tree\": {\"parameters\": {\"$ref\": \"#/$defs/T\", \"$defs\": {\"T\": {"                   \
    "  \"additionalProperties\": {\"type\": \"boolean\"}, \"anyOf\": ["                            \
    "   {\"properties\": {\"n\": {\"type\": \"integer\"}, \"s\": {\"type\": \"string\"}}},"        \
    "   {\"properties\": {\"t\": {\"$ref\": \"#/$defs/T/anyOf/0/properties/s\"}}}]}}}},"           \
    " \"loop\": {\"parameters\": {\"allOf\": [{\"$ref\": \"#\"}, {\"$ref\": \"#\"}]}},"            \
    " \"g\": {}}"

#define HERMES_F "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"s\": \"é€\"}}\n</tool_call>"
#define XML(parameters) "<tool_call>\n<function=f>\n" parameters "</function>\n</tool_call>"
#define TAG(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"
#define Q "<|\"|>"
#define ANALYSIS "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
#define SAME NULL /* all of it is content */

enum { OPENED = 1, ONE_CALL = 2, HIDDEN = 4, HELD_CALLS = 8, HELD_CONTENT = 16 };

typedef struct {
    const char *name, *calls, *reasoning, *reply, *want;
    unsigned flags;
} example;

/* `want` has (reasoning), [content] and NAME{arguments}; see reply_transcript.h. */
static const example examples[] = {
    {"no formats", "none", "none", " <think>a</think> " HERMES_F "\n", SAME, 0},
    {"plain text keeps its white space", "hermes", "qwen3", "\n a <b> <tool \n", SAME, 0},

    {"reasoning", "none", "qwen3", "<think>\nA\n\nb\n</think>\n\n  C", "(A\n\nb)[  C]", 0},
    {"empty reasoning", "none", "qwen3", "<think>\n\n</think>\n\nC", "[C]", 0},
    {"the prompt opened it", "none", "qwen3", "A</think>C", "(A)[C]", OPENED},
    {"cut within it", "none", "qwen3", "<think>A\n</thi", "(A\n</thi)", 0},
    {"tags in an answer", "none", "qwen3", "Use <think> and </think>.", SAME, 0},
    {"hidden", "none", "qwen3", "<think>A</think>C", "[C]", HIDDEN},
    {"a grammar's line break", "none", "qwen3", "<think>A</think>\nC", "(A)[\nC]", HELD_CONTENT},

    {"hermes", "hermes", "qwen3", "<think>\nA\n</think>\n\nC\n" HERMES_F "\n" HERMES_F "\n",
     "(A)[C]f{\"s\": \"é€\"}f{\"s\": \"é€\"}", 0},
    {"text after a call", "hermes", "none", HERMES_F "\nC", "f{\"s\": \"é€\"}[\nC]", 0},
    {"one call", "hermes", "none", HERMES_F HERMES_F "C", "f{\"s\": \"é€\"}", ONE_CALL},
    {"name last", "hermes", "none", "<tool_call>{\"arguments\":{\"n\":1.50},\"name\":\"f\"}",
     "f{\"n\":1.50}", 0},
    {"no arguments", "hermes", "none", "<tool_call>{\"name\": \"g\"}</tool_call>", "g{}", 0},
    {"unknown tool", "hermes", "none", "<tool_call>{\"name\": \"h\"}</tool_call>", "h{}", 0},
    {"markers in a string", "hermes", "none",
     "<tool_call>{\"name\":\"f\",\"arguments\":{\"s\":\"\\\"}}</tool_call>\\\\\"}}</tool_call>",
     "f{\"s\":\"\\\"}}</tool_call>\\\\\"}", 0},
    {"a long number", "hermes", "none",
     "<tool_call>{\"name\":\"f\",\"arguments\":{\"n\":123456789012345678901234}}",
     "f{\"n\":123456789012345678901234}", 0},
    {"a call ends the reasoning", "hermes", "qwen3", "<think>A\n" HERMES_F, "(A)f{\"s\": \"é€\"}",
     0},
    {"a broken one does not", "hermes", "qwen3", "<think><tool_call>{x}</think>C",
     "(<tool_call>{x})[C]", 0},
    {"not JSON", "hermes", "none",
     "<tool_call>\n{\"name\": \"f\", \"arguments\": {'s': 1}}\n</tool_call>", SAME, 0},
    {"no name", "hermes", "none", "<tool_call>{\"arguments\": {}}</tool_call>", SAME, 0},
    {"a brace short, then a good one", "hermes", "none",
     "<tool_call>{\"name\":\"f\",\"arguments\":{\"l\":[1}</tool_call>" HERMES_F,
     "[<tool_call>{\"name\":\"f\",\"arguments\":{\"l\":[1}</tool_call>]f{\"s\": \"é€\"}", 0},
    {"cut short", "hermes", "none", "<tool_call>{\"name\":\"f\",\"arguments\":{\"s\":\"a", SAME, 0},
    {"cut short under a grammar", "hermes", "none",
     "<tool_call>{\"name\":\"f\",\"arguments\":{\"s\":\"a", "f{\"s\":\"a", HELD_CALLS},
    {"no call that a grammar missed", "hermes", "qwen3", "<think>" HERMES_F "</think>",
     "(" HERMES_F ")", HELD_CALLS},
    {"no call in a typed answer", "hermes", "none", "\"<tool_call>{\"name\":\"g\"}", SAME,
     HELD_CALLS | HELD_CONTENT},

    {"tags", "qwen3_xml", "none", "C\n\n" XML(TAG("s", "007") TAG("n", "7")) "\n" XML(""),
     "[C]f{\"s\": \"007\", \"n\": 7}f{}", 0},
    {"a string that looks like JSON", "qwen3_xml", "none", XML(TAG("s", "true") TAG("x", "1")),
     "f{\"s\": \"true\", \"x\": \"1\"}", 0},
    {"code keeps its layout", "qwen3_xml", "none", XML(TAG("s", "\n  \"é\"\\</parameter>;\n")),
     "f{\"s\": \"\\n  \\\"é\\\"\\\\</parameter>;\\n\"}", 0},
    {"types", "qwen3_xml", "none",
     XML(TAG("b", "True") TAG("l", "[1, \"a\"]") TAG("maybe", "None") TAG("loop", "2")),
     "f{\"b\": true, \"l\": [1, \"a\"], \"maybe\": null, \"loop\": 2}", 0},
    {"types from beyond the properties", "qwen3_xml", "none",
     "<function=tree>" TAG("n", "1") TAG("t", "2") TAG("x", "true") "</function>",
     "tree{\"n\": 1, \"t\": \"2\", \"x\": true}", 0},
    {"a schema that is only a cycle", "qwen3_xml", "none",
     "<function=loop>" TAG("n", "1") "</function>", "loop{\"n\": \"1\"}", 0},
    {"numbers of any size", "qwen3_xml", "none",
     XML(TAG("n", "-1e999") TAG("l", "[1e999]") TAG("b", "1e999-1")),
     "f{\"n\": -1e999, \"l\": [1e999], \"b\": \"1e999-1\"}", 0},
    {"wrong types", "qwen3_xml", "none", XML(TAG("n", "many") TAG("maybe", "5") TAG("s", "")),
     "f{\"n\": \"many\", \"maybe\": \"5\", \"s\": \"\"}", 0},
    {"a grammar quotes a bounded string", "qwen3_xml", "none",
     XML(TAG("short", "\"</parameter></function>\"")), "f{\"short\": \"</parameter></function>\"}",
     HELD_CALLS},
    {"cut in a tag under a grammar", "qwen3_xml", "none",
     "<tool_call><function=f>" TAG("n", "1") "<parameter=s", "f{\"n\": 1", HELD_CALLS},
    {"no outer tag", "qwen3_xml", "none", "<function=g>\n</function>\n</tool_call>", "g{}", 0},
    {"an open tag", "qwen3_xml", "none", XML("<parameter=s>\na\n"), SAME, 0},

    {"llama", "llama3_json", "none", "{\"name\": \"f\", \"parameters\": {\"n\": 1}}", "f{\"n\": 1}",
     0},
    {"python tag", "llama3_json", "none",
     "<|python_tag|>{\"type\": \"function\", \"name\": \"f\", \"parameters\": {}}; "
     "{\"name\": \"g\", \"arguments\": {}}",
     "f{}g{}", 0},
    {"an answer in JSON", "llama3_json", "none", "{\"name\": \"f\", \"age\": 3}", SAME, 0},
    {"an answer with a name", "llama3_json", "none", "{\"name\": \"f\"}", SAME, 0},
    {"an answer like a call", "llama3_json", "none", "{\"name\": \"h\", \"parameters\": {}}", SAME,
     0},

    {"mistral's list", "mistral", "none",
     "[TOOL_CALLS] [{\"name\": \"f\", \"arguments\": {\"l\": []}, \"id\": \"abcDEF123\"}, "
     "{\"name\": \"g\", \"arguments\": {}}]",
     "f{\"l\": []}g{}", 0},
    {"mistral from v11", "mistral", "mistral",
     "[THINK]A[/THINK]C[TOOL_CALLS]f[ARGS]{\"n\": 1}[TOOL_CALLS]g[CALL_ID]abcDEF123[ARGS]{}",
     "(A)[C]f{\"n\": 1}g{}", 0},

    {"gemma", "gemma4", "gemma4",
     "<|channel>thought\nA\n<channel|><|tool_call>call:f{s:" Q "a:\"{é\n" Q ",l:[1," Q Q
     ",{k:null}],b:true}<tool_call|><|tool_call>call:g{}<tool_call|>",
     "(A)f{\"s\": \"a:\\\"{é\\n\",\"l\": [1,\"\",{\"k\": null}],\"b\": true}g{}", 0},
    {"a later thought", "gemma4", "gemma4",
     "<|channel>thought\n<channel|><|channel>thought\nA<channel|>C <|channel>thought\n<channel|>D",
     "(A)[C D]", 0},
    {"a thought opened or closed twice", "gemma4", "gemma4",
     "<|channel>thought\nA<channel|>C <channel|>D", "(A)[C D]", OPENED},
    {"JSON within", "gemma4", "none", "<|tool_call>call:f{l:[{\"a\": \"b:c\"}]}<tool_call|>",
     "f{\"l\": [{\"a\": \"b:c\"}]}", 0},
    {"Python's null", "gemma4", "none",
     "<|tool_call>call:f{None:None,l:[None," Q "None" Q "]}<tool_call|>",
     "f{\"None\": null,\"l\": [null,\"None\"]}", 0},
    {"cut in a name under a grammar", "gemma4", "none", "<|tool_call>call:f{n:1,sho", "f{\"n\": 1,",
     HELD_CALLS},
    {"a bare string", "gemma4", "none", "<|tool_call>call:f{s:Oslo}<tool_call|>", SAME, 0},

    {"harmony's answer", "openai", NULL, ANALYSIS "<|channel|>final<|message|>C", "(Hm.)[C]", 0},
    {"harmony's call", "openai", NULL,
     ANALYSIS "<|channel|>commentary<|message|>C<|end|><|start|>assistant"
              "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{\"n\":1}",
     "(Hm.)[C]f{\"n\":1}", 0},
    {"recipient first", "openai", NULL,
     ANALYSIS " to=functions.g<|channel|>commentary json<|message|>{}", "(Hm.)g{}", 0},
    {"two messages of a kind", "openai", NULL,
     ANALYSIS ANALYSIS "<|channel|>final <|constrain|>json<|message|>{}", "(Hm.\nHm.)[{}]", 0},
    {"no namespace", "openai", NULL, "<|channel|>commentary to=g json<|message|>{}", "g{}", 0},
    {"a tool that was not offered", "openai", NULL,
     "<|channel|>analysis to=browser.open code<|message|>{}", "browser.open{}", 0},
    {"two recipients", "openai", NULL,
     " to=assistant<|channel|>commentary to=functions.g<|message|>{}", "g{}", 0},
    {"typed reasoning", "openai", NULL, "<|channel|>analysis code<|message|>A", "(A)", 0},
    {"cut after a start", "openai", NULL, "<|channel|>analysis<|message|>A<|end|><|start|>", "(A)",
     0},
    {"cut in a header", "openai", NULL, ANALYSIS "<|channel|>fin", "(Hm.)", 0},
    {"cut in an author", "openai", NULL, "<|channel|>analysis<|message|>A<|end|><|start|>as", "(A)",
     0},
    {"cut before a recipient", "openai", NULL, ANALYSIS "<|channel|>commentary to=", "(Hm.)", 0},
    {"cut in a call's header", "openai", NULL, ANALYSIS " to=functions.f<|channel|>comm", "(Hm.)",
     0},
    {"cut after a call's header", "openai", NULL,
     ANALYSIS "<|channel|>commentary to=functions.f<|message|>", "(Hm.)", HELD_CALLS},
    {"a built-in tool", "openai", NULL, "<|channel|>analysis to=python<|message|>1", SAME, 0},
};

static lks_reply_options options_of(const example *e)
{
    lks_reply_format format;
    lks_error err;

    assert_int_equal(
        lks_reply_format_choose(lks_text_of(""), e->reasoning, e->calls, &format, &err), LKS_OK);
    return (lks_reply_options){.reasoning = format.reasoning,
                               .calls = format.calls,
                               .functions = json_loads(FUNCTIONS, 0, NULL),
                               .start = e->flags & OPENED ? LKS_IN_REASONING : LKS_AT_OPENING,
                               .one_call = e->flags & ONE_CALL,
                               .hide_reasoning = e->flags & HIDDEN,
                               .calls_constrained = e->flags & HELD_CALLS,
                               .content_constrained = e->flags & HELD_CONTENT};
}

static void expect(const example *e, const lks_reply_options *options, const size_t *cuts,
                   size_t n_cuts)
{
    char *want = e->want ? lks_strdup(e->want) : lks_format("[%s]", e->reply);
    lks_parts parts = reply_parse(options, lks_text_of(e->reply), cuts, n_cuts);
    lks_buf got = reply_transcript(&parts);

    if (!lks_text_is(lks_buf_text(&got), want))
        fail_msg("%s, in %zu pieces: got %s, want %s", e->name, n_cuts + 1, got.data, want);
    lks_parts_clear(&parts);
    lks_buf_free(&got);
    free(want);
}

/* All that a parser keeps of a cut is the text that it holds back, so a piece is known by where it
 * starts and ends. Each pair of cuts thus covers each piece of any way of cutting. */
static void every_way_of_cutting_gives_the_same(void **state)
{
    (void)state;
    for (const example *e = examples; e < examples + LKS_COUNT(examples); e++) {
        const lks_reply_options options = options_of(e);
        size_t cuts[256], n = 0;

        for (size_t at = 0; e->reply[at]; lks_utf8_next(e->reply, &at)) {
            assert_true(n < LKS_COUNT(cuts));
            cuts[n++] = at;
        }
        expect(e, &options, NULL, 0);
        expect(e, &options, cuts, n);
        for (size_t i = 0; i < n; i++)
            for (size_t k = i + 1; k < n; k++)
                expect(e, &options, (size_t[]){cuts[i], cuts[k]}, 2);
        json_decref(options.functions);
    }
}

static void text_goes_out_as_soon_as_it_is_certain(void **state)
{
    static const example unfinished[] = {
        {"content", "hermes", "qwen3", "a <b", "[a <b]", 0},
        {"a marker's start", "hermes", "qwen3", "a\n<tool_c", "[a]", 0},
        {"reasoning", "hermes", "qwen3", "<think>A b", "(A b)", 0},
        {"a free call", "hermes", "none", "<tool_call>{\"name\":\"f\",\"arguments\":{\"s", "", 0},
        {"a held call", "hermes", "none", "<tool_call>{\"name\":\"f\",\"arguments\":{\"s", "f{\"s",
         HELD_CALLS},
        {"a held tag", "qwen3_xml", "none", "<tool_call><function=f><parameter=s>\nab\n",
         "f{\"s\": \"ab", HELD_CALLS},
        {"an answer in JSON", "llama3_json", "none", "{\"city", "[{\"city]", 0},
    };

    (void)state;
    for (const example *e = unfinished; e < unfinished + LKS_COUNT(unfinished); e++) {
        const lks_reply_options options = options_of(e);
        lks_reply_parser *parser = lks_reply_parser_create(&options, 0);
        lks_parts parts = {0};

        lks_reply_parser_push(parser, lks_text_of(e->reply), &parts);

        lks_buf got = reply_transcript(&parts);

        if (!lks_text_is(lks_buf_text(&got), e->want))
            fail_msg("%s: got %s, want %s", e->name, got.data, e->want);
        lks_buf_free(&got);
        lks_parts_clear(&parts);
        lks_reply_parser_destroy(parser);
        json_decref(options.functions);
    }
}

static void the_template_tells_the_formats(void **state)
{
    static const struct {
        const char *template, *calls, *reasoning;
    } cases[] = {
        {"{{ message.content }}", "none", "none"},
        {"'<tool_call>\\n{\\\"name\\\": N, \\\"arguments\\\": A}'", "hermes", "none"},
        {"'<think>' '<tool_call>' '\", \"arguments\": '", "hermes", "qwen3"},
        {"content.split('</think>')", "none", "deepseek_r1"},
        {"'<tool_call>\\n<function=' '<parameter='", "qwen3_coder", "none"},
        {"'<tool_call>' call.arguments '<arg_key>'", "none", "none"},
        {"<|start_header_id|> '\"parameters\": '", "llama3_json", "none"},
        {"<|start_header_id|>", "none", "none"},
        {"[THINK] [TOOL_CALLS]", "mistral", "mistral"},
        {"<|channel>thought <|tool_call>call:", "gemma4", "gemma4"},
        {"<|channel|>analysis", "openai", "openai_gptoss"},
    };
    lks_reply_format format;
    lks_error err;

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        assert_int_equal(
            lks_reply_format_choose(lks_text_of(cases[i].template), NULL, NULL, &format, &err),
            LKS_OK);
        assert_string_equal(format.calls_name, cases[i].calls);
        assert_string_equal(format.reasoning_name, cases[i].reasoning);
    }
}

static void the_prompts_end_tells_where_a_reply_starts(void **state)
{
    static const struct {
        const char *prompt, *begun;
        lks_reply_place want;
    } cases[] = {
        {"assistant\n", NULL, LKS_AT_OPENING},
        {"user\n<think>?\nassistant\n", NULL, LKS_AT_OPENING},
        {"assistant\n<think>\n", NULL, LKS_IN_REASONING},
        {"assistant\n<think>\n\n</think>\n\n", NULL, LKS_AT_ANSWER},
        {"assistant\n<think>So", "<think>So", LKS_IN_REASONING},
        {"assistant\n<think>A</think>So", "<think>A</think>So", LKS_IN_CONTENT},
    };
    lks_reply_format format;
    lks_error err;

    (void)state;
    assert_int_equal(lks_reply_format_choose(lks_text_of(""), "qwen3", NULL, &format, &err),
                     LKS_OK);
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        const lks_text begun = lks_text_of(cases[i].begun ? cases[i].begun : "");

        if (lks_reply_format_start(&format, lks_text_of(cases[i].prompt),
                                   cases[i].begun ? &begun : NULL) != cases[i].want)
            fail_msg("%s", cases[i].prompt);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_way_of_cutting_gives_the_same),
        cmocka_unit_test(text_goes_out_as_soon_as_it_is_certain),
        cmocka_unit_test(the_template_tells_the_formats),
        cmocka_unit_test(the_prompts_end_tells_where_a_reply_starts),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
