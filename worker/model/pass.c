#include "worker/model/pass.h"

#include <string.h>

#include "base/log.h"
#include "kernels/fp8_input.h"
#include "worker/model/reduce.h"

void lks_op_begin(const lks_pass *pass, const char *name)
{
    pass->model->dev->k->range_push(pass->model->dev, name);
}

void lks_op_end(const lks_pass *pass, const char *name, lks_cost cost)
{
    lks_device *dev = pass->model->dev;

    dev->k->range_pop(dev);
    if (pass->profile)
        lks_profile_mark(pass->profile, dev, name, cost);
}

static lks_cost gemm_cost(const lks_pass *pass, int rows, const lks_matrix *w, uint64_t out_bytes)
{
    return (lks_cost){
        .bytes = lks_matrix_bytes(w) + lks_activation_bytes(pass, rows, w->k) + out_bytes,
        .flops = 2 * (uint64_t)rows * w->n * w->k,
    };
}

bool lks_norms_round_to_fp8(const lks_model *model)
{
    const lks_config *config = &model->setup.config;

    return model->space.fp8_input && config->hidden % LKS_FP8_GROUP == 0 &&
           !(config->features & LKS_BRANCH_NORMS);
}

void lks_run_gemm(const lks_pass *pass, const char *name, const lks_gemm_args *args)
{
    const uint64_t columns = lks_is_gated(args->epilogue) ? args->w.n / 2 : args->w.n;
    const lks_dtype out = args->epilogue == LKS_EPILOGUE_F32 ? LKS_F32 : args->dtype;
    lks_gemm_args with_room = *args;

    with_room.fp8_scratch = pass->model->space.fp8_input;
    with_room.fp8_ready =
        args->x == pass->model->space.normed && lks_norms_round_to_fp8(pass->model);
    LKS_LAUNCH(pass, name, gemm, &with_room,
               gemm_cost(pass, args->rows, &args->w, args->rows * columns * lks_dtype_size(out)));
}

lks_row_parallel_gemm_args lks_row_parallel_args(const lks_model *model, int rows, const void *x,
                                                 lks_matrix w, const int *bounds)
{
    lks_row_parallel_gemm_args args = {
        .dtype = model->setup.dtype,
        .rows = rows,
        .first_leaf = model->setup.shard.first_leaf,
        .n_leaves = model->setup.shard.n_leaves,
        .x = x,
        .w = w,
        .out = model->space.partials,
        .fp8_scratch = model->space.fp8_input,
    };

    memcpy(args.bounds, bounds, sizeof args.bounds);
    return args;
}

lks_partials lks_run_row_parallel_gemm(const lks_pass *pass, const char *name,
                                       const lks_row_parallel_gemm_args *args)
{
    const uint64_t out_bytes = lks_activation_bytes(pass, args->rows, args->w.n);
    lks_device *dev = pass->model->dev;

    lks_op_begin(pass, name);
    const unsigned mask = dev->k->row_parallel_gemm(dev, args);
    lks_op_end(pass, name, gemm_cost(pass, args->rows, &args->w, out_bytes));
    return lks_run_reduce(pass, mask);
}

lks_reduce_path lks_pass_reduce_path(const lks_pass *pass)
{
    static const lks_reduce_plan none;

    return lks_reduce_path_for(&pass->model->setup, pass->peers,
                               pass->reduce_plan ? pass->reduce_plan : &none, pass->reduce_path,
                               pass->shape.rows);
}

static lks_reduce_args reduce_args(const lks_pass *pass)
{
    const lks_model *model = pass->model;

    return (lks_reduce_args){
        .dev = model->dev,
        .group = pass->group,
        .setup = &model->setup,
        .rows = pass->shape.rows,
        .partials = model->space.partials,
        .received = model->space.received_partials,
        .path = lks_pass_reduce_path(pass),
        .peers = pass->peers,
    };
}

void lks_run_reduce_add_norm(const lks_pass *pass, const lks_add_norm_args *args, lks_cost cost)
{
    const lks_reduce_args reduce = reduce_args(pass);
    const char *name = lks_over_peer_memory(reduce.path) ? "reduce_add_norm" : "add_norm";

    lks_op_begin(pass, name);
    lks_reduce_add_norm(&reduce, args);
    lks_op_end(pass, name, cost);
}

lks_partials lks_run_reduce(const lks_pass *pass, unsigned mask)
{
    lks_reduce_args args = reduce_args(pass);
    lks_cost cost = {0};

    args.mask = mask;
    if (args.setup->shard.ranks == 1 || lks_over_peer_memory(args.path)) /* It queues nothing. */
        return lks_reduce(&args, &cost.bytes);
    lks_op_begin(pass, "reduce");
    const lks_partials parts = lks_reduce(&args, &cost.bytes);
    lks_op_end(pass, "reduce", cost);
    return parts;
}

static void log_rejection(const lks_matrix *w)
{
    lks_info("for weights of %d x %d, cuBLASLt has no algorithm with the reference's bits at some "
             "batch sizes, so a slower kernel serves those",
             w->n, w->k);
}

void lks_tune_gemm(const lks_model *model, const lks_gemm_args *args)
{
    if (!model->dev->k->tune_gemm(model->dev, args))
        log_rejection(&args->w);
}

void lks_tune_row_parallel_gemm(const lks_model *model, const lks_row_parallel_gemm_args *args)
{
    if (!model->dev->k->tune_row_parallel_gemm(model->dev, args))
        log_rejection(&args->w);
}
