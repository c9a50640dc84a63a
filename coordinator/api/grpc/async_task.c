/* Ties a task to a call, which may end first. The limit is on the tasks, and not on the calls: a
 * client that cancels its calls could otherwise leave any amount of work behind. */
#include <stdatomic.h>

#include "coordinator/api/grpc/api.h"

enum { MAX_BYTES = 256 << 20, OVERHEAD = 16 << 10 /* counted for each async task */ };

typedef struct lks_async_task {
    LIST_ENTRY(lks_async_task) link;
    lks_grpc *grpc; /* NULL once abandoned */
    lks_rpc_call *call;
    atomic_bool wanted; /* the call is still there */
    size_t bytes;
    lks_task_function *work;
    lks_async_task_done *done;
    void *argument;
} task;

static void lose_call(void *state)
{
    ((task *)state)->wanted = false;
}

static void work_if_wanted(void *argument)
{
    task *e = argument;

    if (e->wanted)
        e->work(e->argument);
}

static void come_back(void *argument)
{
    task *e = argument;

    if (e->grpc) {
        LIST_REMOVE(e, link);
        e->grpc->errand_bytes -= e->bytes;
    }
    if (e->wanted)
        lks_rpc_call_keep(e->call, NULL, NULL);
    e->done(e->argument, e->wanted ? e->call : NULL);
    free(e);
}

void lks_grpc_run_errand(lks_grpc *grpc, lks_rpc_call *call, size_t bytes, lks_task_function *work,
                         lks_async_task_done *done, void *argument)
{
    task *e;

    if (grpc->errand_bytes > MAX_BYTES) {
        lks_rpc_call_finish(call, LKS_RPC_RESOURCE_EXHAUSTED,
                            "too much text is waiting for the tokenizer: try again");
        done(argument, NULL);
        return;
    }
    e = lks_alloc(1, sizeof *e);
    *e = (task){.grpc = grpc,
                .call = call,
                .wanted = true,
                .bytes = bytes + OVERHEAD,
                .work = work,
                .done = done,
                .argument = argument};
    LIST_INSERT_HEAD(&grpc->errands, e, link);
    grpc->errand_bytes += e->bytes;
    lks_rpc_call_keep(call, e, lose_call);
    lks_tasks_run(grpc->server->tasks, bytes, work_if_wanted, come_back, e);
}

void lks_grpc_abandon_errands(lks_grpc *grpc)
{
    for (task *e = LIST_FIRST(&grpc->errands); e; e = LIST_NEXT(e, link))
        e->grpc = NULL;
}
