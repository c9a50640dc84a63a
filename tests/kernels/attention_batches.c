#include "tests/kernels/attention_batches.h"

#include "kernels/fp8_input.h"

enum { SPARE_PAGES = 2, Q_GAP = 24 };

/* A cache on the host. A row is a page, and may end with a gap. */
typedef struct {
    int kv_heads, page_size;
    matrix elements; /* the keys, and then from `values` on the values */
    int64_t values;
    matrix scales;
} paged;

/* A batch as the kernel takes it, on the host. */
typedef struct {
    int32_t q_start[MAX_RUNS + 1], kv_len[MAX_RUNS], page_start[MAX_RUNS + 1], *pages;
    int max_q_len;
    matrix q;
    paged cache;
} arrays;

double e4m3_value(int code)
{
    const int exponent = code >> 3 & 15, fraction = code & 7;
    const double size = exponent ? ldexp(8 + fraction, exponent - 10) : ldexp(fraction, -9);

    return code & 0x80 ? -size : size;
}

/* What the cache holds of the sequence. Without FP8 there are no scales. */
static fp8_tokens stored(const sequence *s)
{
    return s->fp8.scales.data ? s->fp8 : (fp8_tokens){.k = s->k, .v = s->v};
}

static paged blank_pages(const sequence *s, int pages, int page_size)
{
    const fp8_tokens t = stored(s);
    const int gap = page_size == 16 ? 0 : 8;
    paged p = {.kv_heads = s->heads.kv_heads,
               .page_size = page_size,
               .elements = poisoned(t.k.dtype, pages, 2 * t.k.columns * page_size + gap)};

    p.values = t.k.columns * page_size;
    if (t.scales.data)
        p.scales = poisoned(t.scales.dtype, pages, t.scales.columns * page_size + gap);
    return p;
}

/* The pages start at `first_page`. The result has no `k` if the device is too small for that. */
static lks_kv_cache upload_pages(lks_device *dev, const paged *p, int64_t first_page)
{
    char *k = upload_at(dev, p->elements, first_page * p->elements.columns);

    if (!k)
        return (lks_kv_cache){0};
    return (lks_kv_cache){k, k + p->values * lks_dtype_size(p->elements.dtype),
                          p->elements.columns * (p->scales.data ? 2 : 1),
                          upload_at(dev, p->scales, first_page * p->scales.columns),
                          p->scales.columns};
}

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

typedef enum { TO_PAGE, TO_PAGE_NEGATED, FROM_PAGE } direction;

/* Copies each head of one row of `tokens` to or from a KV slot of `pages`, from `column` on. */
static void copy_heads(const paged *p, matrix pages, int64_t column, int slot, matrix tokens,
                       int token, direction way)
{
    for (int64_t h = 0; h < p->kv_heads; h++) {
        const int64_t dim = tokens.columns / p->kv_heads,
                      within = h * p->page_size + slot % p->page_size;
        void *in_page = address(pages, slot / p->page_size, column + within * dim);
        void *in_row = address(tokens, token, h * dim);

        copy_elements(way == FROM_PAGE ? in_row : in_page, way == FROM_PAGE ? in_page : in_row,
                      tokens.dtype, dim, way == TO_PAGE_NEGATED);
        for (int64_t i = 0; way == TO_PAGE_NEGATED && p->scales.data && i < dim; i++)
            ((unsigned char *)in_page)[2 * i] ^= 0x80; /* the other code of each two */
    }
}

/* Only the key is ever negated. */
static void copy_token(const paged *p, int slot, fp8_tokens t, int token, direction way)
{
    const direction unchanged = way == FROM_PAGE ? FROM_PAGE : TO_PAGE;

    copy_heads(p, p->elements, 0, slot, t.k, token, way);
    copy_heads(p, p->elements, p->values, slot, t.v, token, unchanged);
    if (t.scales.data)
        copy_heads(p, p->scales, 0, slot, t.scales, token, unchanged);
}

sequence appended(lks_device *dev, lks_rope_args a, matrix qkv, bool fp8)
{
    const lks_heads h = a.heads;
    const int64_t n = qkv.rows, kv = (int64_t)h.kv_heads * h.head_dim;
    const int pages = (int)n / h.page_size + SPARE_PAGES;
    const int32_t *slots = random_order(pages * h.page_size);
    sequence s = {.heads = h, .k = poisoned(qkv.dtype, n, kv), .v = poisoned(qkv.dtype, n, kv)};

    if (fp8)
        s.fp8 = (fp8_tokens){poisoned(LKS_BF16, n, kv / 2), poisoned(LKS_BF16, n, kv / 2),
                             poisoned(qkv.dtype, n, (int64_t)2 * h.kv_heads)};

    paged p = blank_pages(&s, pages, h.page_size);
    a.dtype = qkv.dtype;
    a.rows = (int)n;
    a.positions = upload_bytes(dev, host_alloc((size_t)n, sizeof(int32_t)), n * sizeof(int32_t));
    a.kv_slots = UPLOAD(dev, slots, n);
    a.qkv = upload(dev, qkv);
    a.cache = upload_pages(dev, &p, 0);
    dev->k->rope_append(dev, &a);

    s.q = slice(download(dev, a.qkv, qkv), 0, n, 0, (int64_t)h.q_heads * h.head_dim);
    p.elements = download(dev, a.cache.k, p.elements);
    if (fp8)
        p.scales = download(dev, a.cache.scales, p.scales);
    for (int t = 0; t < n; t++)
        copy_token(&p, slots[t], stored(&s), t, FROM_PAGE);
    return s;
}

/* Odd runs have q and k negated. That changes no score, unless a run reads another's pages. */
static void place_run(const sequence *s, const batch *b, int run, int page_size, const arrays *a)
{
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

        copy_token(&a->cache, page * page_size + j % page_size, stored(s), j,
                   run % 2 ? TO_PAGE_NEGATED : TO_PAGE);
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
    a.cache = blank_pages(s, pages, page_size);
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
        .limits = {s->heads, room * n, room * rows, room * (int)s->q.rows, b->shares,
                   s->fp8.scales.data != NULL},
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

/* All NaNs, and in leaves as the engine cuts them. */
static lks_attention_fp8 fp8_room(lks_device *dev, lks_heads heads, matrix out)
{
    const size_t bytes = lks_fp8_input_bytes((int)out.rows, (int)out.columns);
    lks_attention_fp8 room = {
        .scratch = upload_bytes(dev, memset(host_alloc(bytes, 1), 0xff, bytes), bytes),
        .n_leaves = LKS_LEAVES};

    for (int i = 0; i <= LKS_LEAVES; i++)
        room.bounds[i] = lks_leaf_start(i, heads.q_heads) * heads.head_dim;
    return room;
}

static void check_rounding(lks_device *dev, const lks_attention_args *a, matrix out)
{
    enum { OUTPUTS = 16 };
    const matrix blank = poisoned(out.dtype, LKS_LEAVES * out.rows, OUTPUTS);
    const lks_matrix shape = {LKS_MATRIX_E4M3, OUTPUTS, (int)out.columns, .group = LKS_WHOLE_ROW,
                              .fp8_input = true};
    lks_row_parallel_gemm_args gemm = {
        .dtype = out.dtype,
        .rows = (int)out.rows,
        .n_leaves = LKS_LEAVES,
        .x = a->out,
        .w = random_quantised(dev, shape, poisoned(LKS_F32, OUTPUTS, out.columns)),
        .fp8_scratch = a->fp8.scratch,
        .leaves_apart = true};
    matrix leaves[2];

    memcpy(gemm.bounds, a->fp8.bounds, sizeof gemm.bounds);
    for (int i = 0; i < 2; i++) {
        gemm.fp8_ready = i == 0;
        gemm.out = upload(dev, blank);
        dev->k->row_parallel_gemm(dev, &gemm);
        leaves[i] = download(dev, gemm.out, blank);
    }
    expect_same("products of the rounded output", leaves[0], leaves[1]);
}

matrix run_batch(lks_device *dev, const sequence *s, const batch *b, layout l)
{
    const arrays host = lay_out(s, b, l.page_size);
    const int64_t first_page = l.far ? l.far / host.cache.elements.columns : 0;
    const matrix blank = poisoned(s->q.dtype, host.q.rows, s->q.columns);
    const lks_kv_cache cache = upload_pages(dev, &host.cache, first_page);

    if (!cache.k)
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
        .cache = cache,
        .out = upload(dev, blank),
        .fp8 = l.rounds ? fp8_room(dev, s->heads, blank) : (lks_attention_fp8){0},
    };
    void *next_layer = l.roomy ? upload(dev, blank) : NULL;

    dev->k->attention(dev, &a);
    if (l.rounds)
        check_rounding(dev, &a, blank);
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
