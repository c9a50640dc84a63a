/* Finds a quantised module's tensors, and checks their types and shapes. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "model/quant/fields.h"
#include "model/quant/modules.h"
#include "model/quant/packed.h"

static const lks_tensor *find_part(const lks_tensor_set *set, const char *module, const char *part)
{
    char name[2 * LKS_MAX_TENSOR_NAME];

    snprintf(name, sizeof name, "%s.%s", module, part);
    return lks_tensor_find(set, name);
}

const lks_tensor *lks_module_weights(const lks_tensor_set *set, const char *module)
{
    static const char *const parts[] = {"weight", "weight_packed", "qweight"};
    const lks_tensor *t = NULL;

    for (size_t i = 0; !t && i < LKS_COUNT(parts); i++)
        t = find_part(set, module, parts[i]);
    return t;
}

static const lks_tensor *take(const lks_module *m, const char *part)
{
    const lks_tensor *t = find_part(m->set, m->name, part);

    if (t)
        m->used[t - m->set->tensors.items] = true;
    return t;
}

static lks_status need(const lks_module *m, const lks_packed *p, const char *part,
                       const lks_tensor **out, lks_error *err)
{
    *out = take(m, part);
    if (*out)
        return LKS_OK;
    return lks_fail(err, LKS_EFORMAT, "%s: tensor %s is quantised, but %s.%s is missing",
                    p->codes->path, p->codes->name, m->name, part);
}

static bool is_type(const lks_tensor *t, const char *dtype)
{
    return strcmp(t->dtype, dtype) == 0;
}

static lks_status refuse_type(const lks_tensor *t, const char *wanted, lks_error *err)
{
    return lks_fail(err, LKS_EFORMAT, "%s: tensor %s is %s, but config.json calls for %s", t->path,
                    t->name, t->dtype, wanted);
}

/* Axes of 1 do not count, as writers disagree on them. */
static lks_status check_shape(const lks_tensor *t, uint64_t first, uint64_t second, lks_error *err)
{
    const uint64_t wanted[] = {first, second};
    int next = first == 1; /* the wanted axis that is still to be found */
    bool fits = true;

    for (int i = 0; i < t->rank; i++) {
        if (t->shape[i] != 1)
            fits &= next < 2 && t->shape[i] == wanted[next++];
    }
    if (fits && (next == 2 || (next == 1 && second == 1)))
        return LKS_OK;
    return lks_tensor_check_shape(t, 2, wanted, err);
}

static bool is_all_zeros(const lks_tensor *t)
{
    return t->bytes == 0 || (t->data[0] == 0 && memcmp(t->data, t->data + 1, t->bytes - 1) == 0);
}

static lks_status bind_codes(lks_quant_method method, const lks_module *m, lks_packed *p,
                             lks_error *err)
{
    const lks_code code = p->scheme.code;
    const uint64_t in_word = 32 / (uint64_t)lks_code_bits(code);
    const char *dtype = "I32";
    uint64_t first = m->rows, second = m->columns;

    if (method == LKS_METHOD_AWQ) {
        p->packing = LKS_PACKED_AWQ;
        first = m->columns;
        second = LKS_CEIL_DIV(m->rows, in_word);
    } else if (method == LKS_METHOD_GPTQ) {
        p->packing = LKS_PACKED_GPTQ;
        first = LKS_CEIL_DIV(m->columns, in_word);
        second = m->rows;
    } else if (!lks_code_is_integer(code)) {
        dtype = code == LKS_CODE_E4M3 ? "F8_E4M3" : "U8";
        second = LKS_CEIL_DIV(m->columns * lks_code_bits(code), 8);
    } else if (is_type(p->codes, "I8")) {
        p->packing = LKS_PACKED_SIGNED;
        dtype = "I8";
    } else {
        second = LKS_CEIL_DIV(m->columns, in_word);
    }
    if (!is_type(p->codes, dtype))
        return refuse_type(p->codes, dtype, err);
    p->step = second * lks_element_bytes(dtype);
    take(m, "weight_shape");
    return lks_tensor_check_shape(p->codes, 2, (uint64_t[]){first, second}, err);
}

static lks_status bind_grid(const lks_module *m, const lks_packed *p, uint64_t entries,
                            lks_grid *grid, lks_error *err)
{
    const uint64_t groups = LKS_CEIL_DIV(m->columns, (uint64_t)p->scheme.group);
    const size_t size = lks_element_bytes(grid->tensor->dtype);

    grid->row_step = size * (lks_packed_is_transposed(p) ? 1 : groups);
    grid->group_step = size * (lks_packed_is_transposed(p) ? entries : 1);
    return lks_packed_is_transposed(p) ? check_shape(grid->tensor, groups, entries, err)
                                       : check_shape(grid->tensor, entries, groups, err);
}

static uint64_t count_blocks(const lks_module *m, const lks_packed *p)
{
    return LKS_CEIL_DIV(m->rows, (uint64_t)p->scheme.block_rows);
}

/* In spite of its name, weight_scale_inv multiplies too. transformers may save it as "scale". */
static const char *name_of_scales(const lks_module *m, const lks_packed *p)
{
    if (lks_packed_is_transposed(p))
        return "scales";
    if (find_part(m->set, m->name, "weight_scale_inv"))
        return "weight_scale_inv";
    return find_part(m->set, m->name, "scale") ? "scale" : "weight_scale";
}

static lks_status bind_scales(const lks_module *m, lks_packed *p, lks_error *err)
{
    static const struct {
        const char *dtype;
        lks_scale_type type;
    } types[] = {
        {"F32", LKS_SCALE_F32},      {"BF16", LKS_SCALE_BF16},    {"F16", LKS_SCALE_F16},
        {"F8_E4M3", LKS_SCALE_E4M3}, {"F8_E8M0", LKS_SCALE_E8M0}, {"U8", LKS_SCALE_E8M0},
    };

    LKS_TRY(need(m, p, name_of_scales(m, p), &p->scales.tensor, err));
    for (size_t i = 0; i < LKS_COUNT(types); i++) {
        /* Bytes beside a global scale could as well be E4M3 as E8M0. */
        if (is_type(p->scales.tensor, types[i].dtype) &&
            !(p->scheme.global_scale && types[i].type == LKS_SCALE_E8M0)) {
            p->scale_type = types[i].type;
            p->scheme.e8m0_scales &= p->scale_type == LKS_SCALE_E8M0;
            return bind_grid(m, p, count_blocks(m, p), &p->scales, err);
        }
    }
    return refuse_type(p->scales.tensor, "F32, BF16, F16, F8_E4M3 or F8_E8M0", err);
}

static lks_status bind_global_scale(lks_quant_method method, const lks_module *m, lks_packed *p,
                                    lks_error *err)
{
    const bool multiplies = method == LKS_METHOD_MODELOPT;
    float *value = multiplies ? &p->multiplier : &p->divisor;
    const char *part = multiplies ? "weight_scale_2" : "weight_global_scale";
    const lks_tensor *t = find_part(m->set, m->name, part);
    lks_dtype dtype;

    p->multiplier = p->divisor = 1;
    if (!p->scheme.global_scale && t)
        return lks_fail(err, LKS_EFORMAT,
                        "%s: tensor %s is a global scale, but config.json calls for none", t->path,
                        t->name);
    if (!p->scheme.global_scale)
        return LKS_OK;
    LKS_TRY(need(m, p, part, &t, err));
    if (!lks_tensor_dtype(t, &dtype))
        return refuse_type(t, "F32", err);
    LKS_TRY(check_shape(t, 1, 1, err));
    lks_convert(value, LKS_F32, t->data, dtype, 1);
    if (!isfinite(*value) || p->divisor == 0)
        return lks_fail(err, LKS_EFORMAT, "%s: tensor %s is %g, which cannot be a scale", t->path,
                        t->name, (double)*value);
    return LKS_OK;
}

static lks_status bind_zeros(const lks_quantization *q, const lks_module *m, lks_packed *p,
                             lks_error *err)
{
    const char *part = lks_packed_is_transposed(p) ? "qzeros" : "weight_zero_point";
    const uint64_t bits = (uint64_t)lks_code_bits(p->scheme.code);
    const lks_tensor *t = take(m, part);

    /* Symmetric GPTQ has them, but writers disagree on whether they are less one. */
    if (!p->scheme.asymmetric && t && !lks_packed_is_transposed(p) && !is_all_zeros(t))
        return lks_fail(err, LKS_EFORMAT,
                        "%s: tensor %s is not zero, but config.json calls for symmetric weights",
                        t->path, t->name);
    if (!p->scheme.asymmetric)
        return LKS_OK;
    LKS_TRY(need(m, p, part, &p->zeros.tensor, err));
    p->packed_zeros = is_type(p->zeros.tensor, "I32");
    if (!p->packed_zeros && !is_type(p->zeros.tensor, "I8"))
        return refuse_type(p->zeros.tensor, "I32", err);
    /* GPTQModel takes the ones from the whole word, so a zero point of 0 borrows from the next. */
    if (q->zeros_less_one)
        p->zero_bias = bits == 4 ? 0x11111111 : 0x01010101;
    return bind_grid(m, p, LKS_CEIL_DIV(count_blocks(m, p), p->packed_zeros ? 32 / bits : 1),
                     &p->zeros, err);
}

/* A config may deny an act-order that the tensors have. */
static lks_status check_order(const lks_module *m, const lks_packed *p, lks_error *err)
{
    const lks_tensor *t = take(m, lks_packed_is_transposed(p) ? "g_idx" : "weight_g_idx");

    if (!t)
        return LKS_OK;
    if (!is_type(t, "I32"))
        return refuse_type(t, "I32", err);
    LKS_TRY(lks_tensor_check_shape(t, 1, &m->columns, err));
    for (size_t column = 0; column < m->columns; column++) {
        int32_t group;

        memcpy(&group, t->data + column * sizeof group, sizeof group);
        if (group != (int)column / p->scheme.group)
            return lks_fail(err, LKS_EUNSUPPORTED, "%s: tensor %s: " LKS_ACT_ORDER_REFUSAL, t->path,
                            t->name);
    }
    return LKS_OK;
}

static lks_status bind_as(const lks_quantization *q, const lks_module *m, lks_scheme scheme,
                          lks_packed *p, lks_error *err)
{
    *p = (lks_packed){.codes = lks_module_weights(m->set, m->name), .scheme = scheme};
    LKS_TRY(bind_codes(q->method, m, p, err));
    LKS_TRY(bind_scales(m, p, err));
    LKS_TRY(bind_global_scale(q->method, m, p, err));
    LKS_TRY(bind_zeros(q, m, p, err));
    return check_order(m, p, err);
}

/* Writers differ in how their lists name modules. So one that the config seems to leave dense may
 * have any of its schemes, and the tensors say which. Asymmetric ones go first, since GPTQ's
 * tensors fit either kind. */
lks_status lks_packed_bind(const lks_quantization *q, const lks_module *module, lks_packed *out,
                           lks_error *err)
{
    lks_error other;

    if (module->expected.code)
        return bind_as(q, module, module->expected, out, err);
    for (int asymmetric = 1; asymmetric >= 0; asymmetric--) {
        for (int i = 1; i <= q->n_schemes; i++) {
            if (q->schemes[i].asymmetric == asymmetric &&
                bind_as(q, module, q->schemes[i], out, i == 1 ? err : &other) == LKS_OK)
                return LKS_OK;
        }
    }
    return err->status;
}

bool lks_is_spare_tensor(const lks_quantization *q, const lks_tensor *tensor)
{
    static const char *const parts[] = {
        "input_scale",      "activation_scale", "input_global_scale",
        "input_zero_point", "output_scale",     "output_zero_point",
        "kv_scale",         "q_scale",          "k_scale",
        "v_scale",          "prob_scale",       "q_zero_point",
        "k_zero_point",     "v_zero_point",     "q_global_scale",
        "k_global_scale",   "v_global_scale",   "output_global_scale",
    };
    const char *dot = strrchr(tensor->name, '.');

    if (!dot || !q->method || q->at_load)
        return false;
    for (size_t i = 0; i < LKS_COUNT(parts); i++) {
        if (strcmp(dot + 1, parts[i]) == 0)
            return true;
    }
    return q->method == LKS_METHOD_GPTQ && strcmp(dot + 1, "bias") == 0 && is_all_zeros(tensor);
}
