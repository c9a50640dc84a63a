#include "model/quant/fields.h"

#include <math.h>
#include <string.h>

lks_status lks_read_choice(const json_t *object, const char *key, const char *const *choices,
                           int *index, lks_error *err)
{
    const char *name = NULL;
    lks_buf list = {0};
    int n = 0;

    LKS_TRY(lks_setting_string(object, key, &name, err));
    while (name && choices[n] && strcasecmp(name, choices[n]) != 0)
        n++;
    if (name && choices[n] && index)
        *index = n;
    if (choices[n])
        return LKS_OK;
    for (int i = 0; i < n; i++)
        lks_buf_printf(&list, "%s%s", i == 0 ? "" : i < n - 1 ? ", " : " and ", choices[i]);
    lks_error_set(err, LKS_EUNSUPPORTED, "%s \"%.100s\" is not supported; %s %s", key, name,
                  list.data, n > 1 ? "are" : "is");
    lks_buf_free(&list);
    return LKS_EUNSUPPORTED;
}

lks_status lks_read_integer_bits(const json_t *object, const char *key, lks_scheme *scheme,
                                 lks_error *err)
{
    int bits = lks_code_bits(scheme->code);

    LKS_TRY(lks_setting_int(object, key, 1, 64, &bits, err));
    if (bits != 4 && bits != 8)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "%d-bit integers are not supported; 4 and 8 bits are", bits);
    scheme->code = bits == 4 ? LKS_CODE_UINT4 : LKS_CODE_UINT8;
    return LKS_OK;
}

lks_status lks_read_group_size(const json_t *object, lks_scheme *scheme, lks_error *err)
{
    LKS_TRY(lks_setting_int(object, "group_size", -1, LKS_WHOLE_AXIS, &scheme->group, err));
    if (scheme->group == -1)
        scheme->group = LKS_WHOLE_AXIS;
    return LKS_OK;
}

lks_status lks_read_block_size(const json_t *object, const char *key, lks_scheme *scheme,
                               lks_error *err)
{
    const json_t *sizes = lks_setting(object, key);
    int *const fields[] = {&scheme->block_rows, &scheme->group};

    for (size_t i = 0; sizes && i < LKS_COUNT(fields); i++) {
        const double size = json_number_value(json_array_get(sizes, i));

        if (json_array_size(sizes) != 2 || size < 1 || size > LKS_WHOLE_AXIS || size != floor(size))
            return lks_fail(err, LKS_EFORMAT, "%s must be two positive integers", key);
        *fields[i] = (int)size;
    }
    return LKS_OK;
}

lks_kv_scheme lks_read_kv_scheme(const json_t *settings)
{
    const json_t *algorithm = lks_setting(settings, "kv_cache_quant_algo");
    const json_t *scheme = algorithm ? algorithm : lks_setting(settings, "kv_cache_scheme");
    const char *name = json_string_value(scheme);
    const char *type = json_string_value(json_object_get(scheme, "type"));

    if (!scheme)
        return LKS_KV_SCHEME_NONE;
    if (name ? strcasecmp(name, "FP8") == 0
             : type && strcmp(type, "float") == 0 &&
                   json_number_value(json_object_get(scheme, "num_bits")) == 8)
        return LKS_KV_SCHEME_FP8;
    return LKS_KV_SCHEME_OTHER;
}
