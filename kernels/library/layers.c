/* The GEMMs, the norm, RoPE and the write to the cache. */
#include <math.h>

#include "kernels/library/weights.h"
#include "model/config.h"

_Static_assert((int)LOCKSTEP_GATE_RUN == (int)LKS_GATE_RUN, "the weight layout is public");
_Static_assert(LKS_LEAVES == 8, "the tree is public");

static void linear(lks_op_call *call, const void *args)
{
    lockstep_linear_args a;

    lks_read_args(call, args, &a, sizeof a);
    const lks_dtype dtype = lks_check_dtype(call, a.dtype);
    const bool activates = a.output >= LOCKSTEP_OUTPUT_GELU;

    LKS_RANGE(output, 0, LOCKSTEP_OUTPUT_GELU_MUL);
    LKS_RANGE(rows, 0, LKS_MAX_STEP_TOKENS);
    LKS_MULTIPLE(n, a.output == LOCKSTEP_OUTPUT_FLOAT32 ? 1 : 16, 1, LKS_MAX_WIDTH);
    LKS_MULTIPLE(k, 16, 16, LKS_MAX_WIDTH);
    LKS_MULTIPLE(out_stride, 8, a.output >= LOCKSTEP_OUTPUT_SWIGLU ? a.n / 2 : a.n, INT32_MAX);
    lks_require(call, activates || !a.bias,
                "only an activation takes a bias; add_norm and rope_append add the others");
    lks_require(call, a.limit >= 0, "limit is %g, and must not be negative", a.limit);
    lks_require(
        call, a.cap == 0 || (a.cap >= 1e-3 && a.cap <= 1e6 && a.output == LOCKSTEP_OUTPUT_FLOAT32),
        "cap is %g; only logits take one, from 0.001 to 1e6", a.cap);
    LKS_DATA(x, a.rows);
    LKS_DATA(weight, true);
    LKS_DATA(bias, false);
    LKS_DATA(out, a.rows);
    LKS_DATA(workspace, a.rows && activates);
    LKS_DATA(fp8_workspace, a.rows && a.layout.fp8_input);
    lks_require(call, !a.layout.fp8_input || a.output != LOCKSTEP_OUTPUT_FLOAT32,
                "a FLOAT32 output cannot have fp8_input");

    const lks_matrix w = lks_check_weight(call, dtype, a.n, a.k, a.weight, a.layout);
    if (!lks_passed(call) || !a.rows)
        return;
    call->dev->k->gemm(call->dev, &(lks_gemm_args){
                                      .dtype = dtype,
                                      .epilogue = lks_epilogue_of(a.output),
                                      .rows = (int)a.rows,
                                      .x = a.x,
                                      .w = w,
                                      .bias = a.bias,
                                      .out = a.out,
                                      .out_stride = (int)a.out_stride,
                                      .scratch = a.workspace,
                                      .limit = a.limit > 0 ? (float)a.limit : INFINITY,
                                      .fp8_scratch = a.fp8_workspace,
                                  });
    if (a.cap > 0)
        call->dev->k->soft_cap(call->dev, &(lks_soft_cap_args){(int)a.rows, (int)a.n, a.out_stride,
                                                               (float)a.cap, a.out});
}

static void linear_tree(lks_op_call *call, const void *args)
{
    lockstep_linear_tree_args a;

    lks_read_args(call, args, &a, sizeof a);
    const lks_dtype dtype = lks_check_dtype(call, a.dtype);
    lks_row_parallel_gemm_args gemm = {.dtype = dtype,
                                       .rows = (int)a.rows,
                                       .n_leaves = (int)a.leaves,
                                       .x = a.x,
                                       .out = a.workspace,
                                       .fp8_scratch = a.fp8_workspace};

    LKS_RANGE(rows, 0, LKS_MAX_STEP_TOKENS);
    LKS_MULTIPLE(n, 16, 16, LKS_MAX_WIDTH);
    lks_check_leaves(call, a.leaves);
    lks_check_bounds(call, a.bounds, a.leaves, gemm.bounds);
    const bool sums = lks_passed(call) && a.rows && a.bounds[a.leaves];
    LKS_DATA(x, sums);
    LKS_DATA(weight, sums);
    LKS_DATA(out, a.rows);
    LKS_DATA(workspace, a.rows);
    LKS_DATA(fp8_workspace, sums && a.layout.fp8_input);
    if (lks_passed(call))
        gemm.w = lks_check_weight(call, dtype, a.n, a.bounds[a.leaves], a.weight, a.layout);
    if (!lks_passed(call) || !a.rows)
        return;

    const unsigned written = call->dev->k->row_parallel_gemm(call->dev, &gemm);
    lks_combine_args combine = {.dtype = dtype, .count = a.rows * a.n, .out = a.out};
    for (int i = 0; i < a.leaves; i++) {
        if (written >> i & 1)
            combine.parts.at[i] = (char *)a.workspace + i * combine.count * lks_dtype_size(dtype);
    }
    call->dev->k->combine(call->dev, &combine);
}

static void check_eps(lks_op_call *call, double eps)
{
    lks_require(call, eps >= 0 && eps <= 1, "eps is %g, and must be from 0 to 1", eps);
}

static void add_norm(lks_op_call *call, const void *args)
{
    lockstep_add_norm_args a;

    lks_read_args(call, args, &a, sizeof a);
    const lks_dtype dtype = lks_check_dtype(call, a.dtype);

    LKS_RANGE(norm, LOCKSTEP_NORM_RMS, LOCKSTEP_NORM_LAYER);
    LKS_RANGE(rows, 0, LKS_MAX_STEP_TOKENS);
    LKS_MULTIPLE(hidden, 16, 16, LKS_MAX_HIDDEN);
    check_eps(call, a.eps);
    LKS_DATA(x, a.rows);
    LKS_DATA(residual, a.rows);
    LKS_DATA(gain, true);
    LKS_DATA(shift, false);
    LKS_DATA(branch_gain, false);
    LKS_ARRAY(layer_scalar, false);
    lks_require(call, !a.branch_gain || (a.norm == LOCKSTEP_NORM_RMS && !a.shift),
                "branch_gain goes only with an RMS norm that has no shift");
    lks_require(call, a.branch_gain || !a.layer_scalar, "layer_scalar needs branch_gain");
    LKS_DATA(bias, false);
    LKS_DATA(out, a.rows);
    if (!lks_passed(call))
        return;
    call->dev->k->add_norm(
        call->dev, &(lks_add_norm_args){
                       .dtype = dtype,
                       .norm = a.norm == LOCKSTEP_NORM_RMS ? LKS_NORM_RMS : LKS_NORM_LAYER,
                       .rows = (int)a.rows,
                       .hidden = (int)a.hidden,
                       .eps = (float)a.eps,
                       .parts = {{a.x}},
                       .bias = a.bias,
                       .norm_weight = a.gain,
                       .norm_bias = a.shift,
                       .residual = a.residual,
                       .branch_norm = {.weight = a.branch_gain, .layer_scalar = a.layer_scalar},
                       .out = a.out,
                   });
}

static void check_rope(lks_op_call *call, lockstep_rope_append_args a)
{
    LKS_RANGE(rows, 0, LKS_MAX_STEP_TOKENS);
    LKS_RANGE(q_heads, 0, LKS_MAX_HEADS);
    LKS_RANGE(kv_heads, 0, LKS_MAX_HEADS);
    lks_check_head_dim(call, a.head_dim);
    LKS_MULTIPLE(rotary_dim, 16, 0, a.head_dim);
    LKS_RANGE(table_rows, a.rotary_dim > 0, INT32_MAX);
    check_eps(call, a.eps);
    lks_require(call, !a.q_gain == !a.k_gain, "q_gain and k_gain go together");
    LKS_RANGE(proportional, 0, 1);
    LKS_RANGE(v_norm, 0, 1);
    lks_require(call, a.k_gain || !a.v_norm, "v_norm needs q_gain and k_gain");
    lks_require(call, a.rotary_dim || !a.q_scales, "q_scales needs a table");
    LKS_ARRAY(q_scales, false);
    LKS_DATA(qkv, a.rows);
    LKS_DATA(bias, false);
    LKS_DATA(q_gain, false);
    LKS_DATA(k_gain, false);
    LKS_DATA(table, a.rotary_dim);
    LKS_ARRAY(positions, a.rows && (a.rotary_dim || !a.kv_heads));
    LKS_ARRAY(slots, a.rows && a.kv_heads);
    LKS_ARRAY(fixed_scales, false);
    lks_require(call, a.kv_scales || !a.fixed_scales, "fixed_scales need an FP8 cache");
    if (a.kv_heads)
        lks_check_page_size(call, a.page_size);
}

static void rope_append(lks_op_call *call, const void *args)
{
    lockstep_rope_append_args a;

    lks_read_args(call, args, &a, sizeof a);
    const lks_rope_args rope = {
        .dtype = lks_check_dtype(call, a.dtype),
        .rows = (int)a.rows,
        .heads = {.q_heads = (int)a.q_heads,
                  .kv_heads = (int)a.kv_heads,
                  .group = 1,
                  .head_dim = (int)a.head_dim,
                  .page_size = a.kv_heads ? (int)a.page_size : 1},
        .rotary_dim = (int)a.rotary_dim,
        .rope = a.table,
        .bias = a.bias,
        .positions = a.positions,
        .kv_slots = a.slots ? a.slots : a.positions,
        .qkv = a.qkv,
        .cache = {a.k_cache, a.v_cache, a.page_stride, a.kv_scales, a.scale_stride},
        .fixed_scales = a.fixed_scales,
        .q_norm = a.q_gain,
        .k_norm = a.k_gain,
        .pairs_halves = a.proportional,
        .v_norm = a.v_norm,
        .q_scales = a.q_scales,
        .eps = (float)a.eps,
    };

    check_rope(call, a);
    if (lks_passed(call) && a.kv_heads)
        lks_check_cache(call, &rope.heads, rope.cache, a.pages);
    for (int t = 0; lks_can_read(call) && rope.kv_slots && t < a.rows; t++) {
        if (rope.kv_slots[t] >= 0 && a.kv_heads)
            lks_check_range(call, "a slot", rope.kv_slots[t], 0, a.pages * a.page_size - 1, 1);
        if (rope.kv_slots[t] >= 0 && a.rotary_dim && a.positions)
            lks_check_range(call, "a position", a.positions[t], 0, a.table_rows - 1, 1);
    }
    if (lks_passed(call))
        call->dev->k->rope_append(call->dev, &rope);
}

LKS_ENTRY(linear)
LKS_ENTRY(linear_tree)
LKS_ENTRY(add_norm)
LKS_ENTRY(rope_append)

static void write_table(const lockstep_rope_table_args *a, lks_config *config)
{
    const int own = lks_type_of(config, (int)a->layer)->mixer.rope;
    const lks_rope *rope = &config->ropes[config->n_ropes > 1 ? own : 0];

    lks_config_fit_rope(config, (int)a->positions);
    *a->rotary_dim = rope->dim;
    if (a->table)
        lks_rope_table(rope, (int)a->positions, a->table);
}

lockstep_status lockstep_rope_table(const lockstep_rope_table_args *args)
{
    lks_op_call *call = &(lks_op_call){0};
    lockstep_rope_table_args a;
    lks_config config;

    lks_read_args(call, args, &a, sizeof a);
    LKS_ARRAY(folder, true);
    LKS_RANGE(positions, 1, LKS_MAX_CONTEXT);
    LKS_ARRAY(table, false);
    LKS_ARRAY(rotary_dim, true);
    if (lks_passed(call) && lks_config_load(a.folder, &config, &call->err) == LKS_OK) {
        LKS_RANGE(layer, 0, config.layers - 1);
        if (lks_passed(call))
            write_table(&a, &config);
    }
    return lks_call_end("rope_table", call);
}
