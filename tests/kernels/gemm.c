/* Column- and row-parallel GEMMs of dense weights.
 *
 * Each shape runs on two sets of inputs. Coarse ones have sums that are exact in any order, which
 * pins down every rounding. Fine ones show any change of order. */
#include "tests/kernels/tests.h"

static const int batch_sizes[] = {1,  2,  3,   7,   8,   9,   16,  17,  32, 33,
                                  64, 65, 128, 129, 255, 256, 257, 513, 700};

static const struct {
    lks_dtype dtype, weight_dtype;
} types[] = {{LKS_BF16, LKS_BF16},
             {LKS_F16, LKS_F16},
             {LKS_F32, LKS_F32},
             {LKS_F32, LKS_BF16},
             {LKS_F32, LKS_F16}};

typedef struct {
    matrix x, w, bias;
    lks_epilogue epilogue; /* column-parallel */
    float limit;           /* column-parallel */
    int unit;              /* row-parallel: columns that stay together */
} operands;

typedef matrix gemm_fn(lks_device *dev, operands in, bool tune);

static matrix coarse_matrix(lks_dtype dtype, int rows, int columns, int steps, double step)
{
    const matrix m = poisoned(dtype, rows, columns);

    for (int64_t i = 0; i < m.rows * m.columns; i++)
        set(m, 0, i, (random_below(2 * steps + 1) - steps) * step);
    return m;
}

/* Either way the sums have a variance of about 1. */
static operands make_operands(size_t type, int rows, int n, int k, bool coarse)
{
    const double scale = 3 / sqrt(k);

    if (coarse)
        return (operands){
            .x = coarse_matrix(types[type].dtype, rows, k, 32, 0x1p-5),
            .w = coarse_matrix(types[type].weight_dtype, n, k, 64, ldexp(1, ilogb(scale) - 6))};
    return (operands){.x = random_matrix(types[type].dtype, rows, k, 1),
                      .w = random_matrix(types[type].weight_dtype, n, k, (float)scale)};
}

/* x·wᵀ over some of the columns, summed in float64 and rounded to `dtype`. */
static matrix reference_sums(operands in, int64_t begin, int64_t end, lks_dtype dtype)
{
    const matrix x = converted(in.x, LKS_F32), w = converted(in.w, LKS_F32);
    const matrix sums = poisoned(dtype, x.rows, w.rows);

    for (int64_t r = 0; r < x.rows; r++) {
        for (int64_t c = 0; c < w.rows; c++) {
            const float *a = address(x, r, 0), *b = address(w, c, 0);
            double sum = 0;

            for (int64_t j = begin; j < end; j++)
                sum += (double)a[j] * b[j];
            set(sums, r, c, sum);
        }
    }
    return sums;
}

/* The last rows as batches of their own, so that each lands in another place of its tile. */
static void check_batches(gemm_fn *run, operands in, matrix whole, const char *when)
{
    for (size_t i = 0; i < LKS_COUNT(batch_sizes) && batch_sizes[i] <= in.x.rows; i++) {
        const int64_t rows = batch_sizes[i], first = in.x.rows - rows;
        const size_t mark = memory_mark();
        operands part = in;

        part.x = slice(in.x, first, rows, 0, in.x.columns);
        expect_same(label("%d rows, %s", batch_sizes[i], when), run(rig.subject, part, false),
                    slice(whole, first, rows, 0, whole.columns));
        release_since(mark);
    }
}

static void check_rows_and_twin(gemm_fn *run, operands in, matrix whole)
{
    operands none = in;

    none.x.rows = 0;
    run(rig.subject, none, false);
    expect_same("the twin", run(rig.twin, in, false), whole);
    check_batches(run, in, whole, "untuned");
    expect_same("tuned", run(rig.subject, in, true), whole);
    if (rig.cpu) /* The CPU has nothing to tune. */
        check_batches(run, in, whole, "tuned");
}

static int64_t output_columns(lks_epilogue epilogue, int64_t n)
{
    return lks_is_gated(epilogue) ? n / 2 : n;
}

static lks_matrix upload_weights(lks_device *dev, matrix w)
{
    return lks_dense_matrix(w.dtype, (int)w.rows, (int)w.columns, upload(dev, w));
}

static matrix run_gemm(lks_device *dev, operands in, bool tune)
{
    const int64_t rows = in.x.rows, columns = output_columns(in.epilogue, in.w.rows);
    const int64_t stride = LKS_ROUND_UP(columns, 8) + 8 * (rows % 2);
    const matrix blank =
        poisoned(in.epilogue == LKS_EPILOGUE_F32 ? LKS_F32 : in.x.dtype, rows, stride);
    lks_gemm_args a = {
        .dtype = in.x.dtype,
        .epilogue = in.epilogue,
        .rows = (int)rows,
        .w = upload_weights(dev, in.w),
        .bias = upload(dev, in.bias),
        .out_stride = (int)stride,
        .limit = in.limit,
    };

    if (in.epilogue == LKS_EPILOGUE_GELU || lks_is_gated(in.epilogue))
        a.scratch = upload(dev, poisoned(a.dtype, rows, a.w.n));
    for (int pass = !tune; pass < 2; pass++) {
        a.x = upload(dev, in.x);
        a.out = upload(dev, blank);
        if (pass)
            dev->k->gemm(dev, &a);
        else
            dev->k->tune_gemm(dev, &a);
    }

    const matrix out = download(dev, a.out, blank);
    expect_same("between rows", slice(out, 0, rows, columns, stride - columns),
                slice(blank, 0, rows, columns, stride - columns));
    return slice(out, 0, rows, 0, columns);
}

static double biased(operands in, matrix sums, int64_t row, int64_t column)
{
    return get(sums, row, column) + (in.bias.data ? get(in.bias, 0, column) : 0);
}

static double gegelu(double gate, double up, double limit)
{
    const double a = isinf(gate) ? gate : fmin(gate, limit);
    const double b = isinf(up) ? up : fmax(-limit, fmin(up, limit));

    return a / (1 + exp(-1.702 * a)) * (b + 1);
}

static matrix expected_gemm(operands in)
{
    if (rig.cpu)
        return run_gemm(rig.cpu, in, false);

    const matrix sums =
        reference_sums(in, 0, in.w.columns, in.epilogue == LKS_EPILOGUE_F32 ? LKS_F32 : in.x.dtype);
    const matrix out = poisoned(sums.dtype, sums.rows, output_columns(in.epilogue, sums.columns));

    for (int64_t r = 0; r < out.rows; r++) {
        for (int64_t c = 0; c < out.columns; c++) {
            const int64_t at = lks_is_gated(in.epilogue) ? 2 * c - c % LKS_GATE_RUN : c;
            double u = biased(in, sums, r, at);

            if (in.epilogue == LKS_EPILOGUE_GELU || in.epilogue == LKS_EPILOGUE_GELU_MUL)
                u = 0.5 * u * (1 + tanh(sqrt(2 / M_PI) * (u + 0.044715 * u * u * u)));
            if (in.epilogue == LKS_EPILOGUE_GELU_MUL)
                u *= biased(in, sums, r, at + LKS_GATE_RUN);
            if (in.epilogue == LKS_EPILOGUE_SWIGLU)
                u = u / (1 + exp(-u)) * biased(in, sums, r, at + LKS_GATE_RUN);
            if (in.epilogue == LKS_EPILOGUE_GEGELU)
                u = gegelu(u, biased(in, sums, r, at + LKS_GATE_RUN), in.limit);
            set(out, r, c, u);
        }
    }
    return out;
}

static void check_column_shards(operands in, matrix whole)
{
    const int64_t n = in.w.rows, cuts[] = {0, 16, LKS_MAX(16, n / 48 * 16), n};

    for (size_t i = 0; i + 1 < LKS_COUNT(cuts) && n >= 16; i++) {
        const int64_t first = cuts[i], count = cuts[i + 1] - first;
        operands shard = in;

        shard.w = slice(in.w, first, count, 0, in.w.columns);
        shard.bias = slice(in.bias, 0, 1, first, count);
        expect_same(label("%d columns from %d", (int)count, (int)first),
                    run_gemm(rig.subject, shard, false),
                    slice(whole, 0, whole.rows, output_columns(in.epilogue, first),
                          output_columns(in.epilogue, count)));
    }
}

static void check_gemm(operands in, bool coarse)
{
    const bool activated = in.epilogue == LKS_EPILOGUE_GELU || lks_is_gated(in.epilogue);
    const matrix got = run_gemm(rig.subject, in, false), want = expected_gemm(in);
    const double e = epsilon(got.dtype);

    if (coarse) {
        expect_close("exact sums", got, want,
                     activated ? (tolerance){2 * e, 1e-5} : (tolerance){0});
        return;
    }
    /* Tensor cores truncate their sums, so the allowance grows with k. */
    expect_close("values", got, want,
                 activated ? (tolerance){8 * e, 8 * e}
                           : (tolerance){2 * e, 1e-5 + 5e-8 * (double)in.w.columns});
    check_rows_and_twin(run_gemm, in, got);
    check_column_shards(in, got);
}

/* An overflow must reach the logits, and not pass for the limit. */
static void check_infinities(void)
{
    operands in = make_operands(0, 1, 2 * LKS_GATE_RUN, 16, true);

    in.epilogue = LKS_EPILOGUE_GEGELU;
    in.limit = 20;
    in.bias = random_matrix(LKS_F32, 1, in.w.rows, 1);
    set(in.bias, 0, 0, INFINITY);
    set(in.bias, 0, LKS_GATE_RUN + 1, INFINITY);
    set(in.bias, 0, LKS_GATE_RUN + 2, -INFINITY);
    set(in.bias, 0, 3, NAN);
    set(in.bias, 0, LKS_GATE_RUN + 4, NAN);

    const matrix got = run_gemm(rig.subject, in, false);
    for (int c = 0; c < LKS_GATE_RUN; c++) {
        if (!isfinite(get(got, 0, c)) != (c <= 4))
            report("column %d is %g", c, get(got, 0, c));
    }
}

void test_gemm(void **state)
{
    static const struct {
        const char *name;
        case_size size;
        lks_epilogue epilogue;
        bool bias;
        int rows, n, k;
    } cases[] = {
        {"the least", SMALL, LKS_EPILOGUE_PLAIN, false, 1, 16, 16},
        {"plain", SMALL, LKS_EPILOGUE_PLAIN, false, 700, 80, 128},
        {"k in sixteens", SMALL, LKS_EPILOGUE_PLAIN, false, 130, 48, 208},
        {"logits", SMALL, LKS_EPILOGUE_F32, false, 260, 77, 64},
        {"one logit", SMALL, LKS_EPILOGUE_F32, false, 9, 1, 80},
        {"gelu", SMALL, LKS_EPILOGUE_GELU, true, 260, 48, 128},
        {"swiglu", SMALL, LKS_EPILOGUE_SWIGLU, false, 260, 144, 64},
        {"gelu without a bias", MEDIUM, LKS_EPILOGUE_GELU, false, 17, 32, 48},
        {"swiglu with a bias", MEDIUM, LKS_EPILOGUE_SWIGLU, true, 70, 96, 80},
        {"gegelu", SMALL, LKS_EPILOGUE_GEGELU, true, 260, 144, 64},
        {"gegelu with no bias or limit", MEDIUM, LKS_EPILOGUE_GEGELU, false, 17, 32, 48},
        {"gated gelu", SMALL, LKS_EPILOGUE_GELU_MUL, true, 70, 144, 64},
        {"deep", SMALL, LKS_EPILOGUE_PLAIN, false, 17, 80, 1600},
        {"wide", MEDIUM, LKS_EPILOGUE_F32, false, 9, 4099, 64},
        {"GPT-2's FFN", LARGE, LKS_EPILOGUE_GELU, true, 700, 3072, 768},
        {"GPT-2's head", LARGE, LKS_EPILOGUE_F32, false, 130, 50257, 128},
        {"SmolLM2's QKV", LARGE, LKS_EPILOGUE_PLAIN, false, 2100, 960, 576},
        {"Llama's QKV on 4 ranks", LARGE, LKS_EPILOGUE_PLAIN, false, 700, 1536, 4096},
        {"a wide gated FFN", LARGE, LKS_EPILOGUE_SWIGLU, true, 700, 14336, 320},
        {"a wide gated gelu", LARGE, LKS_EPILOGUE_GELU_MUL, false, 300, 4224, 512},
        {"a wide gegelu", LARGE, LKS_EPILOGUE_GEGELU, true, 300, 7168, 512},
        {"a last round of smaller tiles", LARGE, LKS_EPILOGUE_SWIGLU, true, 512, 28672, 1024},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        for (size_t t = 0; t < LKS_COUNT(types); t++) {
            if (!supported(types[t].dtype) ||
                !begin_case(cases[i].size, "gemm: %s, %d x %d x %d, %s by %s", cases[i].name,
                            cases[i].rows, cases[i].n, cases[i].k, lks_dtype_name(types[t].dtype),
                            lks_dtype_name(types[t].weight_dtype)))
                continue;
            for (int coarse = 1; coarse >= 0; coarse--) {
                operands in = make_operands(t, cases[i].rows, cases[i].n, cases[i].k, coarse);

                in.epilogue = cases[i].epilogue;
                in.limit = cases[i].bias ? 0.8f : INFINITY;
                if (cases[i].bias)
                    in.bias = random_matrix(LKS_F32, 1, cases[i].n, 0.5f);
                check_gemm(in, coarse);
            }
        }
    }
    if (begin_case(SMALL, "gemm: gegelu of infinities"))
        check_infinities();
    end_cases();
}

static int leaf_column(operands in, int leaf)
{
    return lks_leaf_start(leaf, (int)in.w.columns / in.unit) * in.unit;
}

/* Whether `mask` cuts the leaves from `first` up to `end` into aligned subtrees. */
static bool tiles_leaves(unsigned mask, int first, int end)
{
    for (int leaf = end - 1; leaf >= first; leaf--) {
        if (!(mask >> leaf & 1))
            continue;
        if (lks_subtree_leaves(leaf, end, LKS_LEAVES) != end - leaf)
            return false;
        mask ^= 1U << leaf;
        end = leaf;
    }
    return mask == 0 && end == first;
}

/* Adds the subtrees of one rank to `parts`. */
static void run_rank(lks_device *dev, operands in, int first, int end, bool tune,
                     lks_partials *parts)
{
    const int begin = leaf_column(in, first), k = leaf_column(in, end) - begin;
    const matrix x = slice(in.x, 0, in.x.rows, begin, k);
    const matrix blank = poisoned(x.dtype, end - first, x.rows * in.w.rows);
    lks_row_parallel_gemm_args a = {
        .dtype = x.dtype,
        .rows = (int)x.rows,
        .first_leaf = first,
        .n_leaves = end - first,
        .w = upload_weights(dev, slice(in.w, 0, in.w.rows, begin, k)),
    };

    for (int i = 0; i <= a.n_leaves; i++)
        a.bounds[i] = leaf_column(in, first + i) - begin;
    if (tune) {
        a.x = upload(dev, x);
        a.out = upload(dev, blank);
        dev->k->tune_row_parallel_gemm(dev, &a);
    }
    a.x = upload(dev, x);
    a.out = upload(dev, blank);

    const unsigned mask = dev->k->row_parallel_gemm(dev, &a);
    if (!tiles_leaves(mask, first, end))
        report("the mask %#x does not tile leaves %d to %d", mask, first, end - 1);
    for (int leaf = first; leaf < end; leaf++) {
        if (mask >> leaf & 1)
            parts->at[leaf] = (char *)a.out + bytes_of(blank) / a.n_leaves * (leaf - first);
    }
}

static matrix run_ranks(lks_device *dev, operands in, int ranks, bool tune)
{
    const matrix blank = poisoned(in.x.dtype, in.x.rows, in.w.rows);
    lks_combine_args a = {blank.dtype, blank.rows * blank.columns, .out = upload(dev, blank)};

    for (int r = 0; r < ranks; r++)
        run_rank(dev, in, lks_rank_leaf(r, ranks), lks_rank_leaf(r + 1, ranks), tune, &a.parts);
    dev->k->combine(dev, &a);
    return download(dev, a.out, blank);
}

static matrix run_leaves(lks_device *dev, operands in, bool tune)
{
    return run_ranks(dev, in, 1, tune);
}

static matrix expected_root(operands in)
{
    matrix leaves[LKS_LEAVES];

    if (rig.cpu)
        return run_leaves(rig.cpu, in, false);
    for (int i = 0; i < LKS_LEAVES; i++)
        leaves[i] = reference_sums(in, leaf_column(in, i), leaf_column(in, i + 1), in.x.dtype);

    const matrix root = poisoned(in.x.dtype, in.x.rows, in.w.rows);
    for (int64_t i = 0; i < root.rows * root.columns; i++)
        set(root, 0, i, reference_root(leaves, 0, i));
    return root;
}

static void check_rank_counts(operands in, matrix whole, int64_t rows, bool tune)
{
    in.x.rows = whole.rows = LKS_MIN(rows, whole.rows);
    for (int ranks = 2; ranks <= LKS_MAX_RANKS; ranks++) {
        const size_t mark = memory_mark();

        expect_same(
            label("%d ranks, %d rows, %s", ranks, (int)whole.rows, tune ? "tuned" : "untuned"),
            run_ranks(rig.subject, in, ranks, tune), whole);
        release_since(mark);
    }
}

static void check_leaves(operands in, bool coarse)
{
    const matrix got = run_leaves(rig.subject, in, false), want = expected_root(in);
    const double e = epsilon(got.dtype);

    if (coarse) {
        expect_close("exact sums", got, want, (tolerance){0});
        return;
    }
    expect_close("values", got, want, (tolerance){4 * e, 12 * e});
    check_rank_counts(in, got, 1, false);
    check_rank_counts(in, got, rig.cpu ? got.rows : 5, false);
    check_rows_and_twin(run_leaves, in, got);
    if (rig.cpu && rig.size > SMALL)
        check_rank_counts(in, got, got.rows, true);
}

void test_row_parallel_gemm(void **state)
{
    static const struct {
        const char *name;
        case_size size;
        int rows, n, units, unit;
    } cases[] = {
        {"the least", SMALL, 1, 16, 1, 16},
        {"even", SMALL, 700, 16, 8, 64},
        {"uneven", SMALL, 70, 80, 9, 64},
        {"empty leaves", SMALL, 130, 48, 3, 64},
        {"heads of 80", SMALL, 130, 32, 5, 80},
        {"sixteens", MEDIUM, 33, 144, 21, 16},
        {"SmolLM2's FFN", LARGE, 2100, 576, 24, 64},
        {"heads of 96", LARGE, 300, 1040, 12, 96},
        {"Llama's width", LARGE, 700, 4096, 8, 128},
        {"Llama's FFN depth", LARGE, 300, 272, 224, 64},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        const int k = cases[i].units * cases[i].unit;

        for (size_t t = 0; t < LKS_COUNT(types); t++) {
            if (!supported(types[t].dtype) ||
                !begin_case(cases[i].size, "row-parallel gemm: %s, %d x %d x %d, %s by %s",
                            cases[i].name, cases[i].rows, cases[i].n, k,
                            lks_dtype_name(types[t].dtype), lks_dtype_name(types[t].weight_dtype)))
                continue;
            for (int coarse = 1; coarse >= 0; coarse--) {
                operands in = make_operands(t, cases[i].rows, cases[i].n, k, coarse);

                in.unit = cases[i].unit;
                check_leaves(in, coarse);
            }
        }
    }
    end_cases();
}
