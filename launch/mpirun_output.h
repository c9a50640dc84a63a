/* Standard output under the user's mpirun. Open MPI copies a rank's output to its own, and exits
 * with 0 even if that write fails. So a rank writes there itself, and sees the error. */
#pragma once

#include <stdbool.h>

/* Makes mpirun's standard output this process's too, unless that is a terminal or this process's
 * goes elsewhere. False if the output still passes through mpirun, which could lose it unseen. */
bool lks_bypass_mpirun(void);
