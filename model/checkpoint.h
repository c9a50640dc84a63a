/* A model's safetensors files, mapped read-only and checked against its config.
 * Any number of threads may read an open checkpoint; one thread opens and closes them all. If a
 * file shrinks under a reader, the process ends with a message.
 * Wherever one is taken, NULL stands for the weights of --load-format dummy. */
#pragma once

#include "model/config.h"

typedef struct lks_checkpoint lks_checkpoint;

/* Within a model's folder. */
typedef struct {
    char **items;
    size_t count;
} lks_file_names;

/* Checks every file's header and every tensor that `config` calls for, so that only a bad value
 * can fail afterwards. A stored head that differs from the embedding unties them in *config, as in
 * transformers; it reads no other weights. The caller owns *out, NULL on failure. */
lks_status lks_checkpoint_open(const char *dir, lks_config *config, lks_checkpoint **out,
                               lks_error *err);

/* The same for a file that holds only the tensors' bytes, as a trainer has sent them. `header` is
 * the JSON of a safetensors file, but may leave gaps. */
lks_status lks_checkpoint_open_bare(const char *path, const char *header, lks_config *config,
                                    lks_checkpoint **out, lks_error *err);

/* lks_checkpoint_open in another process, with the config and the files that the first one found.
 * The index is read only if `dir` lacks one of those files, as a copy that is sharded otherwise
 * does. */
lks_status lks_checkpoint_reopen(const char *dir, lks_file_names files, const lks_config *config,
                                 lks_checkpoint **out, lks_error *err);

/* The caller frees each name, and the list. */
lks_file_names lks_checkpoint_files(const lks_checkpoint *checkpoint);

/* Accepts NULL. */
void lks_checkpoint_close(lks_checkpoint *checkpoint);

/* Lets go of the pages that were read, which count as this process's memory until then. */
void lks_checkpoint_drop_pages(const lks_checkpoint *checkpoint);

/* The type that the layers' matrices are stored in, which the config may misstate. If they are
 * quantised, it is the embedding's. */
lks_dtype lks_checkpoint_dtype(const lks_config *config, const lks_checkpoint *checkpoint);
