#include "model/hub/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/buf.h"
#include "base/log.h"
#include "base/mem.h"
#include "model/files.h"
#include "model/hub/blob.h"

bool lks_is_hex(const char *text, size_t digits)
{
    return strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

lks_cache lks_cache_open(const char *root, const char *repo)
{
    const int owner = (int)strcspn(repo, "/");
    char *folder = repo[owner] ? lks_format("models--%.*s--%s", owner, repo, repo + owner + 1)
                               : lks_format("models--%s", repo);
    const lks_cache cache = {.dir = lks_format("%s/%s", root, folder),
                             .locks = lks_format("%s/.locks/%s", root, folder)};

    free(folder);
    return cache;
}

void lks_cache_close(lks_cache *cache)
{
    free(cache->dir);
    free(cache->locks);
    free(cache->snapshot);
    *cache = (lks_cache){0};
}

static lks_status cannot_write(const char *path, lks_error *err)
{
    return lks_fail(err, LKS_EIO, "cannot write %s: %s; HF_HOME chooses another cache", path,
                    strerror(errno));
}

/* Makes the folders that lead to `path`. A failure shows when the path is used. */
static void make_parents(char *path)
{
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0777);
        *slash = '/';
    }
}

/* -1 if there is no such file. */
static int64_t file_size(const char *dir, const char *folder, const char *name, const char *suffix)
{
    char *path = lks_format("%s/%s/%s%s", dir, folder, name, suffix);
    struct stat st;
    const bool found = stat(path, &st) == 0 && S_ISREG(st.st_mode);

    free(path);
    return found ? st.st_size : -1;
}

/* The commit that a ref holds, for the caller to free, or NULL. */
static char *read_ref(const lks_cache *cache, const char *revision)
{
    char *path = lks_format("%s/refs/%s", cache->dir, revision);
    char *commit = lks_read_text(path, LKS_SHA1_DIGITS);

    free(path);
    return commit;
}

bool lks_cache_choose(lks_cache *cache, const char *revision)
{
    char *commit =
        lks_is_hex(revision, LKS_SHA1_DIGITS) ? lks_strdup(revision) : read_ref(cache, revision);
    const bool found = commit && lks_is_hex(commit, LKS_SHA1_DIGITS);

    if (found) {
        memcpy(cache->commit, commit, sizeof cache->commit);
        free(cache->snapshot);
        cache->snapshot = lks_format("%s/snapshots/%s", cache->dir, commit);
    }
    free(commit);
    return found;
}

bool lks_cache_has(const lks_cache *cache, const char *name)
{
    return file_size(cache->snapshot, ".", name, "") >= 0;
}

static char *absence_path(const lks_cache *cache, const char *name)
{
    return lks_format("%s/.no_exist/%s/%s", cache->dir, cache->commit, name);
}

bool lks_cache_knows_absent(const lks_cache *cache, const char *name)
{
    char *path = absence_path(cache, name);
    const bool absent = access(path, F_OK) == 0;

    free(path);
    return absent;
}

void lks_cache_note_absent(const lks_cache *cache, const char *name)
{
    char *path = absence_path(cache, name);

    make_parents(path);
    const int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (fd >= 0)
        close(fd);
    free(path);
}

/* A name that no other process uses, though it be in another container or on another host. */
static char *temporary_path(const lks_cache *cache)
{
    char host[HOST_NAME_MAX + 1] = "";

    gethostname(host, sizeof host - 1);
    return lks_format("%s/.tmp-%s-%d", cache->dir, host, (int)getpid());
}

static bool write_text(const char *path, const char *text)
{
    FILE *file = fopen(path, "we");

    if (!file)
        return false;
    const bool written = fputs(text, file) >= 0;
    return fclose(file) == 0 && written;
}

/* Makes `path` a link to `text`, or a file that holds it, in one step. Frees `path`. */
static lks_status publish(const lks_cache *cache, char *path, const char *text, bool link,
                          lks_error *err)
{
    char *temporary = temporary_path(cache);
    lks_status rc = LKS_OK;

    make_parents(path);
    unlink(temporary);
    const bool made = link ? symlink(text, temporary) == 0 : write_text(temporary, text);
    if (!made || rename(temporary, path) != 0) {
        rc = cannot_write(path, err);
        unlink(temporary);
    }
    free(temporary);
    free(path);
    return rc;
}

lks_status lks_cache_set_ref(const lks_cache *cache, const char *revision, lks_error *err)
{
    char *old = read_ref(cache, revision);
    const bool current = strcmp(old ? old : revision, cache->commit) == 0;

    free(old);
    if (current) /* So a full cache may be read-only. */
        return LKS_OK;
    return publish(cache, lks_format("%s/refs/%s", cache->dir, revision), cache->commit, false,
                   err);
}

static bool has_blob(const lks_cache *cache, const lks_remote_file *file)
{
    return file_size(cache->dir, "blobs", file->etag, "") == file->size;
}

int64_t lks_cache_missing_bytes(const lks_cache *cache, const lks_remote_file *file)
{
    const int64_t partial = file_size(cache->dir, "blobs", file->etag, ".incomplete");

    return has_blob(cache, file) ? 0 : file->size - LKS_MIN(LKS_MAX(partial, 0), file->size);
}

lks_status lks_cache_check_space(const lks_cache *cache, uint64_t bytes, lks_error *err)
{
    char *blobs = lks_format("%s/blobs/", cache->dir);
    struct statvfs disk;

    make_parents(blobs);
    /* Some network file systems report no blocks at all. */
    const bool known = statvfs(blobs, &disk) == 0 && disk.f_blocks > 0;
    free(blobs);
    if (!known || bytes <= (uint64_t)disk.f_bavail * disk.f_frsize)
        return LKS_OK;
    return lks_fail(err, LKS_EFULL,
                    "not enough disk space: the download needs %.2f GB, and %s has %.2f GB free; "
                    "HF_HOME chooses another cache",
                    1e-9 * (double)bytes, cache->dir,
                    1e-9 * (double)disk.f_bavail * (double)disk.f_frsize);
}

/* Closing *fd releases the lock. Where a file system has no locks, the checksum still guards. */
static lks_status lock_blob(const lks_cache *cache, const lks_remote_file *file, int *fd,
                            lks_error *err)
{
    char *path = lks_format("%s/%s.lock", cache->locks, file->etag);

    make_parents(path);
    *fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0664);
    const lks_status rc = *fd < 0 ? cannot_write(path, err) : LKS_OK;
    if (rc == LKS_OK && flock(*fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        lks_info("waiting for another process that is downloading %s", file->name);
        while (flock(*fd, LOCK_EX) != 0 && errno == EINTR)
            continue;
    }
    free(path);
    return rc;
}

static lks_status link_blob(const lks_cache *cache, const lks_remote_file *file, lks_error *err)
{
    lks_buf target = {0};

    for (const char *c = file->name; *c; c++)
        lks_buf_puts(&target, *c == '/' ? "../" : "");
    lks_buf_printf(&target, "../../blobs/%s", file->etag);

    char *path = lks_format("%s/%s", cache->snapshot, file->name);
    const lks_status rc = publish(cache, path, target.data, true, err);
    lks_buf_free(&target);
    return rc;
}

lks_status lks_cache_fetch(const lks_cache *cache, const lks_remote_file *file,
                           lks_hub_client *http, const char *url, lks_error *err)
{
    lks_status rc = LKS_OK;
    int lock;

    LKS_TRY(lock_blob(cache, file, &lock, err));
    if (!has_blob(cache, file)) {
        char *path = lks_format("%s/blobs/%s", cache->dir, file->etag);
        char *partial = lks_format("%s.incomplete", path);

        make_parents(path);
        rc = lks_blob_download(http, url, file, partial, path, err);
        free(partial);
        free(path);
    }
    if (rc == LKS_OK)
        rc = link_blob(cache, file, err);
    close(lock);
    return rc;
}
