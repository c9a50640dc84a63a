/* The runtime's state, for its parts. Each calls only those after it:
 * runtime.c, updates.c, recover.c, start.c, steps.c, faults.c, waiting.c. A group goes through
 * these stages:
 *
 *     JOINING → CONNECTING → LOADING → ALLOCATING → READY: a replay, and then the engine's steps
 *        ↑                                            │
 *        └─────────── a fault, at any stage ──────────┘ */
#pragma once

#include <time.h>

#include "base/host.h"
#include "base/mem.h"
#include "coordinator/engine/replay/replay.h"
#include "coordinator/runtime/masker.h"
#include "coordinator/runtime/runtime.h"

/* Each but the last ends with a report. The group is at the stage of its slowest rank. */
typedef enum {
    LKS_STAGE_JOINING,
    LKS_STAGE_CONNECTING,
    LKS_STAGE_LOADING,
    LKS_STAGE_ALLOCATING,
    LKS_STAGE_READY,
} lks_stage;

typedef struct {
    lks_stage stage;
    uint64_t steps;                        /* that it has reported */
    uint64_t checksums[LKS_MAX_IN_FLIGHT]; /* by step, in a ring */
    char host[LKS_HOST_NAME_BYTES];
} lks_rank_progress;

/* The latest of the orders in updates.h. */
typedef struct {
    Lks__Wire__Order__KindCase kind;
    unsigned awaited; /* a mask of the ranks that have not reported it */
    double deadline;
    lks_error refusal;        /* the first, if there is any */
    Lks__Wire__Report *first; /* rank 0's */
    uint64_t digests[LKS_MAX_RANKS];
    unsigned wakes; /* of lks_memory */
} lks_order;

/* Where new workers find the weights. Zero is the model's own folder. */
typedef struct {
    Lks__Wire__Report *staged; /* rank 0's report of the last update, or NULL */
    char *dir;                 /* that update's */
    bool gone;                 /* nowhere: they were broadcast, dropped, or changed on the disk */
} lks_weight_source;

/* All that starts afresh with new workers. */
typedef struct {
    lks_stage stage;
    lks_rank_progress ranks[LKS_MAX_RANKS];
    uint64_t sent, confirmed; /* steps; a confirmed one has every rank's report */
    uint64_t masks_due;       /* the engine's step whose masks the workers wait for, or 0 */
    double deadline;          /* for the next stage or step; 0 if none is due */
    Lks__Wire__Report *reports[LKS_MAX_IN_FLIGHT]; /* rank 0's, by step, in a ring */
    lks_replay *replay;                            /* kept, as the last report may be its own */
    bool replaying;
    bool backing_off; /* they have failed, and are replaced at the deadline */
    bool stale;       /* they lack what the engine holds, and the replay has not begun */
    lks_buf withheld[LKS_MAX_IN_FLIGHT]; /* packed steps that wait while the runtime is held */
    int n_withheld;

    lks_order order;
    lks_error unsent; /* why a command of updates.c could not be sent */
    bool has_trainer;
} lks_attempt;

/* What the faults so far have shown. */
typedef struct {
    LKS_VEC(double) counted;     /* the times of the restarts that count against --max-restarts */
    int failed_without_progress; /* poison requests found since the last sampled token */

    /* Since the workers were last in step with the engine. */
    double paused_at; /* 0 if they are */
    int unexplained;  /* the last counted restarts, which no poison request has been blamed for */
    int backoff;      /* seconds, the last time that new workers could not start */
    bool isolate;     /* a replay has faulted */
    bool has_suspect; /* the last one did so with this sequence alone: */
    uint64_t suspect;
} lks_history;

struct lks_runtime_state {
    lks_options options;
    lks_group *group;
    lks_attempt attempt;
    lks_history history;
    lks_weight_source source;
    char *staged_dir;         /* of the order to stage, or NULL */
    uint64_t config_identity; /* see Stage */
    lks_masker *masker;       /* from the engine's first mask on */
    uint64_t first_budget;    /* see Setup.earlier_budget_bytes */
    uint64_t n_made, n_given; /* the engine's steps, and the reports that it has had */

    int events, timer; /* an epoll of the group's descriptor and of a timerfd */
    time_t armed;      /* when the timer goes off, by lks_now; 0 if it will not */
};

static inline lks_status lks_runtime_command(lks_runtime *rt, const Lks__Wire__Command *command,
                                             lks_error *err)
{
    return rt->launcher->send(rt->state->group, command, err);
}
