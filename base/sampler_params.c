#include "base/sampler_params.h"

#include <string.h>

#define IS_INTEGER(type) _Generic((type)0, int32_t : true, float : false)
#define ROW(type, name, neutral, low, high, ...)                                                   \
    {#name, offsetof(lks_sampler_params, name), IS_INTEGER(type), neutral, low, high},

const lks_sampler_field lks_sampler_fields[] = {LKS_SAMPLER_FIELDS(ROW)};

const lks_sampler_field *lks_sampler_find(const char *name)
{
    LKS_EACH_SAMPLER_FIELD (field) {
        if (strcmp(field->name, name) == 0)
            return field;
    }
    return NULL;
}

static double stored(const lks_sampler_params *params, const lks_sampler_field *field)
{
    const void *at = (const char *)params + field->offset;

    return field->is_integer ? (double)*(const int32_t *)at : (double)*(const float *)at;
}

double lks_sampler_get(const lks_sampler_params *params, const lks_sampler_field *field)
{
    const double value = stored(params, field);

    return field->is_integer && value < 0 ? 0 : value;
}

void lks_sampler_set(lks_sampler_params *params, const lks_sampler_field *field, double value)
{
    void *at = (char *)params + field->offset;

    if (field->is_integer)
        *(int32_t *)at = (int32_t)value;
    else
        *(float *)at = (float)value;
}

lks_status lks_check_number(const char *name, double value, double low, double high, lks_error *err)
{
    if (!isfinite(value))
        return lks_fail_field(err, name, LKS_EINVAL, "%s must be a finite number", name);
    if (value < low && isinf(high))
        return lks_fail_field(err, name, LKS_EINVAL, "%s must be at least %g, not %.7g", name, low,
                              value);
    if (value < low || value > high)
        return lks_fail_field(err, name, LKS_EINVAL, "%s must be from %g to %g, not %.7g", name,
                              low, high, value);
    return LKS_OK;
}

lks_status lks_sampler_check(const lks_sampler_params *params, lks_error *err)
{
    /* The limits are rounded as the values were, so that each limit is itself in range. */
    LKS_EACH_SAMPLER_FIELD (field) {
        LKS_TRY(lks_check_number(field->name, stored(params, field), (float)field->low,
                                 (float)field->high, err));
    }
    return LKS_OK;
}
