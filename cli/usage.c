/* The mistakes in a command line that show without the model or the machine. */
#include "cli/bench/rows.h"
#include "cli/generate/defaults.h"
#include "coordinator/runtime/limits.h"

static lks_status check_fields(const lks_generate_options *generate, json_t *fields, lks_error *err)
{
    lks_model_files any_model = {.config.sampling.params = LKS_SAMPLER_DEFAULTS,
                                 .vocab = INT32_MAX};

    LKS_TRY(lks_batch_read_flags(generate, fields, err));
    if (generate->prompt && !generate->output &&
        (json_object_get(fields, "logprobs") || json_object_get(fields, "prompt_logprobs")))
        return lks_fail(err, LKS_EINVAL,
                        "plain text has no place for log-probabilities: add --output - for JSON");
    return lks_batch_check_defaults(fields, &any_model, err);
}

static lks_status check_rows(const char *text, lks_error *err)
{
    lks_bench_row rows[LKS_MAX_BENCH_ROWS];
    int count;

    return lks_rows_parse(text, false, rows, &count, err);
}

lks_status lks_check_usage(const lks_options *options, const lks_generate_options *generate,
                           const lks_bench_options *bench, lks_error *err)
{
    LKS_TRY(lks_limits_check(options, err));
    LKS_TRY(lks_model_files_check(options, err));
    LKS_TRY(check_rows(bench->rows, err));
    if (generate->allow_mixed_fingerprints && !generate->resume)
        return lks_fail(err, LKS_EINVAL, "--allow-mixed-fingerprints needs --resume");
    if (generate->prompt && options->skip_tokenizer_init)
        return lks_fail(err, LKS_EINVAL,
                        "a text prompt needs the tokenizer: under --skip-tokenizer-init, give "
                        "token ids in an --input file");

    json_t *fields = json_object();
    const lks_status rc = check_fields(generate, fields, err);

    json_decref(fields);
    return rc;
}
