/* The kernels that go along a row: the tree's root, the norms and RoPE. */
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

/* Writes row t of the new residual stream to h, and returns its mean. */
static float add_row(const lks_add_norm_args *a, int64_t t, float *h)
{
    const bool from_zero = a->first && !a->position_table;
    const float scale = a->first && a->first_scale != 0 ? a->first_scale : 1;
    const float *old = a->residual + t * a->hidden;
    vec sum = vec_all(0);

    if (a->first && a->position_table)
        old = a->position_table + (int64_t)a->positions[t] * a->hidden;
    for (int j = 0; j < a->hidden; j += LKS_LANES) {
        const vec root = root_of(&a->parts, a->dtype, t * a->hidden + j) * scale;
        const vec x = (from_zero ? vec_all(0) : vec_load(old, LKS_F32, j)) +
                      vec_add_optional(root, a->bias, j);

        vec_store(h, LKS_F32, j, x);
        sum += x;
    }
    return vec_sum(sum) / (float)a->hidden;
}

/* rstd = 1 / sqrt(mean((h - mean)^2) + eps). Both sums go by lanes, as in dots.h. */
static void normalise_row(const lks_add_norm_args *a, const float *h, float mean, int64_t row)
{
    vec squares = vec_all(0);

    for (int j = 0; j < a->hidden; j += LKS_LANES) {
        const vec centred = vec_load(h, LKS_F32, j) - mean;

        squares = vec_fma(centred, centred, squares);
    }

    const float rstd = 1 / sqrtf(vec_sum(squares) / (float)a->hidden + a->eps);
    for (int j = 0; j < a->hidden; j += LKS_LANES) {
        const vec y =
            (vec_load(h, LKS_F32, j) - mean) * rstd * vec_load(a->norm_weight, LKS_F32, j);

        vec_store(a->out, a->dtype, row * a->hidden + j, vec_add_optional(y, a->norm_bias, j));
    }
}

static void add_norm_rows(const void *context, int64_t first, int64_t end, void *scratch)
{
    const lks_add_norm_args *a = context;

    for (int64_t i = first; i < end; i++) {
        float *h = a->gather ? scratch : a->residual + i * a->hidden;
        const float mean = add_row(a, a->gather ? a->gather[i] : i, h);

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

/* Puts one head of a row of qkv in x, with its bias and, if there is a norm weight, normalised. The
 * sum of squares goes by lanes, as in dots.h. */
static void load_head(const lks_rope_args *a, int64_t row, int64_t head, const float *norm_weight,
                      float *x)
{
    const int head_dim = a->heads.head_dim;
    const int64_t from = (row * (a->heads.q_heads + 2 * a->heads.kv_heads) + head) * head_dim;
    vec squares = vec_all(0);

    for (int i = 0; i < head_dim; i += LKS_LANES) {
        const vec u =
            vec_add_optional(vec_load(a->qkv, a->dtype, from + i), a->bias, head * head_dim + i);

        vec_store(x, LKS_F32, i, u);
        squares = vec_fma(u, u, squares);
    }
    if (!norm_weight)
        return;

    const float rstd = 1 / sqrtf(vec_sum(squares) / (float)head_dim + a->eps);
    for (int i = 0; i < head_dim; i += LKS_LANES)
        vec_store(x, LKS_F32, i,
                  vec_load(x, LKS_F32, i) * rstd * vec_load(norm_weight, LKS_F32, i));
}

/* Rotates a head on its way to element `at` of `to`. */
static void store_head(const lks_rope_args *a, int64_t row, const float *head, int rotary_dim,
                       void *to, int64_t at)
{
    const int half = rotary_dim / 2;
    const int64_t angles = half ? (int64_t)a->positions[row] * rotary_dim : 0;

    for (int i = 0; i < half; i += LKS_LANES) {
        const int j = i + half;
        const vec x = vec_load(head, LKS_F32, i), y = vec_load(head, LKS_F32, j);
        const vec cosine = vec_load(a->rope, LKS_F32, angles + i);
        const vec sine = vec_load(a->rope, LKS_F32, angles + j);

        vec_store(to, a->dtype, at + i, vec_fma(x, cosine, -(y * sine)));
        vec_store(to, a->dtype, at + j, vec_fma(y, cosine, x * sine));
    }
    for (int i = rotary_dim; i < a->heads.head_dim; i += LKS_LANES)
        vec_store(to, a->dtype, at + i, vec_load(head, LKS_F32, i));
}

static void rope_rows(const void *context, int64_t first, int64_t end, void *scratch)
{
    const lks_rope_args *a = context;
    const int q_heads = a->heads.q_heads, kv_heads = a->heads.kv_heads;
    const int head_dim = a->heads.head_dim, page_size = a->heads.page_size;

    for (int64_t row = first; row < end; row++) {
        const int64_t slot = a->kv_slots[row];

        if (slot < 0)
            continue;
        for (int h = 0; h < q_heads; h++) {
            load_head(a, row, h, a->q_norm, scratch);
            store_head(a, row, scratch, a->rotary_dim, a->qkv,
                       (row * (q_heads + 2 * kv_heads) + h) * head_dim);
        }
        for (int h = 0; h < kv_heads; h++) {
            const int64_t at = slot / page_size * a->cache.page_stride +
                               ((int64_t)h * page_size + slot % page_size) * head_dim;

            load_head(a, row, q_heads + h, a->k_norm, scratch);
            store_head(a, row, scratch, a->rotary_dim, a->cache.k, at);
            load_head(a, row, q_heads + kv_heads + h, NULL, scratch);
            store_head(a, row, scratch, 0, a->cache.v, at);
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
