#include "model/settings.h"

#include <math.h>

const json_t *lks_setting(const json_t *object, const char *key)
{
    const json_t *field = key ? json_object_get(object, key) : NULL;

    return json_is_null(field) ? NULL : field;
}

lks_status lks_setting_present(const json_t *object, const char *key, lks_error *err)
{
    return json_object_get(object, key) ? LKS_OK : lks_fail(err, LKS_EFORMAT, "%s is missing", key);
}

lks_status lks_setting_number(const json_t *object, const char *key, double low, double high,
                              double *value, lks_error *err)
{
    const json_t *field = lks_setting(object, key);

    if (!field)
        return LKS_OK;
    if (!json_is_number(field))
        return lks_fail(err, LKS_EFORMAT, "%s must be a number", key);

    const double x = json_number_value(field);
    if (x < low || x > high)
        return lks_fail(err, LKS_EUNSUPPORTED, "%s is %.10g, but must be from %.10g to %.10g", key,
                        x, low, high);
    *value = x;
    return LKS_OK;
}

lks_status lks_setting_int(const json_t *object, const char *key, int low, int high, int *value,
                           lks_error *err)
{
    double x = *value;

    LKS_TRY(lks_setting_number(object, key, low, high, &x, err));
    if (x != floor(x))
        return lks_fail(err, LKS_EFORMAT, "%s is %.10g, but must be an integer", key, x);
    *value = (int)x;
    return LKS_OK;
}

lks_status lks_setting_bool(const json_t *object, const char *key, bool *value, lks_error *err)
{
    const json_t *field = lks_setting(object, key);

    if (!field)
        return LKS_OK;
    if (!json_is_boolean(field))
        return lks_fail(err, LKS_EFORMAT, "%s must be true or false", key);
    *value = json_is_true(field);
    return LKS_OK;
}

lks_status lks_setting_string(const json_t *object, const char *key, const char **value,
                              lks_error *err)
{
    const json_t *field = lks_setting(object, key);

    if (!field)
        return LKS_OK;
    if (!json_is_string(field))
        return lks_fail(err, LKS_EFORMAT, "%s must be a string", key);
    *value = json_string_value(field);
    return LKS_OK;
}

const char *lks_key_name(const json_t *root, const lks_arch *arch, lks_key key)
{
    const char *const *names = arch->keys[key];

    return lks_setting(root, names[1]) ? names[1] : names[0];
}

lks_status lks_check_head_size(int head_dim, lks_error *err)
{
    static const int sizes[] = {64, 80, 96, 128, 256, 512};

    for (size_t i = 0; i < LKS_COUNT(sizes); i++) {
        if (head_dim == sizes[i])
            return LKS_OK;
    }
    return lks_fail(err, LKS_EUNSUPPORTED,
                    "head size %d is not supported; 64, 80, 96, 128, 256 and 512 are", head_dim);
}
