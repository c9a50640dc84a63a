#include "cli/flags/dotted_keys.h"

#include <jansson.h>
#include <string.h>

enum { MAX_KEYS = 32 }; /* in one name */

static json_t *read_value(const char *text)
{
    json_t *value = json_loads(text, JSON_DECODE_ANY, NULL);
    int64_t size;

    if (value)
        return value;
    return lks_parse_size(text, &size) ? json_integer(size) : json_string(text);
}

/* The member of that name, which is first set to `empty` unless it has its type. Takes `empty`. */
static json_t *member_like(json_t *object, const char *key, json_t *empty)
{
    const json_t *found = json_object_get(object, key);

    if (found && json_typeof(found) == json_typeof(empty))
        json_decref(empty);
    else
        json_object_set_new(object, key, empty);
    return json_object_get(object, key);
}

static bool append_items(json_t *list, const char *text)
{
    char *items = lks_strdup(text);
    bool added = true;

    for (char *rest = items; rest && added;)
        added = json_array_append_new(list, json_string(strsep(&rest, ","))) == 0;
    free(items);
    return added;
}

/* `keys` is "a.b" or "a.b+", and is cut up. */
static bool set_keys(json_t *object, char *keys, const char *text)
{
    char *key = strsep(&keys, ".");

    for (int depth = 1; keys; key = strsep(&keys, "."), depth++) {
        if (!*key || depth == MAX_KEYS)
            return false;
        object = member_like(object, key, json_object());
    }

    const size_t length = strlen(key);

    if (length < 2 || key[length - 1] != '+')
        return length > 0 && json_object_set_new(object, key, read_value(text)) == 0;
    key[length - 1] = '\0';
    return append_items(member_like(object, key, json_array()), text);
}

lks_status lks_set_dotted_keys(const char *text, const lks_flag_use *uses, size_t count, char **out,
                               lks_error *err)
{
    json_t *object = json_loads(text, 0, NULL);
    lks_status rc = LKS_OK;

    if (!json_is_object(object))
        rc = lks_fail(err, LKS_EINVAL, "'%.100s' is not a JSON object", text);
    for (size_t i = 0; i < count && rc == LKS_OK; i++) {
        const int length = (int)strcspn(uses[i].keys, "=");
        char *keys = lks_format("%.*s", length, uses[i].keys);

        if (!set_keys(object, keys, uses[i].value))
            rc = lks_fail(err, LKS_EINVAL,
                          "cannot set .%.*s: it takes 1 to %d keys, none empty, and UTF-8",
                          LKS_MIN(length, 100), uses[i].keys, MAX_KEYS);
        free(keys);
    }
    *out = rc == LKS_OK ? json_dumps(object, JSON_COMPACT) : NULL;
    json_decref(object);
    return rc;
}
