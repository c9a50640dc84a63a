#include "model/quant/scheme.h"

const char *const lks_method_names[LKS_METHODS] = {
    [LKS_UNQUANTISED] = "none",
    [LKS_METHOD_FP8] = "fp8",
    [LKS_METHOD_COMPRESSED_TENSORS] = "compressed-tensors",
    [LKS_METHOD_AWQ] = "awq",
    [LKS_METHOD_GPTQ] = "gptq",
    [LKS_METHOD_MODELOPT] = "modelopt",
    [LKS_METHOD_MXFP4] = "mxfp4",
};

lks_code lks_common_code(lks_code a, lks_code b)
{
    if (!a || !b || lks_code_is_integer(a) != lks_code_is_integer(b))
        return LKS_CODE_NONE;
    return lks_code_bits(a) > lks_code_bits(b) ? a : b;
}

void lks_scheme_describe(const lks_scheme *s, lks_buf *out)
{
    if (lks_code_is_integer(s->code))
        lks_buf_printf(out, "%s%d-bit integers", s->asymmetric ? "asymmetric " : "",
                       lks_code_bits(s->code));
    else
        lks_buf_printf(out, "FP%d", lks_code_bits(s->code));

    if (s->group == LKS_WHOLE_AXIS)
        lks_buf_printf(out, " with a scale for each %s", s->block_rows == 1 ? "row" : "tensor");
    else if (s->block_rows == 1)
        lks_buf_printf(out, " in groups of %d", s->group);
    else
        lks_buf_printf(out, " in blocks of %d x %d", s->block_rows, s->group);
}

bool lks_has_fp8_weights(const lks_quantization *q)
{
    for (int i = 1; i <= q->n_schemes; i++) {
        if (q->schemes[i].code == LKS_CODE_E4M3)
            return true;
    }
    return false;
}
