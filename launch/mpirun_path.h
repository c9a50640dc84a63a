/* Which mpirun starts the workers. One of another MPI than the loaded library's either fails, or
 * starts ranks that each think they are alone. */
#pragma once

/* "mpirun", for the first on PATH, unless that is part of another MPI and the library's own can be
 * found. The caller frees it. */
char *lks_mpirun_choose(void);
