/* Memory, events and graphs, and the kernels that only move or make up values. */
#include "kernels/noise.h"
#include "tests/kernels/tests.h"

static void check_allocation(lks_device *dev, size_t bytes)
{
    const matrix ones = poisoned(LKS_F32, 1, (int64_t)bytes / 4);
    const matrix zeros = {LKS_F32, 1, ones.columns, host_alloc(bytes, 1)};

    for (int use = 0; use < 2; use++) { /* The second may get the first one's memory. */
        void *memory = dev->k->alloc(dev, bytes);

        if (!memory || (uintptr_t)memory % 256) {
            report("alloc returned %p", memory);
            return;
        }
        expect_same("fresh", download(dev, memory, zeros), zeros);
        dev->k->copy(dev, memory, upload(dev, ones), bytes);
        dev->k->read(dev, memory, bytes / 256 * 256);
        expect_same("copied and read", download(dev, memory, ones), ones);
        dev->k->free(dev, memory);
    }

    void *dirty = upload(dev, ones);
    dev->k->zero(dev, dirty, bytes);
    expect_same("zeroed", download(dev, dirty, zeros), zeros);
}

void test_memory(void **state)
{
    static const size_t sizes[] = {0, 4, 256, 70004, 5 << 20};
    lks_device *dev = rig.subject;
    size_t free_bytes, total_bytes;

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(sizes); i++) {
        if (begin_case(SMALL, "memory: %zu bytes", sizes[i]))
            check_allocation(dev, sizes[i]);
    }
    if (begin_case(MEDIUM, "memory: limits")) {
        dev->k->memory(dev, &free_bytes, &total_bytes);
        if (free_bytes < 1 << 20 || free_bytes > total_bytes)
            report("%zu bytes are free of %zu", free_bytes, total_bytes);
        if (device_alloc(dev, (size_t)PTRDIFF_MAX))
            report("an impossible allocation succeeded");
        dev->k->free(dev, NULL);
        dev->k->free_host(dev, NULL);
        check_allocation(dev, 256);
    }
    end_cases();
}

static void check_events(lks_device *dev)
{
    const lks_kernels *k = dev->k;
    const matrix want = random_matrix(LKS_F32, 1, 1 << 16, 1);
    const matrix got = {LKS_F32, 1, want.columns, k->alloc_host(dev, bytes_of(want))};
    const void *memory = upload(dev, want);
    lks_event *before = k->event_create(dev), *after = k->event_create(dev);
    lks_error err;

    k->range_push(dev, "copy");
    k->event_record(dev, before);
    k->copy(dev, got.data, memory, bytes_of(want));
    k->event_record(dev, after);
    k->range_pop(dev);
    if (k->event_wait(dev, after, &err) != LKS_OK || k->check(dev, &err) != LKS_OK)
        report("%s", err.message);
    expect_same("after the event", got, want);
    if (!(k->event_seconds(dev, before, after) > 0))
        report("a copy took %g s", k->event_seconds(dev, before, after));
    k->event_destroy(dev, before);
    k->event_destroy(dev, after);
    k->free_host(dev, got.data);
}

/* Each kernel doubles what the last one wrote, so none may be lost or start early. */
static void check_graph(lks_device *dev)
{
    enum { KERNELS = 5, LAUNCHES = 3, COUNT = 1 << 14 };
    const matrix start = random_matrix(LKS_BF16, 1, COUNT, 1), want = poisoned(LKS_BF16, 1, COUNT);
    void *x = upload(dev, start);
    lks_graph *graph;
    lks_error err;

    dev->k->graph_begin(dev);
    for (int i = 0; i < KERNELS; i++)
        dev->k->combine(dev, &(lks_combine_args){LKS_BF16, COUNT, {{x, x}}, x});
    if (dev->k->graph_end(dev, &graph, &err) != LKS_OK) {
        report("%s", err.message);
        return;
    }
    expect_same("recorded", download(dev, x, start), start);
    for (int i = 0; i < LAUNCHES; i++)
        dev->k->graph_launch(dev, graph);
    for (int i = 0; i < COUNT; i++)
        set(want, 0, i, ldexp(get(start, 0, i), KERNELS * LAUNCHES));
    expect_same("launched", download(dev, x, start), want);
    dev->k->graph_destroy(dev, graph);
}

void test_events_and_graphs(void **state)
{
    (void)state;
    if (begin_case(SMALL, "events"))
        check_events(rig.subject);
    if (rig.subject->k->graph_begin && begin_case(SMALL, "graphs"))
        check_graph(rig.subject);
    end_cases();
}

static void check_fill(lks_fill_args a)
{
    const matrix want = poisoned(a.dtype, 2 * (int64_t)a.rows, a.stride);

    a.out = upload(rig.subject, want);
    rig.subject->k->fill(rig.subject, &a);
    for (int r = 0, row = 0; r < a.rows; r++, row++) {
        if (a.run && r && r % a.run == 0)
            row += a.run;
        for (int c = 0; c < a.columns; c++)
            set(want, row, c,
                a.scale * lks_dummy_weight(a.tensor, (uint32_t)(a.first_row + r),
                                           (uint32_t)(a.first_column + c)));
    }
    expect_same("weights", download(rig.subject, a.out, want), want);
}

void test_fill(void **state)
{
    static const struct {
        const char *name;
        lks_fill_args args;
    } cases[] = {
        {"one element", {LKS_F32, 1, 0, 0, 1, 1, 1, NULL, 1, 0}},
        {"a block of a wider matrix", {LKS_BF16, 7, 100, 48, 37, 1100, 0.02f, NULL, 1200, 0}},
        {"gate rows", {LKS_F16, 9, 64, 0, 24, 80, 0.5f, NULL, 80, LKS_GATE_RUN}},
        {"no rows", {LKS_BF16, 2, 0, 0, 0, 16, 1, NULL, 16, 0}},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        if (begin_case(SMALL, "fill: %s", cases[i].name))
            check_fill(cases[i].args);
    }
    end_cases();
}

static void check_embed(lks_embed_args a)
{
    lks_device *dev = rig.subject;
    const matrix table =
        random_matrix(lks_traits_of(a.table.format).dtype, a.table.n, a.table.k, 1);
    const matrix want = poisoned(a.dtype, a.rows, a.table.k);
    int32_t *tokens = host_alloc((size_t)a.rows, sizeof *tokens);

    a.out = upload(dev, want);
    for (int t = 0; t < a.rows; t++) {
        const int row = t % (a.table.n + 2) - 1; /* from one before the shard to one after it */

        tokens[t] = a.first_token + row;
        for (int c = 0; c < a.table.k; c++)
            set(want, t, c, row >= 0 && row < a.table.n ? get(table, row, c) : 0);
    }
    a.tokens = UPLOAD(dev, tokens, a.rows);
    a.table.data = upload(dev, table);
    dev->k->embed(dev, &a);
    expect_same("rows", download(dev, a.out, want), want);
}

void test_embed(void **state)
{
    static const struct {
        const char *name;
        lks_embed_args args;
    } cases[] = {
        {"narrow", {LKS_BF16, 9, 1, .table = {LKS_MATRIX_BF16, 5, 16, .data = NULL}}},
        {"wide", {LKS_F16, 70, 2048, .table = {LKS_MATRIX_F16, 33, 4112, .data = NULL}}},
        {"an empty shard", {LKS_BF16, 3, 4096, .table = {LKS_MATRIX_BF16, 0, 64, .data = NULL}}},
        {"no rows", {LKS_BF16, 0, 1, .table = {LKS_MATRIX_BF16, 2, 64, .data = NULL}}},
        {"float32", {LKS_F32, 9, 1, .table = {LKS_MATRIX_F32, 5, 48, .data = NULL}}},
        {"widened", {LKS_F32, 9, 1, .table = {LKS_MATRIX_BF16, 5, 48, .data = NULL}}},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        if (supported(cases[i].args.dtype) && begin_case(SMALL, "embed: %s", cases[i].name))
            check_embed(cases[i].args);
    }
    end_cases();
}
