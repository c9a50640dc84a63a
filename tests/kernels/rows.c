/* combine, add_norm, rope_append and soft_cap. */
#include "tests/kernels/tests.h"

static void random_parts(matrix *parts, unsigned mask, lks_dtype dtype, int rows, int columns)
{
    for (int i = 0; i < LKS_LEAVES; i++)
        parts[i] = mask >> i & 1 ? random_matrix(dtype, rows, columns, 1) : (matrix){0};
}

static lks_partials upload_parts(lks_device *dev, const matrix *parts)
{
    lks_partials out;

    for (int i = 0; i < LKS_LEAVES; i++)
        out.at[i] = upload(dev, parts[i]);
    return out;
}

static void check_combine(lks_dtype dtype, unsigned mask, int count)
{
    lks_device *dev = rig.subject;
    const matrix want = poisoned(dtype, 1, count);
    matrix parts[LKS_LEAVES];

    random_parts(parts, mask, dtype, 1, count);

    lks_combine_args a = {dtype, count, upload_parts(dev, parts), upload(dev, want)};
    for (int i = 0; i < count; i++)
        set(want, 0, i, reference_root(parts, 0, i));
    dev->k->combine(dev, &a);
    expect_same("the root", download(dev, a.out, want), want);
    a.out = (void *)a.parts.at[__builtin_ctz(mask)];
    dev->k->combine(dev, &a);
    expect_same("in place", download(dev, a.out, want), want);
}

void test_combine(void **state)
{
    static const struct {
        const char *name;
        unsigned mask;
        int count;
    } cases[] = {
        {"eight leaves", 0xff, 70000}, {"the root alone", 0x01, 16},
        {"two halves", 0x11, 4112},    {"three ranks' subtrees", 0x75, 1040},
        {"the upper half", 0xd0, 272}, {"a pair", 0x0c, 48},
        {"the last leaf", 0x80, 32},   {"nothing", 0x11, 0},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        for (lks_dtype dtype = LKS_F32; dtype <= LKS_F16; dtype++) {
            if (supported(dtype) &&
                begin_case(SMALL, "combine: %s, %s", cases[i].name, lks_dtype_name(dtype)))
                check_combine(dtype, cases[i].mask, cases[i].count);
        }
    }
    end_cases();
}

enum { BIAS = 1, NORM_BIAS = 2, FIRST = 4, TABLE = 8, OFF_CENTRE = 16, SCALED = 32, POSITIONS = 7 };
enum { ALONE = 64, BRANCH = 128, SIBLING = 256, SCALAR = 512, EXTRA = 1024 };

typedef struct {
    const char *name;
    lks_norm norm;
    int rows, hidden;
    unsigned mask, options;
} norm_case;

typedef struct {
    const norm_case *c;
    matrix parts[LKS_LEAVES], bias, norm_weight, norm_bias, table, residual;
    matrix branch_weight, inner_weight, sibling, scalar, extra_weights[LKS_EXTRA_NORMS];
    int32_t *positions;
} norm_inputs;

typedef struct {
    matrix residual, gathered, out, extra[LKS_EXTRA_NORMS];
} norm_outputs;

#define NORM_EPS 1e-2f /* large enough to matter */
#define FIRST_SCALE 10.0f

static norm_outputs run_norm(lks_device *dev, const norm_inputs *in, int rows,
                             const int32_t *gather)
{
    const matrix blank = poisoned(in->parts[0].dtype, rows, in->c->hidden);
    const matrix blank_residual = poisoned(LKS_F32, rows, in->c->hidden);
    lks_add_norm_args a = {
        .dtype = blank.dtype,
        .norm = in->c->norm,
        .rows = rows,
        .hidden = in->c->hidden,
        .eps = NORM_EPS,
        .first = in->c->options & FIRST,
        .parts = upload_parts(dev, in->parts),
        .bias = upload(dev, in->bias),
        .norm_weight = upload(dev, in->norm_weight),
        .norm_bias = upload(dev, in->norm_bias),
        .position_table = upload(dev, in->table),
        .positions = UPLOAD(dev, in->positions, in->c->rows),
        .gather = UPLOAD(dev, gather, rows),
        .residual = in->c->options & ALONE ? NULL : upload(dev, in->residual),
        .gathered = upload(dev, blank_residual),
        .out = upload(dev, blank),
        .first_scale = in->c->options & SCALED ? FIRST_SCALE : 0,
        .branch_norm = {.weight = upload(dev, in->branch_weight),
                        .inner_weight = upload(dev, in->inner_weight),
                        .sibling = upload(dev, in->sibling),
                        .layer_scalar = upload(dev, in->scalar)},
    };
    const int extras = in->c->options & EXTRA ? LKS_EXTRA_NORMS : 0;

    for (int i = 0; i < extras; i++)
        a.branch_norm.extra[i] =
            (lks_extra_norm){upload(dev, in->extra_weights[i]), upload(dev, blank)};
    dev->k->add_norm(dev, &a);

    norm_outputs got = {.residual =
                            a.residual ? download(dev, a.residual, in->residual) : in->residual,
                        .gathered = download(dev, a.gathered, blank_residual),
                        .out = download(dev, a.out, blank)};
    for (int i = 0; i < extras; i++)
        got.extra[i] = download(dev, a.branch_norm.extra[i].out, blank);
    return got;
}

static void reference_rms_norm(double *x, matrix weight)
{
    double squares = 0;

    for (int j = 0; j < weight.columns; j++)
        squares += x[j] * x[j] / (double)weight.columns;
    for (int j = 0; j < weight.columns; j++)
        x[j] *= get(weight, 0, j) / sqrt(squares + NORM_EPS);
}

static const double *reference_branch(const norm_inputs *in, int t)
{
    const float scale = in->c->options & FIRST && in->c->options & SCALED ? FIRST_SCALE : 1;
    double *b = host_alloc((size_t)in->c->hidden, sizeof *b);

    for (int j = 0; j < in->c->hidden; j++)
        b[j] = (float)((float)reference_root(in->parts, t, j) * scale +
                       (in->bias.data ? get(in->bias, 0, j) : 0));
    if (in->sibling.data)
        reference_rms_norm(b, in->inner_weight);
    for (int j = 0; in->sibling.data && j < in->c->hidden; j++)
        b[j] += get(in->sibling, t, j);
    if (in->branch_weight.data)
        reference_rms_norm(b, in->branch_weight);
    return b;
}

static void reference_norm_row(const norm_inputs *in, int t, norm_outputs want)
{
    const int n = in->c->hidden;
    const double *branch = reference_branch(in, t),
                 scalar = in->scalar.data ? get(in->scalar, 0, 0) : 1;
    double mean = 0, variance = 0;

    for (int j = 0; j < n; j++) {
        const double old = in->table.data           ? get(in->table, in->positions[t], j)
                           : in->c->options & FIRST ? 0
                                                    : get(in->residual, t, j);

        set(want.residual, t, j, (old + branch[j]) * scalar);
        mean += in->c->norm == LKS_NORM_LAYER ? get(want.residual, t, j) / n : 0;
    }
    for (int j = 0; j < n; j++)
        variance += pow(get(want.residual, t, j) - mean, 2) / n;
    for (int j = 0; j < n; j++) {
        const double normed = (get(want.residual, t, j) - mean) / sqrt(variance + NORM_EPS);

        set(want.out, t, j,
            normed * get(in->norm_weight, 0, j) +
                (in->norm_bias.data ? get(in->norm_bias, 0, j) : 0));
        for (int i = 0; in->c->options & EXTRA && i < LKS_EXTRA_NORMS; i++)
            set(want.extra[i], t, j, normed * get(in->extra_weights[i], 0, j));
    }
}

static norm_outputs expected_norm(const norm_inputs *in)
{
    if (rig.cpu)
        return run_norm(rig.cpu, in, in->c->rows, NULL);

    norm_outputs want = {.residual = poisoned(LKS_F32, in->c->rows, in->c->hidden),
                         .out = poisoned(in->parts[0].dtype, in->c->rows, in->c->hidden)};
    for (int i = 0; i < LKS_EXTRA_NORMS; i++)
        want.extra[i] = converted(want.out, want.out.dtype);
    for (int t = 0; t < in->c->rows; t++)
        reference_norm_row(in, t, want);
    return want;
}

static norm_inputs make_norm_inputs(const norm_case *c, lks_dtype dtype)
{
    norm_inputs in = {
        .c = c,
        .norm_weight = random_matrix(LKS_F32, 1, c->hidden, 2),
        .residual = c->options & FIRST ? poisoned(LKS_F32, c->rows, c->hidden)
                                       : random_matrix(LKS_F32, c->rows, c->hidden, 2),
        .positions = host_alloc((size_t)c->rows, sizeof(int32_t)),
    };

    random_parts(in.parts, c->mask, dtype, c->rows, c->hidden);
    if (c->options & BIAS)
        in.bias = random_matrix(LKS_F32, 1, c->hidden, 1);
    if (c->options & NORM_BIAS)
        in.norm_bias = random_matrix(LKS_F32, 1, c->hidden, 1);
    if (c->options & BRANCH)
        in.branch_weight = random_matrix(LKS_F32, 1, c->hidden, 2);
    if (c->options & SIBLING) {
        in.inner_weight = random_matrix(LKS_F32, 1, c->hidden, 2);
        in.sibling = random_matrix(dtype, c->rows, c->hidden, 1);
    }
    if (c->options & SCALAR)
        in.scalar = random_matrix(LKS_F32, 1, 1, 1);
    for (int i = 0; c->options & EXTRA && i < LKS_EXTRA_NORMS; i++)
        in.extra_weights[i] = random_matrix(LKS_F32, 1, c->hidden, 2);
    if (c->options & TABLE)
        in.table = random_matrix(LKS_F32, POSITIONS, c->hidden, 1);
    for (int t = 0; t < c->rows; t++) {
        in.positions[t] = random_below(POSITIONS);
        for (int j = 0; j < c->hidden && c->options & OFF_CENTRE; j++)
            set(in.residual, t, j, get(in.residual, t, j) + 100);
    }
    return in;
}

static matrix pick_rows(matrix from, const int32_t *which, int rows)
{
    const matrix picked = poisoned(from.dtype, rows, from.columns);

    for (int i = 0; i < rows; i++)
        memcpy(address(picked, i, 0), address(from, which[i], 0), bytes_of(picked) / rows);
    return picked;
}

static void check_norm(const norm_case *c, lks_dtype dtype)
{
    const norm_inputs in = make_norm_inputs(c, dtype);
    const norm_outputs got = run_norm(rig.subject, &in, c->rows, NULL), want = expected_norm(&in);
    const int32_t *gather = random_order(c->rows);
    const tolerance close = {2 * epsilon(dtype), c->options & OFF_CENTRE ? 2e-4 : 1e-5};

    if (!(c->options & ALONE))
        expect_close("the residual", got.residual, want.residual,
                     c->options & BRANCH ? (tolerance){1e-6, 1e-5} : (tolerance){0});
    expect_close("the output", got.out, want.out, close);
    for (int i = 0; c->options & EXTRA && i < LKS_EXTRA_NORMS; i++)
        expect_close("an extra output", got.extra[i], want.extra[i], close);
    expect_same("the twin", run_norm(rig.twin, &in, c->rows, NULL).out, got.out);
    for (int rows = 0; rows <= c->rows; rows = 3 * rows + 1) {
        const norm_outputs some = run_norm(rig.subject, &in, rows, gather);

        expect_same(label("%d gathered rows", rows), some.out, pick_rows(got.out, gather, rows));
        if (!(c->options & ALONE))
            expect_same("their residual", some.gathered, pick_rows(got.residual, gather, rows));
        expect_same("the residual after gathering", some.residual, in.residual);
    }
}

void test_add_norm(void **state)
{
    static const norm_case cases[] = {
        {"the least", LKS_NORM_RMS, 1, 16, 0x01, 0},
        {"rms", LKS_NORM_RMS, 300, 576, 0x11, 0},
        {"rms of eight leaves", LKS_NORM_RMS, 13, 4096, 0xff, BIAS},
        {"layer", LKS_NORM_LAYER, 41, 784, 0x75, BIAS | NORM_BIAS},
        {"layer far from zero", LKS_NORM_LAYER, 4, 768, 0x01, NORM_BIAS | OFF_CENTRE},
        {"first", LKS_NORM_RMS, 5, 2064, 0x55, FIRST},
        {"first with positions", LKS_NORM_LAYER, 14, 80, 0x11, FIRST | TABLE | NORM_BIAS},
        {"first and scaled", LKS_NORM_LAYER, 5, 528, 0x11, FIRST | SCALED | NORM_BIAS},
        {"a scale that is not for the first", LKS_NORM_RMS, 3, 64, 0x01, SCALED},
        {"past 8192", LKS_NORM_RMS, 2, 8208, 0x11, 0},
        {"the widest", LKS_NORM_LAYER, 4, LKS_MAX_HIDDEN, 0xff, BIAS | NORM_BIAS},
        {"a norm alone", LKS_NORM_RMS, 5, 272, 0x11, FIRST | ALONE},
        {"a normed branch", LKS_NORM_RMS, 140, 144, 0x11, BRANCH | BIAS},
        {"a normed branch and a scalar", LKS_NORM_RMS, 4, 5376, 0xff, BRANCH | SCALAR},
        {"three outputs", LKS_NORM_RMS, 5, 2816, 0x75, BRANCH | EXTRA},
        {"two normed branches past 8192", LKS_NORM_RMS, 4, 8208, 0x11,
         BRANCH | SIBLING | SCALAR | EXTRA},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        for (lks_dtype dtype = LKS_F32; dtype <= LKS_F16; dtype++) {
            if (supported(dtype) &&
                begin_case(SMALL, "add_norm: %s, %d x %d, %s", cases[i].name, cases[i].rows,
                           cases[i].hidden, lks_dtype_name(dtype)))
                check_norm(&cases[i], dtype);
        }
    }
    end_cases();
}

enum {
    QK_NORM = 2,
    HALVES = 4,
    V_NORM = 8,
    V_IS_K = 16,
    Q_SCALES = 32,
    GAP = 64
}; /* beside BIAS */

typedef struct {
    const char *name;
    int rows;
    lks_heads heads;
    int rotary_dim;
    unsigned options;
    int far_bits; /* also try pages past 2^far_bits elements */
} rope_case;

typedef struct {
    const rope_case *c;
    matrix qkv, rope, bias, q_norm, k_norm, q_scales;
    matrix cache; /* a row is a page: its keys, its values and a gap */
    int32_t *positions, *slots;
} rope_inputs;

typedef struct {
    matrix q, cache;
} rope_outputs;

static int64_t value_offset(lks_heads heads)
{
    return (int64_t)heads.kv_heads * heads.page_size * heads.head_dim;
}

static rope_outputs run_rope(lks_device *dev, const rope_inputs *in, int64_t first_page)
{
    const lks_heads heads = in->c->heads;
    const int rows = in->c->rows;
    const int64_t size = (int64_t)lks_dtype_size(in->qkv.dtype);
    char *cache = upload_at(dev, in->cache, first_page * in->cache.columns);
    int32_t *slots = host_alloc((size_t)rows, sizeof *slots);

    if (!cache)
        return (rope_outputs){0};
    for (int t = 0; t < rows; t++)
        slots[t] = in->slots[t] < 0 ? -1 : (int32_t)(in->slots[t] + first_page * heads.page_size);

    const lks_rope_args a = {
        .dtype = in->qkv.dtype,
        .rows = rows,
        .heads = heads,
        .rotary_dim = in->c->rotary_dim,
        .rope = in->c->rotary_dim ? upload(dev, in->rope) : NULL,
        .bias = upload(dev, in->bias),
        .positions = UPLOAD(dev, in->positions, rows),
        .kv_slots = UPLOAD(dev, slots, rows),
        .qkv = upload(dev, in->qkv),
        .cache = {cache, cache + value_offset(heads) * size, .page_stride = in->cache.columns},
        .q_norm = upload(dev, in->q_norm),
        .k_norm = upload(dev, in->k_norm),
        .eps = NORM_EPS,
        .stride = in->c->options & GAP ? (int)in->qkv.columns : 0,
        .pairs_halves = in->c->options & HALVES,
        .v_norm = in->c->options & V_NORM,
        .v_is_k = in->c->options & V_IS_K,
        .q_scales = upload(dev, in->q_scales),
    };
    dev->k->rope_append(dev, &a);
    return (rope_outputs){
        slice(download(dev, a.qkv, in->qkv), 0, rows, 0, (int64_t)heads.q_heads * heads.head_dim),
        download(dev, cache + first_page * in->cache.columns * size, in->cache)};
}

static double biased_input(const rope_inputs *in, int t, int head, int i)
{
    const int column = head * in->c->heads.head_dim + i;

    return get(in->qkv, t, column) + (in->bias.data ? get(in->bias, 0, column) : 0);
}

static double head_rms(const rope_inputs *in, int t, int head)
{
    const int size = in->c->heads.head_dim;
    double squares = 0;

    for (int c = 0; c < size; c++)
        squares += pow(biased_input(in, t, head, c), 2);
    return sqrt(squares / size + NORM_EPS);
}

static double rope_input(const rope_inputs *in, int t, int head, int i)
{
    if (!in->q_norm.data)
        return biased_input(in, t, head, i);
    return biased_input(in, t, head, i) / head_rms(in, t, head) *
           get(head < in->c->heads.q_heads ? in->q_norm : in->k_norm, 0, i);
}

static double value_of(const rope_inputs *in, int t, int kv_head, int i)
{
    const lks_heads h = in->c->heads;
    const int head = h.q_heads + (in->c->options & V_IS_K ? 0 : h.kv_heads) + kv_head;

    return biased_input(in, t, head, i) / (in->c->options & V_NORM ? head_rms(in, t, head) : 1);
}

static double rotated(const rope_inputs *in, int t, int head, int i)
{
    const int pairs = in->c->rotary_dim / 2;
    const int gap = in->c->options & HALVES ? in->c->heads.head_dim / 2 : pairs;

    if (i >= 2 * gap || i % gap >= pairs)
        return rope_input(in, t, head, i);

    const double cosine = get(in->rope, in->positions[t], i % gap);
    const double sine = get(in->rope, in->positions[t], pairs + i % gap);
    return rope_input(in, t, head, i) * cosine +
           (i < gap ? -rope_input(in, t, head, i + gap) : rope_input(in, t, head, i - gap)) * sine;
}

static rope_outputs expected_rope(const rope_inputs *in)
{
    const lks_heads h = in->c->heads;

    if (rig.cpu)
        return run_rope(rig.cpu, in, 0);

    const rope_outputs want = {slice(in->qkv, 0, in->c->rows, 0, (int64_t)h.q_heads * h.head_dim),
                               converted(in->cache, in->cache.dtype)};
    for (int t = 0; t < in->c->rows; t++) {
        const int page = in->slots[t] / h.page_size, e = in->slots[t] % h.page_size;
        const double q_scale = in->q_scales.data ? get(in->q_scales, 0, in->positions[t]) : 1;

        for (int i = 0; i < h.head_dim && in->slots[t] >= 0; i++) {
            for (int q = 0; q < h.q_heads; q++)
                set(want.q, t, q * h.head_dim + i, rotated(in, t, q, i) * q_scale);
            for (int kv = 0; kv < h.kv_heads; kv++) {
                const int at = (kv * h.page_size + e) * h.head_dim + i;

                set(want.cache, page, at, rotated(in, t, h.q_heads + kv, i));
                set(want.cache, page, value_offset(h) + at, value_of(in, t, kv, i));
            }
        }
    }
    return want;
}

static void check_rope(const rope_case *c, lks_dtype dtype)
{
    const int heads = c->heads.q_heads + (c->options & V_IS_K ? 1 : 2) * c->heads.kv_heads;
    const int width = heads * c->heads.head_dim + (c->options & GAP ? 24 : 0);
    const int pages = c->rows / c->heads.page_size + 2;
    const tolerance close = {2 * epsilon(dtype), 1e-6};
    const rope_inputs in = {
        .c = c,
        .qkv = random_matrix(dtype, c->rows, width, 1),
        .rope = random_matrix(LKS_F32, c->rows, c->rotary_dim, 1),
        .bias = c->options & BIAS ? random_matrix(LKS_F32, 1, width, 1) : (matrix){0},
        .q_norm =
            c->options & QK_NORM ? random_matrix(LKS_F32, 1, c->heads.head_dim, 1) : (matrix){0},
        .k_norm =
            c->options & QK_NORM ? random_matrix(LKS_F32, 1, c->heads.head_dim, 1) : (matrix){0},
        .q_scales = c->options & Q_SCALES ? random_matrix(LKS_F32, 1, c->rows, 1) : (matrix){0},
        .cache = poisoned(dtype, pages, 2 * value_offset(c->heads) + 8),
        .positions = random_order(c->rows),
        .slots = random_order(pages * c->heads.page_size),
    };

    for (int t = 2; t < c->rows; t += 5)
        in.slots[t] = -1;

    const rope_outputs got = run_rope(rig.subject, &in, 0), want = expected_rope(&in);
    const rope_outputs twin = run_rope(rig.twin, &in, 0);
    expect_close("q", got.q, want.q, close);
    expect_close("the cache", got.cache, want.cache, close);
    expect_same("the twin's q", twin.q, got.q);
    expect_same("the twin's cache", twin.cache, got.cache);
    if (c->far_bits && dtype == LKS_BF16 && rig.size > SMALL) {
        const rope_outputs far =
            run_rope(rig.subject, &in, (1LL << c->far_bits) / in.cache.columns);

        if (far.cache.data)
            expect_same("far pages", far.cache, got.cache);
    }
}

void test_rope(void **state)
{
    static const rope_case cases[] = {
        {"one row", 1, {1, 1, 1, 0, 64, 16}, 64, 0, 0},
        {"grouped", 70, {9, 3, 3, 0, 64, 16}, 64, 0, 31},
        {"Llama's heads", 19, {32, 8, 4, 0, 128, 16}, 128, BIAS, 32},
        {"no rotation", 23, {3, 3, 1, 0, 64, 256}, 0, BIAS, 0},
        {"part of a head of 80", 11, {2, 2, 1, 0, 80, 1}, 32, BIAS, 0},
        {"a head of 80", 11, {2, 1, 2, 0, 80, 4}, 80, 0, 0},
        {"a head of 96", 11, {3, 2, 4, 3, 96, 2}, 96, 0, 0},
        {"a head of 256", 11, {2, 1, 2, 0, 256, 16}, 256, BIAS, 0},
        {"QK norm", 9, {4, 2, 2, 0, 128, 16}, 128, QK_NORM, 0},
        {"QK norm of small heads", 9, {5, 1, 5, 0, 64, 4}, 64, QK_NORM, 0},
        {"QK norm after a bias, part of a head of 80",
         6,
         {2, 2, 1, 0, 80, 1},
         32,
         QK_NORM | BIAS,
         0},
        {"QK norm of a head of 96, no rotation", 6, {3, 1, 3, 0, 96, 2}, 0, QK_NORM, 0},
        {"QK norm of a head of 256", 4, {1, 1, 1, 0, 256, 16}, 256, QK_NORM | BIAS, 0},
        {"V's norm", 4, {3, 3, 1, 0, 256, 16}, 256, QK_NORM | V_NORM | BIAS, 0},
        {"Gemma 4's global heads",
         3,
         {3, 2, 2, 1, 512, 2},
         128,
         QK_NORM | V_NORM | V_IS_K | HALVES,
         0},
        {"the halves of a head of 96", 4, {2, 1, 2, 0, 96, 4}, 32, HALVES | V_IS_K | BIAS, 0},
        {"scaled queries in wider rows", 9, {4, 2, 2, 0, 128, 16}, 64, Q_SCALES | GAP, 0},
        {"no heads", 3, {0, 0, 1, 0, 64, 16}, 64, 0, 0},
        {"no rows", 0, {2, 1, 2, 0, 64, 16}, 64, 0, 0},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        for (lks_dtype dtype = LKS_F32; dtype <= LKS_F16; dtype++) {
            if (supported(dtype) &&
                begin_case(SMALL, "rope: %s, %s", cases[i].name, lks_dtype_name(dtype)))
                check_rope(&cases[i], dtype);
        }
    }
    end_cases();
}

static matrix run_soft_cap(lks_device *dev, matrix x, int columns, float cap)
{
    const lks_soft_cap_args a = {(int)x.rows, columns, x.columns, cap, upload(dev, x)};

    dev->k->soft_cap(dev, &a);
    return download(dev, a.x, x);
}

static void check_soft_cap(int rows, int columns)
{
    const float cap = 30;
    const matrix x = random_matrix(LKS_F32, rows, columns + 3, 2 * cap);

    if (rows > 1) {
        set(x, 0, 0, INFINITY);
        set(x, 1, 0, -1e30);
    }

    const matrix want = converted(x, LKS_F32), got = run_soft_cap(rig.subject, x, columns, cap);
    for (int t = 0; t < rows; t++) {
        for (int j = 0; j < columns; j++)
            set(want, t, j, cap * tanh(get(x, t, j) / cap));
    }
    expect_close("the logits", got, want, (tolerance){0, 1e-5});
    expect_same("the twin", run_soft_cap(rig.twin, x, columns, cap), got);
    if (rows) { /* The sampler must still see that the model failed. */
        set(x, 0, 0, NAN);
        assert_true(isnan(get(run_soft_cap(rig.subject, x, columns, cap), 0, 0)));
    }
}

void test_soft_cap(void **state)
{
    static const int shapes[][2] = {{1, 1}, {3, 77}, {2, 4101}, {0, 8}};

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(shapes); i++) {
        if (begin_case(SMALL, "soft_cap: %d x %d", shapes[i][0], shapes[i][1]))
            check_soft_cap(shapes[i][0], shapes[i][1]);
    }
    end_cases();
}
