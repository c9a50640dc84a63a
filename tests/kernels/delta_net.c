/* delta_net and attention_gate. */
#include "kernels/delta_state.h"
#include "tests/kernels/tests.h"

enum { DIM = LKS_DELTA_DIM, SEQS = 5, ROUND_ROWS = 4 };
enum { POOL_LAYERS = 3, BLOCK_SHIFT = 13 };

#define EPS 1e-4f /* large enough to matter */

/* One layer, and one sequence's inputs. */
typedef struct {
    int key_heads, value_heads, tokens;
    bool sigmoid_gate;
    matrix x, z; /* a row of x is q, k, v, b and a; z has the same stride */
    matrix taps, a_log, dt_bias, norm_weight;
} net;

typedef struct {
    matrix out;
    matrix state, history; /* [value head * D + column][row], and [value head * 9 + row][D] */
} outputs;

static int channels_of(const net *n)
{
    return (2 * n->key_heads + n->value_heads) * DIM;
}

static net make_net(lks_dtype dtype, int key_heads, int value_heads, int tokens)
{
    net n = {.key_heads = key_heads, .value_heads = value_heads, .tokens = tokens};
    const int stride = channels_of(&n) + LKS_ROUND_UP(2 * value_heads, 8);

    n.x = random_matrix(dtype, tokens, stride, 2);
    n.z = random_matrix(dtype, tokens, stride, 3);
    n.taps = random_matrix(LKS_F32, channels_of(&n), LKS_CONV_TAPS, 1);
    n.a_log = random_matrix(LKS_F32, 1, value_heads, 1);
    n.dt_bias = random_matrix(LKS_F32, 1, value_heads, 1);
    n.norm_weight = random_matrix(LKS_F32, 1, DIM, 2);
    for (int h = 0; h < value_heads; h++) /* from a memory of thousands of tokens to none */
        set(n.dt_bias, 0, h, (const double[]){-9, -4, 0, 100}[h % 4] + get(n.dt_bias, 0, h));
    return n;
}

/* The reference, in the order of the paper: decay, correct, and then read. */

static double sigmoid(double x)
{
    return 1 / (1 + exp(-x));
}

static int first_channel(const net *n, int head, int part)
{
    const int key_head = head * n->key_heads / n->value_heads;

    return DIM * (part == 2 ? 2 * n->key_heads + head : part * n->key_heads + key_head);
}

static double input_at(const net *n, int t, int channel)
{
    return t < 0 ? 0 : get(n->x, t, channel);
}

static void convolve(const net *n, int t, int head, double mixed[3][DIM])
{
    for (int part = 0; part < 3; part++) {
        double squares = 1e-6;

        for (int i = 0, channel = first_channel(n, head, part); i < DIM; i++, channel++) {
            double sum = 0;

            for (int j = 0; j < 4; j++)
                sum += get(n->taps, channel, j) * input_at(n, t - 3 + j, channel);
            mixed[part][i] = sum * sigmoid(sum);
            squares += mixed[part][i] * mixed[part][i];
        }
        for (int i = 0; part < 2 && i < DIM; i++)
            mixed[part][i] /= sqrt(squares) * (part == 0 ? sqrt(DIM) : 1);
    }
}

static void reference_token(const net *n, int t, int head, double s[DIM][DIM], matrix out)
{
    const double a = get(n->x, t, channels_of(n) + n->value_heads + head);
    const double rate = exp(get(n->a_log, 0, head));
    const double decay = exp(-rate * log1p(exp(a + get(n->dt_bias, 0, head))));
    const double beta = sigmoid(get(n->x, t, channels_of(n) + head));
    double mixed[3][DIM], o[DIM] = {0}, squares = 0;

    convolve(n, t, head, mixed);
    for (int j = 0; j < DIM; j++) {
        double error = mixed[2][j];

        for (int i = 0; i < DIM; i++) {
            s[j][i] *= decay;
            error -= s[j][i] * mixed[1][i];
        }
        for (int i = 0; i < DIM; i++) {
            s[j][i] += mixed[1][i] * beta * error;
            o[j] += s[j][i] * mixed[0][i];
        }
        squares += o[j] * o[j];
    }
    for (int j = 0; j < DIM; j++) {
        const double z = get(n->z, t, head * DIM + j);

        set(out, t, head * DIM + j,
            o[j] / sqrt(squares / DIM + EPS) * get(n->norm_weight, 0, j) * sigmoid(z) *
                (n->sigmoid_gate ? 1 : z));
    }
}

static outputs no_outputs(const net *n)
{
    const int64_t heads = n->value_heads;

    return (outputs){poisoned(n->x.dtype, n->tokens, heads * DIM),
                     poisoned(LKS_F32, heads * DIM, DIM), poisoned(n->x.dtype, heads * 9, DIM)};
}

static outputs reference(const net *n)
{
    const outputs want = no_outputs(n);

    for (int head = 0; head < n->value_heads; head++) {
        double(*s)[DIM] = host_alloc(DIM, sizeof *s);

        for (int t = 0; t < n->tokens; t++)
            reference_token(n, t, head, s, want.out);
        for (int i = 0; i < DIM * DIM; i++)
            set(want.state, head * DIM + i / DIM, i % DIM, s[i / DIM][i % DIM]);
        for (int row = 0; row < 9; row++) {
            for (int i = 0; i < DIM; i++)
                set(want.history, head * 9 + row, i,
                    input_at(n, n->tokens - 3 + row % 3, first_channel(n, head, row / 3) + i));
        }
    }
    return want;
}

/* The layer on a device. Its part of each state comes after a tile that it must leave alone. */
typedef struct {
    lks_device *dev;
    const net *n;
    lks_delta_net_args args;
    matrix memory; /* the pool as it began, all NaNs */
    const int32_t *tables;
    int pages; /* of a state */
    int seqs;
    bool saves; /* A sequence has a state for each store that a run can have, and not just one. */
} layer;

static layer make_layer(lks_device *dev, const net *n, int seqs, bool saves)
{
    const int64_t block = 1 << BLOCK_SHIFT;
    const int64_t bytes = LKS_STATE_TILE + lks_delta_state_bytes(n->value_heads);
    layer l = {.dev = dev,
               .n = n,
               .pages = (int)LKS_CEIL_DIV(bytes, POOL_LAYERS * block),
               .seqs = seqs,
               .saves = saves};
    const int pages = seqs * (saves ? 1 + LKS_MAX_STATE_SAVES : 1) * l.pages;

    l.memory = poisoned(LKS_F32, (int64_t)POOL_LAYERS * pages, block / 4);
    l.tables = random_order(pages);
    l.args = (lks_delta_net_args){
        .dtype = n->x.dtype,
        .key_heads = n->key_heads,
        .value_heads = n->value_heads,
        .pool = {upload(dev, l.memory), pages * block, block, POOL_LAYERS, BLOCK_SHIFT,
                 UPLOAD(dev, l.tables, pages)},
        .offset = LKS_STATE_TILE,
        .stride = (int)n->x.columns,
        .b_column = channels_of(n),
        .a_column = channels_of(n) + n->value_heads,
        .taps = upload(dev, n->taps),
        .a_log = upload(dev, n->a_log),
        .dt_bias = upload(dev, n->dt_bias),
        .norm_weight = upload(dev, n->norm_weight),
        .eps = EPS,
        .sigmoid_gate = n->sigmoid_gate,
    };
    return l;
}

static void *workspace_for(const layer *l, int rows)
{
    const size_t bytes = lks_delta_workspace_bytes(rows, l->n->key_heads);

    return upload(l->dev, poisoned(LKS_F32, 1, (int64_t)(bytes / sizeof(float))));
}

static int32_t state_of(const layer *l, int seq, int copy)
{
    return (copy * l->seqs + seq) * l->pages;
}

/* Returns the number of updates. `end` is the slot of the next token. */
static int apply_log(const char *head, int end, float *s)
{
    const lks_delta_log_header *header = (const void *)(head + LKS_DELTA_HEADER_OFFSET);
    const lks_delta_update *log = (const void *)(head + LKS_DELTA_LOG_OFFSET);

    assert_in_range(header->first, 0, end);
    for (int t = (int)header->first; t < end; t++) {
        for (int i = 0; i < DIM * DIM; i++)
            s[i] = fmaf(log[t].k[i % DIM], log[t].d[i / DIM], s[i] * header->decays[t]);
    }
    return end - (int)header->first;
}

/* Of a state after all of the tokens. Gives S with the updates in its logs, and returns their
 * number. */
static int read_state(const layer *l, matrix memory, int32_t state, const outputs *to)
{
    char *head = host_alloc(1, LKS_DELTA_HEAD_BYTES);
    lks_state_pool pool = l->args.pool;
    int updates = 0;

    pool.memory = memory.data;
    pool.tables = l->tables;
    for (int64_t h = 0; h < l->n->value_heads; h++) {
        const int64_t first = l->args.offset + h * LKS_DELTA_HEAD_BYTES;

        for (int i = 0; i < LKS_DELTA_HEAD_BYTES; i += LKS_STATE_TILE)
            memcpy(head + i, lks_state_at(&pool, state, first + i), LKS_STATE_TILE);
        memcpy(address(to->state, h * DIM, 0), head, LKS_DELTA_MATRIX_BYTES);
        memcpy(address(to->history, h * 9, 0), head + LKS_DELTA_MATRIX_BYTES,
               lks_dtype_size(l->args.dtype) * 9 * DIM);
        if (!l->dev->k->host_memory)
            updates += apply_log(head, (int)(l->n->tokens + h) % (LKS_DELTA_LOG + 1),
                                 address(to->state, h * DIM, 0));
    }
    if (memcmp(lks_state_at(&pool, state, 0), l->memory.data, LKS_STATE_TILE) != 0)
        report("another layer's part of the state was written");
    return updates;
}

static outputs run_whole(lks_device *dev, const net *n)
{
    const lks_state_run run = {0, n->tokens, 0, LKS_NO_STATE, 1, {{n->tokens, 0}}};
    layer l = make_layer(dev, n, 1, false);
    outputs got = no_outputs(n);

    l.args.rows = l.args.longest_run = n->tokens;
    l.args.n_runs = 1;
    l.args.runs = UPLOAD(dev, &run, 1);
    l.args.x = upload(dev, n->x);
    l.args.z = upload(dev, n->z);
    l.args.out = upload(dev, got.out);
    l.args.workspace = workspace_for(&l, n->tokens);
    dev->k->delta_net(dev, &l.args);
    got.out = download(dev, l.args.out, got.out);
    read_state(&l, download(dev, l.args.pool.memory, l.memory), 0, &got);
    return got;
}

static void expect_same_outputs(const char *what, outputs got, outputs want)
{
    expect_same(label("%s: out", what), got.out, want.out);
    expect_same(label("%s: S", what), got.state, want.state);
    expect_same(label("%s: the history", what), got.history, want.history);
}

/* Several sequences with the same inputs, each cut in its own way. */
typedef struct {
    int done;
    int copy; /* of its states, the one that it goes on from */
    matrix out;
} progress;

/* The run stores in some of the sequence's states, and the sequence goes on from one of them.
 * Unless it `saves`, that is only the one that it loaded. */
static lks_state_run plan_run(const layer *l, int seq, progress *p, int longest, bool saves)
{
    const int tokens = 1 + random_below(longest);
    lks_state_run run = {.n_tokens = LKS_MIN(tokens, l->n->tokens - p->done),
                         .position = p->done,
                         .load = p->done ? state_of(l, seq, p->copy) : LKS_NO_STATE};

    if (!run.n_tokens || random_below(8) == 0)
        return (lks_state_run){.load = LKS_NO_STATE};
    if (!saves) {
        run.n_stores = 1;
        run.stores[0] = (lks_state_store){run.n_tokens, state_of(l, seq, p->copy)};
        p->done += run.n_tokens;
        return run;
    }
    run.n_stores = 1 + random_below(LKS_COUNT(run.stores));
    for (int i = run.n_stores - 1, after = run.n_tokens; i >= 0; i--) {
        run.stores[i] = (lks_state_store){after, state_of(l, seq, i)};
        after = 1 + random_below(random_below(2) ? after : LKS_MIN(after, 2));
    }
    p->copy = random_below(run.n_stores);
    p->done += run.stores[p->copy].after;
    return run;
}

static void copy_rows(matrix to, int to_row, matrix from, int from_row, int rows)
{
    memcpy(address(to, to_row, 0), address(from, from_row, 0),
           (size_t)rows * from.columns * lks_dtype_size(from.dtype));
}

/* Runs of ROUND_ROWS tokens at the batch's start are rounds: only their replay stores. */
static int split_rounds(lks_state_run *runs, int n_runs, lks_state_run *replays)
{
    int rounds = 0;

    for (; rounds < n_runs && (runs[rounds].n_tokens == ROUND_ROWS || !runs[rounds].n_tokens);
         rounds++) {
        replays[rounds] = runs[rounds];
        replays[rounds].first_row = rounds * ROUND_ROWS;
        runs[rounds].n_stores = 0;
    }
    return rounds;
}

static void replay(const layer *l, lks_delta_keep kept, const lks_state_run *runs)
{
    lks_delta_net_args a = l->args;

    a.n_runs = kept.runs;
    a.rows = kept.runs * kept.rows;
    a.longest_run = kept.rows;
    a.runs = UPLOAD(l->dev, runs, l->seqs);
    a.x = kept.out;
    l->dev->k->delta_net(l->dev, &a);
}

static void run_step(const layer *l, progress *seqs, int longest, bool saves)
{
    const net *n = l->n;
    const matrix x = poisoned(n->x.dtype, (int64_t)l->seqs * longest, n->x.columns);
    const matrix z = poisoned(x.dtype, x.rows, x.columns);
    const matrix kept = poisoned(x.dtype, (int64_t)l->seqs * ROUND_ROWS, x.columns);
    matrix out = poisoned(x.dtype, x.rows, seqs->out.columns);
    lks_state_run *runs = host_alloc((size_t)l->seqs, sizeof *runs);
    lks_state_run *replays = host_alloc((size_t)l->seqs, sizeof *replays);
    lks_delta_net_args a = l->args;
    int *starts = host_alloc((size_t)l->seqs, sizeof *starts);

    for (int i = 0; i < l->seqs; i++) {
        starts[i] = seqs[i].done;
        runs[i] = plan_run(l, i, &seqs[i], longest, saves);
        runs[i].first_row = a.rows;
        a.rows += LKS_MAX(runs[i].n_tokens, 1);
        copy_rows(x, runs[i].first_row, n->x, starts[i], runs[i].n_tokens);
        copy_rows(z, runs[i].first_row, n->z, starts[i], runs[i].n_tokens);
    }
    a.keep = (lks_delta_keep){split_rounds(runs, l->seqs, replays), ROUND_ROWS, a.stride,
                              upload(l->dev, kept)};
    a.n_runs = l->seqs;
    a.longest_run = longest;
    a.runs = UPLOAD(l->dev, runs, l->seqs);
    a.x = upload(l->dev, x);
    a.z = upload(l->dev, z);
    a.out = upload(l->dev, out);
    a.workspace = longest > 1 + LKS_MAX_DRAFTS ? workspace_for(l, a.rows) : NULL;
    l->dev->k->delta_net(l->dev, &a);
    out = download(l->dev, a.out, out);
    replay(l, a.keep, replays);
    for (int i = 0; i < l->seqs; i++)
        copy_rows(seqs[i].out, starts[i], out, runs[i].first_row, runs[i].n_tokens);
}

/* Up to `decodes` plain decodes come between the other steps, which so meet logs of every length.
 * Returns the number of updates that are left in the logs. */
static int check_cuts(layer l, outputs want, int decodes)
{
    const net *n = l.n;
    const int longest[] = {1, ROUND_ROWS, ROUND_ROWS, 1 + LKS_MAX_DRAFTS, 20 + n->tokens / 3};
    progress *seqs = host_alloc((size_t)l.seqs, sizeof *seqs);
    outputs got = no_outputs(n);
    int updates = 0;

    for (int i = 0; i < l.seqs; i++)
        seqs[i] = (progress){.out = poisoned(n->x.dtype, n->tokens, want.out.columns)};
    for (int i = 0; i < l.seqs; i++) {
        while (seqs[i].done < n->tokens) {
            const size_t mark = memory_mark();

            run_step(&l, seqs, longest[random_below(LKS_COUNT(longest))],
                     l.saves && random_below(4));
            for (int left = random_below(decodes + 1); left > 0; left--)
                run_step(&l, seqs, 1, false);
            release_since(mark);
        }
    }

    const matrix memory = download(l.dev, l.args.pool.memory, l.memory);
    for (int i = 0; i < l.seqs; i++) {
        got.out = seqs[i].out;
        updates += read_state(&l, memory, state_of(&l, i, seqs[i].copy), &got);
        expect_same_outputs(label("sequence %d, cut at random", i), got, want);
    }
    return updates;
}

/* On a GPU, a block then takes many heads in turn. */
static void check_crowd(const net *n, int seqs)
{
    const layer l = make_layer(rig.subject, n, seqs, false);

    if (!check_cuts(l, run_whole(rig.subject, n), LKS_DELTA_LOG) && !l.dev->k->host_memory)
        report("no run left its updates in a log");
}

/* As on a rank that has only the last key head. */
static void check_last_key_head(const net *n, outputs all)
{
    const int heads = n->value_heads / n->key_heads, first = n->value_heads - heads;
    net part = make_net(n->x.dtype, 1, heads, n->tokens);

    part.sigmoid_gate = n->sigmoid_gate;
    part.a_log = slice(n->a_log, 0, 1, first, heads);
    part.dt_bias = slice(n->dt_bias, 0, 1, first, heads);
    part.norm_weight = n->norm_weight;
    for (int c = 0; c < channels_of(&part) + 2 * heads; c++) {
        const int which = LKS_MIN(c / DIM, 2), gate = c - channels_of(&part);
        const int from =
            gate < 0 ? first_channel(n, first, which) + c - which * DIM
                     : channels_of(n) + gate / heads * n->value_heads + first + gate % heads;

        if (gate < 0)
            copy_rows(part.taps, c, n->taps, from, 1);
        for (int t = 0; t < n->tokens; t++) {
            set(part.x, t, c, get(n->x, t, from));
            if (c < heads * DIM)
                set(part.z, t, c, get(n->z, t, first * DIM + c));
        }
    }
    expect_same("one key head alone", run_whole(rig.subject, &part).out,
                slice(all.out, 0, n->tokens, (int64_t)first * DIM, (int64_t)heads * DIM));
}

static void check_net(const net *n)
{
    const outputs got = run_whole(rig.subject, n), want = reference(n);

    expect_close("out", got.out, want.out, (tolerance){4 * epsilon(n->x.dtype), 3e-4});
    expect_close("S", got.state, want.state, (tolerance){1e-4, 2e-5});
    expect_same("the history", got.history, want.history);
    expect_same_outputs("the twin", run_whole(rig.twin, n), got);
    check_last_key_head(n, got);
    check_cuts(make_layer(rig.subject, n, SEQS, true), got, 0);
    if (!rig.subject->k->host_memory)
        check_cuts(make_layer(rig.subject, n, SEQS, true), got, 3 * LKS_DELTA_LOG);
}

void test_delta_net(void **state)
{
    static const struct {
        const char *name;
        case_size size;
        int key_heads, value_heads, tokens;
        bool sigmoid_gate;
        int crowd;
    } cases[] = {
        {"one token", SMALL, 1, 1, 1, false, 0},
        {"less than the history", SMALL, 2, 4, 2, false, 0},
        {"the longest round", SMALL, 1, 3, 9, true, 0},
        {"two tiles and a token", SMALL, 2, 4, 33, true, 0},
        {"a long memory", MEDIUM, 1, 2, 300, false, 0},
        {"2,000 tokens", LARGE, 1, 4, 2000, false, 0},
        {"Qwen3.5-2B", LARGE, 16, 16, 64, false, 0},
        {"Qwen3.5-35B-A3B", LARGE, 16, 32, 80, false, 0},
        {"Qwen3.5-27B", LARGE, 16, 48, 150, false, 0},
        {"Qwen3.5-122B-A10B", LARGE, 16, 64, 50, true, 0},
        {"a crowd", SMALL, 1, 4, 16, false, 100},
        {"a crowd of Qwen3.5-27B", LARGE, 16, 48, 30, false, 64},
        {"more heads than one wave of blocks takes", LARGE, 16, 64, 20, false, 70},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        for (lks_dtype dtype = LKS_F32; dtype <= LKS_F16; dtype++) {
            if (!supported(dtype) || !begin_case(cases[i].size, "delta_net: %s, %s", cases[i].name,
                                                 lks_dtype_name(dtype)))
                continue;

            net n = make_net(dtype, cases[i].key_heads, cases[i].value_heads, cases[i].tokens);
            n.sigmoid_gate = cases[i].sigmoid_gate;
            if (cases[i].crowd)
                check_crowd(&n, cases[i].crowd);
            else
                check_net(&n);
        }
    }
    end_cases();
}

static void check_gate(lks_dtype dtype, int rows, int columns)
{
    const matrix x = random_matrix(dtype, rows, columns, 2), want = poisoned(dtype, rows, columns);
    const matrix gate = random_matrix(dtype, rows, columns + 24, 8);
    lks_device *dev = rig.subject;

    set(gate, 0, 0, -200); /* exp overflows */
    set(gate, 0, 1, 200);
    for (int row = 0; row < rows; row++) {
        for (int c = 0; c < columns; c++)
            set(want, row, c, get(x, row, c) * sigmoid(get(gate, row, c)));
    }

    const lks_attention_gate_args a = {dtype,        rows,          columns, upload(dev, gate),
                                       columns + 24, upload(dev, x)};
    dev->k->attention_gate(dev, &a);
    expect_close("out", download(dev, a.out, want), want, (tolerance){2 * epsilon(dtype), 1e-7});
}

void test_attention_gate(void **state)
{
    (void)state;
    for (lks_dtype dtype = LKS_F32; dtype <= LKS_F16; dtype++) {
        if (supported(dtype) && begin_case(SMALL, "attention_gate: %s", lks_dtype_name(dtype))) {
            check_gate(dtype, 1, 64);
            check_gate(dtype, 19, 2304);
        }
    }
    end_cases();
}
