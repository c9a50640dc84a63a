#include "worker/start/provenance.h"

static lks_status start_hashing(const char *dir, bool long_rope, bool dummy_weights,
                                lks_identity **out, lks_error *err)
{
    lks_checkpoint *checkpoint = NULL;
    lks_config config;

    LKS_TRY(lks_config_load(dir, &config, err));
    config.rope.is_long = long_rope && config.rope.type == LKS_ROPE_LONGROPE;
    if (!dummy_weights)
        LKS_TRY(lks_checkpoint_open(dir, &config, &checkpoint, err));
    *out = lks_identity_start(&config, checkpoint);
    return LKS_OK;
}

lks_status lks_provenance_start(const lks_device_context *context, const Lks__Wire__Setup *wire,
                                lks_provenance *out, lks_error *err)
{
    const bool dummy = wire->dummy_weights;

    *out = (lks_provenance){0};
    if (!context->first_on_host)
        return LKS_OK;
    LKS_TRY(start_hashing(wire->model_dir, wire->long_rope, dummy, &out->model, err));
    if (!wire->draft_dir[0])
        return LKS_OK;
    return start_hashing(wire->draft_dir, wire->draft_long_rope, dummy, &out->draft, err);
}

char *lks_provenance_get(lks_provenance *p)
{
    if (p->model)
        lks_identity_describe(p->model, p->draft, p->text);
    return p->text;
}

void lks_provenance_end(lks_provenance *p)
{
    lks_identity_destroy(p->model);
    lks_identity_destroy(p->draft);
}
