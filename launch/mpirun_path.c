#include "launch/mpirun_path.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "base/mem.h"

/* NULL if the folder has no such program. The caller frees it. */
static char *program_in(const char *folder, const char *name)
{
    char *path = lks_format("%s/%s", *folder ? folder : ".", name);

    if (access(path, X_OK) == 0)
        return path;
    free(path);
    return NULL;
}

/* In the nearest bin/ above the library. Debian adds a suffix, and lets any MPI have the plain
 * name. */
static char *find_librarys_own(void)
{
    Dl_info library;
    char *folder = dladdr(dlsym(RTLD_DEFAULT, "MPI_Init"), &library)
                       ? realpath(library.dli_fname, NULL)
                       : NULL;
    char *found = NULL;

    for (char *slash; folder && !found && (slash = strrchr(folder, '/')) > folder;) {
        *slash = '\0';
        found = program_in(folder, "bin/mpirun.openmpi");
        found = found ? found : program_in(folder, "bin/mpirun");
    }
    free(folder);
    return found;
}

/* The first mpirun on PATH, if it is an MPI's own. Every MPI has an mpiexec beside it, and a user's
 * wrapper script has none. */
static char *find_installed(void)
{
    char *folders = lks_strdup(getenv("PATH") ? getenv("PATH") : "");
    char *mpirun = NULL, *folder = NULL;

    for (char *rest = folders; !mpirun && (folder = strsep(&rest, ":"));)
        mpirun = program_in(folder, "mpirun");

    char *mpiexec = mpirun ? program_in(folder, "mpiexec") : NULL;

    if (!mpiexec) {
        free(mpirun);
        mpirun = NULL;
    }
    free(mpiexec);
    free(folders);
    return mpirun;
}

static bool are_different_files(const char *one, const char *other)
{
    struct stat a, b;

    return stat(one, &a) == 0 && stat(other, &b) == 0 &&
           (a.st_dev != b.st_dev || a.st_ino != b.st_ino);
}

char *lks_mpirun_choose(void)
{
    char *first = find_installed(), *own = find_librarys_own();
    const bool foreign = first && own && are_different_files(first, own);
    char *chosen = lks_strdup(foreign ? own : "mpirun");

    if (foreign)
        lks_info("starting the workers with %s, as %s belongs to another MPI", own, first);
    free(first);
    free(own);
    return chosen;
}
