#include "cli/generate/defaults.h"

#include "coordinator/request/request.h"

lks_status lks_batch_read_flags(const lks_generate_options *options, json_t *defaults,
                                lks_error *err)
{
    for (size_t i = 0; i < options->n_fields; i++)
        LKS_TRY(
            lks_request_add_flag(defaults, options->fields[i].name, options->fields[i].text, err));
    return LKS_OK;
}

lks_status lks_batch_check_defaults(json_t *defaults, lks_model_files *model, lks_error *err)
{
    const lks_engine_config roomy = {.vocab = model->vocab,
                                     .max_model_len = INT32_MAX,
                                     .n_pages = INT32_MAX,
                                     .page_size = 1,
                                     .n_groups = 1};
    lks_request request;

    lks_request_init(&request, model);
    LKS_PUSH(&request.prompt, 0);

    lks_status rc = lks_request_read(&request, defaults, (const char *const[]){NULL}, err);

    if (rc == LKS_OK)
        rc = lks_request_complete(&request, &roomy, LKS_BATCH_MAX_TOKENS, err);
    if (rc == LKS_OK && lks_constraint_is_asked(&request.constraint))
        rc = lks_model_files_load_tokenizer(model, err);
    request.output_prefix.count = 0; /* What a grammar allows depends on the prompt's kind. */
    if (rc == LKS_OK && model->tokenizer)
        rc = lks_requests_compile(&request, 1, model, &roomy, err);
    lks_request_free(&request);
    return rc;
}
