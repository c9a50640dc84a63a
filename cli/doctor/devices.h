/* Judges the driver, the GPUs, their memory and the paths between them. */
#pragma once

#include <stdbool.h>

#include "cli/doctor/findings.h"

/* `ranks` is 0 for one on each GPU. Returns the ranks that it judged for, or 0 if it cannot tell.
 */
int lks_check_devices(int ranks, bool share_gpu, int seconds, lks_findings *f);
