/* Rows of quantised weights as plain arrays in host memory, and the arithmetic on them. */
#pragma once

#include "model/quant/scheme.h"

/* Each array is row-major. */
typedef struct {
    uint8_t *codes; /* one in each byte */
    float *scales;  /* one for each group */
    uint8_t *zeros; /* likewise; 0 for the floating-point codes */
} lks_codes;

/* The caller frees them with lks_codes_free. */
lks_codes lks_codes_alloc(int rows, int columns, int groups);
void lks_codes_free(lks_codes codes);

/* The value of each of the 256 bytes as such a code. NaN if it is none. */
const float *lks_code_values(lks_code code);

/* Whether each of the bytes is a code with a finite value. */
bool lks_codes_are_valid(lks_code code, const uint8_t *codes, int n);

/* Turns codes into those of `to` that have the same values. See lks_common_code. */
void lks_codes_widen(lks_code from, lks_code to, uint8_t *codes, int n);

/* Sets out[columns] from one row, whose first column is `phase` columns into its group. */
void lks_codes_decode(lks_code code, int group, int phase, lks_codes row, int columns, float *out);

/* The scale of --quantization fp8 for a whole row: max|x| / 448, rounded to bfloat16, for which the
 * kernels are quicker. It is not finite if a weight is not. */
float lks_e4m3_scale(const float *row, int columns);

/* Rounds x / scale to the nearest code, ties to even, and at most 448. */
void lks_e4m3_quantise(const float *x, float scale, int n, uint8_t *codes);
