#include "cli/arguments.h"

#include <string.h>

#include "cli/flags/config_file.h"
#include "cli/flags/vllm/vllm.h"
#include "launch/secrets.h"

bool lks_flag_was_given(const lks_arguments *arguments, const char *name)
{
    for (size_t i = 0; i < arguments->given.count; i++) {
        if (strcmp(arguments->given.items[i], name) == 0)
            return true;
    }
    return false;
}

static bool has_remote_flag(const lks_settings *settings)
{
    for (size_t i = 0; i < settings->list.count; i++) {
        const char *section = settings->list.items[i].use.flag->section;

        if (section && strcmp(section, LKS_REMOTE_SECTION) == 0)
            return true;
    }
    return false;
}

static lks_status check_speculation(const lks_arguments *a, lks_error *err)
{
    static const char *const settings[] = {"num-speculative-tokens", "spec-tokens", "accept"};
    const lks_options *o = &a->options;
    const char *setting = o->fixed_speculation ? "fixed-speculation" : NULL;

    for (size_t i = 0; i < LKS_COUNT(settings); i++)
        setting = lks_flag_was_given(a, settings[i]) ? settings[i] : setting;
    if (o->draft_model && o->ngram)
        return lks_fail(err, LKS_EINVAL, "give either --draft-model or --ngram, not both");
    if (lks_flag_was_given(a, "draft-revision") && !o->draft_model)
        return lks_fail(err, LKS_EINVAL, "--draft-revision needs --draft-model");
    if (o->draft_quantization && !o->draft_model)
        return lks_fail(err, LKS_EINVAL, "--draft-quantization needs --draft-model");
    if (setting && !o->draft_model && !o->ngram)
        return lks_fail(err, LKS_EINVAL, "--%s needs --draft-model MODEL or --ngram", setting);
    return LKS_OK;
}

static lks_status check_remote_bench(const lks_arguments *a, lks_error *err)
{
    const lks_options *options = &a->options;
    const lks_bench_options *b = &a->bench;

    if (!b->url)
        return lks_fail(err, LKS_EINVAL, "the options under '%s' need --url", LKS_REMOTE_SECTION);
    if (b->rows || b->breakdown || options->share_of_ranks ||
        lks_flag_was_given(a, "tensor-parallel-size"))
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

static lks_status take_operands(lks_arguments *out, const lks_settings *settings, lks_error *err)
{
    const lks_word_list *operands = &settings->operands;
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

    out->options.external_scheduler = out->serve.external_scheduler;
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
    LKS_TRY(check_speculation(out, err));
    return has_remote_flag(settings) ? check_remote_bench(out, err) : LKS_OK;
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
    for (size_t i = 0; i < settings->list.count; i++)
        LKS_PUSH(&out->given, settings->list.items[i].use.flag->name);
    lks_settings_apply(settings, out);
    if (out->problems.count > 1)
        return lks_fail(err, LKS_EINVAL, "%zu options cannot be honoured:", out->problems.count);
    return out->problems.count ? lks_fail(err, LKS_EINVAL, "%s", out->problems.items[0]) : LKS_OK;
}

lks_status lks_arguments_parse(int argc, char *const *argv, lks_arguments *out, lks_error *err)
{
    const bool help = argc > 1 && strcmp(argv[1], "help") == 0;
    lks_command command = LKS_NO_COMMAND;
    int at = 1 + help;

    *out = (lks_arguments){0};
    if (at < argc && argv[at][0] != '-')
        LKS_TRY(lks_command_find(argv[at++], &command, err));
    *out = lks_command_defaults(command);
    out->help = help;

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
        rc = take_operands(out, &settings, err);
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
    free(arguments->given.items);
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
