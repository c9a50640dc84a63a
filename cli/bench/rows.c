#include "cli/bench/rows.h"

#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "cli/bench/rest.h"
#include "cli/synthetic.h"
#include "coordinator/request/service.h"

enum { WARM_UP_STEPS = 3, MAX_SAMPLES = 31, MAX_ROW_NUMBER = 1 << 24 };

static const lks_bench_row cuda_rows[] = {
    {1, 256},    {1, 32768}, {8, 1024}, {32, 1024}, {64, 1024},
    {256, 1024}, {0, 512},   {0, 2048}, {0, 8192},
};
static const lks_bench_row cpu_rows[] = {{1, 256}, {8, 256}, {32, 64}, {0, 128}, {0, 512}};

/* Reads a positive number and moves past it. 0 if there is none. */
static int32_t take_number(const char **text)
{
    char *end;
    const long number = strtol(*text, &end, 10);

    *text = end;
    return number > 0 && number <= MAX_ROW_NUMBER ? (int32_t)number : 0;
}

static bool take_word(const char **text, const char *word)
{
    const bool found = strncmp(*text, word, strlen(word)) == 0;

    *text += found ? strlen(word) : 0;
    return found;
}

static void add_row(lks_bench_row row, lks_bench_row *rows, int *count)
{
    if ((*count)++ < LKS_MAX_BENCH_ROWS)
        rows[*count - 1] = row;
}

static bool take_item(const char **text, bool cuda, lks_bench_row *rows, int *count)
{
    const bool decode = take_word(text, "decode");
    const lks_bench_row *usual = cuda ? cuda_rows : cpu_rows;
    lks_bench_row row = {0};

    if (!decode && !take_word(text, "prefill"))
        return false;
    if (!take_word(text, ":")) {
        for (size_t i = 0; i < (cuda ? LKS_COUNT(cuda_rows) : LKS_COUNT(cpu_rows)); i++)
            if ((usual[i].sequences > 0) == decode)
                add_row(usual[i], rows, count);
        return true;
    }
    if (decode) {
        row.sequences = take_number(text);
        if (row.sequences == 0 || !take_word(text, "x"))
            return false;
    }
    row.tokens = take_number(text);
    add_row(row, rows, count);
    return row.tokens > 0;
}

lks_status lks_rows_parse(const char *text, bool cuda, lks_bench_row *rows, int *count,
                          lks_error *err)
{
    const char *at = text ? text : "decode,prefill";
    bool valid;

    *count = 0;
    do
        valid = take_item(&at, cuda, rows, count);
    while (valid && take_word(&at, ","));
    if (!valid || *at)
        return lks_fail(err, LKS_EINVAL,
                        "--rows must be a list of decode, prefill, decode:SEQUENCESxCONTEXT and "
                        "prefill:TOKENS, not '%s'",
                        text);
    if (*count > LKS_MAX_BENCH_ROWS)
        return lks_fail(err, LKS_EINVAL, "--rows names more than %d rows", LKS_MAX_BENCH_ROWS);
    return LKS_OK;
}

/* The timed decode steps have contexts from tokens - reach to tokens + reach. */
static int32_t decode_reach(const lks_runtime *rt)
{
    return rt->launcher->cuda ? MAX_SAMPLES / 2 : MAX_SAMPLES / 4;
}

/* One token past whole pages: from the cache, all sequences then start to decode in one step. */
static int32_t decode_prompt(const lks_runtime *rt, lks_bench_row row)
{
    const int32_t most = row.tokens - decode_reach(rt) - WARM_UP_STEPS;

    return most < 1 ? 0 : (most - 1) / rt->capacity.page_size * rt->capacity.page_size + 1;
}

bool lks_row_fits(const lks_runtime *rt, lks_bench_row row, lks_error *reason)
{
    const lks_engine_config *c = &rt->capacity;
    const int32_t length = row.tokens + 1 + (row.sequences ? decode_reach(rt) : 0);
    const int64_t each = lks_pages_to_reach(c, &(lks_footprint){0}, length);
    const int64_t pages = row.sequences * (each + c->state_pages);

    if (length > c->max_model_len)
        lks_error_set(reason, LKS_EFULL, "the context is at most %d", c->max_model_len);
    else if (row.sequences > LKS_MIN(c->max_seqs, c->max_step_tokens))
        lks_error_set(reason, LKS_EFULL, "a step has at most %d sequences",
                      LKS_MIN(c->max_seqs, c->max_step_tokens));
    else if (pages > c->n_pages)
        lks_error_set(reason, LKS_EFULL, "the KV cache holds %d tokens",
                      lks_whole_pages(c, c->n_pages) * c->page_size);
    else if (row.sequences && decode_prompt(rt, row) == 0)
        lks_error_set(reason, LKS_EINVAL, "the context must be over %d",
                      decode_reach(rt) + WARM_UP_STEPS);
    else
        return true;
    return false;
}

/* The timed steps, and those before them. */
static int32_t decode_steps(const lks_runtime *rt, lks_bench_row row)
{
    return row.tokens + decode_reach(rt) + 1 - decode_prompt(rt, row);
}

bool lks_row_fits_drafts(const lks_runtime *rt, lks_bench_row row)
{
    lks_error ignored;

    row.tokens += (decode_steps(rt, row) + LKS_MAX_IN_FLIGHT) * rt->capacity.speculation.tokens;
    return lks_row_fits(rt, row, &ignored);
}

/* A sample ends with each step that yields tokens. A long prefill's has several steps. */
typedef struct {
    lks_row_timing *timing;
    size_t tokens; /* that a sample must have */
    int skipped, wanted, seen;
    bool uneven;
    double last, gaps[MAX_SAMPLES];
} stopwatch;

static void add_cost(lks_row_timing *timing, const Lks__Wire__OpTime *op, double weight)
{
    size_t at = 0;

    while (at < timing->ops.count &&
           strncmp(timing->ops.items[at].name, op->name, sizeof timing->ops.items->name - 1) != 0)
        at++;
    if (at == timing->ops.count)
        LKS_PUSH(&timing->ops, (lks_op_cost){0});

    lks_op_cost *cost = &timing->ops.items[at];

    snprintf(cost->name, sizeof cost->name, "%s", op->name);
    cost->calls += weight * op->calls;
    cost->seconds += weight * op->seconds;
    cost->bytes += weight * (double)op->bytes;
    cost->flops += weight * (double)op->flops;
}

static void observe(void *context, const Lks__Wire__StepDone *done)
{
    stopwatch *watch = context;
    lks_row_timing *timing = watch->timing;
    const bool timed = watch->seen >= watch->skipped && timing->samples < watch->wanted;
    const double now = lks_now();

    if (timed) {
        timing->device_seconds += done->device_seconds / watch->wanted;
        for (size_t i = 0; i < done->n_profile; i++)
            add_cost(timing, done->profile[i], 1.0 / watch->wanted);
    }
    if (done->n_tokens == 0)
        return;
    watch->uneven |= timed && done->n_tokens != watch->tokens;
    if (timed)
        watch->gaps[timing->samples++] = now - watch->last;
    watch->last = now;
    watch->seen++;
}

static void check_delta(void *failed, const lks_delta *delta)
{
    *(bool *)failed |= delta->finish == LKS_REASON_NONFINITE;
}

/* Runs `count` prompts of the texts from `first_text` on, all submitted at once. If `until` is not
 * NULL, it stops once that has its samples, and the engine must then be reset. */
static lks_status run_prompts(lks_runtime *rt, uint64_t first_text, int count, int32_t length,
                              int32_t max_tokens, const stopwatch *until, lks_error *err)
{
    lks_service *service = lks_service_create(rt);
    lks_request *requests = lks_alloc((size_t)count, sizeof *requests);
    bool failed = false, busy;

    for (int i = 0; i < count; i++)
        requests[i] =
            lks_synthetic_request(rt->capacity.vocab, first_text + (uint64_t)i, length, max_tokens);

    /* Together, since separate requests would share a step's prefill tokens. */
    lks_status rc =
        lks_service_submit(service, requests, (size_t)count, check_delta, &failed, NULL, err);

    for (int i = 0; i < count; i++)
        lks_request_free(&requests[i]);
    free(requests);
    while (rc == LKS_OK && until && !failed && until->timing->samples < until->wanted)
        rc = lks_service_pump(service, LKS_WAIT_FOREVER, &busy, err);
    if (rc == LKS_OK && !until)
        rc = lks_service_drain(service, err);
    lks_service_destroy(service);
    if (rc == LKS_OK && failed)
        return lks_fail(err, LKS_EDEVICE, "the logits held a NaN or an infinity");
    return rc;
}

static void start_watch(lks_runtime *rt, stopwatch *watch, bool profile)
{
    if (rt->launcher->cuda && !profile)
        lks_rest_gpu();
    watch->timing->warm_up = watch->skipped;
    rt->observer = observe;
    rt->observer_context = watch;
    rt->profile = profile;
}

static lks_status time_decode(lks_runtime *rt, lks_bench_row row, bool drafting, bool profile,
                              stopwatch *watch, lks_error *err)
{
    const lks_engine_config *now = lks_engine_get_config(rt->engine);
    const int32_t prompt = decode_prompt(rt, row), reach = decode_reach(rt);
    const int32_t drafts = drafting ? rt->capacity.speculation.tokens : 0;
    const uint64_t first_text = (uint64_t)row.tokens << 32;
    lks_engine_config config = rt->capacity;

    config.prefix_caching = true;
    config.speculation.fixed = true;
    if (!drafting)
        config.speculation = (lks_speculation){0};
    if (!now->prefix_caching || now->max_step_tokens != config.max_step_tokens ||
        now->speculation.tokens || drafting)
        LKS_TRY(lks_runtime_reset(rt, &config, err));
    LKS_TRY(run_prompts(rt, first_text, row.sequences, prompt, 1, NULL, err));

    /* Step j attends to prompt + j tokens, and to any drafts that were accepted. */
    watch->tokens = (size_t)row.sequences * (size_t)(1 + drafts);
    watch->skipped = row.tokens - reach - prompt;
    watch->wanted = 2 * reach + 1;
    start_watch(rt, watch, profile);
    return run_prompts(rt, first_text, row.sequences, prompt, decode_steps(rt, row) * (1 + drafts),
                       drafting ? watch : NULL, err);
}

static lks_status time_prefill(lks_runtime *rt, lks_bench_row row, bool profile, stopwatch *watch,
                               lks_error *err)
{
    const int32_t budget = rt->launcher->cuda ? 2048 : 512; /* tokens to time */
    lks_engine_config config = rt->capacity;

    /* One prompt a step, or equal chunks of one. */
    config.max_step_tokens =
        LKS_CEIL_DIV(row.tokens, LKS_CEIL_DIV(row.tokens, config.max_step_tokens));
    config.prefix_caching = false;
    config.speculation = (lks_speculation){0};
    LKS_TRY(lks_runtime_reset(rt, &config, err));
    watch->tokens = 1;
    watch->skipped = 1;
    watch->wanted = LKS_MIN(LKS_MAX(budget / row.tokens, 3), MAX_SAMPLES / 2) | 1;
    start_watch(rt, watch, profile);
    return run_prompts(rt, 0, watch->skipped + watch->wanted, row.tokens, 1, NULL, err);
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

lks_status lks_row_time(lks_runtime *rt, lks_bench_row row, bool drafting, bool profile,
                        lks_row_timing *out, lks_error *err)
{
    stopwatch watch = {.timing = out};

    *out = (lks_row_timing){0};

    const lks_status rc = row.sequences ? time_decode(rt, row, drafting, profile, &watch, err)
                                        : time_prefill(rt, row, profile, &watch, err);

    rt->observer = NULL;
    rt->observer_context = NULL;
    rt->profile = false;
    if (rc != LKS_OK)
        return rc;
    if (watch.uneven || out->samples < watch.wanted)
        return lks_fail(err, LKS_ESTATE, "the timed steps did not all hold %d sequences",
                        LKS_MAX(row.sequences, 1));
    qsort(watch.gaps, (size_t)out->samples, sizeof *watch.gaps, compare_doubles);
    out->seconds = watch.gaps[out->samples / 2];
    out->fastest = watch.gaps[0];
    out->slowest = watch.gaps[out->samples - 1];
    return LKS_OK;
}
