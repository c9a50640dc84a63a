/* The groups of workers. The first gives the baseline and takes all of the traffic. Every other
 * condition is a change to the workers, and needs a new group. */
#include <inttypes.h>

#include "base/log.h"
#include "cli/verify/speculation.h"
#include "cli/verify/verifier.h"

/* A change to the workers. `note` tells whether it took effect. */
typedef struct {
    const char *name;
    void (*apply)(const lks_verifier *v, lks_options *options);
    bool (*note)(const lks_verifier *v, const lks_runtime *rt, lks_buf *evidence);
    /* Then checks speculation on the same workers; may be NULL. */
    lks_status (*speculate)(lks_verifier *v, lks_runtime *rt, const char *name, lks_error *err);
} change;

/* The cache is only as large as the trials need. */
static lks_status start_group(lks_verifier *v, lks_options options, bool crowd, lks_runtime **rt,
                              lks_error *err)
{
    const int32_t max_tokens = v->probes.max_tokens, page = options.block_size;
    const int32_t lookahead =
        lks_verifier_speculates(v) ? LKS_MAX_IN_FLIGHT * options.num_speculative_tokens : 0;

    options.num_gpu_blocks_override = lks_probes_pages(&v->probes, 0, max_tokens + lookahead, page);
    if (crowd)
        options.num_gpu_blocks_override +=
            LKS_CROWD * LKS_CEIL_DIV(LKS_CROWD_PROMPT + max_tokens, page);
    options.max_num_seqs = v->probes.count + (crowd ? LKS_CROWD : 0);
    if (lks_verifier_is_recurrent(v)) { /* For each probe, a fork or a rival, and a saved state. */
        options.num_gpu_blocks_override += v->probes.count * (LKS_CEIL_DIV(max_tokens, page) + 2);
        options.max_num_seqs += v->probes.count;
        options.least_states = 3 * v->probes.count;
        options.most_states = options.max_num_seqs + v->probes.count;
    }
    return lks_runtime_start(&options, &v->model, v->launcher, rt, err);
}

static char *name_size(int ranks)
{
    return lks_format("%d rank%s", ranks, ranks == 1 ? "" : "s");
}

static void stop_group(lks_verifier *v, lks_runtime *rt)
{
    v->steps += rt->ranks[0].steps;
    lks_runtime_stop(rt);
}

lks_status lks_verifier_first_group(lks_verifier *v, lks_error *err)
{
    lks_runtime *rt = NULL;
    lks_status rc = LKS_EFULL;

    for (int ranks = 1; rc == LKS_EFULL && v->sizes; ranks++) {
        if (!(v->sizes & 1U << ranks) && (ranks & (ranks - 1)))
            continue;
        v->sizes &= ~(1U << ranks);
        v->options.tensor_parallel_size = ranks;
        rc = start_group(v, v->options, true, &rt, err);
        if (rc == LKS_EFULL && v->sizes)
            lks_warn("skipping --tp %d, which does not fit: %s", ranks, err->message);
    }
    if (rc != LKS_OK)
        return rc;
    lks_runtime_log(rt);
    lks_verifier_print_row("condition", "result", "evidence");

    char *name = name_size(rt->n_ranks);

    rc = lks_verifier_baseline(v, rt, name, err);
    if (rc == LKS_OK)
        rc = lks_verifier_traffic(v, rt, err);
    if (rc == LKS_OK)
        rc = lks_verifier_paths(v, rt, err);
    if (rc == LKS_OK)
        rc = lks_verifier_updates(v, rt, name, err);
    free(name);
    stop_group(v, rt);
    return rc;
}

static bool note_restart(const lks_verifier *v, const lks_runtime *rt, lks_buf *evidence)
{
    lks_buf_printf(evidence, "rank 0 is process %u, not %u", rt->ranks[0].pid, v->rank.pid);
    return rt->ranks[0].pid != v->rank.pid;
}

static void change_page_size(const lks_verifier *v, lks_options *options)
{
    options->block_size = v->options.block_size == 64 ? 16 : 64;
}

static bool note_page_size(const lks_verifier *v, const lks_runtime *rt, lks_buf *evidence)
{
    lks_buf_printf(evidence, "%d tokens in %" PRIu64 " bytes, not %d in %" PRIu64,
                   rt->capacity.page_size, rt->ranks[0].page_bytes, v->options.block_size,
                   v->rank.page_bytes);
    /* A rank 0 with no head has pages of no bytes. */
    return rt->ranks[0].page_bytes != v->rank.page_bytes || v->rank.page_bytes == 0;
}

static void change_threads(const lks_verifier *v, lks_options *options)
{
    options->threads = v->rank.threads == 1 ? 2 : v->rank.threads - 1;
}

static bool note_threads(const lks_verifier *v, const lks_runtime *rt, lks_buf *evidence)
{
    lks_buf_printf(evidence, "%d for each rank, not %d", rt->ranks[0].threads, v->rank.threads);
    return rt->ranks[0].threads != v->rank.threads;
}

static void change_graphs(const lks_verifier *v, lks_options *options)
{
    options->enforce_eager = !v->options.enforce_eager;
}

static bool note_graphs(const lks_verifier *v, const lks_runtime *rt, lks_buf *evidence)
{
    lks_buf_printf(evidence, "%" PRIu64 " steps ran as graphs, and %" PRIu64 " in the baseline",
                   rt->totals.graph_steps, v->graph_steps);
    return (rt->totals.graph_steps > 0) != (v->graph_steps > 0);
}

/* Graphs are recorded for one way of accepting, so this group is where match gets its own. */
static void change_kernels(const lks_verifier *v, lks_options *options)
{
    if (lks_verifier_speculates(v))
        options->accept = "match";
    options->portable_kernels = !v->options.portable_kernels;
    if (!v->rank.fp8_products) /* or Hopper's own kernels might take them up */
        options->activation_dtype = "model";
}

static bool note_kernels(const lks_verifier *v, const lks_runtime *rt, lks_buf *evidence)
{
    lks_buf_printf(evidence, "the workers ran the %s kernels",
                   rt->ranks[0].portable ? "portable" : "device's own");
    return rt->ranks[0].portable != v->rank.portable;
}

static lks_status speculate_in_graphs(lks_verifier *v, lks_runtime *rt, const char *name,
                                      lks_error *err)
{
    (void)name;
    if (!v->launcher->cuda)
        return LKS_OK;
    return lks_verifier_condition(
        v, rt, &(lks_traffic){"drafts, portable", lks_match_briefly, false}, &v->answers, err);
}

static bool note_ranks(const lks_verifier *v, const lks_runtime *rt, lks_buf *evidence)
{
    int reporting = 0;

    (void)v;
    for (int r = 0; r < rt->n_ranks; r++)
        reporting += rt->ranks[r].steps == rt->totals.steps;
    lks_buf_printf(evidence, "%d processes reported %" PRIu64 " steps each", reporting,
                   rt->totals.steps);
    for (lks_reduce_path path = LKS_REDUCE_PLANNED + 1; path < LKS_REDUCE_PATHS; path++) {
        if (rt->totals.path_steps[path])
            lks_buf_printf(evidence, ", %" PRIu64 " by %s", rt->totals.path_steps[path],
                           lks_reduce_path_name(path));
    }
    return reporting == rt->n_ranks;
}

static lks_status speculate_on_ranks(lks_verifier *v, lks_runtime *rt, const char *name,
                                     lks_error *err)
{
    const struct {
        bool applies;
        const char *name;
        lks_trial_function *run;
        const lks_answers *baseline;
    } checks[] = {
        {rt->capacity.speculation.model, "draft", lks_match_draft_model, &v->answers},
        {true, "n-grams", lks_match_ngrams, &v->answers},
        {rt->capacity.speculation.rejection, "rejection", lks_rejection_batched, &v->rejected},
    };

    for (size_t i = 0; i < LKS_COUNT(checks); i++) {
        const lks_traffic traffic = {checks[i].name, checks[i].run, false};

        if (checks[i].applies)
            LKS_TRY(lks_verifier_condition_on(v, rt, traffic, name, checks[i].baseline, err));
    }
    return LKS_OK;
}

/* Makes all of the changes in one group. If the bits differ and there are several, it prints
 * nothing and sets *ambiguous. */
static lks_status run_changes(lks_verifier *v, lks_options options, const change *changes,
                              size_t count, bool *ambiguous, lks_error *err)
{
    lks_runtime *rt;

    for (size_t i = 0; i < count; i++)
        if (changes[i].apply)
            changes[i].apply(v, &options);
    LKS_TRY(start_group(v, options, false, &rt, err));

    lks_trial trial = lks_verifier_new_trial(v, rt);
    lks_status rc = lks_traffic_batched(&trial, err);

    if (rc == LKS_OK)
        rc = lks_runtime_settle(rt, err);
    *ambiguous = rc == LKS_OK && count > 1 &&
                 !lks_answers_equal(&v->probes, &v->answers, &trial.answers, &trial.evidence);
    for (size_t i = 0; i < count && rc == LKS_OK && !*ambiguous; i++) {
        lks_buf_truncate(&trial.evidence, 0);
        trial.occurred = changes[i].note(v, rt, &trial.evidence);
        if (trial.longest_prompt && v->probes.context > (int32_t)trial.longest_prompt)
            lks_buf_printf(&trial.evidence, ", on prompts of up to %zu tokens",
                           trial.longest_prompt);
        lks_verifier_judge(v, changes[i].name, &trial);
    }
    lks_trial_free(&trial);

    const bool other_size = rt->n_ranks != v->options.tensor_parallel_size;

    if (rc == LKS_OK && other_size)
        rc = lks_verifier_masks_again(v, rt, changes->name, err);
    if (rc == LKS_OK && other_size)
        rc = lks_verifier_states_again(v, rt, changes->name, err);
    if (rc == LKS_OK && changes->speculate && lks_verifier_speculates(v))
        rc = changes->speculate(v, rt, changes->name, err);
    if (rc == LKS_OK && other_size)
        rc = lks_verifier_paths(v, rt, err);
    if (rc == LKS_OK && other_size)
        rc = lks_verifier_updates(v, rt, changes->name, err);
    stop_group(v, rt);
    return rc;
}

/* Groups are slow to start, so changes share one until a difference calls for telling them apart.
 */
static lks_status run_group(lks_verifier *v, const change *changes, size_t count, lks_error *err)
{
    bool ambiguous, ignored;

    LKS_TRY(run_changes(v, v->options, changes, count, &ambiguous, err));
    if (!ambiguous)
        return LKS_OK;

    const int before = v->n_different;

    for (size_t i = 0; i < count; i++)
        LKS_TRY(run_changes(v, v->options, &changes[i], 1, &ignored, err));
    if (v->n_different == before) {
        lks_verifier_print_row("those together", "DIFFERENT", "though each alone is the same");
        if (v->n_different++ == 0)
            lks_buf_printf(&v->first_difference, "%zu changes to the workers at once", count);
    }
    return LKS_OK;
}

static lks_status run_size(lks_verifier *v, int ranks, lks_error *err)
{
    char *name = name_size(ranks);
    lks_options options = v->options;
    bool ignored;

    options.tensor_parallel_size = ranks;

    const lks_status rc = run_changes(
        v, options, &(change){name, NULL, note_ranks, speculate_on_ranks}, 1, &ignored, err);

    if (rc == LKS_EFULL)
        lks_verifier_print_row(name, "skipped", err->message);
    else if (rc != LKS_OK)
        lks_error_wrap(err, "%s", name);
    free(name);
    return rc == LKS_EFULL ? LKS_OK : rc;
}

lks_status lks_verifier_other_groups(lks_verifier *v, lks_error *err)
{
    const change settings[] = {
        {"restart", NULL, note_restart, NULL},
        {"page size", change_page_size, note_page_size, NULL},
        v->launcher->cuda ? (change){"graphs or eager", change_graphs, note_graphs, NULL}
                          : (change){"threads", change_threads, note_threads, NULL},
    };
    const change kernels = {"portable kernels", change_kernels, note_kernels, speculate_in_graphs};

    LKS_TRY(run_group(v, settings, LKS_COUNT(settings), err));
    if (v->launcher->cuda && v->rank.fp8_products)
        lks_verifier_print_row(kernels.name, "skipped", "they have no FP8 activations");
    else
        LKS_TRY(run_group(v, &kernels, 1, err));
    if (!v->sizes)
        lks_verifier_print_row("other ranks", "skipped",
                               v->launcher->max_ranks == 1
                                   ? "there is one GPU: pass --share-gpu to test them"
                                   : "no other size was asked for, or can run here");
    for (int ranks = 1; ranks <= LKS_MAX_RANKS; ranks++)
        if (v->sizes & 1U << ranks)
            LKS_TRY(run_size(v, ranks, err));
    return LKS_OK;
}
