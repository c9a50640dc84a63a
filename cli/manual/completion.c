/* The commands and their flags, as bash, zsh and fish each want them. */
#include <string.h>

#include "cli/manual/manual.h"

typedef enum { NOTHING, TEXT, CHOICE, FILES, FOLDERS } value_kind;

/* What to offer for a flag's value or a command's operands, by their name in the help. */
static value_kind kind_of(const char *name)
{
    if (!name || !*name)
        return NOTHING;
    if (strchr(name, '|'))
        return CHOICE;
    if (strstr(name, "FILE") || strstr(name, "PATH"))
        return FILES;
    return strstr(name, "FOLDER") || strstr(name, "MODEL") ? FOLDERS : TEXT;
}

/* For use inside single quotes, with a backslash before each character of `special`. */
static void put_quoted(const char *text, const char *special, FILE *out)
{
    for (; *text; text++) {
        if (*text == '\'')
            fputs("'\\''", out);
        else
            fprintf(out, "%s%c", strchr(special, *text) ? "\\" : "", *text);
    }
}

static void put_choices(const char *value, FILE *out)
{
    for (; *value; value++)
        fputc(*value == '|' ? ' ' : *value, out);
}

typedef void flag_writer(const char *command, const char *name, const lks_flag *flag, FILE *out);

/* Calls `write` with each spelling of each flag, dashes included. */
static void put_flags(lks_command command, flag_writer *write, FILE *out)
{
    const lks_flag_list flags = lks_command_flags(command);

    for (size_t i = 0; i < flags.count; i++) {
        char *names = lks_flag_spell(&flags.items[i], " ");

        for (char *rest = names; rest;)
            write(lks_command_name(command), strsep(&rest, " "), &flags.items[i], out);
        free(names);
    }
    free(flags.items);
}

static const char *const bash_actions[] = {[NOTHING] = "",
                                           [TEXT] = "text",
                                           [CHOICE] = "words ",
                                           [FILES] = "file",
                                           [FOLDERS] = "directory"};

static void put_bash_flag(const char *command, const char *name, const lks_flag *flag, FILE *out)
{
    (void)command;
    fprintf(out, "        flags[%s]='%s", name, bash_actions[kind_of(flag->value)]);
    if (kind_of(flag->value) == CHOICE)
        put_choices(flag->value, out);
    fputs("'\n", out);
}

void lks_manual_bash(FILE *out)
{
    for (lks_command c = LKS_NO_COMMAND; lks_command_describe(c); c++) {
        fprintf(out, "    '%s')\n        offer='%s", lks_command_name(c),
                c == LKS_NO_COMMAND ? "words"
                                    : bash_actions[kind_of(lks_command_describe(c)->operands)]);
        for (lks_command other = c + 1; c == LKS_NO_COMMAND && lks_command_describe(other); other++)
            fprintf(out, " %s", lks_command_name(other));
        fputs("'\n", out);
        put_flags(c, put_bash_flag, out);
        fputs("        ;;\n", out);
    }
}

static const char *const zsh_actions[] = {
    [NOTHING] = " ", [TEXT] = " ", [CHOICE] = "(", [FILES] = "_files", [FOLDERS] = "_files -/"};

static void put_zsh_flag(const char *command, const char *name, const lks_flag *flag, FILE *out)
{
    char *help = lks_flag_describe(flag);

    (void)command;
    fprintf(out, "    '*%s%s[", name, flag->value ? "=" : "");
    put_quoted(help, "\\[]", out);
    free(help);
    fputc(']', out);
    if (flag->value) {
        fputc(':', out);
        put_quoted(flag->value, "\\:", out);
        fprintf(out, ":%s", zsh_actions[kind_of(flag->value)]);
    }
    if (kind_of(flag->value) == CHOICE) {
        put_choices(flag->value, out);
        fputc(')', out);
    }
    fputs("'\n", out);
}

void lks_manual_zsh(FILE *out)
{
    for (lks_command c = LKS_NO_COMMAND; lks_command_describe(c); c++) {
        const lks_command_info *info = lks_command_describe(c);

        if (c != LKS_NO_COMMAND) {
            fprintf(out, "subcommands+=('%s:", info->name);
            put_quoted(info->summary, "\\", out);
            fputs("')\n", out);
        }
        fprintf(out, "[[ $command != '%s' ]] || specs=(\n", info->name);
        if (kind_of(info->operands) != NOTHING)
            fprintf(out, "    '*:%s:%s'\n", info->operands, zsh_actions[kind_of(info->operands)]);
        put_flags(c, put_zsh_flag, out);
        fputs(")\n", out);
    }
}

static const char *const fish_actions[] = {[NOTHING] = "",
                                           [TEXT] = "",
                                           [CHOICE] = " -a '",
                                           [FILES] = " -F",
                                           [FOLDERS] = " -a '(__fish_complete_directories)'"};

static void start_fish_line(const char *command, FILE *out)
{
    fprintf(out, "complete -c lockstep -n '__lockstep_is \"%s\"'", command);
}

static void end_fish_line(const char *description, FILE *out)
{
    fputs(" -d '", out);
    put_quoted(description, "\\", out);
    fputs("'\n", out);
}

static void put_fish_flag(const char *command, const char *name, const lks_flag *flag, FILE *out)
{
    const value_kind kind = kind_of(flag->value);

    start_fish_line(command, out);
    fprintf(out, " -%c %s", name[1] == '-' ? 'l' : 's', name + strspn(name, "-"));
    if (kind != NOTHING)
        fprintf(out, " -%c%s", kind == FILES ? 'r' : 'x', fish_actions[kind]);
    if (kind == CHOICE) {
        put_choices(flag->value, out);
        fputc('\'', out);
    }

    char *help = lks_flag_describe(flag);

    end_fish_line(help, out);
    free(help);
}

void lks_manual_fish(FILE *out)
{
    for (lks_command c = LKS_NO_COMMAND; lks_command_describe(c); c++) {
        const lks_command_info *info = lks_command_describe(c);

        if (c != LKS_NO_COMMAND) {
            start_fish_line("", out);
            fprintf(out, " -a %s", info->name);
            end_fish_line(info->summary, out);
        }
        if (*fish_actions[kind_of(info->operands)]) {
            start_fish_line(info->name, out);
            fprintf(out, "%s\n", fish_actions[kind_of(info->operands)]);
        }
        put_flags(c, put_fish_flag, out);
    }
}
