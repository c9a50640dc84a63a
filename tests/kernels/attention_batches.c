#include "tests/kernels/attention_batches.h"

enum { SPARE_PAGES = 2, Q_GAP = 24 };

/* A batch as the kernel takes it, on the host. */
typedef struct {
    int32_t q_start[MAX_RUNS + 1], kv_len[MAX_RUNS], page_start[MAX_RUNS + 1], *pages;
    int max_q_len;
    matrix q, cache; /* a row of the cache is a page: its keys, its values and perhaps a gap */
} arrays;

void add_run(batch *b, const sequence *s, int rows, int kv_len)
{
    if (kv_len <= s->q.rows && (rows <= kv_len || kv_len == 0) && b->n_runs < MAX_RUNS) {
        b->runs[b->n_runs].rows = rows;
        b->runs[b->n_runs++].kv_len = kv_len;
    }
}

void add_sharing_run(batch *b, const sequence *s, int rows, int kv_len, int shared)
{
    const int run = b->n_runs;

    add_run(b, s, rows, kv_len);
    b->shares = true;
    if (run >= 2 && run < b->n_runs)
        b->runs[run].shared = LKS_MIN(shared, LKS_MIN(kv_len, b->runs[run - 2].kv_len));
}

static void copy_elements(void *to, const void *from, lks_dtype dtype, int64_t count, bool negate)
{
    const size_t size = lks_dtype_size(dtype);

    memcpy(to, from, (size_t)count * size);
    for (int64_t i = 1; negate && i <= count; i++)
        ((unsigned char *)to)[(size_t)i * size - 1] ^= 0x80;
}

/* Odd runs have q and k negated. That changes no score, unless a run reads another's pages. */
static void place_run(const sequence *s, const batch *b, int run, int page_size, const arrays *a)
{
    const int64_t dim = s->heads.head_dim, values = s->k.columns * page_size;
    const int rows = b->runs[run].rows, kv_len = b->runs[run].kv_len;
    const int first_key = s->mask.window ? LKS_MAX(0, kv_len - rows + 1 - s->mask.window) : 0;

    for (int i = 0; i < first_key / page_size; i++)
        a->pages[a->page_start[run] + i] = a->pages[a->page_start[b->n_runs]]; /* a spare one */
    for (int i = 0; i < b->runs[run].shared / page_size; i++)
        a->pages[a->page_start[run] + i] = a->pages[a->page_start[run - 2] + i];
    for (int r = 0; r < rows && kv_len; r++)
        copy_elements(address(a->q, a->q_start[run] + r, 0), address(s->q, kv_len - rows + r, 0),
                      s->q.dtype, s->q.columns, run % 2);
    for (int j = first_key; j < kv_len; j++) {
        const int page = a->pages[a->page_start[run] + j / page_size];

        for (int64_t h = 0; h < s->heads.kv_heads; h++) {
            const int64_t at = (h * page_size + j % page_size) * dim;

            copy_elements(address(a->cache, page, at), address(s->k, j, h * dim), s->q.dtype, dim,
                          run % 2);
            copy_elements(address(a->cache, page, values + at), address(s->v, j, h * dim),
                          s->q.dtype, dim, false);
        }
    }
}

/* Pages are shuffled, and all that no run should read is NaN: the keys behind its window too. */
static arrays lay_out(const sequence *s, const batch *b, int page_size)
{
    arrays a = {0};

    for (int i = 0; i < b->n_runs; i++) {
        a.q_start[i + 1] = a.q_start[i] + b->runs[i].rows;
        a.kv_len[i] = b->runs[i].kv_len;
        a.page_start[i + 1] = a.page_start[i] + LKS_CEIL_DIV(a.kv_len[i], page_size);
        a.max_q_len = LKS_MAX(a.max_q_len, b->runs[i].rows);
    }

    const int pages = a.page_start[b->n_runs] + SPARE_PAGES;
    a.pages = random_order(pages);
    a.q = poisoned(s->q.dtype, a.q_start[b->n_runs], s->q.columns + Q_GAP);
    a.cache = poisoned(s->q.dtype, pages, 2 * s->k.columns * page_size + (page_size == 16 ? 0 : 8));
    for (int i = 0; i < b->n_runs; i++)
        place_run(s, b, i, page_size, &a);
    return a;
}

static lks_attention_batch plan(lks_device *dev, const sequence *s, const batch *b, layout l,
                                const arrays *a)
{
    const int n = b->n_runs, rows = (int)a->q.rows, room = l.roomy ? 3 : 1;
    lks_attention_batch planned = {
        .dtype = s->q.dtype,
        .limits = {s->heads, room * n, room * rows, room * (int)s->q.rows, b->shares},
        .mask = s->mask,
        .n_seqs = n,
        .rows = rows,
        .max_q_len = LKS_MIN(room * a->max_q_len, rows),
        .q_start = UPLOAD(dev, a->q_start, n + 1),
        .kv_len = UPLOAD(dev, a->kv_len, n),
        .page_start = UPLOAD(dev, a->page_start, n),
        .pages = UPLOAD(dev, a->pages, a->page_start[n]),
        .shared_prefixes = b->shares && !s->slopes.data,
    };

    planned.limits.heads.page_size = l.page_size;

    const size_t bytes = dev->k->attention_workspace(dev, &planned.limits);
    planned.workspace = upload_bytes(dev, host_alloc(bytes, 1), bytes);
    dev->k->attention_plan(dev, &planned);
    return planned;
}

matrix run_batch(lks_device *dev, const sequence *s, const batch *b, layout l)
{
    const arrays host = lay_out(s, b, l.page_size);
    const int64_t stride = host.cache.columns, first_page = l.far ? l.far / stride : 0;
    const matrix blank = poisoned(s->q.dtype, host.q.rows, s->q.columns);
    char *cache = upload_at(dev, host.cache, first_page * stride);

    if (!cache)
        return (matrix){0};
    for (int i = 0; i < host.page_start[b->n_runs]; i++)
        host.pages[i] += (int32_t)first_page;

    lks_attention_args a = {
        .batch = plan(dev, s, b, l, &host),
        .scale = scale_of(s),
        .slopes = upload(dev, s->slopes),
        .sinks = upload(dev, s->sinks),
        .q = upload(dev, host.q),
        .q_stride = (int)host.q.columns,
        .cache = {cache, cache + s->k.columns * l.page_size * lks_dtype_size(blank.dtype), stride},
        .out = upload(dev, blank),
    };
    void *next_layer = l.roomy ? upload(dev, blank) : NULL;

    dev->k->attention(dev, &a);
    if (!next_layer)
        return download(dev, a.out, blank);

    const void *first_layer = a.out;
    a.out = next_layer;
    dev->k->attention(dev, &a);

    const matrix out = download(dev, first_layer, blank);
    expect_same(label("%s, on the same plan again", b->name), download(dev, a.out, blank), out);
    return out;
}

void check_batch(lks_device *dev, const sequence *s, const batch *b, layout l)
{
    const size_t mark = memory_mark();
    const matrix got = run_batch(dev, s, b, l);

    if (!got.data)
        return;

    const matrix want = poisoned(got.dtype, got.rows, got.columns);
    for (int i = 0, row = 0; i < b->n_runs; row += b->runs[i++].rows) {
        if (b->runs[i].kv_len)
            copy_elements(address(want, row, 0),
                          address(s->out, b->runs[i].kv_len - b->runs[i].rows, 0), got.dtype,
                          b->runs[i].rows * got.columns, false);
    }
    expect_same(label("%s, pages of %d%s%s", b->name, l.page_size, l.far ? ", far" : "",
                      dev == rig.twin ? ", on the twin" : ""),
                got, want);
    release_since(mark);
}
