#include "worker/model/delta_net.h"

#include "kernels/delta_state.h"

static lks_delta_row row_of(const lks_model *model, int layer)
{
    return lks_delta_row_of(&lks_type_of(&model->setup.config, layer)->mixer.delta,
                            lks_setup_layer_shard(&model->setup, layer));
}

static void *column_of(const lks_model *model, int column)
{
    return (char *)model->space.qkv + column * lks_dtype_size(model->setup.dtype);
}

/* LKS_W_DELTA_IN starts the row, and LKS_W_DELTA_GATES ends it. */
static lks_gemm_args input_gemm(const lks_model *model, lks_weight_kind kind, int layer, int rows)
{
    const lks_delta_row row = row_of(model, layer);

    return (lks_gemm_args){
        .dtype = model->setup.dtype,
        .epilogue = LKS_EPILOGUE_PLAIN,
        .rows = rows,
        .x = model->space.normed,
        .w = lks_weights_matrix(&model->weights, kind, layer),
        .out = column_of(model, kind == LKS_W_DELTA_GATES ? row.b : 0),
        .out_stride = row.width,
    };
}

static lks_row_parallel_gemm_args output_gemm(const lks_model *model, int layer, int rows)
{
    return lks_row_parallel_args(model, rows, model->space.attended,
                                 lks_weights_matrix(&model->weights, LKS_W_DELTA_OUT, layer),
                                 lks_setup_layer_shard(&model->setup, layer)->delta_bounds);
}

/* What a pass and its replay have in common. A row of x is an input row from q on. */
static lks_delta_net_args common_args(const lks_model *model, int layer)
{
    const lks_config *config = &model->setup.config;
    const lks_layer_shard *shard = lks_setup_layer_shard(&model->setup, layer);
    const lks_delta_row row = row_of(model, layer);
    const int first_head = shard->first_value_head;

    return (lks_delta_net_args){
        .dtype = model->setup.dtype,
        .key_heads = shard->key_heads,
        .value_heads = shard->value_heads,
        .runs = model->space.state_runs,
        .pool = lks_model_states(model),
        .offset = config->layer[layer].cache_layer * lks_delta_state_bytes(shard->value_heads),
        .b_column = row.b - row.q + first_head,
        .a_column = row.a - row.q + first_head,
        .taps = lks_weights_vector(&model->weights, LKS_W_DELTA_TAPS, layer),
        .a_log = lks_weights_vector(&model->weights, LKS_W_DELTA_A_LOG, layer) + first_head,
        .dt_bias = lks_weights_vector(&model->weights, LKS_W_DELTA_DT_BIAS, layer) + first_head,
    };
}

static lks_delta_keep keep_of(const lks_pass *pass, int layer)
{
    const lks_model *model = pass->model;
    const lks_delta_row row = row_of(model, layer);
    lks_delta_keep keep = {pass->drafting.rounds, pass->drafting.drafts + 1, row.width - row.q,
                           NULL};

    keep.out = (char *)model->space.kept_inputs +
               model->setup.config.layer[layer].cache_layer *
                   lks_activation_bytes(pass, (uint64_t)keep.runs * keep.rows, keep.columns);
    return keep;
}

/* Each run reads its state, and writes little of it. */
static lks_cost cost_of(const lks_pass *pass, const lks_delta_net_args *args)
{
    const uint64_t values = (uint64_t)args->value_heads * LKS_DELTA_DIM;

    return (lks_cost){
        .bytes = (uint64_t)args->n_runs * lks_delta_state_bytes(args->value_heads) +
                 lks_activation_bytes(pass, args->rows, args->stride + values),
        .flops = 7 * values * LKS_DELTA_DIM * args->rows,
    };
}

static void recur(const lks_pass *pass, int layer)
{
    const lks_model *model = pass->model;
    const lks_layer_type *type = lks_type_of(&model->setup.config, layer);
    const lks_delta_row row = row_of(model, layer);
    lks_delta_net_args args = common_args(model, layer);

    args.rows = pass->shape.rows;
    args.n_runs = pass->shape.runs;
    args.longest_run = pass->shape.longest_run;
    args.x = column_of(model, row.q);
    args.stride = row.width;
    args.workspace = model->space.scratch;
    args.out = model->space.attended;
    args.z = column_of(model, 0);
    args.norm_weight = lks_weights_vector(&model->weights, LKS_W_DELTA_NORM, layer);
    args.eps = type->norm_eps;
    args.sigmoid_gate = type->mixer.delta.sigmoid_gate;
    if (lks_pass_verifies(pass))
        args.keep = keep_of(pass, layer);
    LKS_LAUNCH(pass, "delta_net", delta_net, &args, cost_of(pass, &args));
}

lks_branch lks_run_delta_net(const lks_pass *pass, int layer)
{
    const lks_model *model = pass->model;
    const int rows = pass->shape.rows;
    const lks_gemm_args inputs = input_gemm(model, LKS_W_DELTA_IN, layer, rows);
    const lks_gemm_args gates = input_gemm(model, LKS_W_DELTA_GATES, layer, rows);
    const lks_row_parallel_gemm_args output = output_gemm(model, layer, rows);

    /* A rank with no head still has leaves, which are zero. */
    if (output.w.k) {
        if (gates.w.n)
            lks_run_gemm(pass, "delta_gates", &gates);
        lks_run_gemm(pass, "delta_in", &inputs);
        recur(pass, layer);
    }
    return (lks_branch){.parts = lks_run_row_parallel_gemm(pass, "delta_out", &output)};
}

static void replay(const lks_pass *pass, int layer)
{
    const lks_delta_keep kept = keep_of(pass, layer);
    lks_delta_net_args args = common_args(pass->model, layer);

    args.rows = kept.runs * kept.rows;
    args.n_runs = kept.runs;
    args.longest_run = kept.rows;
    args.x = kept.out;
    args.stride = kept.columns;
    LKS_LAUNCH(pass, "delta_replay", delta_net, &args, cost_of(pass, &args));
}

void lks_replay_recurrent(const lks_pass *pass)
{
    const lks_setup *setup = &pass->model->setup;

    for (int layer = 0; layer < setup->config.layers; layer++) {
        if (lks_setup_layer_shard(setup, layer)->value_heads)
            replay(pass, layer);
    }
}

void lks_tune_delta_net(const lks_model *model, int layer)
{
    const int rows = model->setup.max_rows;
    const lks_gemm_args inputs = input_gemm(model, LKS_W_DELTA_IN, layer, rows);
    const lks_gemm_args gates = input_gemm(model, LKS_W_DELTA_GATES, layer, rows);
    const lks_row_parallel_gemm_args output = output_gemm(model, layer, rows);

    if (gates.w.n)
        lks_tune_gemm(model, &gates);
    lks_tune_gemm(model, &inputs);
    lks_tune_row_parallel_gemm(model, &output);
}
