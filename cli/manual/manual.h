/* The manual page and the shell completions, which the build writes from the tables that drive the
 * parser. Each format has a template beside this file, and a function that fills in its middle. */
#pragma once

#include "cli/arguments.h"

void lks_manual_man(FILE *out);
void lks_manual_bash(FILE *out);
void lks_manual_zsh(FILE *out);
void lks_manual_fish(FILE *out);
