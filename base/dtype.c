#include "base/dtype.h"

#include "base/half.h"

static const struct {
    const char *name, *alias;
} names[] = {
    [LKS_F32] = {"float32", "float"},
    [LKS_BF16] = {"bfloat16", "bfloat16"},
    [LKS_F16] = {"float16", "half"},
};

const char *lks_dtype_name(lks_dtype dtype)
{
    return names[dtype].name;
}

bool lks_dtype_parse(const char *name, lks_dtype *out)
{
    for (size_t i = 0; i < LKS_COUNT(names); i++) {
        if (strcmp(name, names[i].name) == 0 || strcmp(name, names[i].alias) == 0) {
            *out = (lks_dtype)i;
            return true;
        }
    }
    return false;
}

static inline float load(const char *from, lks_dtype dtype, size_t i)
{
    float x;
    uint16_t h;

    switch (dtype) {
    case LKS_F32:
        memcpy(&x, from + 4 * i, 4);
        return x;
    case LKS_BF16:
        memcpy(&h, from + 2 * i, 2);
        return lks_bf16_to_float(h);
    case LKS_F16:
        memcpy(&h, from + 2 * i, 2);
        return lks_f16_to_float(h);
    }
    abort();
}

static inline void store(char *to, lks_dtype dtype, size_t i, float x)
{
    switch (dtype) {
    case LKS_F32:
        memcpy(to + 4 * i, &x, 4);
        break;
    case LKS_BF16:
        memcpy(to + 2 * i, &(uint16_t){lks_float_to_bf16(x)}, 2);
        break;
    case LKS_F16:
        memcpy(to + 2 * i, &(uint16_t){lks_float_to_f16(x)}, 2);
        break;
    }
}

void lks_convert(void *to, lks_dtype to_type, const void *from, lks_dtype from_type, size_t n)
{
    if (n && to_type == from_type) {
        memcpy(to, from, n * lks_dtype_size(to_type));
        return;
    }
    for (size_t i = 0; i < n; i++)
        store(to, to_type, i, load(from, from_type, i));
}
