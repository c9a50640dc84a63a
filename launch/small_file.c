#include "launch/small_file.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

lks_status lks_read_small_file(const char *path, size_t most, lks_buf *out, lks_error *err)
{
    FILE *file = fopen(path, "re");
    lks_status rc = LKS_OK;
    char bytes[4096];

    if (!file)
        return lks_fail(err, LKS_ENOTFOUND, "%s", strerror(errno));
    do
        lks_buf_add(out, bytes, fread(bytes, 1, sizeof bytes, file));
    while (out->size <= most && !feof(file) && !ferror(file));
    if (ferror(file))
        rc = lks_fail(err, LKS_EIO, "%s", strerror(errno));
    else if (out->size > most)
        rc = lks_fail(err, LKS_EFULL, "it is larger than the limit of %zu KiB", most >> 10);
    fclose(file);
    return rc;
}
