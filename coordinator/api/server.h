/* What the HTTP and gRPC front ends share. The loop's thread only, though a task may read the
 * model files and the runtime's capacity. */
#pragma once

#include <event2/event.h>
#include <sys/queue.h>

#include "base/budget.h"
#include "coordinator/api/listener.h"
#include "coordinator/api/metrics.h"
#include "coordinator/api/options.h"
#include "coordinator/api/tasks.h"
#include "coordinator/request/service.h"

typedef enum {
    LKS_LOADING,
    LKS_READY,
    LKS_STOPPING, /* open requests may finish, and new ones are refused */
} lks_phase;

typedef struct lks_control lks_control;

/* Read-only for the front ends, but for the budgets. */
typedef struct {
    const lks_serve_options *options;
    const char *model;      /* as given on the command line */
    const char *model_name; /* the first --served-model-name, else `model` */
    struct event_base *base;
    lks_tasks *tasks;
    time_t started;
    lks_phase phase;
    bool failed;          /* and so is stopping */
    lks_runtime *runtime; /* NULL while loading */
    lks_service *service; /* NULL while loading, and under --scheduler external */
    lks_metrics metrics;
    lks_budget bodies;  /* bytes of open requests: --max-total-body-bytes */
    lks_budget replies; /* bytes of those being made or unread: --max-total-unsent-bytes */
    size_t n_submitted; /* calls that were queued and are not closed */
    LIST_HEAD(, lks_call) unfinished; /* of those, the ones with a choice still open */
    size_t n_unfinished;
    struct event *pump;
    struct event *rest; /* a timer that runs out once no call has ended for a while */

    bool weight_updates;   /* --enable-weight-updates */
    int trainer_timeout;   /* --weight-update-timeout */
    lks_control *control;  /* under that flag, once loaded; it sets the next two */
    const char *not_ready; /* why no step runs, or NULL */
    const char *refusal;   /* why new requests are refused rather than kept waiting, or NULL */
} lks_server;

/* Has the loop pump soon. Call it after sending a step. */
void lks_server_wake(lks_server *server);

/* Which API key the value of an Authorization header (NULL if there was none) holds, from 0; or -1.
 * It is 0 if no key is needed. The time taken says nothing of the keys. */
int lks_server_find_key(const lks_server *server, const char *value, size_t size);

/* The same for a key alone, on a server that has keys. */
int lks_server_find_bare_key(const lks_server *server, const char *key, size_t size);

/* Whether `name` is one of those that the model is served by. */
bool lks_server_has_model(const lks_server *server, const char *name, size_t size);

/* LKS_ESTATE, with the reason, unless the phase is LKS_READY. */
lks_status lks_server_check_ready(const lks_server *server, lks_error *err);

/* The same, and it fails while new requests are refused for a pause or for want of weights. */
lks_status lks_server_check_open(const lks_server *server, lks_error *err);

/* Fails if --enable-weight-updates would let strangers at this listener. */
lks_status lks_server_check_exposure(const lks_server *server, const lks_listener *listener,
                                     lks_error *err);

/* For probes: it also fails during a restart or any pause, when requests are taken but wait. */
lks_status lks_server_check_workers(const lks_server *server, lks_error *err);
