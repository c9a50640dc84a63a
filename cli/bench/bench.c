/* `lockstep bench`: runs the rows and the workload, and reports them as a table and as JSON. */
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>

#include "base/version.h"
#include "cli/bench/report.h"
#include "cli/bench/rest.h"
#include "cli/bench/rows.h"
#include "cli/bench/workload.h"
#include "cli/commands.h"
#include "kernels/delta_state.h"
#include "model/shard.h"

typedef struct {
    const lks_bench_options *options;
    lks_bench_row rows[LKS_MAX_BENCH_ROWS];
    int n_rows;
    lks_workload workload;
    lks_sink output;
    FILE *table; /* standard output, unless the JSON goes there */
    lks_model_files model;
    lks_runtime *runtime;
    double bandwidth; /* of all ranks, in bytes a second */
    json_t *report;
} bench;

/* What a rank's decode reads of the cache, in tokens of a page. */
static double tokens_read(const lks_config *c, int rank, int ranks, int context)
{
    const lks_shard shard = lks_shard_plan(c, rank, ranks);
    const int page_width = c->page_layers * lks_shard_place_width(c, &shard);
    double elements = 0;

    for (int layer = 0; layer < c->layers; layer++)
        elements += lks_count_attention(&lks_type_of(c, layer)->mixer, context - 1, context).keys *
                    lks_shard_key_width(c, &shard, c->layer[layer].type);
    return page_width ? elements / page_width : 0;
}

/* The least that all ranks must read in one decode step: their weights, the KV cache, and each
 * recurrent state. Routes are taken to be spread evenly. */
static double decode_bytes(const lks_runtime *rt, lks_bench_row row)
{
    const lks_experts experts = lks_experts_of(&rt->model->config);
    const double touched = experts.count ? lks_touched_share(&experts, row.sequences) : 0;
    const lks_state_spec *state = &rt->model->config.state;
    double bytes =
        (double)row.sequences * state->layers * state->delta.value_heads * LKS_DELTA_MATRIX_BYTES;

    for (int r = 0; r < rt->n_ranks; r++) {
        const double tokens = tokens_read(&rt->model->config, r, rt->n_ranks, row.tokens);
        const double pages = row.sequences * tokens / rt->capacity.page_size;

        bytes += (double)rt->ranks[r].step_weight_bytes +
                 touched * (double)rt->ranks[r].expert_bytes +
                 pages * (double)rt->ranks[r].page_bytes;
    }
    return bytes;
}

static void print_label(const bench *b, lks_bench_row row)
{
    char label[64];

    if (row.sequences)
        snprintf(label, sizeof label, "decode, %d at %d", row.sequences, row.tokens);
    else
        snprintf(label, sizeof label, "prefill, %d", row.tokens);
    fprintf(b->table, "%-24s", label);
}

static void report_timing(const bench *b, lks_bench_row row, const lks_row_timing *t, json_t *entry)
{
    const double rate = (row.sequences ? row.sequences : row.tokens) / t->seconds;
    const double read = decode_bytes(b->runtime, row) / t->seconds;

    fprintf(b->table, " %9.3f %9.3f %10.1f", 1e3 * t->seconds, 1e3 * t->device_seconds, rate);
    json_object_update_new(entry, json_pack("{si sf sf sf sf sf}", "samples", t->samples, "seconds",
                                            t->seconds, "fastest", t->fastest, "slowest",
                                            t->slowest, "device_seconds", t->device_seconds,
                                            "tokens_per_second", rate));
    json_object_set_new(entry, "warm_up", json_integer(t->warm_up));
    if (row.sequences) {
        fprintf(b->table, " %8.1f %8.1f%%", 1e-9 * read, 100 * read / b->bandwidth);
        json_object_set_new(entry, "bytes", json_real(decode_bytes(b->runtime, row)));
        json_object_set_new(entry, "bandwidth_share", json_real(read / b->bandwidth));
    }
    fputc('\n', b->table);
}

static void report_ops(const bench *b, const lks_row_timing *t, json_t *entry)
{
    json_t *ops = json_array();

    fprintf(b->table, "  %-22s %9s %9s %10s %8s %9s %9s\n", "operation", "ms", "calls", "MB",
            "GB/s", "GFLOP", "TFLOP/s");
    for (size_t i = 0; i < t->ops.count; i++) {
        const lks_op_cost *op = &t->ops.items[i];
        const double per_second = op->seconds > 0 ? 1 / op->seconds : 0;

        fprintf(b->table, "  %-22s %9.3f %9.0f %10.2f %8.1f %9.2f %9.2f\n", op->name,
                1e3 * op->seconds, op->calls, 1e-6 * op->bytes, 1e-9 * op->bytes * per_second,
                1e-9 * op->flops, 1e-12 * op->flops * per_second);
        json_array_append_new(ops, json_pack("{ss sf sf sf sf}", "name", op->name, "calls",
                                             op->calls, "seconds", op->seconds, "bytes", op->bytes,
                                             "flops", op->flops));
    }
    json_object_set_new(entry, "operations", ops);
}

static lks_status run_breakdown(const bench *b, lks_bench_row row, bool drafting, json_t *entry,
                                lks_error *err)
{
    lks_row_timing timing;

    if (!b->options->breakdown)
        return LKS_OK;

    const lks_status rc = lks_row_time(b->runtime, row, drafting, true, &timing, err);

    if (rc == LKS_OK)
        report_ops(b, &timing, entry);
    free(timing.ops.items);
    return rc;
}

/* The chance p of each draft at which a round yields `cost` tokens: 1 + p + ... + p^drafts. */
static double break_even(double cost, int drafts)
{
    double low = 0, high = 1;

    while (high - low > 1e-6) {
        const double p = (low + high) / 2;
        double tokens = 1;

        for (int i = 0; i < drafts; i++)
            tokens = 1 + p * tokens;
        *(tokens < cost ? &low : &high) = p;
    }
    return low;
}

static lks_status run_drafting(const bench *b, lks_bench_row row, double plain_seconds,
                               json_t *plain, lks_error *err)
{
    const int drafts = b->runtime->capacity.speculation.tokens;
    lks_row_timing t;

    if (!lks_row_fits_drafts(b->runtime, row)) {
        fprintf(b->table, "%-24s left out: the context or the cache is too small\n",
                "  with drafts");
        return LKS_OK;
    }
    LKS_TRY(lks_row_time(b->runtime, row, true, false, &t, err));

    const double cost = t.seconds / plain_seconds;
    json_t *entry = json_pack("{si sf sf sf}", "drafts", drafts, "seconds", t.seconds,
                              "device_seconds", t.device_seconds, "cost", cost);

    json_object_set_new(plain, "speculation", entry);
    fprintf(b->table, "%-24s %9.3f %9.3f  %.2f plain steps, ", "  with drafts", 1e3 * t.seconds,
            1e3 * t.device_seconds, cost);
    if (cost < 1 + drafts) {
        fprintf(b->table, "pays if over %.0f%% are right\n", 100 * break_even(cost, drafts));
        json_object_set_new(entry, "break_even", json_real(break_even(cost, drafts)));
    } else {
        fputs("never pays\n", b->table);
    }
    return run_breakdown(b, row, true, entry, err);
}

static lks_status run_row(bench *b, lks_bench_row row, json_t *entry, lks_error *err)
{
    lks_row_timing timing;
    lks_error reason;

    if (!lks_row_fits(b->runtime, row, &reason)) {
        print_label(b, row);
        fprintf(b->table, " left out: %s\n", reason.message);
        json_object_set_new(entry, "left_out", json_string(reason.message));
        return LKS_OK;
    }
    LKS_TRY(lks_row_time(b->runtime, row, false, false, &timing, err));
    print_label(b, row);
    report_timing(b, row, &timing, entry);
    LKS_TRY(run_breakdown(b, row, false, entry, err));
    if (row.sequences && b->runtime->capacity.speculation.tokens)
        return run_drafting(b, row, timing.seconds, entry, err);
    return LKS_OK;
}

static lks_status run_rows(bench *b, lks_error *err)
{
    json_t *entries = json_array();

    json_object_set_new(b->report, "rows", entries);
    fprintf(b->table, "\n%-24s %9s %9s %10s %8s %9s\n", "step", "median ms", "device ms",
            "tokens/s", "GB/s", "bandwidth");
    for (int i = 0; i < b->n_rows; i++) {
        const lks_bench_row row = b->rows[i];
        json_t *entry = json_pack("{ss si si}", "kind", row.sequences ? "decode" : "prefill",
                                  "sequences", LKS_MAX(row.sequences, 1), "tokens", row.tokens);

        json_object_set_new(entry, "name",
                            row.sequences ? json_sprintf("decode:%dx%d", row.sequences, row.tokens)
                                          : json_sprintf("prefill:%d", row.tokens));
        json_array_append_new(entries, entry);
        fflush(b->table);
        LKS_TRY(run_row(b, row, entry, err));
    }
    return LKS_OK;
}

static void report_waits(const bench *b, const lks_workload_timing *t)
{
    fprintf(b->table,
            "  at most %d pages in use; longest wait %.3f s for a first token, %.3f s for a next\n",
            t->peak_pages, t->longest_wait.seconds, t->longest_gap.seconds);
    json_object_update_new(
        json_object_get(b->report, "workload"),
        json_pack("{sI si sf sI sf sI}", "scored_tokens", (json_int_t)t->scored_tokens,
                  "peak_pages", t->peak_pages, "longest_wait_seconds", t->longest_wait.seconds,
                  "longest_wait_steps", (json_int_t)t->longest_wait.steps, "longest_gap_seconds",
                  t->longest_gap.seconds, "longest_gap_steps", (json_int_t)t->longest_gap.steps));
}

static void report_acceptance(const bench *b, const lks_acceptance *a)
{
    lks_buf line = {0};

    lks_acceptance_describe(a, &line);
    fprintf(b->table, "  %s\n", line.data);
    lks_buf_free(&line);
    json_object_set_new(json_object_get(b->report, "workload"), "speculation",
                        json_pack("{sI sI sI sI}", "rounds", (json_int_t)a->rounds, "drafted",
                                  (json_int_t)a->drafted, "accepted", (json_int_t)a->accepted,
                                  "emitted", (json_int_t)a->emitted));
}

static lks_status run_workload(bench *b, lks_error *err)
{
    lks_workload_timing t;

    fflush(b->table);
    LKS_TRY(lks_workload_time(b->runtime, &b->workload, &t, err));

    const double rate = (double)t.output_tokens / t.seconds;
    const double idle = LKS_MAX(1 - t.device_seconds / t.seconds, 0);
    const double cpu = t.cpu_seconds / (double)t.steps;

    fprintf(b->table,
            "\nworkload: %zu requests, %" PRIu64 " prompt and %" PRIu64 " output tokens\n"
            "  %.3f s, %.1f output tokens/s, %" PRIu64 " steps, %" PRIu64 " preemptions\n"
            "  device idle %.1f%% of the time, coordinator CPU %.3f ms a step\n",
            b->workload.count, t.prompt_tokens, t.output_tokens, t.seconds, rate, t.steps,
            t.preemptions, 100 * idle, 1e3 * cpu);
    json_object_set_new(
        b->report, "workload",
        json_pack("{sI sI sI sI sI sf sf sf sf}", "requests", (json_int_t)b->workload.count,
                  "prompt_tokens", (json_int_t)t.prompt_tokens, "output_tokens",
                  (json_int_t)t.output_tokens, "steps", (json_int_t)t.steps, "preemptions",
                  (json_int_t)t.preemptions, "seconds", t.seconds, "output_tokens_per_second", rate,
                  "device_idle_share", idle, "coordinator_seconds_per_step", cpu));
    report_waits(b, &t);
    if (b->runtime->capacity.speculation.tokens)
        report_acceptance(b, &t.acceptance);
    return LKS_OK;
}

/* Of all ranks together. */
static json_t *memory_json(const lks_runtime *rt)
{
    uint64_t budget = 0, weights = 0, cache = 0;

    for (int r = 0; r < rt->n_ranks; r++) {
        budget += rt->ranks[r].budget_bytes;
        weights += rt->ranks[r].weight_bytes;
        cache += rt->ranks[r].page_bytes * (uint64_t)rt->capacity.n_pages;
    }
    return json_pack("{sI sI sI si si}", "budget_bytes", (json_int_t)budget, "weight_bytes",
                     (json_int_t)weights, "cache_bytes", (json_int_t)cache, "pages",
                     lks_whole_pages(&rt->capacity, rt->capacity.n_pages), "page_size",
                     rt->capacity.page_size);
}

static void report_setting(bench *b, const lks_options *options)
{
    const lks_runtime *rt = b->runtime;

    fprintf(b->table, "%s, %d rank%s: read bandwidth %.1f GB/s\n", rt->device, rt->n_ranks,
            rt->n_ranks == 1 ? "" : "s", 1e-9 * b->bandwidth);
    if (options->share_of_ranks)
        fprintf(b->table, "This is one rank's share of %d, without the collectives%s.\n",
                options->share_of_ranks,
                rt->reduce_plan.paths ? "; small steps reduce over its own memory" : "");
    if (!rt->launcher->cuda && b->n_rows > 0 && !b->options->rows)
        fputs("The rows are scaled down for the CPU; --rows chooses others.\n", b->table);
    b->report =
        json_pack("{ss ss ss ss ss si si sf}", "build", lks_build_id, "fingerprint",
                  rt->fingerprint, "architecture", b->model.config.architecture, "dtype",
                  lks_dtype_name(b->model.dtype), "device", rt->device, "ranks", rt->n_ranks,
                  "share_of_ranks", options->share_of_ranks, "read_bytes_per_second", b->bandwidth);
    json_object_set_new(b->report, "memory", memory_json(rt));
    json_object_set_new(b->report, "rest_seconds",
                        json_real(rt->launcher->cuda ? 1e-3 * LKS_REST_MS : 0));
}

static lks_status run(bench *b, const lks_options *options, const lks_launcher *launcher,
                      lks_error *err)
{
    const lks_bench_options *o = b->options;

    if (o->rows || !o->workload)
        LKS_TRY(lks_rows_parse(o->rows, launcher->cuda, b->rows, &b->n_rows, err));
    if (o->workload)
        LKS_TRY(lks_workload_read(o->workload, &b->workload, err));
    if (o->output)
        LKS_TRY(lks_sink_open(&b->output, o->output, o->overwrite, o->workload, err));
    b->table = lks_report_table(o->output);
    LKS_TRY(lks_model_files_open(options, launcher, &b->model, err));
    if (o->workload && options->share_of_ranks && lks_experts_of(&b->model.config).count)
        return lks_fail(err, LKS_EINVAL,
                        "with experts, --share-of-ranks times only --rows: the busiest rank must "
                        "be found anew for each size of step");
    b->model.tokenizer_optional = true;
    LKS_TRY(lks_runtime_start(options, &b->model, launcher, &b->runtime, err));
    lks_runtime_log(b->runtime);
    LKS_TRY(lks_runtime_measure(b->runtime, &b->bandwidth, err));
    report_setting(b, options);
    if (b->n_rows > 0)
        LKS_TRY(run_rows(b, err));
    if (o->workload)
        LKS_TRY(run_workload(b, err));
    return lks_report_finish(b->report, &b->output, b->table, err);
}

lks_status lks_bench(const lks_options *options, const lks_bench_options *bench_options,
                     const lks_launcher *launcher, lks_error *err)
{
    bench b = {.options = bench_options};
    const lks_status rc = run(&b, options, launcher, err);
    lks_error ignored;

    lks_runtime_stop(b.runtime);
    lks_model_files_close(&b.model);
    lks_sink_close(&b.output, &ignored);
    json_decref(b.report);
    free(b.workload.items);
    return rc;
}
