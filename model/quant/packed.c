#include "model/quant/packed.h"

#include <math.h>

#include "base/half.h"
#include "model/quant/codes.h"

static uint32_t word_at(const char *at)
{
    uint32_t word;

    memcpy(&word, at, sizeof word);
    return word;
}

/* Which nibble of AWQ's word holds this row. */
static int awq_nibble(int row)
{
    return row % 8 / 2 + row % 2 * 4;
}

/* Afterwards nibble j of word i is what nibble i of word j was. */
static void transpose_nibbles(uint32_t words[8])
{
    static const uint32_t masks[] = {[1] = 0x0f0f0f0f, [2] = 0x00ff00ff, [4] = 0x0000ffff};

#pragma GCC unroll 3
    for (int gap = 1; gap < 8; gap *= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            if (i & gap)
                continue;

            const uint32_t swapped = (words[i] >> 4 * gap ^ words[i + gap]) & masks[gap];
            words[i] ^= swapped << 4 * gap;
            words[i + gap] ^= swapped;
        }
    }
}

/* Makes a word for each row, of up to 8 columns. */
static void gather_awq(const char *from, size_t step, int columns, const int *rows, int n,
                       char *out, size_t out_step)
{
    for (int r = 0; r < n;) {
        const size_t word = (size_t)rows[r] / 8;
        uint32_t words[8] = {0};

        for (int c = 0; c < columns; c++)
            words[c] = word_at(from + c * step + 4 * word);
        transpose_nibbles(words);
        for (; r < n && (size_t)rows[r] / 8 == word; r++)
            memcpy(out + r * out_step, &words[awq_nibble(rows[r])], 4);
    }
}

void lks_packed_copy(const lks_packed *p, const int *rows, int n, int first_column, int columns,
                     char *out, size_t out_step)
{
    const size_t bits = (size_t)lks_packed_bits(p);
    const size_t start = first_column * bits / 8, bytes = LKS_CEIL_DIV(columns * bits, 8);
    const char *data = p->codes->data;

    switch (p->packing) {
    case LKS_PACKED_ROWS:
    case LKS_PACKED_SIGNED:
        for (int r = 0; r < n; r++)
            memcpy(out + r * out_step, data + rows[r] * p->step + start, bytes);
        break;
    case LKS_PACKED_GPTQ:
        for (size_t at = 0; at < bytes; at += 4) {
            const char *line = data + (start + at) / 4 * p->step;

            for (int r = 0; r < n; r++)
                memcpy(out + r * out_step + at, line + 4 * (size_t)rows[r], 4);
        }
        break;
    case LKS_PACKED_AWQ:
        for (int c = 0; c < columns; c += 8)
            gather_awq(data + (first_column + c) * p->step, p->step, LKS_MIN(8, columns - c), rows,
                       n, out + c / 2, out_step);
        break;
    }
}

static inline float scale_at(lks_scale_type type, const float *e4m3, const char *at)
{
    const uint8_t byte = (uint8_t)*at;
    uint16_t half;

    switch (type) {
    case LKS_SCALE_F32:
        return lks_bits_float(word_at(at));
    case LKS_SCALE_BF16:
    case LKS_SCALE_F16:
        memcpy(&half, at, sizeof half);
        return type == LKS_SCALE_BF16 ? lks_bf16_to_float(half) : lks_f16_to_float(half);
    case LKS_SCALE_E4M3:
        return e4m3[byte];
    case LKS_SCALE_E8M0:
        return byte == 0 ? 0x1p-127f : byte == 255 ? NAN : lks_bits_float((uint32_t)byte << 23);
    }
    abort();
}

static void read_zeros(const lks_packed *p, int row, int first_group, int groups, uint8_t *zeros)
{
    const int bits = lks_code_bits(p->scheme.code), middle = lks_middle_code(p->scheme.code);
    const int in_entry = p->packed_zeros ? 32 / bits : 1;
    const int shift = bits * (p->packing == LKS_PACKED_AWQ ? awq_nibble(row) : row % in_entry);
    const char *at = p->zeros.tensor->data + row / in_entry * p->zeros.row_step +
                     first_group * p->zeros.group_step;

    for (int g = 0; g < groups; g++, at += p->zeros.group_step)
        zeros[g] =
            (uint8_t)(p->packed_zeros ? (word_at(at) + p->zero_bias) >> shift & (2 * middle - 1)
                                      : (uint32_t)((uint8_t)*at + middle));
}

void lks_packed_scales(const lks_packed *p, int row, int first_group, int groups, float *scales,
                       uint8_t *zeros)
{
    const float *e4m3 = lks_code_values(LKS_CODE_E4M3);
    const int block = row / p->scheme.block_rows;
    const char *at =
        p->scales.tensor->data + block * p->scales.row_step + first_group * p->scales.group_step;

    for (int g = 0; g < groups; g++, at += p->scales.group_step)
        scales[g] = scale_at(p->scale_type, e4m3, at) * p->multiplier / p->divisor;
    if (p->zeros.tensor)
        read_zeros(p, block, first_group, groups, zeros);
    else
        memset(zeros, lks_middle_code(p->scheme.code), (size_t)groups);
}

void lks_packed_expand(const lks_packed *p, const char *restrict row, int columns,
                       uint8_t *restrict codes)
{
    const uint8_t *bytes = (const uint8_t *)row;
    const size_t n = (size_t)columns;

    if (lks_packed_bits(p) == 8) {
        const int offset = p->packing == LKS_PACKED_SIGNED ? lks_middle_code(p->scheme.code) : 0;

        for (size_t c = 0; c < n; c++)
            codes[c] = (uint8_t)(bytes[c] + offset);
        return;
    }
    for (size_t i = 0; i < n / 2; i++) {
        codes[2 * i] = bytes[i] & 15;
        codes[2 * i + 1] = bytes[i] >> 4;
    }
    if (n % 2)
        codes[n - 1] = bytes[n / 2] & 15;
}
