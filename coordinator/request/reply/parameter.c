#include "coordinator/request/reply/parameter.h"

#include "coordinator/request/json_text.h"
#include "coordinator/request/request.h"
#include "text/big_numbers.h"
#include "text/files.h"

enum { MAX_VISITS = 256 }; /* of subschemas for one argument: references can form a cycle */
enum { DESCRIBED = LKS_TYPE_ANY + 1 };

bool lks_is_annotation(const char *keyword)
{
    static const char *const annotations[] = {"title",    "description", "default", "example",
                                              "examples", "$comment",    "$schema", "deprecated",
                                              "readOnly", "writeOnly",   NULL};
    const bool is_extension = strncmp(keyword, "x-", 2) == 0 && strcmp(keyword, "x-guidance") != 0;

    return is_extension || lks_is_listed(keyword, annotations);
}

static unsigned type_of_value(const json_t *value)
{
    static const unsigned types[] = {
        [JSON_OBJECT] = LKS_TYPE_OBJECT, [JSON_ARRAY] = LKS_TYPE_ARRAY,
        [JSON_STRING] = LKS_TYPE_STRING, [JSON_INTEGER] = LKS_TYPE_NUMBER,
        [JSON_REAL] = LKS_TYPE_NUMBER,   [JSON_TRUE] = LKS_TYPE_BOOLEAN,
        [JSON_FALSE] = LKS_TYPE_BOOLEAN, [JSON_NULL] = LKS_TYPE_NULL};

    if (lks_big_number(value).data)
        return LKS_TYPE_NUMBER;
    return value ? types[json_typeof(value)] : 0;
}

static unsigned type_of_name(const json_t *name)
{
    static const struct {
        const char *name;
        unsigned type;
    } names[] = {{"string", LKS_TYPE_STRING},   {"null", LKS_TYPE_NULL},
                 {"boolean", LKS_TYPE_BOOLEAN}, {"number", LKS_TYPE_NUMBER},
                 {"integer", LKS_TYPE_NUMBER},  {"array", LKS_TYPE_ARRAY},
                 {"object", LKS_TYPE_OBJECT}};

    for (size_t i = 0; i < LKS_COUNT(names); i++)
        if (json_is_string(name) && lks_text_is(lks_field_text(name), names[i].name))
            return names[i].type;
    return LKS_TYPE_ANY;
}

/* Of one item, or of a list of them. */
static unsigned union_of(const json_t *items, unsigned (*type_of)(const json_t *))
{
    unsigned types = json_is_array(items) ? 0 : type_of(items);

    for (size_t i = 0; i < json_array_size(items); i++)
        types |= type_of(json_array_get(items, i));
    return types;
}

/* What a reference such as "#/$defs/NAME" or "#/properties/a/anyOf/0" points to, or NULL. */
static const json_t *resolve(const json_t *root, const char *reference)
{
    const json_t *at = *reference++ == '#' ? root : NULL;

    while (at && *reference == '/') {
        const size_t size = strcspn(++reference, "/");

        at = json_is_array(at) ? json_array_get(at, strtoul(reference, NULL, 10))
                               : json_object_getn(at, reference, size);
        reference += size;
    }
    return at && !*reference ? at : NULL;
}

typedef struct {
    const json_t *root;
    int visits;
    lks_parameter found;
    int n_string_schemas;
} walk;

static unsigned visit(walk *w, const json_t *schema);

static unsigned visit_branches(walk *w, const json_t *branches)
{
    unsigned types = 0;

    for (size_t i = 0; i < json_array_size(branches) && w->visits <= MAX_VISITS; i++)
        types |= visit(w, json_array_get(branches, i));
    return w->visits <= MAX_VISITS ? types : LKS_TYPE_ANY;
}

/* Returns the types that one keyword allows. */
static unsigned visit_keyword(walk *w, const char *keyword, const json_t *value)
{
    if (strcmp(keyword, "type") == 0)
        return union_of(value, type_of_name);
    if (strcmp(keyword, "enum") == 0) {
        w->found.is_text &= !w->found.choices;
        w->found.choices = value;
        return union_of(value, type_of_value);
    }
    if (strcmp(keyword, "anyOf") == 0)
        return visit_branches(w, value);
    if (strcmp(keyword, "$ref") == 0 && json_is_string(value))
        return visit(w, resolve(w->root, json_string_value(value)));
    w->found.is_text &= lks_is_annotation(keyword);
    if (strcmp(keyword, "oneOf") == 0 || strcmp(keyword, "allOf") == 0)
        return visit_branches(w, value);
    return strcmp(keyword, "const") == 0 ? type_of_value(value) : LKS_TYPE_ANY;
}

static unsigned visit(walk *w, const json_t *schema)
{
    unsigned types = LKS_TYPE_ANY;
    const char *keyword;
    json_t *value;

    if (++w->visits > MAX_VISITS || !json_is_object(schema)) {
        w->found.is_text = false;
        return types;
    }
    json_object_foreach ((json_t *)schema, keyword, value) {
        types &= visit_keyword(w, keyword, value);
    }
    if ((types & LKS_TYPE_STRING) && !json_object_get(schema, "anyOf") &&
        !json_object_get(schema, "$ref"))
        w->n_string_schemas++;
    return types;
}

/* Returns the types that an object's schema gives one member, with DESCRIBED if it has any say. */
static unsigned visit_member(walk *w, const json_t *schema, lks_text key)
{
    static const char *const unions[] = {"allOf", "anyOf", "oneOf"};
    const json_t *own = json_object_getn(json_object_get(schema, "properties"), key.data, key.size);
    const json_t *others = json_object_get(schema, "additionalProperties");
    const char *reference = json_string_value(json_object_get(schema, "$ref"));
    unsigned types = 0;

    if (own)
        return visit(w, own) | DESCRIBED;
    if (reference && ++w->visits <= MAX_VISITS)
        types = visit_member(w, resolve(w->root, reference), key);
    for (size_t i = 0; i < LKS_COUNT(unions); i++) {
        const json_t *branches = json_object_get(schema, unions[i]);

        for (size_t k = 0; k < json_array_size(branches) && ++w->visits <= MAX_VISITS; k++)
            types |= visit_member(w, json_array_get(branches, k), key);
    }
    return !types && json_is_object(others) ? visit(w, others) | DESCRIBED : types;
}

lks_parameter lks_parameter_find(const json_t *schema, lks_text key)
{
    walk w = {.root = schema, .found.is_text = true};
    const unsigned types = visit_member(&w, schema, key);

    w.found.types = types ? types & LKS_TYPE_ANY : LKS_TYPE_STRING;
    w.found.is_text &= (w.found.types & ~LKS_TYPE_NULL) == LKS_TYPE_STRING &&
                       (!w.found.choices || w.n_string_schemas == 1);
    return w.found;
}

void lks_parameter_write(unsigned types, lks_text value, lks_buf *out)
{
    lks_text bare = lks_text_strip(value, LKS_BOTH_ENDS);

    bare = lks_text_is(bare, "True")    ? lks_text_of("true")
           : lks_text_is(bare, "False") ? lks_text_of("false")
           : lks_text_is(bare, "None")  ? lks_text_of("null")
                                        : bare;

    json_t *parsed = lks_json_load_big(bare, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);

    /* Where no string will do, a value of the wrong type is more use to the tool as it stands. */
    if (!(types & LKS_TYPE_STRING))
        types = LKS_TYPE_ANY;
    if (type_of_value(parsed) & types & ~LKS_TYPE_STRING)
        lks_buf_add(out, bare.data, bare.size);
    else
        lks_json_string(out, value.data, value.size);
    json_decref(parsed);
}
