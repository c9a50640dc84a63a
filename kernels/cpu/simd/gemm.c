/* GEMMs: s[r][c] = x[r] · w[c], over all of k or over each leaf of it.
 *
 * Order: that of dots.h, with lanes counted from the start of k or of the leaf.
 * Work:  an item is a block of rows by a panel of 16 columns. The panel's weights stay in the
 *        first-level cache while the rows go by, and the next panel's are prefetched meanwhile. A
 *        quantised panel is decoded first, and then multiplied as a dense one. */
#include "kernels/cpu/simd/dots.h"
#include "kernels/fp8_input.h"

enum { PANEL = 2 * LKS_LANES, BLOCK_ROWS = 24 * LKS_DOT_ROWS, PREFETCHING_TILES = 4 };

_Static_assert((int)LKS_GATE_RUN == (int)LKS_LANES, "a panel is one run of gates and one of ups");

_Static_assert((int)LKS_STRIP_ROWS == PANEL, "a panel is a strip of a quantised matrix");

typedef float panel_sums[BLOCK_ROWS][PANEL];

typedef struct problem problem;

typedef struct {
    int row, rows, column, columns;
    const void *w;   /* the panel's weights, [columns][k] */
    lks_dtype dtype; /* of those */
    bool prefetches; /* a whole panel follows them in memory */
} block;

struct problem {
    const void *args;
    void (*run)(const problem *p, block b, panel_sums *sums); /* with room for every leaf */
    int rows;
    lks_matrix w;
    lks_dtype dtype;   /* of the activations */
    const int *bounds; /* of the leaves */
    const float *x;
    const float *x_scales; /* [rows][k / 16], for an FP8 input: a leaf's is at its first column */
};

/* One strip of a block: `width` columns from `first` on, for every row. */
LKS_INLINE void sum_strip(const problem *p, lks_dtype dtype, block b, int first, int width,
                          int begin, int end, panel_sums sums)
{
    const int64_t size = (int64_t)lks_dtype_size(dtype), k = p->w.k;
    const char *w = b.w;
    lks_dots d = {.x_stride = k, .length = end - begin, .out_stride = PANEL};

    /* Columns past the last repeat it, and their sums are never stored. */
    LKS_UNROLL
    for (int c = 0; c < width; c++)
        d.w[c] = w + (LKS_MIN(first + c, b.columns - 1) * k + begin) * size;

    /* Whatever the leaves, the strips of this panel prefetch the next one from start to end. The
     * first few tiles of rows share that out, so that memory is busy while they compute. */
    const int tiles = LKS_MIN(LKS_CEIL_DIV(b.rows, LKS_DOT_ROWS), PREFETCHING_TILES);
    const int64_t next = PANEL * k + (int64_t)begin * PANEL + (int64_t)first * d.length;

    d.ahead_step = LKS_CEIL_DIV(width * LKS_LANES * (int)size, tiles);
    for (int r = 0, tile = 0; r < b.rows; r += LKS_DOT_ROWS, tile++) {
        d.ahead = tile < tiles && b.prefetches
                      ? w + next * size + (int64_t)tile * d.ahead_step * (d.length / LKS_LANES)
                      : NULL;
        d.x = p->x + (b.row + r) * k + begin;
        d.out = &sums[r][first];
        if (width > LKS_DOT_COLUMNS || b.rows - r == 1)
            lks_dot_tile(&d, dtype, 1, width);
        else if (b.rows - r == 2)
            lks_dot_tile(&d, dtype, 2, LKS_DOT_COLUMNS);
        else
            lks_dot_tile(&d, dtype, LKS_DOT_ROWS, LKS_DOT_COLUMNS);
    }
}

LKS_INLINE void sum_block_of(const problem *p, lks_dtype dtype, block b, int begin, int end,
                             panel_sums sums)
{
    if (b.rows == 1) { /* Wider strips, so that enough sums are in flight to hide an FMA's delay. */
        for (int first = 0; first < PANEL; first += 2 * LKS_DOT_COLUMNS)
            sum_strip(p, dtype, b, first, 2 * LKS_DOT_COLUMNS, begin, end, sums);
    } else {
        for (int first = 0; first < PANEL; first += LKS_DOT_COLUMNS)
            sum_strip(p, dtype, b, first, LKS_DOT_COLUMNS, begin, end, sums);
    }
}

/* A leaf with an FP8 input. The panel holds the values of the codes, without their scales. */
static void sum_groups(const problem *p, block b, int begin, int end, panel_sums sums)
{
    const lks_matrix *w = &p->w;
    const char *strip = (const char *)w->scales + b.column / PANEL * lks_strip_scale_bytes(w);
    float scales[PANEL];
    panel_sums group;

    memset(sums, 0, (size_t)b.rows * sizeof sums[0]);
    for (int first = begin, last; first < end; first = last) {
        const float *stored =
            (const float *)strip + (size_t)((w->phase + first) / w->group) * PANEL;

        last = LKS_MIN(lks_fp8_block_start(w, first) + LKS_FP8_GROUP, end);
        for (int c = 0; c < PANEL; c++)
            scales[c] = stored[lks_scale_index(c)];
        sum_block_of(p, LKS_F32, b, first, last, group);
        for (int r = 0; r < b.rows; r++) {
            const float s =
                last < end ? 1 : p->x_scales[((int64_t)(b.row + r) * w->k + begin) / 16];

            for (int c = 0; c < PANEL; c += LKS_LANES)
                vec_store(sums[r], LKS_F32, c,
                          s * vec_fma(vec_load(group[r], LKS_F32, c), vec_load(scales, LKS_F32, c),
                                      vec_load(sums[r], LKS_F32, c)));
        }
    }
}

/* The block's sums over the columns of x and w from `begin` up to `end`. */
static void sum_block(const problem *p, block b, int begin, int end, panel_sums sums)
{
    if (begin == end) {
        memset(sums, 0, (size_t)b.rows * sizeof sums[0]);
        return;
    }
    if (p->w.fp8_input) {
        sum_groups(p, b, begin, end, sums);
        return;
    }
    switch (b.dtype) {
    case LKS_F32:
        sum_block_of(p, LKS_F32, b, begin, end, sums);
        break;
    case LKS_BF16:
        sum_block_of(p, LKS_BF16, b, begin, end, sums);
        break;
    case LKS_F16:
        sum_block_of(p, LKS_F16, b, begin, end, sums);
        break;
    }
}

/* One strip as a matrix of its own, with scales of 1. */
static lks_matrix unscaled_strip(const lks_matrix *w, int strip)
{
    static const float ones[PANEL] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};

    return (lks_matrix){w->format, PANEL,
                        w->k,      (const char *)w->data + strip * lks_strip_code_bytes(w),
                        ones,      .group = LKS_WHOLE_ROW};
}

/* `decoded` has room for a panel if the weights are quantised. */
static void find_panel(const problem *p, block *b, float *decoded)
{
    const lks_format_traits traits = lks_traits_of(p->w.format);

    if (!traits.quantised) {
        b->dtype = traits.dtype;
        b->w = (const char *)p->w.data + (size_t)b->column * p->w.k * lks_dtype_size(b->dtype);
        b->prefetches = b->column + 2 * PANEL <= p->w.n;
        return;
    }
    const lks_matrix w = p->w.fp8_input ? unscaled_strip(&p->w, b->column / PANEL) : p->w;

    lks_matrix_decode_strip(&w, p->w.fp8_input ? 0 : b->column / PANEL, decoded);
    for (int64_t i = 0; i < (int64_t)PANEL * p->w.k; i += LKS_LANES)
        vec_store(decoded, LKS_F32, i, vec_round(vec_load(decoded, LKS_F32, i), p->dtype));
    b->dtype = LKS_F32;
    b->w = decoded;
}

static void run_blocks(const void *context, int64_t first, int64_t end, void *scratch)
{
    const problem *p = context;
    const int panels = LKS_CEIL_DIV(p->w.n, PANEL);
    panel_sums *sums = scratch;

    for (int64_t i = first; i < end; i++) {
        const int row = (int)(i / panels) * BLOCK_ROWS, column = (int)(i % panels) * PANEL;
        block b = {.row = row,
                   .rows = LKS_MIN(BLOCK_ROWS, p->rows - row),
                   .column = column,
                   .columns = LKS_MIN(PANEL, p->w.n - column)};

        find_panel(p, &b, (float *)(sums + LKS_LEAVES));
        p->run(p, b, sums);
    }
}

/* Sets p->x, in FP32, and any scales. */
static void take_input(lks_cpu *cpu, problem *p, const void *x)
{
    const int64_t k = p->w.k, count = p->rows * k;

    p->x = x;
    if (p->dtype == LKS_F32 && !p->w.fp8_input)
        return;

    float *wide = lks_scratch_reserve(&cpu->activations, (count + count / 16) * sizeof *wide);
    for (int64_t i = 0; i < count; i += LKS_LANES)
        vec_store(wide, LKS_F32, i, vec_load(x, p->dtype, i));
    for (const int *leaf = p->bounds; p->w.fp8_input && leaf[0] < k; leaf++) {
        for (int64_t at = leaf[0]; at < count; at += k)
            wide[count + at / 16] = lks_cpu_round_to_fp8(wide + at, leaf[1] - leaf[0]);
    }
    p->x = wide;
    p->x_scales = wide + count;
}

static void multiply(lks_cpu *cpu, problem p, const void *x, lks_dtype dtype)
{
    const int64_t count = (int64_t)p.rows * p.w.k;
    const size_t decoded = lks_traits_of(p.w.format).quantised ? (size_t)PANEL * p.w.k : 0;

    if (p.rows == 0 || p.w.n == 0)
        return;
    p.dtype = dtype;
    take_input(cpu, &p, x);
    lks_cpu_run(cpu,
                &(lks_cpu_job){
                    .run = run_blocks,
                    .context = &p,
                    .items = (int64_t)LKS_CEIL_DIV(p.rows, BLOCK_ROWS) * LKS_CEIL_DIV(p.w.n, PANEL),
                    .work = count * p.w.n,
                    .scratch_bytes = LKS_LEAVES * sizeof(panel_sums) + decoded * sizeof(float)});
}

/* u * sigmoid(t) */
LKS_INLINE vec gate(vec u, vec t)
{
    return u / (1 + vec_exp(-t));
}

/* u/2 * (1 + tanh(z)) is u * sigmoid(2z), which loses nothing where tanh nears -1. */
LKS_INLINE vec gelu(vec u)
{
    const float twice_scale = (float)(M_2_SQRTPI * M_SQRT2); /* 2 * sqrt(2 / pi) */

    return gate(u, twice_scale * u * vec_fma(0.044715f * u, u, vec_all(1)));
}

/* x held between the bounds, unless it is not finite. */
LKS_INLINE vec clamp_finite(vec x, float low, float high)
{
    const vec_bits finite = (vec_bits)(x > vec_all(-INFINITY)) & (vec_bits)(x < vec_all(INFINITY));
    const vec held = vec_max(vec_all(low), vec_min(vec_all(high), x));

    return (vec)(((vec_bits)held & finite) | ((vec_bits)x & ~finite));
}

LKS_INLINE vec gegelu(vec u_gate, vec u_up, float limit)
{
    const vec a = clamp_finite(u_gate, -INFINITY, limit);

    return gate(a, 1.702f * a) * (clamp_finite(u_up, -limit, limit) + 1);
}

static void store_row(const lks_gemm_args *a, block b, int64_t row, const float *sums)
{
    const int64_t start = row * a->out_stride;
    vec u[2];

    if (a->epilogue == LKS_EPILOGUE_F32) {
        memcpy((float *)a->out + start + b.column, sums, (size_t)b.columns * sizeof *sums);
        return;
    }
    for (int i = 0, c = 0; i < 2; i++, c += LKS_LANES) {
        u[i] = vec_round(vec_load(sums, LKS_F32, c), a->dtype);
        if (a->epilogue != LKS_EPILOGUE_PLAIN)
            u[i] = vec_add_optional(u[i], a->bias, b.column + c);
        if (a->epilogue == LKS_EPILOGUE_PLAIN || a->epilogue == LKS_EPILOGUE_GELU)
            vec_store(a->out, a->dtype, start + b.column + c,
                      a->epilogue == LKS_EPILOGUE_GELU ? gelu(u[i]) : u[i]);
    }
    if (a->epilogue == LKS_EPILOGUE_SWIGLU)
        vec_store(a->out, a->dtype, start + b.column / 2, gate(u[0], u[0]) * u[1]);
    if (a->epilogue == LKS_EPILOGUE_GEGELU)
        vec_store(a->out, a->dtype, start + b.column / 2, gegelu(u[0], u[1], a->limit));
    if (a->epilogue == LKS_EPILOGUE_GELU_MUL)
        vec_store(a->out, a->dtype, start + b.column / 2, gelu(u[0]) * u[1]);
}

static void gemm_block(const problem *p, block b, panel_sums *sums)
{
    sum_block(p, b, 0, p->w.k, *sums);
    for (int r = 0; r < b.rows; r++)
        store_row(p->args, b, b.row + r, (*sums)[r]);
}

void LKS_SIMD(gemm)(lks_cpu *cpu, const lks_gemm_args *a)
{
    const int bounds[] = {0, a->w.k};

    multiply(cpu, (problem){a, gemm_block, a->rows, .w = a->w, .bounds = bounds}, a->x, a->dtype);
}

/* The root of `count` leaves, a power of two, for 8 columns of one row. */
LKS_INLINE vec join_leaves(panel_sums *sums, int count, int row, int column, lks_dtype dtype)
{
    vec nodes[LKS_LEAVES];

    nodes[0] = vec_round(vec_load(sums[0][row], LKS_F32, column), dtype);
    for (int i = 1; i < count; i++)
        nodes[i] = vec_round(vec_load(sums[i][row], LKS_F32, column), dtype);
    for (int gap = 1; gap < count; gap *= 2) {
        for (int i = 0; i + gap < count; i += 2 * gap)
            nodes[i] = vec_round(nodes[i] + nodes[i + gap], dtype);
    }
    return nodes[0];
}

static int most_leaves(const lks_row_parallel_gemm_args *a)
{
    return a->leaves_apart ? 1 : LKS_LEAVES;
}

static void leaves_block(const problem *p, block b, panel_sums *sums)
{
    const lks_row_parallel_gemm_args *a = p->args;

    for (int first = 0, count; first < a->n_leaves; first += count) {
        count =
            lks_subtree_leaves(a->first_leaf + first, a->first_leaf + a->n_leaves, most_leaves(a));
        for (int i = 0; i < count; i++)
            sum_block(p, b, a->bounds[first + i], a->bounds[first + i + 1], sums[i]);
        for (int r = 0; r < b.rows; r++) {
            const int64_t start = ((int64_t)first * a->rows + b.row + r) * a->w.n + b.column;

            for (int c = 0; c < PANEL; c += LKS_LANES)
                vec_store(a->out, a->dtype, start + c, join_leaves(sums, count, r, c, a->dtype));
        }
    }
}

unsigned LKS_SIMD(row_parallel_gemm)(lks_cpu *cpu, const lks_row_parallel_gemm_args *a)
{
    multiply(cpu, (problem){a, leaves_block, a->rows, .w = a->w, .bounds = a->bounds}, a->x,
             a->dtype);
    return lks_subtree_mask(a->first_leaf, a->first_leaf + a->n_leaves, most_leaves(a));
}
