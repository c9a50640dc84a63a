/* A mixture-of-experts layer, as kernels/experts.h defines it. Each expert's tokens are gathered
 * and go through the dense GEMMs. A route is one token's choice of one expert, and its number is
 * its place in `ids`. */
#include <assert.h>
#include <math.h>
#include <string.h>

#include "kernels/cpu/cpu.h"
#include "kernels/fp8_input.h"

typedef struct {
    const lks_experts_args *args;
    float *logits;   /* [rows][logit_stride] */
    int32_t *place;  /* [routes]: its row of `y`, if its expert is here */
    char *gathered;  /* [routes][hidden], for one expert at a time */
    char *activated; /* the same rows, by its width; or the shared expert's */
    char *y;         /* [routes][hidden], by expert */
    char *shared;    /* [n_leaves][rows][hidden] */
    void *fp8_scratch;
    size_t bytes;
} layer;

static void *carve(layer *l, size_t count, size_t size)
{
    const size_t start = l->bytes;

    l->bytes += LKS_ROUND_UP(count * size, LKS_CACHE_LINE);
    return l->args->workspace ? (char *)l->args->workspace + start : NULL;
}

static int logit_stride(const lks_experts_args *a)
{
    return LKS_ROUND_UP(a->n_experts, 8);
}

static layer lay_out(const lks_experts_args *a)
{
    const size_t rows = (size_t)a->rows, routes = rows * a->top_k, size = lks_dtype_size(a->dtype);
    const int widest = LKS_MAX(a->hidden, LKS_MAX(a->down.k, a->shared.down.k));
    layer l = {.args = a};

    l.logits = carve(&l, rows * logit_stride(a), sizeof(float));
    l.place = carve(&l, routes, sizeof(int32_t));
    l.gathered = carve(&l, routes * a->hidden, size);
    l.activated = carve(&l, LKS_MAX(routes * a->down.k, rows * a->shared.down.k), size);
    l.y = carve(&l, routes * a->hidden, size);
    l.shared = carve(&l, a->shared.down.k ? rows * a->n_leaves * a->hidden : 0, size);
    l.fp8_scratch = carve(&l, lks_fp8_input_bytes((int)routes, widest), 1);
    return l;
}

size_t lks_cpu_experts_workspace(lks_device *dev, const lks_experts_args *args)
{
    lks_experts_args shapes = *args;

    (void)dev;
    shapes.workspace = NULL;
    return lay_out(&shapes).bytes;
}

static bool ranks_above(float a, float b)
{
    return isnan(a) ? !isnan(b) : a > b;
}

static void choose(const lks_experts_args *a, const float *logits, int32_t *ids)
{
    bool taken[LKS_MAX_EXPERTS] = {0};

    for (int i = 0; i < a->top_k; i++) {
        int best = -1;

        for (int e = 0; e < a->n_experts; e++) {
            if (!taken[e] && (best < 0 || ranks_above(logits[e], logits[best])))
                best = e;
        }
        ids[i] = best;
        taken[best] = true;
    }
}

static void weigh(const lks_experts_args *a, const float *logits, const int32_t *ids,
                  float *weights)
{
    const lks_router *router = &a->router;
    const float largest = logits[ids[0]];
    float sum = 0;

    for (int i = 0; i < (router->renormalise ? a->top_k : a->n_experts); i++)
        sum += expf(logits[router->renormalise ? ids[i] : i] - largest);
    for (int i = 0; i < a->top_k; i++)
        weights[i] =
            expf(logits[ids[i]] - largest) / sum * (router->scale ? router->scale[ids[i]] : 1);
}

static void route(lks_device *dev, const layer *l)
{
    const lks_experts_args *a = l->args;

    dev->k->gemm(dev, &(lks_gemm_args){.dtype = a->dtype,
                                       .epilogue = LKS_EPILOGUE_F32,
                                       .rows = a->rows,
                                       .x = a->router.x,
                                       .w = a->router.w,
                                       .out = l->logits,
                                       .out_stride = logit_stride(a),
                                       .fp8_scratch = l->fp8_scratch});
    for (int64_t t = 0; t < a->rows; t++) {
        float *logits = l->logits + t * logit_stride(a), *weights = a->weights + t * a->top_k;
        int32_t *ids = a->ids + t * a->top_k;

        if (a->live && a->live[t] < 0) {
            memset(ids, -1, a->top_k * sizeof *ids);
            memset(weights, 0, a->top_k * sizeof *weights);
            continue;
        }
        for (int e = 0; a->router.bias && e < a->n_experts; e++)
            logits[e] += a->router.bias[e];
        choose(a, logits, ids);
        weigh(a, logits, ids, weights);
    }
}

static void activate(lks_device *dev, const layer *l, const void *x, int rows, lks_matrix up,
                     const float *bias)
{
    dev->k->gemm(dev, &(lks_gemm_args){.dtype = l->args->dtype,
                                       .epilogue = l->args->epilogue,
                                       .rows = rows,
                                       .x = x,
                                       .w = up,
                                       .bias = bias,
                                       .out = l->activated,
                                       .out_stride = up.n / 2,
                                       .limit = l->args->limit,
                                       .fp8_scratch = l->fp8_scratch});
}

/* Runs the rank's expert `local` into the rows of `y` from `first` on, and returns how many. */
static int run_expert(lks_device *dev, const layer *l, int local, int first)
{
    const lks_experts_args *a = l->args;
    const size_t row_bytes = a->hidden * lks_dtype_size(a->dtype);
    const lks_matrix up = lks_matrix_expert(&a->up, local);
    const int id = lks_first_expert(a) + local;
    int rows = 0;

    for (int i = 0; i < a->rows * a->top_k; i++) {
        if (a->ids[i] != id)
            continue;
        memcpy(l->gathered + rows * row_bytes, (const char *)a->x + i / a->top_k * row_bytes,
               row_bytes);
        l->place[i] = first + rows++;
    }
    activate(dev, l, l->gathered, rows, up, a->up_bias ? a->up_bias + (size_t)local * up.n : NULL);
    dev->k->gemm(dev, &(lks_gemm_args){.dtype = a->dtype,
                                       .rows = rows,
                                       .x = l->activated,
                                       .w = lks_matrix_expert(&a->down, local),
                                       .out = l->y + first * row_bytes,
                                       .out_stride = a->hidden,
                                       .fp8_scratch = l->fp8_scratch});
    return rows;
}

static void run_shared(lks_device *dev, const layer *l)
{
    const lks_experts_args *a = l->args;
    lks_row_parallel_gemm_args down = {.dtype = a->dtype,
                                       .rows = a->rows,
                                       .first_leaf = a->first_leaf,
                                       .n_leaves = a->n_leaves,
                                       .x = l->activated,
                                       .w = a->shared.down,
                                       .out = l->shared,
                                       .fp8_scratch = l->fp8_scratch,
                                       .leaves_apart = true};

    memcpy(down.bounds, a->shared.bounds, sizeof down.bounds);
    activate(dev, l, a->x, a->rows, a->shared.up, NULL);
    dev->k->row_parallel_gemm(dev, &down);
}

/* Widens row `row` of an array of activations. */
static void load_row(const lks_experts_args *a, const void *array, int64_t row, float *to)
{
    lks_convert(to, LKS_F32, (const char *)array + row * a->hidden * lks_dtype_size(a->dtype),
                a->dtype, (size_t)a->hidden);
}

/* Rounds `row` in place, and leaves it in `stored` too. */
static void round_row(const lks_experts_args *a, float *row, void *stored)
{
    lks_convert(stored, a->dtype, row, LKS_F32, (size_t)a->hidden);
    load_row(a, stored, 0, row);
}

static float shared_gate(const lks_experts_args *a, int64_t token, float *x)
{
    float logit = 0;

    if (!a->shared.gate)
        return 1;
    load_row(a, a->x, token, x);
    for (int c = 0; c < a->hidden; c++)
        logit = fmaf(a->shared.gate[c], x[c], logit);
    return 1 / (1 + expf(-logit));
}

static void add_route(const layer *l, int64_t route, float *sum, float *y)
{
    const lks_experts_args *a = l->args;
    const int64_t bias = (int64_t)(a->ids[route] - lks_first_expert(a)) * a->hidden;

    load_row(a, l->y, l->place[route], y);
    for (int c = 0; c < a->hidden; c++)
        sum[c] =
            fmaf(a->weights[route], a->down_bias ? y[c] + a->down_bias[bias + c] : y[c], sum[c]);
}

static void sum_leaf(const layer *l, int64_t token, int leaf, float gate, float *sum, float *row)
{
    const lks_experts_args *a = l->args;
    const int end = lks_leaf_start(leaf + 1, a->n_experts);

    memset(sum, 0, a->hidden * sizeof *sum);
    for (int id = lks_leaf_start(leaf, a->n_experts); id < end; id++) {
        for (int64_t i = token * a->top_k; i < (token + 1) * a->top_k; i++) {
            if (a->ids[i] == id)
                add_route(l, i, sum, row);
        }
    }
    if (a->shared.down.k) {
        load_row(a, l->shared, (int64_t)(leaf - a->first_leaf) * a->rows + token, row);
        for (int c = 0; c < a->hidden; c++)
            sum[c] = fmaf(gate, row[c], sum[c]);
    }
    round_row(a, sum, row);
}

/* `nodes` has room for a row of each leaf, and one more. */
static void sum_token(const layer *l, int64_t token, float *nodes)
{
    const lks_experts_args *a = l->args;
    const int64_t hidden = a->hidden;
    float *row = nodes + LKS_LEAVES * hidden;
    const float gate = shared_gate(a, token, row);

    for (int first = 0, count; first < a->n_leaves; first += count) {
        count = lks_subtree_leaves(a->first_leaf + first, a->first_leaf + a->n_leaves, LKS_LEAVES);
        for (int i = 0; i < count; i++)
            sum_leaf(l, token, a->first_leaf + first + i, gate, nodes + i * hidden, row);
        for (int gap = 1; gap < count; gap *= 2) {
            for (int i = 0; i < count; i += 2 * gap) {
                for (int c = 0; c < hidden; c++)
                    nodes[i * hidden + c] += nodes[(i + gap) * hidden + c];
                round_row(a, nodes + i * hidden, row);
            }
        }
        lks_convert((char *)a->out +
                        ((int64_t)first * a->rows + token) * hidden * lks_dtype_size(a->dtype),
                    a->dtype, nodes, LKS_F32, (size_t)hidden);
    }
}

static void sum_tokens(const void *context, int64_t first, int64_t end, void *scratch)
{
    for (int64_t token = first; token < end; token++)
        sum_token(context, token, scratch);
}

void lks_cpu_experts(lks_device *dev, const lks_experts_args *a)
{
    assert(a->workspace);

    const layer l = lay_out(a);
    if (a->router.x)
        route(dev, &l);
    for (int local = 0, first = 0; local < a->up.experts; local++)
        first += run_expert(dev, &l, local, first);
    if (a->shared.down.k)
        run_shared(dev, &l);
    lks_cpu_run(lks_cpu_of(dev),
                &(lks_cpu_job){.run = sum_tokens,
                               .context = &l,
                               .items = a->rows,
                               .work = (int64_t)a->rows * a->hidden * (a->top_k + LKS_LEAVES),
                               .scratch_bytes = (LKS_LEAVES + 1) * sizeof(float) * a->hidden});
}
