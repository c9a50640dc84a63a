#include "coordinator/runtime/faults.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/runtime/waiting.h"

static const char *const activities[] = {
    [LKS_STAGE_JOINING] = "starting",
    [LKS_STAGE_CONNECTING] = "connecting the ranks",
    [LKS_STAGE_LOADING] = "loading the model",
    [LKS_STAGE_ALLOCATING] = "making the KV cache",
};

lks_status lks_runtime_refuse_report(const Lks__Wire__Report *report, lks_error *err)
{
    return lks_fail(err, LKS_EWORKER, "rank %u sent a report of kind %d out of turn", report->rank,
                    report->kind_case);
}

static void name_rank(const lks_runtime *rt, int rank, lks_buf *list)
{
    lks_buf_printf(list, "%s" LKS_RANK_NAME, list->size ? ", " : "", rank, (int)rt->ranks[rank].pid,
                   rt->state->attempt.ranks[rank].host);
}

/* The collectives wait for each other without a word, so the cause can only be guessed. */
static void name_likely_causes(const lks_runtime *rt)
{
    lks_warn(
        "ranks hang while connecting if %sa firewall or the wrong network interface keeps hosts "
        "apart, or /dev/shm is full; 'lockstep doctor --tp %d' tries this host's ranks",
        rt->launcher->cuda
            ? "PCIe ACS or an IOMMU blocks transfers between GPUs (NCCL_P2P_DISABLE=1 "
              "with --disable-custom-all-reduce then helps, and NCCL_DEBUG=INFO shows more), "
            : "",
        rt->n_ranks);
}

lks_status lks_runtime_check_deadline(const lks_runtime *rt, lks_error *err)
{
    const lks_attempt *a = &rt->state->attempt;
    const char *flag = a->stage == LKS_STAGE_READY ? "--step-timeout" : "--startup-timeout";
    lks_buf late = {0};

    if (a->deadline == 0 || lks_now() < a->deadline)
        return LKS_OK;
    if (!rt->launcher->find_frozen(rt->state->group, err)) {
        for (int r = 0; r < rt->n_ranks; r++)
            if (a->ranks[r].stage == a->stage && a->ranks[r].steps == a->confirmed)
                name_rank(rt, r, &late);
        lks_error_set(err, LKS_EWORKER, "%s did not report", late.data);
        lks_buf_free(&late);
        if (a->stage == LKS_STAGE_CONNECTING && rt->n_ranks > 1)
            name_likely_causes(rt);
    }
    err->status = LKS_EWORKER;
    return lks_error_wrap(err, "no progress in %d s (%s)", lks_runtime_time_limit(rt), flag);
}

/* How many ranks, itself among them, share this one's checksum. */
static int count_votes(const lks_runtime *rt, int rank, uint64_t step)
{
    const lks_rank_progress *ranks = rt->state->attempt.ranks;
    const size_t at = step % LKS_MAX_IN_FLIGHT;
    int votes = 0;

    for (int r = 0; r < rt->n_ranks; r++)
        votes += ranks[r].checksums[at] == ranks[rank].checksums[at];
    return votes;
}

lks_status lks_runtime_check_agreement(const lks_runtime *rt, uint64_t step, lks_error *err)
{
    lks_buf outvoted = {0};

    if (count_votes(rt, 0, step) == rt->n_ranks)
        return LKS_OK;
    for (int r = 0; r < rt->n_ranks; r++)
        if (2 * count_votes(rt, r, step) <= rt->n_ranks)
            name_rank(rt, r, &outvoted);
    lks_error_set(err, LKS_EWORKER, "the ranks' checksums differ: %s diverged", outvoted.data);
    lks_buf_free(&outvoted);
    return LKS_EWORKER;
}

void lks_runtime_say_when(const lks_runtime *rt, lks_error *err)
{
    const struct lks_runtime_state *s = rt->state;
    const lks_error cause = *err;
    char *when;

    if (s->attempt.stage != LKS_STAGE_READY)
        when = lks_format("while %s", activities[s->attempt.stage]);
    else if (s->attempt.replaying)
        when = lks_format("in the replay up to step %" PRIu64, s->n_made);
    else if (s->n_given < s->n_made)
        when = lks_format("in step %" PRIu64, s->n_given + 1);
    else
        when = lks_format("after step %" PRIu64, s->n_given);
    lks_error_set(err, cause.status, "%s (%s)", cause.message, when);
    free(when);
}
