/* The part of vllm.h that turns --speculative-config into Lockstep's own options. */
#include <string.h>

#include "base/bounds.h"
#include "cli/flags/vllm/vllm.h"
#include "model/quant/choice.h"

static const char ngram_names[] = "ngram|[ngram]|ngram_gpu";

/* These steer only which tokens are guessed, and how fast. The output is the same. */
static const char idle_keys[] =
    "prompt_lookup_min|prompt_lookup_max|draft_tensor_parallel_size|max_model_len|enforce_eager|"
    "attention_backend|code_revision|disable_padded_drafter_batch|disable_by_batch_size|"
    "num_speculative_tokens_per_batch_size|use_local_argmax_reduction|draft_sample_method";

lks_status lks_set_spec_method(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    lks_arguments *arguments = field;

    (void)flag;
    arguments->options.ngram = lks_is_choice(ngram_names, text);
    arguments->needs_draft_model = strcmp(text, "draft_model") == 0;
    if (arguments->options.ngram || arguments->needs_draft_model)
        return LKS_OK;
    return lks_fail(err, LKS_EUNSUPPORTED, "'%.100s' is not supported; use ngram or draft_model",
                    text);
}

lks_status lks_set_spec_model(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    lks_options *options = &((lks_arguments *)field)->options;

    if (!lks_is_choice(ngram_names, text))
        return lks_set_text(flag, text, &options->draft_model, err);
    options->ngram = true;
    return LKS_OK;
}

static lks_status set_key(lks_arguments *arguments, const char *key, const char *text,
                          lks_error *err)
{
    const lks_flag drafts = {.most = LKS_MAX_DRAFTS};
    lks_options *options = &arguments->options;

    if (lks_is_choice(idle_keys, key))
        return LKS_OK;
    if (strcmp(key, "method") == 0)
        return lks_set_spec_method(NULL, text, arguments, err);
    if (strcmp(key, "model") == 0)
        return lks_set_spec_model(NULL, text, arguments, err);
    if (strcmp(key, "revision") == 0) {
        LKS_PUSH(&arguments->given, "draft-revision");
        return lks_set_text(NULL, text, &options->draft_revision, err);
    }
    if (strcmp(key, "quantization") == 0) {
        LKS_TRY(lks_quantization_check(text, err));
        return lks_set_text(NULL, text, &options->draft_quantization, err);
    }
    if (strcmp(key, "num_speculative_tokens") == 0) {
        LKS_PUSH(&arguments->given, "num-speculative-tokens");
        return lks_set_count(&drafts, text, &options->num_speculative_tokens, err);
    }
    if (strcmp(key, "rejection_sample_method") == 0 && strcmp(text, "standard") == 0)
        return LKS_OK;
    return lks_fail(err, LKS_EUNSUPPORTED, "not supported; leave it out");
}

lks_status lks_set_speculative_config(const lks_flag *flag, const char *text, void *field,
                                      lks_error *err)
{
    (void)flag;
    return lks_vllm_set_keys(field, text, set_key, err);
}
