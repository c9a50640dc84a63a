/* Layers of experts. The router's inputs are coarse, so that its logits are exact in any order and
 * often tie: the chosen ids must then be the reference's, on any device. */
#include "tests/kernels/experts.h"

#include "tests/kernels/tests.h"

enum {
    BIASES = 1,
    WHOLE_SOFTMAX = 2, /* the weights are not renormalised */
    EXPERT_SCALE = 4,
    SHARED_GATE = 8,
    ALL_TIED = 16, /* so that all tokens take the first experts, and the others none */
    FP8_INPUT = 32,
};

typedef struct {
    const char *name;
    case_size size;
    int rows, hidden, width, n_experts, top_k;
    lks_epilogue epilogue;
    unsigned features;
    int shared_width;
    lks_matrix_format format; /* with a group; otherwise the weights are dense */
    int group;
} experts_case;

typedef struct {
    matrix x, router_x; /* without router_x, the routes are given */
    const int32_t *live;
    routes routes;
    matrix root;
} batch;

static matrix coarse_matrix(lks_dtype dtype, int64_t rows, int64_t columns, double step)
{
    const matrix m = poisoned(dtype, rows, columns);

    for (int64_t i = 0; i < rows * columns; i++)
        set(m, 0, i, (random_below(3) - 1) * step);
    return m;
}

static matrix weights_of(lks_dtype dtype, int rows, int columns)
{
    return random_matrix(dtype, rows, columns, 3 / sqrtf((float)columns));
}

static matrix vector_if(bool wanted, int64_t length, float scale)
{
    return wanted ? random_matrix(LKS_F32, 1, length, scale) : (matrix){0};
}

static expert_stack make_stack(const experts_case *c, lks_dtype dtype, int n, int k)
{
    const int rows = c->n_experts * n;
    expert_stack s = {.bias = vector_if(c->features & BIASES, rows, 0.5f)};

    if (c->group) {
        s.decoded = poisoned(dtype, rows, k);
        s.on_device = random_quantised(
            rig.subject, (lks_matrix){c->format, rows, k, .group = c->group}, s.decoded);
    } else {
        s.decoded = weights_of(dtype, rows, k);
        s.on_device = lks_dense_matrix(dtype, rows, k, upload(rig.subject, s.decoded));
    }
    s.on_device.experts = c->n_experts;
    s.on_device.fp8_input = c->features & FP8_INPUT;
    return s;
}

static expert_layer make_layer(const experts_case *c, lks_dtype dtype)
{
    const double step = c->features & ALL_TIED ? 0 : ldexp(2, -ilogb(c->hidden) / 2);
    expert_layer l = {dtype, c->hidden, c->n_experts, c->top_k, c->epilogue, .limit = 1.5f};

    l.renormalise = !(c->features & WHOLE_SOFTMAX);
    l.router = coarse_matrix(dtype, c->n_experts, c->hidden, step);
    if (c->features & BIASES)
        l.router_bias = coarse_matrix(LKS_F32, 1, c->n_experts, step);
    l.expert_scale = vector_if(c->features & EXPERT_SCALE, c->n_experts, 2);
    l.up = make_stack(c, dtype, 2 * c->width, c->hidden);
    l.down = make_stack(c, dtype, c->hidden, c->width);
    l.shared_up = weights_of(dtype, 2 * c->shared_width, c->hidden);
    l.shared_down = weights_of(dtype, c->hidden, c->shared_width);
    l.shared_gate = vector_if(c->features & SHARED_GATE, c->hidden, 3 / sqrtf((float)c->hidden));
    l.shared_unit = c->shared_width % LKS_FFN_TILE ? 16 : LKS_FFN_TILE;
    return l;
}

static lks_matrix share_of(const expert_stack *s, int first, int end, const float **bias)
{
    lks_matrix share = lks_matrix_expert(&s->on_device, first);

    *bias = upload(rig.subject, slice(s->bias, 0, 1, (int64_t)first * share.n,
                                      (int64_t)(end - first) * share.n));
    share.experts = end - first;
    share.n *= share.experts;
    return share;
}

static lks_matrix dense_of(matrix w)
{
    return lks_dense_matrix(w.dtype, (int)w.rows, (int)w.columns, upload(rig.subject, w));
}

static lks_shared_expert shared_share(const expert_layer *l, int first_leaf, int n_leaves)
{
    const int64_t first = shared_leaf_start(l, first_leaf);
    const int64_t width = shared_leaf_start(l, first_leaf + n_leaves) - first;
    lks_shared_expert s = {.up = dense_of(slice(l->shared_up, 2 * first, 2 * width, 0, l->hidden)),
                           .down = dense_of(slice(l->shared_down, 0, l->hidden, first, width)),
                           .gate = upload(rig.subject, l->shared_gate)};

    for (int i = 0; i <= n_leaves; i++)
        s.bounds[i] = shared_leaf_start(l, first_leaf + i) - (int)first;
    return s;
}

static lks_experts_args rank_args(const expert_layer *l, const batch *b, int rank, int ranks)
{
    lks_device *dev = rig.subject;
    const int first = lks_rank_leaf(rank, ranks), end = lks_rank_leaf(rank + 1, ranks);
    const int first_expert = first * l->n_experts / 8, end_expert = end * l->n_experts / 8;
    lks_experts_args a = {.dtype = l->dtype,
                          .rows = (int)b->x.rows,
                          .hidden = l->hidden,
                          .n_experts = l->n_experts,
                          .top_k = l->top_k,
                          .first_leaf = first,
                          .n_leaves = end - first,
                          .x = upload(dev, b->x),
                          .live = UPLOAD(dev, b->live, b->x.rows),
                          .router = {upload(dev, b->router_x), dense_of(l->router),
                                     upload(dev, l->router_bias), upload(dev, l->expert_scale),
                                     l->renormalise},
                          .ids = UPLOAD(dev, b->routes.ids, b->x.rows * l->top_k),
                          .weights = upload(dev, b->routes.weights),
                          .epilogue = l->epilogue,
                          .limit = l->limit,
                          .shared = shared_share(l, first, end - first)};

    a.up = share_of(&l->up, first_expert, end_expert, &a.up_bias);
    a.down = share_of(&l->down, first_expert, end_expert, &a.down_bias);
    return a;
}

/* Runs each rank's share of the layer, and fills in the root and any routes. */
static batch run(lks_device *dev, const expert_layer *l, batch b, int ranks)
{
    const int64_t rows = b.x.rows, count = rows * l->top_k;
    lks_combine_args combine = {.dtype = l->dtype, .count = rows * l->hidden};
    lks_experts_args a = {0};

    b.root = poisoned(l->dtype, rows, l->hidden);
    if (b.router_x.data)
        b.routes = (routes){host_alloc(count, sizeof(int32_t)), poisoned(LKS_F32, rows, l->top_k)};
    for (int rank = 0; rank < ranks; rank++) {
        a = rank_args(l, &b, rank, ranks);

        const unsigned mask = lks_subtree_mask(a.first_leaf, a.first_leaf + a.n_leaves, LKS_LEAVES);
        const int64_t workspace = (int64_t)dev->k->experts_workspace(dev, &a) / 4;

        a.workspace = upload(dev, poisoned(LKS_F32, 1, workspace));
        a.out = upload(dev, poisoned(l->dtype, a.n_leaves * rows, l->hidden));
        dev->k->experts(dev, &a);
        for (int i = 0; i < a.n_leaves; i++) {
            if (mask >> (a.first_leaf + i) & 1)
                combine.parts.at[a.first_leaf + i] = (char *)a.out + i * bytes_of(b.root);
        }
    }
    combine.out = upload(dev, b.root);
    dev->k->combine(dev, &combine);
    b.root = download(dev, combine.out, b.root);
    b.routes.weights = download(dev, a.weights, b.routes.weights);
    download_bytes(dev, b.routes.ids, a.ids, count * sizeof(int32_t));
    return b;
}

static matrix rows_of(matrix m, int64_t first, int64_t rows)
{
    return slice(m, first, rows, 0, m.columns);
}

static batch part_of(batch b, int64_t first, int64_t rows)
{
    return (batch){.x = rows_of(b.x, first, rows), .router_x = rows_of(b.router_x, first, rows)};
}

/* With a gate, the reference's is not quite the kernel's. */
static void expect_dense_gemms(const char *what, const expert_layer *l, batch b)
{
    const matrix want = from_dense_gemms(l, b.x, b.routes);

    if (l->shared_gate.data)
        expect_close(what, b.root, want, (tolerance){4 * epsilon(l->dtype), 4 * epsilon(l->dtype)});
    else
        expect_same(what, b.root, want);
}

static void check_references(const expert_layer *l, batch whole)
{
    const routes want = reference_routes(l, whole.router_x);
    const double error = l->up.on_device.fp8_input ? 0.05 : 2 * epsilon(l->dtype);

    expect_ints("ids", whole.routes.ids, want.ids, whole.x.rows * l->top_k);
    expect_close("weights", whole.routes.weights, want.weights, (tolerance){1e-5, 0});
    for (int64_t token = 0; token < whole.x.rows; token += whole.x.rows / 3 + 1) {
        const matrix row = reference_token(l, whole.x, want, token);
        double largest = 0;

        for (int c = 0; c < l->hidden; c++)
            largest = fmax(largest, fabs(get(row, 0, c)));
        expect_close(label("token %d", (int)token), rows_of(whole.root, token, 1), row,
                     (tolerance){error, 2 * error * largest});
    }
    expect_dense_gemms("dense GEMMs", l, whole);
}

static void check_invariance(const expert_layer *l, batch whole)
{
    static const int batches[] = {1, 2, 8, 9, 16, 17, 70, 300, 1100}, ranks[] = {2, 3, 5, 8};
    const size_t mark = memory_mark();

    for (size_t i = 0; i < LKS_COUNT(batches) && batches[i] < whole.x.rows; i++) {
        const int64_t rows = batches[i], first = whole.x.rows - rows;

        expect_same(label("%d rows", batches[i]),
                    run(rig.subject, l, part_of(whole, first, rows), 1).root,
                    rows_of(whole.root, first, rows));
        release_since(mark);
    }
    for (size_t i = 0; i < LKS_COUNT(ranks); i++) {
        const int64_t rows = i % 2 ? LKS_MIN(whole.x.rows, 5) : LKS_MIN(whole.x.rows, 300);

        expect_same(label("%d ranks", ranks[i]),
                    run(rig.subject, l, part_of(whole, 0, rows), ranks[i]).root,
                    rows_of(whole.root, 0, rows));
        release_since(mark);
    }
    if (!l->up.on_device.fp8_input || !rig.cpu)
        expect_same("the twin", run(rig.twin, l, whole, 1).root, whole.root);
}

/* The first token has a NaN, and the second is padding. */
static void check_bad_rows(const expert_layer *l, batch whole, int64_t rows)
{
    int32_t *live = host_alloc(rows, sizeof *live);
    batch b = part_of(whole, 0, rows);

    set(b.x, 0, 3, NAN);
    set(b.router_x, 0, 3, NAN);
    live[1] = -1;
    b.live = live;
    b = run(rig.subject, l, b, 1);
    for (int i = 0; i < l->top_k; i++) {
        expect_ints("a NaN's ids", b.routes.ids + i, &i, 1);
        expect_ints("padding's ids", b.routes.ids + l->top_k + i, live + 1, 1);
    }
    expect_close("a NaN's row", rows_of(b.root, 0, 1), poisoned(l->dtype, 1, l->hidden),
                 (tolerance){0});
    expect_same("beside a NaN", rows_of(b.root, 2, rows - 2), rows_of(whole.root, 2, rows - 2));
}

/* Every route to one expert, but for a few that go nowhere. */
static void check_given_routes(const expert_layer *l, matrix x)
{
    const int32_t nowhere[] = {-1, l->n_experts, INT32_MIN, INT32_MAX};
    batch b = {.x = x,
               .routes = {host_alloc(x.rows * l->top_k, sizeof(int32_t)),
                          random_matrix(LKS_F32, x.rows, l->top_k, 1)}};

    for (int64_t i = 0; i < x.rows * l->top_k; i++)
        b.routes.ids[i] = i % 7 == 3 ? nowhere[i / 7 % LKS_COUNT(nowhere)] : l->n_experts - 1;
    expect_dense_gemms("one expert", l, run(rig.subject, l, b, 1));
}

static void check_layer(const experts_case *c, lks_dtype dtype)
{
    const expert_layer l = make_layer(c, dtype);
    const batch inputs = {.x = random_matrix(dtype, c->rows, c->hidden, 1),
                          .router_x = coarse_matrix(dtype, c->rows, c->hidden, 1)};
    const batch whole = run(rig.subject, &l, inputs, 1);

    check_references(&l, whole);
    check_invariance(&l, whole);
    check_bad_rows(&l, whole, 3);
    check_bad_rows(&l, whole, LKS_MIN(c->rows, 40));
    check_given_routes(&l, rows_of(whole.x, 0, LKS_MIN(c->rows, 100)));
}

void test_experts(void **state)
{
    static const lks_epilogue SWIGLU = LKS_EPILOGUE_SWIGLU, GEGELU = LKS_EPILOGUE_GEGELU;
    const experts_case cases[] = {
        {"the least", SMALL, 3, 16, 16, 1, 1, SWIGLU, .features = 0},
        {"empty leaves", SMALL, 20, 48, 16, 5, 2, SWIGLU, .features = WHOLE_SOFTMAX},
        {"biases", SMALL, 75, 64, 48, 12, 4, GEGELU, .features = BIASES},
        {"tied logits", SMALL, 90, 32, 16, 24, 3, SWIGLU, .features = ALL_TIED},
        {"scaled weights", MEDIUM, 18, 64, 64, 128, 8, LKS_EPILOGUE_GELU_MUL,
         .features = EXPERT_SCALE},
        {"the most experts", MEDIUM, 18, 32, 16, 512, 16, SWIGLU, WHOLE_SOFTMAX,
         .shared_width = 80},
        {"a gated shared expert", SMALL, 20, 80, 32, 130, 10, SWIGLU, SHARED_GATE,
         .shared_width = 512},
        {"4-bit integers", SMALL, 40, 128, 64, 9, 2, SWIGLU, 0, 0, LKS_MATRIX_UINT4, 128},
        {"8-bit integers", MEDIUM, 20, 64, 48, 8, 2, SWIGLU, 0, 0, LKS_MATRIX_UINT8, 32},
        {"E2M1", MEDIUM, 80, 192, 64, 8, 4, GEGELU, BIASES, 0, LKS_MATRIX_E2M1, 16},
        {"E4M3", MEDIUM, 20, 256, 64, 8, 2, SWIGLU, 0, 0, LKS_MATRIX_E4M3, 128},
        {"MXFP4", MEDIUM, 20, 192, 64, 8, 4, GEGELU, BIASES, 0, LKS_MATRIX_MXFP4, 32},
        {"FP8 input", SMALL, 80, 256, 192, 12, 3, SWIGLU, FP8_INPUT, 64, LKS_MATRIX_E4M3, 128},
        {"a prefill", LARGE, 2500, 512, 192, 128, 8, SWIGLU, .features = 0},
        {"busy experts", LARGE, 4500, 320, 704, 16, 2, GEGELU, BIASES, .shared_width = 128},
        {"many tied tokens", LARGE, 5000, 256, 64, 32, 4, SWIGLU, .features = ALL_TIED},
        {"long rows", LARGE, 40, 4608, 64, 16, 4, SWIGLU, SHARED_GATE, .shared_width = 512},
        {"MXFP4, long", LARGE, 3500, 320, 320, 32, 4, GEGELU, BIASES, 0, LKS_MATRIX_MXFP4, 32},
        {"FP8, long", LARGE, 3500, 512, 256, 64, 8, SWIGLU, FP8_INPUT, 0, LKS_MATRIX_E4M3, 128},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        for (lks_dtype dtype = LKS_F32; dtype <= LKS_F16; dtype++) {
            if (supported(dtype) && (rig.subject->fp8_inputs || !(cases[i].features & FP8_INPUT)) &&
                begin_case(cases[i].size, "experts: %s, %s", cases[i].name, lks_dtype_name(dtype)))
                check_layer(&cases[i], dtype);
        }
    }
    end_cases();
}
