#include "kernels/library/weights.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/mem.h"
#include "kernels/fp8_input.h"
#include "model/quant/codes.h"

static const struct {
    lks_matrix_format format;
    lks_code code;
} formats[] = {
    [LOCKSTEP_UINT4] = {LKS_MATRIX_UINT4, LKS_CODE_UINT4},
    [LOCKSTEP_UINT8] = {LKS_MATRIX_UINT8, LKS_CODE_UINT8},
    [LOCKSTEP_E2M1] = {LKS_MATRIX_E2M1, LKS_CODE_E2M1},
    [LOCKSTEP_E4M3] = {LKS_MATRIX_E4M3, LKS_CODE_E4M3},
};

/* The matrix has no pointers yet. */
static lks_matrix check_shape(lks_op_call *call, int64_t n, int64_t k, int64_t format,
                              int64_t group, int64_t phase)
{
    lks_check_range(call, "format", format, LOCKSTEP_UINT4, LOCKSTEP_E4M3, 1);
    lks_require(call,
                group == 0 || (group >= 16 && group <= LKS_MAX_WIDTH && !(group & (group - 1))),
                "group is %" PRId64 ", and must be 0 or a power of two from 16 to %d", group,
                LKS_MAX_WIDTH);
    lks_check_range(call, "phase", phase, 0, (group > 0 ? group : LKS_FP8_GROUP) - 1, 16);
    if (!lks_passed(call))
        return (lks_matrix){.group = LKS_WHOLE_ROW};
    return (lks_matrix){.format = formats[format].format,
                        .n = (int)n,
                        .k = (int)k,
                        .group = group ? (int)group : LKS_WHOLE_ROW,
                        .phase = (int)phase};
}

static size_t code_bytes(const lks_matrix *m)
{
    return LKS_CEIL_DIV(m->n, LKS_STRIP_ROWS) * lks_strip_code_bytes(m);
}

lks_matrix lks_check_weight(lks_op_call *call, lks_dtype dtype, int64_t n, int64_t k,
                            const void *weight, lockstep_weight_layout layout)
{
    static const int64_t dtypes[] = {
        [LKS_F32] = LOCKSTEP_FLOAT32, [LKS_BF16] = LOCKSTEP_BFLOAT16, [LKS_F16] = LOCKSTEP_FLOAT16};

    if (!layout.format)
        return lks_dense_matrix(dtype, (int)n, (int)k, weight);

    lks_matrix m = check_shape(call, n, k, layout.format, layout.group, layout.phase);
    lks_require(call, (uint64_t)layout.bytes == lks_matrix_bytes(&m),
                "the packed weight has %" PRId64 " bytes, but its layout calls for %" PRIu64,
                layout.bytes, lks_matrix_bytes(&m));
    m.fp8_input = layout.fp8_input != 0;
    lks_require(call, !m.fp8_input || lks_takes_fp8_input(&m),
                "fp8_input needs E4M3 weights, with scales for whole rows or 128 columns or more");
    lks_require(call, !m.fp8_input || (call->dev && call->dev->fp8_inputs),
                "fp8_input needs a Hopper GPU or the CPU");
    if (lks_passed(call) && weight) {
        m.data = weight;
        m.scales = (const char *)weight + code_bytes(&m);
        m.scale_class = layout.scale_dtype == dtypes[dtype] ? LKS_SCALES_NARROW : LKS_SCALES_ANY;
    }
    return m;
}

void lks_check_leaves(lks_op_call *call, int64_t leaves)
{
    lks_require(call, leaves == 1 || leaves == 2 || leaves == 4 || leaves == 8,
                "there are %" PRId64 " leaves, and must be 1, 2, 4 or 8", leaves);
}

void lks_check_bounds(lks_op_call *call, const int64_t *bounds, int64_t leaves, int *out)
{
    lks_check_range(call, "bounds[0]", bounds[0], 0, 0, 1);
    for (int i = 1; lks_passed(call) && i <= leaves; i++) {
        lks_check_range(call, "a bound", bounds[i], bounds[i - 1], LKS_MAX_WIDTH, 16);
        out[i] = (int)bounds[i];
    }
}

lks_epilogue lks_epilogue_of(int64_t output)
{
    static const lks_epilogue epilogues[] = {
        [LOCKSTEP_OUTPUT_PLAIN] = LKS_EPILOGUE_PLAIN,
        [LOCKSTEP_OUTPUT_FLOAT32] = LKS_EPILOGUE_F32,
        [LOCKSTEP_OUTPUT_GELU] = LKS_EPILOGUE_GELU,
        [LOCKSTEP_OUTPUT_SWIGLU] = LKS_EPILOGUE_SWIGLU,
        [LOCKSTEP_OUTPUT_GEGELU] = LKS_EPILOGUE_GEGELU,
        [LOCKSTEP_OUTPUT_GELU_MUL] = LKS_EPILOGUE_GELU_MUL,
    };

    return epilogues[output];
}

static void check_values(lks_op_call *call, const lockstep_pack_weight_args *a, int groups)
{
    const lks_code code = formats[a->format].code;

    for (int64_t row = 0; lks_passed(call) && row < a->n; row++) {
        lks_require(call, lks_codes_are_valid(code, a->codes + row * a->k, (int)a->k),
                    "row %" PRId64 " has a code that is NaN, or does not fit in 4 bits", row);
        lks_require(call, !a->zeros || lks_codes_are_valid(code, a->zeros + row * groups, groups),
                    "row %" PRId64 " has a zero point that does not fit in 4 bits", row);
        for (int g = 0; g < groups; g++)
            lks_require(call, isfinite(a->scales[row * groups + g]),
                        "row %" PRId64 " has a scale that is not finite", row);
    }
}

/* The last strip may have fewer rows than the kernels read, so each goes through a copy. */
static void pack(const lockstep_pack_weight_args *a, const lks_matrix *m)
{
    const size_t groups = (size_t)lks_matrix_groups(m), k = (size_t)m->k;
    char *data = a->packed, *scales = data + code_bytes(m);

    for (size_t row = 0; row < (size_t)m->n; row += LKS_STRIP_ROWS) {
        const size_t rows = LKS_MIN((size_t)LKS_STRIP_ROWS, m->n - row);
        const lks_codes strip = lks_codes_alloc(LKS_STRIP_ROWS, m->k, (int)groups);

        memcpy(strip.codes, a->codes + row * k, rows * k);
        memcpy(strip.scales, a->scales + row * groups, rows * groups * sizeof(float));
        if (a->zeros)
            memcpy(strip.zeros, a->zeros + row * groups, rows * groups);
        else
            memset(strip.zeros, lks_middle_code(formats[a->format].code), rows * groups);
        lks_matrix_pack_strip(m, (lks_strip){strip.codes, strip.scales, strip.zeros}, data, scales);
        data += lks_strip_code_bytes(m);
        scales += lks_strip_scale_bytes(m);
        lks_codes_free(strip);
    }
}

lockstep_status lockstep_pack_weight(const lockstep_pack_weight_args *args)
{
    lks_op_call *call = &(lks_op_call){0};
    lockstep_pack_weight_args a;

    lks_read_args(call, args, &a, sizeof a);
    LKS_RANGE(n, 1, LKS_MAX_WIDTH);
    LKS_MULTIPLE(k, 16, 0, LKS_MAX_WIDTH);

    const lks_matrix m = check_shape(call, a.n, a.k, a.format, a.group, a.phase);
    const bool packs = a.packed && a.k;
    LKS_ARRAY(codes, packs);
    LKS_ARRAY(scales, packs);
    LKS_DATA(packed, false);
    LKS_ARRAY(bytes, true);
    lks_require(call, !a.zeros || lks_traits_of(m.format).has_zeros,
                "only the integer formats have zero points");
    if (lks_passed(call) && packs)
        check_values(call, &a, lks_matrix_groups(&m));
    if (lks_passed(call) && packs)
        pack(&a, &m);
    if (lks_passed(call))
        *a.bytes = (int64_t)lks_matrix_bytes(&m);
    return lks_call_end("pack_weight", call);
}
