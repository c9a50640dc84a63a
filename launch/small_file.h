#pragma once

#include "base/buf.h"
#include "base/error.h"

/* Appends all of a file or pipe of at most `most` bytes to *out, which the caller frees also after
 * a failure. An error does not name the file. */
lks_status lks_read_small_file(const char *path, size_t most, lks_buf *out, lks_error *err);
