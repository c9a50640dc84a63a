/* Where results go: a file, or standard output. It never waits for a slow reader, so that
 * Ctrl-C and a dead worker are still noticed. One thread only.
 *
 * If every flush and the close succeed, the file that the user named holds all that was written.
 * Should another program remove or replace it, as `sed -i` does, the writing goes on in a copy,
 * and the close fails. */
#pragma once

#include <stdbool.h>

#include "base/buf.h"
#include "base/error.h"
#include "text/utf8.h"

typedef struct {
    lks_buf pending; /* the owner appends whole results */

    /* Read-only. */
    const char *name;
    int fd;
    bool terminal;
    bool file;     /* a regular file that it opened */
    bool to_cut;   /* it holds what an earlier run wrote, until the first flush */
    char *rescued; /* the copy's name, which is then `name`; or NULL */

    /* Private. */
    bool owned, regular;
    char *path;     /* where a regular file should be found, or NULL */
    double checked; /* when it last was, by lks_now */
    int64_t size;   /* that a regular file should have */
    size_t kept;    /* bytes of the file that the cut leaves */
    size_t written; /* of `pending` */
} lks_sink;

/* `path` is NULL or "-" for standard output, and must outlive the sink. Refuses the file that
 * `input` (NULL for none) names, one that another run is writing, and without `overwrite` one that
 * holds something. Destroys nothing before the first flush. Close the sink even on failure. */
lks_status lks_sink_open(lks_sink *sink, const char *path, bool overwrite, const char *input,
                         lks_error *err);

/* The same for a regular file that is to be continued. It can be read through the descriptor. */
lks_status lks_sink_reopen(lks_sink *sink, const char *path, const char *input, lks_error *err);

/* Has the first flush leave the file's first `size` bytes, which are whole lines. */
void lks_sink_keep(lks_sink *sink, size_t size);

/* For a reopened file, before the first flush: replaces it with these pieces, all at once or not
 * at all, and keeps them. */
lks_status lks_sink_replace(lks_sink *sink, const lks_text *pieces, size_t count, lks_error *err);

/* Fails if another program has cut or extended the file. Every flush does this too. */
lks_status lks_sink_check(lks_sink *sink, lks_error *err);

/* Writes as much as will go now; `pending` is empty once all has. Otherwise call again when the
 * descriptor is writable. After a failure, a file of its own ends with a whole result. */
lks_status lks_sink_flush(lks_sink *sink, lks_error *err);

/* Flushes all of it, and so may wait. */
lks_status lks_sink_drain(lks_sink *sink, lks_error *err);

/* Accepts a zeroed sink. Waits for the disk, as some file systems report a full disk only here. */
lks_status lks_sink_close(lks_sink *sink, lks_error *err);
