/* The commands that run a model. Each writes its results to standard output or a file, and stops
 * its workers before it returns. The caller ignores SIGPIPE, reports a failure and exits with 1. */
#pragma once

#include <stddef.h>

#include "base/tree.h"
#include "coordinator/request/request.h"
#include "coordinator/runtime/launcher.h"
#include "coordinator/runtime/options.h"

/* One use of such a flag. `text` is as the user typed it, and "true" or "false" for a flag that
 * takes no value. A list (stop, stop_token_ids) grows with each use. */
typedef struct {
    const char *name, *text;
} lks_field_setting;

typedef struct {
    const char *prompt; /* exactly one of `prompt` and `input` */
    const char *input;  /* --input: a batch file, or "-" */
    const char *output; /* --output: results as JSON lines; NULL or "-" for standard output */
    bool overwrite;     /* --overwrite: replace an --output that holds something */
    bool resume;        /* --resume: go on with it instead */
    bool allow_mixed_fingerprints; /* --allow-mixed-fingerprints: whatever made its results */
    bool chat;                     /* --chat: a text prompt is a user's message */
    const char *system_prompt;     /* --system-prompt, or NULL */
    int shutdown_timeout;          /* --shutdown-timeout, in seconds */
    const lks_field_setting *fields;
    size_t n_fields;
} lks_generate_options;

/* Also fails, after running the others, if any request did. `signal_caught` gives the signal that
 * has asked the program to stop, or 0. */
lks_status lks_generate(const lks_options *options, const lks_generate_options *generate,
                        const lks_launcher *launcher, int (*signal_caught)(void), lks_error *err);

/* `lockstep chat`, which takes the system prompt and the fields from `generate`. On a terminal it
 * calls `divert_interrupts` once the model is loaded, for an eventfd that counts Ctrl-C from then
 * on.
 */
lks_status lks_converse(const lks_options *options, const lks_generate_options *generate,
                        const lks_launcher *launcher, int (*divert_interrupts)(void),
                        lks_error *err);

typedef struct {
    int sizes[LKS_MAX_RANKS]; /* --tp 1,2,4,8: distinct, in any order */
    int n_sizes;              /* 0: those that suit the machine */
    bool quick;               /* --quick */
} lks_verify_options;

/* Also fails if any bit differs. Ignores options->tensor_parallel_size. */
lks_status lks_verify(const lks_options *options, const lks_verify_options *verify,
                      const lks_launcher *launcher, lks_error *err);

typedef struct {
    const char *rows;     /* --rows: a list such as "decode:8x1024,prefill:512", or "decode" */
    const char *workload; /* --workload FILE.tsv */
    const char *output;   /* --output FILE.json */
    bool overwrite;       /* --overwrite */
    bool breakdown;       /* --breakdown */

    /* For a server, with exactly one of `workload` and `dataset_path`. Each has the flag of its
     * name.
     */
    const char *url, *dataset_path, *served_model_name, *api_key, *extra_body;
    double request_rate; /* a second; infinite for all at once */
    int max_concurrency, num_prompts, seed, request_timeout, random_prefix_len;
    bool ignore_eos;
} lks_bench_options;

lks_status lks_bench(const lks_options *options, const lks_bench_options *bench,
                     const lks_launcher *launcher, lks_error *err);

/* `bench --url`, which starts no workers. Also fails, after reporting, if any request did. */
lks_status lks_bench_remote(const lks_options *options, const lks_bench_options *bench,
                            lks_error *err);

/* Refuses flags that no model could make right. The commands rely on it having passed. */
lks_status lks_check_usage(const lks_options *options, const lks_generate_options *generate,
                           const lks_bench_options *bench, lks_error *err);
