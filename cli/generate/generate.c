/* `lockstep generate`: one loop over the input, the workers and the output. */
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/progress.h"
#include "cli/commands.h"
#include "cli/generate/batch.h"
#include "cli/generate/conversation.h"
#include "cli/generate/defaults.h"
#include "cli/sink.h"

enum {
    /* Input taken between two looks at the workers, so that they never wait for the tokenizer. */
    TURN_LINES = 1024,
    TURN_BYTES = 256 << 10,
    MAX_LOGGED_FAILURES = 10,
    MAX_WITHHELD_BYTES = 16 << 20,
};

typedef struct {
    const lks_generate_options *options;
    json_t *defaults;
    lks_lines input;
    lks_sink output;
    lks_resume *resume;
    lks_model_files model;
    lks_runtime *runtime;
    lks_service *service;
    lks_batch *batch;
    lks_progress progress;
    uint64_t n_requests; /* 0 if unknown */
    uint64_t n_written, n_failures;
    bool any_line, input_ended, input_dry, warned_of_repeat;
    lks_error input_failure; /* that ended it; the open requests still finish */
    lks_buf withheld;        /* error lines, while --overwrite has no result to write */
    int (*signal_caught)(void);
    int signals;     /* a descriptor; -1 if a signal is the runtime's failure, or one has come */
    double deadline; /* for the open requests, after a signal; 0 before */
} generation;

/* A file that is JSON but not JSON lines would otherwise get an error for each of its lines. */
static lks_status check_first_line(const char *name, const lks_line *line, lks_error *err)
{
    size_t second = 1;

    if (line->size == 0)
        return LKS_OK;
    while (second < line->size && line->text[second] == ' ')
        second++;
    if (line->text[0] == '[' && (second == line->size || line->text[second] == '{'))
        return lks_fail(err, LKS_EFORMAT,
                        "%s is one JSON array, but a batch file has one request a line: convert "
                        "it with jq -c '.[]'",
                        name);
    if (line->text[0] == '{' && line->size == 1)
        return lks_fail(err, LKS_EFORMAT,
                        "%s is indented JSON, but a batch file has one request a line: convert "
                        "it with jq -c .",
                        name);
    return LKS_OK;
}

/* Gives the progress bar its total, and finds a file of the wrong kind before the model loads. */
static lks_status count_requests(generation *g, lks_error *err)
{
    int64_t start;
    lks_line line;

    if (!lks_lines_tell(&g->input, &start))
        return LKS_OK;
    for (;;) {
        LKS_TRY(lks_lines_next(&g->input, true, &line, err));
        if (line.kind == LKS_LINE_END)
            break;
        if (g->n_requests++ == 0)
            LKS_TRY(check_first_line(g->input.name, &line, err));
    }
    lks_lines_rewind(&g->input, start);
    return LKS_OK;
}

static bool is_plain(const lks_generate_options *options)
{
    return options->prompt && !options->output;
}

static lks_status open_output(generation *g, lks_error *err)
{
    const lks_generate_options *o = g->options;

    if (o->resume) {
        LKS_TRY(lks_sink_reopen(&g->output, o->output, o->input, err));
        LKS_TRY(
            lks_resume_open(g->output.fd, o->output, o->allow_mixed_fingerprints, &g->resume, err));
        lks_sink_keep(&g->output, lks_resume_size(g->resume));
        return LKS_OK;
    }

    const lks_status rc = lks_sink_open(&g->output, o->output, o->overwrite, o->input, err);

    if (rc == LKS_EEXIST && o->input)
        return lks_fail(err, rc,
                        "%s is not empty: pass --resume to go on with it or --overwrite to replace "
                        "it, or choose another file",
                        o->output);
    return rc;
}

/* All that can be refused without the workers comes before they start. */
static lks_status prepare(generation *g, const lks_options *options, const lks_launcher *launcher,
                          lks_error *err)
{
    const lks_generate_options *generate = g->options;

    g->defaults = json_object();
    LKS_TRY(lks_batch_read_flags(generate, g->defaults, err));
    if (generate->input) {
        LKS_TRY(lks_lines_open(&g->input, generate->input, err));
        LKS_TRY(count_requests(g, err));
    }
    LKS_TRY(open_output(g, err));
    LKS_TRY(lks_model_files_open(options, launcher, &g->model, err));
    if (generate->chat)
        LKS_TRY(lks_conversation_check(&g->model, generate->system_prompt, err));
    LKS_TRY(lks_batch_check_defaults(g->defaults, &g->model, err));
    LKS_TRY(lks_runtime_start(options, &g->model, launcher, &g->runtime, err));
    lks_runtime_log(g->runtime);
    LKS_TRY(lks_sink_check(&g->output, err));
    if (g->resume)
        LKS_TRY(lks_resume_set_date(g->resume, &g->model, err));
    if (generate->input) /* Midnight must not change what a batch's prompts say. */
        lks_model_files_pin_date(&g->model);
    g->service = lks_service_create(g->runtime);
    g->batch = lks_batch_create(
        g->service, &(lks_batch_setup){g->runtime, generate, options->model, g->defaults},
        is_plain(generate), g->resume);
    /* mpirun kills its job a second after a signal, which leaves no time to drain. */
    if (generate->input && !launcher->only_group)
        g->signals = lks_runtime_take_signals(g->runtime);
    g->input_ended = !generate->input;
    return generate->input ? LKS_OK : lks_batch_add_prompt(g->batch, generate->prompt, err);
}

static bool wants_input(const generation *g)
{
    return !g->input_ended && g->deadline == 0 && lks_batch_has_room(g->batch);
}

static void warn_of_repeat(generation *g)
{
    const lks_batch_totals t = lks_batch_get_totals(g->batch);

    if (!t.repeated_line || g->warned_of_repeat)
        return;
    g->warned_of_repeat = true;
    lks_progress_clear(&g->progress);
    lks_warn("lines %" PRIu64 " and %" PRIu64 " have the same prompt, settings and seed%s, and so "
             "get the same answer. For samples that differ, set n, or give each line its own seed",
             t.repeated_from, t.repeated_line,
             json_object_get(g->defaults, "seed") ? " (--seed is every line's)" : "");
}

static lks_status read_input(generation *g, lks_error *err)
{
    lks_line line;

    for (size_t n = 0, bytes = 0; n < TURN_LINES && bytes < TURN_BYTES && wants_input(g); n++) {
        if (lks_lines_next(&g->input, false, &line, &g->input_failure) != LKS_OK) {
            g->input_ended = true;
            break;
        }
        g->input_ended = line.kind == LKS_LINE_END;
        g->input_dry = line.kind == LKS_LINE_PENDING;
        if (g->input_ended && g->resume)
            return lks_resume_check_end(g->resume, err);
        if (g->input_ended || g->input_dry)
            break;
        if (!g->any_line)
            LKS_TRY(check_first_line(g->input.name, &line, err));
        g->any_line = true;
        LKS_TRY(lks_batch_add_line(g->batch, &line, err));
        warn_of_repeat(g);
        bytes += line.size;
    }
    return LKS_OK;
}

static void log_failure(generation *g, const char *message)
{
    lks_progress_clear(&g->progress);
    if (++g->n_failures <= MAX_LOGGED_FAILURES)
        lks_warn("%s", message);
    else if (g->n_failures == MAX_LOGGED_FAILURES + 1)
        lks_warn("more requests failed; their results have the causes");
}

static lks_status flush_output(generation *g, lks_error *err)
{
    if (g->resume)
        LKS_TRY(lks_resume_save(g->resume, &g->output, err));
    return lks_sink_flush(&g->output, err);
}

static bool would_overwrite(const generation *g)
{
    return g->output.to_cut && !g->resume;
}

static lks_status keep_old_results(const generation *g, lks_error *err)
{
    return lks_fail(err, LKS_EEXIST, "%s, so %s is left as it was",
                    g->withheld.size > 0 ? "every request failed" : "the input holds no requests",
                    g->output.name);
}

/* Under --overwrite, errors alone are no reason to give up the old results: the input may be the
 * wrong file. So they wait for the first result. */
static lks_status withhold_errors(generation *g, bool error, lks_error *err)
{
    lks_buf *pending = &g->output.pending;

    lks_buf_add(&g->withheld, pending->data, pending->size);
    lks_buf_free(pending);
    if (error)
        return g->withheld.size > MAX_WITHHELD_BYTES ? keep_old_results(g, err) : LKS_OK;
    *pending = g->withheld;
    g->withheld = (lks_buf){0};
    return LKS_OK;
}

static lks_status write_output(generation *g, lks_error *err)
{
    lks_error failure;
    bool taken;

    for (;;) {
        if (g->output.pending.size > 0)
            LKS_TRY(flush_output(g, err));
        if (g->output.pending.size > 0)
            return LKS_OK;
        g->n_written = lks_batch_get_totals(g->batch).taken;
        LKS_TRY(lks_batch_take(g->batch, &g->output.pending, &taken, &failure, err));
        if (!taken)
            return LKS_OK;
        if (failure.status != LKS_OK)
            log_failure(g, failure.message);
        if (would_overwrite(g))
            LKS_TRY(withhold_errors(g, failure.status != LKS_OK, err));
        if (g->output.terminal)
            lks_progress_clear(&g->progress);
    }
}

/* Once all that was read has been answered. */
static lks_status finish(generation *g, lks_error *err)
{
    if (g->input_failure.status != LKS_OK) {
        *err = g->input_failure;
        return err->status;
    }
    if (would_overwrite(g))
        return keep_old_results(g, err);
    LKS_TRY(flush_output(g, err));
    return lks_lines_check_end(&g->input, err);
}

static void sleep_until_ready(const generation *g)
{
    struct pollfd fds[] = {
        {.fd = lks_runtime_fd(g->runtime), .events = POLLIN},
        {.fd = wants_input(g) ? g->input.fd : -1, .events = POLLIN},
        {.fd = g->output.pending.size > 0 ? g->output.fd : -1, .events = POLLOUT},
        {.fd = g->signals, .events = POLLIN},
    };
    const double left = LKS_MAX(g->deadline - lks_now(), 0);

    poll(fds, LKS_COUNT(fds), g->deadline == 0 ? -1 : (int)LKS_MIN(left * 1e3 + 1, INT32_MAX));
}

static const char *how_to_go_on(const generation *g)
{
    if (!g->output.file || g->output.rescued)
        return "";
    if (g->options->overwrite)
        return "; to go on, run the command again with --resume in place of --overwrite";
    return g->resume ? "; to go on, run the command again"
                     : "; to go on, run the command again with --resume";
}

/* SIGTERM comes from a scheduler that allows some time. Whoever presses Ctrl-C is waiting. */
static void notice_signal(generation *g)
{
    const int number = g->signals >= 0 ? g->signal_caught() : 0;
    const int seconds = number == SIGTERM ? g->options->shutdown_timeout : 0;

    if (number == 0)
        return;
    g->signals = -1;
    g->deadline = lks_now() + seconds;
    lks_progress_clear(&g->progress);
    if (seconds > 0)
        lks_warn("SIGTERM: the open requests get %d s to finish, or until a second signal%s",
                 seconds, how_to_go_on(g));
}

static lks_status run(generation *g, lks_error *err)
{
    for (;;) {
        bool busy;

        notice_signal(g);
        LKS_TRY(read_input(g, err));
        LKS_TRY(lks_service_pump(g->service, 0, &busy, err));
        LKS_TRY(write_output(g, err));

        const lks_batch_totals totals = lks_batch_get_totals(g->batch);

        if (g->input_ended && g->n_written == totals.added)
            return finish(g, err);
        if (g->deadline > 0 && (g->n_written == totals.added || lks_now() >= g->deadline))
            return lks_fail(err, LKS_ECANCELLED, "stopped by a signal");
        if (g->options->input)
            lks_progress_update(&g->progress, totals.finished);
        if (!busy && (!wants_input(g) || g->input_dry))
            sleep_until_ready(g);
    }
}

static void log_summary(const generation *g, double seconds)
{
    const lks_batch_totals t = lks_batch_get_totals(g->batch);
    const double rate = (double)t.output_tokens / seconds;

    if (g->resume)
        lks_resume_log(g->resume);
    if (t.kept > 0)
        lks_info("%s had the results of %" PRIu64 " of the %" PRIu64 " requests already",
                 g->output.name, t.kept, t.added);
    if (g->options->prompt) {
        lks_info("%" PRIu64 " tokens in %.2f s, %.1f tokens/s, seed %" PRId64, t.output_tokens,
                 seconds, rate, (int64_t)t.seed);
    } else if (t.added == 0) {
        lks_warn("%s holds no requests", g->input.name);
    } else if (t.kept < t.added) {
        lks_info("%" PRIu64 " request%s in %.2f s: %" PRIu64 " tokens generated, %.1f tokens/s; "
                 "%" PRIu64 " prompt tokens, %" PRIu64 " cache hits (%.0f%%); %" PRIu64
                 " preemptions",
                 t.added - t.kept, t.added - t.kept == 1 ? "" : "s", seconds, t.output_tokens, rate,
                 t.prompt_tokens, t.cached_tokens,
                 100 * (double)t.cached_tokens / (double)LKS_MAX(t.prompt_tokens, 1),
                 lks_engine_get_load(g->runtime->engine).preemptions);
    }
}

static void log_acceptance(const lks_acceptance *counts)
{
    lks_buf line = {0};

    lks_acceptance_describe(counts, &line);
    lks_info("speculation: %s", line.data);
    lks_buf_free(&line);
}

static void stop_early(generation *g)
{
    lks_error err;

    if (g->resume && lks_resume_save(g->resume, &g->output, &err) != LKS_OK)
        lks_warn("%s", err.message);
    /* Until a result is new, a resumed file may hold more than has been matched. */
    if (!g->output.to_cut && g->n_written > lks_batch_get_totals(g->batch).kept)
        lks_warn("stopped early: %s has the results of the first %" PRIu64 " requests%s",
                 g->output.name, g->n_written, how_to_go_on(g));
    else if (g->resume)
        lks_warn("stopped early: %s has no more requests than before%s", g->output.name,
                 how_to_go_on(g));
}

static lks_status run_and_report(generation *g, lks_error *err)
{
    const double start = lks_now();

    lks_progress_start(&g->progress, "generating", "requests", 0, g->n_requests);

    const lks_status rc = run(g, err);
    const lks_batch_totals totals = lks_batch_get_totals(g->batch);

    lks_progress_clear(&g->progress);
    /* These two say themselves what has become of the files. */
    if (rc != LKS_OK && rc != LKS_EEXIST && rc != LKS_ESTATE && g->options->input)
        stop_early(g);
    if (rc != LKS_OK)
        return rc;
    log_summary(g, lks_now() - start);
    if (g->runtime->capacity.speculation.tokens)
        log_acceptance(&totals.acceptance);
    if (totals.failed > 0)
        return lks_fail(err, LKS_EINVAL, "%" PRIu64 " of %" PRIu64 " requests failed",
                        totals.failed, totals.added);
    return LKS_OK;
}

lks_status lks_generate(const lks_options *options, const lks_generate_options *generate,
                        const lks_launcher *launcher, int (*signal_caught)(void), lks_error *err)
{
    generation g = {.options = generate, .signal_caught = signal_caught, .signals = -1};
    lks_status rc = prepare(&g, options, launcher, err);
    lks_error later;

    if (rc == LKS_OK)
        rc = run_and_report(&g, err);
    if (rc == LKS_OK)
        rc = lks_sink_close(&g.output, err);
    else if (lks_sink_close(&g.output, &later) != LKS_OK &&
             strcmp(later.message, err->message) != 0)
        lks_warn("%s", later.message);
    lks_buf_free(&g.withheld);
    lks_batch_destroy(g.batch);
    lks_resume_close(g.resume);
    lks_service_destroy(g.service);
    lks_runtime_stop(g.runtime);
    lks_model_files_close(&g.model);
    lks_lines_close(&g.input);
    json_decref(g.defaults);
    return rc;
}
