#include "text/grammar/schema.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_DEPTH = 100 }; /* of objects and lists; the engine's JSON parser stops at 128 */

static const char default_whitespace[] = "[\\x20\\x0A\\x0D\\x09]{1,32}";

/* Assertions that no grammar here holds. The engine refuses them itself only if the schema's draft
 * has them, and passes over them otherwise. x-guidance could tell it to pass over all. */
static const char *const unenforced[] = {"$dynamicRef",
                                         "$recursiveRef",
                                         "contains",
                                         "dependencies",
                                         "dependentRequired",
                                         "dependentSchemas",
                                         "disallow",
                                         "divisibleBy",
                                         "extends",
                                         "if",
                                         "not",
                                         "propertyNames",
                                         "unevaluatedItems",
                                         "unevaluatedProperties",
                                         "uniqueItems",
                                         "x-guidance",
                                         NULL};

/* The keywords whose values are instances, and those whose values map names to schemas. */
static const char *const instances[] = {"const", "default", "enum", "example", "examples", NULL};
static const char *const maps[] = {"$defs", "definitions", "patternProperties", "properties", NULL};

static bool is_among(const char *name, const char *const *names)
{
    while (*names && strcmp(*names, name) != 0)
        names++;
    return *names != NULL;
}

static lks_status prepare(json_t *value, bool is_map, int depth, bool closed, lks_error *err);

static lks_status prepare_keywords(json_t *schema, int depth, bool closed, lks_error *err)
{
    const char *key;
    json_t *value;

    if (json_is_false(json_object_get(schema, "uniqueItems")))
        json_object_del(schema, "uniqueItems");
    json_object_foreach (schema, key, value) {
        if (is_among(key, unenforced))
            return lks_fail(err, LKS_EUNSUPPORTED,
                            "the keyword \"%s\" cannot be enforced: take it out of the schema",
                            key);
        if (!is_among(key, instances))
            LKS_TRY(prepare(value, is_among(key, maps), depth + 1, closed, err));
    }
    if (closed && json_object_get(schema, "properties") &&
        !json_object_get(schema, "additionalProperties"))
        json_object_set_new(schema, "additionalProperties", json_false());
    return LKS_OK;
}

/* A $ref may point anywhere, so the value of an unknown keyword is taken for a schema too. */
static lks_status prepare(json_t *value, bool is_map, int depth, bool closed, lks_error *err)
{
    const char *key;
    json_t *member;

    if (depth > MAX_DEPTH)
        return lks_fail(err, LKS_EINVAL, "the schema is nested over %d deep", MAX_DEPTH);
    if (json_is_object(value) && !is_map)
        return prepare_keywords(value, depth, closed, err);
    json_object_foreach (value, key, member)
        LKS_TRY(prepare(member, false, depth + 1, closed, err));
    for (size_t i = 0; i < json_array_size(value); i++)
        LKS_TRY(prepare(json_array_get(value, i), false, depth + 1, closed, err));
    return LKS_OK;
}

static json_t *engine_options(const lks_schema_options *options)
{
    if (options->compact)
        return json_pack("{sb}", "whitespace_flexible", false);
    return json_pack("{ss}", "whitespace_pattern",
                     options->whitespace ? options->whitespace : default_whitespace);
}

/* With 17 digits, 0.1 would reach the engine as 0.10000000000000001, which it may read as another
 * number. */
static char *print(const json_t *schema)
{
    char *text = json_dumps(schema, JSON_COMPACT | JSON_REAL_PRECISION(15));
    json_t *read = json_loads(text, JSON_ALLOW_NUL, NULL);
    const bool exact = json_equal(schema, read);

    json_decref(read);
    if (exact)
        return text;
    free(text);
    return json_dumps(schema, JSON_COMPACT);
}

lks_status lks_schema_write(const json_t *schema, const lks_schema_options *options, lks_buf *out,
                            lks_error *err)
{
    static const lks_schema_options defaults;

    if (!json_is_object(schema) && !json_is_true(schema))
        return lks_fail(err, LKS_EINVAL, "a schema must be a JSON object");
    options = options ? options : &defaults;

    json_t *copy = json_is_object(schema) ? json_deep_copy(schema) : json_object();
    const lks_status rc = prepare(copy, false, 1, options->closed, err);

    if (rc == LKS_OK) {
        json_object_set_new(copy, "x-guidance", engine_options(options));

        char *text = print(copy);

        lks_buf_puts(out, text);
        free(text);
    }
    json_decref(copy);
    return rc;
}
