#include "cli/flags/vllm/vllm.h"

#include <jansson.h>
#include <string.h>

#include "base/bounds.h"
#include "cli/flags/vllm/table.h"

static lks_status note_idle(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    lks_word_list *idle = &((lks_arguments *)field)->idle_flags;

    (void)text, (void)err;
    if (idle->count == 0 || idle->items[idle->count - 1] != flag->name)
        LKS_PUSH(idle, flag->name);
    return LKS_OK;
}

static lks_status check_limited(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    const lks_limited_flag *row = lks_vllm_limited_flags;

    while (strcmp(row->name, flag->name) != 0)
        row++;
    /* vLLM reads the first two as "not given". */
    if (!*text || strcmp(text, "None") == 0 || lks_is_choice(row->accepted, text))
        return note_idle(flag, text, field, err);
    if (flag->value && *row->accepted)
        return lks_fail(err, LKS_EUNSUPPORTED, "'%.100s' is not supported; %s", text, row->instead);
    return lks_fail(err, LKS_EUNSUPPORTED, "not supported; %s", row->instead);
}

static lks_status set_origins(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    lks_arguments *arguments = field;
    json_t *list = json_loads(text, 0, NULL);
    bool valid = json_is_array(list);
    lks_status rc = LKS_OK;

    arguments->serve.allowed_origins.count = 0;
    for (size_t i = 0; i < json_array_size(list) && valid && rc == LKS_OK; i++) {
        const char *origin = json_string_value(json_array_get(list, i));

        valid = origin != NULL;
        if (valid)
            rc = lks_add_name(flag, lks_words_keep(&arguments->kept, lks_strdup(origin)),
                              &arguments->serve.allowed_origins, err);
    }
    json_decref(list);
    return valid ? rc : lks_fail(err, LKS_EINVAL, "'%.100s' is not a JSON list of strings", text);
}

/* "true", which is also what the bare flag gives, asks for the saved login: the default. */
static lks_status set_token(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    return lks_is_choice("true|True|None", text) ? LKS_OK : lks_set_text(flag, text, field, err);
}

#define AT(member) offsetof(lks_arguments, member)

enum { SERVE = 1 << LKS_SERVE, MODELS = LKS_MODEL_COMMANDS };

/* Other names for what Lockstep has. */
static const lks_flag translated[] = {
    {"device-memory-utilization", NULL, "FRACTION", lks_set_fraction,
     AT(options.gpu_memory_utilization), 0, .commands = MODELS},
    {"hf-token", NULL, "[TOKEN]", set_token, AT(hf_token), 0, .commands = MODELS},
    {"spec-method", NULL, "METHOD", lks_set_spec_method, 0, 0, .commands = MODELS},
    {"spec-model", NULL, "MODEL", lks_set_spec_model, 0, 0, .commands = MODELS},
    {"spec-tokens", NULL, "N", lks_set_count, AT(options.num_speculative_tokens), LKS_MAX_DRAFTS,
     .commands = MODELS},
    {"structured-outputs-config", NULL, "JSON", lks_set_structured_outputs_config, 0, 0,
     .commands = MODELS},
    {"allowed-origins", NULL, "JSON", set_origins, 0, 0, .commands = SERVE},
    {"disable-uvicorn-access-log", NULL, NULL, lks_set_switch, AT(serve.no_request_log), 0,
     .commands = SERVE},
};

static void add_foreign(lks_command command, lks_flag flag, lks_flag_list *flags)
{
    /* Elsewhere, -n is more likely to ask for several answers than for several nodes. */
    for (const lks_short_form *form = lks_vllm_short_forms; form->name; form++) {
        if (command == LKS_SERVE && strcmp(form->name, flag.name) == 0)
            flag.alias = form->alias;
    }
    LKS_PUSH(flags, flag);
}

void lks_vllm_add_flags(lks_command command, lks_flag_list *flags)
{
    if (!(1U << command & MODELS))
        return;
    for (size_t i = 0; i < LKS_COUNT(translated); i++) {
        if (translated[i].commands & 1U << command)
            LKS_PUSH(flags, translated[i]);
    }
    for (const lks_idle_flag *row = lks_vllm_idle_flags; row->name; row++)
        add_foreign(command, (lks_flag){row->name, .value = row->value, .set = note_idle}, flags);
    for (const lks_limited_flag *row = lks_vllm_limited_flags; row->name; row++)
        add_foreign(command, (lks_flag){row->name, .value = row->value, .set = check_limited},
                    flags);
}
