/* Keeps API keys and the hub's token from the workers, which need neither, and from `ps`. */
#pragma once

#include <stdbool.h>

/* Whether this entry of the environment, "NAME=VALUE", holds one. */
bool lks_is_secret_variable(const char *entry);

/* Overwrites a secret where it lies, as in argv, and returns a copy for the caller to free. */
char *lks_secret_take(const char *secret);

/* Overwrites and unsets the variables that give a server its key, or with `all` every secret one.
 * Call it before any thread starts. */
void lks_secrets_clear_environment(bool all);
