/* Reads a text file, or a pipe, line by line as people save them: lines may end in LF, CRLF or CR,
 * or not at all, and byte-order marks and blank lines are skipped. One thread at a time. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/buf.h"
#include "base/error.h"

enum { LKS_MAX_LINE_BYTES = 16 << 20 };

typedef struct {
    /* Read-only. */
    const char *name; /* for messages */
    int fd;

    /* Private. */
    lks_buf data;
    size_t start, scanned; /* the next line starts at `start`, and does not end before `scanned` */
    uint64_t number;
    bool owned, at_end, after_cr, too_long;
    struct lks_lines_watch *watch; /* NULL until it is rewound */
} lks_lines;

typedef struct {
    enum {
        LKS_LINE,
        LKS_LINE_TOO_LONG, /* it has a number and no text */
        LKS_LINE_PENDING,  /* ask again when the descriptor is readable */
        LKS_LINE_END,
    } kind;
    uint64_t number;  /* from 1, counting blank lines */
    const char *text; /* without the blanks around it; valid until the next call */
    size_t size;
} lks_line;

/* "-" is standard input. `path` must outlive the reader. Close it even on failure. */
lks_status lks_lines_open(lks_lines *lines, const char *path, lks_error *err);

/* Waits for input only if `wait` is set. UTF-16 and compressed files are LKS_EFORMAT. */
lks_status lks_lines_next(lks_lines *lines, bool wait, lks_line *line, lks_error *err);

/* Whether it is a regular file, which lks_lines_rewind can take back to an earlier offset. */
bool lks_lines_tell(const lks_lines *lines, int64_t *offset);

/* From then on, the lines are those of one version of the file: reading fails if another program
 * changes what has been read. To append to it is no such change. */
void lks_lines_rewind(lks_lines *lines, int64_t offset);

/* After the last line: fails if a file that was rewound no longer holds just what was read. */
lks_status lks_lines_check_end(lks_lines *lines, lks_error *err);

/* Accepts a zeroed reader. */
void lks_lines_close(lks_lines *lines);
