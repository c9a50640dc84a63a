/* Lockstep's command line: its commands, their flags, and the help text. To add a command, give it
 * a name below, a row in command_table.c, its flags in flags/table.c, and a case in main.c. */
#pragma once

#include "base/log.h"
#include "cli/commands.h"
#include "cli/doctor/doctor.h"
#include "cli/flags/flags.h"
#include "coordinator/api/options.h"
#include "launch/options.h"
#include "launch/words.h"

typedef enum {
    LKS_NO_COMMAND,
    LKS_GENERATE,
    LKS_CHAT,
    LKS_SERVE,
    LKS_VERIFY,
    LKS_BENCH,
    LKS_DOCTOR,
    LKS_KEYGEN,
    LKS_WORKER
} lks_command;

/* A bit for each command that takes a MODEL. */
enum {
    LKS_MODEL_COMMANDS =
        1 << LKS_GENERATE | 1 << LKS_CHAT | 1 << LKS_SERVE | 1 << LKS_VERIFY | 1 << LKS_BENCH
};

/* The heading of the flags that need --url. */
#define LKS_REMOTE_SECTION "Measuring a server"

typedef LKS_VEC(lks_field_setting) lks_field_list;

/* Each field holds its flag's value, or else the default in the flag's row. Where the row has a
 * rule or nothing, that is zero. Strings are borrowed from argv and the environment. */
typedef struct {
    lks_command command;
    bool help, version; /* with either, nothing else need be valid */
    lks_log_level log_level;
    const char *device; /* "auto", "cpu" or "cuda" */
    lks_launch_options launch;
    lks_options options;
    lks_generate_options generate;
    lks_serve_options serve;
    lks_verify_options verify;
    lks_bench_options bench;
    lks_doctor_options doctor;
    lks_field_list fields; /* behind generate.fields */
    const char *config, *hf_token;
    int64_t seed;             /* serve's */
    bool needs_draft_model;   /* vLLM's method of speculation is draft_model */
    lks_word_list given;      /* the names of the flags that the user set */
    lks_word_list idle_flags; /* the names of vLLM's flags that were given, and change nothing */
    lks_words problems;       /* each mistake in a flag */
    lks_words kept;           /* the strings that are not borrowed */
} lks_arguments;

/* Free *out also after a failure, which is the user's mistake. out->command is set if it is known.
 * If there are several problems, the error only counts them. */
lks_status lks_arguments_parse(int argc, char *const *argv, lks_arguments *out, lks_error *err);
void lks_arguments_free(lks_arguments *arguments);

bool lks_flag_was_given(const lks_arguments *arguments, const char *name);

/* Moves the keys out of argv and the environment, where other processes can read them. Neither can
 * be parsed again afterwards. Call it before any thread starts. */
void lks_arguments_hide_secrets(lks_arguments *arguments);

typedef struct {
    const char *name, *operands, *summary, *details;
    size_t most_operands;
} lks_command_info;

/* For an unknown name, the error suggests a close one. */
lks_status lks_command_find(const char *name, lks_command *out, lks_error *err);

/* NULL past the last command. */
const lks_command_info *lks_command_describe(lks_command command);

lks_flag_setter lks_add_name; /* lks_names */

/* Lockstep's own flags. The caller frees the items. */
lks_flag_list lks_command_flags(lks_command command);

/* What the command has if no flag is given. There is nothing to free. */
lks_arguments lks_command_defaults(lks_command command);

/* "" for LKS_NO_COMMAND. */
const char *lks_command_name(lks_command command);

/* For LKS_NO_COMMAND, the list of commands. */
void lks_command_help(lks_command command, FILE *out);
