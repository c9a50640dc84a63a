/* A value that is not finite, taken through rope_append and attention, must spoil the rows that see
 * its token, and change no bit of any other. */
#include "tests/kernels/attention_batches.h"
#include "tests/kernels/tests.h"

enum { LENGTH = 150, BAD_TOKEN = 70, BAD_HEAD = 1, GROUP = 2, KV_HEADS = 2 };

/* With one token in a page, a row of the cache is a token's keys and then its values. */
static sequence appended(matrix qkv, int head_dim, lks_mask mask)
{
    lks_device *dev = rig.subject;
    const int64_t kv = (int64_t)KV_HEADS * head_dim;
    const matrix blank = poisoned(qkv.dtype, LENGTH, 2 * kv);
    char *cache = upload(dev, blank);
    int32_t slots[LENGTH];

    for (int t = 0; t < LENGTH; t++)
        slots[t] = t;

    const lks_rope_args a = {
        .dtype = qkv.dtype,
        .rows = LENGTH,
        .heads = {GROUP * KV_HEADS, KV_HEADS, GROUP, 0, head_dim, 1},
        .positions = UPLOAD(dev, slots, LENGTH),
        .kv_slots = UPLOAD(dev, slots, LENGTH),
        .qkv = upload(dev, qkv),
        .cache = {cache, cache + kv * lks_dtype_size(qkv.dtype), 2 * kv},
    };
    dev->k->rope_append(dev, &a);

    const matrix stored = download(dev, cache, blank);
    return (sequence){a.heads, slice(qkv, 0, LENGTH, 0, GROUP * kv),
                      slice(stored, 0, LENGTH, 0, kv), slice(stored, 0, LENGTH, kv, kv),
                      .mask = mask};
}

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

static void check_overflow(lks_dtype dtype, int head_dim, lks_mask mask, double bad)
{
    const matrix qkv = random_matrix(dtype, LENGTH, (int64_t)(GROUP + 2) * KV_HEADS * head_dim, 1);
    const sequence clean = appended(qkv, head_dim, mask);

    set(qkv, BAD_TOKEN, ((GROUP + 1) * KV_HEADS + BAD_HEAD) * head_dim + random_below(head_dim),
        bad);

    const sequence spoilt = appended(qkv, head_dim, mask);
    check_run(&clean, &spoilt, LENGTH, LENGTH);
    check_run(&clean, &spoilt, 5, BAD_TOKEN + 2); /* as a round of drafts */
}

void test_overflow(void **state)
{
    static const struct {
        int head_dim, window;
        double bad;
    } cases[] = {{128, 0, INFINITY}, {64, 20, NAN}, {80, 0, -INFINITY}};

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        for (lks_dtype dtype = LKS_F32; dtype <= LKS_F16; dtype++) {
            if (supported(dtype) &&
                begin_case(SMALL, "overflow: %g in heads of %d, window %d, %s", cases[i].bad,
                           cases[i].head_dim, cases[i].window, lks_dtype_name(dtype)))
                check_overflow(dtype, cases[i].head_dim, (lks_mask){.window = cases[i].window},
                               cases[i].bad);
        }
    }
    end_cases();
}
