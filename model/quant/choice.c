#include "model/quant/choice.h"

#include <string.h>

#include "base/log.h"
#include "model/quant/kv_cache.h"
#include "model/quant/modules.h"
#include "model/stored.h"

/* vLLM's names, some of which also choose one of its kernels. */
static const struct {
    const char *name;
    lks_quant_method method;
} names[] = {
    {"None", LKS_UNQUANTISED},
    {"fp8", LKS_METHOD_FP8},
    {"compressed-tensors", LKS_METHOD_COMPRESSED_TENSORS},
    {"awq", LKS_METHOD_AWQ},
    {"awq_marlin", LKS_METHOD_AWQ},
    {"auto_awq", LKS_METHOD_AWQ},
    {"gptq", LKS_METHOD_GPTQ},
    {"gptq_marlin", LKS_METHOD_GPTQ},
    {"auto_gptq", LKS_METHOD_GPTQ},
    {"modelopt", LKS_METHOD_MODELOPT},
    {"modelopt_fp4", LKS_METHOD_MODELOPT},
    {"modelopt_mixed", LKS_METHOD_MODELOPT},
    {"mxfp4", LKS_METHOD_MXFP4},
};

static lks_status find_method(const char *name, lks_quant_method *method, lks_error *err)
{
    *method = LKS_UNQUANTISED;
    if (!name)
        return LKS_OK;
    for (size_t i = 0; i < LKS_COUNT(names); i++) {
        if (strcasecmp(name, names[i].name) == 0) {
            *method = names[i].method;
            return LKS_OK;
        }
    }
    return lks_fail(
        err, LKS_EUNSUPPORTED,
        "'%.40s' is not supported; fp8 quantises a model as it loads, and "
        "checkpoints in fp8, compressed-tensors, awq, gptq, modelopt or mxfp4 need no flag",
        name);
}

lks_status lks_quantization_check(const char *name, lks_error *err)
{
    lks_quant_method method;

    return find_method(name, &method, err);
}

lks_status lks_quantization_choose(lks_config *config, const char *name, lks_error *err)
{
    const lks_scheme by_row = {LKS_CODE_E4M3, .block_rows = 1, .group = LKS_WHOLE_AXIS,
                               .input_bits = 8};
    lks_quantization *q = &config->quantization;
    lks_quant_method method;
    int index;

    LKS_TRY(find_method(name, &method, err));
    if (!method || method == q->method)
        return LKS_OK;
    if (q->method)
        return lks_fail(err, LKS_EINVAL,
                        "quantization %s was asked for, but the checkpoint is already quantised, "
                        "with %s; leave the flag out",
                        name, lks_method_names[q->method]);
    if (method != LKS_METHOD_FP8)
        return lks_fail(err, LKS_EINVAL,
                        "quantization %s needs a checkpoint that is quantised so, and this one is "
                        "not quantised; only fp8 can be made as it loads",
                        name);
    LKS_TRY(lks_scheme_add(config, by_row, &index, err));
    lks_assign_layers(config, index);
    q->method = method;
    q->at_load = true;
    return LKS_OK;
}

static int count_matrices(const lks_config *c, const lks_checkpoint *checkpoint,
                          const lks_scheme *scheme)
{
    int count = 0;

    for (int layer = 0; layer < c->layers; layer++) {
        for (lks_role role = layer ? LKS_FIRST_LAYER_ROLE : 0; role < LKS_ROLES; role++) {
            const lks_scheme own = lks_scheme_of(c, checkpoint, role, layer);

            if (memcmp(&own, scheme, sizeof own) == 0)
                count += lks_count_tensors(c, role, layer);
        }
    }
    return count;
}

void lks_quantization_log(const char *whose, const lks_config *config,
                          const lks_checkpoint *checkpoint)
{
    const lks_quantization *q = &config->quantization;
    lks_buf text = {0};
    int input_bits = 0;

    for (int i = 1; i <= q->n_schemes; i++) {
        const int count = count_matrices(config, checkpoint, &q->schemes[i]);

        if (count == 0)
            continue;
        lks_buf_printf(&text, "%s%d of ", text.size ? ", " : "", count);
        lks_scheme_describe(&q->schemes[i], &text);
        if (q->schemes[i].code != LKS_CODE_E4M3)
            input_bits = LKS_MAX(input_bits, q->schemes[i].input_bits);
    }
    if (text.size)
        lks_info("the %s's matrices are quantised %s%s: %s", whose,
                 q->at_load ? "as they load" : "with ",
                 q->at_load ? "" : lks_method_names[q->method], text.data);
    if (input_bits && input_bits < 16)
        lks_info("the %s's config calls for %d-bit activations with weights that are not FP8; "
                 "those activations are not quantised",
                 whose, input_bits);
    lks_kv_cache_log(whose, config, checkpoint);
    lks_buf_free(&text);
}
