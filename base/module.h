/* Optional parts of Lockstep that are shared objects, so that their libraries load only on use. */
#pragma once

#include "base/error.h"

#define LKS_MODULE_FILE "liblockstep_%s.so"

/* The path of a module's file, which is sought relative to the program, or to the shared library
 * that calls. NULL if it was not built. The caller frees it. */
char *lks_module_find(const char *name);

/* Has lks_module_find look in `folder` first, which is borrowed. Call it before starting threads.
 */
void lks_module_prefer(const char *folder);

/* Finds `symbol` in that file. The module stays loaded. LKS_ENOTFOUND means that it was not built.
 */
lks_status lks_module_symbol(const char *name, const char *symbol, void **out, lks_error *err);
