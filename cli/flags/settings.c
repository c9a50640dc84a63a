#include "cli/flags/settings.h"

#include <ctype.h>
#include <stdarg.h>
#include <string.h>
#include <strings.h>

#include "cli/flags/dotted_keys.h"

void lks_settings_complain(lks_settings *settings, const char *format, ...)
{
    lks_error problem;
    va_list args;

    va_start(args, format);
    vsnprintf(problem.message, sizeof problem.message, format, args);
    va_end(args);
    for (size_t i = 0; i < settings->problems->count; i++) {
        if (strcmp(settings->problems->items[i], problem.message) == 0)
            return;
    }
    LKS_PUSH(settings->problems, lks_strdup(problem.message));
}

/* The command line. */

static bool looks_like_flag(const char *arg)
{
    return arg[0] == '-' && arg[1] != '\0';
}

static void refuse_unknown(lks_settings *settings, const char *arg, const lks_flag_use *use)
{
    char *meant = lks_flag_meant(settings->flags, arg);
    const int shown = (int)LKS_MIN(use->length, 100U);

    if (meant)
        lks_settings_complain(settings, "unknown option %.*s; did you mean --%s?", shown, arg,
                              meant);
    else
        lks_settings_complain(settings, "unknown option %.*s%s", shown, arg,
                              arg[1] == '-' ? ""
                                            : "; put -- before a text that starts with a dash");
    free(meant);
}

/* A value may start with a dash, as -0.5 and --- do, unless it is another flag. */
static bool is_value_for(const lks_settings *settings, const lks_flag *flag, const char *word)
{
    if (!looks_like_flag(word))
        return true;
    return !lks_flag_is_optional(flag) && !lks_flag_identify(settings->flags, word).flag;
}

/* Reads the flag at args[0], and returns how many of the `count` arguments it takes. */
static int read_flag(lks_settings *settings, int count, char *const *args, bool lists_take_all)
{
    lks_flag_use use = lks_flag_identify(settings->flags, args[0]);
    int taken = 1;

    if (!use.flag) {
        refuse_unknown(settings, args[0], &use);
        return taken;
    }

    const char *origin =
        lks_words_keep(settings->kept, lks_format("%.*s", (int)use.length, args[0]));

    if (use.value && !use.flag->value) {
        lks_settings_complain(settings, "%s takes no value", origin);
        return taken;
    }
    if (!use.value && use.flag->value && count > 1 && is_value_for(settings, use.flag, args[1]))
        use.value = args[taken++];
    if (!use.value && use.flag->value && !lks_flag_is_optional(use.flag)) {
        lks_settings_complain(settings, "%s needs a value: %s", origin, use.flag->value);
        return taken;
    }
    for (use.value = use.value ? use.value : "true";; use.value = args[taken++]) {
        LKS_PUSH(&settings->list, (lks_setting){use, LKS_FROM_ARGUMENTS, origin});
        if (!lists_take_all || !lks_flag_is_list(use.flag) || taken == count ||
            looks_like_flag(args[taken]))
            return taken;
    }
}

/* With either of these flags, no operand need follow. */
static bool names_model(const lks_flag_list *flags, int count, char *const *args)
{
    for (int at = 0; at < count && strcmp(args[at], "--") != 0; at++) {
        const lks_flag *flag =
            looks_like_flag(args[at]) ? lks_flag_identify(flags, args[at]).flag : NULL;

        if (flag && (strcmp(flag->name, "model") == 0 || strcmp(flag->name, "config") == 0))
            return true;
    }
    return false;
}

void lks_settings_read_arguments(lks_settings *settings, int count, char *const *args)
{
    const bool has_model = names_model(settings->flags, count, args);
    bool only_operands = false;

    for (int at = 0, taken; at < count; at += taken) {
        taken = 1;
        if (only_operands || !looks_like_flag(args[at]))
            LKS_PUSH(&settings->operands, args[at]);
        else if (strcmp(args[at], "--") == 0)
            only_operands = true;
        else
            taken = read_flag(settings, count - at, args + at,
                              has_model || settings->operands.count > 0);
    }
}

/* The environment. */

/* An empty variable is unset, except for a list: an API key that went missing must not pass. */
static void read_variable(lks_settings *settings, lks_flag_use use, const char *prefix,
                          const char *name)
{
    char *variable = lks_format("%s_%s%s", prefix, use.negated ? "NO_" : "", name);

    for (char *c = variable; *c; c++)
        *c = (char)(*c == '-' ? '_' : toupper((unsigned char)*c));
    use.value = getenv(variable);
    if (use.value && (*use.value || lks_flag_is_list(use.flag)))
        LKS_PUSH(&settings->list, (lks_setting){use, LKS_FROM_ENVIRONMENT,
                                                lks_words_keep(settings->kept, variable)});
    else
        free(variable);
}

void lks_settings_read_environment(lks_settings *settings, const char *prefix)
{
    for (size_t i = 0; i < settings->flags->count; i++) {
        const lks_flag *flag = &settings->flags->items[i];

        /* PREFIX_VERSION is more likely to name an image's version than to ask for ours. */
        if (!flag->section || (flag->alias && !flag->alias[1]))
            continue;
        if (flag->alias)
            read_variable(settings, (lks_flag_use){.flag = flag}, prefix, flag->alias);
        if (!flag->value)
            read_variable(settings, (lks_flag_use){.flag = flag, .negated = true}, prefix,
                          flag->name);
        read_variable(settings, (lks_flag_use){.flag = flag}, prefix, flag->name);
    }
}

/* Applying them. */

const lks_setting *lks_settings_find(const lks_settings *settings, const char *name)
{
    const lks_setting *found = NULL;

    for (size_t i = 0; i < settings->list.count; i++) {
        const lks_setting *setting = &settings->list.items[i];

        if (strcmp(setting->use.flag->name, name) == 0 &&
            (!found || setting->source >= found->source))
            found = setting;
    }
    return found;
}

static lks_status read_switch(const char **text, bool negated, lks_error *err)
{
    static const char *const words[] = {"0", "1", "false", "true", "no", "yes", "off", "on"};

    for (size_t i = 0; i < LKS_COUNT(words); i++) {
        if (strcasecmp(*text, words[i]) == 0) {
            *text = i % 2 != negated ? "true" : "false";
            return LKS_OK;
        }
    }
    return lks_fail(err, LKS_EINVAL, "'%.100s' is neither true nor false, 1 nor 0", *text);
}

/* The flag's last whole value, with all of its dotted keys set. */
static lks_status join_json(lks_settings *settings, const lks_setting *last, const char **text,
                            lks_error *err)
{
    LKS_VEC(lks_flag_use) dotted = {0};
    lks_status rc = LKS_OK;
    char *joined;

    *text = "{}";
    for (const lks_setting *s = settings->list.items; s <= last; s++) {
        if (s->use.flag != last->use.flag || s->source != last->source)
            continue;
        if (s->use.keys)
            LKS_PUSH(&dotted, s->use);
        else
            *text = s->use.value;
    }
    if (dotted.count > 0) {
        rc = lks_set_dotted_keys(*text, dotted.items, dotted.count, &joined, err);
        *text = rc == LKS_OK ? lks_words_keep(settings->kept, joined) : NULL;
    }
    free(dotted.items);
    return rc;
}

static lks_status apply(lks_settings *settings, const lks_setting *setting, void *target,
                        lks_error *err)
{
    const lks_flag *flag = setting->use.flag;
    const lks_setting *last = lks_settings_find(settings, flag->name);
    const char *text = setting->use.value;

    if (setting->source != last->source || (lks_flag_is_json(flag) && setting != last))
        return LKS_OK;
    if (lks_flag_is_json(flag))
        LKS_TRY(join_json(settings, last, &text, err));
    if (!flag->value)
        LKS_TRY(read_switch(&text, setting->use.negated, err));
    return flag->set(flag, text, (char *)target + flag->offset, err);
}

/* The weakest go first, as two flags may set one thing. */
void lks_settings_apply(lks_settings *settings, void *target)
{
    lks_error err;

    for (lks_source source = LKS_FROM_FILE; source <= LKS_FROM_ARGUMENTS; source++) {
        for (size_t i = 0; i < settings->list.count; i++) {
            const lks_setting *setting = &settings->list.items[i];

            if (setting->source == source && apply(settings, setting, target, &err) != LKS_OK)
                lks_settings_complain(settings, "%s: %s", setting->origin, err.message);
        }
    }
}

void lks_settings_free(lks_settings *settings)
{
    free(settings->operands.items);
    free(settings->list.items);
}
