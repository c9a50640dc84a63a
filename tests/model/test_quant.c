#include <string.h>

#include "model/quant/codes.h"
#include "model/quant/methods.h"
#include "model/shard.h"
#include "tests/model/folder.h"

#define COMPRESSED(group) "'quant_method':'compressed-tensors','config_groups':{'g':{" group "}}"
#define WEIGHTS(fields) COMPRESSED("'targets':['Linear'],'weights':{" fields "}")
#define INT4 "'num_bits':4,'group_size':128"

/* `settings` are the fields of quantization_config, with ' for ". */
static lks_status load(const char *dir, const char *settings, lks_config *out, lks_error *err)
{
    char *json = lks_format("{'model_type':'llama','num_hidden_layers':2,'hidden_size':4096,"
                            "'num_attention_heads':32,'intermediate_size':11008,"
                            "'vocab_size':32000,'quantization_config':{%s}}",
                            settings);

    for (char *quote = json; (quote = strchr(quote, '\''));)
        *quote = '"';
    folder_write(dir, "config.json", json, strlen(json));
    free(json);
    return lks_config_load(dir, out, err);
}

static void configs_give_each_matrix_its_code(void **state)
{
    /* The letters are for Q, K, V, the output, gate, up and down of each layer, and the head. */
    static const struct {
        const char *settings, *codes;
    } cases[] = {
        {"'quant_method':'fp8'", "FFFFFFF FFFFFFF -"},
        {"'quant_method':'fp8','modules_to_not_convert':['model.layers.0.mlp.gate','k_proj']",
         "F-FFFFF F-FFFFF -"},
        {"'quant_method':'awq','modules_to_not_convert':['layers.1']", "4444444 ------- -"},
        {"'quant_method':'gptq','bits':8,'lm_head':true", "8888888 8888888 8"},
        {"'quant_method':'gptq','desc_act':true,'group_size':-1", "4444444 4444444 -"},
        {"'quant_method':'gptq','desc_act':true,'static_groups':true", "4444444 4444444 -"},
        {"'quant_method':'gptq','dynamic':{'-:.*0.mlp':{},'.*mlp':{'bits':8},'-:mlp':{}}",
         "4444--- 4444888 -"},
        {WEIGHTS(INT4 ",'actorder':'weight'"), "4444444 4444444 4"},
        {WEIGHTS("'type':'float'") ",'ignore':['lm_head','re:.*\\\\d.self_attn.[qk]']",
         "--FFFFF --FFFFF -"},
        {"'quant_method':'compressed-tensors','config_groups':{"
         "'a':{'targets':['re:.*down'],'weights':{}},'b':{'targets':['Linear'],'weights':{" INT4
         "}}}",
         "4444448 4444448 4"},
        {"'quant_method':'compressed-tensors','config_groups':{"
         "'a':{'targets':['re:.*down','model.layers.0.mlp.up_proj'],'weights':{}},"
         "'b':{'targets':['re:.*mlp'],'weights':{" INT4 "}}}",
         "----488 ----448 -"},
        {"'quant_method':'compressed-tensors','kv_cache_scheme':{}", "------- ------- -"},
        {COMPRESSED("'input_activations':{},'weights':null") ",'format':'dense'",
         "------- ------- -"},
        {COMPRESSED("'targets':['re:^(?:lm_head|model.layers.0.mlp.up_proj)\\\\Z',"
                    "'re:^(?:mlp|q_proj)\\\\Z'],'weights':{}"),
         "-----8- ------- 8"},
        {"'quant_algo':'NVFP4','ignore':['lm_head','model.layers.0.self_attn*']",
         "----fff fffffff -"},
        {"'quant_method':'modelopt','quant_algo':'MIXED_PRECISION','quantized_layers':{"
         "'model.layers.1.self_attn.o_proj':{'quant_algo':'FP8'},"
         "'lm_head':{'quant_algo':'W4A16_NVFP4','group_size':16}}",
         "------- ---F--- f"},
    };
    static const char letters[] = {[LKS_CODE_NONE] = '-',
                                   [LKS_CODE_UINT4] = '4',
                                   [LKS_CODE_UINT8] = '8',
                                   [LKS_CODE_E2M1] = 'f',
                                   [LKS_CODE_E4M3] = 'F'};
    lks_config config;
    lks_error err;

    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        char got[32] = {0}, *next = got;

        if (load(*state, cases[i].settings, &config, &err) != LKS_OK)
            fail_msg("%s: %s", cases[i].settings, err.message);
        for (int layer = 0; layer < config.layers; layer++, *next++ = ' ') {
            for (lks_role role = LKS_FIRST_LAYER_ROLE; role < LKS_ROLES; role++) {
                if (lks_is_linear(role) && lks_has_role(&config, role, layer))
                    *next++ = letters[lks_configured_scheme(&config, role, layer).code];
            }
        }
        *next = letters[lks_configured_scheme(&config, LKS_ROLE_HEAD, 0).code];
        if (strcmp(got, cases[i].codes) != 0)
            fail_msg("%s: got %s, want %s", cases[i].settings, got, cases[i].codes);
    }
}

static void what_cannot_work_is_refused_by_name(void **state)
{
    static const struct {
        const char *settings, *words;
    } cases[] = {
        {"'bits':4", "names no quant_method"},
        {"'quant_method':'bitsandbytes'", "\"bitsandbytes\" is not supported; fp8, compressed"},
        {"'quant_method':'fp8','fmt':'e5m2'", "fmt \"e5m2\""},
        {"'quant_method':'fp8','expert_dtype':'fp4'", "expert_dtype \"fp4\""},
        {WEIGHTS(INT4) ",'format':'dense'", "format \"dense\""},
        {"'quant_algo':'MIXED_PRECISION'", "quantized_layers is missing"},
        {"'quant_method':'fp8','weight_block_size':[128]", "two positive integers"},
        {"'quant_method':'fp8','weight_block_size':[128,96]", "groups of 96 columns"},
        {"'quant_method':'fp8','ignored_layers':'lm_head'", "must be a list of strings"},
        {"'quant_method':'awq','version':'gemv'", "version \"gemv\""},
        {"'quant_method':'awq','bits':8", "4 bits only"},
        {"'quant_method':'awq','group_size':0", "groups of 0 columns"},
        {"'quant_method':'gptq','bits':3", "3-bit integers"},
        {"'quant_method':'gptq','desc_act':true", "desc_act: act-order"},
        {"'quant_method':'gptq','dynamic':{'.*':{'desc_act':true}}", "dynamic: desc_act"},
        {"'quant_method':'gptq','checkpoint_format':'marlin'", "\"marlin\""},
        {"'quant_method':'gptq','rotation':'hadamard'", "rotation"},
        {WEIGHTS(INT4 ",'actorder':'group'"), "g: actorder: act-order"},
        {WEIGHTS(INT4 ",'actorder':true"), "act-order"},
        {WEIGHTS("'type':'float','num_bits':6"), "FP6 is not"},
        {WEIGHTS("'type':'codebook'"), "\"codebook\""},
        {WEIGHTS("'strategy':'block'"), "block_structure is missing"},
        {WEIGHTS("'group_size':8"), "groups of 8 columns"},
        {WEIGHTS(INT4) ",'format':'marlin-24'", "\"marlin-24\""},
        {WEIGHTS(INT4) ",'sparsity_config':{'format':'sparse-24-bitmask'}", "sparsity_config"},
        {WEIGHTS(INT4) ",'transform_config':{'config_groups':{}}", "transform_config"},
        {WEIGHTS(INT4) ",'ignore':['re:(']", "ignore: \"(\" is not a regular expression"},
        {WEIGHTS(INT4) ",'ignore':['re:(.*)*(.*)*[#%]']", "steps to match"},
        {"'quant_method':'modelopt','quant_algo':'W4A8_AWQ'", "\"W4A8_AWQ\""},
    };
    lks_config config;
    lks_error err = {0};

    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        if (load(*state, cases[i].settings, &config, &err) == LKS_OK ||
            !strstr(err.message, cases[i].words))
            fail_msg("%s: got \"%s\"", cases[i].settings, err.message);
    }
}

/* The codes are those of the OCP's 8-bit floating point specification. */
static void e4m3_rounds_to_even_and_saturates(void **state)
{
    static const struct {
        float x;
        uint8_t code;
    } cases[] = {
        {0, 0x00},        {-0.0f, 0x80},    {0x1p-10f, 0x00}, {0x1.01p-10f, 0x01},
        {0x3p-10f, 0x02}, {0xfp-10f, 0x08}, {0x1p-6f, 0x08},  {1.0625f, 0x38},
        {1.1875f, 0x3a},  {-1.9375f, 0xc0}, {448, 0x7e},      {-1e30f, 0xfe},
    };
    const float *values = lks_code_values(LKS_CODE_E4M3);
    uint8_t code;

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_e4m3_quantise(&cases[i].x, 1, 1, &code);
        if (code != cases[i].code)
            fail_msg("%a: got %#x, want %#x", (double)cases[i].x, code, cases[i].code);
    }
    for (int own = 0; own < 256; own++) {
        lks_e4m3_quantise(&values[own], 1, 1, &code);
        assert_true(code == own || !lks_codes_are_valid(LKS_CODE_E4M3, &(uint8_t){own}, 1));
    }
}

static void dummy_codes_form_a_bell_with_the_dense_variance(void **state)
{
    enum { ROWS = 16, COLUMNS = 4096, GROUPS = COLUMNS / 128 };
    const lks_codes out = lks_codes_alloc(ROWS, COLUMNS, GROUPS);
    int counts[16] = {0};
    double squares = 0;
    uint64_t digest = 0;
    lks_config config;
    lks_error err;

    assert_int_equal(load(*state, WEIGHTS(INT4), &config, &err), LKS_OK);

    const lks_shard shard = lks_shard_plan(&config, 0, 1);
    const lks_weight w = lks_shard_weight(&config, NULL, &shard, LKS_W_UP, 1);
    assert_int_equal(lks_weight_read_codes(NULL, &w, 32, ROWS, out, &digest, &err), LKS_OK);
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        const int group = i / 128;
        const double weight = (float)(out.codes[i] - out.zeros[group]) * out.scales[group];

        counts[out.codes[i]]++;
        squares += weight * weight;
    }
    assert_in_range((int)(100 * squares / ROWS), 90, 110);
    for (int step = 0; step < 6; step += 2)
        assert_true(counts[8 + step] > counts[10 + step] && counts[8 - step] > counts[6 - step]);
    assert_true(counts[1] > 0 && counts[15] > 0);
    lks_codes_free(out);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(configs_give_each_matrix_its_code),
        cmocka_unit_test(what_cannot_work_is_refused_by_name),
        cmocka_unit_test(e4m3_rounds_to_even_and_saturates),
        cmocka_unit_test(dummy_codes_form_a_bell_with_the_dense_variance),
    };

    return cmocka_run_group_tests(tests, folder_create, folder_remove);
}
