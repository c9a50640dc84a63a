#include "launch/program.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/mem.h"
#include "base/module.h"

static const char *const module_names[] = {"cuda", "nccl"};
static int modules[LKS_COUNT(module_names)]; /* descriptors; -1 for one that was not built */
static char path[PATH_MAX], proc[PATH_MAX];  /* the second is /proc/PID */

lks_status lks_program_hold(lks_error *err)
{
    if (!realpath("/proc/self/exe", path) || !realpath("/proc/self", proc))
        return lks_fail(err, LKS_EIO, "cannot find this program's file to start the workers: %s",
                        strerror(errno));
    for (size_t i = 0; i < LKS_COUNT(modules); i++) {
        char *file = lks_module_find(module_names[i]);

        modules[i] = file ? open(file, O_RDONLY | O_CLOEXEC) : -1;
        free(file);
    }
    return LKS_OK;
}

const char *lks_program_path(void)
{
    return path;
}

static void link_module(const char *folder, const char *name, int fd)
{
    char *target = lks_format("%s/fd/%d", proc, fd);
    char *link = lks_format("%s/" LKS_MODULE_FILE, folder, name);

    (void)!symlink(target, link); /* Without the link, a worker looks beside the program. */
    free(target);
    free(link);
}

/* The entries of /proc lead to the open files themselves, deleted or not. */
char *lks_program_link(const char *folder)
{
    char *target = lks_format("%s/exe", proc), *link = lks_format("%s/lockstep", folder);
    /* Others may not follow those of a program with capabilities or a set-user-ID bit. */
    const bool linked = prctl(PR_GET_DUMPABLE) == 1 && symlink(target, link) == 0;

    free(target);
    if (!linked) {
        free(link);
        return lks_strdup(path);
    }
    for (size_t i = 0; i < LKS_COUNT(modules); i++) {
        if (modules[i] >= 0)
            link_module(folder, module_names[i], modules[i]);
    }
    return link;
}
