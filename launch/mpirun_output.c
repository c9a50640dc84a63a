#include "launch/mpirun_output.h"

#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/mem.h"
#include "launch/process.h"
#include "launch/small_file.h"

/* The number after `label` in a file of /proc/PID, or 0. */
static long read_number(pid_t pid, const char *file, const char *label, int base)
{
    char *path = lks_format("/proc/%d/%s", pid, file);
    lks_buf text = {0};
    lks_error err;
    const bool read = lks_read_small_file(path, 1 << 20, &text, &err) == LKS_OK && text.size;
    const char *found = read ? strstr(text.data, label) : NULL;
    const long number = found ? strtol(found + strlen(label), NULL, base) : 0;

    lks_buf_free(&text);
    free(path);
    return number;
}

static pid_t parent_of(pid_t pid)
{
    return (pid_t)read_number(pid, "status", "\nPPid:", 10);
}

static bool runs_one_of(pid_t pid, const char *const names[2])
{
    char link[64], program[PATH_MAX] = "";

    snprintf(link, sizeof link, "/proc/%d/exe", pid);
    return readlink(link, program, sizeof program - 1) > 0 &&
           (strcmp(basename(program), names[0]) == 0 || strcmp(basename(program), names[1]) == 0);
}

/* What mpirun runs as in Open MPI 4 and 5, and what stands in for it on other hosts. */
static const char *const mpiruns[] = {"orterun", "prte"}, *const daemons[] = {"orted", "prted"};

/* There may be a wrapper script in between. 0 if there is none in sight. */
static pid_t find_launcher(void)
{
    pid_t pid = getppid();

    while (pid && !runs_one_of(pid, mpiruns) && !runs_one_of(pid, daemons))
        pid = parent_of(pid);
    return pid;
}

/* How many descriptors a process has for a file; -1 if they cannot be seen. */
static int count_descriptors(pid_t pid, const struct stat *file)
{
    char pattern[64];
    glob_t found;
    struct stat st;

    snprintf(pattern, sizeof pattern, "/proc/%d/fd/*", pid);

    int count = glob(pattern, GLOB_NOSORT, NULL, &found) == 0 ? 0 : -1;

    for (size_t i = 0; count >= 0 && i < found.gl_pathc; i++)
        count += stat(found.gl_pathv[i], &st) == 0 && st.st_dev == file->st_dev &&
                 st.st_ino == file->st_ino;
    globfree(&found);
    return count;
}

/* mpirun gives a rank a pseudo-terminal, or else a pipe. A wrapper may have redirected it since. */
static bool leads_to(pid_t launcher)
{
    struct stat own;

    return isatty(STDOUT_FILENO) || (fstat(STDOUT_FILENO, &own) == 0 && S_ISFIFO(own.st_mode) &&
                                     count_descriptors(launcher, &own) != 0);
}

static bool is_asked_to_edit(void)
{
    return getenv("OMPI_MCA_orte_tag_output") || getenv("OMPI_MCA_orte_timestamp_output") ||
           getenv("OMPI_MCA_orte_output_filename") || getenv("OMPI_MCA_orte_xml_output");
}

/* The very same open file. Yama and the seccomp filters of containers forbid this. */
static int share_output(pid_t mpirun)
{
    int process = lks_process_fd(mpirun);
    const int fd = (int)syscall(SYS_pidfd_getfd, process, STDOUT_FILENO, 0);

    lks_close(&process);
    return fd;
}

/* A file that is opened again has a position of its own, so whoever wrote at the old one would
 * overwrite the results: mpirun, for its errors or a wrapper's words, or the shell after it. */
static bool has_other_writers(pid_t mpirun, const struct stat *file)
{
    return getppid() != mpirun || count_descriptors(mpirun, file) != 1 ||
           count_descriptors(parent_of(mpirun), file) != 0;
}

static int reopen_output(pid_t mpirun)
{
    const long flags = read_number(mpirun, "fdinfo/1", "\nflags:", 8);
    char path[64];
    struct stat file;

    snprintf(path, sizeof path, "/proc/%d/fd/1", mpirun);
    if ((flags & O_ACCMODE) == O_RDONLY || stat(path, &file) != 0 ||
        (S_ISREG(file.st_mode) && !(flags & O_APPEND) && has_other_writers(mpirun, &file)))
        return -1;

    /* Without O_NONBLOCK, a named pipe whose reader has gone would wait for another. */
    const int fd = open(path, O_WRONLY | O_NONBLOCK | O_NOCTTY);

    if (fd >= 0)
        fcntl(fd, F_SETFL, O_APPEND);
    return fd;
}

bool lks_bypass_mpirun(void)
{
    const pid_t launcher = find_launcher();

    if (!leads_to(launcher))
        return true;
    if (!runs_one_of(launcher, mpiruns) || is_asked_to_edit())
        return false;

    int fd = share_output(launcher);

    if (fd < 0)
        fd = reopen_output(launcher);

    /* A rank is in the background of mpirun's terminal, and could be stopped for writing to it. */
    const bool safe = fd >= 0 && (isatty(fd) || dup2(fd, STDOUT_FILENO) >= 0);

    lks_close(&fd);
    return safe;
}
