/* The settings that only some families have: multipliers, a limit and unused ids. */
#include <math.h>

#include "base/mem.h"
#include "model/settings.h"

static const double least = 1e-6, most = 1e6;

static lks_status read_mup(const json_t *root, lks_config *c, lks_error *err)
{
    double embedding = 0, width = 0, attention = 1;
    bool scales_scores = true;

    LKS_TRY(lks_setting_number(root, "mup_embedding_multiplier", -most, most, &embedding, err));
    LKS_TRY(lks_setting_number(root, "mup_width_multiplier", least, most, &width, err));
    LKS_TRY(lks_setting_number(root, "mup_attn_multiplier", least, most, &attention, err));
    LKS_TRY(lks_setting_bool(root, "mup_use_scaling", &scales_scores, err));
    if (embedding > 0)
        c->embedding_scale = (float)embedding;
    if (width > 0)
        c->logit_scale = (float)(1 / width);
    if (scales_scores)
        c->types[0].mixer.scale = (float)(attention / c->types[0].mixer.head_dim);
    return LKS_OK;
}

static lks_status read_gegelu(const json_t *root, lks_config *c, lks_error *err)
{
    const char *key = lks_key_name(root, c->arch, LKS_KEY_LIMIT);
    double limit = INFINITY;

    LKS_TRY(lks_setting_present(root, key, err));
    LKS_TRY(lks_setting_number(root, key, least, most, &limit, err));
    c->types[0].ffn.limit = (float)limit;
    return LKS_OK;
}

static lks_status read_unused_ids(const json_t *root, lks_config *c, lks_error *err)
{
    const json_t *ids = lks_setting(root, "dummy_token_indices");

    if (ids && (!json_is_array(ids) || json_array_size(ids) > LKS_MAX_UNUSED_IDS))
        return lks_fail(err, LKS_EFORMAT, "dummy_token_indices must be a list of up to %d ids",
                        LKS_MAX_UNUSED_IDS);
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const json_t *entry = json_array_get(ids, i);
        const double id = json_number_value(entry);

        if (!json_is_number(entry) || id != floor(id) || id < 0 || id >= c->vocab)
            return lks_fail(err, LKS_EFORMAT, "dummy_token_indices[%zu] is not a token's id", i);
        c->unused_ids[c->n_unused++] = (int32_t)id;
    }
    for (const int(*range)[2] = c->arch->unused_ids; !ids && (*range)[1]; range++) {
        for (int id = (*range)[0]; id <= (*range)[1] && id < c->vocab; id++)
            c->unused_ids[c->n_unused++] = id;
    }
    return LKS_OK;
}

lks_status lks_features_read(const json_t *root, lks_config *config, lks_error *err)
{
    config->embedding_scale = config->logit_scale = 1;
    if (config->features & LKS_MUP)
        LKS_TRY(read_mup(root, config, err));
    if (config->features & LKS_GATED_GELU)
        LKS_TRY(read_gegelu(root, config, err));
    if (config->arch->unused_ids)
        LKS_TRY(read_unused_ids(root, config, err));
    return LKS_OK;
}
