/* Runs the probes on one group of workers under each condition, and judges the bits. */
#include <inttypes.h>
#include <stdio.h>

#include "cli/verify/masks.h"
#include "cli/verify/speculation.h"
#include "cli/verify/updates.h"
#include "cli/verify/verifier.h"

/* A CPU's portable kernels are so slow that a real model would take them hours on every probe. */
enum { PORTABLE_CPU_PROMPT = 64 };

void lks_verifier_print_row(const char *condition, const char *result, const char *evidence)
{
    printf("%-20s %-14s %s\n", condition, result, evidence);
    fflush(stdout);
}

void lks_verifier_judge(lks_verifier *v, const char *condition, const lks_trial *trial)
{
    lks_buf difference = {0};

    if (!lks_answers_equal(trial->probes, trial->baseline, &trial->answers, &difference)) {
        lks_verifier_print_row(condition, "DIFFERENT", trial->evidence.data);
        lks_verifier_print_row("", "", difference.data);
        if (v->n_different++ == 0)
            lks_buf_printf(&v->first_difference, "%s: %s", condition, difference.data);
    } else if (!trial->occurred) {
        lks_verifier_print_row(condition, "DID NOT OCCUR", trial->evidence.data);
        v->n_missed++;
    } else {
        lks_verifier_print_row(condition, "same", trial->evidence.data);
        v->n_same++;
    }
    lks_buf_free(&difference);
}

lks_trial lks_verifier_new_trial(const lks_verifier *v, lks_runtime *rt)
{
    const bool slow = !v->launcher->cuda && rt->ranks[0].portable && !v->options.portable_kernels;
    const unsigned ngram_probes = ((1U << LKS_N_HITS) - 1) << LKS_FIRST_NGRAM_PROBE;

    return (lks_trial){.runtime = rt,
                       .probes = &v->probes,
                       .baseline = &v->answers,
                       .longest_prompt = slow ? PORTABLE_CPU_PROMPT : 0,
                       .answers.left_out = slow && lks_verifier_speculates(v) ? ngram_probes : 0};
}

lks_status lks_verifier_baseline(lks_verifier *v, lks_runtime *rt, const char *name, lks_error *err)
{
    lks_trial trial = lks_verifier_new_trial(v, rt);
    const lks_status rc = lks_traffic_alone(&trial, err);

    if (rc == LKS_OK) {
        lks_verifier_print_row(name, "baseline", trial.evidence.data);
        v->answers = trial.answers;
        trial.answers = (lks_answers){0};
        v->rank = rt->ranks[0];
        v->graph_steps = rt->totals.graph_steps;
    }
    lks_trial_free(&trial);
    return rc;
}

lks_status lks_verifier_condition(lks_verifier *v, lks_runtime *rt, const lks_traffic *traffic,
                                  const lks_answers *baseline, lks_error *err)
{
    if (traffic->thorough && v->quick)
        return LKS_OK;

    lks_trial trial = lks_verifier_new_trial(v, rt);

    trial.baseline = baseline;
    if (baseline == &v->masked)
        trial.probes = &v->constrained;

    const lks_status rc = traffic->run(&trial, err);

    if (rc == LKS_OK)
        lks_verifier_judge(v, traffic->name, &trial);
    else
        lks_error_wrap(err, "%s", traffic->name);
    lks_trial_free(&trial);
    return rc;
}

static lks_status run_conditions(lks_verifier *v, lks_runtime *rt, const lks_traffic *traffics,
                                 const lks_answers *baseline, lks_error *err)
{
    for (; traffics->name; traffics++)
        LKS_TRY(lks_verifier_condition(v, rt, traffics, baseline, err));
    return LKS_OK;
}

static lks_status run_rejection(lks_verifier *v, lks_runtime *rt, lks_error *err)
{
    static const lks_traffic conditions[] = {
        {"rejection, alone", lks_rejection_alone, false},
        {"rejection, resumed", lks_rejection_preempted, true},
        {NULL, NULL, false},
    };
    lks_trial trial = lks_verifier_new_trial(v, rt);
    const lks_status rc = lks_rejection_baseline(&trial, err);

    if (rc == LKS_OK) {
        lks_verifier_print_row("rejection", "baseline", trial.evidence.data);
        v->rejected = trial.answers;
        trial.answers = (lks_answers){0};
    }
    lks_trial_free(&trial);
    return rc == LKS_OK ? run_conditions(v, rt, conditions, &v->rejected, err) : rc;
}

static lks_status run_masks(lks_verifier *v, lks_runtime *rt, lks_error *err)
{
    static const lks_traffic conditions[] = {
        {"masks, alone", lks_traffic_alone, true},
        {"masks, in a crowd", lks_traffic_in_crowd, true},
        {"masks, resumed", lks_traffic_preempted, false},
        {"masks, rescored", lks_traffic_rescored, false},
        {"masks, recovered", lks_traffic_recovered, true},
        {NULL, NULL, false},
    };
    static const lks_traffic drafts = {"masks, with drafts", lks_match_briefly, false};

    LKS_TRY(lks_probes_constrain(&v->constrained, &v->model, &rt->capacity, err));

    lks_trial trial = lks_verifier_new_trial(v, rt);

    trial.probes = &v->constrained;

    const lks_status rc = lks_masks_baseline(&trial, err);

    if (rc == LKS_OK) {
        lks_verifier_print_row("masks", trial.occurred ? "baseline" : "DID NOT OCCUR",
                               trial.evidence.data);
        v->n_missed += !trial.occurred;
        v->masked = trial.answers;
        trial.answers = (lks_answers){0};
    }
    lks_trial_free(&trial);
    LKS_TRY(rc);
    LKS_TRY(run_conditions(v, rt, conditions, &v->masked, err));
    return lks_verifier_speculates(v) ? lks_verifier_condition(v, rt, &drafts, &v->masked, err)
                                      : LKS_OK;
}

lks_status lks_verifier_condition_on(lks_verifier *v, lks_runtime *rt, lks_traffic traffic,
                                     const char *name, const lks_answers *baseline, lks_error *err)
{
    char label[48];

    snprintf(label, sizeof label, "%s, %s", traffic.name, name);
    traffic.name = label;
    return lks_verifier_condition(v, rt, &traffic, baseline, err);
}

lks_status lks_verifier_masks_again(lks_verifier *v, lks_runtime *rt, const char *name,
                                    lks_error *err)
{
    const lks_traffic masks = {"masks", lks_traffic_batched, false};

    return lks_verifier_condition_on(v, rt, masks, name, &v->masked, err);
}

lks_status lks_verifier_states_again(lks_verifier *v, lks_runtime *rt, const char *name,
                                     lks_error *err)
{
    for (const lks_traffic *t = lks_state_traffics_on_ranks;
         lks_verifier_is_recurrent(v) && t->name; t++)
        LKS_TRY(lks_verifier_condition_on(v, rt, *t, name, &v->answers, err));
    return LKS_OK;
}

lks_status lks_verifier_updates(lks_verifier *v, lks_runtime *rt, const char *name, lks_error *err)
{
    const lks_traffic slept = {"sleep", lks_updates_slept, false};
    const lks_traffic updated = {"update", lks_updates_reloaded, false};
    char label[48];

    if (!v->options.weight_updates)
        return LKS_OK;
    LKS_TRY(lks_verifier_condition_on(v, rt, slept, name, &v->answers, err));
    if (!v->options.dummy_weights)
        return lks_verifier_condition_on(v, rt, updated, name, &v->answers, err);
    snprintf(label, sizeof label, "%s, %s", updated.name, name);
    lks_verifier_print_row(label, "skipped", "made-up weights cannot be read again");
    return LKS_OK;
}

lks_status lks_verifier_traffic(lks_verifier *v, lks_runtime *rt, lks_error *err)
{
    static const lks_traffic draft_model = {"draft model", lks_match_draft_model, false};
    static const lks_traffic displaced = {"drafts, displaced", lks_match_displaced, true};
    static const lks_traffic matches[] = {
        {"n-grams", lks_match_ngrams, false},
        {"drafts in chunks", lks_match_in_chunks, true},
        {"drafts, resumed", lks_match_preempted, true},
        {NULL, NULL, false},
    };

    LKS_TRY(run_conditions(v, rt, lks_traffics, &v->answers, err));
    if (lks_verifier_is_recurrent(v))
        LKS_TRY(run_conditions(v, rt, lks_state_traffics, &v->answers, err));
    LKS_TRY(run_masks(v, rt, err));
    if (!lks_verifier_speculates(v))
        return LKS_OK;
    if (rt->capacity.speculation.model)
        LKS_TRY(lks_verifier_condition(v, rt, &draft_model, &v->answers, err));
    LKS_TRY(run_conditions(v, rt, matches, &v->answers, err));
    if (lks_verifier_is_recurrent(v))
        LKS_TRY(lks_verifier_condition(v, rt, &displaced, &v->answers, err));
    return rt->capacity.speculation.rejection ? run_rejection(v, rt, err) : LKS_OK;
}

static lks_status run_on_path(lks_trial *trial, lks_error *err)
{
    const lks_runtime *rt = trial->runtime;

    LKS_TRY(lks_traffic_batched(trial, err));
    lks_buf_truncate(&trial->evidence, 0);
    lks_buf_printf(&trial->evidence, "%" PRIu64 " of %" PRIu64 " steps took this path",
                   rt->totals.path_steps[rt->reduce_path], rt->totals.steps);
    trial->occurred = rt->totals.path_steps[rt->reduce_path] > 0;
    return LKS_OK;
}

lks_status lks_verifier_paths(lks_verifier *v, lks_runtime *rt, lks_error *err)
{
    const unsigned paths = rt->reduce_plan.paths;
    lks_status rc = LKS_OK;
    char label[32];

    for (lks_reduce_path path = 0; path < LKS_REDUCE_PATHS && rc == LKS_OK; path++) {
        if (!(paths >> path & 1) || paths == 1U << path)
            continue;
        snprintf(label, sizeof label, "%s, %d ranks", lks_reduce_path_name(path), rt->n_ranks);
        rt->reduce_path = path;
        rc = lks_verifier_condition(v, rt, &(lks_traffic){label, run_on_path, false}, &v->answers,
                                    err);
    }
    rt->reduce_path = LKS_REDUCE_PLANNED;
    return rc;
}
