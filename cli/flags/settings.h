/* Gathers the uses of flags from the command line, the environment and a file, and then applies
 * them. It goes on after a mistake, so that the user learns of all of them at once.
 *
 * A flag counts only from the strongest source that has it. There its last use counts, or for a
 * list every use. */
#pragma once

#include "cli/flags/flags.h"
#include "launch/words.h"

/* From the weakest to the strongest. */
typedef enum { LKS_FROM_FILE, LKS_FROM_ENVIRONMENT, LKS_FROM_ARGUMENTS } lks_source;

typedef struct {
    lks_flag_use use; /* with its value */
    lks_source source;
    const char *origin; /* for a message: "--tp", "LOCKSTEP_TP" or "serve.yaml:3: tp" */
} lks_setting;

/* Fill in the first three, which are borrowed, and zero the rest. */
typedef struct {
    const lks_flag_list *flags;
    lks_words *problems; /* a message for each mistake */
    lks_words *kept;     /* strings that must outlive the target */
    lks_word_list operands;
    LKS_VEC(lks_setting) list;
} lks_settings;

/* Flags may come before, between and after the operands, up to a `--`. A list takes all words up to
 * the next flag, unless an operand may be among them. Strings are borrowed from `args`. */
void lks_settings_read_arguments(lks_settings *settings, int count, char *const *args);

/* --max-n from PREFIX_MAX_N. Hidden flags, and those with a letter as -h has, are left out. */
void lks_settings_read_environment(lks_settings *settings, const char *prefix);

/* The use that counts of the flag with this name, or NULL. Valid until the list grows. */
const lks_setting *lks_settings_find(const lks_settings *settings, const char *name);

/* Calls each flag's setter. A switch's value may be 1, true, yes or on, or their opposites. */
void lks_settings_apply(lks_settings *settings, void *target);

/* Adds a problem, unless the same one is there. */
void lks_settings_complain(lks_settings *settings, const char *format, ...) LKS_PRINTF(2, 3);

void lks_settings_free(lks_settings *settings);
