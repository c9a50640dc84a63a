#include "cli/lines.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/mem.h"

enum { READ_BYTES = 1 << 16 };

struct lks_lines_watch {
    int64_t start, end; /* of what has been read */
    XXH3_state_t *hash; /* of that */
    struct stat seen;   /* the file, when it last was known to hold that */
};

lks_status lks_lines_open(lks_lines *lines, const char *path, lks_error *err)
{
    *lines = (lks_lines){.name = "standard input", .fd = STDIN_FILENO};
    if (strcmp(path, "-") == 0)
        return LKS_OK;
    lines->name = path;
    lines->fd = open(path, O_RDONLY | O_CLOEXEC);
    if (lines->fd < 0)
        return lks_fail(err, LKS_EIO, "cannot read %s: %s", path, strerror(errno));
    lines->owned = true;
    return LKS_OK;
}

static bool starts_with(const char *text, size_t size, const char *prefix)
{
    return size >= strlen(prefix) && memcmp(text, prefix, strlen(prefix)) == 0;
}

static lks_status check_encoding(const char *name, const char *text, size_t size, lks_error *err)
{
    static const char utf16[] = "is UTF-16 or UTF-32: save it as UTF-8, or convert it with iconv";
    static const char packed[] = "is compressed: unpack it, or pipe it to standard input";
    static const struct {
        const char *magic, *what;
    } formats[] = {
        {"\xff\xfe", utf16},          {"\xfe\xff", utf16},    {"\x1f\x8b", packed},
        {"\x28\xb5\x2f\xfd", packed}, {"PK\x03\x04", packed}, {"PAR1", "is Parquet, not text"},
    };

    for (size_t i = 0; i < LKS_COUNT(formats); i++)
        if (starts_with(text, size, formats[i].magic))
            return lks_fail(err, LKS_EFORMAT, "%s %s", name, formats[i].what);
    if (size >= 2 && (!text[0] || !text[1]))
        return lks_fail(err, LKS_EFORMAT, "%s %s", name, utf16);
    return LKS_OK;
}

static XXH3_state_t *start_hash(void)
{
    XXH3_state_t *state = XXH3_createState();

    if (XXH3_64bits_reset(state) != XXH_OK)
        abort(); /* out of memory */
    return state;
}

/* Reads it all again, so that `touch` or a further line does not stop a long run. */
static bool holds_what_was_read(const lks_lines *lines)
{
    const struct lks_lines_watch *watch = lines->watch;
    XXH3_state_t *hash = start_hash();
    char chunk[READ_BYTES];

    for (int64_t at = watch->start, got; at < watch->end; at += got) {
        got = pread(lines->fd, chunk, (size_t)LKS_MIN(watch->end - at, READ_BYTES), at);
        if (got <= 0)
            break;
        XXH3_64bits_update(hash, chunk, (size_t)got);
    }

    const bool same = XXH3_64bits_digest(hash) == XXH3_64bits_digest(watch->hash);

    XXH3_freeState(hash);
    return same;
}

/* Takes note of what was just read, which may be nothing. */
static lks_status check_unchanged(lks_lines *lines, const char *chunk, size_t size, lks_error *err)
{
    struct lks_lines_watch *watch = lines->watch;
    struct stat now;

    XXH3_64bits_update(watch->hash, chunk, size);
    watch->end += (int64_t)size;
    if (fstat(lines->fd, &now) != 0)
        return lks_fail(err, LKS_EIO, "cannot read %s: %s", lines->name, strerror(errno));
    if (now.st_size == watch->seen.st_size && now.st_ctim.tv_sec == watch->seen.st_ctim.tv_sec &&
        now.st_ctim.tv_nsec == watch->seen.st_ctim.tv_nsec)
        return LKS_OK;
    if (!holds_what_was_read(lines))
        return lks_fail(err, LKS_ESTATE,
                        "another program rewrote %s during the run: the results are those of the "
                        "first %" PRIu64 " lines as they were before",
                        lines->name, lines->number);
    watch->seen = now;
    return LKS_OK;
}

/* *ready is false if there was nothing to read yet. */
static lks_status fill(lks_lines *lines, bool wait, bool *ready, lks_error *err)
{
    struct pollfd input = {.fd = lines->fd, .events = POLLIN};
    char chunk[READ_BYTES];

    *ready = poll(&input, 1, wait ? -1 : 0) > 0;
    if (!*ready)
        return wait ? lks_fail(err, LKS_ECANCELLED, "interrupted") : LKS_OK;

    const ssize_t got = read(lines->fd, chunk, sizeof chunk);

    if (got < 0 && errno != EINTR && errno != EAGAIN)
        return lks_fail(err, LKS_EIO, "cannot read %s: %s", lines->name, strerror(errno));
    if (got >= 0 && lines->watch)
        LKS_TRY(check_unchanged(lines, chunk, (size_t)got, err));
    lines->at_end = got == 0;
    if (got <= 0)
        return LKS_OK;
    lks_buf_drop(&lines->data, lines->start);
    lines->scanned -= lines->start;
    lines->start = 0;
    if (lines->data.size > LKS_MAX_LINE_BYTES) {
        lines->too_long = true;
        lines->scanned = 0;
        lks_buf_truncate(&lines->data, 0);
    }
    lks_buf_add(&lines->data, chunk, (size_t)got);
    if (lines->number > 0 || lines->too_long)
        return LKS_OK;
    return check_encoding(lines->name, lines->data.data, lines->data.size, err);
}

static bool is_blank(char c)
{
    return c == ' ' || c == '\t' || c == '\x1a'; /* DOS tools end a file with Ctrl-Z. */
}

static void trim(lks_line *line)
{
    static const char bom[] = "\xef\xbb\xbf"; /* On any line: files get joined. */

    while (line->size > 0 && (is_blank(*line->text) || starts_with(line->text, line->size, bom))) {
        const size_t skipped = is_blank(*line->text) ? 1 : strlen(bom);

        line->text += skipped;
        line->size -= skipped;
    }
    while (line->size > 0 && is_blank(line->text[line->size - 1]))
        line->size--;
}

/* Takes the next line of the buffer, blank or not. False if it holds no whole line. */
static bool cut(lks_lines *lines, lks_line *line)
{
    const char *data = lines->data.data;
    const size_t size = lines->data.size;

    if (lines->after_cr && lines->start < size) {
        lines->after_cr = false;
        if (data[lines->start] == '\n')
            lines->scanned = ++lines->start;
    }

    size_t end = lines->scanned;

    while (end < size && data[end] != '\n' && data[end] != '\r')
        end++;
    lines->scanned = end;
    if (end == size && (!lines->at_end || lines->start == size))
        return false;
    *line = (lks_line){LKS_LINE, ++lines->number, data + lines->start, end - lines->start};
    if (lines->too_long || line->size > LKS_MAX_LINE_BYTES)
        *line = (lks_line){.kind = LKS_LINE_TOO_LONG, .number = line->number};
    trim(line);
    lines->too_long = false;
    lines->after_cr = end < size && data[end] == '\r';
    lines->start = lines->scanned = LKS_MIN(end + 1, size);
    return true;
}

lks_status lks_lines_next(lks_lines *lines, bool wait, lks_line *line, lks_error *err)
{
    for (bool ready = true; ready;) {
        while (cut(lines, line))
            if (line->size > 0 || line->kind == LKS_LINE_TOO_LONG)
                return LKS_OK;
        if (lines->at_end)
            break;
        LKS_TRY(fill(lines, wait, &ready, err));
    }
    *line = (lks_line){.kind = lines->at_end ? LKS_LINE_END : LKS_LINE_PENDING};
    return LKS_OK;
}

bool lks_lines_tell(const lks_lines *lines, int64_t *offset)
{
    struct stat st;

    *offset = lseek(lines->fd, 0, SEEK_CUR);
    return *offset >= 0 && fstat(lines->fd, &st) == 0 && !S_ISCHR(st.st_mode);
}

static void free_buffers(lks_lines *lines)
{
    if (lines->watch)
        XXH3_freeState(lines->watch->hash);
    free(lines->watch);
    lks_buf_free(&lines->data);
}

void lks_lines_rewind(lks_lines *lines, int64_t offset)
{
    struct lks_lines_watch *watch = lks_alloc(1, sizeof *watch);

    *watch = (struct lks_lines_watch){.start = offset, .end = offset, .hash = start_hash()};
    free_buffers(lines);
    *lines =
        (lks_lines){.name = lines->name, .fd = lines->fd, .owned = lines->owned, .watch = watch};
    lseek(lines->fd, offset, SEEK_SET);
}

lks_status lks_lines_check_end(lks_lines *lines, lks_error *err)
{
    if (!lines->watch)
        return LKS_OK;
    LKS_TRY(check_unchanged(lines, "", 0, err));
    if (lines->watch->seen.st_size > lines->watch->end)
        return lks_fail(err, LKS_EIO, "%s has grown since its end was read", lines->name);
    return LKS_OK;
}

void lks_lines_close(lks_lines *lines)
{
    if (lines->owned)
        close(lines->fd);
    free_buffers(lines);
    *lines = (lks_lines){0};
}
