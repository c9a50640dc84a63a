/* bench_kernels' cases of a gated delta net, without its GEMMs. */
#include "bench/kernels.h"
#include "kernels/delta_state.h"

enum { KEY_HEADS = 16, USUAL_VALUE_HEADS = 48, MAX_VALUE_HEADS = 64, BLOCK_SHIFT = 16 };

/* Each call has a layer of its own, so that L2 holds none of its states. */
static void call_delta_net(bench *b, int call)
{
    lks_delta_net_args args = b->delta;

    args.offset = call * lks_delta_state_bytes(args.value_heads);
    b->k->delta_net(b->dev, &args);
}

static const float *random_floats(bench *b, int count, float scale)
{
    const lks_fill_args fill = {.dtype = LKS_F32,
                                .tensor = (uint32_t)b->buffers.count,
                                .rows = 1,
                                .columns = count,
                                .scale = scale,
                                .out = bench_allocate(b, count * sizeof(float))};

    b->k->fill(b->dev, &fill);
    return fill.out;
}

static call_fn *plan_layer(bench *b, int seqs, int tokens, int value_heads)
{
    const int values = value_heads * LKS_DELTA_DIM, rows = seqs * tokens;
    const int channels = 2 * KEY_HEADS * LKS_DELTA_DIM + values;
    const int stride = values + channels + 2 * value_heads;
    const int64_t block = 1 << BLOCK_SHIFT;
    const int pages = (int)LKS_CEIL_DIV(CALLS * lks_delta_state_bytes(value_heads), block);
    const uint16_t *inputs = bench_random_matrix(b, rows, stride);
    lks_state_run *runs = lks_alloc((size_t)seqs, sizeof *runs);

    for (int i = 0; i < seqs; i++)
        runs[i] = (lks_state_run){i * tokens, tokens, i, i * pages, 1, {{tokens, i * pages}}};
    b->delta = (lks_delta_net_args){
        .dtype = LKS_BF16,
        .key_heads = KEY_HEADS,
        .value_heads = value_heads,
        .rows = rows,
        .n_runs = seqs,
        .longest_run = tokens,
        .runs = bench_upload(b, runs, (size_t)seqs * sizeof *runs),
        .pool = {bench_allocate(b, block * pages * seqs), 0, block, 1, BLOCK_SHIFT,
                 bench_upload_series(b, pages * seqs, 0, 1)},
        .x = inputs + values,
        .stride = stride,
        .b_column = channels,
        .a_column = channels + value_heads,
        .taps = random_floats(b, channels * LKS_CONV_TAPS, 1),
        .a_log = random_floats(b, value_heads, 3),
        .dt_bias = random_floats(b, value_heads, 7),
        .workspace = bench_allocate(b, lks_delta_workspace_bytes(rows, KEY_HEADS)),
        .out = bench_allocate(b, sizeof *inputs * rows * values),
        .z = inputs,
        .norm_weight = random_floats(b, LKS_DELTA_DIM, 1),
        .eps = 1e-6f};
    free(runs);
    b->calls = rows > MAX_SEQS ? PREFILL_CALLS : CALLS;
    return call_delta_net;
}

call_fn *bench_plan_delta_net(bench *b, const char *name)
{
    const int seqs = bench_take(&name, "delta-net:", MAX_SEQS);
    const int tokens = seqs ? bench_take(&name, "x", MAX_LENGTH / seqs) : 0;
    const int heads = bench_take(&name, "-heads-", MAX_VALUE_HEADS);

    if (!tokens || heads % KEY_HEADS || *name)
        return NULL;
    return plan_layer(b, seqs, tokens, heads ? heads : USUAL_VALUE_HEADS);
}
