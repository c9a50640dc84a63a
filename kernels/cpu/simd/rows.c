/* The kernels that go along a row: the tree's root, the norms, RoPE and the logits' cap. */
#include <string.h>

#include "kernels/cpu/simd/vec.h"

enum { COMBINE_RUN = 2 * LKS_LANES };

/* The root of `parts` for the 8 elements from `index` on. */
LKS_INLINE vec root_of(const lks_partials *parts, lks_dtype dtype, int64_t index)
{
    vec nodes[LKS_LEAVES];
    int first = 0;

    LKS_UNROLL
    for (int i = LKS_LEAVES - 1; i >= 0; i--) {
        nodes[i] = vec_all(0);
        if (parts->at[i]) {
            nodes[i] = vec_load(parts->at[i], dtype, index);
            first = i;
        }
    }
    LKS_UNROLL
    for (int gap = 1; gap < LKS_LEAVES; gap *= 2) {
        LKS_UNROLL
        for (int i = 0; i < LKS_LEAVES; i += 2 * gap) {
            if (parts->at[i] && parts->at[i + gap])
                nodes[i] = vec_round(nodes[i] + nodes[i + gap], dtype);
        }
    }
    return nodes[first];
}

static void combine_runs(const void *context, int64_t first, int64_t end, void *scratch)
{
    const lks_combine_args *a = context;

    (void)scratch;
    for (int64_t i = first * COMBINE_RUN; i < end * COMBINE_RUN; i += LKS_LANES)
        vec_store(a->out, a->dtype, i, root_of(&a->parts, a->dtype, i));
}

void LKS_SIMD(combine)(lks_cpu *cpu, const lks_combine_args *a)
{
    lks_cpu_run(cpu, &(lks_cpu_job){.run = combine_runs,
                                    .context = a,
                                    .items = a->count / COMBINE_RUN,
                                    .work = a->count});
}

/* Writes row t of the branch to b. */
static void load_branch(const lks_add_norm_args *a, int64_t t, float *b)
{
    const float scale = a->first && a->first_scale != 0 ? a->first_scale : 1;

    for (int j = 0; j < a->hidden; j += LKS_LANES) {
        const vec root = root_of(&a->parts, a->dtype, t * a->hidden + j) * scale;

        vec_store(b, LKS_F32, j, vec_add_optional(root, a->bias, j));
    }
}

/* 1 / sqrt(mean((x - mean)^2) + eps). Here and below, sums go by lanes, as in dots.h. */
static float rstd_of(const float *x, int count, float mean, float eps)
{
    vec squares = vec_all(0);

    for (int j = 0; j < count; j += LKS_LANES) {
        const vec centred = vec_load(x, LKS_F32, j) - mean;

        squares = vec_fma(centred, centred, squares);
    }
    return 1 / sqrtf(vec_sum(squares) / (float)count + eps);
}

/* In place. `weight` may be NULL. */
static void rms_norm(float *x, int count, const float *weight, float eps)
{
    const float rstd = rstd_of(x, count, 0, eps);

    for (int j = 0; j < count; j += LKS_LANES) {
        const vec y = vec_load(x, LKS_F32, j) * rstd;

        vec_store(x, LKS_F32, j, weight ? y * vec_load(weight, LKS_F32, j) : y);
    }
}

static void norm_branch(const lks_add_norm_args *a, int64_t t, float *b)
{
    const lks_branch_norm *n = &a->branch_norm;

    if (n->inner_weight) {
        rms_norm(b, a->hidden, n->inner_weight, a->eps);
        for (int j = 0; j < a->hidden; j += LKS_LANES)
            vec_store(b, LKS_F32, j,
                      vec_load(b, LKS_F32, j) + vec_load(n->sibling, a->dtype, t * a->hidden + j));
    }
    rms_norm(b, a->hidden, n->weight, a->eps);
}

/* Writes row t of the new residual stream to h, which may be b, and returns its mean. */
static float add_row(const lks_add_norm_args *a, int64_t t, const float *b, float *h)
{
    const bool from_zero = a->first && !a->position_table;
    const float scalar = a->branch_norm.layer_scalar ? *a->branch_norm.layer_scalar : 1;
    const float *old = a->first ? NULL : a->residual + t * a->hidden;
    vec sum = vec_all(0);

    if (a->first && a->position_table)
        old = a->position_table + (int64_t)a->positions[t] * a->hidden;
    for (int j = 0; j < a->hidden; j += LKS_LANES) {
        const vec before = from_zero ? vec_all(0) : vec_load(old, LKS_F32, j);
        const vec x = (before + vec_load(b, LKS_F32, j)) * scalar;

        vec_store(h, LKS_F32, j, x);
        sum += x;
    }
    return vec_sum(sum) / (float)a->hidden;
}

static void normalise_row(const lks_add_norm_args *a, const float *h, float mean, int64_t row)
{
    const lks_extra_norm *extra = a->branch_norm.extra;
    const float rstd = rstd_of(h, a->hidden, mean, a->eps);

    for (int j = 0; j < a->hidden; j += LKS_LANES) {
        const vec y = (vec_load(h, LKS_F32, j) - mean) * rstd;
        const int64_t at = row * a->hidden + j;

        vec_store(a->out, a->dtype, at,
                  vec_add_optional(y * vec_load(a->norm_weight, LKS_F32, j), a->norm_bias, j));
        for (int i = 0; i < LKS_EXTRA_NORMS && extra[i].out; i++)
            vec_store(extra[i].out, a->dtype, at, y * vec_load(extra[i].weight, LKS_F32, j));
    }
}

static void add_norm_rows(const void *context, int64_t first, int64_t end, void *scratch)
{
    const lks_add_norm_args *a = context;
    float *residual = lks_new_residual(a);

    for (int64_t i = first; i < end; i++) {
        const int64_t t = a->gather ? a->gather[i] : i;
        float *h = residual ? residual + i * a->hidden : scratch;

        load_branch(a, t, scratch);
        if (a->branch_norm.weight)
            norm_branch(a, t, scratch);

        const float mean = add_row(a, t, scratch, h);
        normalise_row(a, h, a->norm == LKS_NORM_LAYER ? mean : 0, i);
    }
}

void LKS_SIMD(add_norm)(lks_cpu *cpu, const lks_add_norm_args *a)
{
    lks_cpu_run(cpu, &(lks_cpu_job){.run = add_norm_rows,
                                    .context = a,
                                    .items = a->rows,
                                    .work = (int64_t)a->rows * a->hidden,
                                    .scratch_bytes = (size_t)a->hidden * sizeof(float)});
}

/* Puts one head of a row of qkv in x, with its bias, and normalised if there is a weight. */
static void load_head(const lks_rope_args *a, int64_t row, int64_t head, const float *norm_weight,
                      float *x)
{
    const int head_dim = a->heads.head_dim;
    const int64_t from = row * lks_qkv_stride(a) + head * head_dim;

    for (int i = 0; i < head_dim; i += LKS_LANES)
        vec_store(
            x, LKS_F32, i,
            vec_add_optional(vec_load(a->qkv, a->dtype, from + i), a->bias, head * head_dim + i));
    if (norm_weight)
        rms_norm(x, head_dim, norm_weight, a->eps);
}

static void rotate_head(const lks_rope_args *a, int64_t row, float *head)
{
    const int pairs = a->rotary_dim / 2, gap = a->pairs_halves ? a->heads.head_dim / 2 : pairs;
    const int64_t angles = pairs ? (int64_t)a->positions[row] * a->rotary_dim : 0;

    for (int i = 0; i < pairs; i += LKS_LANES) {
        const vec x = vec_load(head, LKS_F32, i), y = vec_load(head, LKS_F32, i + gap);
        const vec cosine = vec_load(a->rope, LKS_F32, angles + i);
        const vec sine = vec_load(a->rope, LKS_F32, angles + pairs + i);

        vec_store(head, LKS_F32, i, vec_fma(x, cosine, -(y * sine)));
        vec_store(head, LKS_F32, i + gap, vec_fma(y, cosine, x * sine));
    }
}

/* To element `at` of `to`. */
static void store_head(const lks_rope_args *a, const float *head, float scale, void *to, int64_t at)
{
    for (int i = 0; i < a->heads.head_dim; i += LKS_LANES)
        vec_store(to, a->dtype, at + i, vec_load(head, LKS_F32, i) * scale);
}

/* Rounds a head as a plain cache would, writes its codes, and returns their scale. */
static float quantise_head(const lks_rope_args *a, float *head, float fixed, uint8_t *codes)
{
    const int head_dim = a->heads.head_dim;
    uint32_t top = 0; /* As integers, magnitudes keep their order, and NaN is above them all. */

    for (int i = 0; i < head_dim; i += LKS_LANES)
        vec_store(head, LKS_F32, i, vec_round(vec_load(head, LKS_F32, i), a->dtype));
    for (int i = 0; i < head_dim; i++)
        top = LKS_MAX(top, lks_float_bits(fabsf(head[i])));

    const float scale =
        vec_round(vec_all(lks_kv_scale(a->dtype, lks_bits_float(top), fixed)), a->dtype)[0];
    for (int i = 0; i < head_dim; i++)
        codes[i] = lks_float_to_e4m3(head[i] / scale);
    return scale;
}

/* Puts a key or a value in the cache. May overwrite `head`. */
static void append_head(const lks_rope_args *a, int64_t slot, int kv_head, bool value, float *head)
{
    const lks_kv_cache *cache = &a->cache;
    const int64_t page_size = a->heads.page_size, page = slot / page_size;
    const int64_t within = kv_head * page_size + slot % page_size;
    const int64_t at = page * cache->page_stride + within * a->heads.head_dim;
    uint8_t *to = value ? cache->v : cache->k;

    if (!cache->scales) {
        store_head(a, head, 1, to, at);
        return;
    }

    const int64_t scale_at = page * cache->scale_stride + 2 * within + value;
    const float fixed = a->fixed_scales ? a->fixed_scales[2 * kv_head + value] : 0;
    const float scale = quantise_head(a, head, fixed, to + at);
    lks_convert((char *)cache->scales + scale_at * lks_dtype_size(a->dtype), a->dtype, &scale,
                LKS_F32, 1);
}

static void rope_rows(const void *context, int64_t first, int64_t end, void *scratch)
{
    const lks_rope_args *a = context;
    const int q_heads = a->heads.q_heads, kv_heads = a->heads.kv_heads;
    const int head_dim = a->heads.head_dim;

    for (int64_t row = first; row < end; row++) {
        const int64_t slot = a->kv_slots[row];

        if (slot < 0)
            continue;
        for (int64_t h = 0; h < q_heads; h++) {
            load_head(a, row, h, a->q_norm, scratch);
            rotate_head(a, row, scratch);
            store_head(a, scratch, a->q_scales ? a->q_scales[a->positions[row]] : 1, a->qkv,
                       row * lks_qkv_stride(a) + h * head_dim);
        }
        for (int h = 0; h < kv_heads; h++) {
            load_head(a, row, q_heads + h, a->k_norm, scratch);
            rotate_head(a, row, scratch);
            append_head(a, slot, h, false, scratch);
            load_head(a, row, q_heads + (a->v_is_k ? 0 : kv_heads) + h, NULL, scratch);
            if (a->v_norm)
                rms_norm(scratch, head_dim, NULL, a->eps);
            append_head(a, slot, h, true, scratch);
        }
    }
}

void LKS_SIMD(rope_append)(lks_cpu *cpu, const lks_rope_args *a)
{
    const int width = (a->heads.q_heads + 2 * a->heads.kv_heads) * a->heads.head_dim;

    lks_cpu_run(cpu, &(lks_cpu_job){.run = rope_rows,
                                    .context = a,
                                    .items = width ? a->rows : 0,
                                    .work = (int64_t)a->rows * width,
                                    .scratch_bytes = (size_t)a->heads.head_dim * sizeof(float)});
}

/* tanh(z) = 1 - 2 / (1 + exp(2z)). Near 0 that is exact only to 2^-23, which does for logits. */
static void cap_rows(const void *context, int64_t first, int64_t end, void *scratch)
{
    const lks_soft_cap_args *a = context;

    (void)scratch;
    for (int64_t row = first; row < end; row++) {
        for (int j = 0; j < a->columns; j += LKS_LANES) {
            const size_t bytes = LKS_MIN(LKS_LANES, a->columns - j) * sizeof(float);
            float *at = a->x + row * a->stride + j;
            vec x = vec_all(0);

            memcpy(&x, at, bytes);
            x = a->cap * (1 - 2 / (1 + vec_exp(2 * x / a->cap)));
            memcpy(at, &x, bytes);
        }
    }
}

void LKS_SIMD(soft_cap)(lks_cpu *cpu, const lks_soft_cap_args *a)
{
    lks_cpu_run(cpu, &(lks_cpu_job){.run = cap_rows,
                                    .context = a,
                                    .items = a->rows,
                                    .work = (int64_t)a->rows * a->columns});
}
