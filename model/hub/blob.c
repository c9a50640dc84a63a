#include "model/hub/blob.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/mem.h"

enum { READ_BYTES = 1 << 20 };

static bool hash_contents(EVP_MD_CTX *hash, int fd, int64_t size)
{
    char *buffer = lks_alloc(READ_BYTES, 1);
    lks_progress progress;
    int64_t done = 0;

    lks_progress_start(&progress, "verifying", NULL, 0, (uint64_t)size);
    for (ssize_t n; (n = pread(fd, buffer, READ_BYTES, done)) > 0; done += n) {
        if (!EVP_DigestUpdate(hash, buffer, (size_t)n))
            break;
        lks_progress_update(&progress, (uint64_t)done);
    }
    lks_progress_clear(&progress);
    free(buffer);
    return done == size;
}

/* Git hashes "blob SIZE\0" and then the contents. LFS hashes the contents alone. */
static bool matches_etag(int fd, const lks_remote_file *file)
{
    const bool git = strlen(file->etag) == LKS_SHA1_DIGITS;
    char header[32], hex[2 * EVP_MAX_MD_SIZE + 1] = "";
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length = 0;
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    const int header_bytes = snprintf(header, sizeof header, "blob %" PRId64, file->size) + 1;
    const bool hashed = hash && EVP_DigestInit_ex(hash, git ? EVP_sha1() : EVP_sha256(), NULL) &&
                        EVP_DigestUpdate(hash, header, git ? (size_t)header_bytes : 0) &&
                        hash_contents(hash, fd, file->size) &&
                        EVP_DigestFinal_ex(hash, digest, &length);

    EVP_MD_CTX_free(hash);
    for (size_t i = 0; i < length; i++)
        snprintf(hex + 2 * i, 3, "%02x", digest[i]);
    return hashed && strcmp(hex, file->etag) == 0;
}

/* LKS_EFORMAT means that the bytes are wrong. */
static lks_status complete(lks_hub_client *http, const char *url, const lks_remote_file *file,
                           int fd, int64_t have, lks_error *err)
{
    lks_http_sink sink = {.fd = fd, .done = have, .size = file->size};

    if (ftruncate(fd, have) != 0)
        return lks_fail(err, LKS_EIO, "cannot write to the cache: %s", strerror(errno));
    lks_progress_start(&sink.progress, file->name, NULL, (uint64_t)have, (uint64_t)file->size);
    if (have < file->size)
        LKS_TRY(lks_http_get(http, url, &sink, err));
    if (!matches_etag(fd, file))
        return lks_fail(err, LKS_EFORMAT, "what %s sent does not match its checksum %s",
                        lks_http_site(http), file->etag);
    return LKS_OK;
}

lks_status lks_blob_download(lks_hub_client *http, const char *url, const lks_remote_file *file,
                             const char *partial, const char *path, lks_error *err)
{
    const int fd = open(partial, O_RDWR | O_CREAT | O_CLOEXEC, 0666);

    if (fd < 0)
        return lks_fail(err, LKS_EIO, "cannot write %s: %s", partial, strerror(errno));

    const int64_t end = lseek(fd, 0, SEEK_END), have = end > 0 && end <= file->size ? end : 0;
    lks_status rc = complete(http, url, file, fd, have, err);
    if (rc == LKS_EFORMAT && have > 0) {
        lks_warn("the earlier part of %s was damaged; starting it again", file->name);
        rc = complete(http, url, file, fd, 0, err);
    }
    if (rc == LKS_EFORMAT)
        unlink(partial);
    if (rc == LKS_OK && (fsync(fd) != 0 || rename(partial, path) != 0))
        rc = lks_fail(err, LKS_EIO, "cannot write %s: %s", path, strerror(errno));
    close(fd);
    return rc;
}
