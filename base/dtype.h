/* The floating-point formats of weights and activations. Narrowing rounds to nearest, ties to
 * even. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>

#include "base/macros.h"

LKS_BEGIN_C

/* Switch over it without a default, so that the compiler lists what a new type must reach. */
typedef enum { LKS_F32, LKS_BF16, LKS_F16 } lks_dtype;

static inline size_t lks_dtype_size(lks_dtype dtype)
{
    switch (dtype) {
    case LKS_F32:
        return 4;
    case LKS_BF16:
    case LKS_F16:
        return 2;
    }
    abort();
}

/* "float32", "bfloat16" or "float16". */
const char *lks_dtype_name(lks_dtype dtype);

/* Also takes vLLM's "float" and "half". */
bool lks_dtype_parse(const char *name, lks_dtype *out);

/* Converts n elements. The arrays need no alignment and do not overlap. */
void lks_convert(void *to, lks_dtype to_type, const void *from, lks_dtype from_type, size_t n);

LKS_END_C
