#include "coordinator/runtime/model_files.h"

#include <inttypes.h>
#include <string.h>

#include "base/log.h"
#include "model/generation.h"
#include "model/hub.h"
#include "model/quant/choice.h"
#include "model/quant/kv_cache.h"

enum { DEFAULT_CONTEXT = 2048 };

static bool dtype_is_auto(const lks_options *options)
{
    return strcmp(options->dtype, "auto") == 0;
}

static lks_status parse_dtype(const char *name, bool cuda, lks_dtype *out, lks_error *err)
{
    if (!lks_dtype_parse(name, out))
        return lks_fail(err, LKS_EINVAL,
                        "--dtype must be auto, bfloat16, float16 or float32, not '%s'", name);
    if (cuda && *out == LKS_F32)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "--dtype float32 runs on the CPU only: use bfloat16 or float16, or pass "
                        "--device cpu");
    return LKS_OK;
}

static lks_dtype default_dtype(const lks_config *config, lks_dtype stored, bool cuda)
{
    if (!cuda)
        return LKS_F32;
    return stored == LKS_F32 || lks_config_overflows_float16(config) ? LKS_BF16 : stored;
}

static lks_status parse_date(const char *text, struct tm *out, lks_error *err)
{
    const char *end = strptime(text, "%Y-%m-%d", out);
    const int day = out->tm_mday;

    /* This fills in the day of the week, and moves a 31st of June on to July. */
    timegm(out);
    if (!end || *end || out->tm_mday != day || out->tm_year < 1000 - 1900)
        return lks_fail(err, LKS_EINVAL,
                        "--chat-template-date must be a date such as 2025-01-31, not '%.40s'",
                        text);
    return LKS_OK;
}

/* The caller owns *out, which is NULL without the flag. */
static lks_status parse_kwargs(const lks_options *options, json_t **out, lks_error *err)
{
    const char *text = options->chat_template_kwargs;
    json_error_t error;

    *out = text ? json_loads(text, JSON_DECODE_ANY | JSON_REJECT_DUPLICATES, &error) : NULL;
    if (text && !*out)
        return lks_fail(err, LKS_EINVAL,
                        "--default-chat-template-kwargs must be JSON such as "
                        "'{\"enable_thinking\": false}': %s",
                        error.text);
    return LKS_OK;
}

static lks_status check_object(const char *flag, const char *text, lks_error *err)
{
    json_error_t error;
    json_t *value = text ? json_loads(text, JSON_REJECT_DUPLICATES, &error) : json_object();
    const bool is_object = json_is_object(value);
    const char *why = value ? "this is a list" : error.text;

    json_decref(value);
    return is_object ? LKS_OK
                     : lks_fail(err, LKS_EINVAL, "%s must be a JSON object: %s", flag, why);
}

lks_status lks_model_files_check(const lks_options *options, lks_error *err)
{
    const char *date = options->chat_template_date;
    json_t *kwargs;

    LKS_TRY(check_object("--hf-overrides", options->hf_overrides, err));
    LKS_TRY(check_object("--override-generation-config", options->generation_overrides, err));
    LKS_TRY(lks_reply_format_choose(lks_text_of(""), options->reasoning_parser,
                                    options->tool_call_parser, &(lks_reply_format){0}, err));
    LKS_TRY(parse_kwargs(options, &kwargs, err));
    json_decref(kwargs);
    return date ? parse_date(date, &(struct tm){0}, err) : LKS_OK;
}

static lks_status set_chat_defaults(const lks_options *options, lks_chat *chat, lks_error *err)
{
    json_t *kwargs;

    LKS_TRY(parse_kwargs(options, &kwargs, err));

    const lks_status rc = lks_chat_set_defaults(chat, kwargs, err);

    json_decref(kwargs);
    return rc;
}

static lks_status load_tool_chat(const lks_options *options, lks_model_files *model, lks_error *err)
{
    lks_error why;

    if (options->chat_template)
        return LKS_OK;
    if (lks_chat_load_for_tools(model->tokenizer_dir, &model->tool_chat, &why) == LKS_OK)
        return set_chat_defaults(options, model->tool_chat, err);
    if (why.status != LKS_ENOTFOUND)
        lks_warn("the template named tool_use cannot be used: %s", why.message);
    return LKS_OK;
}

static lks_status choose_reply_format(const lks_options *options, lks_model_files *model,
                                      lks_error *err)
{
    const char *level = options->tool_strict_level ? options->tool_strict_level : "auto";
    lks_text template;

    template.data = lks_chat_source(lks_model_files_chat(model, true), &template.size);
    model->tool_strict_level = strcmp(level, "function") == 0    ? LKS_STRICT_FUNCTION
                               : strcmp(level, "parameter") == 0 ? LKS_STRICT_PARAMETER
                                                                 : LKS_STRICT_AUTO;
    model->hide_unusable_tools = options->hide_unusable_tools;
    return lks_reply_format_choose(template, options->reasoning_parser, options->tool_call_parser,
                                   &model->reply_format, err);
}

/* A model's own template may be missing or broken, as only a chat needs it. */
static lks_status load_chat(const lks_options *options, lks_model_files *model, lks_error *err)
{
    if (options->skip_tokenizer_init) {
        lks_error_set(&model->chat_error, LKS_EINVAL,
                      "a chat needs the tokenizer, which --skip-tokenizer-init leaves out");
    } else {
        lks_chat_load(model->tokenizer_dir, options->chat_template, &model->chat,
                      &model->chat_error);
    }
    if (model->chat && !lks_chat_has_field(model->chat, "messages")) {
        lks_chat_destroy(model->chat);
        model->chat = NULL;
        lks_error_set(&model->chat_error, LKS_EINVAL,
                      "the chat template never reads the variable messages, so no chat would reach "
                      "the model; it must be Jinja, such as {%% for message in messages %%}...");
    }
    if (model->chat) {
        LKS_TRY(load_tool_chat(options, model, err));
        LKS_TRY(choose_reply_format(options, model, err));
        return set_chat_defaults(options, model->chat, err);
    }
    if (!options->chat_template)
        return LKS_OK;
    *err = model->chat_error;
    return err->status;
}

lks_status lks_model_files_find_tokenizer(const lks_options *options, char **dir, lks_error *err)
{
    const char *name = options->tokenizer ? options->tokenizer : options->model;
    lks_hub_options hub = {.revision = options->tokenizer_revision,
                           .cache_dir = options->download_dir,
                           .only_tokenizer = true};

    if (!hub.revision && strcmp(name, options->model) == 0)
        hub.revision = options->revision;
    return lks_hub_resolve(name, &hub, dir, err) == LKS_OK ? LKS_OK
                                                           : lks_error_wrap(err, "--tokenizer");
}

static lks_status find_folders(const lks_options *options, lks_model_files *model, lks_error *err)
{
    const bool skipped = options->skip_tokenizer_init;
    const bool apart = !skipped && (options->tokenizer || options->tokenizer_revision);
    const lks_hub_options hub = {.revision = options->revision,
                                 .cache_dir = options->download_dir,
                                 .skip_weights = options->dummy_weights,
                                 .skip_tokenizer = skipped || apart,
                                 .refuse_adapter =
                                     !options->ignore_adapter && !options->dummy_weights,
                                 .overrides = options->hf_overrides,
                                 .quantization = options->quantization};

    if (apart) /* First, so that a slip in its name shows before the weights are downloaded. */
        LKS_TRY(lks_model_files_find_tokenizer(options, &model->tokenizer_dir, err));
    LKS_TRY(lks_hub_resolve(options->model, &hub, &model->dir, err));
    if (hub.refuse_adapter)
        LKS_TRY(lks_refuse_adapter(model->dir, err));
    if (!hub.skip_tokenizer)
        model->tokenizer_dir = lks_strdup(model->dir);
    return LKS_OK;
}

static lks_status load_configs(const lks_options *options, lks_model_files *model, lks_error *err)
{
    lks_config *config = &model->config;

    LKS_TRY(lks_config_load_with(model->dir, options->hf_overrides, config, err));
    LKS_TRY(lks_quantization_choose(config, options->quantization, err));
    lks_kv_cache_choose(config, options->kv_cache_dtype);
    lks_config_warn(model->dir, config);
    if (!options->max_model_len && lks_model_files_context(model) < config->max_positions)
        lks_info("the context is %d tokens; --max-model-len can raise it to %d, but then short "
                 "sequences too get longrope's table for long ones",
                 lks_model_files_context(model), config->max_positions);
    return lks_generation_load(model->dir, options->generation_config,
                               options->generation_overrides, config, err);
}

lks_status lks_model_files_open(const lks_options *options, const lks_launcher *launcher,
                                lks_model_files *out, lks_error *err)
{
    const bool cuda = launcher->cuda;
    const lks_config *config = &out->config;
    lks_checkpoint *checkpoint = NULL;

    *out = (lks_model_files){.tokenizer_pending = !options->skip_tokenizer_init};
    if (cuda && options->tensor_parallel_size > launcher->max_ranks)
        return lks_fail(err, LKS_EINVAL,
                        "%d ranks need %d GPUs, but %d can be seen: lower --tp, or pass "
                        "--share-gpu to test all ranks on one GPU",
                        options->tensor_parallel_size, options->tensor_parallel_size,
                        launcher->max_ranks);
    if (!dtype_is_auto(options))
        LKS_TRY(parse_dtype(options->dtype, cuda, &out->dtype, err));
    if (options->chat_template_date)
        LKS_TRY(lks_model_files_set_date(out, options->chat_template_date, err));
    LKS_TRY(find_folders(options, out, err));
    LKS_TRY(load_configs(options, out, err));
    if (!dtype_is_auto(options) && out->dtype == LKS_F16 && lks_config_overflows_float16(config))
        return lks_fail(err, LKS_EUNSUPPORTED, "%s overflows in float16; use --dtype bfloat16",
                        config->architecture);

    /* Here, before anything lowers it: neither free memory nor a draft may choose the maths. */
    const int32_t context =
        options->max_model_len ? options->max_model_len : lks_model_files_context(out);

    lks_config_fit_rope(&out->config, context);
    lks_config_group_layers(&out->config, options->tensor_parallel_size);
    if (!options->dummy_weights)
        LKS_TRY(lks_checkpoint_open(out->dir, &out->config, &checkpoint, err));
    if (dtype_is_auto(options))
        out->dtype = default_dtype(config, lks_checkpoint_dtype(config, checkpoint), cuda);
    lks_quantization_log("model", config, checkpoint);
    out->identity = lks_identity_start(config, checkpoint);
    LKS_TRY(lks_kv_cache_check_dtype(options->kv_cache_dtype, out->dtype, err));

    out->schema_defaults.compact = options->compact_json;
    out->schema_defaults.closed = options->closed_objects;
    out->processed_logprobs = options->processed_logprobs;
    out->max_logprobs = LKS_MAX(options->max_logprobs, LKS_DEFAULT_TOP_LOGPROBS);
    out->vocab = config->vocab;
    out->n_eos = config->n_eos;
    memcpy(out->eos, config->eos_ids, sizeof config->eos_ids);
    out->speculation = lks_speculation_choose(options);
    LKS_TRY(lks_draft_open(options, context, &out->draft, err));
    if (!out->tokenizer_pending)
        LKS_TRY(lks_draft_check_vocab(&out->draft, NULL, out->vocab, err));
    return load_chat(options, out, err);
}

static void add_eos(lks_model_files *model, int32_t token)
{
    if (token >= 0 && !lks_model_files_is_eos(model, token))
        model->eos[model->n_eos++] = token;
}

/* The one token that has this text, or -1. */
static int32_t find_token(const lks_model_files *model, const char *text)
{
    lks_token_list ids = {0};
    lks_error ignored;
    int32_t token = -1;

    if (lks_tokenizer_encode(model->tokenizer, text, strlen(text), false, &ids, &ignored) ==
            LKS_OK &&
        ids.count == 1 && ids.items[0] < model->vocab)
        token = ids.items[0];
    free(ids.items);
    return token;
}

static lks_status load_tokenizer(lks_model_files *model, lks_error *err)
{
    const lks_status rc = lks_tokenizer_load(model->tokenizer_dir, &model->tokenizer, err);

    if (rc == LKS_ENOTFOUND && model->tokenizer_optional)
        return LKS_OK;
    if (rc != LKS_OK)
        return rc;

    const lks_call_format *calls = model->reply_format.calls;

    model->vocab = LKS_MIN(model->vocab, lks_tokenizer_size(model->tokenizer));
    add_eos(model, lks_tokenizer_eos(model->tokenizer));
    for (size_t i = 0; calls && i < LKS_COUNT(calls->stops) && calls->stops[i]; i++)
        add_eos(model, find_token(model, calls->stops[i]));
    model->grammars =
        lks_grammar_compiler_create(model->tokenizer, model->vocab, model->eos, model->n_eos);
    return LKS_OK;
}

lks_status lks_model_files_load_tokenizer(lks_model_files *model, lks_error *err)
{
    if (!model->tokenizer_pending)
        return LKS_OK;
    model->tokenizer_pending = false;
    LKS_TRY(load_tokenizer(model, err));
    return lks_draft_check_vocab(&model->draft, model->tokenizer, model->vocab, err);
}

void lks_model_files_describe(const lks_model_files *model, lks_buf *facts)
{
    lks_buf_printf(facts, " in %s\n", lks_dtype_name(model->dtype));
    lks_generation_describe(&model->config, facts);
    lks_buf_printf(facts, "grammars by %s, compact %d, closed %d\n", lks_grammar_engine_id,
                   model->schema_defaults.compact, model->schema_defaults.closed);
    lks_buf_printf(facts, "processed %d\n", model->processed_logprobs);
    for (int32_t i = 0; i < model->n_eos; i++)
        lks_buf_printf(facts, "eos %d\n", model->eos[i]);
    if (model->tokenizer)
        lks_buf_printf(facts, "tokenizer %" PRIx64 "\n", lks_tokenizer_identity(model->tokenizer));
    if (model->chat)
        lks_buf_printf(facts, "chat %" PRIx64 "\n", lks_chat_identity(model->chat));
    if (model->tool_chat)
        lks_buf_printf(facts, "tool chat %" PRIx64 "\n", lks_chat_identity(model->tool_chat));
    if (model->reply_format.reasoning)
        lks_buf_printf(facts, "reasoning after %s\n", model->reply_format.reasoning->open);
    if (model->reply_format.calls)
        lks_buf_printf(facts, "calls after %s%s, strict %d\n", model->reply_format.calls->marker,
                       model->reply_format.calls->before_name, model->tool_strict_level);
    if (model->hide_unusable_tools)
        lks_buf_puts(facts, "unusable tools hidden\n");
    if (model->speculation.rejection)
        lks_buf_printf(facts, "rejection of %d drafts by %" PRIx64 "\n", model->speculation.tokens,
                       model->draft.dir ? lks_identity_get(model->draft.identity) : 0);
}

struct tm lks_model_files_date(const lks_model_files *model)
{
    const time_t seconds = time(NULL);
    struct tm now;

    if (model->chat_date.tm_mday || !localtime_r(&seconds, &now))
        return model->chat_date;

    struct tm today = {.tm_year = now.tm_year, .tm_mon = now.tm_mon, .tm_mday = now.tm_mday};

    timegm(&today);
    return today;
}

lks_status lks_model_files_set_date(lks_model_files *model, const char *date, lks_error *err)
{
    struct tm parsed = {0};

    LKS_TRY(parse_date(date, &parsed, err));
    model->chat_date = parsed;
    return LKS_OK;
}

void lks_model_files_pin_date(lks_model_files *model)
{
    model->chat_date = lks_model_files_date(model);
}

int32_t lks_model_files_context(const lks_model_files *model)
{
    const lks_config *c = &model->config;
    int32_t most = c->max_positions ? c->max_positions : DEFAULT_CONTEXT;

    /* Only up to there does one table give what transformers does, for every sequence. */
    for (int i = 0; i < c->n_ropes; i++) {
        if (c->ropes[i].type == LKS_ROPE_LONGROPE)
            most = LKS_MIN(most, (int32_t)c->ropes[i].original_positions);
    }
    return most;
}

bool lks_model_files_is_eos(const lks_model_files *model, int32_t token)
{
    for (int32_t i = 0; i < model->n_eos; i++)
        if (model->eos[i] == token)
            return true;
    return false;
}

void lks_model_files_close(lks_model_files *model)
{
    lks_draft_close(&model->draft);
    lks_identity_destroy(model->identity);
    lks_chat_destroy(model->chat);
    lks_chat_destroy(model->tool_chat);
    lks_grammar_compiler_destroy(model->grammars);
    lks_tokenizer_destroy(model->tokenizer);
    free(model->tokenizer_dir);
    free(model->dir);
    *model = (lks_model_files){0};
}
