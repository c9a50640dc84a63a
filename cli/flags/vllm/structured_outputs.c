/* The part of vllm.h that turns --structured-outputs-config into Lockstep's own options. */
#include <string.h>

#include "cli/flags/vllm/vllm.h"

static lks_status set_truth(const char *text, bool *out, lks_error *err)
{
    *out = lks_is_choice("true|True", text);
    if (*out || lks_is_choice("false|False", text))
        return LKS_OK;
    return lks_fail(err, LKS_EINVAL, "'%.100s' is neither true nor false", text);
}

static lks_status set_key(lks_arguments *arguments, const char *key, const char *text,
                          lks_error *err)
{
    lks_options *options = &arguments->options;

    if (strcmp(key, "disable_any_whitespace") == 0)
        return set_truth(text, &options->compact_json, err);
    if (strcmp(key, "disable_additional_properties") == 0)
        return set_truth(text, &options->closed_objects, err);
    if (strcmp(key, "reasoning_parser") == 0 && *text)
        return lks_set_text(NULL, text, &options->reasoning_parser, err);
    /* Any engine would hold the output to the same language. */
    if (strcmp(key, "backend") == 0 || lks_is_choice("false|False", text) || !*text)
        return LKS_OK;
    return lks_fail(err, LKS_EUNSUPPORTED, "not supported; leave it out");
}

lks_status lks_set_structured_outputs_config(const lks_flag *flag, const char *text, void *field,
                                             lks_error *err)
{
    (void)flag;
    return lks_vllm_set_keys(field, text, set_key, err);
}
