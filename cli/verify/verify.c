/* `lockstep verify`: runs the probes under each condition of the promise, and compares the bits. */
#include <inttypes.h>
#include <stdio.h>

#include "cli/commands.h"
#include "cli/verify/verifier.h"
#include "coordinator/runtime/limits.h"

enum { QUICK_STEP_TOKENS = 2048, FULL_STEP_TOKENS = 4096 }; /* hold all prompts and the crowd's */

/* Returns the largest. */
static int choose_sizes(lks_verifier *v, const lks_verify_options *verify)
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

static lks_status prepare(lks_verifier *v, const lks_verify_options *verify, lks_error *err)
{
    lks_options *options = &v->options;
    lks_engine_config limits;

    if (v->launcher->only_group)
        return lks_fail(err, LKS_EINVAL, "verify starts its own workers: run it without mpirun");
    options->max_logprobs = LKS_PROBE_LOGPROBS;
    options->tensor_parallel_size = choose_sizes(v, verify);
    LKS_TRY(lks_model_files_open(options, v->launcher, &v->model, err));
    /* Only now, so that the fingerprint is the one that the flags as given have anywhere. */
    if (lks_verifier_speculates(v) && !options->accept)
        options->accept = "rejection";
    v->model.tokenizer_optional = true;
    LKS_TRY(lks_model_files_load_tokenizer(&v->model, err));
    LKS_TRY(lks_limits_choose(options, &v->model, v->launcher->cuda, &limits, err));
    if (limits.max_model_len < LKS_MAX(LKS_MIN_PROBE_CONTEXT, 2 * limits.page_size))
        return lks_fail(err, LKS_EINVAL, "verify needs a context of %d tokens, not %d",
                        LKS_MAX(LKS_MIN_PROBE_CONTEXT, 2 * limits.page_size), limits.max_model_len);
    lks_probes_init(&v->probes, v->model.vocab, limits.max_model_len, v->quick,
                    lks_verifier_speculates(v));
    lks_probes_init(&v->constrained, v->model.vocab, limits.max_model_len, v->quick,
                    lks_verifier_speculates(v));
    options->max_model_len = v->probes.context;
    options->max_num_batched_tokens =
        LKS_MAX(options->max_num_batched_tokens, v->quick ? QUICK_STEP_TOKENS : FULL_STEP_TOKENS);
    return LKS_OK;
}

static lks_status run(lks_verifier *v, const lks_verify_options *verify, lks_error *err)
{
    LKS_TRY(prepare(v, verify, err));
    LKS_TRY(lks_verifier_first_group(v, err));
    LKS_TRY(lks_verifier_other_groups(v, err));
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
    lks_verifier v = {.launcher = launcher, .quick = verify->quick, .options = *options};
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
