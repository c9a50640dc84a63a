/* A quantised module as a checkpoint stores it: several tensors, packed in one of a few ways.
 * Internal to model/. Rows here are the module's, which may hold several roles. */
#pragma once

#include "model/config.h"
#include "model/safetensors.h"

/* Narrow codes fill bytes and 32-bit words from the low end. */
typedef enum {
    LKS_PACKED_ROWS,   /* [rows][columns] */
    LKS_PACKED_SIGNED, /* the same, but each is a signed byte */
    LKS_PACKED_GPTQ,   /* [words along a row][rows] */
    LKS_PACKED_AWQ,    /* [columns][words of 8 rows, in the order 0, 2, 4, 6, 1, 3, 5, 7] */
} lks_packing;

typedef enum {
    LKS_SCALE_F32,
    LKS_SCALE_BF16,
    LKS_SCALE_F16,
    LKS_SCALE_E4M3,
    LKS_SCALE_E8M0,
} lks_scale_type;

/* Scales or zero points. Entry (i, group) is at data + i * row_step + group * group_step. */
typedef struct {
    const lks_tensor *tensor; /* NULL if there are none */
    size_t row_step, group_step;
} lks_grid;

typedef struct {
    const lks_tensor *codes; /* NULL if the module is dense */
    lks_scheme scheme;
    lks_packing packing;
    size_t step; /* in bytes, along the first axis of `codes` */

    lks_grid scales; /* i counts blocks of rows */
    lks_scale_type scale_type;
    float multiplier, divisor; /* of every scale; at least one of them is 1 */

    lks_grid zeros;     /* i counts blocks of rows, or words of them if they are packed */
    bool packed_zeros;  /* as the codes are; else each is a signed byte */
    uint32_t zero_bias; /* added to each word */
} lks_packed;

/* A module to bind. `used` has an entry for each tensor of the set. */
typedef struct {
    const lks_tensor_set *set;
    bool *used;
    const char *name;
    uint64_t rows, columns;
    lks_scheme expected; /* by the config */
} lks_module;

/* The tensor of a module's codes, or of its dense weights. NULL if it has neither. */
const lks_tensor *lks_module_weights(const lks_tensor_set *set, const char *module);

/* Checks a quantised module's tensors against the config's schemes, and marks them as used. */
lks_status lks_packed_bind(const lks_quantization *q, const lks_module *module, lks_packed *out,
                           lks_error *err);

/* Whether the model can do without it: a scale of activations or of the cache, or one of the biases
 * of zeros that AutoGPTQ gave every module. */
bool lks_is_spare_tensor(const lks_quantization *q, const lks_tensor *tensor);

/* AWQ and GPTQ store everything with the rows last. */
static inline bool lks_packed_is_transposed(const lks_packed *p)
{
    return p->packing == LKS_PACKED_AWQ || p->packing == LKS_PACKED_GPTQ;
}

/* The bits that a code takes in lks_packed_copy's rows. */
static inline int lks_packed_bits(const lks_packed *p)
{
    return p->packing == LKS_PACKED_SIGNED ? 8 : lks_code_bits(p->scheme.code);
}

/* Copies some columns of rows[n], which rise, as if they were LKS_PACKED_ROWS or LKS_PACKED_SIGNED.
 * `first_column` is a multiple of 8. Each row of `out` has room for whole words. */
void lks_packed_copy(const lks_packed *p, const int *rows, int n, int first_column, int columns,
                     char *out, size_t out_step);

/* Reads a row's scales with the global one folded in, and its zero points. */
void lks_packed_scales(const lks_packed *p, int row, int first_group, int groups, float *scales,
                       uint8_t *zeros);

/* Spreads a row that was copied to one unsigned code in each byte. */
void lks_packed_expand(const lks_packed *p, const char *row, int columns, uint8_t *codes);
