/* Attention. One sequence is prefilled whole, and checked for its values. Every other batch is made
 * of pieces of that sequence, each in pages of its own, and must repeat those rows to the bit. */
#include <stdio.h>

#include "kernels/fp8_input.h"
#include "tests/kernels/attention_batches.h"
#include "tests/kernels/tests.h"

typedef struct {
    const char *name;
    case_size size;
    lks_heads heads; /* without a page size */
    int length;
    float spread; /* of the scores, as a standard deviation */
    int far_bits; /* also try pages past 2^far_bits elements */
} attention_case;

typedef struct {
    lks_mask mask;
    bool alibi, sinks, fp8;
} variant;

static bool sees(const lks_mask *m, int head, int p, int j)
{
    if (m->window && j <= p - m->window)
        return false;
    if (!m->block)
        return true;

    const int offset = (m->first_head + head) / m->heads_per_offset * m->offset_step;
    return p / m->block - j / m->block < m->local_blocks ||
           (j / m->block + offset + 1) % m->stride == 0;
}

static void reference_row(const sequence *wide, int row, int head, double *weights, matrix out)
{
    const int64_t dim = wide->heads.head_dim;
    const int64_t kv = (wide->heads.phase + head) / wide->heads.group * dim;
    const float *q = address(wide->q, row, head * dim);
    const double slope = wide->slopes.data ? get(wide->slopes, 0, head) : 0;
    const double sink = wide->sinks.data ? get(wide->sinks, 0, head) : -INFINITY;
    double most = sink, sums[512] = {0};

    for (int j = 0; j <= row; j++) {
        const float *k = address(wide->k, j, kv);
        double dot = 0;

        weights[j] = -INFINITY;
        if (!sees(&wide->mask, head, row, j))
            continue;
        for (int c = 0; c < dim; c++)
            dot += (double)q[c] * k[c];
        weights[j] = dot * scale_of(wide) + slope * (j - row);
        most = fmax(most, weights[j]);
    }

    double total = exp(sink - most);
    for (int j = 0; j <= row; j++) {
        const float *v = address(wide->v, j, kv);
        const double p = exp(weights[j] - most);

        total += p;
        for (int c = 0; c < dim && p > 0; c++)
            sums[c] += p * v[c];
    }
    for (int c = 0; c < dim; c++)
        set(out, row, head * dim + c, sums[c] / total);
}

static matrix expected_prefill(const sequence *s, const batch *whole)
{
    if (rig.cpu)
        return run_batch(rig.cpu, s, whole, (layout){.page_size = 16});

    const sequence wide = {s->heads,
                           converted(s->q, LKS_F32),
                           converted(s->k, LKS_F32),
                           .v = converted(s->v, LKS_F32),
                           .mask = s->mask,
                           .slopes = s->slopes,
                           .sinks = s->sinks};
    const matrix out = poisoned(s->q.dtype, s->q.rows, s->q.columns);
    double *weights = host_alloc((size_t)s->q.rows, sizeof *weights);

    for (int row = 0; row < out.rows; row++) {
        for (int head = 0; head < s->heads.q_heads; head++)
            reference_row(&wide, row, head, weights, out);
    }
    return out;
}

/* Runs of `rows` rows that end at and beside the edges of tiles, spans, the window and blocks. */
static batch around_edges(const char *name, const sequence *s, int rows)
{
    static const int edges[] = {2, 16, 32, 64, 128, 192, 256, 512, 768, 1024, 2048, 4096};
    const lks_mask *m = &s->mask;
    const int local = m->local_blocks * m->block;
    const int mask_edges[] = {m->window, m->window + 16,   m->window + 64,
                              local,     local + m->block, local + (m->stride - 1) * m->block};
    batch b = {.name = name};

    for (size_t i = 0; i < LKS_COUNT(mask_edges) && (m->window || m->block); i++) {
        for (int beside = 0; beside <= rows; beside++)
            add_run(&b, s, rows, mask_edges[i] + beside);
    }
    for (size_t i = 0; i < LKS_COUNT(edges); i++) {
        for (int beside = -1; beside <= 1; beside++)
            add_run(&b, s, rows, edges[i] + beside);
    }
    add_run(&b, s, rows, 0);
    add_run(&b, s, rows, (int)s->q.rows);
    return b;
}

static batch mixed(const sequence *s)
{
    const int n = (int)s->q.rows;
    batch b = {.name = "a mixed batch"};

    add_run(&b, s, 2, 0);
    add_run(&b, s, 1, n);
    add_run(&b, s, LKS_MIN(n / 2 + 1, 150), n);
    add_run(&b, s, 70, 0);
    for (int rows = 2; rows < 40; rows += rows / 2)
        add_run(&b, s, rows, 1 + random_below(n));
    add_run(&b, s, 1, 1);
    add_run(&b, s, 65, 65);
    add_run(&b, s, 1, n / 2 + 1);
    add_run(&b, s, 1, 0);
    return b;
}

/* The heads from `first` up to `end`, as a rank would hold them. */
static sequence some_heads(const sequence *s, int first, int end)
{
    const lks_heads h = s->heads;
    const int64_t dim = h.head_dim, n = s->q.rows;
    const int first_kv = (h.phase + first) / h.group;
    const int kv_heads = first < end ? (h.phase + end - 1) / h.group + 1 - first_kv : 0;
    lks_mask mask = s->mask;

    mask.first_head += mask.block ? first : 0;
    return (sequence){
        {end - first, kv_heads, h.group, (h.phase + first) % h.group, h.head_dim, 0},
        slice(s->q, 0, n, first * dim, (end - first) * dim),
        slice(s->k, 0, n, first_kv * dim, kv_heads * dim),
        slice(s->v, 0, n, first_kv * dim, kv_heads * dim),
        slice(s->out, 0, n, first * dim, (end - first) * dim),
        mask,
        slice(s->slopes, 0, 1, first, end - first),
        slice(s->sinks, 0, 1, first, end - first),
        {slice(s->fp8.k, 0, n, first_kv * dim / 2, kv_heads * dim / 2),
         slice(s->fp8.v, 0, n, first_kv * dim / 2, kv_heads * dim / 2),
         slice(s->fp8.scales, 0, n, (int64_t)2 * first_kv, (int64_t)2 * kv_heads)},
    };
}

static void check_shapes_of_batch(const sequence *s)
{
    const int n = (int)s->q.rows, chunk = n / 5 | 1;
    const batch few = around_edges("runs of 3 rows", s, 3);
    batch alone = {.name = "one decode"}, chunks = {.name = "chunks"};
    batch drafts = {.name = "a few short runs"};
    batch crowd = {.name = "many decodes"}, dropped = {.name = "only dropped runs"};

    add_run(&alone, s, 1, n);
    add_run(&drafts, s, 5, n);
    add_run(&drafts, s, 9, n / 128 * 128 + 4);
    add_run(&drafts, s, 33, n / 2);
    for (int done = 0; done < n; done += chunk)
        add_run(&chunks, s, LKS_MIN(chunk, n - done), LKS_MIN(done + chunk, n));
    for (int i = 0; i < (rig.size == LARGE ? MAX_RUNS : 20); i++)
        add_run(&crowd, s, 1, i % 50 ? 1 + random_below(LKS_MIN(n, 140)) : n);
    add_run(&dropped, s, 1, 0);
    add_run(&dropped, s, 40, 0);

    check_batch(rig.subject, s, &alone, (layout){.page_size = 16, .roomy = true});
    check_batch(rig.subject, s, &drafts, (layout){.page_size = 16});
    check_batch(rig.subject, s, &chunks, (layout){.page_size = 64});
    check_batch(rig.subject, s, &few, (layout){.page_size = 4});
    check_batch(rig.subject, s, &crowd, (layout){.page_size = 16});
    check_batch(rig.subject, s, &dropped, (layout){.page_size = 16});

    /* The CPU leaves the rounding to its GEMM. */
    if (rig.cpu && rig.subject->fp8_inputs && s->heads.head_dim % LKS_FP8_GROUP == 0) {
        const batch *const batches[] = {&alone, &drafts, &chunks, &few, &crowd, &dropped};

        for (size_t i = 0; i < LKS_COUNT(batches); i++)
            check_batch(rig.subject, s, batches[i], (layout){.page_size = 16, .rounds = true});
    }
}

/* Enough sequences that a GPU reads their prefixes once. Two families take turns, and in each the
 * prefixes nest: one span for all, and more for neighbours. Some runs stand in the way. */
static void check_shared_prefixes(const sequence *s)
{
    static const int page_sizes[] = {4, 16, 256};
    const int n = LKS_MIN((int)s->q.rows, 600), runs = MAX_RUNS / s->heads.kv_heads + 20;

    for (int i = 0; i < (int)LKS_COUNT(page_sizes); i++) {
        const int neighbours = 4 << 2 * i;
        batch b = {.name = label("prefixes that %d share", neighbours)};

        for (int r = 0; r < runs; r++) {
            const int rows = r % 37 == 36 ? 40 : 1 + (r % 7 == 6);
            const int kv_len = r == runs - 3 ? 0 : n - random_below(n / 8);

            add_sharing_run(&b, s, rows, kv_len, r / 2 % neighbours ? n : 130);
        }
        check_batch(i == 1 ? rig.twin : rig.subject, s, &b,
                    (layout){page_sizes[i], .roomy = i == 0});
    }
}

static void check_layouts(const attention_case *c, const sequence *s)
{
    static const int page_sizes[] = {1, 16, 256};
    const batch both[] = {around_edges("decodes", s, 1), mixed(s)};
    const int heads = s->heads.q_heads;
    const sequence shards[] = {some_heads(s, heads - 1, heads),
                               some_heads(s, heads / 3, heads / 3 * 2), some_heads(s, 0, 0)};

    for (size_t b = 0; b < LKS_COUNT(both); b++) {
        for (size_t i = 0; i < LKS_COUNT(page_sizes); i++)
            check_batch(rig.subject, s, &both[b], (layout){page_sizes[i], .roomy = i == 0});
        check_batch(rig.twin, s, &both[b], (layout){.page_size = 16});
        for (size_t i = 0; i < LKS_COUNT(shards); i++) {
            batch named = both[b];

            named.name = label("%s of %d heads", named.name, shards[i].heads.q_heads);
            check_batch(rig.subject, &shards[i], &named, (layout){.page_size = 16});
        }
        if (c->far_bits && s->q.dtype == LKS_BF16 && rig.size > SMALL)
            check_batch(rig.subject, s, &both[b], (layout){16, .far = 1LL << c->far_bits});
    }
}

/* From BLOOM's steepest to about its gentlest, which still counts after a thousand tokens. */
static matrix falling_slopes(int heads)
{
    const matrix slopes = poisoned(LKS_F32, 1, heads);

    for (int h = 0; h < heads; h++)
        set(slopes, 0, h, exp2(-0.5 - 8.0 * h / LKS_MAX(1, heads - 1)));
    return slopes;
}

/* Most are near the scores. One takes all of the weight, and one takes none. */
static matrix mixed_sinks(int heads)
{
    const matrix sinks = random_matrix(LKS_F32, 1, heads, 6);

    if (heads > 3) {
        set(sinks, 0, 1, 200);
        set(sinks, 0, 2, -INFINITY);
    }
    return sinks;
}

/* Draws codes of every size, and makes `x` what they stand for. `value` says which scales. */
static matrix random_codes(matrix x, matrix scales, int head_dim, bool value)
{
    const matrix codes = poisoned(LKS_BF16, x.rows, x.columns / 2);
    uint8_t *code = codes.data;

    for (int64_t i = 0; i < x.rows * x.columns; i++) {
        code[i] = (uint8_t)(random_below(0x7f) | random_below(2) << 7);
        set(x, 0, i, e4m3_value(code[i]) * get(scales, 0, i / head_dim * 2 + value));
    }
    return codes;
}

static fp8_tokens random_fp8(const sequence *s)
{
    const matrix scales = poisoned(s->q.dtype, s->q.rows, (int64_t)2 * s->heads.kv_heads);

    for (int64_t i = 0; i < scales.rows * scales.columns; i++)
        set(scales, 0, i, (2 + random_float()) / (i % 2 ? 3.0f : 1.0f) / 448);
    return (fp8_tokens){random_codes(s->k, scales, s->heads.head_dim, false),
                        random_codes(s->v, scales, s->heads.head_dim, true), scales};
}

static void check_attention(const attention_case *c, variant v, lks_dtype dtype)
{
    const int64_t dim = c->heads.head_dim;
    const double e = epsilon(dtype);
    sequence s = {c->heads,
                  random_matrix(dtype, c->length, c->heads.q_heads * dim, 3 * c->spread),
                  random_matrix(dtype, c->length, c->heads.kv_heads * dim, 1),
                  .v = random_matrix(dtype, c->length, c->heads.kv_heads * dim, 1),
                  .mask = v.mask,
                  .slopes = v.alibi ? falling_slopes(c->heads.q_heads) : (matrix){0},
                  .sinks = v.sinks ? mixed_sinks(c->heads.q_heads) : (matrix){0}};
    const fp8_tokens fp8 = v.fp8 ? random_fp8(&s) : (fp8_tokens){0};
    batch whole = {.name = "the whole prefill"};

    add_run(&whole, &s, c->length, c->length);
    s.out = run_batch(rig.subject, &s, &whole, (layout){.page_size = 16});

    /* A GPU also rounds the weights, and a score's own error grows with its size. */
    expect_close("values", s.out, expected_prefill(&s, &whole),
                 (tolerance){2 * e, e + 2e-6 * c->spread});
    /* All that follows must repeat the bits of the plain cache. */
    s.fp8 = fp8;
    check_batch(rig.twin, &s, &whole, (layout){.page_size = 16});
    check_layouts(c, &s);
    check_shapes_of_batch(&s);
    /* The CPU reads each sequence's pages for itself. */
    if (rig.cpu && c->length > 256 && dtype == LKS_BF16 && !v.mask.window && !v.mask.block)
        check_shared_prefixes(&s);
}

static void run_case(const attention_case *c, variant v, lks_dtype dtype)
{
    if (supported(dtype) && begin_case(c->size, "attention: %s, %d/%d heads of %d, %d tokens, %s",
                                       c->name, c->heads.q_heads, c->heads.kv_heads,
                                       c->heads.head_dim, c->length, lks_dtype_name(dtype)))
        check_attention(c, v, dtype);
}

void test_attention(void **state)
{
    static const attention_case cases[] = {
        {"one token", SMALL, {1, 1, 1, 0, 64, 0}, 1, 2, 0},
        {"groups of 3", SMALL, {6, 2, 3, 0, 64, 0}, 131, 2, 31},
        {"groups of 4 out of phase", SMALL, {3, 2, 4, 2, 128, 0}, 70, 2, 32},
        {"heads of 80", SMALL, {2, 2, 1, 0, 80, 0}, 86, 2, 0},
        {"heads of 96", SMALL, {3, 2, 8, 7, 96, 0}, 67, 2, 0},
        {"heads of 256", SMALL, {2, 1, 2, 0, 256, 0}, 66, 2, 0},
        {"heads of 512", SMALL, {2, 1, 2, 0, 512, 0}, 35, 2, 0},
        {"a group of 20", SMALL, {21, 2, 20, 0, 64, 0}, 35, 2, 0},
        {"many KV heads", SMALL, {16, 8, 2, 0, 64, 0}, 300, 2, 0},
        {"sharp scores", MEDIUM, {1, 1, 1, 0, 64, 0}, 260, 40, 0},
        {"long", SMALL, {1, 1, 1, 0, 64, 0}, 1030, 3, 0},
        {"Llama's heads", LARGE, {32, 8, 4, 0, 128, 0}, 600, 2, 0},
        {"GPT-2's heads", LARGE, {12, 12, 1, 0, 64, 0}, 1024, 2, 0},
        {"long, in groups of 3", LARGE, {4, 2, 3, 1, 64, 0}, 4200, 4, 0},
        {"long, in groups of 4", LARGE, {8, 2, 4, 0, 128, 0}, 4200, 4, 0},
        {"long and sharp, in a group of 8", LARGE, {8, 1, 8, 0, 128, 0}, 2100, 40, 0},
        {"long, in a group of 20", LARGE, {20, 1, 20, 0, 128, 0}, 1100, 3, 0},
        {"very long", LARGE, {1, 1, 1, 0, 64, 0}, 21000, 4, 0},
        {"long heads of 80", LARGE, {3, 3, 1, 0, 80, 0}, 2100, 3, 0},
        {"long heads of 96", LARGE, {5, 2, 4, 1, 96, 0}, 2100, 3, 0},
        {"long heads of 256", LARGE, {4, 2, 2, 0, 256, 0}, 2100, 3, 0},
        {"long heads of 256 in a group of 6", LARGE, {8, 2, 6, 3, 256, 0}, 700, 3, 0},
        {"long heads of 512", LARGE, {9, 2, 8, 0, 512, 0}, 1100, 3, 0},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        for (lks_dtype dtype = LKS_F32; dtype <= LKS_F16; dtype++)
            run_case(&cases[i], (variant){0}, dtype);
    }
    end_cases();
}

/* Each head size and type has its own kernels on a GPU. */
void test_attention_fp8(void **state)
{
    static const struct {
        attention_case c;
        lks_mask mask;
    } cases[] = {
        {.c = {"FP8 cache, far", LARGE, {16, 2, 8, 0, 64, 0}, 1300, 2, 31}},
        {.c = {"FP8 cache, long", LARGE, {3, 3, 1, 0, 80, 0}, 700, 2, 0}},
        {.c = {"FP8 cache, long", LARGE, {5, 2, 4, 1, 96, 0}, 700, 2, 0}},
        {.c = {"FP8 cache, long", LARGE, {8, 2, 4, 0, 128, 0}, 2100, 2, 0}},
        {.c = {"FP8 cache, long", LARGE, {8, 2, 6, 3, 256, 0}, 700, 2, 0}},
        {.c = {"FP8 cache, long", LARGE, {9, 2, 8, 0, 512, 0}, 700, 2, 0}},
        {{"FP8 cache, long window", LARGE, {4, 2, 2, 0, 256, 0}, 700, 2, 0}, {.window = 300}},
        {{"FP8 cache, sparse", LARGE, {4, 1, 4, 0, 128, 0}, 900, 2, 0}, {0, 64, 2, 3, 0, 1, 1}},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        for (lks_dtype dtype = LKS_BF16; dtype <= LKS_F16; dtype++)
            run_case(&cases[i].c, (variant){cases[i].mask, .fp8 = true}, dtype);
    }
    end_cases();
}

/* A variant does the same in every type, so each case takes the next that the subject has. */
static void run_variant(const attention_case *c, variant v, size_t turn)
{
    static const lks_dtype types[] = {LKS_BF16, LKS_F32, LKS_F16, LKS_F32};
    const lks_dtype dtype = types[turn % LKS_COUNT(types)];

    run_case(c, v, supported(dtype) ? dtype : LKS_BF16);
}

void test_attention_variants(void **state)
{
    /* A mask is: window, block, local blocks, stride, first head, heads per offset, offset step. */
    static const struct {
        const char *name;
        case_size size;
        lks_heads heads;
        int length;
        lks_mask mask;
        bool alibi, sinks, fp8;
    } cases[] = {
        {"window of 1", SMALL, {4, 1, 4, 0, 128, 0}, 70, .mask = {.window = 1}},
        {"window of 2", MEDIUM, {2, 2, 1, 0, 80, 0}, 133, .mask = {.window = 2}},
        {"window of 16", MEDIUM, {3, 2, 4, 2, 64, 0}, 150, .mask = {.window = 16}},
        {"window of 37", SMALL, {4, 2, 2, 0, 96, 0}, 203, .mask = {.window = 37}},
        {"window of 64", MEDIUM, {2, 1, 2, 0, 256, 0}, 200, .mask = {.window = 64}},
        {"window of 129", SMALL, {4, 1, 4, 0, 128, 0}, 421, .mask = {.window = 129}},
        {"window of 50 in a group of 20",
         MEDIUM,
         {20, 1, 20, 0, 64, 0},
         131,
         .mask = {.window = 50}},
        {"window of 1030", MEDIUM, {1, 1, 1, 0, 64, 0}, 1400, .mask = {.window = 1030}},
        {"window past the end", MEDIUM, {2, 1, 2, 0, 64, 0}, 90, .mask = {.window = 1 << 20}},
        {"ALiBi", SMALL, {3, 3, 1, 0, 80, 0}, 131, .alibi = true},
        {"ALiBi in groups", MEDIUM, {6, 2, 4, 1, 128, 0}, 150, .alibi = true},
        {"ALiBi over spans", MEDIUM, {2, 2, 1, 0, 64, 0}, 600, .alibi = true},
        {"ALiBi in a window", MEDIUM, {4, 2, 2, 0, 96, 0}, 190, {.window = 70}, .alibi = true},
        {"sparse", SMALL, {4, 1, 4, 0, 128, 0}, 330, .mask = {0, 64, 2, 3, 0, 1, 1}},
        {"sparse in small blocks", SMALL, {6, 2, 3, 0, 64, 0}, 210, .mask = {0, 16, 1, 8, 3, 1, 1}},
        {"sparse in a group of 20",
         MEDIUM,
         {20, 1, 20, 0, 64, 0},
         120,
         .mask = {0, 16, 2, 3, 20, 1, 1}},
        {"sparse with a stride past the end",
         MEDIUM,
         {2, 1, 2, 0, 64, 0},
         200,
         .mask = {0, 32, 2, 1000, 0, 1, 0}},
        {"sparse with every block local",
         MEDIUM,
         {2, 1, 2, 0, 64, 0},
         140,
         .mask = {0, 64, 16, 8, 0, 1, 1}},
        {"sparse in a window", SMALL, {4, 1, 4, 0, 64, 0}, 340, .mask = {150, 32, 2, 3, 4, 1, 1}},
        {"sparse in a window within the local blocks",
         MEDIUM,
         {2, 1, 2, 0, 96, 0},
         260,
         .mask = {40, 48, 3, 2, 0, 1, 1}},
        {"sparse in a window with ALiBi",
         MEDIUM,
         {3, 2, 2, 1, 80, 0},
         300,
         {201, 16, 3, 4, 1, 2, 1},
         .alibi = true},
        {"sinks", SMALL, {5, 2, 4, 1, 64, 0}, 140, .sinks = true},
        {"sinks in a window", SMALL, {8, 1, 8, 0, 64, 0}, 150, {.window = 128}, .sinks = true},
        {"sinks with ALiBi", MEDIUM, {2, 2, 1, 0, 80, 0}, 70, .alibi = true, .sinks = true},
        {"long sinks", LARGE, {16, 2, 8, 0, 64, 0}, 2100, .sinks = true},
        {"window of 150", LARGE, {4, 2, 2, 0, 512, 0}, 700, .mask = {.window = 150}},
        {"window of 1024", LARGE, {4, 2, 2, 0, 256, 0}, 1500, .mask = {.window = 1024}},
        {"FP8 cache", SMALL, {3, 2, 2, 1, 128, 0}, 133, .fp8 = true},
        {"FP8 cache with ALiBi", SMALL, {2, 2, 1, 0, 80, 0}, 40, .alibi = true, .fp8 = true},
        {"FP8 cache in a window",
         SMALL,
         {4, 1, 4, 0, 64, 0},
         90,
         {.window = 37},
         .sinks = true,
         .fp8 = true},
        {"FP8 cache, wide", SMALL, {1, 1, 1, 0, 512, 0}, 20, .fp8 = true},
        {"long ALiBi", LARGE, {4, 4, 1, 0, 80, 0}, 2100, .alibi = true},
        {"long window", LARGE, {8, 2, 4, 0, 128, 0}, 4200, .mask = {.window = 1500}},
        {"long sparse", LARGE, {8, 2, 4, 0, 128, 0}, 4200, .mask = {0, 64, 16, 8, 8, 1, 1}},
        {"long sparse in small blocks",
         LARGE,
         {5, 2, 4, 1, 64, 0},
         2100,
         .mask = {0, 48, 2, 8, 5, 4, 3}},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++)
        run_variant(
            &(attention_case){cases[i].name, cases[i].size, cases[i].heads, cases[i].length, 2, 0},
            (variant){cases[i].mask, cases[i].alibi, cases[i].sinks, cases[i].fp8}, i);
    end_cases();
}

/* Every block size meets every stride. The rest take turns, at periods that mix them. */
void test_attention_sparse_sweep(void **state)
{
    static const int blocks[] = {16, 48, 64, 128, 256}, strides[] = {1, 3, 8};
    static const char *const modes[] = {"by head", "by group", "shared"};
    static const lks_heads shapes[] = {
        {4, 1, 4, 0, 128, 0}, {3, 2, 3, 2, 64, 0}, {2, 2, 1, 0, 80, 0}, {3, 2, 8, 6, 96, 0},
        {2, 1, 2, 0, 256, 0}, {5, 2, 4, 1, 64, 0}, {3, 2, 2, 1, 128, 0}};

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(blocks) * LKS_COUNT(strides); i++) {
        const size_t b = i / LKS_COUNT(strides), mode = (b + i) % LKS_COUNT(modes);
        const lks_heads heads = shapes[i % LKS_COUNT(shapes)];
        const lks_mask mask = {.block = blocks[b],
                               .local_blocks = blocks[b] < 64 ? 1 + (int)i % 4 : 1 + (int)i % 2,
                               .stride = strides[i % LKS_COUNT(strides)],
                               .first_head = heads.group * (1 + (int)i % 5) + heads.phase,
                               .heads_per_offset = mode == 1 ? heads.group : 1,
                               .offset_step = mode == 2 ? 0 : 1 + (int)i / 2 % 2};
        /* Long enough that every head has a remote block. */
        const int length = (mask.local_blocks + mask.stride) * mask.block + 21 + 2 * (int)i;
        char name[80];

        snprintf(name, sizeof name, "sparse blocks of %d, %d local, stride %d, offsets %s",
                 mask.block, mask.local_blocks, mask.stride, modes[mode]);
        run_variant(&(attention_case){name, length > 1300 ? LARGE : MEDIUM, heads, length, 2, 0},
                    (variant){.mask = mask}, i);
    }
    end_cases();
}
