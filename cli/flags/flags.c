#include "cli/flags/flags.h"

#include <ctype.h>
#include <limits.h>
#include <math.h>
#include <string.h>

#include "base/buf.h"
#include "cli/flags/suggest.h"

enum { HELP_COLUMN = 30, HELP_WIDTH = 80 };

lks_status lks_set_switch(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    (void)flag, (void)err;
    *(bool *)field = strcmp(text, "true") == 0;
    return LKS_OK;
}

lks_status lks_set_opposite(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    (void)flag, (void)err;
    *(bool *)field = strcmp(text, "true") != 0;
    return LKS_OK;
}

lks_status lks_set_text(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    (void)flag;
    if (!*text)
        return lks_fail(err, LKS_EINVAL, "the value is empty");
    *(const char **)field = text;
    return LKS_OK;
}

bool lks_is_choice(const char *choices, const char *text)
{
    for (const char *choice = choices; *choice; choice += *choice == '|') {
        const size_t length = strcspn(choice, "|");

        if (length == strlen(text) && memcmp(choice, text, length) == 0)
            return true;
        choice += length;
    }
    return false;
}

lks_status lks_set_choice(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    if (!lks_is_choice(flag->value, text))
        return lks_fail(err, LKS_EINVAL, "'%.100s' is not one of %s", text, flag->value);
    return lks_set_text(flag, text, field, err);
}

bool lks_parse_size(const char *text, int64_t *out)
{
    static const char digits[] = "0123456789", suffixes[] = "kKmMgG";
    static const double factors[] = {1e3, 0x1p10, 1e6, 0x1p20, 1e9, 0x1p30};
    const char *end = text + strspn(text, digits);
    const bool has_fraction = *end == '.' && isdigit((unsigned char)end[1]);

    if (has_fraction)
        end += 1 + strspn(end + 1, digits);

    const char *suffix = *end ? strchr(suffixes, *end) : NULL;
    const double size = strtod(text, NULL) * (suffix ? factors[suffix - suffixes] : 1);

    if (!isdigit((unsigned char)*text) || end[suffix != NULL] || size > 0x1p53 ||
        (has_fraction && !islower((unsigned char)*end)))
        return false;
    *out = llround(size);
    return true;
}

static lks_status set_int(const lks_flag *flag, const char *text, int least, int *field,
                          lks_error *err)
{
    const int most = flag->most ? flag->most : INT_MAX;
    int64_t count;

    if (!lks_parse_size(text, &count) || count < least || count > most)
        return lks_fail(err, LKS_EINVAL, "'%.100s' is not a whole number from %d to %d", text,
                        least, most);
    *field = (int)count;
    return LKS_OK;
}

lks_status lks_set_count(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    return set_int(flag, text, 1, field, err);
}

lks_status lks_set_number(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    return set_int(flag, text, 0, field, err);
}

lks_status lks_set_fraction(const lks_flag *flag, const char *text, void *field, lks_error *err)
{
    char *end;
    const double fraction = strtod(text, &end);

    (void)flag;
    if (*end || !(fraction > 0 && fraction <= 1))
        return lks_fail(err, LKS_EINVAL, "'%.100s' is not a number above 0 and at most 1", text);
    *(double *)field = fraction;
    return LKS_OK;
}

static int hyphenate(char c)
{
    return c == '_' ? '-' : c;
}

static void add_name(lks_buf *text, const char *dashes, const char *name)
{
    lks_buf_puts(text, dashes);
    for (; *name; name++)
        lks_buf_putc(text, (char)hyphenate(*name));
}

bool lks_flag_is_list(const lks_flag *flag)
{
    return flag->value && strstr(flag->value, " ...");
}

bool lks_flag_is_optional(const lks_flag *flag)
{
    return flag->value && flag->value[0] == '[';
}

bool lks_flag_is_json(const lks_flag *flag)
{
    return flag->value && strcmp(flag->value, "JSON") == 0;
}

/* What follows `prefix` in `name`, or NULL. Accepts NULL. */
static const char *after(const char *name, const char *prefix)
{
    for (; name && *prefix; name++, prefix++) {
        if (hyphenate(*name) != hyphenate(*prefix))
            return NULL;
    }
    return name;
}

static bool is_named(const char *typed, const char *name)
{
    const char *rest = name ? after(typed, name) : NULL;

    return rest && !*rest;
}

static bool is_inverse(const char *typed, const char *name)
{
    return is_named(after(typed, "no-"), name) ||
           is_named(after(typed, "disable-"), after(name, "enable-")) ||
           is_named(after(typed, "enable-"), after(name, "disable-"));
}

/* The name in an argument, without its dashes. The caller frees it. */
static char *name_in(const char *arg)
{
    const char *name = arg + 1 + (arg[1] == '-');
    const bool digit_follows =
        name == arg + 1 && *name && isdigit((unsigned char)name[1]); /* -O3 */

    return lks_format("%.*s", digit_follows ? 1 : (int)strcspn(name, ".="), name);
}

lks_flag_use lks_flag_identify(const lks_flag_list *flags, const char *arg)
{
    const bool two_dashes = arg[1] == '-';
    char *name = name_in(arg);
    lks_flag_use use = {.length = 1 + two_dashes + strlen(name)};
    const char *rest = arg + use.length, *equals = strchr(rest, '=');

    for (size_t i = 0; i < flags->count && !use.flag; i++) {
        const lks_flag *flag = &flags->items[i];

        use.negated = two_dashes && !flag->value && is_inverse(name, flag->name);
        if (use.negated || ((flag->section || !two_dashes) && is_named(name, flag->alias)) ||
            ((two_dashes || strlen(name) == 1) && is_named(name, flag->name)))
            use.flag = flag;
    }
    free(name);
    use.keys = *rest == '.' ? rest + 1 : NULL;
    use.value = isdigit((unsigned char)*rest) ? rest : equals ? equals + 1 : NULL;
    if (!use.flag || (use.keys && !lks_flag_is_json(use.flag)))
        return (lks_flag_use){.length = strcspn(arg, "=")};
    return use;
}

char *lks_flag_meant(const lks_flag_list *flags, const char *arg)
{
    char *name = name_in(arg);
    const char *undone = after(name, "no-");
    lks_suggestion best = {0};
    lks_buf meant = {0};

    for (size_t i = 0; i < flags->count; i++) {
        const lks_flag *flag = &flags->items[i];

        if (!undone || !flag->value)
            lks_suggest(&best, undone ? undone : name, flag->name, flag->section != NULL);
    }
    if (best.name)
        add_name(&meant, undone ? "no-" : "", best.name);
    free(name);
    return meant.data;
}

char *lks_flag_spell(const lks_flag *flag, const char *separator)
{
    lks_buf names = {0};

    add_name(&names, flag->set == lks_set_opposite ? "--no-" : "--", flag->name);
    if (flag->alias) {
        lks_buf_puts(&names, separator);
        add_name(&names, flag->alias[1] ? "--" : "-", flag->alias);
    }
    return names.data;
}

char *lks_flag_describe(const lks_flag *flag)
{
    const char *preset = flag->preset.text ? flag->preset.text : flag->preset.rule;

    if (preset && flag->most)
        return lks_format("%s (default: %s; at most %d)", flag->help, preset, flag->most);
    if (flag->most)
        return lks_format("%s (at most %d)", flag->help, flag->most);
    return preset ? lks_format("%s (default: %s)", flag->help, preset) : lks_strdup(flag->help);
}

static void print_flag(const lks_flag *flag, FILE *out)
{
    char *spellings = lks_flag_spell(flag, ", "), *help = lks_flag_describe(flag);
    lks_buf names = {0};

    lks_buf_printf(&names, "  %s", spellings);
    free(spellings);
    if (flag->value)
        lks_buf_printf(&names, " %s", flag->value);
    fputs(names.data, out);

    size_t column = names.size;
    for (const char *word = help; *word; word += *word == ' ') {
        const size_t length = strcspn(word, " ");

        if (column + 1 + length > HELP_WIDTH || (word == help && column + 2 > HELP_COLUMN)) {
            fputc('\n', out);
            column = 0;
        }

        const size_t gap = column < HELP_COLUMN ? HELP_COLUMN - column : 1;
        fprintf(out, "%*s%.*s", (int)gap, "", (int)length, word);
        column += gap + length;
        word += length;
    }
    fputc('\n', out);
    lks_buf_free(&names);
    free(help);
}

void lks_flags_print(const lks_flag_list *flags, FILE *out)
{
    for (size_t i = 0; i < flags->count; i++) {
        const lks_flag *flag = &flags->items[i];

        if (i == 0 || strcmp(flag->section, flag[-1].section) != 0)
            fprintf(out, "\n%s:\n", flag->section);
        print_flag(flag, out);
    }
}
