#include "cli/flags/yaml_document.h"

#include <jansson.h>
#include <math.h>
#include <string.h>
#include <strings.h>

#include "base/mem.h"

/* Aliases can make a small file stand for an endless or a huge value. */
enum { MAX_DEPTH = 32, MAX_JSON_BYTES = 1 << 20 };

static void start_parser(yaml_parser_t *parser, const lks_buf *text)
{
    yaml_parser_initialize(parser);
    yaml_parser_set_input_string(parser, (const unsigned char *)text->data, text->size);
}

static lks_status describe(const yaml_parser_t *parser, lks_error *err)
{
    if (parser->error == YAML_READER_ERROR)
        return lks_fail(err, LKS_EFORMAT, "%s at byte %zu; save it as UTF-8", parser->problem,
                        parser->problem_offset);
    if (parser->context && parser->context_mark.line < parser->problem_mark.line)
        return lks_fail(err, LKS_EFORMAT, "line %zu: %s, %s from line %zu",
                        parser->problem_mark.line + 1, parser->problem, parser->context,
                        parser->context_mark.line + 1);
    return lks_fail(err, LKS_EFORMAT, "line %zu, column %zu: %s", parser->problem_mark.line + 1,
                    parser->problem_mark.column + 1, parser->problem);
}

static lks_status check_events(yaml_parser_t *parser, lks_error *err)
{
    for (int depth = 0, documents = 0;;) {
        yaml_event_t event;

        if (!yaml_parser_parse(parser, &event))
            return describe(parser, err);

        const yaml_event_type_t type = event.type;
        const size_t line = event.start_mark.line + 1;
        const bool empty = type == YAML_SCALAR_EVENT && event.data.scalar.length == 0;

        yaml_event_delete(&event);
        if (type == YAML_STREAM_END_EVENT)
            return LKS_OK;
        documents += type == YAML_DOCUMENT_START_EVENT;
        depth += type == YAML_MAPPING_START_EVENT || type == YAML_SEQUENCE_START_EVENT;
        depth -= type == YAML_MAPPING_END_EVENT || type == YAML_SEQUENCE_END_EVENT;
        if (documents > 1 && (depth > 0 || (type == YAML_SCALAR_EVENT && !empty)))
            return lks_fail(err, LKS_EFORMAT, "line %zu: a second document; remove the ---", line);
        if (depth > MAX_DEPTH)
            return lks_fail(err, LKS_EFULL, "line %zu: nested deeper than the limit of %d", line,
                            MAX_DEPTH);
    }
}

/* libyaml's loader has no limit on depth, and takes quadratic time in it. So the events go first.
 */
lks_status lks_yaml_load(const lks_buf *text, yaml_document_t *out, lks_error *err)
{
    yaml_parser_t parser;

    start_parser(&parser, text);

    lks_status rc = check_events(&parser, err);

    yaml_parser_delete(&parser);
    LKS_TRY(rc);
    start_parser(&parser, text);
    if (!yaml_parser_load(&parser, out))
        rc = describe(&parser, err);
    yaml_parser_delete(&parser);
    return rc;
}

const char *lks_yaml_text(const yaml_node_t *node)
{
    if (node->type != YAML_SCALAR_NODE)
        return NULL;

    const char *text = (const char *)node->data.scalar.value;
    return strlen(text) == node->data.scalar.length ? text : NULL;
}

static bool is_plain(const yaml_node_t *node)
{
    return lks_yaml_text(node) && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
}

static bool is_any_of(const char *text, const char *const words[3])
{
    return !strcasecmp(text, words[0]) || !strcasecmp(text, words[1]) ||
           !strcasecmp(text, words[2]);
}

bool lks_yaml_is_null(const yaml_node_t *node)
{
    return is_plain(node) && is_any_of(lks_yaml_text(node), (const char *const[]){"", "~", "null"});
}

/* NULL unless the text is a decimal number, which may have underscores. */
static json_t *read_number(const char *text)
{
    lks_buf digits = {0};
    char *end;

    if (text[strspn(text, "0123456789+-._eE")] || !strpbrk(text, "0123456789"))
        return NULL;
    for (; *text; text++)
        lks_buf_add(&digits, text, *text != '_');

    const double real = strtod(digits.data, &end);
    const bool whole = !strpbrk(digits.data, ".eE") && fabs(real) < 0x1p63;
    json_t *number = *end    ? NULL
                     : whole ? json_integer(strtoll(digits.data, NULL, 10))
                             : json_real(real);

    lks_buf_free(&digits);
    return number;
}

static json_t *read_scalar(const yaml_node_t *node)
{
    const char *text = (const char *)node->data.scalar.value;
    json_t *number = is_plain(node) ? read_number(text) : NULL;

    if (lks_yaml_is_null(node))
        return json_null();
    if (is_plain(node) && is_any_of(text, (const char *const[]){"true", "yes", "on"}))
        return json_true();
    if (is_plain(node) && is_any_of(text, (const char *const[]){"false", "no", "off"}))
        return json_false();
    return number ? number : json_stringn(text, node->data.scalar.length);
}

typedef struct {
    yaml_document_t *document;
    size_t bytes; /* about as many as the JSON so far has */
    lks_error *err;
} conversion;

/* These return NULL on failure. */
static json_t *convert(conversion *c, const yaml_node_t *node, int depth);

static json_t *convert_sequence(conversion *c, const yaml_node_t *node, int depth)
{
    json_t *list = json_array();

    for (const yaml_node_item_t *item = node->data.sequence.items.start;
         item < node->data.sequence.items.top; item++) {
        if (json_array_append_new(
                list, convert(c, yaml_document_get_node(c->document, *item), depth + 1)) != 0) {
            json_decref(list);
            return NULL;
        }
    }
    return list;
}

static bool convert_pair(conversion *c, const yaml_node_pair_t *pair, int depth, json_t *object)
{
    const yaml_node_t *key = yaml_document_get_node(c->document, pair->key);
    const char *name = lks_yaml_text(key);

    if (!name || strcmp(name, "<<") == 0 || json_object_get(object, name)) {
        lks_error_set(c->err, LKS_EFORMAT, "the key on line %zu is repeated, a merge, or not text",
                      key->start_mark.line + 1);
        return false;
    }
    c->bytes += strlen(name);
    return json_object_set_new(
               object, name,
               convert(c, yaml_document_get_node(c->document, pair->value), depth + 1)) == 0;
}

static json_t *convert(conversion *c, const yaml_node_t *node, int depth)
{
    c->bytes += 2 + (node->type == YAML_SCALAR_NODE ? node->data.scalar.length : 0);
    if (depth > MAX_DEPTH || c->bytes > MAX_JSON_BYTES) {
        lks_error_set(c->err, LKS_EFULL, "its aliases take it past %d levels or %d KiB", MAX_DEPTH,
                      MAX_JSON_BYTES >> 10);
        return NULL;
    }
    if (node->type == YAML_SCALAR_NODE)
        return read_scalar(node);
    if (node->type == YAML_SEQUENCE_NODE)
        return convert_sequence(c, node, depth);

    json_t *object = json_object();

    for (const yaml_node_pair_t *pair = node->data.mapping.pairs.start;
         pair < node->data.mapping.pairs.top; pair++) {
        if (!convert_pair(c, pair, depth, object)) {
            json_decref(object);
            return NULL;
        }
    }
    return object;
}

lks_status lks_yaml_to_json(yaml_document_t *document, const yaml_node_t *node, char **out,
                            lks_error *err)
{
    /* The one failure that does not describe itself: an escape such as \uD800. */
    lks_error_set(err, LKS_EFORMAT, "a string in it is not valid Unicode");

    json_t *value = convert(&(conversion){.document = document, .err = err}, node, 0);

    *out = value ? json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY) : NULL;
    json_decref(value);
    return *out ? LKS_OK : err->status;
}
