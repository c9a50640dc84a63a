#include "model/quant/kv_scales.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "model/quant/modules.h"

/* Below a layer's attention module: for keys, and for values. */
static const char *const scale_names[][2] = {
    {"k_scale", "v_scale"},
    {"k_proj.k_scale", "v_proj.v_scale"},     /* ModelOpt's */
    {"qkv_proj.k_scale", "qkv_proj.v_scale"}, /* the same, where one matrix has all three */
    {"attn.k_scale", "attn.v_scale"},         /* as vLLM names them */
    {"kv_scale", "kv_scale"},                 /* AutoFP8's first releases */
};

float lks_kv_scale_in(const lks_tensor *t, int kv_head)
{
    lks_dtype dtype;
    float scale = NAN;

    if (lks_tensor_dtype(t, &dtype))
        lks_convert(&scale, LKS_F32, t->data + kv_head * lks_dtype_size(dtype) % t->bytes, dtype,
                    1);
    return scale;
}

static lks_status check_scales(const lks_tensor *t, int kv_heads, lks_error *err)
{
    static const char remedy[] = "--kv-cache-dtype fp8_per_token_head does without it";
    lks_dtype dtype;

    if (!lks_tensor_dtype(t, &dtype) ||
        (t->bytes != lks_dtype_size(dtype) && t->bytes != kv_heads * lks_dtype_size(dtype)))
        return lks_fail(err, LKS_EFORMAT,
                        "%s: tensor %s must hold one floating-point scale, or one for each of %d "
                        "KV heads; %s",
                        t->path, t->name, kv_heads, remedy);
    for (int head = 0; head < kv_heads; head++) {
        const float scale = lks_kv_scale_in(t, head);

        if (!(scale > 0 && scale < INFINITY))
            return lks_fail(err, LKS_EFORMAT,
                            "%s: tensor %s has the scale %g, which must be finite and above 0; %s",
                            t->path, t->name, scale, remedy);
    }
    return LKS_OK;
}

lks_status lks_kv_scales_bind(const lks_tensor_set *set, const lks_tensor *k, int kv_heads,
                              const lks_tensor *out[2], lks_error *err)
{
    /* Of a name such as model.layers.0.self_attn.k_proj.weight, all but the last two parts. */
    const char *end = memrchr(k->name, '.', (size_t)(strrchr(k->name, '.') - k->name));
    char name[2 * LKS_MAX_TENSOR_NAME];

    for (int values = 0; values < 2; values++) {
        out[values] = NULL;
        for (size_t i = 0; !out[values] && i < LKS_COUNT(scale_names); i++) {
            snprintf(name, sizeof name, "%.*s.%s", (int)(end - k->name), k->name,
                     scale_names[i][values]);
            out[values] = lks_tensor_find(set, name);
        }
        if (out[values])
            LKS_TRY(check_scales(out[values], kv_heads, err));
    }
    return LKS_OK;
}
