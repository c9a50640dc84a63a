/* `lockstep bench --url`: replays a dataset against a server, and sums up the replies. */
#include <inttypes.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "cli/bench/client.h"
#include "cli/bench/report.h"
#include "coordinator/request/json_text.h"

enum { MAX_LOGGED_FAILURES = 10 };

#define BUSY_CLIENT 0.8 /* of a core */

typedef enum { FIRST_TOKEN, OUTPUT_TOKEN, BETWEEN_CHUNKS, WHOLE_REQUEST, N_LATENCIES } latency;

static const struct {
    const char *label, *key;
} latencies[N_LATENCIES] = {
    [FIRST_TOKEN] = {"time to first token", "time_to_first_token"},
    [OUTPUT_TOKEN] = {"time per output token", "time_per_output_token"},
    [BETWEEN_CHUNKS] = {"time between chunks", "time_between_chunks"},
    [WHOLE_REQUEST] = {"whole request", "request_time"},
};

typedef struct {
    const lks_bench_options *options;
    lks_sink output;
    FILE *table;
    lks_client *client;
    char *served_name;
    lks_dataset dataset;
    lks_reply *replies;
    double seconds, cpu_share;
    json_t *failures, *report;

    /* Of the requests that completed. */
    size_t completed, without_usage;
    int64_t prompt_tokens, cached_tokens, output_tokens, tokens_asked, chunks;
    lks_times times[N_LATENCIES];
} benchmark;

static void add_completed(benchmark *b, const lks_sample *sample, const lks_reply *reply)
{
    const lks_times *chunks = &reply->chunks;
    const double first = chunks->items[0], last = chunks->items[chunks->count - 1];
    const int64_t tokens = reply->has_usage ? reply->output_tokens : (int64_t)chunks->count;

    b->completed++;
    b->without_usage += !reply->has_usage;
    b->prompt_tokens += reply->has_usage ? reply->prompt_tokens : sample->prompt_tokens;
    b->cached_tokens += reply->cached_tokens;
    b->output_tokens += tokens;
    b->tokens_asked += (int64_t)sample->choices * sample->max_tokens;
    b->chunks += (int64_t)chunks->count;
    LKS_PUSH(&b->times[FIRST_TOKEN], first - reply->sent);
    LKS_PUSH(&b->times[WHOLE_REQUEST], last - reply->sent);
    if (sample->choices > 1) /* Their chunks interleave, so a gap says nothing of a token. */
        return;
    if (tokens > 1)
        LKS_PUSH(&b->times[OUTPUT_TOKEN], (last - first) / (double)(tokens - 1));
    for (size_t i = 1; i < chunks->count; i++)
        LKS_PUSH(&b->times[BETWEEN_CHUNKS], chunks->items[i] - chunks->items[i - 1]);
}

/* A server's words need not be UTF-8. */
static json_t *any_text(const char *text)
{
    lks_buf quoted = {0};

    lks_json_string(&quoted, text, strlen(text));

    json_t *value = json_loads(quoted.data, JSON_DECODE_ANY, NULL);

    lks_buf_free(&quoted);
    return value;
}

static void add_failed(benchmark *b, const lks_sample *sample, const char *why)
{
    const char *unit = b->options->workload ? "line" : "conversation";

    json_array_append_new(b->failures, json_pack("{sI so}", unit, (json_int_t)sample->number,
                                                 "error", any_text(why)));
    if (json_array_size(b->failures) <= MAX_LOGGED_FAILURES)
        lks_warn("%s %" PRIu64 ": %s", unit, sample->number, why);
    else if (json_array_size(b->failures) == MAX_LOGGED_FAILURES + 1)
        lks_warn("more requests failed; --output lists them all");
}

static int ascending(const void *left, const void *right)
{
    const double a = *(const double *)left, b = *(const double *)right;

    return (a > b) - (a < b);
}

/* Interpolates between neighbours, as NumPy does. */
static double quantile(const lks_times *sorted, double share)
{
    const double place = share * (double)(sorted->count - 1);
    const size_t below = (size_t)place, above = LKS_MIN(below + 1, sorted->count - 1);

    return sorted->items[below] +
           (place - (double)below) * (sorted->items[above] - sorted->items[below]);
}

static json_t *report_latency(const benchmark *b, const char *label, lks_times *times)
{
    double sum = 0;

    if (times->count == 0)
        return json_null();
    qsort(times->items, times->count, sizeof *times->items, ascending);
    for (size_t i = 0; i < times->count; i++)
        sum += times->items[i];

    const double mean = sum / (double)times->count;
    const double median = quantile(times, 0.5), p99 = quantile(times, 0.99);

    fprintf(b->table, "%-24s %10.2f %10.2f %10.2f\n", label, 1e3 * mean, 1e3 * median, 1e3 * p99);
    return json_pack("{sf sf sf}", "mean", mean, "median", median, "p99", p99);
}

static void report(benchmark *b)
{
    const size_t failed = json_array_size(b->failures);
    const double requests = (double)b->completed / b->seconds;
    const double output = (double)b->output_tokens / b->seconds;
    const double total = (double)(b->prompt_tokens + b->output_tokens) / b->seconds;

    fprintf(b->table,
            "%zu requests completed and %zu failed in %.3f s\n"
            "%" PRId64 " prompt tokens (%" PRId64 " cached) and %" PRId64 " output tokens\n"
            "%.2f requests/s, %.1f output tokens/s, %.1f tokens/s in all\n"
            "this client used %.0f%% of a core\n\n%-24s %10s %10s %10s\n",
            b->completed, failed, b->seconds, b->prompt_tokens, b->cached_tokens, b->output_tokens,
            requests, output, total, 100 * b->cpu_share, "ms", "mean", "median", "p99");
    b->report = json_pack(
        "{so sI sI sI sI sI sI sf sf sf sf sf}", "model", any_text(b->served_name), "requests",
        (json_int_t)b->dataset.count, "completed", (json_int_t)b->completed, "failed",
        (json_int_t)failed, "prompt_tokens", (json_int_t)b->prompt_tokens, "cached_tokens",
        (json_int_t)b->cached_tokens, "output_tokens", (json_int_t)b->output_tokens, "seconds",
        b->seconds, "requests_per_second", requests, "output_tokens_per_second", output,
        "total_tokens_per_second", total, "client_cpu_share", b->cpu_share);
    json_object_set_new(b->report, "chunks", json_integer(b->chunks));
    for (int i = 0; i < N_LATENCIES; i++)
        json_object_set_new(b->report, latencies[i].key,
                            report_latency(b, latencies[i].label, &b->times[i]));
    json_object_set(b->report, "failures", b->failures);
}

/* Whatever would make the figures mislead. */
static void warn_of_doubts(const benchmark *b)
{
    const int64_t shared = (int64_t)b->completed * b->options->random_prefix_len;

    if (b->without_usage > 0)
        lks_warn("%zu replies had no usage, so each of their chunks counts as one token",
                 b->without_usage);
    else if (b->options->ignore_eos && b->output_tokens != b->tokens_asked)
        lks_warn("%" PRId64 " output tokens were asked for; does the server honour ignore_eos?",
                 b->tokens_asked);
    if (b->options->workload && 10 * (b->cached_tokens - shared) > b->prompt_tokens - shared)
        lks_warn("the server had seen these prompts; another --seed gives new ones");
    else if (2 * b->cached_tokens > b->prompt_tokens)
        lks_warn("most prompt tokens were in the server's cache; restart it to time their prefill");
    if (b->cpu_share > BUSY_CLIENT && b->seconds > 1)
        lks_warn("the client was so busy that it may have held the server back");
}

static lks_status measure(benchmark *b, lks_error *err)
{
    const double start = lks_now(), cpu_start = lks_cpu_seconds();

    b->replies = lks_alloc(b->dataset.count, sizeof *b->replies);
    LKS_TRY(lks_client_replay(b->client, &b->dataset, b->replies, err));
    b->seconds = lks_now() - start;
    b->cpu_share = (lks_cpu_seconds() - cpu_start) / b->seconds;
    for (size_t i = 0; i < b->dataset.count; i++) {
        if (b->replies[i].failure)
            add_failed(b, &b->dataset.items[i], b->replies[i].failure);
        else
            add_completed(b, &b->dataset.items[i], &b->replies[i]);
    }
    return LKS_OK;
}

static lks_status run(benchmark *b, const lks_options *options, lks_error *err)
{
    const lks_bench_options *o = b->options;

    LKS_TRY(lks_client_create(o, &b->client, err));
    if (o->output)
        LKS_TRY(lks_sink_open(&b->output, o->output, o->overwrite,
                              o->workload ? o->workload : o->dataset_path, err));
    LKS_TRY(lks_client_find_model(b->client, &b->served_name, err));
    LKS_TRY(lks_dataset_read(options, o, b->served_name, &b->dataset, err));
    lks_info("sending %zu requests to the model %s", b->dataset.count, b->served_name);
    LKS_TRY(measure(b, err));
    warn_of_doubts(b);
    report(b);
    LKS_TRY(lks_report_finish(b->report, &b->output, b->table, err));
    if (b->completed < b->dataset.count)
        return lks_fail(err, LKS_EIO, "%zu of %zu requests failed", b->dataset.count - b->completed,
                        b->dataset.count);
    return LKS_OK;
}

lks_status lks_bench_remote(const lks_options *options, const lks_bench_options *bench,
                            lks_error *err)
{
    lks_bench_options settled = *bench;
    benchmark b = {
        .options = &settled, .table = lks_report_table(bench->output), .failures = json_array()};
    lks_error ignored;

    settled.ignore_eos |= bench->workload != NULL;

    const lks_status rc = run(&b, options, err);

    for (size_t i = 0; b.replies && i < b.dataset.count; i++)
        lks_reply_free(&b.replies[i]);
    for (int i = 0; i < N_LATENCIES; i++)
        free(b.times[i].items);
    free(b.replies);
    free(b.served_name);
    json_decref(b.failures);
    json_decref(b.report);
    lks_dataset_free(&b.dataset);
    lks_client_destroy(b.client);
    lks_sink_close(&b.output, &ignored);
    return rc;
}
