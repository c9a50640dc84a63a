/* `lockstep verify`: runs the probes under each condition of the promise, and compares the bits.
 * The first group of workers gives the baseline and takes all of traffic.c, masks.c and
 * speculation.c. Every other condition is a change to the workers, and needs a new group. */
#include <inttypes.h>
#include <stdio.h>

#include "base/log.h"
#include "cli/commands.h"
#include "cli/verify/masks.h"
#include "cli/verify/speculation.h"
#include "coordinator/runtime/limits.h"

enum { QUICK_STEP_TOKENS = 2048, FULL_STEP_TOKENS = 4096 }; /* hold all prompts and the crowd's */

/* A CPU's portable kernels are so slow that a real model would take them hours on every probe. */
enum { PORTABLE_CPU_PROMPT = 64 };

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
} verifier;

/* A change to the workers. `note` tells whether it took effect. */
typedef struct {
    const char *name;
    void (*apply)(const verifier *v, lks_options *options);
    bool (*note)(const verifier *v, const lks_runtime *rt, lks_buf *evidence);
    /* Then checks speculation on the same workers; may be NULL. */
    lks_status (*speculate)(verifier *v, lks_runtime *rt, const char *name, lks_error *err);
} change;

static bool speculates(const verifier *v)
{
    return v->options.ngram || v->options.draft_model;
}

static bool is_recurrent(const verifier *v)
{
    return v->model.config.state.layers > 0;
}

static void print_row(const char *condition, const char *result, const char *evidence)
{
    printf("%-20s %-14s %s\n", condition, result, evidence);
    fflush(stdout);
}

static void judge(verifier *v, const char *condition, const lks_trial *trial)
{
    lks_buf difference = {0};

    if (!lks_answers_equal(trial->probes, trial->baseline, &trial->answers, &difference)) {
        print_row(condition, "DIFFERENT", trial->evidence.data);
        print_row("", "", difference.data);
        if (v->n_different++ == 0)
            lks_buf_printf(&v->first_difference, "%s: %s", condition, difference.data);
    } else if (!trial->occurred) {
        print_row(condition, "DID NOT OCCUR", trial->evidence.data);
        v->n_missed++;
    } else {
        print_row(condition, "same", trial->evidence.data);
        v->n_same++;
    }
    lks_buf_free(&difference);
}

static lks_trial new_trial(const verifier *v, lks_runtime *rt)
{
    const bool slow = !v->launcher->cuda && rt->ranks[0].portable && !v->options.portable_kernels;
    const unsigned ngram_probes = ((1U << LKS_N_HITS) - 1) << LKS_FIRST_NGRAM_PROBE;

    return (lks_trial){.runtime = rt,
                       .probes = &v->probes,
                       .baseline = &v->answers,
                       .longest_prompt = slow ? PORTABLE_CPU_PROMPT : 0,
                       .answers.left_out = slow && speculates(v) ? ngram_probes : 0};
}

/* The cache is only as large as the trials need. */
static lks_status start_group(verifier *v, lks_options options, bool crowd, lks_runtime **rt,
                              lks_error *err)
{
    const int32_t max_tokens = v->probes.max_tokens, page = options.block_size;
    const int32_t lookahead =
        speculates(v) ? LKS_MAX_IN_FLIGHT * options.num_speculative_tokens : 0;

    options.num_gpu_blocks_override = lks_probes_pages(&v->probes, 0, max_tokens + lookahead, page);
    if (crowd)
        options.num_gpu_blocks_override +=
            LKS_CROWD * LKS_CEIL_DIV(LKS_CROWD_PROMPT + max_tokens, page);
    options.max_num_seqs = v->probes.count + (crowd ? LKS_CROWD : 0);
    if (is_recurrent(v)) { /* For each probe, a fork or a rival, and a saved state. */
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

static lks_status run_baseline(verifier *v, lks_runtime *rt, lks_error *err)
{
    lks_trial trial = new_trial(v, rt);
    const lks_status rc = lks_traffic_alone(&trial, err);

    if (rc == LKS_OK) {
        char *name = name_size(rt->n_ranks);

        print_row(name, "baseline", trial.evidence.data);
        free(name);
        v->answers = trial.answers;
        trial.answers = (lks_answers){0};
        v->rank = rt->ranks[0];
        v->graph_steps = rt->totals.graph_steps;
    }
    lks_trial_free(&trial);
    return rc;
}

static lks_status run_condition(verifier *v, lks_runtime *rt, const lks_traffic *traffic,
                                const lks_answers *baseline, lks_error *err)
{
    if (traffic->thorough && v->quick)
        return LKS_OK;

    lks_trial trial = new_trial(v, rt);

    trial.baseline = baseline;
    if (baseline == &v->masked)
        trial.probes = &v->constrained;

    const lks_status rc = traffic->run(&trial, err);

    if (rc == LKS_OK)
        judge(v, traffic->name, &trial);
    else
        lks_error_wrap(err, "%s", traffic->name);
    lks_trial_free(&trial);
    return rc;
}

static lks_status run_conditions(verifier *v, lks_runtime *rt, const lks_traffic *traffics,
                                 const lks_answers *baseline, lks_error *err)
{
    for (; traffics->name; traffics++)
        LKS_TRY(run_condition(v, rt, traffics, baseline, err));
    return LKS_OK;
}

static lks_status run_rejection(verifier *v, lks_runtime *rt, lks_error *err)
{
    static const lks_traffic conditions[] = {
        {"rejection, alone", lks_rejection_alone, false},
        {"rejection, resumed", lks_rejection_preempted, true},
        {NULL, NULL, false},
    };
    lks_trial trial = new_trial(v, rt);
    const lks_status rc = lks_rejection_baseline(&trial, err);

    if (rc == LKS_OK) {
        print_row("rejection", "baseline", trial.evidence.data);
        v->rejected = trial.answers;
        trial.answers = (lks_answers){0};
    }
    lks_trial_free(&trial);
    return rc == LKS_OK ? run_conditions(v, rt, conditions, &v->rejected, err) : rc;
}

static lks_status run_masks(verifier *v, lks_runtime *rt, lks_error *err)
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

    lks_trial trial = new_trial(v, rt);

    trial.probes = &v->constrained;

    const lks_status rc = lks_masks_baseline(&trial, err);

    if (rc == LKS_OK) {
        print_row("masks", trial.occurred ? "baseline" : "DID NOT OCCUR", trial.evidence.data);
        v->n_missed += !trial.occurred;
        v->masked = trial.answers;
        trial.answers = (lks_answers){0};
    }
    lks_trial_free(&trial);
    LKS_TRY(rc);
    LKS_TRY(run_conditions(v, rt, conditions, &v->masked, err));
    return speculates(v) ? run_condition(v, rt, &drafts, &v->masked, err) : LKS_OK;
}

/* The constrained probes on workers that differ by `name`. */
static lks_status mask_again(verifier *v, lks_runtime *rt, const char *name, lks_error *err)
{
    char label[48];

    snprintf(label, sizeof label, "masks, %s", name);
    return run_condition(v, rt, &(lks_traffic){label, lks_traffic_batched, false}, &v->masked, err);
}

/* How a recurrent state lies in pages depends on the number of ranks. */
static lks_status use_states_again(verifier *v, lks_runtime *rt, const char *name, lks_error *err)
{
    char label[48];

    for (const lks_traffic *t = lks_state_traffics_on_ranks; is_recurrent(v) && t->name; t++) {
        snprintf(label, sizeof label, "%s, %s", t->name, name);
        LKS_TRY(run_condition(v, rt, &(lks_traffic){label, t->run, false}, &v->answers, err));
    }
    return LKS_OK;
}

static lks_status run_traffic(verifier *v, lks_runtime *rt, lks_error *err)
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
    if (is_recurrent(v))
        LKS_TRY(run_conditions(v, rt, lks_state_traffics, &v->answers, err));
    LKS_TRY(run_masks(v, rt, err));
    if (!speculates(v))
        return LKS_OK;
    if (rt->capacity.speculation.model)
        LKS_TRY(run_condition(v, rt, &draft_model, &v->answers, err));
    LKS_TRY(run_conditions(v, rt, matches, &v->answers, err));
    if (is_recurrent(v))
        LKS_TRY(run_condition(v, rt, &displaced, &v->answers, err));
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

/* Where the ranks' sums have several paths, each in turn takes all the steps that fit it. */
static lks_status run_paths(verifier *v, lks_runtime *rt, lks_error *err)
{
    const unsigned paths = rt->reduce_plan.paths;
    lks_status rc = LKS_OK;
    char label[32];

    for (lks_reduce_path path = 0; path < LKS_REDUCE_PATHS && rc == LKS_OK; path++) {
        if (!(paths >> path & 1) || paths == 1U << path)
            continue;
        snprintf(label, sizeof label, "%s, %d ranks", lks_reduce_path_name(path), rt->n_ranks);
        rt->reduce_path = path;
        rc = run_condition(v, rt, &(lks_traffic){label, run_on_path, false}, &v->answers, err);
    }
    rt->reduce_path = LKS_REDUCE_PLANNED;
    return rc;
}

static void stop_group(verifier *v, lks_runtime *rt)
{
    v->steps += rt->ranks[0].steps;
    lks_runtime_stop(rt);
}

/* The baseline is the smallest size that fits, of the powers of two and those asked for. */
static lks_status run_first_group(verifier *v, lks_error *err)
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
    print_row("condition", "result", "evidence");
    rc = run_baseline(v, rt, err);
    if (rc == LKS_OK)
        rc = run_traffic(v, rt, err);
    if (rc == LKS_OK)
        rc = run_paths(v, rt, err);
    stop_group(v, rt);
    return rc;
}

static bool note_restart(const verifier *v, const lks_runtime *rt, lks_buf *evidence)
{
    lks_buf_printf(evidence, "rank 0 is process %u, not %u", rt->ranks[0].pid, v->rank.pid);
    return rt->ranks[0].pid != v->rank.pid;
}

static void change_page_size(const verifier *v, lks_options *options)
{
    options->block_size = v->options.block_size == 64 ? 16 : 64;
}

static bool note_page_size(const verifier *v, const lks_runtime *rt, lks_buf *evidence)
{
    lks_buf_printf(evidence, "%d tokens in %" PRIu64 " bytes, not %d in %" PRIu64,
                   rt->capacity.page_size, rt->ranks[0].page_bytes, v->options.block_size,
                   v->rank.page_bytes);
    /* A rank 0 with no head has pages of no bytes. */
    return rt->ranks[0].page_bytes != v->rank.page_bytes || v->rank.page_bytes == 0;
}

static void change_threads(const verifier *v, lks_options *options)
{
    options->threads = v->rank.threads == 1 ? 2 : v->rank.threads - 1;
}

static bool note_threads(const verifier *v, const lks_runtime *rt, lks_buf *evidence)
{
    lks_buf_printf(evidence, "%d for each rank, not %d", rt->ranks[0].threads, v->rank.threads);
    return rt->ranks[0].threads != v->rank.threads;
}

static void change_graphs(const verifier *v, lks_options *options)
{
    options->enforce_eager = !v->options.enforce_eager;
}

static bool note_graphs(const verifier *v, const lks_runtime *rt, lks_buf *evidence)
{
    lks_buf_printf(evidence, "%" PRIu64 " steps ran as graphs, and %" PRIu64 " in the baseline",
                   rt->totals.graph_steps, v->graph_steps);
    return (rt->totals.graph_steps > 0) != (v->graph_steps > 0);
}

/* Graphs are recorded for one way of accepting, so this group is where match gets its own. */
static void change_kernels(const verifier *v, lks_options *options)
{
    if (speculates(v))
        options->accept = "match";
    options->portable_kernels = !v->options.portable_kernels;
    if (!v->rank.fp8_products) /* or Hopper's own kernels might take them up */
        options->activation_dtype = "model";
}

static bool note_kernels(const verifier *v, const lks_runtime *rt, lks_buf *evidence)
{
    lks_buf_printf(evidence, "the workers ran the %s kernels",
                   rt->ranks[0].portable ? "portable" : "device's own");
    return rt->ranks[0].portable != v->rank.portable;
}

static lks_status speculate_in_graphs(verifier *v, lks_runtime *rt, const char *name,
                                      lks_error *err)
{
    (void)name;
    if (!v->launcher->cuda)
        return LKS_OK;
    return run_condition(v, rt, &(lks_traffic){"drafts, portable", lks_match_briefly, false},
                         &v->answers, err);
}

static bool note_ranks(const verifier *v, const lks_runtime *rt, lks_buf *evidence)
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

static lks_status speculate_on_ranks(verifier *v, lks_runtime *rt, const char *name, lks_error *err)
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
    char label[32];

    for (size_t i = 0; i < LKS_COUNT(checks); i++) {
        snprintf(label, sizeof label, "%s, %s", checks[i].name, name);
        if (checks[i].applies)
            LKS_TRY(run_condition(v, rt, &(lks_traffic){label, checks[i].run, false},
                                  checks[i].baseline, err));
    }
    return LKS_OK;
}

/* Makes all of the changes in one group. If the bits differ and there are several, it prints
 * nothing and sets *ambiguous. */
static lks_status run_changes(verifier *v, lks_options options, const change *changes, size_t count,
                              bool *ambiguous, lks_error *err)
{
    lks_runtime *rt;

    for (size_t i = 0; i < count; i++)
        if (changes[i].apply)
            changes[i].apply(v, &options);
    LKS_TRY(start_group(v, options, false, &rt, err));

    lks_trial trial = new_trial(v, rt);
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
        judge(v, changes[i].name, &trial);
    }
    lks_trial_free(&trial);
    if (rc == LKS_OK && rt->n_ranks != v->options.tensor_parallel_size)
        rc = mask_again(v, rt, changes->name, err);
    if (rc == LKS_OK && rt->n_ranks != v->options.tensor_parallel_size)
        rc = use_states_again(v, rt, changes->name, err);
    if (rc == LKS_OK && changes->speculate && speculates(v))
        rc = changes->speculate(v, rt, changes->name, err);
    if (rc == LKS_OK && rt->n_ranks != v->options.tensor_parallel_size)
        rc = run_paths(v, rt, err);
    stop_group(v, rt);
    return rc;
}

/* Groups are slow to start, so changes share one until a difference calls for telling them apart.
 */
static lks_status run_group(verifier *v, const change *changes, size_t count, lks_error *err)
{
    bool ambiguous, ignored;

    LKS_TRY(run_changes(v, v->options, changes, count, &ambiguous, err));
    if (!ambiguous)
        return LKS_OK;

    const int before = v->n_different;

    for (size_t i = 0; i < count; i++)
        LKS_TRY(run_changes(v, v->options, &changes[i], 1, &ignored, err));
    if (v->n_different == before) {
        print_row("those together", "DIFFERENT", "though each alone is the same");
        if (v->n_different++ == 0)
            lks_buf_printf(&v->first_difference, "%zu changes to the workers at once", count);
    }
    return LKS_OK;
}

static lks_status run_size(verifier *v, int ranks, lks_error *err)
{
    char *name = name_size(ranks);
    lks_options options = v->options;
    bool ignored;

    options.tensor_parallel_size = ranks;

    const lks_status rc = run_changes(
        v, options, &(change){name, NULL, note_ranks, speculate_on_ranks}, 1, &ignored, err);

    if (rc == LKS_EFULL)
        print_row(name, "skipped", err->message);
    else if (rc != LKS_OK)
        lks_error_wrap(err, "%s", name);
    free(name);
    return rc == LKS_EFULL ? LKS_OK : rc;
}

static lks_status run_other_groups(verifier *v, lks_error *err)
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
        print_row(kernels.name, "skipped", "they have no FP8 activations");
    else
        LKS_TRY(run_group(v, &kernels, 1, err));
    if (!v->sizes)
        print_row("other ranks", "skipped",
                  v->launcher->max_ranks == 1 ? "there is one GPU: pass --share-gpu to test them"
                                              : "no other size was asked for, or can run here");
    for (int ranks = 1; ranks <= LKS_MAX_RANKS; ranks++)
        if (v->sizes & 1U << ranks)
            LKS_TRY(run_size(v, ranks, err));
    return LKS_OK;
}

/* Returns the largest. */
static int choose_sizes(verifier *v, const lks_verify_options *verify)
{
    const int most = v->launcher->max_ranks;
    int largest = verify->n_sizes ? 0 : most;

    for (int ranks = 1; !verify->n_sizes && ranks <= most; ranks *= 2)
        v->sizes |= 1U << ranks | 1U << most;
    for (int i = 0; i < verify->n_sizes; i++) {
        v->sizes |= 1U << verify->sizes[i];
        largest = LKS_MAX(largest, verify->sizes[i]);
    }
    return largest;
}

static lks_status prepare(verifier *v, const lks_verify_options *verify, lks_error *err)
{
    lks_options *options = &v->options;
    lks_engine_config limits;

    if (v->launcher->only_group)
        return lks_fail(err, LKS_EINVAL, "verify starts its own workers: run it without mpirun");
    options->max_logprobs = LKS_PROBE_LOGPROBS;
    options->tensor_parallel_size = choose_sizes(v, verify);
    LKS_TRY(lks_model_files_open(options, v->launcher, &v->model, err));
    /* Only now, so that the fingerprint is the one that the flags as given have anywhere. */
    if (speculates(v) && !options->accept)
        options->accept = "rejection";
    v->model.tokenizer_optional = true;
    LKS_TRY(lks_model_files_load_tokenizer(&v->model, err));
    LKS_TRY(lks_limits_choose(options, &v->model, v->launcher->cuda, &limits, err));
    if (limits.max_model_len < LKS_MAX(LKS_MIN_PROBE_CONTEXT, 2 * limits.page_size))
        return lks_fail(err, LKS_EINVAL, "verify needs a context of %d tokens, not %d",
                        LKS_MAX(LKS_MIN_PROBE_CONTEXT, 2 * limits.page_size), limits.max_model_len);
    lks_probes_init(&v->probes, v->model.vocab, limits.max_model_len, v->quick, speculates(v));
    lks_probes_init(&v->constrained, v->model.vocab, limits.max_model_len, v->quick, speculates(v));
    options->max_model_len = v->probes.context;
    options->max_num_batched_tokens =
        LKS_MAX(options->max_num_batched_tokens, v->quick ? QUICK_STEP_TOKENS : FULL_STEP_TOKENS);
    return LKS_OK;
}

static lks_status run(verifier *v, const lks_verify_options *verify, lks_error *err)
{
    LKS_TRY(prepare(v, verify, err));
    LKS_TRY(run_first_group(v, err));
    LKS_TRY(run_other_groups(v, err));
    printf("\n%s: the same bits under %d of %d conditions, in %" PRIu64 " steps\n",
           v->n_different + v->n_missed ? "FAILED" : "passed", v->n_same,
           v->n_same + v->n_different + v->n_missed, v->steps);
    if (fflush(stdout) != 0 || ferror(stdout))
        return lks_fail(err, LKS_EIO, "cannot write the table to standard output");
    if (v->n_different)
        return lks_fail(err, LKS_ESTATE, "the bits differ: %s", v->first_difference.data);
    if (v->n_missed)
        return lks_fail(err, LKS_ESTATE, "%d conditions did not occur, and so were not tested",
                        v->n_missed);
    return LKS_OK;
}

lks_status lks_verify(const lks_options *options, const lks_verify_options *verify,
                      const lks_launcher *launcher, lks_error *err)
{
    verifier v = {.launcher = launcher, .quick = verify->quick, .options = *options};
    const lks_status rc = run(&v, verify, err);

    lks_buf_free(&v.first_difference);
    lks_answers_free(&v.answers);
    lks_answers_free(&v.rejected);
    lks_answers_free(&v.masked);
    lks_probes_free(&v.constrained);
    lks_probes_free(&v.probes);
    lks_model_files_close(&v.model);
    return rc;
}
