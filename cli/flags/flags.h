/* Flags described by tables, which drive both the parser (settings.h) and the help text.
 *
 * A flag is spelt --flag VALUE or --flag=VALUE, with underscores for hyphens if you like. Names are
 * never abbreviated, as a new flag would break the scripts that did so. How its value is shown in
 * the help also says what kind it is:
 *
 *     NULL          a switch. --no-x undoes --x, and --disable-x and --enable-x undo each other
 *     "NAME ..."    a list, which grows with each value
 *     "[NAME]"      the value may be left out, and is then "true"
 *     "JSON"        it may also be given key by key (dotted_keys.h) */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "base/error.h"
#include "base/mem.h"

typedef struct lks_flag lks_flag;

/* Stores `text` in `field`, which lies `flag->offset` bytes into the parser's target. */
typedef lks_status lks_flag_setter(const lks_flag *flag, const char *text, void *field,
                                   lks_error *err);

/* What holds if the flag is not given. At most one of the two is set. */
typedef struct {
    const char *text; /* a value as the user would type it, which goes through the setter */
    const char *rule; /* or in words, how the field's reader chooses when it finds a zero */
} lks_flag_default;

struct lks_flag {
    const char *name;  /* without the dashes; may have underscores */
    const char *alias; /* a second, short name, for one dash or, unless hidden, two; or NULL */
    const char *value; /* "N", or "a|b" for a choice; NULL for a switch */
    lks_flag_setter *set;
    size_t offset;
    int most; /* for an int; 0 for no limit but an int's */
    lks_flag_default preset;
    unsigned commands;   /* a bit for each command that has it */
    const char *section; /* its heading in the help text; NULL hides it */
    const char *help;
};

/* A switch gets "true" from --NAME and "false" from --no-NAME. */
lks_flag_setter lks_set_switch;   /* bool */
lks_flag_setter lks_set_opposite; /* bool, true for --no-NAME */
lks_flag_setter lks_set_text;     /* const char *, not empty */
lks_flag_setter lks_set_choice;   /* const char *, one of flag->value */
lks_flag_setter lks_set_count;    /* int, from 1 */
lks_flag_setter lks_set_number;   /* int, from 0 */
lks_flag_setter lks_set_fraction; /* double, above 0 and at most 1 */

/* Whether `text` is one of `choices`, such as "a|b". */
bool lks_is_choice(const char *choices, const char *text);

/* Reads a whole number as vLLM does: 32k is 32,000, 32K is 32,768, and 25.6k is 25,600. */
bool lks_parse_size(const char *text, int64_t *out);

bool lks_flag_is_list(const lks_flag *flag);
bool lks_flag_is_optional(const lks_flag *flag);
bool lks_flag_is_json(const lks_flag *flag);

typedef LKS_VEC(lks_flag) lks_flag_list;
typedef LKS_VEC(const char *) lks_word_list;

/* An argument such as --no-x, --top_k=5 or --json.a.b=5, taken apart. It points into the argument.
 */
typedef struct {
    const lks_flag *flag; /* the first of that name, or NULL */
    bool negated;
    size_t length;     /* of the name, with its dashes */
    const char *keys;  /* "a.b=5", or NULL */
    const char *value; /* "5", or NULL */
} lks_flag_use;

/* `arg` starts with a dash. */
lks_flag_use lks_flag_identify(const lks_flag_list *flags, const char *arg);

/* The name that an unknown argument was meant to have, or NULL. The caller frees it. */
char *lks_flag_meant(const lks_flag_list *flags, const char *arg);

/* The flag's name and alias as they are typed: "--help, -h". The caller frees it. */
char *lks_flag_spell(const lks_flag *flag, const char *separator);

/* Its help, with its default and its limit. The caller frees it. */
char *lks_flag_describe(const lks_flag *flag);

/* Lists the flags by section, in 80 columns. */
void lks_flags_print(const lks_flag_list *flags, FILE *out);
