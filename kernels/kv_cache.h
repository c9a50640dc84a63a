/* One layer's paged cache. Element c of head h for the token at offset e of page p is at
 *     p * page_stride + (h * page_size + e) * head_dim + c
 * in both `k` and `v`. A token's KV slot is p * page_size + e.
 *
 * The elements have the activations' type, unless there are scales. Then they are FP8: E4M3 codes,
 * never a NaN. Each token and head has a scale for its key and then one for its value, in the
 * activations' type, at
 *     p * scale_stride + (h * page_size + e) * 2
 *
 * With x as the plain cache would hold it, and round() to the activations' type:
 *
 *     scale = round(lks_kv_scale(...))     code = E4M3(x / scale)     x' = round(code * scale)
 *
 * E4M3() rounds to nearest even, and saturates. Attention gives the bits that it would give over a
 * plain cache of x'. */
#pragma once

#include <math.h>
#include <stdint.h>

#include "base/dtype.h"
#include "base/e4m3.h"

typedef struct {
    void *k, *v;
    int64_t page_stride;  /* in elements, a multiple of 8; in FP8, of 16 */
    void *scales;         /* or NULL */
    int64_t scale_stride; /* in scales, an even number */
} lks_kv_cache;

/* For a head whose largest |x| is `top`. If the `fixed` scale is 0, that becomes E4M3's largest.
 * The bounds keep the scale a normal number and x' finite. */
LKS_ANY_DEVICE float lks_kv_scale(lks_dtype dtype, float top, float fixed)
{
    const float least = dtype == LKS_F16 ? 0x1p-14f : 0x1p-100f;
    const float most = dtype == LKS_F16 ? 0x1.2p7f : 0x1.2p119f;
    const float scale = fixed > 0 ? fixed : top / LKS_E4M3_MAX;

    return top < INFINITY ? fminf(fmaxf(scale, least), most) : NAN;
}
