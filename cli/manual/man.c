/* The sections COMMANDS and OPTIONS, in man(7). */
#include <string.h>

#include "cli/manual/manual.h"

enum { SOURCE_WIDTH = 60 };

/* Escapes what roff would read as a request, or would set in a form that cannot be pasted. */
static void put_text(const char *text, size_t length, FILE *out)
{
    for (size_t i = 0; i < length; i++) {
        switch (text[i]) {
        case '-':
            fputs("\\-", out);
            break;
        case '\\':
            fputs("\\e", out);
            break;
        case '\'':
            fputs("\\(aq", out);
            break;
        default:
            fprintf(out, "%s%c", i == 0 && text[i] == '.' ? "\\&" : "", text[i]);
        }
    }
}

static void put_in_font(char font, const char *text, FILE *out)
{
    fprintf(out, "\\f%c", font);
    put_text(text, strlen(text), out);
    fputs("\\fR", out);
}

/* In short lines, which roff joins again. */
static void put_prose(const char *text, size_t length, FILE *out)
{
    for (const char *end = text + length; text < end; text++) {
        const char *cut = end - text > SOURCE_WIDTH ? memrchr(text, ' ', SOURCE_WIDTH) : NULL;

        cut = cut ? cut : end;
        put_text(text, (size_t)(cut - text), out);
        fputc('\n', out);
        text = cut;
    }
}

/* An empty line of the help starts a paragraph, and an indented one is an example. */
static void put_details(const char *text, FILE *out)
{
    while (*text) {
        const size_t length = strcspn(text, "\n");

        if (length == 0) {
            fputs(".PP\n", out);
        } else if (*text == ' ') {
            fputs(".EX\n", out);
            put_text(text, length, out);
            fputs("\n.EE\n", out);
        } else {
            put_prose(text, length, out);
        }
        text += length + (text[length] == '\n');
    }
}

/* Lists the commands that have a bit in `commands`. */
static void put_commands(unsigned commands, FILE *out)
{
    const char *before = "For";

    for (lks_command c = LKS_NO_COMMAND + 1; lks_command_describe(c); c++) {
        if (commands & 1U << c) {
            fprintf(out, "%s\n", before);
            put_in_font('B', lks_command_name(c), out);
            before = ",";
        }
    }
    fputs(".\n", out);
}

static void put_flag(const lks_flag *flag, FILE *out)
{
    char *names = lks_flag_spell(flag, ", "), *help = lks_flag_describe(flag);

    fputs(".TP\n", out);
    put_in_font('B', names, out);
    if (flag->value) {
        fputc(' ', out);
        put_in_font('I', flag->value, out);
    }
    fputc('\n', out);
    put_prose(help, strlen(help), out);
    free(help);
    free(names);
}

/* Prints the flags that share the section of items[first], and marks them as done. */
static void put_section(lks_flag_list *flags, size_t first, FILE *out)
{
    const char *section = flags->items[first].section;
    lks_flag *const end = flags->items + flags->count;
    unsigned commands = 0;

    for (const lks_flag *flag = flags->items + first; flag < end; flag++)
        commands |= strcmp(flag->section, section) == 0 ? flag->commands : 0;
    fputs(".SS ", out);
    put_text(section, strlen(section), out);
    fputc('\n', out);
    put_commands(commands, out);

    for (lks_flag *flag = flags->items + first; flag < end; flag++) {
        if (strcmp(flag->section, section) != 0)
            continue;
        put_flag(flag, out);
        if (flag->commands != commands) {
            fputs(".br\n", out);
            put_commands(flag->commands, out);
        }
        flag->commands = 0;
    }
}

/* A flag that several commands have is listed once. */
static void merge(lks_flag_list *all, const lks_flag *flag)
{
    for (size_t i = 0; i < all->count; i++) {
        if (all->items[i].commands == flag->commands && all->items[i].help == flag->help &&
            strcmp(all->items[i].name, flag->name) == 0)
            return;
    }
    LKS_PUSH(all, *flag);
}

void lks_manual_man(FILE *out)
{
    lks_flag_list all = {0};

    fputs(".SH COMMANDS\n", out);
    for (lks_command c = LKS_NO_COMMAND + 1; lks_command_describe(c); c++) {
        const lks_command_info *info = lks_command_describe(c);
        const lks_flag_list flags = lks_command_flags(c);
        char *text = lks_format("%s.\n%s", info->summary, info->details);

        fprintf(out, ".SS lockstep %s %s[OPTIONS]\n", info->name, info->operands);
        put_details(text, out);
        for (size_t i = 0; i < flags.count; i++)
            merge(&all, &flags.items[i]);
        free(text);
        free(flags.items);
    }

    fputs(".SH OPTIONS\n", out);
    for (size_t i = 0; i < all.count; i++) {
        if (all.items[i].commands)
            put_section(&all, i, out);
    }
    free(all.items);
}
