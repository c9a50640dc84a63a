/* Times attention and sampling alone, by default on Llama-3.1-8B's shapes, or a layer of experts or
 * a gated delta net, and prints a line of JSON for each case. README.md has the method.
 *
 * A sample is one replay of a graph of several calls. Planning is not in it. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "bench/kernels.h"
#include "cli/bench/rest.h"

enum { WARM_UP = 2, SAMPLES = 9 };
enum { Q_HEADS = 32, KV_HEADS = 8, HEAD_DIM = 128, PAGE_SIZE = 16, VOCAB = 128256 };
enum {
    MAX_HEADS = 256,
    MAX_HEAD_DIM = 512,
    LOGIT_ROWS = 256, /* used in turn, as the caches are */
    LOGIT_STRIDE = LKS_ROUND_UP(VOCAB, LKS_VOCAB_BLOCK),
    LOGIT_DEVIATION = 3,
};

/* Phi-3-small's sparse layers. Its heads are Llama's. */
static const lks_mask sparse_mask = {
    .block = 64, .local_blocks = 16, .stride = 8, .heads_per_offset = 1, .offset_step = 1};

typedef struct {
    int seqs, length, queries;
    int shared; /* tokens at the start of every sequence */
    lks_heads heads;
    lks_mask mask;
    bool fp8;
} attention_case;

static void check(lks_status status, const lks_error *err)
{
    if (status != LKS_OK) {
        fprintf(stderr, "bench_kernels: %s\n", err->message);
        exit(1);
    }
}

void bench_finish(const bench *b)
{
    lks_error err;

    check(b->k->sync(b->dev, &err), &err);
}

void *bench_allocate(bench *b, size_t bytes)
{
    void *memory = b->k->alloc(b->dev, bytes);
    lks_error err;

    if (!memory)
        check(lks_fail(&err, LKS_EFULL, "the device has no room for %zu bytes", bytes), &err);
    LKS_PUSH(&b->buffers, memory);
    return memory;
}

void *bench_upload(bench *b, const void *data, size_t bytes)
{
    void *memory = bench_allocate(b, bytes);

    b->k->copy(b->dev, memory, data, bytes);
    bench_finish(b);
    return memory;
}

const int32_t *bench_upload_series(bench *b, int count, int first, int step)
{
    int32_t *series = lks_alloc((size_t)count, sizeof *series);

    for (int i = 0; i < count; i++)
        series[i] = first + i * step;

    const int32_t *memory = bench_upload(b, series, (size_t)count * sizeof *series);

    free(series);
    return memory;
}

uint16_t *bench_random_matrix(bench *b, int rows, int columns)
{
    const lks_fill_args fill = {.dtype = LKS_BF16,
                                .tensor = (uint32_t)b->buffers.count,
                                .rows = rows,
                                .columns = columns,
                                .scale = sqrtf(3),
                                .out = bench_allocate(b, (size_t)rows * columns * sizeof(uint16_t)),
                                .stride = columns};

    b->k->fill(b->dev, &fill);
    return fill.out;
}

static float *normal_logits(void)
{
    const size_t count = (size_t)LOGIT_ROWS * LOGIT_STRIDE;
    float *logits = lks_alloc(count, sizeof *logits);
    unsigned short seed[3] = {1, 2, 3};

    for (size_t i = 0; i < count; i += 2) { /* Box and Muller's method */
        const float radius = LOGIT_DEVIATION * sqrtf(-2 * logf((float)(1 - erand48(seed))));
        const float angle = (float)(2 * M_PI * erand48(seed));

        logits[i] = radius * cosf(angle);
        logits[i + 1] = radius * sinf(angle);
    }
    return logits;
}

static void call_attention(bench *b, int call)
{
    b->k->attention(b->dev, &b->attention[call % CACHES]);
}

/* Every sequence starts with the first one's `shared` pages. */
static const int32_t *upload_pages(bench *b, int seqs, int pages, int shared)
{
    const size_t count = (size_t)seqs * pages;
    int32_t *tables = lks_alloc(count, sizeof *tables);

    for (int i = 0; i < seqs * pages; i++)
        tables[i] = i % pages < shared ? i % pages : i;

    const int32_t *memory = bench_upload(b, tables, count * sizeof *tables);

    free(tables);
    return memory;
}

/* As the engine's pool lays out a layer. rope_append fills it, as an FP8 cache needs. */
static lks_kv_cache random_cache(bench *b, lks_heads heads, int pages, bool fp8)
{
    const int tokens = pages * PAGE_SIZE, rows = LKS_MIN(tokens, MAX_ROWS);
    const int64_t element = fp8 ? 1 : 2, head_tokens = (int64_t)heads.kv_heads * PAGE_SIZE;
    const int64_t key_bytes = head_tokens * heads.head_dim * element;
    const int64_t page_bytes =
        2 * key_bytes + (fp8 ? head_tokens * 2 * (int64_t)sizeof(uint16_t) : 0);
    char *k = bench_allocate(b, (size_t)(pages * page_bytes));
    const int32_t *slots = bench_upload_series(b, tokens, 0, 1);
    lks_rope_args append = {
        .dtype = LKS_BF16,
        .heads = heads,
        .qkv = bench_random_matrix(b, rows, (heads.q_heads + 2 * heads.kv_heads) * heads.head_dim),
        .cache = {k, k + key_bytes, page_bytes / element, fp8 ? k + 2 * key_bytes : NULL,
                  page_bytes / 2}};

    for (int first = 0; first < tokens; first += rows) {
        append.rows = LKS_MIN(rows, tokens - first);
        append.kv_slots = slots + first;
        b->k->rope_append(b->dev, &append);
    }
    return append.cache;
}

static call_fn *plan_attention(bench *b, const attention_case *c)
{
    const int pages = LKS_CEIL_DIV(c->length, PAGE_SIZE), rows = c->seqs * c->queries;
    const lks_heads heads = c->heads;
    const int qkv_width = (heads.q_heads + 2 * heads.kv_heads) * heads.head_dim;
    const lks_attention_limits limits = {heads,
                                         MAX_SEQS,
                                         LKS_MAX(MAX_ROWS, rows),
                                         MAX_LENGTH,
                                         .shared_prefixes = c->shared > 0,
                                         .fp8_cache = c->fp8};
    lks_attention_args args = {
        .batch = {.dtype = LKS_BF16,
                  .limits = limits,
                  .mask = c->mask,
                  .n_seqs = c->seqs,
                  .rows = rows,
                  .max_q_len = c->queries,
                  .q_start = bench_upload_series(b, c->seqs + 1, 0, c->queries),
                  .kv_len = bench_upload_series(b, c->seqs, c->length, 0),
                  .page_start = bench_upload_series(b, c->seqs + 1, 0, pages),
                  .pages = upload_pages(b, c->seqs, pages, c->shared / PAGE_SIZE),
                  .workspace = bench_allocate(b, b->k->attention_workspace(b->dev, &limits)),
                  .shared_prefixes = c->shared > 0},
        .scale = 1 / sqrtf((float)heads.head_dim),
        .q = bench_random_matrix(b, rows, qkv_width),
        .q_stride = qkv_width,
        .out = bench_random_matrix(b, rows, heads.q_heads * heads.head_dim)};

    for (int i = 0; i < CACHES; i++) {
        args.cache = random_cache(b, heads, c->seqs * pages, c->fp8);
        b->attention[i] = args;
    }
    b->k->attention_plan(b->dev, &args.batch);
    b->calls = c->queries > 1 ? PREFILL_CALLS : CALLS;
    return call_attention;
}

static void call_sample(bench *b, int call)
{
    lks_sample_args args = b->sample;

    args.logits += (size_t)(call % (LOGIT_ROWS / args.rows)) * args.rows * LOGIT_STRIDE;
    b->k->sample(b->dev, &args);
}

static call_fn *plan_sample(bench *b, int rows, int top_k)
{
    lks_seq *seqs = lks_alloc((size_t)rows, sizeof *seqs);
    lks_logit_row logit_rows[LOGIT_ROWS];

    for (int i = 0; i < rows; i++) {
        seqs[i] = (lks_seq){.length = 1,
                            .prompt_length = 1,
                            .max_length = PAGE_SIZE,
                            .seed_low = (uint32_t)i,
                            .params.temperature = 1,
                            .params.top_p = 0.9f,
                            .params.top_k = top_k,
                            .params.repetition_penalty = 1,
                            .n_top = -1};
        logit_rows[i] = (lks_logit_row){.seq = i, .position = 1};
    }
    if (!b->logits)
        b->logits = normal_logits();
    b->sample = (lks_sample_args){
        .state = {.max_seqs = rows,
                  .max_len = PAGE_SIZE,
                  .seqs = bench_upload(b, seqs, (size_t)rows * sizeof *seqs),
                  .tokens = bench_allocate(b, (size_t)rows * PAGE_SIZE * sizeof(int32_t)),
                  .logit_bias =
                      bench_allocate(b, sizeof(lks_logit_bias) * rows * LKS_MAX_LOGIT_BIAS)},
        .rows = rows,
        .vocab = VOCAB,
        .shard_tokens = LOGIT_STRIDE,
        .logits = bench_upload(b, b->logits, sizeof(float) * LOGIT_ROWS * LOGIT_STRIDE),
        .logit_rows = bench_upload(b, logit_rows, (size_t)rows * sizeof *logit_rows),
        .workspace = bench_allocate(b, b->k->sample_workspace(b->dev, rows, VOCAB)),
        .sampled = bench_allocate(b, (size_t)rows * sizeof(lks_sampled_token))};
    free(seqs);
    b->calls = CALLS;
    return call_sample;
}

int bench_take(const char **text, const char *prefix, int most)
{
    char *end;

    if (strncmp(*text, prefix, strlen(prefix)) != 0)
        return 0;

    const long number = strtol(*text + strlen(prefix), &end, 10);

    if (number < 1 || number > most)
        return 0;
    *text = end;
    return (int)number;
}

/* Moves past `word`, if that comes next. */
static bool take_word(const char **text, const char *word)
{
    const bool found = strncmp(*text, word, strlen(word)) == 0;

    *text += found ? strlen(word) : 0;
    return found;
}

static bool read_heads(const char **name, lks_heads *heads)
{
    const int q_heads = bench_take(name, "-heads-", MAX_HEADS);
    const int kv_heads = q_heads ? bench_take(name, "/", q_heads) : KV_HEADS;
    const int dim = q_heads ? bench_take(name, "x", MAX_HEAD_DIM) : HEAD_DIM;

    *heads = (lks_heads){q_heads ? q_heads : Q_HEADS, kv_heads, 0, 0, dim, PAGE_SIZE};
    if (!kv_heads || heads->q_heads % kv_heads || !dim || dim % 16)
        return false;
    heads->group = heads->q_heads / kv_heads;
    return true;
}

static bool read_attention(const char *name, attention_case *c)
{
    *c = (attention_case){.fp8 = take_word(&name, "fp8-"), .queries = 1};
    if (take_word(&name, "sparse-"))
        c->mask = sparse_mask;
    c->seqs = bench_take(&name, "attention:", MAX_SEQS);
    if (c->seqs) {
        c->length = bench_take(&name, "x", MAX_LENGTH);
        c->shared = bench_take(&name, "-sharing-", c->length);
    } else {
        c->seqs = 1;
        c->length = c->queries = bench_take(&name, "prefill-attention:", MAX_LENGTH);
    }
    c->mask.window = bench_take(&name, "-window-", MAX_LENGTH);
    return c->length && read_heads(&name, &c->heads) && !*name;
}

/* NULL if `name` is not a case. */
static call_fn *plan_case(bench *b, const char *name)
{
    attention_case attention;

    if (read_attention(name, &attention))
        return plan_attention(b, &attention);

    const int top_k_rows = bench_take(&name, "top-k-top-p:", LOGIT_ROWS);
    const int rows = top_k_rows ? top_k_rows : bench_take(&name, "top-p:", LOGIT_ROWS);

    if (rows)
        return !*name ? plan_sample(b, rows, top_k_rows ? 50 : 0) : NULL;

    call_fn *experts = bench_plan_experts(b, name);
    return experts ? experts : bench_plan_delta_net(b, name);
}

static void run_calls(bench *b, call_fn *call)
{
    for (int i = 0; i < b->calls; i++)
        call(b, i);
}

static int by_value(const void *a, const void *b)
{
    const double gap = *(const double *)a - *(const double *)b;

    return gap < 0 ? -1 : gap > 0;
}

/* The median time of one call. */
static double time_calls(bench *b, call_fn *call)
{
    const lks_kernels *k = b->k;
    lks_event *ends[WARM_UP + SAMPLES];
    lks_graph *graph = NULL;
    double seconds[SAMPLES];
    lks_error err;

    if (k->graph_begin) {
        k->graph_begin(b->dev);
        run_calls(b, call);
        check(k->graph_end(b->dev, &graph, &err), &err);
    }
    for (size_t i = 0; i < LKS_COUNT(ends); i++)
        ends[i] = k->event_create(b->dev);
    bench_finish(b);
    if (!k->host_memory)
        lks_rest_gpu();
    for (size_t i = 0; i < LKS_COUNT(ends); i++) {
        if (graph)
            k->graph_launch(b->dev, graph);
        else
            run_calls(b, call);
        k->event_record(b->dev, ends[i]);
    }
    bench_finish(b);
    for (int i = 0; i < SAMPLES; i++)
        seconds[i] = k->event_seconds(b->dev, ends[WARM_UP + i - 1], ends[WARM_UP + i]);
    for (size_t i = 0; i < LKS_COUNT(ends); i++)
        k->event_destroy(b->dev, ends[i]);
    if (graph)
        k->graph_destroy(b->dev, graph);
    qsort(seconds, SAMPLES, sizeof *seconds, by_value);
    return seconds[SAMPLES / 2] / b->calls;
}

static bool run_case(bench *b, const char *name)
{
    call_fn *call = plan_case(b, name);

    if (!call)
        return false;
    printf("{\"name\": \"%s\", \"seconds\": %.6g, \"calls\": %d, \"samples\": %d}\n", name,
           time_calls(b, call), b->calls, SAMPLES);
    fflush(stdout);
    while (b->buffers.count > 0)
        b->k->free(b->dev, b->buffers.items[--b->buffers.count]);
    return true;
}

static int usage(void)
{
    fprintf(stderr,
            "usage: bench_kernels cpu|cuda CASE...\n"
            "  attention:SEQUENCESxCONTEXT  decode attention, up to %dx%d\n"
            "  CASE-sharing-TOKENS          the same, with one prefix for all the sequences\n"
            "  prefill-attention:TOKENS     causal attention over one prompt, up to %d\n"
            "  sparse-CASE                  either of those with Phi-3-small's sparse blocks\n"
            "  CASE-window-TOKENS           any of those with a sliding window\n"
            "  CASE-heads-Q/KVxSIZE         any of those with other heads than 32/8x128\n"
            "  fp8-CASE                     any of those over an FP8 cache\n"
            "  top-k-top-p:ROWS             sampling with top-k 50 and top-p 0.9, up to %d\n"
            "  top-p:ROWS                   sampling with top-p 0.9\n"
            "  experts:MODEL:TOKENS         a layer of experts, up to %d, of qwen3-30b-a3b,\n"
            "                               qwen3.5-35b-a3b, gpt-oss-20b or gemma-4-26b-a4b\n"
            "  delta-net:SEQUENCESxTOKENS   a gated delta net of Qwen3.5-27B, without its GEMMs\n"
            "  CASE-heads-COUNT             the same with 16, 32 or 64 value heads, not 48\n",
            MAX_SEQS, MAX_LENGTH, MAX_LENGTH, LOGIT_ROWS, MAX_ROWS);
    return 2;
}

int main(int argc, char **argv)
{
    bench b = {.k = lks_cpu_kernels()};
    lks_error err;
    int at = 2;

    if (argc < 3 || (strcmp(argv[1], "cpu") != 0 && strcmp(argv[1], "cuda") != 0))
        return usage();
    if (strcmp(argv[1], "cuda") == 0)
        check(lks_cuda_kernels(&b.k, &err), &err);
    check(b.k->open(&(lks_device_options){.threads = 1}, &b.dev, &err), &err);
    while (at < argc && run_case(&b, argv[at]))
        at++;
    b.k->close(b.dev);
    free(b.buffers.items);
    free(b.logits);
    if (at == argc)
        return 0;
    fprintf(stderr, "bench_kernels: '%s' is not a case\n", argv[at]);
    return usage();
}
