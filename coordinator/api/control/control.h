/* What --enable-weight-updates lets a trainer do to the server, over HTTP or gRPC. The loop's
 * thread only. Operations run one at a time, in the order in which they came. docs/rl.md has their
 * meanings.
 */
#pragma once

#include "coordinator/api/control/manifest.h"
#include "coordinator/api/server.h"

enum { LKS_MAX_OPERATIONS = 64 }; /* that are running or waiting */

typedef enum {
    LKS_PAUSE,
    LKS_RESUME,
    LKS_SLEEP,
    LKS_WAKE,
    LKS_UPDATE_FROM_DISK,
    LKS_SET_VERSION,
    LKS_JOIN_TRAINER,
    LKS_LEAVE_TRAINER,
    LKS_START_UPDATE,
    LKS_RECEIVE_WEIGHTS,
    LKS_FINISH_UPDATE,
} lks_operation_kind;

/* What becomes of open requests. New ones wait under LKS_KEEP, and are refused otherwise. */
typedef enum { LKS_ABORT, LKS_WAIT, LKS_KEEP } lks_pause_mode;

/* An operation's arguments. Each reads only its own. It owns all that it points to. */
typedef struct {
    lks_operation_kind kind;
    lks_pause_mode mode;
    bool clear_cache;
    int level;       /* of a sleep: 0 only pauses, 1 keeps the weights, 2 drops them */
    unsigned memory; /* to wake, of lks_memory */
    char *dir;
    char *version;  /* or NULL */
    bool abort_all; /* before an update from disk takes effect */

    /* To join a trainer: its store, or else NCCL's id. */
    char *host;
    int port;
    lks_buf id;
    int first_rank, ranks;

    lks_packing packing; /* of all of the group's transfers, or of this one */
    lks_tensor_list tensors;
    int root;
} lks_control_request;

void lks_control_request_free(lks_control_request *request);

/* These check what a client gave, and copy it into the request. Safe off the loop. */
lks_status lks_control_set_dir(lks_control_request *request, const char *text, size_t size,
                               lks_error *err);
lks_status lks_control_set_version(lks_control_request *request, const char *text, size_t size,
                                   lks_error *err);

typedef struct {
    lks_error error;       /* LKS_ESTATE: not now. LKS_EWORKER: the workers or the trainer failed */
    double paused_seconds; /* for which an update held the steps back */
} lks_outcome;

typedef void lks_outcome_handler(void *context, const lks_outcome *outcome);
typedef struct lks_operation lks_operation;

/* Once the server has its runtime. */
lks_control *lks_control_create(lks_server *server);

/* Calls no handler. Accepts NULL. */
void lks_control_destroy(lks_control *control);

/* Takes over the request's contents. The handler is called once, later, and the operation is gone
 * by then. LKS_EFULL past LKS_MAX_OPERATIONS. */
lks_status lks_control_submit(lks_control *control, lks_control_request *request,
                              lks_outcome_handler *handler, void *context, lks_operation **out,
                              lks_error *err);

/* For a client that has gone: the handler is not called. An operation that has started runs on,
 * unless it waits for that trainer. */
void lks_control_abandon(lks_control *control, lks_operation *operation);

/* For a transfer that could not be read, and so became no operation. The trainer has begun to
 * broadcast all the same, so the workers leave its group, in their turn. */
void lks_control_refuse_transfer(lks_control *control);

/* Call it after each pump of the runtime. */
void lks_control_advance(lks_control *control);

/* A sleeping server is paused too. */
bool lks_control_is_paused(const lks_control *control);

/* Ends the open requests that have one of these ids, or all if there are none, and says how many.
 */
lks_status lks_control_abort(lks_control *control, const lks_text *ids, size_t n_ids,
                             size_t *aborted, lks_error *err);
