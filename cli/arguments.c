#include "cli/arguments.h"

#include <string.h>

#include "cli/flags/config_file.h"
#include "cli/flags/vllm/vllm.h"
#include "launch/secrets.h"

static lks_status check_bench(const lks_options *options, const lks_bench_options *b,
                              lks_error *err)
{
    if (!b->url && (b->dataset_path || b->num_prompts || b->request_rate > 0 ||
                    b->max_concurrency || b->seed || b->ignore_eos || b->served_model_name ||
                    b->api_key || b->request_timeout || b->random_prefix_len || b->extra_body))
        return lks_fail(err, LKS_EINVAL, "the options under '%s' need --url", LKS_REMOTE_SECTION);
    if (!b->url)
        return LKS_OK;
    if (b->rows || b->breakdown || options->share_of_ranks || options->tensor_parallel_size)
        return lks_fail(err, LKS_EINVAL,
                        "--rows, --breakdown, --share-of-ranks and --tp do not go with --url");
    if (options->draft_model || options->ngram)
        return lks_fail(err, LKS_EINVAL, "with --url, give --draft-model or --ngram to the server");
    if (!b->workload == !b->dataset_path)
        return lks_fail(err, LKS_EINVAL, "--url needs either --workload or --dataset-path");
    if (b->dataset_path && b->random_prefix_len)
        return lks_fail(err, LKS_EINVAL, "--random-prefix-len needs --workload");
    if (b->dataset_path && options->skip_tokenizer_init)
        return lks_fail(err, LKS_EINVAL, "--dataset-path needs the tokenizer, to count tokens");
    return LKS_OK;
}

static lks_status check_resume(const lks_generate_options *g, lks_error *err)
{
    if (g->resume && g->overwrite)
        return lks_fail(err, LKS_EINVAL, "give either --resume or --overwrite, not both");
    if (g->resume && (!g->input || !g->output || strcmp(g->output, "-") == 0))
        return lks_fail(err, LKS_EINVAL, "--resume needs --input, and a file as --output");
    return LKS_OK;
}

static lks_status take_operands(lks_arguments *out, const lks_word_list *operands, lks_error *err)
{
    const size_t most = lks_command_describe(out->command)->most_operands;

    if (out->command == LKS_NO_COMMAND)
        return lks_fail(err, LKS_EINVAL, "the first argument must be a command");
    if (operands->count > most)
        return lks_fail(err, LKS_EINVAL, "unexpected argument '%.100s'%s", operands->items[most],
                        out->command == LKS_GENERATE ? "; put a prompt of several words in quotes"
                                                     : "");
    if (out->command == LKS_WORKER)
        return lks_launch_check_worker(&out->launch, err);
    if (out->command == LKS_KEYGEN) {
        out->launch.key_file = operands->count > 0 ? operands->items[0] : "";
        return *out->launch.key_file ? LKS_OK : lks_fail(err, LKS_EINVAL, "FILE is missing");
    }
    if (out->command == LKS_DOCTOR)
        return LKS_OK;
    if (operands->count > 0)
        out->options.model = operands->items[0];
    if (!out->options.model || !*out->options.model)
        return lks_fail(err, LKS_EINVAL, "MODEL is missing: give a folder or a Hugging Face name");

    if (out->serve.external_scheduler && !out->serve.grpc)
        return lks_fail(err, LKS_EINVAL, "--scheduler external needs --grpc ADDRESS");

    if (out->needs_draft_model && !out->options.draft_model)
        return lks_fail(err, LKS_EINVAL, "speculation by draft_model needs a model");

    /* verify tries n-grams beside any draft model, and a quick one speculates only if asked to. */
    if (out->command == LKS_VERIFY)
        out->options.ngram =
            !out->options.draft_model && (out->options.ngram || !out->verify.quick);
    out->generate.prompt = operands->count > 1 ? operands->items[1] : NULL;
    if (out->command == LKS_GENERATE && !out->generate.prompt == !out->generate.input)
        return lks_fail(err, LKS_EINVAL, "give either a PROMPT or --input FILE%s",
                        out->generate.input ? ", not both" : "");
    if (out->command == LKS_GENERATE && out->generate.system_prompt && !out->generate.chat)
        return lks_fail(err, LKS_EINVAL, "--system-prompt needs --chat");
    LKS_TRY(check_resume(&out->generate, err));
    return check_bench(&out->options, &out->bench, err);
}

/* As in vLLM, its variable gives way to a key from anywhere else. */
static void read_vllm_key(lks_settings *settings)
{
    lks_flag_use use = lks_flag_identify(settings->flags, "--api-key");

    use.value = getenv("VLLM_API_KEY");
    if (use.value && !lks_settings_find(settings, "api-key"))
        LKS_PUSH(&settings->list, (lks_setting){use, LKS_FROM_ENVIRONMENT, "VLLM_API_KEY"});
}

static void read_server_settings(lks_settings *settings)
{
    lks_settings_read_environment(settings, "LOCKSTEP");

    const lks_setting *config = lks_settings_find(settings, "config");

    if (config)
        lks_config_file_read(settings, config->use.value);
    read_vllm_key(settings);
}

/* On the command line, --model stands for the first operand. From elsewhere it gives way to one. */
static void move_model_to_operands(lks_settings *settings)
{
    const lks_setting *model = lks_settings_find(settings, "model");
    lks_word_list *operands = &settings->operands;

    if (!model || model->source != LKS_FROM_ARGUMENTS)
        return;
    LKS_PUSH(operands, NULL);
    memmove(operands->items + 1, operands->items, (operands->count - 1) * sizeof *operands->items);
    operands->items[0] = model->use.value;
}

static lks_status take_settings(lks_settings *settings, lks_arguments *out, lks_error *err)
{
    if (out->command == LKS_SERVE)
        read_server_settings(settings);
    if (1U << out->command & LKS_MODEL_COMMANDS)
        move_model_to_operands(settings);
    lks_settings_apply(settings, out);
    if (out->problems.count > 1)
        return lks_fail(err, LKS_EINVAL, "%zu options cannot be honoured:", out->problems.count);
    return out->problems.count ? lks_fail(err, LKS_EINVAL, "%s", out->problems.items[0]) : LKS_OK;
}

lks_status lks_arguments_parse(int argc, char *const *argv, lks_arguments *out, lks_error *err)
{
    int at = 1;

    *out = (lks_arguments){
        .log_level = LKS_LOG_INFO, .device = "auto", .seed = -1, .serve = lks_serve_defaults()};
    out->generate.shutdown_timeout = out->serve.shutdown_timeout;
    if (at < argc && strcmp(argv[at], "help") == 0) {
        out->help = true;
        at++;
    }
    if (at < argc && argv[at][0] != '-')
        LKS_TRY(lks_command_find(argv[at++], &out->command, err));

    /* A restart would hide from the other commands what they are there to find. */
    if (out->command == LKS_GENERATE || out->command == LKS_CHAT || out->command == LKS_SERVE)
        out->options.max_restarts = 10;

    lks_flag_list flags = lks_command_flags(out->command);
    lks_settings settings = {.flags = &flags, .problems = &out->problems, .kept = &out->kept};

    lks_vllm_add_flags(out->command, &flags);
    lks_settings_read_arguments(&settings, argc - at, argv + at);

    lks_status rc = take_settings(&settings, out, err);

    /* Someone who adds --help to a command line that failed should get it. */
    for (; rc != LKS_OK && at < argc && strcmp(argv[at], "--") != 0; at++)
        out->help |= strcmp(argv[at], "--help") == 0 || strcmp(argv[at], "-h") == 0;
    if (out->help || out->version) {
        rc = LKS_OK;
    } else if (rc == LKS_OK || out->command == LKS_NO_COMMAND) {
        lks_words_free(&out->problems);
        rc = take_operands(out, &settings.operands, err);
    }
    out->generate.fields = out->fields.items;
    out->generate.n_fields = out->fields.count;
    free(flags.items);
    lks_settings_free(&settings);
    return rc;
}

void lks_arguments_free(lks_arguments *arguments)
{
    free(arguments->fields.items);
    free(arguments->launch.hosts);
    free(arguments->idle_flags.items);
    lks_words_free(&arguments->problems);
    lks_words_free(&arguments->kept);
}

static void hide(lks_arguments *arguments, const char **secret)
{
    if (*secret)
        *secret = lks_words_keep(&arguments->kept, lks_secret_take(*secret));
}

void lks_arguments_hide_secrets(lks_arguments *arguments)
{
    for (int i = 0; i < arguments->serve.api_keys.count; i++)
        hide(arguments, &arguments->serve.api_keys.items[i]);
    hide(arguments, &arguments->bench.api_key);
    hide(arguments, &arguments->hf_token);
    lks_secrets_clear_environment(false);
    if (arguments->hf_token)
        setenv("HF_TOKEN", arguments->hf_token, 1); /* which /proc does not show */
}
