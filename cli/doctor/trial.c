#include "cli/doctor/trial.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "cli/arguments.h"
#include "cli/synthetic.h"
#include "coordinator/request/answer.h"
#include "launch/rendezvous.h"

enum { PROMPT_TOKENS = 60, PAGES = 16 };

/* Each of eight ranks has a head and a share of the FFN, so none is left out of a sum. */
static const char config[] =
    "{\"architectures\": [\"LlamaForCausalLM\"], \"model_type\": \"llama\","
    " \"num_hidden_layers\": 1, \"hidden_size\": 128, \"intermediate_size\": 1024,"
    " \"num_attention_heads\": 8, \"num_key_value_heads\": 2, \"head_dim\": 64,"
    " \"vocab_size\": 4500, \"max_position_embeddings\": 128, \"torch_dtype\": \"bfloat16\"}";

static lks_status write_config(const char *folder, lks_error *err)
{
    char *path = lks_format("%s/config.json", folder);
    FILE *file = fopen(path, "we");
    const bool put = file && fputs(config, file) >= 0;
    const lks_status rc =
        file && fclose(file) == 0 && put
            ? LKS_OK
            : lks_fail(err, LKS_EIO, "cannot write %s: %s", path, strerror(errno));

    free(path);
    return rc;
}

static lks_status generate(lks_runtime *runtime, lks_doctor_trial *trial, lks_error *err)
{
    lks_service *service = lks_service_create(runtime);
    lks_request request =
        lks_synthetic_request(runtime->capacity.vocab, 0, PROMPT_TOKENS, LKS_TRIAL_TOKENS);
    lks_answer answer;

    trial->reduce_plan = runtime->reduce_plan;
    lks_answer_init(&answer, 1);

    lks_status rc = lks_service_submit(service, &request, 1, lks_answer_add, &answer, NULL, err);
    const lks_score_list *output = &answer.choices[0].output;

    if (rc == LKS_OK)
        rc = lks_service_drain(service, err);
    if (rc == LKS_OK && output->scores.count != LKS_TRIAL_TOKENS)
        rc = lks_fail(err, LKS_EDEVICE, "the logits held a NaN or an infinity");
    for (int i = 0; rc == LKS_OK && i < LKS_TRIAL_TOKENS; i++) {
        trial->output[i].token = output->scores.items[i].token;
        memcpy(&trial->output[i].logprob, &output->scores.items[i].logprob, sizeof(uint32_t));
    }
    lks_service_destroy(service);
    lks_answer_free(&answer);
    lks_request_free(&request);
    return rc;
}

static lks_options choose_options(const char *folder, const lks_doctor_trial *trial)
{
    lks_options options = lks_command_defaults(LKS_BENCH).options; /* with no restarts */

    options.model = folder;
    options.dummy_weights = options.skip_tokenizer_init = true;
    options.tensor_parallel_size = trial->ranks;
    options.threads = 1;
    options.share_gpu = trial->share_gpu;
    options.disable_custom_all_reduce = trial->disable_custom_all_reduce;
    options.timed_width = trial->launcher.cuda ? LKS_TIMED_WIDTH : 0;
    options.max_num_seqs = 1;
    options.max_num_batched_tokens = PROMPT_TOKENS + LKS_TRIAL_TOKENS;
    options.num_gpu_blocks_override = PAGES;
    return options;
}

static lks_status run_model(const char *folder, lks_doctor_trial *trial, lks_error *err)
{
    const lks_options options = choose_options(folder, trial);
    lks_runtime *runtime = NULL;
    lks_model_files model;
    lks_status rc = lks_model_files_open(&options, &trial->launcher, &model, err);

    if (rc == LKS_OK)
        rc = lks_runtime_start(&options, &model, &trial->launcher, &runtime, err);
    if (rc == LKS_OK)
        rc = generate(runtime, trial, err);
    lks_runtime_stop(runtime);
    lks_model_files_close(&model);
    return rc;
}

lks_status lks_trial_run(void *trial, lks_error *err)
{
    lks_rendezvous place; /* for its folder, which goes however this process ends */

    LKS_TRY(lks_rendezvous_open(&place, err));

    lks_status rc = write_config(place.folder, err);

    if (rc == LKS_OK)
        rc = run_model(place.folder, trial, err);
    lks_rendezvous_close(&place);
    return rc;
}
