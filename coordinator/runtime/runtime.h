/* A started group of workers and the engine that mirrors it. It moves steps out and their reports
 * back, for whichever scheduler drives the engine. One thread only.
 *
 * When the workers fail, it starts new ones and replays what they held (engine/replay/replay.h),
 * all inside lks_runtime_receive and without blocking. Its owner sees only a slow step.
 *
 * After a failure of any call, a runtime is only good for stopping. */
#pragma once

#include "base/reduce_plan.h"
#include "base/tree.h"
#include "comm/channel.h"
#include "coordinator/engine/engine.h"
#include "coordinator/runtime/launcher.h"
#include "coordinator/runtime/model_files.h"

enum { LKS_MAX_WEIGHT_VERSION = 128 }; /* bytes */

/* What sleeps and wakes together. */
typedef enum { LKS_WEIGHT_MEMORY = 1, LKS_CACHE_MEMORY = 2, LKS_ALL_MEMORY = 3 } lks_memory;

typedef struct {
    uint32_t pid;
    int threads;
    bool portable;
    int fp8_products, draft_fp8_products; /* matrices that take FP8 activations */
    uint64_t max_pages, page_bytes, weight_bytes, step_weight_bytes, expert_bytes; /* see Loaded */
    uint64_t budget_bytes;
    int32_t max_model_len, max_seqs, state_pages;
    uint64_t steps; /* that it has reported */
} lks_rank_info;

/* Since the engine was made. */
typedef struct {
    uint64_t steps, graph_steps;
    uint64_t path_steps[LKS_REDUCE_PATHS];
    size_t most_runs, most_tokens; /* in one step */
    double device_seconds;         /* of rank 0 */
} lks_step_totals;

/* Sees rank 0's report of each step before the engine does. */
typedef void lks_step_observer(void *context, const Lks__Wire__StepDone *done);

typedef struct {
    /* Read-only. */
    const lks_model_files *model;
    const lks_launcher *launcher;
    lks_engine *engine;
    lks_engine_config capacity; /* what the workers were set up for */
    int n_ranks;
    lks_rank_info ranks[LKS_MAX_RANKS];
    char device[128];
    char fingerprint[20]; /* "fp_" and 16 hex digits: equal wherever the bits are promised to be */
    lks_reduce_plan reduce_plan;
    lks_step_totals totals;
    uint64_t restarts;     /* of the workers */
    double paused_seconds; /* by those that are over */
    uint64_t updates;      /* of the weights: see updates.h */
    bool lacks_weights;    /* the workers have none that may be served */
    unsigned asleep;       /* of lks_memory */

    /* The owner may set these at any time. */
    bool held; /* see lks_runtime_is_held; receive after clearing it */
    char weight_version[LKS_MAX_WEIGHT_VERSION + 1]; /* a trainer's label for the weights */
    bool profile;                                    /* see Step.profile */
    lks_reduce_path reduce_path;                     /* see Step.reduce_path */
    lks_step_observer *observer;
    void *observer_context;

    struct lks_runtime_state *state; /* private */
} lks_runtime;

/* Starts the workers, loads the tokenizer meanwhile, and returns once they are ready for steps.
 * `model files` and `launcher` must outlive *out, which is NULL on failure. LKS_EFULL: the model
 * does not fit. */
lks_status lks_runtime_start(const lks_options *options, lks_model_files *model,
                             const lks_launcher *launcher, lks_runtime **out, lks_error *err);

/* Logs the model, the device, the limits and the fingerprint. */
void lks_runtime_log(const lks_runtime *runtime);

/* Accepts NULL. Steps may be in flight. */
void lks_runtime_stop(lks_runtime *runtime);

/* Sends a step that runtime->engine has just made. Never blocks. */
lks_status lks_runtime_send(lks_runtime *runtime, const Lks__Wire__Step *step, lks_error *err);

/* Gives rank 0's report of the oldest step in flight, which is valid until the next receive. It
 * waits as lks_channel_receive does, and *done is NULL if none came. The engine must have taken the
 * last one. Call it with no step in flight too: it is how a dead worker, or Ctrl-C, comes to light.
 */
lks_status lks_runtime_receive(lks_runtime *runtime, int wake_fd, int timeout_ms,
                               const Lks__Wire__StepDone **done, lks_error *err);

/* False from a fault until new workers have caught up. Steps may be sent all the same. */
bool lks_runtime_is_ready(const lks_runtime *runtime);

/* Whether a step that is sent now has to wait. Its results are of the weights that it then meets.
 */
static inline bool lks_runtime_is_held(const lks_runtime *runtime)
{
    return runtime->held || runtime->lacks_weights || runtime->asleep;
}

/* Kills the workers and recovers, as after a fault. Not for lks_launcher.only_group. */
lks_status lks_runtime_restart(lks_runtime *runtime, lks_error *err);

/* For an event loop; see lks_launcher.fd. */
int lks_runtime_fd(const lks_runtime *runtime);

/* See lks_launcher.take_signals. */
int lks_runtime_take_signals(lks_runtime *runtime);

/* Waits until every rank has reported every step. Results that were in flight are lost to the
 * engine, so reset it before it takes another step. Only where max_restarts is 0. */
lks_status lks_runtime_settle(lks_runtime *runtime, lks_error *err);

/* Settles, and replaces the engine with an empty one on the same workers. `config` is within
 * `capacity`, with the same page size. */
lks_status lks_runtime_reset(lks_runtime *runtime, const lks_engine_config *config, lks_error *err);

/* Settles, and measures the read bandwidth of all ranks together. */
lks_status lks_runtime_measure(lks_runtime *runtime, double *bytes_per_second, lks_error *err);
