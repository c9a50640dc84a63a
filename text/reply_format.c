#include "text/reply_format.h"

enum {
    UNBEGUN = LKS_AT_OPENING | LKS_AT_ANSWER,
    /* Some models go from their reasoning into a call without closing it. */
    ANY_TEXT = UNBEGUN | LKS_IN_REASONING | LKS_IN_CONTENT | LKS_AFTER_CALL,
};

#define RULES(...) ((const lks_reply_rule[]){__VA_ARGS__, {0}})
#define RULE(from, pattern, to)                                                                    \
    {                                                                                              \
        from, pattern, to, false, NULL                                                             \
    }
#define VARIANT(from, pattern, to)                                                                 \
    {                                                                                              \
        from, pattern, to, true, NULL                                                              \
    }

/* {"name": "f", "arguments": {...}}, in any order, once its brace is open. */
#define MEMBER_RULES                                                                               \
    RULE(LKS_IN_MEMBERS, " \"name\" : \"%n\"", LKS_IN_MEMBERS),                                    \
        RULE(LKS_IN_MEMBERS, " \"arguments\" : {", LKS_IN_JSON_MEMBER),                            \
        RULE(LKS_IN_MEMBERS, " \"parameters\" : {", LKS_IN_JSON_MEMBER),                           \
        VARIANT(LKS_IN_MEMBERS, " \"type\" : \"function\"", LKS_IN_MEMBERS),                       \
        VARIANT(LKS_IN_MEMBERS, " \"id\" : \"%w\"", LKS_IN_MEMBERS),                               \
        RULE(LKS_IN_MEMBERS, " ,", LKS_IN_MEMBERS), RULE(LKS_IN_MEMBERS, " }", LKS_AFTER_CALL)

#define TRAILING_SPACE_RULE RULE(LKS_AFTER_CALL, " %$", LKS_AFTER_CALL)

static const lks_reasoning_format think_tags = {
    RULES(RULE(LKS_AT_OPENING, " <think>\n", LKS_IN_REASONING),
          RULE(LKS_IN_REASONING | LKS_AFTER_CALL, " </think>\n\n", LKS_AT_ANSWER)),
    .open = "<think>",
    .close = "</think>",
    .after_close = "\n\n",
    .before_answer = "",
};

static const lks_reasoning_format mistral_think = {
    RULES(RULE(LKS_AT_OPENING, " [THINK]", LKS_IN_REASONING),
          RULE(LKS_IN_REASONING, "[/THINK]", LKS_AT_ANSWER)),
    .open = "[THINK]",
    .close = "[/THINK]",
    .after_close = "",
    .before_answer = "",
};

/* The channel may open anywhere, even after a prompt that has closed it. */
static const lks_reasoning_format gemma_thought = {
    RULES(RULE(LKS_AT_OPENING, " <|channel>thought\n", LKS_IN_REASONING),
          RULE(ANY_TEXT, "<|channel>thought\n", LKS_IN_REASONING),
          RULE(LKS_AT_OPENING, " <|channel>", LKS_IN_REASONING), /* under a budget of 0 */
          RULE(LKS_IN_REASONING | LKS_AFTER_CALL, " <channel|>", LKS_AT_ANSWER),
          RULE(ANY_TEXT, "<channel|>", LKS_AT_ANSWER)),
    .open = "<|channel>thought",
    .close = "<channel|>",
    .after_close = "",
    .before_answer = "",
    .channel = "<|channel>",
};

/* A reply is a row of messages, each with a header that names its channel. */
static const lks_reasoning_format harmony_channels = {
    RULES(RULE(UNBEGUN, "<|channel|>analysis<|message|>", LKS_IN_REASONING),
          RULE(UNBEGUN, "<|channel|>%w<|message|>", LKS_IN_CONTENT),
          VARIANT(UNBEGUN, "<|channel|>analysis <|constrain|>%w<|message|>", LKS_IN_REASONING),
          VARIANT(UNBEGUN, "<|channel|>analysis code<|message|>", LKS_IN_REASONING),
          VARIANT(UNBEGUN, "<|channel|>%w <|constrain|> %w<|message|>", LKS_IN_CONTENT),
          VARIANT(UNBEGUN, "<|channel|>%w json<|message|>", LKS_IN_CONTENT),
          RULE(ANY_TEXT, "<|end|>", LKS_AT_ANSWER),
          RULE(LKS_AT_ANSWER | LKS_AFTER_CALL, "<|start|>assistant", LKS_AT_ANSWER)),
    .open = "<|channel|>analysis<|message|>",
    .close = "<|end|>",
    .after_close = "<|start|>assistant",
    .before_answer = "<|channel|>final<|message|>",
};

static const lks_call_format hermes = {
    RULES(RULE(ANY_TEXT, " <tool_call> {", LKS_IN_MEMBERS), MEMBER_RULES,
          RULE(LKS_AFTER_CALL, " </tool_call>", LKS_AFTER_CALL), TRAILING_SPACE_RULE),
    .marker = "<tool_call>",
    .before_name = "\n{\"name\": ",
    .quotes_name = true,
    .after_name = ", \"arguments\": ",
    .after_arguments = "}\n</tool_call>",
    .between = "\n<tool_call>\n{\"name\": ",
    .end = "",
};

/* Nothing in a value is escaped, so </parameter> ends one only if a tag follows that can. */
static const lks_call_format qwen_xml = {
    RULES(RULE(ANY_TEXT, " <tool_call> <function=%n>", LKS_IN_PARAMETERS),
          VARIANT(ANY_TEXT & ~LKS_IN_REASONING, " <function=%n>", LKS_IN_PARAMETERS),
          RULE(LKS_IN_PARAMETERS, " <parameter=%k>\n", LKS_IN_PARAMETER),
          RULE(LKS_IN_PARAMETERS, " </function>", LKS_AFTER_CALL),
          RULE(LKS_IN_PARAMETER, "\n</parameter> <parameter=%k>\n", LKS_IN_PARAMETER),
          RULE(LKS_IN_PARAMETER, "\n</parameter> </function>", LKS_AFTER_CALL),
          RULE(LKS_AFTER_CALL, " </tool_call>", LKS_AFTER_CALL), TRAILING_SPACE_RULE),
    .marker = "<tool_call>",
    .before_name = "\n<function=",
    .after_name = ">\n",
    .after_arguments = "</function>\n</tool_call>",
    .between = "\n<tool_call>\n<function=",
    .end = "",
    .syntax = LKS_TAG_ARGUMENTS,
};

static const lks_call_format llama = {
    RULES(RULE(UNBEGUN, " {", LKS_IN_MEMBERS),
          VARIANT(ANY_TEXT, " <|python_tag|> {", LKS_IN_MEMBERS), MEMBER_RULES,
          RULE(LKS_AFTER_CALL, " ; {", LKS_IN_MEMBERS),
          VARIANT(LKS_AFTER_CALL, " {", LKS_IN_MEMBERS), TRAILING_SPACE_RULE),
    .marker = "",
    .before_name = "{\"name\": ",
    .quotes_name = true,
    .after_name = ", \"parameters\": ",
    .after_arguments = "}",
    .between = "; {\"name\": ",
    .end = "",
};

const lks_call_format *const lks_plain_call_format = &llama;

/* Mistral's tokenizers changed the form at version 11. Both are read, and one is written. */
static const lks_reply_rule mistral_rules[] = {
    RULE(ANY_TEXT, " [TOOL_CALLS] %n[ARGS] {", LKS_IN_JSON),
    VARIANT(ANY_TEXT, " [TOOL_CALLS] %n[CALL_ID]%w[ARGS] {", LKS_IN_JSON),
    VARIANT(ANY_TEXT, " [TOOL_CALLS] %n {", LKS_IN_JSON),
    RULE(ANY_TEXT, " [TOOL_CALLS] [ {", LKS_IN_MEMBERS),
    MEMBER_RULES,
    RULE(LKS_AFTER_CALL, " , {", LKS_IN_MEMBERS),
    RULE(LKS_AFTER_CALL, " ]", LKS_AFTER_CALL),
    TRAILING_SPACE_RULE,
    {0},
};

static const lks_call_format mistral_list = {
    mistral_rules,
    .marker = "[TOOL_CALLS]",
    .before_name = " [{\"name\": ",
    .quotes_name = true,
    .after_name = ", \"arguments\": ",
    .after_arguments = "}",
    .between = ", {\"name\": ",
    .end = "]",
    .short_ids = true,
};

static const lks_call_format mistral_args = {
    mistral_rules,         .marker = "[TOOL_CALLS]",  .before_name = "", .after_name = "[ARGS]",
    .after_arguments = "", .between = "[TOOL_CALLS]", .end = "",         .short_ids = true,
};

/* Gemma 4's earlier templates print null as Python does. */
static const lks_call_format gemma = {
    RULES(RULE(ANY_TEXT, " <|tool_call> call:%n {", LKS_IN_JSON),
          RULE(LKS_IN_JSON, " <|\"|>", LKS_IN_QUOTES), RULE(LKS_IN_QUOTES, "<|\"|>", LKS_IN_JSON),
          RULE(LKS_IN_JSON, " %b:", LKS_IN_JSON),
          {LKS_IN_JSON, "None", LKS_IN_JSON, .variant = true, .json = "null"},
          RULE(LKS_AFTER_CALL, " <tool_call|>", LKS_AFTER_CALL), TRAILING_SPACE_RULE),
    .marker = "<|tool_call>",
    .before_name = "call:",
    .after_name = "",
    .after_arguments = "<tool_call|>",
    .between = "<|tool_call>call:",
    .end = "",
    .stops = {"<|tool_response>", "<turn|>"},
    .syntax = LKS_BARE_ARGUMENTS,
};

/* The recipient may stand before the channel or after it, and may lack its namespace. */
static const lks_call_format harmony = {
    RULES(RULE(UNBEGUN, "<|channel|>%w to=functions.%n", LKS_IN_HEADER),
          VARIANT(UNBEGUN | LKS_IN_HEADER, " to=functions.%n", LKS_IN_HEADER),
          VARIANT(UNBEGUN, "<|channel|>%w to=%n", LKS_IN_HEADER),
          VARIANT(UNBEGUN, " to=%n", LKS_IN_HEADER),
          RULE(LKS_IN_HEADER, "<|message|>", LKS_AFTER_HEADER),
          RULE(LKS_AFTER_HEADER, " {", LKS_IN_JSON), TRAILING_SPACE_RULE),
    .marker = "",
    .before_name = "<|channel|>commentary to=functions.",
    .after_name = " <|constrain|>json<|message|>",
    .after_arguments = "",
    .end = "",
    .stops = {"<|call|>", "<|return|>"},
};

/* A template has the format of the first row whose signs are all in its source. A name has that of
 * its first row whose signs are, or else of its last. */
typedef struct {
    const char *name;
    const void *format;
    const char *signs[2];
} row;

static const row reasoning_rows[] = {
    {"openai_gptoss", &harmony_channels, {"<|channel|>"}},
    {"gemma4", &gemma_thought, {"<|channel>"}},
    {"mistral", &mistral_think, {"[THINK]"}},
    {"qwen3", &think_tags, {"<think>"}},
    {"deepseek_r1", &think_tags, {"</think>"}},
    {"deepseek_v3", &think_tags, {0}},
    {"glm45", &think_tags, {0}},
    {"none", NULL, {0}},
    {0},
};

static const row call_rows[] = {
    {"openai", &harmony, {"<|channel|>"}},
    {"gemma4", &gemma, {"<|tool_call>"}},
    {"qwen3_coder", &qwen_xml, {"<function=", "<parameter="}},
    {"qwen3_xml", &qwen_xml, {0}},
    {"hermes", &hermes, {"<tool_call>", "\"arguments"}},
    {"qwen3_json", &hermes, {0}},
    {"mistral", &mistral_args, {"[TOOL_CALLS]", "[ARGS]"}},
    {"mistral", &mistral_list, {"[TOOL_CALLS]"}},
    {"llama3_json", &llama, {"<|start_header_id|>", "\"parameters\": "}},
    {"llama4_json", &llama, {0}},
    {"none", NULL, {0}},
    {0},
};

static bool contains(lks_text text, const char *part)
{
    return lks_text_find(text, 0, lks_text_of(part)) < text.size;
}

static bool has_signs(const row *r, lks_text template)
{
    return r->signs[0] && contains(template, r->signs[0]) &&
           (!r->signs[1] || contains(template, r->signs[1]));
}

static const row *find_row(const row *rows, const char *name, lks_text template)
{
    const row *found = NULL;

    for (const row *r = rows; r->name; r++) {
        if ((!name || strcmp(r->name, name) == 0) && has_signs(r, template))
            return r;
        if (strcmp(r->name, name ? name : "none") == 0)
            found = r;
    }
    return found;
}

static lks_status refuse_name(const char *flag, const char *name, const row *rows, lks_error *err)
{
    lks_buf names = {0};

    for (const row *r = rows; r[1].name; r++)
        if (strcmp(r->name, r[1].name) != 0)
            lks_buf_printf(&names, "%s, ", r->name);
    lks_error_set(err, LKS_EUNSUPPORTED, "%s must be %sor none, not '%.40s'", flag, names.data,
                  name);
    lks_buf_free(&names);
    return LKS_EUNSUPPORTED;
}

lks_status lks_reply_format_choose(lks_text template, const char *reasoning_name,
                                   const char *calls_name, lks_reply_format *out, lks_error *err)
{
    /* vLLM's default for both is the empty name. */
    reasoning_name = reasoning_name && *reasoning_name ? reasoning_name : NULL;
    calls_name = calls_name && *calls_name ? calls_name : NULL;

    const row *calls = find_row(call_rows, calls_name, template);

    if (!calls)
        return refuse_name("--tool-call-parser", calls_name, call_rows, err);
    /* Harmony's calls are messages like the others, so they cannot be read alone. */
    if (calls->format == &harmony && !reasoning_name)
        reasoning_name = "openai_gptoss";

    const row *reasoning = find_row(reasoning_rows, reasoning_name, template);

    if (!reasoning)
        return refuse_name("--reasoning-parser", reasoning_name, reasoning_rows, err);
    if (calls->format == &harmony && reasoning->format != &harmony_channels)
        return lks_fail(err, LKS_EINVAL,
                        "Harmony's tool calls need --reasoning-parser openai_gptoss: leave that "
                        "flag out, or add --tool-call-parser none");
    *out = (lks_reply_format){.reasoning = reasoning->format,
                              .calls = calls->format,
                              .reasoning_name = reasoning->name,
                              .calls_name = calls->name};
    out->one_call =
        out->calls && (!out->calls->between || contains(template, "supports single tool-calls"));
    return LKS_OK;
}

static bool ends_with(lks_text text, const char *end)
{
    const size_t size = strlen(end);

    return text.size >= size && memcmp(text.data + text.size - size, end, size) == 0;
}

/* Only the prompt's very end counts, since a user's message may hold any marker. */
lks_reply_place lks_reply_format_start(const lks_reply_format *format, lks_text prompt,
                                       const lks_text *begun)
{
    const lks_reasoning_format *r = format->reasoning;

    prompt = lks_text_strip(prompt, LKS_RIGHT);
    if (r && ends_with(prompt, r->open))
        return LKS_IN_REASONING;
    if (r && ends_with(prompt, r->close) && !*r->before_answer)
        return LKS_AT_ANSWER;
    if (!begun)
        return LKS_AT_OPENING;
    return r && contains(*begun, r->open) && !contains(*begun, r->close) ? LKS_IN_REASONING
                                                                         : LKS_IN_CONTENT;
}
