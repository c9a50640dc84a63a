#include "kernels/fp8_input.h"
#include "tests/kernels/experts.h"

int shared_leaf_start(const expert_layer *l, int leaf)
{
    return lks_leaf_start(leaf, (int)l->shared_down.columns / l->shared_unit) * l->shared_unit;
}

static double dot(matrix a, int64_t a_row, matrix b, int64_t b_row, int64_t begin, int64_t end)
{
    double sum = 0;

    for (int64_t c = begin; c < end; c++)
        sum += get(a, a_row, c) * get(b, b_row, c);
    return sum;
}

static double optional(matrix vector, int64_t index, double otherwise)
{
    return vector.data ? get(vector, 0, index) : otherwise;
}

/* An expert's place is the number of those that beat it. */
static void route_token(const expert_layer *l, const double *logits, routes r, int64_t token)
{
    int32_t *ids = r.ids + token * l->top_k;
    double all = 0, chosen = 0;

    for (int e = 0; e < l->n_experts; e++) {
        int place = 0;

        for (int other = 0; other < l->n_experts; other++)
            place += logits[other] > logits[e] || (logits[other] == logits[e] && other < e);
        all += exp(logits[e]);
        if (place < l->top_k) {
            ids[place] = e;
            chosen += exp(logits[e]);
        }
    }
    for (int i = 0; i < l->top_k; i++)
        set(r.weights, token, i,
            exp(logits[ids[i]]) / (l->renormalise ? chosen : all) *
                optional(l->expert_scale, ids[i], 1));
}

routes reference_routes(const expert_layer *l, matrix x)
{
    const routes r = {host_alloc(x.rows * l->top_k, sizeof *r.ids),
                      poisoned(LKS_F32, x.rows, l->top_k)};
    const matrix wide = converted(x, LKS_F32), router = converted(l->router, LKS_F32);
    double logits[LKS_MAX_EXPERTS];

    for (int64_t t = 0; t < x.rows; t++) {
        for (int e = 0; e < l->n_experts; e++)
            logits[e] = dot(wide, t, router, e, 0, l->hidden) + optional(l->router_bias, e, 0);
        route_token(l, logits, r, t);
    }
    return r;
}

static double activation(const expert_layer *l, double gate, double up)
{
    if (l->epilogue == LKS_EPILOGUE_SWIGLU)
        return gate / (1 + exp(-gate)) * up;
    if (l->epilogue == LKS_EPILOGUE_GELU_MUL)
        return gate / 2 * (1 + tanh(sqrt(2 / M_PI) * (gate + 0.044715 * pow(gate, 3)))) * up;
    gate = fmin(gate, l->limit);
    return gate / (1 + exp(-1.702 * gate)) * (fmax(-l->limit, fmin(up, l->limit)) + 1);
}

/* One token's activations, from the 2 * width rows of `up` that start at `first`. */
static matrix activate(const expert_layer *l, matrix x, int64_t token, matrix up, matrix bias,
                       int64_t first, int64_t width)
{
    const matrix out = poisoned(LKS_F32, 1, width);

    for (int64_t i = 0; i < width; i++) {
        const int64_t gate = first + i + i / LKS_GATE_RUN * LKS_GATE_RUN, row = gate + LKS_GATE_RUN;

        set(out, 0, i,
            activation(l, dot(x, token, up, gate, 0, l->hidden) + optional(bias, gate, 0),
                       dot(x, token, up, row, 0, l->hidden) + optional(bias, row, 0)));
    }
    return out;
}

static double shared_gate(const expert_layer *l, matrix x, int64_t token)
{
    return l->shared_gate.data ? 1 / (1 + exp(-dot(x, token, l->shared_gate, 0, 0, l->hidden))) : 1;
}

matrix reference_token(const expert_layer *l, matrix x, routes r, int64_t token)
{
    const int64_t width = l->down.decoded.columns, shared_width = l->shared_down.columns;
    const matrix shared = activate(l, x, token, l->shared_up, (matrix){0}, 0, shared_width);
    const matrix out = poisoned(LKS_F32, 1, l->hidden);
    const double gate = shared_gate(l, x, token);

    for (int c = 0; c < l->hidden; c++)
        set(out, 0, c, gate * dot(shared, 0, l->shared_down, c, 0, shared_width));
    for (int i = 0; i < l->top_k; i++) {
        const int64_t id = r.ids[token * l->top_k + i];
        const matrix a = activate(l, x, token, l->up.decoded, l->up.bias, 2 * width * id, width);

        for (int64_t c = 0, row = id * l->hidden; c < l->hidden; c++, row++) {
            const double y =
                dot(a, 0, l->down.decoded, row, 0, width) + optional(l->down.bias, row, 0);

            set(out, 0, c, get(out, 0, c) + get(r.weights, token, i) * y);
        }
    }
    return out;
}

static matrix dense_gemm(const expert_layer *l, matrix x, lks_matrix w, lks_epilogue epilogue,
                         matrix bias)
{
    lks_device *dev = rig.subject;
    const matrix out = poisoned(l->dtype, x.rows, lks_is_gated(epilogue) ? w.n / 2 : w.n);
    const size_t fp8_bytes = w.fp8_input ? lks_fp8_input_bytes((int)x.rows, w.k) : 0;
    const lks_gemm_args a = {.dtype = l->dtype,
                             .epilogue = epilogue,
                             .rows = (int)x.rows,
                             .x = upload(dev, x),
                             .w = w,
                             .bias = upload(dev, bias),
                             .out = upload(dev, out),
                             .out_stride = (int)out.columns,
                             .limit = l->limit,
                             .fp8_scratch = device_alloc(dev, fp8_bytes)};

    dev->k->gemm(dev, &a);
    return download(dev, a.out, out);
}

static lks_matrix on_subject(matrix w)
{
    return lks_dense_matrix(w.dtype, (int)w.rows, (int)w.columns, upload(rig.subject, w));
}

static void add_row(float *sum, float weight, matrix y, int64_t row, const float *bias)
{
    for (int64_t c = 0; c < y.columns; c++)
        sum[c] = fmaf(weight, (float)get(y, row, c) + (bias ? bias[c] : 0), sum[c]);
}

static void add_expert(const expert_layer *l, matrix x, routes r, int id, matrix sums)
{
    const size_t mark = memory_mark();
    const lks_matrix up = lks_matrix_expert(&l->up.on_device, id);
    int *taken = host_alloc(x.rows * l->top_k, sizeof *taken), count = 0;

    for (int route = 0; route < x.rows * l->top_k; route++) {
        if (r.ids[route] == id)
            taken[count++] = route;
    }
    if (count > 0) {
        matrix y = poisoned(l->dtype, count, l->hidden);

        for (int i = 0; i < count; i++)
            memcpy(address(y, i, 0), address(x, taken[i] / l->top_k, 0), bytes_of(y) / count);
        y = dense_gemm(l, y, up, l->epilogue, slice(l->up.bias, 0, 1, (int64_t)id * up.n, up.n));
        y = dense_gemm(l, y, lks_matrix_expert(&l->down.on_device, id), LKS_EPILOGUE_PLAIN,
                       (matrix){0});
        for (int i = 0; i < count; i++)
            add_row(address(sums, taken[i] / l->top_k, 0), (float)get(r.weights, 0, taken[i]), y, i,
                    l->down.bias.data ? address(l->down.bias, 0, (int64_t)id * l->hidden) : NULL);
    }
    release_since(mark);
}

static void add_shared(const expert_layer *l, matrix x, int leaf, matrix sums)
{
    const int64_t first = shared_leaf_start(l, leaf),
                  width = shared_leaf_start(l, leaf + 1) - first;

    if (width == 0)
        return;

    matrix y = dense_gemm(l, x, on_subject(slice(l->shared_up, 2 * first, 2 * width, 0, l->hidden)),
                          l->epilogue, (matrix){0});
    y = dense_gemm(l, y, on_subject(slice(l->shared_down, 0, l->hidden, first, width)),
                   LKS_EPILOGUE_PLAIN, (matrix){0});
    for (int64_t t = 0; t < x.rows; t++)
        add_row(address(sums, t, 0), (float)shared_gate(l, x, t), y, t, NULL);
}

matrix from_dense_gemms(const expert_layer *l, matrix x, routes r)
{
    const matrix root = poisoned(l->dtype, x.rows, l->hidden);
    const matrix sums = poisoned(LKS_F32, x.rows, l->hidden);
    matrix leaves[LKS_LEAVES];

    for (int leaf = 0, id = 0; leaf < LKS_LEAVES; leaf++) {
        memset(sums.data, 0, bytes_of(sums));
        for (; id < (leaf + 1) * l->n_experts / LKS_LEAVES; id++)
            add_expert(l, x, r, id, sums);
        add_shared(l, x, leaf, sums);
        leaves[leaf] = converted(sums, l->dtype);
    }
    for (int64_t i = 0; i < root.rows * root.columns; i++)
        set(root, 0, i, reference_root(leaves, 0, i));
    return root;
}
