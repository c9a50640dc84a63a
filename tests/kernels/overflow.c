/* A value that is not finite, taken through rope_append and attention, must spoil the rows that see
 * its token, and change no bit of any other. */
#include "tests/kernels/attention_batches.h"
#include "tests/kernels/tests.h"

enum { LENGTH = 150, BAD_TOKEN = 70, BAD_HEAD = 1, GROUP = 2, KV_HEADS = 2 };

static bool all_finite(matrix m)
{
    for (int64_t i = 0; i < m.columns; i++) {
        if (!isfinite(get(m, 0, i)))
            return false;
    }
    return true;
}

static void check_run(const sequence *clean, const sequence *spoilt, int rows, int kv_len)
{
    const int64_t dim = clean->heads.head_dim;
    const int reach = clean->mask.window ? clean->mask.window : LENGTH;
    const layout pages = {.page_size = 16};
    batch b = {.name = "one run"};

    add_run(&b, clean, rows, kv_len);

    const matrix want = run_batch(rig.subject, clean, &b, pages);
    const matrix got = run_batch(rig.subject, spoilt, &b, pages);
    for (int i = 0; i < rows * clean->heads.q_heads; i++) {
        const int row = i % rows, head = i / rows, behind = kv_len - rows + row - BAD_TOKEN;
        const bool sees = head / GROUP == BAD_HEAD && behind >= 0 && behind < reach;
        const matrix mine = slice(got, row, 1, head * dim, dim);

        if (sees ? all_finite(mine)
                 : memcmp(mine.data, address(want, row, head * dim), bytes_of(mine)) != 0) {
            report("row %d of %d, head %d: %s", row, rows, head, sees ? "finite" : "changed");
            return;
        }
    }
}

static void check_overflow(lks_dtype dtype, int head_dim, lks_mask mask, double bad, bool fp8)
{
    const lks_rope_args plain = {.heads = {GROUP * KV_HEADS, KV_HEADS, GROUP, 0, head_dim, 1}};
    const matrix qkv = random_matrix(dtype, LENGTH, (int64_t)(GROUP + 2) * KV_HEADS * head_dim, 1);
    sequence clean = appended(rig.subject, plain, qkv, fp8);

    set(qkv, BAD_TOKEN, ((GROUP + 1) * KV_HEADS + BAD_HEAD) * head_dim + random_below(head_dim),
        bad);

    sequence spoilt = appended(rig.subject, plain, qkv, fp8);
    clean.mask = spoilt.mask = mask;
    check_run(&clean, &spoilt, LENGTH, LENGTH);
    check_run(&clean, &spoilt, 5, BAD_TOKEN + 2); /* as a round of drafts */
}

void test_overflow(void **state)
{
    static const struct {
        int head_dim, window;
        double bad;
        bool fp8;
    } cases[] = {{128, 0, INFINITY, false},
                 {64, 20, NAN, false},
                 {80, 0, -INFINITY, false},
                 {64, 0, NAN, true},
                 {96, 20, INFINITY, true}};

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        for (lks_dtype dtype = LKS_F32; dtype <= LKS_F16; dtype++) {
            if (supported(dtype) &&
                begin_case(SMALL, "overflow: %g in heads of %d, window %d%s, %s", cases[i].bad,
                           cases[i].head_dim, cases[i].window, cases[i].fp8 ? ", FP8 cache" : "",
                           lks_dtype_name(dtype)))
                check_overflow(dtype, cases[i].head_dim, (lks_mask){.window = cases[i].window},
                               cases[i].bad, cases[i].fp8);
        }
    }
    end_cases();
}
