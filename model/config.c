#include "model/config.h"

#include <math.h>
#include <string.h>

#include "base/buf.h"
#include "base/log.h"
#include "base/mem.h"
#include "model/arch.h"
#include "model/files.h"
#include "model/quant/methods.h"
#include "model/safetensors.h"
#include "model/wrapper.h"

enum { MAX_HEADS = 1024, MAX_FFN = 1 << 18 };

static lks_status refuse_family(const char *key, const char *name, lks_error *err)
{
    lks_buf supported = {0};

    for (const lks_arch *arch = lks_archs; arch->name; arch++)
        lks_buf_printf(&supported, "%s%s (%s)", supported.size ? ", " : "", arch->model_type,
                       arch->name);
    lks_error_set(err, LKS_EUNSUPPORTED, "%s %.100s is not supported; these are: %s", key, name,
                  supported.data);
    lks_buf_free(&supported);
    return LKS_EUNSUPPORTED;
}

/* Training code wraps and renames the class, which is harmless. These two cases are not. */
static lks_status check_class(const json_t *root, const char *name, const lks_arch *arch,
                              lks_error *err)
{
    if (strstr(name, "Classification") || strstr(name, "QuestionAnswering"))
        return lks_fail(err, LKS_EUNSUPPORTED, "a %.100s does not generate text", name);
    if (lks_setting(lks_setting(root, "auto_map"), "AutoModelForCausalLM") &&
        !strcasestr(name, arch->name))
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "%.100s is the checkpoint's own code, which Lockstep does not run; if it "
                        "computes what %s does, pass --hf-overrides '{\"auto_map\": null}'",
                        name, arch->name);
    return LKS_OK;
}

/* By model_type, as in transformers. The class's name serves only where there is none. */
static lks_status find_arch(const json_t *root, const lks_arch **out, lks_error *err)
{
    const char *name = json_string_value(json_array_get(lks_setting(root, "architectures"), 0));
    const char *type = NULL;

    LKS_TRY(lks_setting_string(root, "model_type", &type, err));
    if (!name && !type)
        return lks_fail(err, LKS_EFORMAT, "it has neither architectures nor model_type");
    for (const lks_arch *arch = lks_archs; arch->name; arch++) {
        /* Case is ignored for the sake of the first Llama conversions' "LLaMAForCausalLM". */
        if (type ? strcmp(type, arch->model_type) == 0 : strcasecmp(name, arch->name) == 0) {
            *out = arch;
            return name ? check_class(root, name, arch, err) : LKS_OK;
        }
    }
    return type ? refuse_family("model_type", type, err) : refuse_family("architecture", name, err);
}

/* Settings of any family that would have transformers compute or load something else. */
static lks_status refuse_unusual(const json_t *root, const lks_arch *arch, lks_error *err)
{
    const char *weights = LKS_WEIGHTS_FILE;

    if (json_object_size(lks_setting(root, "per_layer_config")) > 0 &&
        !arch->keys[LKS_KEY_BY_LAYER][0])
        return lks_fail(err, LKS_EUNSUPPORTED, "per_layer_config is not supported");
    LKS_TRY(lks_setting_string(root, "transformers_weights", &weights, err));
    if (strcmp(weights, LKS_WEIGHTS_FILE) != 0 && strcmp(weights, LKS_INDEX_FILE) != 0)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "transformers_weights names %.100s; rename that file to %s or %s, and "
                        "remove the setting",
                        weights, LKS_WEIGHTS_FILE, LKS_INDEX_FILE);
    return LKS_OK;
}

/* A `fallback` of 0 makes the setting required. */
static lks_status read_size(const json_t *root, const char *key, int fallback, int most, int *size,
                            lks_error *err)
{
    *size = fallback;
    LKS_TRY(lks_setting_int(root, key, 1, most, size, err));
    return *size ? LKS_OK : lks_fail(err, LKS_EFORMAT, "%s is missing", key);
}

static lks_status read_heads(const json_t *root, lks_config *c, lks_error *err)
{
    lks_mixer *m = &c->types[0].mixer;
    const char *heads = lks_key_name(root, c->arch, LKS_KEY_HEADS);
    const char *kv_heads = lks_key_name(root, c->arch, LKS_KEY_KV_HEADS);
    const char *head_dim = lks_key_name(root, c->arch, LKS_KEY_HEAD_DIM);

    LKS_TRY(read_size(root, heads, 0, MAX_HEADS, &m->heads, err));

    /* Here a null asks for the usual size, where leaving the setting out gives the family's. */
    const int own_kv_heads = json_object_get(root, "num_key_value_heads") ? 0 : c->arch->kv_heads;
    const int own_head_dim = json_object_get(root, "head_dim") ? 0 : c->arch->head_dim;

    LKS_TRY(read_size(root, kv_heads, own_kv_heads ? own_kv_heads : m->heads, MAX_HEADS,
                      &m->kv_heads, err));
    if (m->heads % m->kv_heads != 0)
        return lks_fail(err, LKS_EFORMAT, "%s (%d) is not a multiple of %s (%d)", heads, m->heads,
                        kv_heads, m->kv_heads);
    if (!lks_setting(root, head_dim) && !own_head_dim && c->hidden % m->heads != 0)
        return lks_fail(err, LKS_EFORMAT, "the hidden size (%d) is not a multiple of %s (%d)",
                        c->hidden, heads, m->heads);
    LKS_TRY(read_size(root, head_dim, own_head_dim ? own_head_dim : c->hidden / m->heads,
                      LKS_MAX_HIDDEN, &m->head_dim, err));
    m->scale = (float)(1 / sqrt(m->head_dim));
    return lks_check_head_size(m->head_dim, err);
}

static lks_status read_sizes(const json_t *root, lks_config *c, lks_error *err)
{
    const lks_arch *arch = c->arch;
    const char *hidden = lks_key_name(root, arch, LKS_KEY_HIDDEN);
    const char *positions = lks_key_name(root, arch, LKS_KEY_POSITIONS);
    const char *ffn = lks_key_name(root, arch, LKS_KEY_FFN);

    LKS_TRY(read_size(root, hidden, 0, LKS_MAX_HIDDEN, &c->hidden, err));
    if (c->hidden % 16 != 0)
        return lks_fail(err, LKS_EUNSUPPORTED, "%s is %d, but must be a multiple of 16", hidden,
                        c->hidden);
    LKS_TRY(read_heads(root, c, err));
    LKS_TRY(read_size(root, lks_key_name(root, arch, LKS_KEY_LAYERS), 0, LKS_MAX_LAYERS, &c->layers,
                      err));
    if (ffn || arch->ffn_ratio) /* Or else it has only experts. */
        LKS_TRY(read_size(root, ffn, arch->ffn_ratio * c->hidden, MAX_FFN, &c->types[0].ffn.width,
                          err));
    LKS_TRY(read_size(root, "vocab_size", 0, LKS_MAX_VOCAB, &c->vocab, err));
    if (lks_setting(root, positions) || (c->features & LKS_LEARNED_POSITIONS))
        LKS_TRY(read_size(root, positions, 0, LKS_MAX_CONTEXT, &c->max_positions, err));
    return LKS_OK;
}

static lks_status read_switch(const json_t *root, const lks_switch *s, lks_config *c,
                              lks_error *err)
{
    bool on = s->by_default;

    LKS_TRY(lks_setting_bool(root, s->key, &on, err));
    if (!s->features && on != s->by_default)
        return lks_fail(err, LKS_EUNSUPPORTED, "%s = %s is not supported", s->key,
                        on ? "true" : "false");
    c->features = on ? c->features | s->features : c->features & ~s->features;
    return LKS_OK;
}

static lks_status read_switches(const json_t *root, lks_config *c, lks_error *err)
{
    const lks_switch common[] = {
        {"tie_word_embeddings", c->features & LKS_TIED_HEAD, LKS_TIED_HEAD},
        {"is_causal", true, 0},
    };

    for (size_t i = 0; i < LKS_COUNT(common); i++)
        LKS_TRY(read_switch(root, &common[i], c, err));
    for (const lks_switch *s = c->arch->switches; s && s->key; s++)
        LKS_TRY(read_switch(root, s, c, err));
    return LKS_OK;
}

static lks_activation activation_of(const lks_config *c)
{
    if (!(c->features & LKS_GATED_FFN))
        return LKS_GELU;
    if (c->features & LKS_GELU_MUL_FFN)
        return LKS_GELU_MUL;
    return c->features & LKS_GATED_GELU ? LKS_GEGELU : LKS_SWIGLU;
}

static lks_status check_activation(const json_t *root, const lks_config *c, lks_error *err)
{
    /* transformers' names for the one function that each kind of FFN has. */
    static const char *const silu[] = {"silu", "swish", NULL};
    static const char *const gelu[] = {"gelu_new",  "gelu_pytorch_tanh", "gelu_python_tanh",
                                       "gelu_fast", "gelu_accurate",     NULL};
    static const char *const gegelu[] = {"gegelu", NULL};
    static const char *const *const names_of[] = {
        [LKS_GELU] = gelu, [LKS_SWIGLU] = silu, [LKS_GEGELU] = gegelu, [LKS_GELU_MUL] = gelu};
    const char *const *names = names_of[activation_of(c)];
    const char *key = lks_key_name(root, c->arch, LKS_KEY_ACTIVATION), *name = names[0];

    LKS_TRY(lks_setting_string(root, key, &name, err));
    for (size_t i = 0; names[i]; i++) {
        if (strcmp(name, names[i]) == 0)
            return LKS_OK;
    }
    return lks_fail(err, LKS_EUNSUPPORTED, "%s \"%s\" is not supported for %s; %s is", key, name,
                    c->architecture, names[0]);
}

static lks_status read_dtype(const json_t *root, lks_config *c, lks_error *err)
{
    const char *name = "float32";

    LKS_TRY(lks_setting_string(root, "torch_dtype", &name, err));
    LKS_TRY(lks_setting_string(root, "dtype", &name, err));
    if (!lks_dtype_parse(name, &c->dtype))
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "dtype %s is not supported; bfloat16, float16 and float32 are", name);
    return LKS_OK;
}

bool lks_config_has_eos(const lks_config *config, double token)
{
    for (int i = 0; i < config->n_eos; i++) {
        if (config->eos_ids[i] == token)
            return true;
    }
    return false;
}

static lks_status add_eos(const json_t *id, lks_config *c, lks_error *err)
{
    const double token = json_number_value(id);

    if (!json_is_number(id) || token != floor(token))
        return lks_fail(err, LKS_EFORMAT, "eos_token_id must be an integer or a list of integers");
    if (token < 0 || token >= c->vocab) /* It can never be sampled. Some configs have -1. */
        return LKS_OK;
    if (lks_config_has_eos(c, token))
        return LKS_OK;
    if (c->n_eos == LKS_MAX_EOS_IDS)
        return lks_fail(err, LKS_EUNSUPPORTED, "eos_token_id has more than %d ids",
                        LKS_MAX_EOS_IDS);
    c->eos_ids[c->n_eos++] = (int32_t)token;
    return LKS_OK;
}

lks_status lks_eos_read(const json_t *root, lks_config *c, lks_error *err)
{
    const json_t *ids = lks_setting(root, "eos_token_id");

    if (ids && !json_is_array(ids))
        return add_eos(ids, c, err);
    for (size_t i = 0; i < json_array_size(ids); i++)
        LKS_TRY(add_eos(json_array_get(ids, i), c, err));
    return LKS_OK;
}

/* Dual chunk attention stretches a model past the length that it was trained on. Up to that length
 * plain attention is the model's own, so the context ends there. */
static lks_status cap_dual_chunks(const json_t *root, lks_config *c, lks_error *err)
{
    static const char key[] = "dual_chunk_attention_config";
    static const char original[] = "original_max_position_embeddings";
    const json_t *settings = lks_setting(root, key);
    int trained;

    if (!settings || (json_is_object(settings) && json_object_size(settings) == 0))
        return LKS_OK;
    if (read_size(settings, lks_setting(settings, original) ? original : "chunk_size", 0,
                  LKS_MAX_CONTEXT, &trained, err) != LKS_OK)
        return lks_error_wrap(err, "%s", key);
    if (c->max_positions > trained)
        c->dual_chunk_positions = c->max_positions;
    if (c->max_positions > trained || !c->max_positions)
        c->max_positions = trained;
    return LKS_OK;
}

static lks_status add_defaults(json_t *root, const lks_arch *arch, lks_error *err)
{
    json_t *defaults;

    if (!arch->defaults)
        return LKS_OK;
    LKS_TRY(lks_parse_json(arch->name, arch->defaults, strlen(arch->defaults), &defaults, err));
    json_object_update_missing_new(root, defaults);
    return LKS_OK;
}

static lks_status read_layers(const json_t *root, lks_config *c, lks_error *err)
{
    if (c->arch->read_layers) {
        LKS_TRY(c->arch->read_layers(root, c, err));
        return cap_dual_chunks(root, c, err);
    }
    if (c->features & LKS_ROTARY)
        LKS_TRY(lks_rope_read(root, c, &c->types[0].mixer, err));
    LKS_TRY(cap_dual_chunks(root, c, err));
    return lks_masks_read(root, c, err);
}

static lks_status read_model(json_t *root, lks_config *c, lks_error *err)
{
    LKS_TRY(find_arch(root, &c->arch, err));
    LKS_TRY(refuse_unusual(root, c->arch, err));
    LKS_TRY(add_defaults(root, c->arch, err));
    c->architecture = c->arch->name;
    c->features = c->arch->features;
    LKS_TRY(read_switches(root, c, err));
    LKS_TRY(read_sizes(root, c, err));
    LKS_TRY(check_activation(root, c, err));
    LKS_TRY(read_dtype(root, c, err));

    lks_layer_type *type = &c->types[0]; /* It stands for all layers until their masks are read. */
    double eps = c->arch->norm_eps;
    LKS_TRY(
        lks_setting_number(root, lks_key_name(root, c->arch, LKS_KEY_NORM_EPS), 0, 1, &eps, err));
    type->norm_eps = (float)eps;
    type->ffn.activation = activation_of(c);
    type->mixer.rope = LKS_NO_ROPE;
    LKS_TRY(lks_features_read(root, c, err));
    LKS_TRY(read_layers(root, c, err));
    LKS_TRY(lks_experts_read(root, c, err));
    lks_config_group_layers(c, 1);
    return lks_eos_read(root, c, err);
}

lks_status lks_config_load_with(const char *dir, const char *overrides, lks_config *out,
                                lks_error *err)
{
    *out = (lks_config){.sampling.params = LKS_SAMPLER_DEFAULTS};
    if (!lks_file_exists(dir, "config.json"))
        return lks_fail(err, LKS_ENOTFOUND,
                        "%s has no config.json; a model is a folder as transformers saves it", dir);

    char *path = lks_format("%s/config.json", dir);
    json_t *root;
    lks_status rc = lks_read_json(path, &root, err);

    if (rc == LKS_OK && lks_unwrap_config(root, err) != LKS_OK)
        rc = lks_error_wrap(err, "%s", path);
    if (rc == LKS_OK && overrides)
        rc = lks_overrides_apply(root, overrides, err);
    if (rc == LKS_OK && (read_model(root, out, err) != LKS_OK ||
                         lks_quantization_read(root, dir, out, err) != LKS_OK))
        rc = lks_error_wrap(err, "%s%s", path, overrides ? " with --hf-overrides" : "");
    json_decref(root);
    free(path);
    return rc;
}

lks_status lks_config_load(const char *dir, lks_config *out, lks_error *err)
{
    return lks_config_load_with(dir, NULL, out, err);
}

lks_status lks_refuse_adapter(const char *dir, lks_error *err)
{
    if (!lks_file_exists(dir, LKS_ADAPTER_FILE))
        return LKS_OK;
    return lks_fail(err, LKS_EUNSUPPORTED,
                    "%s holds a PEFT adapter (" LKS_ADAPTER_FILE "), which Lockstep cannot apply: "
                    "save the model after merge_and_unload(). If the weights have it merged in "
                    "already, or you want them without it, pass --ignore-adapter",
                    dir);
}

bool lks_config_overflows_float16(const lks_config *config)
{
    return config->arch->overflows_float16;
}

void lks_config_warn(const char *dir, const lks_config *config)
{
    char *path = lks_format("%s/config.json", dir);

    lks_warn_of_repeated_field(path);
    if (config->dual_chunk_positions)
        lks_warn("the context is at most %d tokens, the length that the model was trained on; its "
                 "%d need dual chunk attention, which Lockstep does not have",
                 config->max_positions, config->dual_chunk_positions);
    free(path);
}

/* Addresses differ between processes, so the family goes by its place in the table. */
typedef struct {
    ptrdiff_t arch;
    lks_config config;
} packed_config;

void *lks_config_pack(const lks_config *config, size_t *size)
{
    packed_config *packed = lks_alloc(1, sizeof *packed);

    packed->arch = config->arch - lks_archs;
    packed->config = *config;
    packed->config.arch = NULL;
    packed->config.architecture = NULL;
    *size = sizeof *packed;
    return packed;
}

lks_status lks_config_unpack(const void *bytes, size_t size, lks_config *out, lks_error *err)
{
    packed_config packed = {.arch = -1};

    if (size == sizeof packed)
        memcpy(&packed, bytes, size);
    for (const lks_arch *arch = lks_archs; arch->name; arch++) {
        if (arch - lks_archs == packed.arch) {
            *out = packed.config;
            out->arch = arch;
            out->architecture = arch->name;
            return LKS_OK;
        }
    }
    return lks_fail(err, LKS_EFORMAT, "the model's config came from another build");
}
