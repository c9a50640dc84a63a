/* Linked with --wrap, this gives the workers the faults that no signal can.
 *
 * The last rank crashes whenever it runs a sequence with the seed 666 past 8 tokens. And a rank
 * commits a fault once if it can remove the file $FAULTS/NAME.RANK. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "worker/start/selftest.h"
#include "worker/step/pipeline.h"

enum { DEADLY_SEED = 666, DEADLY_POSITION = 8, FAULTY_STEP = 5 };

__typeof__(lks_selftest) __real_lks_selftest, __wrap_lks_selftest;
__typeof__(lks_pipeline_submit) __real_lks_pipeline_submit, __wrap_lks_pipeline_submit;
__typeof__(lks_pipeline_collect) __real_lks_pipeline_collect, __wrap_lks_pipeline_collect;

static int rank, ranks;

static bool commits(const char *name)
{
    char path[4096];

    snprintf(path, sizeof path, "%s/%s.%d", getenv("FAULTS"), name, rank);
    return unlink(path) == 0;
}

static void hang(void)
{
    for (;;)
        pause();
}

static void (*real_all_to_all)(lks_collective *self, const lks_all_to_all *exchange);

static void misdeliver(lks_collective *self, const lks_all_to_all *exchange)
{
    lks_all_to_all shifted = *exchange;

    shifted.to[0] = exchange->to[1];
    real_all_to_all(self, &shifted);
}

lks_status __wrap_lks_selftest(const lks_device_context *context, lks_error *err)
{
    rank = context->host->rank;
    ranks = context->host->ranks;
    if (commits("hang-in-test"))
        hang();
    if (commits("wrong-collective")) {
        real_all_to_all = context->group->all_to_all;
        context->group->all_to_all = misdeliver;
    }
    return __real_lks_selftest(context, err);
}

static bool is_deadly(const Lks__Wire__Step *step)
{
    static bool marked[LKS_MAX_SEQUENCES];
    static uint32_t computed[LKS_MAX_SEQUENCES];
    bool deadly = false;

    for (size_t i = 0; i < step->n_admits; i++) {
        marked[step->admits[i]->slot] = step->admits[i]->seed == DEADLY_SEED;
        computed[step->admits[i]->slot] = step->admits[i]->computed;
    }
    for (size_t i = 0; i < step->n_run_slots; i++) {
        computed[step->run_slots[i]] += step->run_tokens[i];
        deadly |= marked[step->run_slots[i]] && computed[step->run_slots[i]] > DEADLY_POSITION;
    }
    return deadly;
}

lks_status __wrap_lks_pipeline_submit(lks_pipeline *pipeline, const Lks__Wire__Step *step,
                                      lks_error *err)
{
    if (is_deadly(step) && rank == ranks - 1)
        raise(SIGKILL);
    if (step->number == FAULTY_STEP && commits("hang"))
        hang();
    if (step->number == FAULTY_STEP && commits("device-error"))
        return lks_fail(err, LKS_EDEVICE, "an uncorrectable ECC error");
    return __real_lks_pipeline_submit(pipeline, step, err);
}

lks_status __wrap_lks_pipeline_collect(lks_pipeline *pipeline, bool wait, Lks__Wire__StepDone **out,
                                       lks_error *err)
{
    LKS_TRY(__real_lks_pipeline_collect(pipeline, wait, out, err));
    if (*out && (*out)->number == FAULTY_STEP && commits("diverge")) {
        (*out)->checksum ^= 1;
        for (size_t i = 0; i < (*out)->n_tokens; i++)
            (*out)->tokens[i] ^= 1;
    }
    return LKS_OK;
}
