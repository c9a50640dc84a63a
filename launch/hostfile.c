#include "launch/hostfile.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "launch/small_file.h"

enum { MAX_BYTES = 1 << 20 };

/* Line ends are kept, so that mpirun's line numbers are the user's. */
static lks_status clean(const lks_buf *file, lks_buf *hosts, lks_error *err)
{
    static const char mark[] = "\xEF\xBB\xBF";
    const char *c = file->data + (strncmp(file->data, mark, strlen(mark)) == 0 ? strlen(mark) : 0);

    if (strlen(file->data) < file->size)
        return lks_fail(err, LKS_EFORMAT, "it holds NUL bytes, as UTF-16 does; save it as UTF-8");
    for (int line = 1; *c; line++) {
        for (; *c && !strchr("#\r\n", *c); c++) {
            if (*c != '\t' && (*c < ' ' || *c > '~'))
                return lks_fail(err, LKS_EFORMAT,
                                "line %d has a character that is not printable ASCII, such as a "
                                "no-break space",
                                line);
            lks_buf_putc(hosts, *c);
        }
        lks_buf_putc(hosts, '\n');
        c += strcspn(c, "\r\n");
        c += *c == '\r';
        c += *c == '\n';
    }
    if (!hosts->data || !hosts->data[strspn(hosts->data, " \t\n")])
        return lks_fail(err, LKS_EFORMAT, "it names no host");
    return LKS_OK;
}

lks_status lks_hostfile_read(const char *path, char **out, lks_error *err)
{
    lks_buf file = {0}, hosts = {0};
    lks_status rc = lks_read_small_file(path, MAX_BYTES, &file, err);

    if (rc == LKS_OK)
        rc = clean(&file, &hosts, err);
    lks_buf_free(&file);
    if (rc != LKS_OK)
        lks_buf_free(&hosts);
    *out = hosts.data;
    return rc == LKS_OK ? LKS_OK : lks_error_wrap(err, "cannot read the hostfile %s", path);
}

lks_status lks_hostfile_write(const char *path, const char *hosts, lks_error *err)
{
    FILE *file = fopen(path, "we");
    const int written = file ? fputs(hosts, file) : EOF;

    if (!file || fclose(file) != 0 || written == EOF)
        return lks_fail(err, LKS_EIO, "cannot copy the hostfile to %s: %s", path, strerror(errno));
    return LKS_OK;
}
