/* Reads the fields that constrain an output: OpenAI's response_format, and vLLM's others. */
#include <string.h>

#include "coordinator/request/request.h"
#include "text/utf8.h"

void lks_constraint_set_grammar(lks_constraint_spec *spec, const char *field, lks_grammar_kind kind,
                                char *source)
{
    free(spec->source);
    spec->source = source;
    spec->field = field;
    spec->kind = kind;
}

void lks_constraint_spec_free(lks_constraint_spec *spec)
{
    free(spec->source);
    free(spec->allowed.items);
    json_decref(spec->bad_words);
    *spec = (lks_constraint_spec){0};
}

/* Between slashes, a regex can hold neither a bare slash nor a line's end. */
static void write_regex_literal(const char *regex, lks_buf *out)
{
    lks_buf_putc(out, '/');
    for (bool escaped = false; *regex; regex++) {
        if (!escaped && (*regex == '/' || *regex == '\n'))
            lks_buf_putc(out, '\\');
        lks_buf_putc(out, (char)(*regex == '\n' ? 'n' : *regex));
        escaped = !escaped && *regex == '\\';
    }
    lks_buf_putc(out, '/');
}

void lks_constraint_write_rule(const lks_constraint_spec *spec, lks_buf *out)
{
    if (spec->kind == LKS_GRAMMAR_REGEX)
        write_regex_literal(spec->source, out);
    else if (spec->kind == LKS_GRAMMAR_JSON)
        lks_buf_printf(out, "%%json %s", spec->source);
    else
        lks_buf_printf(out, "%%lark {\n%s\n}", spec->source);
}

static bool is_string(const json_t *value, const char *text)
{
    return json_is_string(value) &&
           lks_text_is((lks_text){json_string_value(value), json_string_length(value)}, text);
}

/* Gives a string's text, which must hold no NUL. */
static lks_status read_text(const char *name, const json_t *value, const char **out, lks_error *err)
{
    *out = json_string_value(value);
    if (*out && strlen(*out) == json_string_length(value))
        return LKS_OK;
    return lks_wrong_value(name, "a string with no NUL", value, err);
}

static lks_status set_schema(lks_constraint_spec *spec, const char *field, const json_t *schema,
                             const lks_schema_options *options, lks_error *err)
{
    lks_buf source = {0};

    if (lks_schema_write(schema, options, &source, err) != LKS_OK)
        return lks_error_wrap(err, "%s", field);
    lks_constraint_set_grammar(spec, field, LKS_GRAMMAR_JSON, source.data);
    return LKS_OK;
}

static lks_status set_any_object(lks_constraint_spec *spec, const char *field,
                                 const lks_schema_options *options, lks_error *err)
{
    json_t *schema = json_pack("{ss}", "type", "object");
    const lks_status rc = set_schema(spec, field, schema, options, err);

    json_decref(schema);
    return rc;
}

lks_status lks_read_response_format(lks_constraint_spec *spec, json_t *value, lks_error *err)
{
    static const char field[] = "response_format";
    const json_t *type = json_object_get(value, "type");
    const json_t *schema = json_object_get(json_object_get(value, "json_schema"), "schema");

    if (is_string(type, "text")) {
        if (spec->field == field) /* of an earlier layer */
            lks_constraint_set_grammar(spec, NULL, LKS_GRAMMAR_JSON, NULL);
        return LKS_OK;
    }
    if (is_string(type, "json_object"))
        return set_any_object(spec, field, &spec->schema_defaults, err);
    if (!is_string(type, "json_schema"))
        return lks_wrong_value(field, "an object whose type is text, json_object or json_schema",
                               type ? type : value, err);
    if (!lks_is_given(schema))
        return lks_fail(err, LKS_EINVAL, "response_format.json_schema.schema is missing");
    return set_schema(spec, field, schema, &spec->schema_defaults, err);
}

/* structured_outputs. */

static const char structured[] = "structured_outputs";

typedef lks_status kind_reader(lks_constraint_spec *spec, const json_t *value,
                               const lks_schema_options *options, lks_error *err);

static lks_status read_json(lks_constraint_spec *spec, const json_t *value,
                            const lks_schema_options *options, lks_error *err)
{
    json_error_t error;

    if (!json_is_string(value))
        return set_schema(spec, structured, value, options, err);

    json_t *schema = json_loadb(json_string_value(value), json_string_length(value),
                                LKS_REQUEST_JSON_FLAGS, &error);

    if (!schema)
        return lks_fail(err, LKS_EINVAL, "structured_outputs.json is not JSON: %s", error.text);

    const lks_status rc = set_schema(spec, structured, schema, options, err);

    json_decref(schema);
    return rc;
}

static lks_status read_json_object(lks_constraint_spec *spec, const json_t *value,
                                   const lks_schema_options *options, lks_error *err)
{
    if (!json_is_true(value))
        return lks_wrong_value("structured_outputs.json_object", "true", value, err);
    return set_any_object(spec, structured, options, err);
}

static lks_status read_regex(lks_constraint_spec *spec, const json_t *value,
                             const lks_schema_options *options, lks_error *err)
{
    const char *text;

    (void)options;
    LKS_TRY(read_text("structured_outputs.regex", value, &text, err));
    lks_constraint_set_grammar(spec, structured, LKS_GRAMMAR_REGEX, lks_strdup(text));
    return LKS_OK;
}

/* As a regex that matches only this text. */
static void quote(const json_t *string, lks_buf *out)
{
    for (size_t i = 0; i < json_string_length(string); i++) {
        const unsigned char c = (unsigned char)json_string_value(string)[i];

        if (c < ' ' || strchr("\\.+*?()|[]{}^$", c))
            lks_buf_printf(out, "\\x%02x", c);
        else
            lks_buf_putc(out, (char)c);
    }
}

static bool is_list_of_strings(const json_t *list)
{
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!json_is_string(json_array_get(list, i)))
            return false;
    return json_is_array(list);
}

static lks_status read_choice(lks_constraint_spec *spec, const json_t *value,
                              const lks_schema_options *options, lks_error *err)
{
    lks_buf regex = {0};

    (void)options;
    if (!is_list_of_strings(value) || json_array_size(value) == 0)
        return lks_wrong_value("structured_outputs.choice", "a list of one or more strings", value,
                               err);
    for (size_t i = 0; i < json_array_size(value); i++) {
        lks_buf_puts(&regex, i ? "|" : "(?:");
        quote(json_array_get(value, i), &regex);
    }
    lks_buf_putc(&regex, ')');
    lks_constraint_set_grammar(spec, structured, LKS_GRAMMAR_REGEX, regex.data);
    return LKS_OK;
}

/* Whether a line starts with "NAME ::=". */
static bool is_gbnf(const char *text)
{
    while (*text) {
        if (strncmp(text + strcspn(text, ":\n\"/#"), "::=", 3) == 0)
            return true;
        text += strcspn(text, "\n");
        text += *text == '\n';
    }
    return false;
}

static lks_status read_grammar(lks_constraint_spec *spec, const json_t *value,
                               const lks_schema_options *options, lks_error *err)
{
    const char *text;

    (void)options;
    LKS_TRY(read_text("structured_outputs.grammar", value, &text, err));
    if (is_gbnf(text))
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "structured_outputs.grammar is GBNF, which is not supported: write it in "
                        "Lark, as in 'start: \"yes\" | \"no\"'");
    lks_constraint_set_grammar(spec, structured, LKS_GRAMMAR_LARK, lks_strdup(text));
    return LKS_OK;
}

static const struct {
    const char *name;
    kind_reader *read;
} kinds[] = {{"json", read_json},
             {"json_object", read_json_object},
             {"regex", read_regex},
             {"choice", read_choice},
             {"grammar", read_grammar}};

static lks_status read_switch(const char *name, const json_t *value, bool *out, lks_error *err)
{
    *out = json_is_true(value);
    return json_is_boolean(value) ? LKS_OK : lks_wrong_value(name, "true or false", value, err);
}

static lks_status read_option(const char *name, const json_t *value, lks_schema_options *options,
                              lks_error *err)
{
    if (strcmp(name, "disable_any_whitespace") == 0)
        return read_switch(name, value, &options->compact, err);
    if (strcmp(name, "disable_additional_properties") == 0)
        return read_switch(name, value, &options->closed, err);
    if (strcmp(name, "whitespace_pattern") == 0)
        return read_text(name, value, &options->whitespace, err);
    return lks_fail(err, LKS_EUNSUPPORTED,
                    "structured_outputs.%.40s is not supported: use json, json_object, regex, "
                    "choice or grammar",
                    name);
}

static kind_reader *find_kind(const char *name)
{
    for (size_t i = 0; i < LKS_COUNT(kinds); i++)
        if (strcmp(kinds[i].name, name) == 0)
            return kinds[i].read;
    return NULL;
}

lks_status lks_read_structured_outputs(lks_constraint_spec *spec, json_t *value, lks_error *err)
{
    lks_schema_options options = spec->schema_defaults;
    const char *name, *kind = NULL;
    json_t *member;

    json_object_foreach (value, name, member) {
        if (json_is_null(member))
            continue;
        if (!find_kind(name))
            LKS_TRY(read_option(name, member, &options, err));
        else if (kind)
            return lks_fail(err, LKS_EINVAL, "structured_outputs has both %s and %s: give one",
                            kind, name);
        else
            kind = name;
    }
    if (!kind)
        return lks_wrong_value(structured,
                               "an object with one of json, json_object, regex, choice and grammar",
                               value, err);
    return find_kind(kind)(spec, json_object_get(value, kind), &options, err);
}

lks_status lks_check_one_grammar(const json_t *request, lks_error *err)
{
    const json_t *format = json_object_get(request, "response_format");

    if (lks_is_given(json_object_get(request, structured)) && lks_is_given(format) &&
        !is_string(json_object_get(format, "type"), "text"))
        return lks_fail_field(err, structured, LKS_EINVAL,
                              "give response_format or structured_outputs, not both");
    return LKS_OK;
}

lks_status lks_read_allowed_token_ids(lks_constraint_spec *spec, json_t *value, lks_error *err)
{
    if (json_array_size(value) == 0)
        return lks_wrong_value("allowed_token_ids", "a list of one or more token ids", value, err);
    spec->allowed.count = 0;
    return lks_read_ids("allowed_token_ids", value, &spec->allowed, err);
}

lks_status lks_read_bad_words(lks_constraint_spec *spec, json_t *value, lks_error *err)
{
    if (!is_list_of_strings(value))
        return lks_wrong_value("bad_words", "a list of strings", value, err);
    if (json_array_size(value) > LKS_MAX_BAD_WORDS)
        return lks_fail(err, LKS_EINVAL, "bad_words has %zu words, but the limit is %d",
                        json_array_size(value), LKS_MAX_BAD_WORDS);
    for (size_t i = 0; i < json_array_size(value); i++) {
        const size_t size = json_string_length(json_array_get(value, i));

        if (size == 0 || size > LKS_MAX_BAD_WORD_BYTES)
            return lks_fail(err, LKS_EINVAL, "each of bad_words must have 1 to %d bytes, not %zu",
                            LKS_MAX_BAD_WORD_BYTES, size);
    }
    json_decref(spec->bad_words);
    spec->bad_words = json_incref(value);
    return LKS_OK;
}
