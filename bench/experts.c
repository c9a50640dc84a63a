/* The cases of bench_kernels that time a whole layer of experts, router included. Its weights and
 * tokens are random, so routes are spread evenly. */
#include <stdio.h>
#include <stdlib.h>

#include "bench/kernels.h"

enum { MOST_DECODE_ROWS = 256 };

/* A layer of experts, in the format in which it is published. */
static const struct expert_model {
    const char *name;
    int hidden, width, n_experts, top_k, shared_width;
    lks_epilogue epilogue;
    bool biases;
    lks_matrix format;
} expert_models[] = {
    {"qwen3-30b-a3b",
     2048,
     768,
     128,
     8,
     0,
     LKS_EPILOGUE_SWIGLU,
     false,
     {.format = LKS_MATRIX_BF16}},
    {"gemma-4-26b-a4b",
     2816,
     704,
     128,
     8,
     0,
     LKS_EPILOGUE_GELU_MUL,
     false,
     {.format = LKS_MATRIX_BF16}},
    {"gpt-oss-20b",
     2880,
     2880,
     32,
     4,
     0,
     LKS_EPILOGUE_GEGELU,
     true,
     {LKS_MATRIX_MXFP4, .group = 32}},
    {"qwen3.5-35b-a3b",
     2048,
     512,
     256,
     8,
     512,
     LKS_EPILOGUE_SWIGLU,
     false,
     {LKS_MATRIX_E4M3, .group = 128, .fp8_input = true}},
};

/* Each call has other tokens, and so takes other experts. */
static void call_experts(bench *b, int call)
{
    lks_experts_args args = b->experts[call % CACHES];

    args.x = args.router.x = (const uint16_t *)args.x + (size_t)call * args.rows * args.hidden;
    b->k->experts(b->dev, &args);
}

static const void *repeated(bench *b, const void *pattern, size_t bytes, size_t times)
{
    char *memory = bench_allocate(b, bytes * times);

    b->k->copy(b->dev, memory, pattern, bytes);
    for (size_t done = 1; done < times; done *= 2)
        b->k->copy(b->dev, memory + done * bytes, memory, LKS_MIN(done, times - done) * bytes);
    bench_finish(b);
    return memory;
}

/* One strip of random codes, over and over. */
static void fill_quantised(bench *b, lks_matrix *m)
{
    const size_t count = (size_t)LKS_STRIP_ROWS * m->k, strips = m->n / LKS_STRIP_ROWS;
    const bool bytes = lks_traits_of(m->format).bits == 8;
    uint8_t *codes = lks_alloc(count, 1);
    float *scales = lks_alloc(count, sizeof *scales);
    void *packed[] = {lks_alloc(lks_strip_code_bytes(m), 1),
                      lks_alloc(lks_strip_scale_bytes(m), 1)};
    unsigned short seed[3] = {1, 2, 3};

    for (size_t i = 0; i < count; i++) {
        const long bits = nrand48(seed);

        codes[i] = (uint8_t)(bytes ? bits % 127 + (bits >> 20) % 2 * 128 : bits % 16);
        scales[i] = bytes ? 0x1p-12f : 0x1p-7f;
    }
    lks_matrix_pack_strip(m, (lks_strip){codes, scales, NULL}, packed[0], packed[1]);
    m->data = repeated(b, packed[0], lks_strip_code_bytes(m), strips);
    m->scales = repeated(b, packed[1], lks_strip_scale_bytes(m), strips);
    free(codes);
    free(scales);
    free(packed[0]);
    free(packed[1]);
}

static lks_matrix random_weights(bench *b, lks_matrix m, int experts, int n, int k)
{
    m.experts = experts;
    m.n = LKS_MAX(experts, 1) * n;
    m.k = k;
    if (lks_traits_of(m.format).quantised)
        fill_quantised(b, &m);
    else
        m.data = bench_random_matrix(b, m.n, k);
    return m;
}

static void add_experts(bench *b, const struct expert_model *m, lks_experts_args *a)
{
    const int units = m->shared_width / (m->format.fp8_input ? m->format.group : LKS_FFN_TILE);

    a->router.w = lks_dense_matrix(LKS_BF16, m->n_experts, m->hidden,
                                   bench_random_matrix(b, m->n_experts, m->hidden));
    a->up = random_weights(b, m->format, m->n_experts, 2 * m->width, m->hidden);
    a->down = random_weights(b, m->format, m->n_experts, m->hidden, m->width);
    if (m->biases) {
        a->up_bias = bench_allocate(b, a->up.n * sizeof(float));
        a->down_bias = bench_allocate(b, a->down.n * sizeof(float));
    }
    if (!units)
        return;
    a->shared.up = random_weights(b, m->format, 0, 2 * m->shared_width, m->hidden);
    a->shared.down = random_weights(b, m->format, 0, m->hidden, m->shared_width);
    a->shared.gate = bench_allocate(b, m->hidden * sizeof(float));
    for (int i = 0; i <= LKS_LEAVES; i++)
        a->shared.bounds[i] = lks_leaf_start(i, units) * (m->shared_width / units);
}

static call_fn *plan_layer(bench *b, const struct expert_model *m, int rows)
{
    const size_t routes = (size_t)rows * m->top_k;

    b->calls = rows > MOST_DECODE_ROWS ? PREFILL_CALLS : CALLS;

    lks_experts_args args = {.dtype = LKS_BF16,
                             .rows = rows,
                             .hidden = m->hidden,
                             .n_experts = m->n_experts,
                             .top_k = m->top_k,
                             .n_leaves = LKS_LEAVES,
                             .x = bench_random_matrix(b, b->calls * rows, m->hidden),
                             .router.renormalise = true,
                             .ids = bench_allocate(b, routes * sizeof(int32_t)),
                             .weights = bench_allocate(b, routes * sizeof(float)),
                             .epilogue = m->epilogue,
                             .limit = 7,
                             .out = bench_random_matrix(b, rows, m->hidden)};

    for (int i = 0; i < CACHES; i++) {
        add_experts(b, m, &args);
        if (!args.workspace)
            args.workspace = bench_allocate(b, b->k->experts_workspace(b->dev, &args));
        b->experts[i] = args;
    }
    return call_experts;
}

call_fn *bench_plan_experts(bench *b, const char *name)
{
    for (size_t i = 0; i < LKS_COUNT(expert_models); i++) {
        char prefix[64];

        snprintf(prefix, sizeof prefix, "experts:%s:", expert_models[i].name);

        const int rows = bench_take(&name, prefix, MAX_ROWS);
        if (rows)
            return *name ? NULL : plan_layer(b, &expert_models[i], rows);
    }
    return NULL;
}
