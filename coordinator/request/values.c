/* The part of request.h that reads plain JSON values, for every reader of fields. */
#include <math.h>
#include <string.h>

#include "coordinator/request/request.h"

/* Readers that hold JSON numbers as doubles keep every integer below this. */
#define EXACT_IN_DOUBLE (INT64_C(1) << 53)

lks_status lks_wrong_value(const char *name, const char *wanted, const json_t *value,
                           lks_error *err)
{
    enum { SHOWN = 40 };
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(15));

    lks_error_set(err, LKS_EINVAL, "%s must be %s, not %.*s%s", name, wanted, SHOWN,
                  text ? text : "that", text && strlen(text) > SHOWN ? "..." : "");
    free(text);
    return LKS_EINVAL;
}

bool lks_as_integer(const json_t *value, int64_t low, int64_t high, int64_t *out)
{
    const double real = json_real_value(value);

    if (json_is_integer(value))
        *out = json_integer_value(value);
    else if (json_is_real(value) && real == floor(real) && fabs(real) < (double)EXACT_IN_DOUBLE)
        *out = (int64_t)real;
    else
        return false;
    return *out >= low && *out <= high;
}

lks_status lks_read_ids(const char *name, const json_t *list, lks_token_list *ids, lks_error *err)
{
    int64_t id;

    for (size_t i = 0; i < json_array_size(list); i++) {
        if (!lks_as_integer(json_array_get(list, i), INT32_MIN, INT32_MAX, &id)) {
            lks_wrong_value("each item", "a token id", json_array_get(list, i), err);
            return lks_error_wrap(err, "%s", name);
        }
        LKS_PUSH(ids, (int32_t)id);
    }
    return LKS_OK;
}
