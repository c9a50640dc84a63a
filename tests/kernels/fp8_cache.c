/* What rope_append writes to an FP8 cache must follow, to the bit, from what it writes to a plain
 * one. attention.c has the tests of reading it. */
#include <float.h>

#include "tests/kernels/attention_batches.h"
#include "tests/kernels/tests.h"

enum { TOKENS = 24, KV_HEADS = 3, LARGEST_CODE = 0x7e };

typedef struct {
    int head_dim, page_size;
    bool fixed, normed;
} append_case;

/* By search. Of two that are as near, the even one. */
static int nearest_code(float x)
{
    int best = 0;

    for (int code = 1; code <= LARGEST_CODE; code++) {
        const double middle = (e4m3_value(code - 1) + e4m3_value(code)) / 2;

        if (fabsf(x) > middle || (fabsf(x) == middle && code % 2 == 0))
            best = code;
    }
    return best | (signbit(x) ? 0x80 : 0);
}

static double largest_finite(lks_dtype dtype)
{
    return dtype == LKS_F16 ? 65504 : dtype == LKS_BF16 ? 0x1.fep127 : FLT_MAX;
}

/* Tokens of very different sizes. One is all zeros, and one reaches the type's limit. */
static matrix spread_tokens(lks_dtype dtype, int64_t width, bool extremes)
{
    const matrix qkv = random_matrix(dtype, TOKENS, width, 1);

    for (int t = 0; t < TOKENS; t++) {
        for (int64_t i = 0; i < width; i++) {
            const double x = get(qkv, t, i) * exp2((double)(t - 14 - i % 3 * 7));

            set(qkv, t, i, t == 0 ? 0 : t == 1 && extremes && i % 2 ? largest_finite(dtype) : x);
        }
    }
    return qkv;
}

/* `fixed` is 0 if the scale is the head's own. */
static void check_head(const char *what, matrix x, const uint8_t *codes, float scale, float fixed)
{
    const double least = x.dtype == LKS_F16 ? 0x1p-14 : 0x1p-100;
    const double most = x.dtype == LKS_F16 ? 144 : 144 * 0x1p112;
    double top = 0;

    for (int i = 0; i < x.columns; i++)
        top = fmax(top, fabs(get(x, 0, i)));

    const double want = round_to(x.dtype, fmin(fmax(fixed ? fixed : top / 448, least), most));
    if (scale != want)
        report("%s: the scale is %a, not %a", what, scale, want);
    for (int i = 0; i < x.columns; i++) {
        const double was = get(x, 0, i), now = round_to(x.dtype, e4m3_value(codes[i]) * scale);
        const bool near = fabs(now - was) <= 0.07 * fabs(was) + 0x1p-10 * scale;

        if (codes[i] != nearest_code((float)was / scale) || (!fixed && !near)) {
            report("%s: %a at %d became %a, code %#x", what, was, i, now, codes[i]);
            return;
        }
    }
}

static void check_append(const append_case *c, lks_dtype dtype)
{
    static const float fixed[KV_HEADS * 2] = {1, 0.013f, 3e-4f, 0, 1e-9f, 700};
    lks_device *dev = rig.subject;
    const int64_t dim = c->head_dim;
    const matrix qkv = spread_tokens(dtype, (1 + 2 * KV_HEADS) * dim, !c->normed);
    lks_rope_args a = {.heads = {1, KV_HEADS, 1, 0, c->head_dim, c->page_size},
                       .fixed_scales = c->fixed ? UPLOAD(dev, fixed, LKS_COUNT(fixed)) : NULL};

    if (c->normed) {
        a.rotary_dim = 32;
        a.rope = upload(dev, random_matrix(LKS_F32, 1, a.rotary_dim, 1));
        a.q_norm = a.k_norm = upload(dev, random_matrix(LKS_F32, 1, dim, 1));
        a.eps = 1e-6f;
    }

    const sequence plain = appended(dev, a, qkv, false), got = appended(dev, a, qkv, true);
    expect_same("q", got.q, plain.q);
    for (int t = 0; t < TOKENS; t++) {
        for (int i = 0; i < 2 * KV_HEADS; i++)
            check_head(label("token %d, head %d, %c", t, i / 2, "kv"[i % 2]),
                       slice(i % 2 ? plain.v : plain.k, t, 1, i / 2 * dim, dim),
                       address(i % 2 ? got.fp8.v : got.fp8.k, t, i / 2 * dim / 2),
                       (float)get(got.fp8.scales, t, i), c->fixed ? fixed[i] : 0);
    }
}

void test_fp8_append(void **state)
{
    static const append_case cases[] = {
        {64, 16, false, false}, {80, 1, false, true},   {96, 4, true, false},
        {128, 16, true, true},  {256, 2, false, false}, {512, 16, false, true},
    };

    (void)state;
    for (const append_case *c = cases; c < cases + LKS_COUNT(cases); c++) {
        for (lks_dtype dtype = LKS_F32; dtype <= LKS_F16; dtype++) {
            if (supported(dtype) &&
                begin_case(SMALL, "rope: FP8 cache, heads of %d, %s scales, %s", c->head_dim,
                           c->fixed ? "fixed" : "own", lks_dtype_name(dtype)))
                check_append(c, dtype);
        }
    }
    end_cases();
}
