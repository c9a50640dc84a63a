/* Downloads one file and holds it to its hash. */
#pragma once

#include "model/hub/cache.h"

/* Completes the file at `partial`, verifies it and renames it to `path`. The caller holds the
 * blob's lock. After a failure `partial` stays for the next run, unless it is known to be bad. */
lks_status lks_blob_download(lks_hub_client *http, const char *url, const lks_remote_file *file,
                             const char *partial, const char *path, lks_error *err);
