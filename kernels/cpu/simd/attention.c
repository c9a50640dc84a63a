/* Attention for one query that sees n keys, which j counts in ascending order, without gaps:
 *
 *     s[j] = q · k[j]      p[j] = exp((s[j] - max s) * scale)      out = (sum p[j] v[j]) / sum p[j]
 *
 * With ALiBi, s[j] = fma(slope, key's position - query's, scale * q · k[j]), and then scale = 1.
 * A sink adds exp(sink - max s * scale) to the finished sum of p.
 *
 * Order: the dot products and the sum of p go by lanes, as in dots.h; each element of the sum of
 *        p[j] v[j] is one chain of FMAs in ascending j. All of it depends on n alone.
 * FP8:   a few keys or values at a time are decoded, and then read as FP32 ones are.
 * Work:  an item is a tile of the plan. It reads only the keys that its last query sees, and no
 *        query's sums take in a key that it cannot see, not even with a weight of zero. */
#include "kernels/cpu/plan.h"
#include "kernels/cpu/simd/dots.h"

enum {
    MAX_HEAD_DIM = 512,
    KEYS_AHEAD = 16, /* how far prefetching leads */
    VALUE_RUN = 16,  /* values that stay in the first-level cache while their columns go by */
    WIDE = 4,        /* vectors of one value in flight; a head ends with half as many, or none */
    NARROW = 2,
};

_Static_assert((int)LKS_TILE_QUERIES == (int)LKS_DOT_ROWS,
               "a tile's queries are a dot tile's rows");

typedef struct {
    float rows[LKS_TILE_QUERIES][MAX_HEAD_DIM]; /* q, then the sum of p v */
    float decoded[VALUE_RUN][MAX_HEAD_DIM];
    const void *run[VALUE_RUN]; /* the keys or values in hand */
    const lks_attention_args *args;
    const lks_cpu_tile *tile;
    int head_dim, element_bytes;
    int keys;         /* that the last query sees */
    bool cold;        /* this thread's last tile read other keys, so prefetch these */
    int64_t *offsets; /* of each key's and value's first byte */
    int64_t *scales;  /* in an FP8 cache, the index of each key's scale */
    float *distances; /* each key's position less the last query's */
    float *weights;   /* [queries][stride]: s, then p */
    int64_t stride;
} state;

static int last_position(const state *s)
{
    return s->tile->query[s->tile->n_queries - 1].position;
}

/* How many keys a query sees. Those between it and the last query are never hidden. */
static int keys_of(const state *s, int query)
{
    return s->keys - (last_position(s) - s->tile->query[query].position);
}

/* Lists the keys from `begin` up to `end`. */
static void add_keys(state *s, int begin, int end)
{
    const lks_attention_batch *batch = &s->args->batch;
    const int32_t *pages = batch->pages + batch->page_start[s->tile->seq];
    const lks_kv_cache *cache = &s->args->cache;
    const int page_size = batch->limits.heads.page_size, last = last_position(s);
    const int bytes = s->head_dim * s->element_bytes;

    for (int j = begin, page = begin / page_size; j < end; page++) {
        const int stop = LKS_MIN((page + 1) * page_size, end);
        const int64_t within = (int64_t)(s->tile->kv_head - page) * page_size + j;
        int64_t offset = pages[page] * cache->page_stride * s->element_bytes + within * bytes;
        int64_t scale = pages[page] * cache->scale_stride + 2 * within;

        for (; j < stop; j++, offset += bytes, scale += 2) {
            s->offsets[s->keys] = offset;
            if (cache->scales)
                s->scales[s->keys] = scale;
            s->distances[s->keys++] = (float)(j - last);
        }
    }
}

static void locate_keys(state *s)
{
    const lks_mask *mask = &s->args->batch.mask;
    const lks_cpu_view view = s->tile->view;

    s->keys = 0;
    for (int b = mask->stride - 1 - view.offset; mask->block && b < view.first_local_block;
         b += mask->stride)
        add_keys(s, LKS_MAX(view.first_key, b * mask->block), (b + 1) * mask->block);
    add_keys(s, LKS_MAX(view.first_key, view.first_local_block * mask->block),
             last_position(s) + 1);
}

LKS_INLINE void prefetch_tokens(const state *s, const char *cache, int first, int count)
{
    const int bytes = s->head_dim * s->element_bytes;

    for (int j = first; s->cold && j < LKS_MIN(first + count, s->keys); j++) {
        for (int line = 0; line < bytes; line += LKS_CACHE_LINE)
            __builtin_prefetch(cache + s->offsets[j] + line);
    }
}

LKS_INLINE void decode_as(lks_dtype dtype, const uint8_t *codes, int n, float scale, float *out)
{
    for (int c = 0; c < n; c += 2 * LKS_LANES) {
        uint16_t halves[2 * LKS_LANES]; /* A loop of fixed length becomes vector code. */

        for (int i = 0; i < 2 * LKS_LANES; i++)
            halves[i] = lks_e4m3_as_f16(codes[c + i]);
        LKS_UNROLL
        for (int i = 0; i < 2 * LKS_LANES; i += LKS_LANES) {
            const vec x = vec_load_f16(halves + i) * 0x1p8f * scale;

            vec_store(out, LKS_F32, c + i, dtype == LKS_F32 ? x : vec_round(x, dtype));
        }
    }
}

static const float *decode(const state *s, const uint8_t *codes, int64_t scale_index, float *out)
{
    const float *wide = s->args->cache.scales;
    const uint16_t *narrow = s->args->cache.scales;

    switch (s->args->batch.dtype) {
    case LKS_F32:
        decode_as(LKS_F32, codes, s->head_dim, wide[scale_index], out);
        break;
    case LKS_BF16:
        decode_as(LKS_BF16, codes, s->head_dim, lks_bf16_to_float(narrow[scale_index]), out);
        break;
    case LKS_F16:
        decode_as(LKS_F16, codes, s->head_dim, lks_f16_to_float(narrow[scale_index]), out);
        break;
    }
    return out;
}

/* Sets `run` to `count` keys or values from `first` on. The last stands in for any past it.
 * Testing `dtype`, a constant, keeps the call to decode out of the 16-bit loops. */
LKS_INLINE void take_run(state *s, lks_dtype dtype, bool values, int first, int count)
{
    const lks_kv_cache *cache = &s->args->cache;
    const uint8_t *from = values ? cache->v : cache->k;

    for (int i = 0; i < count; i++) {
        const int j = LKS_MIN(first + i, s->keys - 1);

        s->run[i] = from + s->offsets[j];
        if (dtype == LKS_F32 && cache->scales)
            s->run[i] = decode(s, s->run[i], s->scales[j] + values, s->decoded[i]);
    }
}

LKS_INLINE void score(state *s, lks_dtype dtype, int queries)
{
    lks_dots d = {
        .x = s->rows[0], .x_stride = MAX_HEAD_DIM, .length = s->head_dim, .out_stride = s->stride};

    for (int j = 0; j < s->keys; j += LKS_DOT_COLUMNS) {
        prefetch_tokens(s, s->args->cache.k, j + KEYS_AHEAD, LKS_DOT_COLUMNS);
        take_run(s, dtype, false, j, LKS_DOT_COLUMNS);
        LKS_UNROLL
        for (int c = 0; c < LKS_DOT_COLUMNS; c++)
            d.w[c] = s->run[c];
        d.out = s->weights + j;
        lks_dot_tile(&d, dtype, queries, LKS_DOT_COLUMNS);
    }
}

/* Applies ALiBi, if there is any, to a query's scores. Returns the scale that they still need. */
static float tilt(const state *s, int query)
{
    const lks_attention_args *a = s->args;
    const float nearer = (float)(last_position(s) - s->tile->query[query].position);
    float *scores = s->weights + query * s->stride;

    if (!a->slopes)
        return a->scale;

    const float slope = a->slopes[s->tile->query[query].head];
    for (int j = 0, n = keys_of(s, query); j < n; j++)
        scores[j] = fmaf(slope, s->distances[j] + nearer, a->scale * scores[j]);
    return 1;
}

/* Turns a query's scores into weights, and returns the softmax's denominator. */
static float weigh(const state *s, int query)
{
    const float *sinks = s->args->sinks;
    const float scale = tilt(s, query);
    const int n = keys_of(s, query), padded = LKS_ROUND_UP(n, LKS_LANES);
    float *weights = s->weights + query * s->stride;
    vec sum = vec_all(0);

    for (int j = n; j < padded; j++)
        weights[j] = -INFINITY;

    const float most = LKS_SIMD(largest)(weights, padded);
    for (int j = 0; j < padded; j += LKS_LANES) {
        const vec p = vec_exp((vec_load(weights, LKS_F32, j) - most) * scale);

        vec_store(weights, LKS_F32, j, p);
        sum += p;
    }
    if (!sinks)
        return vec_sum(sum);
    return vec_sum(sum) + vec_exp(vec_all(sinks[s->tile->query[query].head] - most * scale))[0];
}

/* Adds the values in hand, from `begin` up to `end`, to `width` vectors of `queries` rows. */
LKS_INLINE void add_columns(state *s, lks_dtype dtype, int first_query, int queries, int column,
                            int width, int begin, int end)
{
    const float *weights = s->weights + first_query * s->stride;
    vec sums[LKS_TILE_QUERIES][WIDE], p[LKS_TILE_QUERIES];

    LKS_UNROLL
    for (int q = 0; q < queries; q++) {
        LKS_UNROLL
        for (int c = 0; c < width; c++)
            sums[q][c] = vec_load(s->rows[first_query + q], LKS_F32, column + c * LKS_LANES);
    }
    for (int j = begin; j < end; j++) {
        const void *value = s->run[j - begin];

        LKS_UNROLL
        for (int q = 0; q < queries; q++)
            p[q] = vec_all(weights[q * s->stride + j]);
        LKS_UNROLL
        for (int c = 0; c < width; c++) {
            const vec v = vec_load(value, dtype, (int64_t)column + (int64_t)c * LKS_LANES);

            LKS_UNROLL
            for (int q = 0; q < queries; q++)
                sums[q][c] = vec_fma(p[q], v, sums[q][c]);
        }
    }
    LKS_UNROLL
    for (int q = 0; q < queries; q++) {
        LKS_UNROLL
        for (int c = 0; c < width; c++)
            vec_store(s->rows[first_query + q], LKS_F32, column + c * LKS_LANES, sums[q][c]);
    }
}

LKS_INLINE void add_values(state *s, lks_dtype dtype, int first_query, int queries, int begin,
                           int end)
{
    for (int j = begin; j < end; j += VALUE_RUN) {
        const int stop = LKS_MIN(j + VALUE_RUN, end);
        int column = 0;

        prefetch_tokens(s, s->args->cache.v, j + VALUE_RUN, VALUE_RUN);
        take_run(s, dtype, true, j, stop - j);
        for (; column + WIDE * LKS_LANES <= s->head_dim; column += WIDE * LKS_LANES)
            add_columns(s, dtype, first_query, queries, column, WIDE, j, stop);
        if (column < s->head_dim)
            add_columns(s, dtype, first_query, queries, column, NARROW, j, stop);
    }
}

/* `dtype` is that of the keys and values in hand. */
LKS_INLINE void attend(state *s, lks_dtype dtype, int queries)
{
    const lks_attention_args *a = s->args;
    const lks_cpu_tile *tile = s->tile;
    float totals[LKS_TILE_QUERIES];

    for (int q = 0; q < queries; q++) {
        const int64_t from =
            (int64_t)tile->query[q].row * a->q_stride + (int64_t)tile->query[q].head * s->head_dim;

        for (int c = 0; c < s->head_dim; c += LKS_LANES)
            vec_store(s->rows[q], LKS_F32, c, vec_load(a->q, a->batch.dtype, from + c));
    }
    score(s, dtype, queries);
    prefetch_tokens(s, a->cache.v, 0, VALUE_RUN);
    for (int q = 0; q < queries; q++) {
        totals[q] = weigh(s, q);
        memset(s->rows[q], 0, (size_t)s->head_dim * sizeof(float));
    }
    add_values(s, dtype, 0, queries, 0, keys_of(s, 0));
    for (int q = 0; q < queries; q++) {
        const int64_t head =
            (int64_t)tile->query[q].row * a->batch.limits.heads.q_heads + tile->query[q].head;

        add_values(s, dtype, q, 1, keys_of(s, 0), keys_of(s, q));
        for (int c = 0; c < s->head_dim; c += LKS_LANES)
            vec_store(a->out, a->batch.dtype, head * s->head_dim + c,
                      vec_load(s->rows[q], LKS_F32, c) / totals[q]);
    }
}

LKS_INLINE void attend_tile(state *s, lks_dtype dtype)
{
    if (s->tile->n_queries == 1)
        attend(s, dtype, 1);
    else if (s->tile->n_queries == 2)
        attend(s, dtype, 2);
    else
        attend(s, dtype, LKS_TILE_QUERIES);
}

static size_t padded_keys(const lks_cpu_plan *plan)
{
    return LKS_ROUND_UP((size_t)plan->longest, LKS_LANES);
}

static void attend_tiles(const void *context, int64_t first, int64_t end, void *scratch)
{
    const lks_attention_args *a = context;
    const lks_cpu_plan *plan = a->batch.workspace;
    _Alignas(LKS_CACHE_LINE) state s = {.args = a,
                                        .head_dim = a->batch.limits.heads.head_dim,
                                        .offsets = scratch,
                                        .stride = (int64_t)padded_keys(plan)};

    s.element_bytes = a->cache.scales ? 1 : (int)lks_dtype_size(a->batch.dtype);
    s.scales = s.offsets + s.stride;
    s.distances = (float *)(s.scales + s.stride);
    s.weights = s.distances + s.stride;
    for (const lks_cpu_tile *tile = plan->tiles + first; tile < plan->tiles + end; tile++) {
        s.cold = !s.tile || s.tile->seq != tile->seq || s.tile->kv_head != tile->kv_head;
        s.tile = tile;
        locate_keys(&s);
        switch (a->cache.scales ? LKS_F32 : a->batch.dtype) {
        case LKS_F32:
            attend_tile(&s, LKS_F32);
            break;
        case LKS_BF16:
            attend_tile(&s, LKS_BF16);
            break;
        case LKS_F16:
            attend_tile(&s, LKS_F16);
            break;
        }
    }
}

void LKS_SIMD(attention)(lks_cpu *cpu, const lks_attention_args *a)
{
    const lks_cpu_plan *plan = a->batch.workspace;
    const size_t key_bytes = 2 * sizeof(int64_t) + (1 + LKS_TILE_QUERIES) * sizeof(float);

    lks_cpu_run(cpu, &(lks_cpu_job){.run = attend_tiles,
                                    .context = a,
                                    .items = plan->n_tiles,
                                    .work = 2 * plan->pairs * a->batch.limits.heads.head_dim,
                                    .scratch_bytes = padded_keys(plan) * key_bytes});
}
