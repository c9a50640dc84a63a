/* The running program and its modules, held so that workers can still be started from them after an
 * upgrade has replaced the files. */
#pragma once

#include "base/error.h"

/* Names the folder in which a worker finds its coordinator's modules. */
#define LKS_MODULES_VARIABLE "LOCKSTEP_HELD_MODULES"

/* Call once, early, and before any thread starts. They are held until the process ends. */
lks_status lks_program_hold(lks_error *err);

/* Where the program's file was at that time, with links resolved. For other hosts. */
const char *lks_program_path(void);

/* Puts links to what is held into `folder`, and returns the path by which another process of this
 * host can run the program. The caller frees it. */
char *lks_program_link(const char *folder);
