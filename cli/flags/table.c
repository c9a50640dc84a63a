/* The part of arguments.h that lists every flag, with its range, its default and its place. */
#include <assert.h>
#include <ctype.h>
#include <string.h>

#include "base/bounds.h"
#include "cli/arguments.h"
#include "cli/flags/vllm/vllm.h"
#include "coordinator/runtime/limits.h"
#include "coordinator/scheduler/scheduler.h"
#include "model/quant/choice.h"
#include "text/detokenizer.h"
#include "text/utf8.h"

static lks_status set_quantization(const lks_flag *flag, const char *text, void *field,
                                   lks_error *err)
{
    LKS_TRY(lks_quantization_check(text, err));
    return lks_set_text(flag, text, field, err);
}

static lks_status set_dummy(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    /* vLLM has other readers for the same files. */
    if (!lks_is_choice("hf|fastsafetensors|instanttensor|runai_streamer", text))
        LKS_TRY(lks_set_choice(flag, text, &text, err));
    *(bool *)field = strcmp(text, "dummy") == 0;
    return LKS_OK;
}

static lks_status set_processed(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    LKS_TRY(lks_set_choice(flag, text, &text, err));
    *(bool *)field = strcmp(text, "processed_logprobs") == 0;
    return LKS_OK;
}

static lks_status set_external(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    LKS_TRY(lks_set_choice(flag, text, &text, err));
    *(bool *)field = strcmp(text, "external") == 0;
    return LKS_OK;
}

/* vLLM writes auto as -1 too. */
static lks_status set_context(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    if (strcasecmp(text, "auto") != 0 && strcmp(text, "-1") != 0)
        return lks_set_count(flag, text, field, err);
    *(int *)field = 0;
    return LKS_OK;
}

lks_status lks_add_name(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    lks_names *names = field;

    if (names->count == LKS_MAX_NAMES)
        return lks_fail(err, LKS_EINVAL, "the limit is %d values", LKS_MAX_NAMES);
    if (lks_utf8_valid(text, strlen(text)) < strlen(text))
        return lks_fail(err, LKS_EINVAL, "the value is not valid UTF-8");
    return lks_set_text(flag, text, &names->items[names->count++], err);
}

static lks_status add_key(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    if (strpbrk(text, "\r\n")) /* as a key from a file may, which no client could then send */
        return lks_fail(err, LKS_EINVAL, "the value holds a line break");
    return lks_add_name(flag, text, field, err);
}

static lks_status set_log_level(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    lks_log_level level = LKS_LOG_DEBUG;
    char name[32] = "";

    for (size_t i = 0; i < sizeof name - 1 && text[i]; i++) /* vLLM's are in capitals. */
        name[i] = (char)tolower((unsigned char)text[i]);
    LKS_TRY(lks_set_choice(flag, strcmp(name, "critical") == 0 ? "error" : name, &text, err));
    for (const char *c = flag->value; c < strstr(flag->value, text); c++)
        level += *c == '|';
    *(lks_log_level *)field = level;
    return LKS_OK;
}

static lks_status set_seed(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    (void)flag;
    if (!lks_parse_size(text, field) || *(int64_t *)field > UINT32_MAX)
        return lks_fail(err, LKS_EINVAL, "'%.100s' is not a whole number from 0 to %u", text,
                        UINT32_MAX);
    return LKS_OK;
}

static lks_status add_size(const lks_flag *flag, const char *text, lks_verify_options *verify,
                           lks_error *err)
{
    int size;

    LKS_TRY(lks_set_count(flag, text, &size, err));
    for (int i = 0; i < verify->n_sizes; i++) {
        if (verify->sizes[i] == size)
            return lks_fail(err, LKS_EINVAL, "%d is listed twice", size);
    }
    verify->sizes[verify->n_sizes++] = size;
    return LKS_OK;
}

static lks_status set_sizes(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    lks_verify_options *verify = field;
    char *list = lks_strdup(text);
    lks_status rc = LKS_OK;

    verify->n_sizes = 0;
    for (char *rest = list; rest && rc == LKS_OK;)
        rc = add_size(flag, strsep(&rest, ","), verify, err);
    free(list);
    return rc;
}

static lks_status set_rate(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    char *end;
    const double rate = strtod(text, &end);

    (void)flag;
    if (*end || !(rate > 0))
        return lks_fail(err, LKS_EINVAL, "'%.100s' is not a number above 0, or inf", text);
    *(double *)field = rate;
    return LKS_OK;
}

static lks_status add_field(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    (void)err;
    LKS_PUSH((lks_field_list *)field, (lks_field_setting){flag->name, text});
    return LKS_OK;
}

enum {
    GENERATE = 1 << LKS_GENERATE,
    CHAT = 1 << LKS_CHAT,
    SERVE = 1 << LKS_SERVE,
    VERIFY = 1 << LKS_VERIFY,
    BENCH = 1 << LKS_BENCH,
    DOCTOR = 1 << LKS_DOCTOR,
    WORKER = 1 << LKS_WORKER,
    MODELS = LKS_MODEL_COMMANDS,
    ALL = 1 << LKS_NO_COMMAND | MODELS | DOCTOR | 1 << LKS_KEYGEN | WORKER,
};

#define AT(member) offsetof(lks_arguments, member)

/* clang-format off */
#define NONE {0}
#define DEFAULT(value) {.text = (value)}
#define RULE(words) {.rule = (words)}
/* clang-format on */
#define QUOTE(number) #number
#define TEXT(macro) QUOTE(macro)
#define BY_DEVICE(cuda, cpu) RULE(TEXT(cuda) " on CUDA, " TEXT(cpu) " on the CPU")

/* Each of these is in two rows. */
#define SHUTDOWN_TIMEOUT DEFAULT("25")
#define HEARTBEAT_TIMEOUT DEFAULT("10")

/* The request fields, which the coordinator lists, follow this section. */
static const char input_section[] = "Input and output";

/* name, alias, value, setter, field, most, default, commands, section, help */
static const lks_flag table[] = {
    {"input", NULL, "FILE", lks_set_text, AT(generate.input), 0, NONE, GENERATE, input_section,
     "read requests as JSON lines; - is standard input"},
    {"output", NULL, "FILE", lks_set_text, AT(generate.output), 0, NONE, GENERATE, input_section,
     "write results as JSON lines; - is standard output"},
    {"overwrite", NULL, NULL, lks_set_switch, AT(generate.overwrite), 0, NONE, GENERATE,
     input_section, "replace an --output that already holds something"},
    {"resume", NULL, NULL, lks_set_switch, AT(generate.resume), 0, NONE, GENERATE, input_section,
     "go on with the --output of a run that was interrupted"},
    {"allow-mixed-fingerprints", NULL, NULL, lks_set_switch, AT(generate.allow_mixed_fingerprints),
     0, NONE, GENERATE, input_section, "let --resume keep the results of another model or release"},
    {"shutdown-timeout", NULL, "SECONDS", lks_set_number, AT(generate.shutdown_timeout), 0,
     SHUTDOWN_TIMEOUT, GENERATE, input_section,
     "for a batch's open requests to finish after SIGTERM"},
    {"chat", NULL, NULL, lks_set_switch, AT(generate.chat), 0, NONE, GENERATE, input_section,
     "put each text prompt through the chat template, as a user's message"},
    {"system-prompt", NULL, "TEXT", lks_set_text, AT(generate.system_prompt), 0, NONE,
     GENERATE | CHAT, input_section, "the chat's first message, from the system"},

    {"config", NULL, "FILE", lks_set_text, AT(config), 0, NONE, SERVE, "Server",
     "read options from this YAML file, in lines such as 'port: 8000'"},
    {"host", NULL, "HOST", lks_set_text, AT(serve.host), 0, DEFAULT("127.0.0.1"), SERVE, "Server",
     "where to listen for HTTP; 0.0.0.0 is everywhere"},
    {"port", NULL, "PORT", lks_set_number, AT(serve.port), UINT16_MAX, DEFAULT("8000"), SERVE,
     "Server", "the HTTP port; 0 takes a free one"},
    {"uds", NULL, "PATH", lks_set_text, AT(serve.uds), 0, NONE, SERVE, "Server",
     "serve HTTP on a Unix socket instead"},
    {"grpc", NULL, "ADDRESS", lks_set_text, AT(serve.grpc), 0, NONE, SERVE, "Server",
     "also serve gRPC, at HOST:PORT or unix:PATH"},
    {"scheduler", NULL, "builtin|external", set_external, AT(serve.external_scheduler), 0,
     DEFAULT("builtin"), SERVE, "Server", "external leaves the steps to a client of --grpc"},
    {"served-model-name", NULL, "NAME ...", lks_add_name, AT(serve.served_model_names), 0,
     RULE("MODEL"), SERVE, "Server", "what clients call the model"},
    {"api-key", NULL, "KEY ...", add_key, AT(serve.api_keys), 0, NONE, SERVE, "Server",
     "require one of these as a bearer token"},
    {"cors-origin", NULL, "ORIGIN ...", lks_add_name, AT(serve.allowed_origins), 0, NONE, SERVE,
     "Server", "let web pages from these origins call the API; * is any"},
    {"seed", NULL, "N", set_seed, AT(seed), 0, RULE("random"), SERVE, "Server",
     "derive from N the seeds of requests that give none"},
    {"enable-log-requests", NULL, NULL, lks_set_opposite, AT(serve.no_request_log), 0, NONE, SERVE,
     "Server", "do not log a line for each request"},
    {"return-tokens-as-token-ids", NULL, NULL, lks_set_switch, AT(serve.tokens_as_ids), 0, NONE,
     SERVE, "Server", "write tokens in log-probabilities as token_id:13"},
    {"enable-return-routed-experts", NULL, NULL, lks_set_switch, AT(serve.routed_experts), 0, NONE,
     SERVE, "Server",
     "put the experts that each token took in every completion that is not streamed"},
    {"enable-force-include-usage", NULL, NULL, lks_set_switch, AT(serve.force_include_usage), 0,
     NONE, SERVE, "Server", "put usage in every event of every stream"},

    {"enable-weight-updates", NULL, NULL, lks_set_switch, AT(options.weight_updates), 0, NONE,
     SERVE, "Training", "let a trainer pause the server, put it to sleep, and replace its weights"},
    {"weight-update-timeout", NULL, "SECONDS", lks_set_count, AT(options.trainer_timeout), 0,
     DEFAULT("120"), SERVE, "Training", "for a trainer to join, and for each broadcast or call"},
    {"weight-packing", NULL, "auto|split|whole", lks_set_choice, AT(serve.weight_packing), 0,
     DEFAULT("auto"), SERVE, "Training",
     "of a trainer's broadcasts: split from vLLM 0.35 on, and whole before"},

    {"max-body-bytes", NULL, "N", lks_set_count, AT(serve.max_body_bytes), 0, DEFAULT("16M"), SERVE,
     "Limits", "in one request"},
    {"max-total-body-bytes", NULL, "N", lks_set_count, AT(serve.max_total_body_bytes), 0,
     DEFAULT("1024M"), SERVE, "Limits", "in all open requests"},
    {"max-json-depth", NULL, "N", lks_set_count, AT(serve.max_json_depth), 1024, DEFAULT("64"),
     SERVE, "Limits", "of lists and objects in a request"},
    {"max-n", NULL, "N", lks_set_count, AT(serve.max_n), LKS_MAX_CHOICES, DEFAULT("128"), SERVE,
     "Limits", "choices for one prompt"},
    {"max-prompts", NULL, "N", lks_set_count, AT(serve.max_prompts), 0, DEFAULT("2048"), SERVE,
     "Limits", "in one request"},
    {"max-stop-strings", NULL, "N", lks_set_count, AT(serve.max_stop_strings), LKS_MAX_STOP_STRINGS,
     DEFAULT("64"), SERVE, "Limits", "in one request"},
    {"max-waiting", NULL, "N", lks_set_count, AT(serve.max_waiting), 0, DEFAULT("16384"), SERVE,
     "Limits", "sequences in the queue; further requests get a 429"},
    {"max-connections", NULL, "N", lks_set_count, AT(serve.max_connections), 0, DEFAULT("16384"),
     SERVE, "Limits", "over HTTP"},
    {"max-unsent-bytes", NULL, "N", lks_set_count, AT(serve.max_unsent_bytes), 0, DEFAULT("256M"),
     SERVE, "Limits", "held for one reply"},
    {"max-total-unsent-bytes", NULL, "N", lks_set_count, AT(serve.max_total_unsent_bytes), 0,
     DEFAULT("512M"), SERVE, "Limits", "held for all replies"},
    {"grpc-max-message-bytes", NULL, "N", lks_set_count, AT(serve.grpc_max_message_bytes), 0,
     DEFAULT("64M"), SERVE, "Limits", "in one gRPC message"},
    {"idle-timeout", NULL, "SECONDS", lks_set_count, AT(serve.idle_timeout), 0, DEFAULT("120"),
     SERVE, "Limits", "for a connection with no request"},
    {"read-timeout", NULL, "SECONDS", lks_set_count, AT(serve.read_timeout), 0, DEFAULT("60"),
     SERVE, "Limits", "for a whole request to arrive"},
    {"write-timeout", NULL, "SECONDS", lks_set_count, AT(serve.write_timeout), 0, DEFAULT("60"),
     SERVE, "Limits", "for a client that reads nothing"},
    {"shutdown-timeout", NULL, "SECONDS", lks_set_number, AT(serve.shutdown_timeout), 0,
     SHUTDOWN_TIMEOUT, SERVE, "Limits", "for open requests to finish after SIGTERM or Ctrl-C"},

    {"tensor-parallel-size", "tp", "N,N,...", set_sizes, AT(verify), LKS_MAX_RANKS,
     RULE("those that suit this machine"), VERIFY, "Checks", "the numbers of ranks to compare"},
    {"quick", NULL, NULL, lks_set_switch, AT(verify.quick), 0, NONE, VERIFY, "Checks",
     "keep to about 100 steps, for many ranks on one GPU; speculation is left out unless asked "
     "for"},
    {"enable-weight-updates", NULL, NULL, lks_set_switch, AT(options.weight_updates), 0, NONE,
     VERIFY, "Checks", "also put the workers to sleep, and have them read the weights again"},

    {"tensor-parallel-size", "tp", "N", lks_set_count, AT(options.tensor_parallel_size),
     LKS_MAX_RANKS, RULE("one for each GPU, 2 on the CPU"), DOCTOR, "Checks", "the ranks to try"},
    {"timeout", NULL, "SECONDS", lks_set_count, AT(doctor.timeout), 1 << 20, DEFAULT("60"), DOCTOR,
     "Checks", "for each check that could hang"},

    {"rows", NULL, "LIST", lks_set_text, AT(bench.rows), 0, NONE, BENCH, "Measurements",
     "the steps to time, such as decode:8x1024,prefill:512, or just decode"},
    {"workload", NULL, "FILE", lks_set_text, AT(bench.workload), 0, NONE, BENCH, "Measurements",
     "time a whole workload, a TSV file of prompt and output lengths"},
    {"breakdown", NULL, NULL, lks_set_switch, AT(bench.breakdown), 0, NONE, BENCH, "Measurements",
     "also show the time of each operation"},
    {"share-of-ranks", NULL, "N", lks_set_count, AT(options.share_of_ranks), LKS_MAX_RANKS, NONE,
     BENCH, "Measurements",
     "time one rank's share of N ranks' work, with no other rank to wait for"},
    {"output", NULL, "FILE", lks_set_text, AT(bench.output), 0, NONE, BENCH, "Measurements",
     "also write the figures as JSON"},
    {"overwrite", NULL, NULL, lks_set_switch, AT(bench.overwrite), 0, NONE, BENCH, "Measurements",
     "replace an --output that already holds something"},

    {"url", NULL, "URL", lks_set_text, AT(bench.url), 0, NONE, BENCH, LKS_REMOTE_SECTION,
     "send --workload or --dataset-path to this OpenAI server"},
    {"dataset-path", NULL, "FILE", lks_set_text, AT(bench.dataset_path), 0, NONE, BENCH,
     LKS_REMOTE_SECTION, "conversations in ShareGPT's JSON"},
    {"num-prompts", NULL, "N", lks_set_count, AT(bench.num_prompts), 1 << 20,
     RULE("all of a workload, 1000 conversations"), BENCH, LKS_REMOTE_SECTION, "send the first N"},
    {"request-rate", NULL, "R", set_rate, AT(bench.request_rate), 0, DEFAULT("inf"), BENCH,
     LKS_REMOTE_SECTION, "requests a second, at random times; inf is all at once"},
    {"max-concurrency", NULL, "N", lks_set_count, AT(bench.max_concurrency), 0, RULE("no limit"),
     BENCH, LKS_REMOTE_SECTION, "the most requests open at once"},
    {"seed", NULL, "N", lks_set_number, AT(bench.seed), 0, DEFAULT("0"), BENCH, LKS_REMOTE_SECTION,
     "for those times, and for a workload's tokens"},
    {"ignore-eos", NULL, NULL, lks_set_switch, AT(bench.ignore_eos), 0, NONE, BENCH,
     LKS_REMOTE_SECTION, "make each reply as long as the conversation's; a workload always does"},
    {"random-prefix-len", NULL, "N", lks_set_number, AT(bench.random_prefix_len), 0, DEFAULT("0"),
     BENCH, LKS_REMOTE_SECTION, "put the same N tokens before each prompt of a workload"},
    {"extra-body", NULL, "JSON", lks_set_text, AT(bench.extra_body), 0, NONE, BENCH,
     LKS_REMOTE_SECTION, "more fields for each request, such as n or temperature"},
    {"served-model-name", NULL, "NAME", lks_set_text, AT(bench.served_model_name), 0,
     RULE("the first that the server lists"), BENCH, LKS_REMOTE_SECTION, "the model to ask for"},
    {"api-key", NULL, "KEY", lks_set_text, AT(bench.api_key), 0, RULE("OPENAI_API_KEY"), BENCH,
     LKS_REMOTE_SECTION, "the server's key"},
    {"request-timeout", NULL, "SECONDS", lks_set_count, AT(bench.request_timeout), 1 << 20,
     DEFAULT("21600"), BENCH, LKS_REMOTE_SECTION, "a request that takes longer fails"},

    {"coordinator", NULL, "ADDRESS", lks_set_text, AT(launch.coordinator), 0, NONE, WORKER,
     "Connection", "where the coordinator listens, as HOST:PORT"},
    {"worker-key-file", NULL, "FILE", lks_set_text, AT(launch.key_file), 0, NONE, WORKER,
     "Connection", "the coordinator's key"},
    {"heartbeat-timeout", NULL, "SECONDS", lks_set_count, AT(launch.heartbeat_timeout), 3600,
     HEARTBEAT_TIMEOUT, WORKER, "Connection", "exit when the coordinator is silent for this long"},
    {"worker-start-timeout", NULL, "SECONDS", lks_set_count, AT(launch.start_timeout), 1 << 20,
     RULE("none, and " TEXT(LKS_START_TIMEOUT)), WORKER, "Connection",
     "for the coordinator to listen, and then the ranks to join"},
    {"group", NULL, "N", lks_set_count, AT(launch.ticket), 0, NONE, WORKER, "Connection",
     "set by a coordinator that starts its own workers"},
    {"model", NULL, "FOLDER", lks_set_text, AT(launch.model_dir), 0,
     RULE("at the coordinator's path"), WORKER, "Model", "the model on this host"},
    {"draft-model", NULL, "FOLDER", lks_set_text, AT(launch.draft_dir), 0,
     RULE("at the coordinator's path"), WORKER, "Model", "the draft model on this host"},

    {"model", NULL, "MODEL", lks_set_text, AT(options.model), 0, NONE, MODELS, "Model",
     "another way to give MODEL"},
    {"revision", NULL, "REVISION", lks_set_text, AT(options.revision), 0, DEFAULT("main"), MODELS,
     "Model", "a branch, tag or commit on the hub"},
    {"tokenizer", NULL, "MODEL", lks_set_text, AT(options.tokenizer), 0, RULE("the model's"),
     MODELS, "Model", "take the tokenizer and the chat template from this folder or hub name"},
    {"tokenizer-revision", NULL, "REVISION", lks_set_text, AT(options.tokenizer_revision), 0, NONE,
     MODELS, "Model", "its branch, tag or commit on the hub"},
    {"hf-overrides", NULL, "JSON", lks_set_text, AT(options.hf_overrides), 0, NONE, MODELS, "Model",
     "fields that replace those of config.json"},
    {"generation-config", NULL, "SOURCE", lks_set_text, AT(options.generation_config), 0,
     DEFAULT("auto"), MODELS, "Model",
     "where the sampling defaults come from: auto for the model, vllm for none, or a folder with a "
     "generation_config.json"},
    {"override-generation-config", NULL, "JSON", lks_set_text, AT(options.generation_overrides), 0,
     NONE, MODELS, "Model", "fields that replace those of generation_config.json"},
    {"download-dir", NULL, "FOLDER", lks_set_text, AT(options.download_dir), 0,
     RULE("the Hugging Face cache"), MODELS, "Model", "where downloads go"},
    {"dtype", NULL, "auto|bfloat16|float16|float32|half|float", lks_set_choice, AT(options.dtype),
     0, DEFAULT("auto"), MODELS, "Model",
     "the type of activations; auto is float32 on the CPU, and on CUDA the "
     "checkpoint's, with bfloat16 for float32"},
    {"quantization", "q", "METHOD", set_quantization, AT(options.quantization), 0,
     RULE("the checkpoint's"), MODELS, "Model",
     "fp8 quantises a dense model's weights as they load; a quantised checkpoint needs no flag"},
    {"activation-dtype", NULL, "auto|fp8|model", lks_set_choice, AT(options.activation_dtype), 0,
     DEFAULT("auto"), MODELS, "Model",
     "what FP8 weights are multiplied by; auto is fp8 on Hopper if the checkpoint calls for it, "
     "and model is --dtype"},
    {"kv-cache-dtype", NULL, "auto|fp8|fp8_e4m3|fp8_per_token_head|bfloat16|float16",
     lks_set_choice, AT(options.kv_cache_dtype), 0, DEFAULT("auto"), MODELS, "Model",
     "auto is --dtype; fp8 holds about twice the tokens, with the checkpoint's scales if it has "
     "any; fp8_per_token_head ignores those"},
    {"load-format", NULL, "auto|safetensors|dummy", set_dummy, AT(options.dummy_weights), 0,
     DEFAULT("auto"), MODELS, "Model", "dummy makes up the weights, for timing"},
    {"ignore-adapter", NULL, NULL, lks_set_switch, AT(options.ignore_adapter), 0, NONE, MODELS,
     "Model", "run the weights as they are, though a PEFT adapter lies beside them"},
    {"skip-tokenizer-init", NULL, NULL, lks_set_switch, AT(options.skip_tokenizer_init), 0, NONE,
     MODELS, "Model", "load no tokenizer: token ids in, token ids out"},
    {"chat-template", NULL, "FILE", lks_set_text, AT(options.chat_template), 0, RULE("the model's"),
     GENERATE | CHAT | SERVE, "Model", "a Jinja template, or its text, in place of the model's"},
    {"chat-template-date", NULL, "YYYY-MM-DD", lks_set_text, AT(options.chat_template_date), 0,
     RULE("today, or the day that a batch starts"), GENERATE | CHAT | SERVE, "Model",
     "the date that the chat template sees"},
    {"default-chat-template-kwargs", NULL, "JSON", lks_set_text, AT(options.chat_template_kwargs),
     0, NONE, GENERATE | CHAT | SERVE, "Model",
     "variables for the chat template, which a request's chat_template_kwargs override"},
    {"tool-call-parser", NULL, "NAME", lks_set_text, AT(options.tool_call_parser), 0,
     RULE("by the chat template"), MODELS, "Model",
     "the format of the model's tool calls: hermes, qwen3_xml, llama3_json, mistral, gemma4, "
     "openai or none"},
    {"reasoning-parser", NULL, "NAME", lks_set_text, AT(options.reasoning_parser), 0,
     RULE("by the chat template"), MODELS, "Model",
     "the format of its reasoning: qwen3, deepseek_r1, mistral, gemma4, openai_gptoss, or none to "
     "leave it in the content"},
    {"tool-strict-level", NULL, "auto|function|parameter", lks_set_choice,
     AT(options.tool_strict_level), 0, DEFAULT("auto"), MODELS, "Model",
     "what a grammar holds of every tool call: only what its request asks, its name and syntax, "
     "or its schema too"},
    {"exclude-tools-when-tool-choice-none", NULL, NULL, lks_set_switch,
     AT(options.hide_unusable_tools), 0, NONE, MODELS, "Model",
     "keep a request's tools out of its prompt if it may call none"},
    {"logprobs-mode", NULL, "raw_logprobs|processed_logprobs", set_processed,
     AT(options.processed_logprobs), 0, DEFAULT("raw_logprobs"), GENERATE | SERVE, "Model",
     "report the model's distribution, or the one that was sampled from, after penalties, "
     "temperature and filters"},
    {"max-logprobs", NULL, "N", lks_set_number, AT(options.max_logprobs), LKS_MAX_TOP_LOGPROBS,
     DEFAULT("20"), MODELS, "Model",
     "the most alternatives that a request may ask for at one position; 20 are always allowed"},
    {"max-model-len", NULL, "N", set_context, AT(options.max_model_len), LKS_MAX_CONTEXT,
     DEFAULT("auto"), MODELS, "Model",
     "the most tokens in a prompt and its output together; auto is the model's, or as many as the "
     "cache holds"},

    {"tensor-parallel-size", "tp", "N", lks_set_count, AT(options.tensor_parallel_size),
     LKS_MAX_RANKS, DEFAULT("1"), GENERATE | CHAT | SERVE | BENCH, "Devices",
     "split the model over N ranks"},
    {"device", NULL, "auto|cpu|cuda", lks_set_choice, AT(device), 0, DEFAULT("auto"),
     MODELS | DOCTOR, "Devices", "auto is CUDA if a GPU is visible, else the CPU"},
    {"threads", NULL, "N", lks_set_count, AT(options.threads), 1024,
     RULE("an equal share of the cores"), MODELS, "Devices", "CPU threads for each rank"},
    {"gpu-memory-utilization", NULL, "FRACTION", lks_set_fraction,
     AT(options.gpu_memory_utilization), 0, DEFAULT("0.9"), MODELS, "Devices",
     "the share of each GPU's memory to use"},
    {"share-gpu", NULL, NULL, lks_set_switch, AT(options.share_gpu), 0, NONE, MODELS | DOCTOR,
     "Devices", "put every rank on one GPU; slow, and meant for tests"},
    {"disable-custom-all-reduce", NULL, NULL, lks_set_switch, AT(options.disable_custom_all_reduce),
     0, NONE, MODELS | DOCTOR, "Devices",
     "reduce by NCCL alone, not over peer memory; the bits are the same"},
    {"enforce-eager", NULL, NULL, lks_set_switch, AT(options.enforce_eager), 0, NONE, MODELS,
     "Devices", "use no CUDA graphs"},
    {"portable-kernels", NULL, NULL, lks_set_switch, AT(options.portable_kernels), 0, NONE, MODELS,
     "Devices", "use no AVX2 or Hopper kernels; the bits are the same"},

    {"hostfile", NULL, "FILE", lks_set_text, AT(launch.hostfile), 0, NONE, MODELS, "Workers",
     "start the workers on these hosts: lines such as 'node1 slots=4'"},
    {"mpirun-args", NULL, "ARGS", lks_set_text, AT(launch.mpirun_args), 0, NONE, MODELS, "Workers",
     "further options for mpirun, in one pair of quotes"},
    {"workers", NULL, "spawn|external", set_external, AT(launch.external), 0, DEFAULT("spawn"),
     MODELS & ~VERIFY, "Workers", "external waits for workers that you start with mpirun"},
    {"coordinator", NULL, "HOST:PORT", lks_set_text, AT(launch.coordinator), 0,
     RULE("a free port on every interface"), MODELS, "Workers",
     "where to listen for workers on other hosts"},
    {"worker-key-file", NULL, "FILE", lks_set_text, AT(launch.key_file), 0, NONE, MODELS, "Workers",
     "reach the workers over TCP, with this key from 'lockstep keygen'"},
    {"heartbeat-timeout", NULL, "SECONDS", lks_set_count, AT(launch.heartbeat_timeout), 3600,
     HEARTBEAT_TIMEOUT, MODELS | DOCTOR, "Workers",
     "a worker that is frozen or cut off for this long is lost"},
    {"worker-start-timeout", NULL, "SECONDS", lks_set_count, AT(launch.start_timeout), 1 << 20,
     RULE(TEXT(LKS_START_TIMEOUT) ", and none for external ones"), MODELS, "Workers",
     "for every worker to connect"},

    {"max-num-seqs", NULL, "N", lks_set_count, AT(options.max_num_seqs), LKS_MAX_SEQUENCES,
     BY_DEVICE(LKS_CUDA_SEQS, LKS_CPU_SEQS), MODELS, "Scheduling",
     "the most sequences that run at once"},
    {"max-num-batched-tokens", NULL, "N", lks_set_count, AT(options.max_num_batched_tokens),
     LKS_MAX_STEP_TOKENS, BY_DEVICE(LKS_CUDA_STEP_TOKENS, LKS_CPU_STEP_TOKENS), MODELS,
     "Scheduling", "the most tokens in one step"},
    {"block-size", NULL, "N", lks_set_count, AT(options.block_size), LKS_MAX_PAGE_SIZE,
     DEFAULT("16"), MODELS, "Scheduling", "tokens in a page of the KV cache, a power of two"},
    {"num-gpu-blocks-override", NULL, "N", lks_set_count, AT(options.num_gpu_blocks_override), 0,
     RULE("by free memory"), MODELS, "Scheduling", "pages in the KV cache, on the CPU too"},
    {"enable-prefix-caching", NULL, NULL, lks_set_opposite, AT(options.no_prefix_caching), 0, NONE,
     MODELS, "Scheduling", "do not reuse the pages of earlier prompts"},

    {"draft-model", NULL, "MODEL", lks_set_text, AT(options.draft_model), 0, NONE, MODELS,
     "Speculation", "a small model with the same vocabulary guesses the next tokens"},
    {"draft-revision", NULL, "REVISION", lks_set_text, AT(options.draft_revision), 0,
     DEFAULT("main"), MODELS, "Speculation", "its branch, tag or commit on the hub"},
    {"draft-quantization", NULL, "METHOD", set_quantization, AT(options.draft_quantization), 0,
     RULE("the checkpoint's"), MODELS, "Speculation", "--quantization for the draft model"},
    {"ngram", NULL, NULL, lks_set_switch, AT(options.ngram), 0, NONE, MODELS, "Speculation",
     "guess them from the sequence's own earlier tokens instead"},
    {"num-speculative-tokens", NULL, "N", lks_set_count, AT(options.num_speculative_tokens),
     LKS_MAX_DRAFTS, DEFAULT("4"), MODELS & ~VERIFY, "Speculation", "the most guesses in a step"},
    {"num-speculative-tokens", NULL, "N", lks_set_count, AT(options.num_speculative_tokens),
     LKS_MAX_DRAFTS, DEFAULT("8"), VERIFY, "Speculation", "the most guesses in a step"},
    {"accept", NULL, "match|rejection", lks_set_choice, AT(options.accept), 0, DEFAULT("match"),
     MODELS & ~VERIFY, "Speculation",
     "match keeps the output's bits; rejection keeps only its distribution, and accepts a little "
     "more"},
    {"accept", NULL, "match|rejection", lks_set_choice, AT(options.accept), 0, RULE("both"), VERIFY,
     "Speculation",
     "match keeps the output's bits; rejection keeps only its distribution, and accepts a little "
     "more"},
    {"fixed-speculation", NULL, NULL, lks_set_switch, AT(options.fixed_speculation), 0, NONE,
     MODELS, "Speculation", "make every guess, even while that is slower than making none"},
    {"speculative-config", "sc", "JSON", lks_set_speculative_config, 0, 0, NONE, MODELS,
     "Speculation", "the same in vLLM's form, with the method ngram or draft_model"},

    /* A restart would hide from the other commands what they are there to find. */
    {"max-restarts", NULL, "N", lks_set_number, AT(options.max_restarts), 0, DEFAULT("10"),
     GENERATE | CHAT | SERVE, "Faults", "restart failed workers at most N times in 10 minutes"},
    {"step-timeout", NULL, "SECONDS", lks_set_count, AT(options.step_timeout), 0,
     BY_DEVICE(LKS_CUDA_STEP_TIMEOUT, LKS_CPU_STEP_TIMEOUT), MODELS, "Faults",
     "a step that takes longer is a fault"},
    {"startup-timeout", NULL, "SECONDS", lks_set_count, AT(options.startup_timeout), 0,
     RULE(TEXT(LKS_CONNECT_TIMEOUT) " to connect, " TEXT(LKS_LOAD_TIMEOUT) " to load"), MODELS,
     "Faults", "the same for each stage of the workers' start"},

    {"log-level", NULL, "debug|info|warning|error", set_log_level, AT(log_level), 0,
     DEFAULT("info"), MODELS | DOCTOR | WORKER, "General", "what to report on standard error"},
    {"help", "h", NULL, lks_set_switch, AT(help), 0, NONE, ALL, "General", "show this help"},
    {"version", "V", NULL, lks_set_switch, AT(version), 0, NONE, ALL, "General",
     "show the version and the build"},
};

/* A chat shows one answer's text, and nothing else. */
static bool suits_chat(const char *field)
{
    static const char *const unsuited[] = {"n",
                                           "echo",
                                           "logprobs",
                                           "prompt_logprobs",
                                           "priority",
                                           "cache_salt",
                                           "add_generation_prompt",
                                           "continue_final_message",
                                           "tools",
                                           "tool_choice",
                                           "parallel_tool_calls"};

    for (size_t i = 0; i < LKS_COUNT(unsuited); i++) {
        if (strcmp(field, unsuited[i]) == 0)
            return false;
    }
    return true;
}

static void add_request_flags(lks_command command, lks_flag_list *flags)
{
    const char *section = command == LKS_CHAT ? "Request (for each answer)"
                                              : "Request (with --input, the default for each line)";
    lks_request_flag field;

    for (size_t i = 0; lks_request_flag_at(i, &field); i++) {
        if (command == LKS_CHAT && strcmp(field.name, "max_tokens") == 0)
            field.help = "most tokens to generate (default: to the context's end)";
        if (command != LKS_CHAT || suits_chat(field.name))
            LKS_PUSH(flags, (lks_flag){field.name, NULL, field.value, add_field, AT(fields), 0,
                                       NONE, 1U << command, section, field.help});
    }
}

lks_flag_list lks_command_flags(lks_command command)
{
    lks_flag_list flags = {0};

    for (size_t i = 0; i < LKS_COUNT(table); i++) {
        if (!(table[i].commands & 1U << command))
            continue;
        LKS_PUSH(&flags, table[i]);
        if (table[i].section == input_section && table[i + 1].section != input_section)
            add_request_flags(command, &flags);
    }
    return flags;
}

lks_arguments lks_command_defaults(lks_command command)
{
    lks_arguments arguments = {.command = command};
    lks_error err;

    for (const lks_flag *flag = table; flag < table + LKS_COUNT(table); flag++) {
        if (!flag->preset.text || !(flag->commands & 1U << command))
            continue;

        const lks_status rc =
            flag->set(flag, flag->preset.text, (char *)&arguments + flag->offset, &err);

        assert(rc == LKS_OK);
        (void)rc;
    }
    return arguments;
}
