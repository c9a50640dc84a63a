#include "worker/model/ffn.h"

lks_epilogue lks_epilogue_of(lks_activation activation)
{
    switch (activation) {
    case LKS_GELU:
        return LKS_EPILOGUE_GELU;
    case LKS_SWIGLU:
        return LKS_EPILOGUE_SWIGLU;
    case LKS_GEGELU:
        return LKS_EPILOGUE_GEGELU;
    case LKS_GELU_MUL:
        return LKS_EPILOGUE_GELU_MUL;
    }
    abort();
}

static lks_gemm_args up_gemm(const lks_model *model, int layer, int rows)
{
    const lks_ffn *ffn = &lks_type_of(&model->setup.config, layer)->ffn;

    return (lks_gemm_args){
        .dtype = model->setup.dtype,
        .epilogue = lks_epilogue_of(ffn->activation),
        .rows = rows,
        .x = model->space.normed,
        .w = lks_weights_matrix(&model->weights, LKS_W_UP, layer),
        .bias = lks_weights_vector(&model->weights, LKS_W_UP_BIAS, layer),
        .out = model->space.activated,
        .out_stride = lks_setup_layer_shard(&model->setup, layer)->ffn,
        .scratch = model->space.scratch,
        .limit = ffn->limit,
    };
}

static lks_row_parallel_gemm_args down_gemm(const lks_model *model, int layer, int rows)
{
    return lks_row_parallel_args(model, rows, model->space.activated,
                                 lks_weights_matrix(&model->weights, LKS_W_DOWN, layer),
                                 lks_setup_layer_shard(&model->setup, layer)->ffn_bounds);
}

lks_branch lks_run_ffn(const lks_pass *pass, int layer)
{
    const lks_model *model = pass->model;
    const lks_gemm_args up = up_gemm(model, layer, pass->shape.rows);
    const lks_row_parallel_gemm_args down = down_gemm(model, layer, pass->shape.rows);

    if (up.w.n)
        lks_run_gemm(pass, "ffn_up", &up);
    return (lks_branch){.parts = lks_run_row_parallel_gemm(pass, "ffn_down", &down),
                        .bias = lks_weights_vector(&model->weights, LKS_W_DOWN_BIAS, layer)};
}

void lks_tune_ffn(const lks_model *model, int layer)
{
    const lks_gemm_args up = up_gemm(model, layer, model->setup.max_rows);
    const lks_row_parallel_gemm_args down = down_gemm(model, layer, model->setup.max_rows);

    lks_tune_gemm(model, &up);
    lks_tune_row_parallel_gemm(model, &down);
}
