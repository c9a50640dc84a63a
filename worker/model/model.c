#include "worker/model/model.h"

static void lay_out(lks_model *model)
{
    lks_weights_plan(&model->setup, model->checkpoint, &model->weights);
    model->space = lks_workspace_layout(model->dev, &model->setup, NULL);
}

lks_status lks_model_plan(lks_model *model, lks_device *dev, const Lks__Wire__Model *stored,
                          lks_error *err)
{
    model->dev = dev;
    if (stored)
        LKS_TRY(lks_checkpoint_reopen(
            stored->dir, (lks_file_names){stored->weight_files, stored->n_weight_files},
            &model->setup.config, &model->checkpoint, err));
    lay_out(model);
    return LKS_OK;
}

void lks_model_lower_context(lks_model *model, int context)
{
    lks_setup_set_context(&model->setup, context);
    lks_weights_free(&model->weights);
    lay_out(model);
}

void lks_model_lower_seqs(lks_model *model, int max_seqs)
{
    lks_setup_set_seqs(&model->setup, max_seqs);
    model->space = lks_workspace_layout(model->dev, &model->setup, NULL);
}

lks_status lks_model_load(lks_model *model, const lks_model *target, int threads, lks_error *err)
{
    const lks_setup *setup = &model->setup;
    lks_device *dev = model->dev;

    model->weights.memory = dev->k->alloc(dev, model->weights.bytes);
    model->space = lks_workspace_layout(dev, setup, dev->k->alloc(dev, model->space.bytes));
    if (!model->weights.memory || !model->space.memory)
        return lks_fail(err, LKS_EFULL,
                        "cannot allocate %.2f GiB for the weights and workspace; another program "
                        "may have taken the memory",
                        lks_gib(model->weights.bytes + model->space.bytes));
    if (target)
        lks_workspace_share(&model->space, &target->space);
    LKS_TRY(lks_weights_load(&model->weights, dev, setup, model->checkpoint, threads, err));
    lks_checkpoint_close(model->checkpoint);
    model->checkpoint = NULL;
    return LKS_OK;
}

lks_state_pool lks_model_states(const lks_model *model)
{
    const lks_kv_pool *pool = &model->kv_pool;

    return (lks_state_pool){
        .memory = pool->memory,
        .layer_stride = (int64_t)pool->layer_page_bytes * pool->pages,
        .page_stride = (int64_t)pool->layer_page_bytes,
        .layers = pool->layers,
        .block_shift = __builtin_ctzll(lks_setup_state_block(&model->setup)),
        .tables = model->space.state_tables,
    };
}

void lks_model_free(lks_model *model)
{
    lks_device *dev = model->dev;

    if (!dev)
        return;
    lks_checkpoint_close(model->checkpoint);
    lks_kv_pool_free(dev, &model->kv_pool);
    dev->k->free(dev, model->space.memory);
    dev->k->free(dev, model->weights.memory);
    lks_weights_free(&model->weights);
    *model = (lks_model){0};
}
