/* GEMMs of quantised weights. Each must give the bits of the same weights decoded beforehand, which
 * this file does for itself, from each format's definition. With an FP8 input, each must be
 * close to a float64 product of the rounded x. */
#include "kernels/fp8_input.h"
#include "tests/kernels/tests.h"

typedef struct {
    const char *name;
    case_size size;
    lks_epilogue epilogue;
    int rows, n, k;
    int group, phase;
    int unit; /* of the leaves of a row-parallel GEMM; 0 for a column-parallel one */
} quantised_case;

typedef struct {
    const char *name;
    lks_matrix_format format;
    lks_scale_class scale_class;
} format_case;

/* The OCP's Microscaling Formats, version 1.0, section 5.3. */
static float value_of(lks_matrix_format format, int code)
{
    static const float e2m1[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    const int exponent = code >> 3 & 15;
    const float fraction = (float)(code & 7) / 8;

    if (format == LKS_MATRIX_E2M1 || format == LKS_MATRIX_MXFP4)
        return code & 8 ? -e2m1[code & 7] : e2m1[code & 7];
    if (format == LKS_MATRIX_E4M3)
        return (code & 128 ? -1.0f : 1.0f) *
               (exponent ? ldexpf(1 + fraction, exponent - 7) : ldexpf(fraction, -6));
    return (float)code;
}

static uint8_t random_code(lks_matrix_format format)
{
    const int code = random_below(1 << lks_traits_of(format).bits);

    return (uint8_t)(format == LKS_MATRIX_E4M3 && (code & 127) == 127 ? code - 1 : code);
}

/* Some are negative, and some so small that float16 has only subnormals for their weights. */
static float random_scale(const lks_matrix *m, lks_dtype dtype)
{
    const float largest =
        m->format == LKS_MATRIX_E4M3 ? 448 : (float)(1 << lks_traits_of(m->format).bits);
    const float scale =
        random_float() * (random_below(50) ? 8 : 1e-3f) / largest / sqrtf((float)m->k);

    if (m->format == LKS_MATRIX_MXFP4 && !random_below(1000)) /* Those over 1 take another path. */
        return ldexpf(1, random_below(4));
    if (m->format == LKS_MATRIX_MXFP4) /* with E8M0's least too */
        return ldexpf(1, random_below(50) && scale != 0 ? ilogbf(scale) : random_below(3) - 127);
    if (m->scale_class == LKS_SCALES_SYMMETRIC && !random_below(100)) /* the ends of its range */
        return (float)round_to(dtype, random_below(2) ? 0x1.fep-2 : 0x1p-133);
    return m->scale_class == LKS_SCALES_ANY ? scale : (float)round_to(dtype, scale);
}

static void make_strip(const lks_matrix *m, int strip, matrix decoded)
{
    const size_t groups = lks_matrix_groups(m), mark = memory_mark();
    uint8_t *codes = host_alloc(LKS_STRIP_ROWS, m->k), *zeros = host_alloc(LKS_STRIP_ROWS, groups);
    float *scales = host_alloc(LKS_STRIP_ROWS * groups, sizeof *scales);

    for (size_t i = 0; i < LKS_STRIP_ROWS * groups; i++) {
        scales[i] = random_scale(m, decoded.dtype);
        zeros[i] = lks_traits_of(m->format).has_zeros ? random_code(m->format) : 0;
        if (m->scale_class == LKS_SCALES_SYMMETRIC && scales[i] != 0)
            zeros[i] = 8;
    }
    for (int r = 0; r < LKS_STRIP_ROWS && strip * LKS_STRIP_ROWS + r < m->n; r++) {
        for (int c = 0; c < m->k; c++) {
            const size_t at = r * groups + (m->phase + c) / m->group;
            const uint8_t code = codes[r * m->k + c] = random_code(m->format);

            set(decoded, strip * LKS_STRIP_ROWS + r, c,
                (value_of(m->format, code) - (float)zeros[at]) * scales[at]);
        }
    }
    lks_matrix_pack_strip(m, (lks_strip){codes, scales, zeros},
                          (char *)m->data + strip * lks_strip_code_bytes(m),
                          (char *)m->scales + strip * lks_strip_scale_bytes(m));
    release_since(mark);
}

lks_matrix random_quantised(lks_device *dev, lks_matrix m, matrix decoded)
{
    const int strips = LKS_CEIL_DIV(m.n, LKS_STRIP_ROWS);

    m.data = host_alloc(strips, lks_strip_code_bytes(&m));
    m.scales = host_alloc(strips, lks_strip_scale_bytes(&m));
    for (int strip = 0; strip < strips; strip++)
        make_strip(&m, strip, decoded);
    m.data = upload_bytes(dev, m.data, strips * lks_strip_code_bytes(&m));
    m.scales = upload_bytes(dev, m.scales, strips * lks_strip_scale_bytes(&m));
    return m;
}

/* All NaNs. */
static void *fp8_scratch(matrix x)
{
    const size_t bytes = lks_fp8_input_bytes((int)x.rows, (int)x.columns);

    return upload_bytes(rig.subject, memset(host_alloc(bytes, 1), 0xff, bytes), bytes);
}

static matrix run_column_parallel(const quantised_case *c, matrix x, lks_matrix w, bool tune)
{
    lks_device *dev = rig.subject;
    const int stride = LKS_ROUND_UP(c->n, 8);
    const matrix blank =
        poisoned(c->epilogue == LKS_EPILOGUE_F32 ? LKS_F32 : x.dtype, x.rows, stride);
    lks_gemm_args a = {.dtype = x.dtype,
                       .epilogue = c->epilogue,
                       .rows = (int)x.rows,
                       .w = w,
                       .out_stride = stride,
                       .scratch = upload(dev, poisoned(x.dtype, x.rows, stride)),
                       .fp8_scratch = w.fp8_input ? fp8_scratch(x) : NULL};

    if (tune) {
        a.x = upload(dev, x);
        a.out = upload(dev, blank);
        dev->k->tune_gemm(dev, &a);
    }
    a.x = upload(dev, x);
    a.out = upload(dev, blank);
    dev->k->gemm(dev, &a);
    return download(dev, a.out, blank);
}

static matrix run_row_parallel(const quantised_case *c, matrix x, lks_matrix w, bool tune)
{
    lks_device *dev = rig.subject;
    const matrix root = poisoned(x.dtype, x.rows, c->n);
    lks_row_parallel_gemm_args a = {.dtype = x.dtype,
                                    .rows = (int)x.rows,
                                    .n_leaves = LKS_LEAVES,
                                    .x = upload(dev, x),
                                    .w = w,
                                    .out =
                                        upload(dev, poisoned(x.dtype, LKS_LEAVES * x.rows, c->n)),
                                    .fp8_scratch = w.fp8_input ? fp8_scratch(x) : NULL};
    lks_combine_args combine = {.dtype = x.dtype, .count = x.rows * c->n, .out = upload(dev, root)};

    for (int i = 0; i <= LKS_LEAVES; i++)
        a.bounds[i] = lks_leaf_start(i, c->k / c->unit) * c->unit;
    if (tune) {
        dev->k->tune_row_parallel_gemm(dev, &a);
        a.x = upload(dev, x);
    }

    const unsigned mask = dev->k->row_parallel_gemm(dev, &a);
    for (int i = 0; i < LKS_LEAVES; i++)
        combine.parts.at[i] = mask >> i & 1 ? (char *)a.out + i * bytes_of(root) : NULL;
    dev->k->combine(dev, &combine);
    return download(dev, combine.out, root);
}

static matrix run(const quantised_case *c, matrix x, lks_matrix w, bool tune)
{
    return (c->unit ? run_row_parallel : run_column_parallel)(c, x, w, tune);
}

static void expect_in_any_batch(const quantised_case *c, matrix x, lks_matrix w, matrix want)
{
    static const int batches[] = {1, 9, 17, 33, 64, 130};

    for (size_t i = 0; i < LKS_COUNT(batches) && batches[i] < c->rows; i++)
        expect_same(label("%d rows", batches[i]),
                    run(c, slice(x, 0, batches[i], 0, c->k), w, false),
                    slice(want, 0, batches[i], 0, want.columns));
    expect_same("all rows", run(c, x, w, false), want);
    expect_same("all rows, tuned", run(c, x, w, true), want);
}

static lks_matrix shape_of(const quantised_case *c, lks_matrix_format format)
{
    return (lks_matrix){format, c->n, c->k, .group = c->group, .phase = c->phase};
}

static void check_quantised(const quantised_case *c, const format_case *f, lks_dtype dtype)
{
    const matrix x = random_matrix(dtype, c->rows, c->k, 1), decoded = poisoned(dtype, c->n, c->k);
    lks_matrix w = shape_of(c, f->format);

    w.scale_class = f->scale_class;
    w = random_quantised(rig.subject, w, decoded);
    expect_in_any_batch(
        c, x, w,
        run(c, x, lks_dense_matrix(dtype, c->n, c->k, upload(rig.subject, decoded)), false));
}

/* By search. A tie goes to the even code. */
static double nearest_e4m3(float x)
{
    int code = 0;

    for (int step = 64; step; step /= 2)
        code += code + step < 127 && value_of(LKS_MATRIX_E4M3, code + step) <= fabsf(x) ? step : 0;

    const double below = value_of(LKS_MATRIX_E4M3, code);
    const double above = value_of(LKS_MATRIX_E4M3, LKS_MIN(code + 1, 126));
    const double past_middle = fabsf(x) - (below + above) / 2;
    return copysign(past_middle > 0 || (past_middle == 0 && code % 2) ? above : below, x);
}

static int leaf_bound(const quantised_case *c, int leaf)
{
    return c->unit ? lks_leaf_start(leaf, c->k / c->unit) * c->unit : leaf ? c->k : 0;
}

/* One token's sums in float64, from x as FP8 holds it. */
static void fp8_reference(const quantised_case *c, matrix x, int row, matrix w, matrix out)
{
    double *held = host_alloc(c->k, sizeof *held);

    for (int leaf = 0; leaf < LKS_LEAVES; leaf++) {
        const int first = leaf_bound(c, leaf), end = leaf_bound(c, leaf + 1);
        float top = 0;

        for (int i = first; i < end; i++)
            top = fmaxf(top, fabsf((float)get(x, row, i)));
        for (int i = first; i < end && top > 0; i++)
            held[i] = nearest_e4m3((float)get(x, row, i) * (448 / top)) * top / 448;
    }
    for (int i = 0; i < c->n; i++) {
        double sum = 0;

        for (int j = 0; j < c->k; j++)
            sum += held[j] * get(w, i, j);
        set(out, 0, i, sum);
    }
}

static void check_fp8_input(const quantised_case *c, lks_dtype dtype)
{
    const matrix x = random_matrix(dtype, c->rows, c->k, 1),
                 decoded = poisoned(LKS_F32, c->n, c->k);
    const matrix want = poisoned(dtype, 1, c->n);
    lks_matrix w = random_quantised(rig.subject, shape_of(c, LKS_MATRIX_E4M3), decoded);

    /* Tokens and runs of columns differ in size, so that a scale from elsewhere would show. */
    for (int r = 0; r < c->rows; r++) {
        for (int first = 0; first < c->k; first += 16) {
            const double size = r == 2 ? 0 : ldexp(1 + random_float() / 2, -random_below(3));

            for (int i = first; i < first + 16; i++)
                set(x, r, i, get(x, r, i) * size);
        }
    }
    if (c->rows > 3)
        set(x, 3, 5, NAN);
    w.fp8_input = true;

    const matrix got = run(c, x, w, false);
    for (int r = 0; c->epilogue == LKS_EPILOGUE_PLAIN && r < c->rows; r += 1 + r / 3) {
        if (r == 3) {
            if (!isnan(get(got, r, 0)))
                report("a NaN in x was lost");
            continue;
        }
        fp8_reference(c, x, r, decoded, want);
        /* Without x's rounding, sums would be off by about 0.01. */
        expect_close(label("row %d", r), slice(got, r, 1, 0, c->n), want,
                     (tolerance){2 * epsilon(dtype), 1e-3 + (c->unit ? 4 * epsilon(dtype) : 0)});
    }
    expect_in_any_batch(c, x, w, got);
}

/* A norm that rounds its own output leaves the GEMM's bits as they are. */
static void check_rounding_norm(int rows, int hidden, lks_dtype dtype)
{
    const quantised_case c = {"", SMALL, LKS_EPILOGUE_PLAIN, rows, 32, hidden, 128, 0, 0};
    lks_device *dev = rig.subject;
    const matrix x = random_matrix(dtype, rows, hidden, 1), blank = poisoned(dtype, rows, c.n);
    lks_matrix w =
        random_quantised(dev, shape_of(&c, LKS_MATRIX_E4M3), poisoned(LKS_F32, c.n, hidden));
    const lks_add_norm_args norm = {.dtype = dtype,
                                    .rows = rows,
                                    .hidden = hidden,
                                    .eps = 1e-5f,
                                    .first = true,
                                    .parts = {{upload(dev, x)}},
                                    .norm_weight =
                                        upload(dev, random_matrix(LKS_F32, 1, hidden, 1)),
                                    .residual = upload(dev, poisoned(LKS_F32, rows, hidden)),
                                    .out = upload(dev, x),
                                    .fp8_out = fp8_scratch(x)};
    void *out = upload(dev, blank);

    w.fp8_input = true;
    dev->k->add_norm(dev, &norm);
    dev->k->gemm(dev, &(lks_gemm_args){.dtype = dtype,
                                       .rows = rows,
                                       .x = norm.out,
                                       .w = w,
                                       .out = out,
                                       .out_stride = c.n,
                                       .fp8_scratch = norm.fp8_out,
                                       .fp8_ready = true});
    expect_same("sums", download(dev, out, blank), run(&c, download(dev, norm.out, x), w, false));
}

static void check_fp8_inputs(void)
{
    static const quantised_case cases[] = {
        {"the least", SMALL, LKS_EPILOGUE_PLAIN, 1, 16, 16, 128, 0, 0},
        {"blocks", SMALL, LKS_EPILOGUE_PLAIN, 70, 80, 592, 128, 0, 0},
        {"a scale a row", MEDIUM, LKS_EPILOGUE_PLAIN, 300, 144, 384, LKS_WHOLE_ROW, 0, 0},
        {"leaves that cut blocks", SMALL, LKS_EPILOGUE_PLAIN, 40, 48, 1216, 256, 192, 64},
        {"heads of 80, and empty leaves", MEDIUM, LKS_EPILOGUE_PLAIN, 400, 32, 400, LKS_WHOLE_ROW,
         80, 80},
        {"deep stages that cut groups", MEDIUM, LKS_EPILOGUE_PLAIN, 70, 32, 1408, 256, 128, 0},
        {"a wide FFN", LARGE, LKS_EPILOGUE_SWIGLU, 1000, 17024, 512, 128, 0, 0},
        {"a deep FFN", LARGE, LKS_EPILOGUE_PLAIN, 1000, 2048, 4736, LKS_WHOLE_ROW, 0, 64},
    };

    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        for (lks_dtype dtype = LKS_F32; dtype <= LKS_F16; dtype++) {
            if (supported(dtype) && rig.subject->fp8_inputs &&
                begin_case(cases[i].size, "FP8 input: %s, %s", cases[i].name,
                           lks_dtype_name(dtype)))
                check_fp8_input(&cases[i], dtype);
        }
    }
    if (rig.subject->fp8_inputs && begin_case(SMALL, "FP8 input: from a norm")) {
        check_rounding_norm(140, 384, LKS_BF16);
        check_rounding_norm(3, 8320, LKS_F16);
    }
}

/* One scale or zero point that breaks a promise lowers the class of its whole strip. */
static void check_scale_classes(void)
{
    static const struct {
        lks_matrix_format format;
        lks_dtype dtype;
        float scale;
        uint8_t zero;
        lks_scale_class want;
    } cases[] = {
        {LKS_MATRIX_UINT4, LKS_BF16, -0x1.fep-2f, 8, LKS_SCALES_SYMMETRIC},
        {LKS_MATRIX_UINT4, LKS_BF16, 0, 3, LKS_SCALES_SYMMETRIC},
        {LKS_MATRIX_UINT4, LKS_BF16, -0.5f, 8, LKS_SCALES_NARROW},
        {LKS_MATRIX_UINT4, LKS_BF16, 0.25f, 7, LKS_SCALES_NARROW},
        {LKS_MATRIX_UINT8, LKS_BF16, 0.25f, 8, LKS_SCALES_NARROW},
        {LKS_MATRIX_UINT4, LKS_BF16, 0x1.01p-4f, 8, LKS_SCALES_ANY},
        {LKS_MATRIX_UINT4, LKS_F16, 0x1.01p-4f, 8, LKS_SCALES_NARROW},
        {LKS_MATRIX_UINT4, LKS_F16, 0x1p-25f, 8, LKS_SCALES_ANY},
    };
    enum { GROUPS = 20, LAST = LKS_STRIP_ROWS * GROUPS - 1 };

    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        const lks_matrix m = {cases[i].format, LKS_STRIP_ROWS, 16 * GROUPS, .group = 16};
        float scales[LAST + 1];
        uint8_t zeros[LAST + 1];

        for (int j = 0; j <= LAST; j++) {
            scales[j] = j == LAST ? cases[i].scale : 0.125f;
            zeros[j] = j == LAST ? cases[i].zero : 8;
        }
        if (lks_matrix_classify_strip(&m, (lks_strip){NULL, scales, zeros}, cases[i].dtype) !=
            cases[i].want)
            report("case %zu is of the wrong class", i);
    }
}

void test_quantised(void **state)
{
    static const format_case formats[] = {
        {"4-bit integers", LKS_MATRIX_UINT4, LKS_SCALES_ANY},
        {"4-bit integers with narrow scales", LKS_MATRIX_UINT4, LKS_SCALES_NARROW},
        {"symmetric 4-bit integers", LKS_MATRIX_UINT4, LKS_SCALES_SYMMETRIC},
        {"8-bit integers", LKS_MATRIX_UINT8, LKS_SCALES_ANY},
        {"E2M1", LKS_MATRIX_E2M1, LKS_SCALES_ANY},
        {"MXFP4", LKS_MATRIX_MXFP4, LKS_SCALES_ANY},
        {"E4M3", LKS_MATRIX_E4M3, LKS_SCALES_NARROW},
    };
    static const quantised_case cases[] = {
        {"the least", SMALL, LKS_EPILOGUE_PLAIN, 1, 16, 16, 16, 0, 0},
        {"small groups", SMALL, LKS_EPILOGUE_PLAIN, 70, 80, 592, 16, 0, 0},
        {"logits, a scale a row", SMALL, LKS_EPILOGUE_F32, 20, 77, 80, LKS_WHOLE_ROW, 0, 0},
        {"swiglu", MEDIUM, LKS_EPILOGUE_SWIGLU, 400, 144, 384, 128, 0, 0},
        {"leaves that cut groups", SMALL, LKS_EPILOGUE_PLAIN, 40, 48, 1216, 128, 64, 64},
        {"heads of 80, and empty leaves", MEDIUM, LKS_EPILOGUE_PLAIN, 400, 32, 400, 32, 16, 80},
        {"logits of whole tiles", MEDIUM, LKS_EPILOGUE_F32, 70, 333, 192, 32, 0, 0},
        {"deep stages, the last in part", MEDIUM, LKS_EPILOGUE_PLAIN, 20, 32, 1472, 32, 0, 0},
        {"deep stages that cut groups", MEDIUM, LKS_EPILOGUE_PLAIN, 20, 32, 1472, 256, 128, 0},
        {"leaves of whole groups", LARGE, LKS_EPILOGUE_PLAIN, 300, 528, 4096, 128, 0, 128},
        {"a wide FFN", LARGE, LKS_EPILOGUE_SWIGLU, 400, 17024, 512, 128, 0, 0},
        {"a deep FFN", LARGE, LKS_EPILOGUE_PLAIN, 400, 2048, 4736, 64, 0, 64},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases) * LKS_COUNT(formats); i++) {
        const quantised_case *c = &cases[i / LKS_COUNT(formats)];
        const format_case *f = &formats[i % LKS_COUNT(formats)];

        for (lks_dtype dtype = LKS_F32; dtype <= LKS_F16; dtype++) {
            if (supported(dtype) && begin_case(c->size, "quantised: %s, %s, %s", f->name, c->name,
                                               lks_dtype_name(dtype)))
                check_quantised(c, f, dtype);
        }
    }
    if (begin_case(SMALL, "quantised: the classes of scales"))
        check_scale_classes();
    check_fp8_inputs();
    end_cases();
}
