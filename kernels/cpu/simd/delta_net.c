/* The gated delta net. An item of work is one value head of one run, on a copy of its state.
 * Every sum over a head goes by lanes, as in dots.h. */
#include "kernels/cpu/simd/vec.h"
#include "kernels/delta_state.h"

enum {
    DIM = LKS_DELTA_DIM,
    TILE_COLUMNS = LKS_STATE_TILE / (DIM * sizeof(float)),
    COLUMNS = 4, /* that advance together, so that their sums overlap */
};

typedef struct {
    float state[DIM][DIM];
    float window[LKS_DELTA_PARTS][LKS_CONV_TAPS][DIM]; /* the history, and then the token */
    float taps[LKS_DELTA_PARTS][LKS_CONV_TAPS][DIM];
    float mixed[LKS_DELTA_PARTS][DIM];
    float o[DIM];
} head_work;

LKS_INLINE vec floats(const float *array, int index)
{
    return vec_load(array, LKS_F32, index);
}

LKS_INLINE vec sigmoid(vec x)
{
    return 1 / (1 + vec_exp(-x));
}

static float dot(const float *x, const float *y)
{
    vec sum = vec_all(0);

    for (int i = 0; i < DIM; i += LKS_LANES)
        sum = vec_fma(floats(x, i), floats(y, i), sum);
    return vec_sum(sum);
}

static char *columns_in(const lks_delta_net_args *a, int32_t state, int head, int column)
{
    return lks_delta_at(a, state, head, lks_delta_column_offset(column));
}

static char *history_in(const lks_delta_net_args *a, int32_t state, int head, int part, int row)
{
    const int size = (int)lks_dtype_size(a->dtype);

    return lks_delta_at(a, state, head, lks_delta_history_offset(size, part, row));
}

static void load_state(const lks_delta_net_args *a, int32_t state, int head, head_work *w)
{
    if (state == LKS_NO_STATE) {
        memset(w->state, 0, sizeof w->state);
        memset(w->window, 0, sizeof w->window);
        return;
    }
    for (int column = 0; column < DIM; column += TILE_COLUMNS)
        memcpy(w->state[column], columns_in(a, state, head, column), LKS_STATE_TILE);
    for (int part = 0; part < LKS_DELTA_PARTS; part++) {
        for (int row = 0; row < LKS_CONV_HISTORY; row++)
            lks_convert(w->window[part][row], LKS_F32, history_in(a, state, head, part, row),
                        a->dtype, DIM);
    }
}

static void store_state(const lks_delta_net_args *a, int32_t state, int head, const head_work *w)
{
    for (int column = 0; column < DIM; column += TILE_COLUMNS)
        memcpy(columns_in(a, state, head, column), w->state[column], LKS_STATE_TILE);
    for (int part = 0; part < LKS_DELTA_PARTS; part++) {
        for (int row = 0; row < LKS_CONV_HISTORY; row++)
            lks_convert(history_in(a, state, head, part, row), a->dtype, w->window[part][row],
                        LKS_F32, DIM);
    }
}

static void load_taps(const lks_delta_net_args *a, int head, head_work *w)
{
    for (int part = 0; part < LKS_DELTA_PARTS; part++) {
        const float *taps = a->taps + (int64_t)lks_delta_channel(a, head, part) * LKS_CONV_TAPS;

        for (int i = 0; i < DIM * LKS_CONV_TAPS; i++)
            w->taps[part][i % LKS_CONV_TAPS][i / LKS_CONV_TAPS] = taps[i];
    }
}

/* Also moves the window on. */
static void convolve(const lks_delta_net_args *a, int64_t row, int head, int part, head_work *w)
{
    const int64_t first = row * a->stride + lks_delta_channel(a, head, part);

    for (int i = 0; i < DIM; i += LKS_LANES) {
        vec sum = vec_all(0);

        vec_store(w->window[part][LKS_CONV_HISTORY], LKS_F32, i,
                  vec_load(a->x, a->dtype, first + i));
        for (int j = 0; j < LKS_CONV_TAPS; j++)
            sum = vec_fma(floats(w->taps[part][j], i), floats(w->window[part][j], i), sum);
        vec_store(w->mixed[part], LKS_F32, i, sum * sigmoid(sum));
    }
    memmove(w->window[part][0], w->window[part][1], LKS_CONV_HISTORY * sizeof w->window[part][0]);
}

static void scale_to(float *x, float length)
{
    const float factor = length / sqrtf(dot(x, x) + 1e-6f);

    for (int i = 0; i < DIM; i += LKS_LANES)
        vec_store(x, LKS_F32, i, floats(x, i) * factor);
}

static float element(const lks_delta_net_args *a, int64_t row, int column)
{
    const char *from = (const char *)a->x + (row * a->stride + column) * lks_dtype_size(a->dtype);
    float x;

    lks_convert(&x, LKS_F32, from, a->dtype, 1);
    return x;
}

static float decay_of(const lks_delta_net_args *a, int64_t row, int head)
{
    const float x = element(a, row, a->a_column + head) + a->dt_bias[head];
    const float softplus = x > 20 ? x : log1pf(expf(x));

    return expf(-expf(a->a_log[head]) * softplus);
}

static void advance(head_work *w, float decay, float beta)
{
    const float *q = w->mixed[LKS_DELTA_Q], *k = w->mixed[LKS_DELTA_K], *v = w->mixed[LKS_DELTA_V];
    const float kq = dot(k, q);

    for (int first = 0; first < DIM; first += COLUMNS) {
        vec by_k[COLUMNS] = {0}, by_q[COLUMNS] = {0};
        float sk[COLUMNS], sq[COLUMNS];

        for (int i = 0; i < DIM; i += LKS_LANES) {
            LKS_UNROLL
            for (int c = 0; c < COLUMNS; c++) {
                by_k[c] = vec_fma(floats(w->state[first + c], i), floats(k, i), by_k[c]);
                by_q[c] = vec_fma(floats(w->state[first + c], i), floats(q, i), by_q[c]);
            }
        }
        vec_sum4(sk, by_k);
        vec_sum4(sq, by_q);
        for (int c = 0; c < COLUMNS; c++) {
            const float d = beta * fmaf(-decay, sk[c], v[first + c]);
            float *column = w->state[first + c];

            w->o[first + c] = fmaf(decay, sq[c], kq * d);
            for (int i = 0; i < DIM; i += LKS_LANES)
                vec_store(column, LKS_F32, i,
                          vec_fma(floats(k, i), vec_all(d), floats(column, i) * decay));
        }
    }
}

static void gated_norm(const lks_delta_net_args *a, int64_t row, int head, float *o)
{
    for (int i = 0; a->dtype != LKS_F32 && i < DIM; i += LKS_LANES)
        vec_store(o, LKS_F32, i, vec_round(floats(o, i), a->dtype));

    const float rstd = 1 / sqrtf(dot(o, o) / DIM + a->eps);
    for (int i = 0; i < DIM; i += LKS_LANES) {
        const vec z = vec_load(a->z, a->dtype, row * a->stride + (int64_t)head * DIM + i);
        const vec gate = a->sigmoid_gate ? sigmoid(z) : z * sigmoid(z);

        vec_store(a->out, a->dtype, (row * a->value_heads + head) * DIM + i,
                  floats(o, i) * rstd * floats(a->norm_weight, i) * gate);
    }
}

static void run_head(const lks_delta_net_args *a, const lks_state_run *run, int head, head_work *w)
{
    load_state(a, run->load, head, w);
    load_taps(a, head, w);
    for (int t = 0; t < run->n_tokens; t++) {
        const int64_t row = run->first_row + t;

        for (int part = 0; part < LKS_DELTA_PARTS; part++)
            convolve(a, row, head, part, w);
        scale_to(w->mixed[LKS_DELTA_Q], 1 / sqrtf(DIM));
        scale_to(w->mixed[LKS_DELTA_K], 1);
        advance(w, decay_of(a, row, head), 1 / (1 + expf(-element(a, row, a->b_column + head))));
        if (a->out)
            gated_norm(a, row, head, w->o);
        for (int i = 0; i < run->n_stores; i++) {
            if (run->stores[i].after == t + 1)
                store_state(a, run->stores[i].state, head, w);
        }
    }
}

static void run_heads(const void *context, int64_t first, int64_t end, void *scratch)
{
    const lks_delta_net_args *a = context;

    for (int64_t item = first; item < end; item++) {
        const lks_state_run *run = &a->runs[item % a->n_runs]; /* A thread's items are alike. */

        if (run->n_tokens)
            run_head(a, run, (int)(item / a->n_runs), scratch);
    }
}

static void keep_rows(const lks_delta_net_args *a)
{
    const lks_delta_keep *keep = &a->keep;
    const size_t size = lks_dtype_size(a->dtype), bytes = keep->columns * size;

    for (int i = 0; i < keep->runs * keep->rows; i++) {
        const lks_state_run *run = &a->runs[i / keep->rows];
        const int64_t row = run->first_row + run->n_tokens - keep->rows + i % keep->rows;

        if (run->n_tokens)
            memcpy((char *)keep->out + i * bytes, (const char *)a->x + row * a->stride * size,
                   bytes);
    }
}

void LKS_SIMD(delta_net)(lks_cpu *cpu, const lks_delta_net_args *a)
{
    keep_rows(a);
    lks_cpu_run(cpu, &(lks_cpu_job){.run = run_heads,
                                    .context = a,
                                    .items = (int64_t)a->n_runs * a->value_heads,
                                    .work = (int64_t)a->rows * a->value_heads * DIM * DIM,
                                    .scratch_bytes = sizeof(head_work)});
}
