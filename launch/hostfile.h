/* Open MPI's hostfile. Its own reader answers a carriage return or a byte-order mark with "internal
 * error", so mpirun gets a clean copy. */
#pragma once

#include "base/error.h"

/* *out is the file's lines without comments, or NULL on failure. The caller frees it. */
lks_status lks_hostfile_read(const char *path, char **out, lks_error *err);

lks_status lks_hostfile_write(const char *path, const char *hosts, lks_error *err);
