#include "cli/sink.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/mem.h"

enum { CHECK_SECONDS = 1 }; /* between two looks for the file in its folder */

static lks_status cannot_write(const lks_sink *sink, lks_error *err)
{
    return lks_fail(err, LKS_EIO, "cannot write %s: %s", sink->name, strerror(errno));
}

static bool is_same_file(const char *path, const struct stat *other)
{
    struct stat st;

    return (strcmp(path, "-") == 0 ? fstat(STDIN_FILENO, &st) : stat(path, &st)) == 0 &&
           st.st_dev == other->st_dev && st.st_ino == other->st_ino;
}

/* Names the open file, even once it is in no folder. The caller frees it. */
static char *descriptor_path(int fd)
{
    return lks_format("/proc/self/fd/%d", fd);
}

/* NULL if the file is in no folder. */
static char *find_path(int fd)
{
    char *link = descriptor_path(fd), *path = realpath(link, NULL);

    free(link);
    return path;
}

static lks_status open_output(lks_sink *sink, const char *path, int access, const char *input,
                              lks_error *err)
{
    struct stat output;

    *sink = (lks_sink){.name = "standard output", .fd = STDOUT_FILENO};
    if (path && strcmp(path, "-") != 0) {
        sink->name = path;
        sink->fd = open(path, access | O_CREAT | O_CLOEXEC, 0666);
        sink->owned = sink->fd >= 0;
    }
    if (sink->fd < 0 || fstat(sink->fd, &output) != 0)
        return cannot_write(sink, err);
    sink->regular = S_ISREG(output.st_mode);
    sink->file = sink->owned && sink->regular;
    sink->terminal = isatty(sink->fd);
    if (sink->regular && input && is_same_file(input, &output))
        return lks_fail(err, LKS_EINVAL, "%s is also the input: write the results to another file",
                        sink->name);
    /* Some network file systems have no locks, which is no reason not to write to them. */
    if (sink->file && flock(sink->fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return lks_fail(err, LKS_ESTATE,
                        "another run is writing %s: wait for it to end, or choose another file",
                        sink->name);
    if (sink->regular) {
        sink->path = sink->owned ? lks_strdup(path) : find_path(sink->fd);
        sink->size = sink->file ? lseek(sink->fd, 0, SEEK_END) : 0;
    }
    sink->to_cut = sink->size > 0;
    return LKS_OK;
}

lks_status lks_sink_open(lks_sink *sink, const char *path, bool overwrite, const char *input,
                         lks_error *err)
{
    LKS_TRY(open_output(sink, path, O_WRONLY, input, err));
    if (sink->to_cut && !overwrite)
        return lks_fail(err, LKS_EEXIST,
                        "%s is not empty: choose another file, or pass --overwrite to replace it",
                        sink->name);
    return LKS_OK;
}

lks_status lks_sink_reopen(lks_sink *sink, const char *path, const char *input, lks_error *err)
{
    LKS_TRY(open_output(sink, path, O_RDWR, input, err));
    return sink->file ? LKS_OK
                      : lks_fail(err, LKS_EINVAL, "cannot resume %s, which is not a regular file",
                                 sink->name);
}

void lks_sink_keep(lks_sink *sink, size_t size)
{
    sink->kept = size;
}

/* A new file named PATH.LABEL-XXXXXX, locked, and with the sink's permissions. The caller frees
 * *name, even if it returns -1. */
static int create_beside(const lks_sink *sink, const char *path, const char *label, char **name)
{
    struct stat st;

    *name = lks_format("%s.%s-XXXXXX", path, label);

    const int fd = mkostemp(*name, O_CLOEXEC);

    if (fd >= 0 && fstat(sink->fd, &st) == 0) {
        fchmod(fd, st.st_mode & ACCESSPERMS);
        flock(fd, LOCK_EX | LOCK_NB);
    }
    return fd;
}

static void switch_to(lks_sink *sink, int fd)
{
    if (sink->owned)
        close(sink->fd);
    sink->fd = fd;
    sink->owned = sink->file = true;
    sink->size = lseek(fd, 0, SEEK_END);
}

static bool write_pieces(int fd, const lks_text *pieces, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        for (size_t done = 0; done < pieces[i].size;) {
            const ssize_t wrote = write(fd, pieces[i].data + done, pieces[i].size - done);

            if (wrote < 0)
                return false;
            done += (size_t)wrote;
        }
    }
    return fdatasync(fd) == 0;
}

static bool copy_file(int from, int to)
{
    char *path = descriptor_path(from);
    const int readable = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t copied = -1;

    while (readable >= 0 && (copied = sendfile(to, readable, NULL, 1 << 30)) > 0)
        continue;
    if (readable >= 0)
        close(readable);
    free(path);
    return copied == 0;
}

/* What was written lives only as long as the descriptor. The folder may have gone with it. */
static lks_status rescue(lks_sink *sink, lks_error *err)
{
    char *name;
    int fd = create_beside(sink, sink->path, "rescued", &name);

    if (fd < 0) {
        const char *folder = getenv("TMPDIR");
        char *elsewhere = lks_format("%s/results", folder && *folder ? folder : P_tmpdir);

        free(name);
        fd = create_beside(sink, elsewhere, "rescued", &name);
        fchmod(fd, S_IRUSR | S_IWUSR); /* Its folder may have been what kept others out. */
        free(elsewhere);
    }
    if (fd < 0 || !copy_file(sink->fd, fd)) {
        lks_error_set(err, LKS_EIO,
                      "another program removed or replaced %s, and its results cannot be copied "
                      "to %s: %s",
                      sink->path, name, strerror(errno));
        if (fd >= 0)
            close(fd);
        free(name);
        return LKS_EIO;
    }
    lks_warn("another program removed or replaced %s: all results go to %s instead", sink->path,
             name);
    switch_to(sink, fd);
    free(sink->rescued);
    sink->name = sink->rescued = name;
    return LKS_OK;
}

static lks_status check_path(lks_sink *sink, lks_error *err)
{
    struct stat st;

    sink->checked = lks_now();
    if (!sink->path || fstat(sink->fd, &st) != 0 ||
        is_same_file(sink->rescued ? sink->rescued : sink->path, &st))
        return LKS_OK;
    return rescue(sink, err);
}

lks_status lks_sink_check(lks_sink *sink, lks_error *err)
{
    struct statx st;

    /* Not fstat, which on NFS would wait for every write so far to reach the server. */
    if (!sink->regular || statx(sink->fd, "", AT_EMPTY_PATH, STATX_SIZE, &st) != 0)
        return LKS_OK;

    const int64_t size = (int64_t)st.stx_size;

    /* Standard error may go to the same file as standard output. */
    if (size < sink->size || (size > sink->size && sink->file))
        return lks_fail(err, LKS_ESTATE,
                        "another program %s %s during the run, so it lacks results: see what is "
                        "in it, and then run again with --resume or --overwrite",
                        size < sink->size ? "cut" : "wrote to", sink->name);
    return LKS_OK;
}

lks_status lks_sink_replace(lks_sink *sink, const lks_text *pieces, size_t count, lks_error *err)
{
    LKS_TRY(lks_sink_check(sink, err));
    LKS_TRY(check_path(sink, err));

    char *path = realpath(sink->name, NULL), *name = NULL; /* A symbolic link stays one. */
    const int fd = path ? create_beside(sink, path, "new", &name) : -1;
    lks_status rc = LKS_OK;

    if (fd >= 0 && write_pieces(fd, pieces, count) && rename(name, path) == 0) {
        switch_to(sink, fd);
        sink->kept = (size_t)sink->size;
    } else {
        rc = lks_fail(err, LKS_EIO, "cannot write a new %s beside the old: %s", sink->name,
                      strerror(errno));
        if (fd >= 0) {
            unlink(name);
            close(fd);
        }
    }
    free(name);
    free(path);
    return rc;
}

/* The last line that is kept may lack its newline. */
static bool cut(lks_sink *sink)
{
    const off_t end = (off_t)sink->kept;
    char last = '\n';
    const bool done = ftruncate(sink->fd, end) == 0 && lseek(sink->fd, end, SEEK_SET) == end &&
                      (end == 0 || pread(sink->fd, &last, 1, end - 1) == 1) &&
                      (last == '\n' || write(sink->fd, "\n", 1) == 1);

    sink->size = end + (last != '\n');
    return done;
}

static void remove_partial_result(const lks_sink *sink)
{
    const off_t end = lseek(sink->fd, 0, SEEK_CUR) - (off_t)sink->written;

    if (sink->file && ftruncate(sink->fd, end) != 0)
        lks_warn("%s may end in part of a result", sink->name);
}

lks_status lks_sink_flush(lks_sink *sink, lks_error *err)
{
    struct pollfd output = {.fd = sink->fd, .events = POLLOUT};

    LKS_TRY(lks_sink_check(sink, err));
    if (sink->to_cut || lks_now() >= sink->checked + CHECK_SECONDS)
        LKS_TRY(check_path(sink, err));
    if (sink->to_cut && !cut(sink))
        return cannot_write(sink, err);
    sink->to_cut = false;
    while (sink->written < sink->pending.size) {
        const size_t left = sink->pending.size - sink->written;

        /* O_NONBLOCK would reach all who share the descriptor. A writable pipe takes PIPE_BUF. */
        if (!sink->regular && poll(&output, 1, 0) <= 0)
            return LKS_OK;

        const ssize_t wrote = write(sink->fd, sink->pending.data + sink->written,
                                    sink->regular ? left : LKS_MIN(left, PIPE_BUF));

        if (wrote < 0 && (errno == EINTR || errno == EAGAIN))
            return LKS_OK;
        if (wrote < 0) {
            const lks_status rc = cannot_write(sink, err);

            remove_partial_result(sink);
            return rc;
        }
        sink->written += (size_t)wrote;
        sink->size += wrote;
    }
    sink->written = 0;
    lks_buf_truncate(&sink->pending, 0);
    return LKS_OK;
}

lks_status lks_sink_drain(lks_sink *sink, lks_error *err)
{
    do {
        poll(&(struct pollfd){.fd = sink->fd, .events = POLLOUT}, 1, -1);
        LKS_TRY(lks_sink_flush(sink, err));
    } while (sink->pending.size > 0);
    return LKS_OK;
}

static lks_status finish_file(lks_sink *sink, lks_error *err)
{
    LKS_TRY(check_path(sink, err));
    LKS_TRY(lks_sink_check(sink, err));
    if (fdatasync(sink->fd) != 0 && errno != EINVAL)
        return cannot_write(sink, err);
    if (sink->rescued)
        return lks_fail(err, LKS_EIO,
                        "another program removed or replaced %s during the run: the results are "
                        "in %s",
                        sink->path, sink->rescued);
    return LKS_OK;
}

lks_status lks_sink_close(lks_sink *sink, lks_error *err)
{
    lks_status rc = sink->regular && sink->size > 0 ? finish_file(sink, err) : LKS_OK;

    if (sink->owned && close(sink->fd) != 0 && rc == LKS_OK)
        rc = cannot_write(sink, err);
    lks_buf_free(&sink->pending);
    free(sink->path);
    free(sink->rescued);
    *sink = (lks_sink){0};
    return rc;
}
