/* One run of `lockstep verify`: its baselines and its score. groups.c starts each group of workers,
 * and conditions.c runs the probes on one. */
#pragma once

#include "cli/verify/traffic.h"

typedef struct {
    const lks_launcher *launcher;
    bool quick;
    lks_options options; /* the baseline's */
    lks_model_files model;
    lks_probes probes;
    lks_answers answers;  /* the baseline's */
    lks_answers rejected; /* the baseline of --accept rejection */
    lks_probes constrained;
    lks_answers masked; /* their baseline */
    lks_rank_info rank; /* its rank 0 */
    uint64_t graph_steps;
    unsigned sizes; /* bit n: n ranks are still to be tried */

    int n_same, n_different, n_missed;
    uint64_t steps;
    lks_buf first_difference;
} lks_verifier;

static inline bool lks_verifier_speculates(const lks_verifier *v)
{
    return v->options.ngram || v->options.draft_model;
}

static inline bool lks_verifier_is_recurrent(const lks_verifier *v)
{
    return v->model.config.state.layers > 0;
}

/* groups.c */

/* The baseline is the smallest size that fits, of the powers of two and those asked for. */
lks_status lks_verifier_first_group(lks_verifier *v, lks_error *err);

/* Every change to the workers, and the other sizes. */
lks_status lks_verifier_other_groups(lks_verifier *v, lks_error *err);

/* conditions.c. Each condition prints a row and is counted. Different bits are not an error. */

void lks_verifier_print_row(const char *condition, const char *result, const char *evidence);
lks_trial lks_verifier_new_trial(const lks_verifier *v, lks_runtime *rt);
void lks_verifier_judge(lks_verifier *v, const char *condition, const lks_trial *trial);

lks_status lks_verifier_baseline(lks_verifier *v, lks_runtime *rt, const char *name,
                                 lks_error *err);
lks_status lks_verifier_condition(lks_verifier *v, lks_runtime *rt, const lks_traffic *traffic,
                                  const lks_answers *baseline, lks_error *err);

/* The same, in a row that adds `name`, such as "2 ranks". */
lks_status lks_verifier_condition_on(lks_verifier *v, lks_runtime *rt, lks_traffic traffic,
                                     const char *name, const lks_answers *baseline, lks_error *err);

/* All of traffic.c, masks.c and speculation.c, on the baseline's workers. */
lks_status lks_verifier_traffic(lks_verifier *v, lks_runtime *rt, lks_error *err);

/* The constrained probes on workers that differ by `name`. */
lks_status lks_verifier_masks_again(lks_verifier *v, lks_runtime *rt, const char *name,
                                    lks_error *err);

/* How a recurrent state lies in pages depends on the number of ranks. */
lks_status lks_verifier_states_again(lks_verifier *v, lks_runtime *rt, const char *name,
                                     lks_error *err);

/* Those of updates.c, under --enable-weight-updates. Each rank keeps and reads its own shard. */
lks_status lks_verifier_updates(lks_verifier *v, lks_runtime *rt, const char *name, lks_error *err);

/* Where the ranks' sums have several paths, each in turn takes all the steps that fit it. */
lks_status lks_verifier_paths(lks_verifier *v, lks_runtime *rt, lks_error *err);
