#include "model/files.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "base/mem.h"

enum { MAX_JSON_BYTES = 64 << 20 };

static lks_status map_descriptor(int fd, const char *path, lks_mapping *out, lks_error *err)
{
    static const char lfs[] = "version https://git-lfs.";
    struct stat st;

    if (fstat(fd, &st) != 0 || !S_ISREG(st.st_mode))
        return lks_fail(err, LKS_EFORMAT, "%s is not a regular file", path);
    if (st.st_size == 0)
        return lks_fail(err, LKS_EFORMAT, "%s is empty; download it again", path);

    const void *data = mmap(NULL, (size_t)st.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (data == MAP_FAILED)
        return lks_fail(err, LKS_EIO, "cannot map %s: %s", path, strerror(errno));
    *out = (lks_mapping){.data = data, .size = (size_t)st.st_size};
    if (out->size >= strlen(lfs) && memcmp(data, lfs, strlen(lfs)) == 0) {
        lks_unmap_file(out);
        return lks_fail(err, LKS_EFORMAT,
                        "%s is a Git LFS pointer, not the file itself; run `git lfs pull` there",
                        path);
    }
    return LKS_OK;
}

lks_status lks_map_file(const char *path, lks_mapping *out, lks_error *err)
{
    const int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* A FIFO must not hang us. */

    *out = (lks_mapping){0};
    if (fd < 0) {
        const int cause = errno;
        const lks_status status = cause == ENOENT ? LKS_ENOTFOUND : LKS_EIO;

        return lks_fail(err, status, "cannot read %s: %s", path, strerror(cause));
    }
    const lks_status rc = map_descriptor(fd, path, out, err);
    close(fd);
    return rc;
}

void lks_unmap_file(lks_mapping *mapping)
{
    if (mapping->data)
        munmap((void *)mapping->data, mapping->size);
    *mapping = (lks_mapping){0};
}

lks_status lks_parse_json(const char *name, const char *text, size_t size, json_t **out,
                          lks_error *err)
{
    json_error_t why;

    *out = NULL;
    if (size > MAX_JSON_BYTES)
        return lks_fail(err, LKS_EFORMAT, "%s is larger than %d MiB", name, MAX_JSON_BYTES >> 20);
    json_t *root = json_loadb(text, size, JSON_DECODE_INT_AS_REAL, &why);
    if (!root)
        return lks_fail(err, LKS_EFORMAT, "%s is not valid JSON: line %d: %s", name, why.line,
                        why.text);
    if (!json_is_object(root)) {
        json_decref(root);
        return lks_fail(err, LKS_EFORMAT, "%s is not a JSON object", name);
    }
    *out = root;
    return LKS_OK;
}

/* Python keeps the last of two such fields, so published files have them. But one that was added
 * by hand, above the "rope_scaling": null that was there, must not vanish without a word. */
void lks_warn_of_repeated_field(const char *path)
{
    json_error_t why;
    json_t *root = json_load_file(path, JSON_DECODE_INT_AS_REAL | JSON_REJECT_DUPLICATES, &why);

    if (!root && json_error_code(&why) == json_error_duplicate_key)
        lks_warn("%s: line %d: %s; only the last one counts", path, why.line, why.text);
    json_decref(root);
}

lks_status lks_read_json(const char *path, json_t **out, lks_error *err)
{
    lks_mapping text;

    *out = NULL;
    LKS_TRY(lks_map_file(path, &text, err));
    const lks_status rc = lks_parse_json(path, text.data, text.size, out, err);
    lks_unmap_file(&text);
    return rc;
}

char *lks_read_text(const char *path, size_t most)
{
    lks_mapping file;
    lks_error ignored;

    if (lks_map_file(path, &file, &ignored) != LKS_OK)
        return NULL;
    char *text = memcpy(lks_alloc(most + 1, 1), file.data, LKS_MIN(file.size, most));
    lks_unmap_file(&file);
    return text;
}

bool lks_file_exists(const char *dir, const char *name)
{
    char *path = lks_format("%s/%s", dir, name);
    struct stat st;
    const bool exists = lstat(path, &st) == 0;

    free(path);
    return exists;
}

bool lks_is_inner_path(const char *name)
{
    for (const char *part = name;; part++) {
        const size_t length = strcspn(part, "/");

        if (length > NAME_MAX || (length <= 2 && strspn(part, ".") == length))
            return false; /* "", "." or ".." */
        part += length;
        if (!*part)
            return true;
    }
}
