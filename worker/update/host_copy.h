/* Pinned host memory that is laid out as a model's block of weights, so that one copy moves them at
 * the bus's full speed. A CPU needs none. */
#pragma once

#include "worker/model/model.h"

/* Zero is none. */
typedef struct {
    char *memory;
    size_t bytes;
} lks_host_copy;

/* Replaces *copy with zeros of the size of the model's block. Pinning takes seconds, and stalls the
 * device's other calls meanwhile. */
lks_status lks_host_copy_fit(lks_host_copy *copy, const lks_model *model, lks_error *err);

void lks_host_copy_free(lks_host_copy *copy, lks_device *dev);

/* Fails unless the host has room for `bytes` more. It would grant them all the same, and then kill
 * a process. */
lks_status lks_check_host_memory(size_t bytes, const char *purpose, lks_error *err);
