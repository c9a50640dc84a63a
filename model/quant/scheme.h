/* How a model's matrices are quantised, in the same terms for every method. Plain values.
 *
 * A weight is (value(code) - zero) * scale, in FP32. The weights of `block_rows` rows and `group`
 * columns share a scale, and for the integers a zero point. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/buf.h"
#include "model/layer.h"

typedef enum {
    LKS_CODE_NONE, /* a dense matrix */
    LKS_CODE_UINT4,
    LKS_CODE_UINT8,
    LKS_CODE_E2M1,
    LKS_CODE_E4M3,
} lks_code;

enum {
    LKS_WHOLE_AXIS = 1 << 30, /* as block_rows or group */
    LKS_MIN_GROUP = 16,
    LKS_MAX_SCHEMES = 16,
    LKS_LINEAR_ROLES = 22, /* the matrices that a layer may have, and the head */
};

/* It is hashed and compared as bytes, so it must gain no padding. */
typedef struct {
    lks_code code;
    int block_rows;
    int group;        /* a power of two */
    int asymmetric;   /* the zero points are stored; else they are the middle code */
    int global_scale; /* one more scale serves the whole tensor, as in NVFP4 */
    int e8m0_scales;  /* each is a power of two, and is stored as one byte */
    int input_bits;   /* of the activations that it calls for; 0 if they are not quantised */
} lks_scheme;

/* --activation-dtype: the products whose inputs are rounded to FP8. Their weights must be FP8. */
typedef enum {
    LKS_INPUTS_UNQUANTISED,   /* none */
    LKS_INPUTS_AS_CALLED_FOR, /* by a scheme's input_bits */
    LKS_INPUTS_FP8,           /* all that can be */
} lks_inputs;

/* The KV cache that a config calls for, and that any scales in its checkpoint are meant for. */
typedef enum { LKS_KV_SCHEME_NONE, LKS_KV_SCHEME_FP8, LKS_KV_SCHEME_OTHER } lks_kv_scheme;

/* --kv-cache-dtype. */
typedef enum {
    LKS_KV_PLAIN,        /* the activations' type */
    LKS_KV_FP8,          /* with the checkpoint's scales, where it has them */
    LKS_KV_FP8_BY_TOKEN, /* always with a scale for each token and head */
} lks_kv_type;

/* quant_method in config.json. */
typedef enum {
    LKS_UNQUANTISED,
    LKS_METHOD_FP8,
    LKS_METHOD_COMPRESSED_TENSORS,
    LKS_METHOD_AWQ,
    LKS_METHOD_GPTQ,
    LKS_METHOD_MODELOPT,
    LKS_METHOD_MXFP4,
    LKS_METHODS,
} lks_quant_method;

extern const char *const lks_method_names[LKS_METHODS];

typedef struct {
    lks_quant_method method;
    bool at_load;        /* --quantization fp8: the stored weights are dense */
    bool zeros_less_one; /* as GPTQ's first format stores them */
    lks_kv_scheme kv_scheme;
    lks_kv_type kv_type;

    int n_schemes;
    lks_scheme schemes[LKS_MAX_SCHEMES + 1]; /* the first is all zeros, and is not counted */

    /* What the config says of each matrix. A checkpoint's tensors overrule it. */
    uint8_t scheme_of[LKS_MAX_LAYERS][LKS_LINEAR_ROLES];
    int n_patterns; /* that it named them with; each is tried on every matrix, so there is a limit
                     */
} lks_quantization;

static inline int lks_code_bits(lks_code code)
{
    return code == LKS_CODE_UINT4 || code == LKS_CODE_E2M1 ? 4 : 8;
}

static inline bool lks_code_is_integer(lks_code code)
{
    return code == LKS_CODE_UINT4 || code == LKS_CODE_UINT8;
}

/* The zero point of symmetric weights. */
static inline int lks_middle_code(lks_code code)
{
    return lks_code_is_integer(code) ? 1 << (lks_code_bits(code) - 1) : 0;
}

/* The groups that so many columns from `first` on touch. */
static inline int lks_groups_in(int group, int first, int columns)
{
    return columns ? (first + columns - 1) / group - first / group + 1 : 0;
}

bool lks_has_fp8_weights(const lks_quantization *q);

/* The narrowest code that has the values of both, or LKS_CODE_NONE. */
lks_code lks_common_code(lks_code a, lks_code b);

/* Such as "4-bit integers in groups of 128". */
void lks_scheme_describe(const lks_scheme *scheme, lks_buf *out);
