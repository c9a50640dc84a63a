/* The insides of control.h. control.c keeps the queue, and operations.c has what each one does. */
#pragma once

#include <sys/queue.h>

#include "coordinator/api/control/control.h"
#include "coordinator/runtime/updates.h"

struct lks_operation {
    TAILQ_ENTRY(lks_operation) link;
    lks_control_request request;
    lks_outcome_handler *handler; /* NULL once abandoned */
    void *context;
    bool started, retried;
    int phase;
    bool holds;     /* the steps back */
    bool wakes_all; /* and so resumes */
    lks_outcome outcome;
};

struct lks_control {
    lks_server *server;
    lks_runtime *runtime;
    TAILQ_HEAD(, lks_operation) operations; /* the first one runs */
    int n_operations;
    double held_since; /* by an update */

    bool paused;
    lks_pause_mode mode;
    bool draining; /* a pause waits for the open requests */

    /* Of the trainer's group. */
    int first_rank;
    lks_packing packing;
    lks_tensor_list last_tensors; /* which a transfer that names none repeats */

    /* From LKS_START_UPDATE until it is finished, or breaks off. */
    bool updating;
    lks_manifest manifest;
    struct event *silence; /* runs out if the trainer makes no call meanwhile */
};

/* Takes the operation as far as it can go now. True once it has its outcome. */
bool lks_operation_advance(lks_control *control, lks_operation *operation);

/* Ends an update by broadcast, finished or not. */
void lks_control_close_update(lks_control *control);
