#include "coordinator/api/metrics.h"

#include <inttypes.h>

#include "base/log_queue.h"
#include "base/version.h"

static const double bounds[LKS_HISTOGRAM_BUCKETS] = {
    0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.04, 0.06, 0.08, 0.1, 0.15,
    0.25,  0.5,    0.75,  1,      2.5,  5,     10,    20,   40,   80,   320, 1280,
};

void lks_histogram_add(lks_histogram *histogram, double seconds)
{
    int bucket = 0;

    while (bucket < LKS_HISTOGRAM_BUCKETS && seconds > bounds[bucket])
        bucket++;
    histogram->counts[bucket]++;
    histogram->sum += seconds;
}

typedef struct {
    lks_buf *out;
    lks_buf label; /* that every sample has */
} page;

static void put_label(lks_buf *out, const char *name, const char *value)
{
    lks_buf_printf(out, "%s=\"", name);
    for (; *value; value++) {
        if (strchr("\\\"\n", *value))
            lks_buf_putc(out, '\\');
        lks_buf_putc(out, (char)(*value == '\n' ? 'n' : *value));
    }
    lks_buf_putc(out, '"');
}

static void put_heading(const page *p, const char *name, const char *type, const char *help)
{
    lks_buf_printf(p->out, "# HELP lockstep_%s %s\n# TYPE lockstep_%s %s\n", name, help, name,
                   type);
}

/* A counter if its name says so, and else a gauge. */
static void put_value(const page *p, const char *name, double value, const char *help)
{
    put_heading(p, name, strstr(name, "_total") ? "counter" : "gauge", help);
    lks_buf_printf(p->out, "lockstep_%s{%s} %.15g\n", name, p->label.data, value);
}

static void put_histogram(const page *p, const char *name, const lks_histogram *histogram,
                          const char *help)
{
    uint64_t count = 0;

    put_heading(p, name, "histogram", help);
    for (int i = 0; i <= LKS_HISTOGRAM_BUCKETS; i++) {
        count += histogram->counts[i];
        lks_buf_printf(p->out, "lockstep_%s_bucket{%s,le=\"", name, p->label.data);
        if (i < LKS_HISTOGRAM_BUCKETS)
            lks_buf_printf(p->out, "%g", bounds[i]);
        else
            lks_buf_puts(p->out, "+Inf");
        lks_buf_printf(p->out, "\"} %" PRIu64 "\n", count);
    }
    lks_buf_printf(p->out, "lockstep_%s_sum{%s} %.15g\n", name, p->label.data, histogram->sum);
    lks_buf_printf(p->out, "lockstep_%s_count{%s} %" PRIu64 "\n", name, p->label.data, count);
}

static void put_calls(const page *p, const lks_metrics *m)
{
    static const char *const reasons[] = {[LKS_REASON_NONE] = "abort",
                                          [LKS_REASON_STOP] = "stop",
                                          [LKS_REASON_LENGTH] = "length",
                                          [LKS_REASON_NONFINITE] = "error"};

    put_histogram(p, "time_to_first_token_seconds", &m->first_token,
                  "From a request's arrival to a choice's first token.");
    put_histogram(p, "inter_token_latency_seconds", &m->between_tokens,
                  "Between two steps that gave a choice tokens.");
    put_histogram(p, "request_time_per_output_token_seconds", &m->per_token,
                  "A choice's mean time between tokens.");
    put_histogram(p, "request_queue_time_seconds", &m->queue,
                  "From joining the queue to a prompt's first step.");
    put_histogram(p, "e2e_request_latency_seconds", &m->whole,
                  "From a request's arrival to a choice's end.");
    put_value(p, "prompt_tokens_total", (double)m->prompt_tokens, "Tokens of prompts that ran.");
    put_value(p, "generation_tokens_total", (double)m->output_tokens, "Tokens generated.");
    put_value(p, "requests_refused_total", (double)m->refused, "Requests that met a full queue.");
    put_heading(p, "request_success_total", "counter", "Choices that ended, by their reason.");
    for (size_t i = 0; i < LKS_COUNT(reasons); i++)
        lks_buf_printf(p->out,
                       "lockstep_request_success_total{%s,finished_reason=\"%s\"} %" PRIu64 "\n",
                       p->label.data, reasons[i], m->finished[i]);
}

static void put_by_position(const page *p, const char *name, const uint64_t *counts, int positions,
                            const char *help)
{
    put_heading(p, name, "counter", help);
    for (int i = 0; i < positions; i++)
        lks_buf_printf(p->out, "lockstep_%s{%s,position=\"%d\"} %" PRIu64 "\n", name, p->label.data,
                       i, counts[i]);
}

static void put_acceptance(const page *p, const lks_acceptance *a, int positions)
{
    put_value(p, "spec_decode_num_drafts_total", (double)a->rounds, "Rounds of speculation.");
    put_value(p, "spec_decode_num_draft_tokens_total", (double)a->drafted, "Tokens drafted.");
    put_value(p, "spec_decode_num_accepted_tokens_total", (double)a->accepted,
              "Drafted tokens that were output.");
    put_value(p, "spec_decode_num_emitted_tokens_total", (double)a->emitted,
              "All tokens that rounds output.");
    put_by_position(p, "spec_decode_num_draft_tokens_per_pos_total", a->drafted_at, positions,
                    "Tokens drafted, by their place in the round.");
    put_by_position(p, "spec_decode_num_accepted_tokens_per_pos_total", a->accepted_at, positions,
                    "Drafted tokens that were output, by their place in the round.");
    put_value(p, "spec_decode_draft_acceptance_rate", lks_acceptance_rate(a),
              "Accepted over drafted tokens, since the start.");
    put_value(p, "spec_decode_mean_acceptance_length", lks_acceptance_length(a),
              "Emitted tokens over rounds, since the start.");
}

static void put_engine(const page *p, const lks_runtime *runtime, const lks_service *service)
{
    const lks_engine_load load = lks_engine_get_load(runtime->engine);
    const lks_scheduler_load queue =
        service ? lks_service_get_load(service)
                : (lks_scheduler_load){.running = (size_t)load.used_slots,
                                       .waiting = (size_t)(load.sequences - load.used_slots)};
    const lks_page_counts pages = lks_engine_whole_pages(runtime->engine);

    put_value(p, "num_requests_running", (double)queue.running, "Sequences that hold a slot.");
    put_value(p, "num_requests_waiting", (double)queue.waiting, "Sequences that wait for one.");
    put_value(p, "kv_cache_usage_perc", (double)pages.used / pages.total,
              "The share of the pages that sequences hold, from 0 to 1.");
    put_value(p, "kv_cache_pages", pages.total, "Pages in the KV cache.");
    put_value(p, "kv_cache_cached_pages", pages.cached, "Pages in the prefix cache.");
    if (runtime->capacity.state_pages)
        put_value(p, "prefix_cache_states", load.cached_states,
                  "Recurrent states in the prefix cache.");
    put_value(p, "prefix_cache_queries_total", (double)load.queried_tokens,
              "Tokens looked up in the prefix cache.");
    put_value(p, "prefix_cache_hits_total", (double)load.hit_tokens,
              "Tokens found in the prefix cache.");
    put_value(p, "num_preemptions_total", (double)load.preemptions,
              "Times that a sequence lost its pages.");
    put_value(p, "steps_total", (double)load.steps, "Steps sent to the workers.");
    put_value(p, "device_seconds_total", runtime->totals.device_seconds,
              "Time that rank 0 spent in steps.");
    put_value(p, "workers_ready", lks_runtime_is_ready(runtime),
              "0 from a fault until new workers have caught up, else 1.");
    put_value(p, "worker_restarts_total", (double)runtime->restarts,
              "Times that the workers were replaced after a fault.");
    put_value(p, "worker_pause_seconds_total", runtime->paused_seconds,
              "Time from faults until new workers had caught up.");
    put_value(p, "weight_updates_total", (double)runtime->updates, "New weights that took effect.");
    put_heading(p, "info", "gauge", "The build, and the fingerprint of the bits.");
    lks_buf_printf(p->out, "lockstep_info{%s,build=\"%s\",fingerprint=\"%s\",ranks=\"%d\"} 1\n",
                   p->label.data, lks_build_id, runtime->fingerprint, runtime->n_ranks);
}

void lks_metrics_print(lks_buf *out, const lks_metrics *metrics, const char *model_name,
                       const lks_runtime *runtime, const lks_service *service)
{
    page p = {.out = out};

    put_label(&p.label, "model_name", model_name);
    if (runtime)
        put_engine(&p, runtime, service);
    put_calls(&p, metrics);
    put_value(&p, "log_lines_dropped_total", (double)lks_log_dropped(),
              "Lines of the log that standard error did not take.");
    if (runtime && runtime->capacity.speculation.tokens)
        put_acceptance(&p, &metrics->acceptance, runtime->capacity.speculation.tokens);
    lks_buf_free(&p.label);
}
