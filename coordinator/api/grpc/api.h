/* The insides of the lockstep.v1 service. server.c lists its methods, and each handler is a
 * lks_rpc_handler whose context is the lks_grpc. Handlers run only once the runtime is there, and
 * in the scheduler mode that they need. */
#pragma once

#include <sys/queue.h>

#include "coordinator/api/grpc/messages.h"
#include "coordinator/api/grpc/rpc/health.h"
#include "coordinator/api/grpc/rpc/reflection.h"
#include "coordinator/api/grpc/server.h"
#include "coordinator/api/listener.h"

typedef struct lks_driver lks_driver;

struct lks_grpc {
    lks_server *server;
    lks_listener *listener;
    lks_rpc *rpc;
    lks_health *health;
    lks_reflection *reflection;
    bool started;
    lks_arena arena; /* for one reply at a time: whoever builds one resets it */

    lks_driver *driver; /* NULL under the built-in scheduler */
    LIST_HEAD(, lks_subscriber) subscribers;
    size_t n_subscribers;
    LIST_HEAD(, lks_async_task) errands;
    size_t errand_bytes;
    size_t n_generating;
};

static inline lks_engine *lks_grpc_engine(const lks_grpc *grpc)
{
    return grpc->server->runtime->engine;
}

/* queries.c */
lks_rpc_handler lks_grpc_info, lks_grpc_load, lks_grpc_match_prefix, lks_grpc_sequences;

/* driver.c: the calls of an external scheduler. Destroy the driver after its calls have ended. */
lks_rpc_handler lks_grpc_attach, lks_grpc_step, lks_grpc_steps;
lks_driver *lks_driver_create(lks_server *server);
void lks_driver_destroy(lks_driver *driver);
lks_status lks_driver_pump(lks_driver *driver, bool *busy, lks_error *err);
bool lks_driver_idle(const lks_driver *driver);
uint64_t lks_driver_next_step(const lks_driver *driver);

/* cache.c */
lks_rpc_handler lks_grpc_cache_events, lks_grpc_clear_cache;

/* control.c */
lks_rpc_handler lks_grpc_pause, lks_grpc_resume, lks_grpc_sleep, lks_grpc_wake_up;
lks_rpc_handler lks_grpc_update_weights, lks_grpc_abort_requests, lks_grpc_control_state;

/* text.c and generate.c */
lks_rpc_handler lks_grpc_tokenize, lks_grpc_detokenize, lks_grpc_generate;

/* async_task.c: work for a call, off the loop. `bytes` is the size of its input. `done` runs on the
 * loop exactly once, and frees the argument. Its call is NULL if that has ended meanwhile, or was
 * refused for too many async tasks; `work` may not have run then. */
typedef void lks_async_task_done(void *argument, lks_rpc_call *call);
void lks_grpc_run_errand(lks_grpc *grpc, lks_rpc_call *call, size_t bytes, lks_task_function *work,
                         lks_async_task_done *done, void *argument);

/* Lets the async tasks that are left outlive `grpc`. Their calls have ended. */
void lks_grpc_abandon_errands(lks_grpc *grpc);
