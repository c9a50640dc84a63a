/* Arguments in JSON are left to the engine whole. The other syntaxes get a rule for each parameter,
 * in the order that the model is shown: a plain string is written as the model is used to, and any
 * other value as JSON, in which the engine can enforce all of its schema. */
#include "coordinator/request/reply/call_grammar.h"

#include <strings.h>

#include "coordinator/request/json_text.h"
#include "coordinator/request/reply/match.h"
#include "coordinator/request/reply/parameter.h"
#include "coordinator/request/request.h"
#include "text/files.h"
#include "text/grammar/grammar.h"

typedef struct {
    const char *open, *separator, *close;
    const char *key_pattern, *before_key, *after_key, *after_value;
    const char *open_string, *close_string, *after_string;
    const char *any_key; /* a regex */
    bool sorted;         /* the template lists parameters as Jinja's dictsort does */
} syntax;

static const syntax syntaxes[] = {
    [LKS_TAG_ARGUMENTS] = {"", "", "", "%k", "<parameter=", ">\n", "\n</parameter>\n", "",
                           "</parameter>", "\n", "/[A-Za-z0-9_.:-]{1,128}/", false},
    [LKS_BARE_ARGUMENTS] = {"{", ",", "}", "%b", "", ":", "", "<|\"|>", "<|\"|>", "",
                            "/[A-Za-z0-9_.-]{1,128}/", true},
};

static const char *const definitions[] = {"$defs", "definitions"};

typedef struct {
    lks_lark *lark;
    lks_buf *out;
    const syntax *syntax; /* NULL for JSON */
} writer;

static lks_status put_json(const writer *w, const json_t *schema, lks_error *err)
{
    lks_buf_puts(w->out, " %json ");
    LKS_TRY(lks_schema_write(schema, w->lark->schema_options, w->out, err));
    if (w->out->size > LKS_MAX_GRAMMAR_BYTES)
        return lks_fail(err, LKS_EINVAL, "the grammar of the tools passes the limit of %d MiB",
                        LKS_MAX_GRAMMAR_BYTES >> 20);
    return LKS_OK;
}

/* A parameter's schema is compiled apart from its function's, so only definitions can be shared. */
static lks_status check_references(json_t *value, bool *any, lks_error *err)
{
    const json_t *reference = json_object_get(value, "$ref");
    const lks_text target = lks_field_text(reference);

    if (json_is_string(reference) && !lks_text_starts_with(target, lks_text_of("#/$defs/")) &&
        !lks_text_starts_with(target, lks_text_of("#/definitions/")))
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "in this model's format, $ref must point into $defs or definitions");
    *any |= json_is_string(reference);
    for (size_t i = 0; i < json_array_size(value); i++)
        LKS_TRY(check_references(json_array_get(value, i), any, err));
    for (void *it = json_object_iter(value); it; it = json_object_iter_next(value, it))
        LKS_TRY(check_references(json_object_iter_value(it), any, err));
    return LKS_OK;
}

static lks_status put_json_value(const writer *w, const json_t *root, json_t *schema,
                                 lks_error *err)
{
    bool refers = false;

    LKS_TRY(check_references(schema, &refers, err));

    json_t *own = refers ? json_copy(schema) : json_incref(schema);

    for (size_t i = 0; i < LKS_COUNT(definitions) && refers; i++)
        json_object_set(own, definitions[i], json_object_get(root, definitions[i]));

    const lks_status rc = put_json(w, own, err);

    json_decref(own);
    lks_lark_literal(w->lark, w->syntax->after_value);
    return rc;
}

static void put_text_value(const writer *w, const lks_parameter *parameter)
{
    const char *bar = "";

    lks_buf_puts(w->out, " (");
    for (size_t i = 0; i < json_array_size(parameter->choices); i++) {
        const lks_text choice = lks_field_text(json_array_get(parameter->choices, i));

        if (!choice.data)
            continue;
        lks_buf_puts(w->out, bar);
        lks_lark_literal(w->lark, w->syntax->open_string);
        lks_buf_putc(w->out, ' ');
        lks_json_string(w->out, choice.data, choice.size);
        lks_lark_literal(w->lark, w->syntax->open_string); /* which also closes, if there is one */
        lks_lark_literal(w->lark, w->syntax->after_value);
        bar = " |";
    }
    lks_buf_puts(w->out, parameter->choices ? "" : " string");
    if (parameter->types & LKS_TYPE_NULL) {
        lks_buf_puts(w->out, " | \"null\"");
        lks_lark_literal(w->lark, w->syntax->after_value);
    }
    lks_buf_puts(w->out, " )");
}

static lks_status put_value(const writer *w, const json_t *root, const char *key, json_t *schema,
                            lks_error *err)
{
    const lks_parameter parameter = lks_parameter_find(root, lks_text_of(key));

    if (!parameter.is_text)
        return put_json_value(w, root, schema, err);
    put_text_value(w, &parameter);
    return LKS_OK;
}

static lks_status put_parameter(const writer *w, const json_t *root, const char *key,
                                json_t *schema, lks_error *err)
{
    if (!lks_matches_whole(w->syntax->key_pattern, lks_text_of(key)))
        return lks_fail(err, LKS_EUNSUPPORTED, "this model's format cannot spell that name");

    char *head = lks_format("%s%s%s", w->syntax->before_key, key, w->syntax->after_key);

    lks_buf_putc(w->out, ' ');
    lks_json_string(w->out, head, strlen(head));
    free(head);
    return put_value(w, root, key, schema, err);
}

static bool is_required(const json_t *schema, const char *key)
{
    const json_t *required = json_object_get(schema, "required");

    for (size_t i = 0; i < json_array_size(required); i++)
        if (lks_text_is(lks_field_text(json_array_get(required, i)), key))
            return true;
    return false;
}

static lks_status check_outline(json_t *schema, lks_error *err)
{
    static const char *const known[] = {"type",  "properties",  "required", "additionalProperties",
                                        "$defs", "definitions", NULL};
    const json_t *properties = json_object_get(schema, "properties");
    const json_t *required = json_object_get(schema, "required");
    const char *keyword;
    json_t *value;
    bool refers = false;

    json_object_foreach (schema, keyword, value) {
        if (!lks_is_listed(keyword, known) && !lks_is_annotation(keyword))
            return lks_fail(err, LKS_EUNSUPPORTED,
                            "in this model's format, %.40s cannot be enforced at the top of the "
                            "schema",
                            keyword);
    }
    if (json_object_size(properties) > LKS_MAX_PARAMETERS ||
        json_array_size(required) > LKS_MAX_PARAMETERS)
        return lks_fail(err, LKS_EINVAL, "in this model's format, the limit is %d properties",
                        LKS_MAX_PARAMETERS);
    for (size_t i = 0; i < json_array_size(required); i++)
        if (!json_object_get(properties, json_string_value(json_array_get(required, i))))
            return lks_fail(err, LKS_EUNSUPPORTED, "required[%zu] is not among the properties", i);
    return check_references(schema, &refers, err);
}

static int compare_keys(const void *a, const void *b)
{
    const char *first = *(const char *const *)a, *second = *(const char *const *)b;
    const int order = strcasecmp(first, second);

    return order ? order : strcmp(first, second);
}

/* A model that is held to another order than its own skips optional parameters for good. */
static size_t list_keys(const syntax *s, json_t *properties, const char **keys)
{
    size_t count = 0;

    for (void *it = json_object_iter(properties); it; it = json_object_iter_next(properties, it))
        keys[count++] = json_object_iter_key(it);
    if (s->sorted)
        qsort(keys, count, sizeof *keys, compare_keys);
    return count;
}

/* Rule `NAME_k` is parameter k and those after it, and `NAME_k_more` is the same once an earlier
 * one has been written, which needs a separator. No others are written, so additionalProperties
 * holds whatever it says. */
static lks_status put_parameter_rules(const writer *w, const char *name, json_t *schema,
                                      lks_error *err)
{
    json_t *properties = json_object_get(schema, "properties");
    const char *keys[LKS_MAX_PARAMETERS];
    const size_t count = list_keys(w->syntax, properties, keys);

    lks_buf_printf(w->out, "%s:", name);
    lks_lark_literal(w->lark, w->syntax->open);
    lks_buf_printf(w->out, " %s_0\n", name);
    for (size_t k = 0; k < count; k++) {
        const char *key = keys[k];
        const bool optional = !is_required(schema, key);

        lks_buf_printf(w->out, "%s_%zu_own:", name, k);
        if (put_parameter(w, schema, key, json_object_get(properties, key), err) != LKS_OK)
            return lks_error_wrap(err, "parameter '%.*s'",
                                  (int)lks_utf8_valid(key, strnlen(key, 60)), key);
        for (int more = 0; more < 2; more++) {
            const char *suffix = more ? "_more" : "";

            lks_buf_printf(w->out, "\n%s_%zu%s:", name, k, suffix);
            lks_lark_literal(w->lark, more ? w->syntax->separator : "");
            lks_buf_printf(w->out, " %s_%zu_own %s_%zu_more", name, k, name, k + 1);
            if (optional)
                lks_buf_printf(w->out, " | %s_%zu%s", name, k + 1, suffix);
        }
        lks_buf_putc(w->out, '\n');
    }
    lks_buf_printf(w->out, "%s_%zu: close\n%s_%zu_more: close\n", name, count, name, count);
    return LKS_OK;
}

/* Whether the model is to choose the names. An empty `properties` alone means no arguments. */
static bool is_map(const json_t *schema)
{
    const json_t *properties = json_object_get(schema, "properties");
    const json_t *others = json_object_get(schema, "additionalProperties");

    return json_object_size(properties) == 0 && (others ? !json_is_false(others) : !properties);
}

static lks_status put_map_rules(const writer *w, const char *name, json_t *schema, lks_error *err)
{
    const syntax *s = w->syntax;
    json_t *values = json_object_get(schema, "additionalProperties");

    if (!values || json_is_true(values)) {
        lks_buf_printf(w->out, "%s: any_arguments\n", name);
        return LKS_OK;
    }
    lks_buf_printf(w->out, "%s: \"%s\" (%s_own (\"%s\" %s_own)*)? close\n%s_own: any_key", name,
                   s->open, name, s->separator, name, name);

    const lks_status rc = json_is_object(values)
                              ? put_value(w, schema, "", values, err)
                              : lks_wrong_value("additionalProperties", "a schema", values, err);

    lks_buf_putc(w->out, '\n');
    return rc;
}

static lks_status put_syntax_rules(const writer *w, const char *name, json_t *schema,
                                   lks_error *err)
{
    LKS_TRY(check_outline(schema, err));
    return is_map(schema) ? put_map_rules(w, name, schema, err)
                          : put_parameter_rules(w, name, schema, err);
}

/* A function without parameters takes no arguments, and one that has them takes an object. */
static lks_status put_strict_rules(const writer *w, const char *name, json_t *parameters,
                                   lks_error *err)
{
    const json_t *type = json_object_get(parameters, "type");

    if (type && !lks_field_is(parameters, "type", "object"))
        return lks_wrong_value("the type of parameters", "\"object\"", type, err);

    json_t *schema = json_is_object(parameters) ? json_copy(parameters)
                                                : json_pack("{sb}", "additionalProperties", false);
    lks_status rc;

    json_object_set_new(schema, "type", json_string("object"));
    if (w->syntax) {
        rc = put_syntax_rules(w, name, schema, err);
    } else {
        lks_buf_printf(w->out, "%s:", name);
        rc = put_json(w, schema, err);
        lks_buf_putc(w->out, '\n');
    }
    json_decref(schema);
    return rc;
}

/* Adds `any_arguments`, and the rules that strict functions share. */
static lks_status put_common_rules(const writer *w, lks_error *err)
{
    const syntax *s = w->syntax;
    json_t *any = s ? json_object() : json_pack("{ss}", "type", "object");

    lks_buf_puts(w->out, s ? "any_value:" : "any_arguments:");

    const lks_status rc = put_json(w, any, err);

    json_decref(any);
    lks_buf_putc(w->out, '\n');
    if (!s)
        return rc;
    lks_lark_until(w->lark, "rest_of_string", s->close_string);
    lks_buf_puts(w->out, "string:");
    lks_lark_literal(w->lark, s->open_string);
    lks_buf_puts(w->out, " rest_of_string");
    lks_lark_literal(w->lark, s->after_string);
    lks_buf_printf(w->out, "\nclose: \"%s\"\nany_key:", s->close);
    lks_lark_literal(w->lark, s->before_key);
    lks_buf_printf(w->out, " %s", s->any_key);
    lks_lark_literal(w->lark, s->after_key);
    lks_buf_printf(w->out, "\nany_parameter: any_key %s",
                   *s->open_string ? "(string | any_value)" : "string");
    lks_buf_printf(w->out,
                   "\nany_arguments: \"%s\" (any_parameter (\"%s\" any_parameter)*)? close\n",
                   s->open, s->separator);
    return rc;
}

static lks_status put_function(const writer *w, const lks_call_format *format, size_t index,
                               const char *name, const json_t *function, lks_error *err)
{
    const bool strict = json_is_true(json_object_get(function, "strict"));
    char *head = lks_format(format->quotes_name ? "\"%s\"%s" : "%s%s", name, format->after_name);
    char *rule = lks_format("arguments_%zu", index);

    lks_buf_printf(w->out, "function_%zu:", index);
    lks_lark_literal(w->lark, head);
    lks_buf_printf(w->out, " %s\n", strict ? rule : "any_arguments");

    const lks_status rc =
        strict ? put_strict_rules(w, rule, json_object_get(function, "parameters"), err) : LKS_OK;

    free(head);
    free(rule);
    return rc == LKS_OK ? LKS_OK : lks_error_wrap(err, "tool '%s'", name);
}

lks_status lks_call_grammar_write(lks_lark *lark, const lks_reply_options *reply, lks_error *err)
{
    const lks_call_format *format = reply->calls;
    const writer w = {lark, &lark->source,
                      format->syntax == LKS_JSON_ARGUMENTS ? NULL : &syntaxes[format->syntax]};
    const char *name;
    json_t *function;
    size_t count = 0;

    LKS_TRY(put_common_rules(&w, err));
    json_object_foreach (reply->functions, name, function) {
        LKS_TRY(put_function(&w, format, count++, name, function, err));
    }
    lks_buf_puts(w.out, "call: (");
    for (size_t i = 0; i < count; i++)
        lks_buf_printf(w.out, "%sfunction_%zu", i ? " | " : "", i);
    lks_buf_putc(w.out, ')');
    lks_lark_literal(lark, format->after_arguments);
    lks_buf_puts(w.out, "\ncalls:");
    lks_lark_literal(lark, format->before_name);
    lks_buf_puts(w.out, " call");
    if (!reply->one_call) {
        lks_buf_puts(w.out, " (");
        lks_lark_literal(lark, format->between);
        lks_buf_puts(w.out, " call)*");
    }
    lks_lark_literal(lark, format->end);
    lks_buf_putc(w.out, '\n');
    return LKS_OK;
}
