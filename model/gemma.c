/* Gemma 3 and 4 have two kinds of layer, local and global. Each has its own RoPE, and in Gemma 4
 * its own heads. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "model/settings.h"

enum { LOCAL, GLOBAL, KINDS };
enum { USUAL_PERIOD = 6, USUAL_GLOBAL_HEAD = 512 };

static const char *const kind_names[KINDS] = {"sliding_attention", "full_attention"};

typedef struct {
    lks_layer_type types[KINDS];
    bool is_local[LKS_MAX_LAYERS];
} layer_plan;

/* Without layer_types, the last layer of every period is global. */
static lks_status read_kinds(const json_t *root, const lks_config *c, int period, layer_plan *plan,
                             lks_error *err)
{
    plan->types[LOCAL] = plan->types[GLOBAL] = c->types[0];
    LKS_TRY(lks_window_read(root, c, &plan->types[LOCAL].mixer.window, plan->is_local, err));
    for (int layer = 0; !lks_setting(root, "layer_types") && layer < c->layers; layer++)
        plan->is_local[layer] = (layer + 1) % period != 0;
    return LKS_OK;
}

static lks_status check_rope_by_kind(const json_t *root, lks_error *err)
{
    const json_t *parameters = lks_setting(root, "rope_parameters");
    size_t known = 0;

    for (int kind = 0; kind < KINDS; kind++)
        known += json_object_get(parameters, kind_names[kind]) != NULL;
    if (parameters && (!json_is_object(parameters) || known != json_object_size(parameters)))
        return lks_fail(err, LKS_EFORMAT, "rope_parameters must have just the objects %s and %s",
                        kind_names[LOCAL], kind_names[GLOBAL]);
    return LKS_OK;
}

/* `flat` has any other settings of this kind's RoPE, as a model with one kind would. It is freed.
 */
static lks_status read_rope(const json_t *root, int kind, json_t *flat, lks_config *c,
                            layer_plan *plan, lks_error *err)
{
    json_t *own = json_object_get(lks_setting(root, "rope_parameters"), kind_names[kind]);

    if (own)
        json_object_set(flat, "rope_parameters", own);

    const lks_status rc = lks_rope_read(flat, c, &plan->types[kind].mixer, err);
    json_decref(flat);
    return rc == LKS_OK ? rc : lks_error_wrap(err, "RoPE of %s", kind_names[kind]);
}

static bool names_theta(const json_t *root, int kind)
{
    return lks_setting(lks_setting(lks_setting(root, "rope_parameters"), kind_names[kind]),
                       "rope_theta");
}

/* transformers 4 has a key for each kind's theta, and its rope_scaling is the global layers'. */
static json_t *older_rope_settings(const json_t *root, int kind)
{
    static const char *const keys[KINDS] = {"rope_local_base_freq", "rope_theta"};
    static const double usual[KINDS] = {1e4, 1e6};
    json_t *flat = json_object();

    if (lks_setting(root, keys[kind]))
        json_object_set(flat, "rope_theta", json_object_get(root, keys[kind]));
    else if (!names_theta(root, kind))
        json_object_set_new(flat, "rope_theta", json_real(usual[kind]));
    if (kind == GLOBAL && lks_setting(root, "rope_scaling"))
        json_object_set(flat, "rope_scaling", json_object_get(root, "rope_scaling"));
    return flat;
}

static lks_status finish(const json_t *root, layer_plan *plan, lks_config *c, lks_error *err)
{
    lks_mixer *local = &plan->types[LOCAL].mixer;
    double cap = 0;

    LKS_TRY(lks_setting_number(root, "final_logit_softcapping", 1e-3, 1e6, &cap, err));
    c->logit_cap = (float)cap;
    c->embedding_scale = (float)sqrt(c->hidden);
    local->window = lks_window_in_force(c, local->window);
    c->n_types = 0;
    for (int layer = 0; layer < c->layers; layer++)
        lks_set_layer_type(c, layer, &plan->types[plan->is_local[layer] ? LOCAL : GLOBAL]);
    return LKS_OK;
}

lks_status lks_gemma3_read(const json_t *root, lks_config *c, lks_error *err)
{
    layer_plan plan;
    int period = USUAL_PERIOD;
    double scalar = 256;

    if (lks_setting(root, "attn_logit_softcapping"))
        return lks_fail(err, LKS_EUNSUPPORTED, "attn_logit_softcapping is not supported");
    LKS_TRY(lks_setting_number(root, "query_pre_attn_scalar", 1e-6, 1e6, &scalar, err));
    c->types[0].mixer.scale = (float)(1 / sqrt(scalar));
    LKS_TRY(lks_setting_int(root, "sliding_window_pattern", 1, INT32_MAX, &period, err));
    LKS_TRY(read_kinds(root, c, period, &plan, err));
    LKS_TRY(check_rope_by_kind(root, err));
    for (int kind = 0; kind < KINDS; kind++)
        LKS_TRY(read_rope(root, kind, older_rope_settings(root, kind), c, &plan, err));
    return finish(root, &plan, c, err);
}

static lks_status refuse_gemma4_variants(const json_t *root, lks_error *err)
{
    static const char *const of_small_models[] = {"hidden_size_per_layer_input",
                                                  "num_kv_shared_layers"};
    static const char *const older_rope[] = {"rope_scaling", "rope_theta"};
    const char *bidirectional = "vision"; /* which leaves text causal */

    for (size_t i = 0; i < LKS_COUNT(of_small_models); i++) {
        int value = 0;

        LKS_TRY(lks_setting_int(root, of_small_models[i], 0, INT32_MAX, &value, err));
        if (value)
            return lks_fail(err, LKS_EUNSUPPORTED,
                            "%s is %d, as in Gemma 4 E2B and E4B, which are not supported; 12B, "
                            "26B-A4B and 31B are",
                            of_small_models[i], value);
    }
    for (size_t i = 0; i < LKS_COUNT(older_rope); i++) {
        if (lks_setting(root, older_rope[i]))
            return lks_fail(err, LKS_EFORMAT, "Gemma 4 has no %s; set it in rope_parameters.%s",
                            older_rope[i], kind_names[GLOBAL]);
    }
    LKS_TRY(lks_setting_string(root, "use_bidirectional_attention", &bidirectional, err));
    if (strcmp(bidirectional, "vision") != 0)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "use_bidirectional_attention \"%.40s\" is not supported", bidirectional);
    return LKS_OK;
}

static lks_status read_heads(const json_t *object, const char *size_key, const char *count_key,
                             lks_mixer *m, lks_error *err)
{
    LKS_TRY(lks_setting_int(object, size_key, 1, LKS_MAX_HIDDEN, &m->head_dim, err));
    LKS_TRY(lks_setting_int(object, count_key, 1, m->heads, &m->kv_heads, err));
    if (m->heads % m->kv_heads != 0)
        return lks_fail(err, LKS_EFORMAT, "num_attention_heads (%d) is not a multiple of %s (%d)",
                        m->heads, count_key, m->kv_heads);
    return lks_check_head_size(m->head_dim, err);
}

/* The keys are layers' numbers, which may have leading zeros. */
static lks_status index_entries(json_t *entries, int layers, json_t *of_layer[], lks_error *err)
{
    const char *key;
    json_t *entry;

    if (entries && !json_is_object(entries))
        return lks_fail(err, LKS_EFORMAT, "it must be an object");
    json_object_foreach (entries, key, entry) {
        const size_t known = (json_object_get(entry, "head_dim") != NULL) +
                             (json_object_get(entry, "num_key_value_heads") != NULL);
        char *end;
        const long layer = strtol(key, &end, 10);

        if (end == key || *end || layer < 0 || layer >= layers)
            return lks_fail(err, LKS_EFORMAT, "\"%.40s\" is not a layer's number", key);
        if (!json_is_object(entry) || json_object_size(entry) != known)
            return lks_fail(err, LKS_EUNSUPPORTED,
                            "layer %ld may set only head_dim and num_key_value_heads", layer);
        of_layer[layer] = entry;
    }
    return LKS_OK;
}

static lks_status read_heads_by_layer(json_t *entries, const lks_config *c, layer_plan *plan,
                                      lks_error *err)
{
    json_t *of_layer[LKS_MAX_LAYERS] = {0};
    bool seen[KINDS] = {0};

    LKS_TRY(index_entries(entries, c->layers, of_layer, err));
    for (int layer = 0; layer < c->layers; layer++) {
        const int kind = plan->is_local[layer] ? LOCAL : GLOBAL;
        lks_mixer own = c->types[0].mixer, *of_kind = &plan->types[kind].mixer;

        LKS_TRY(read_heads(of_layer[layer], "head_dim", "num_key_value_heads", &own, err));
        if (seen[kind] && (own.head_dim != of_kind->head_dim || own.kv_heads != of_kind->kv_heads))
            return lks_fail(err, LKS_EUNSUPPORTED, "layer %d differs from the %s layers before it",
                            layer, kind_names[kind]);
        of_kind->head_dim = own.head_dim;
        of_kind->kv_heads = own.kv_heads;
        seen[kind] = true;
    }
    return LKS_OK;
}

/* Published configs have two keys for them, and transformers saves per_layer_config instead. */
static lks_status read_global_heads(const json_t *root, const lks_config *c, layer_plan *plan,
                                    lks_error *err)
{
    static const char by_layer[] = "per_layer_config";
    lks_mixer *global = &plan->types[GLOBAL].mixer;
    bool v_is_k = false;

    LKS_TRY(lks_setting_bool(root, "attention_k_eq_v", &v_is_k, err));
    global->v_is_k = v_is_k;
    if (!json_object_get(root, by_layer)) {
        global->head_dim = USUAL_GLOBAL_HEAD;
        return read_heads(root, "global_head_dim", v_is_k ? "num_global_key_value_heads" : NULL,
                          global, err);
    }
    if (read_heads_by_layer((json_t *)lks_setting(root, by_layer), c, plan, err) != LKS_OK)
        return lks_error_wrap(err, by_layer);
    return LKS_OK;
}

lks_status lks_gemma4_read(const json_t *root, lks_config *c, lks_error *err)
{
    layer_plan plan;

    LKS_TRY(refuse_gemma4_variants(root, err));
    c->types[0].mixer.scale = 1;
    c->types[0].mixer.v_norm = 1;
    LKS_TRY(read_kinds(root, c, USUAL_PERIOD, &plan, err));
    plan.is_local[c->layers - 1] = false; /* transformers overrules the config there. */
    LKS_TRY(read_global_heads(root, c, &plan, err));
    LKS_TRY(check_rope_by_kind(root, err));
    for (int kind = 0; kind < KINDS; kind++) {
        if (!names_theta(root, kind))
            return lks_fail(err, LKS_EFORMAT, "rope_parameters.%s.rope_theta is missing",
                            kind_names[kind]);
        LKS_TRY(read_rope(root, kind, json_object(), c, &plan, err));
    }
    return finish(root, &plan, c, err);
}
