/* The tensors of a folder's safetensors files, by name. Internal to model/.
 *
 *     file:   8-byte little-endian length | JSON header | data, tiled by the tensors
 *     folder: LKS_WEIGHTS_FILE, or else the files that LKS_INDEX_FILE names */
#pragma once

#include "base/dtype.h"
#include "base/mem.h"
#include "model/files.h"

#define LKS_WEIGHTS_FILE "model.safetensors"
#define LKS_INDEX_FILE "model.safetensors.index.json"
#define LKS_BARE_NAME "what the trainer sent" /* in messages, for a file without a header */

#define LKS_PICKLE_REMEDY                                                                          \
    "has only pickled weights, which can run code when loaded; convert them to safetensors with "  \
    "save_pretrained in transformers"

enum { LKS_MAX_TENSOR_RANK = 8 };

/* Its pointers are borrowed from the set. */
typedef struct {
    const char *name, *path;
    const char *dtype; /* as the file spells it, such as "BF16" */
    int rank;
    uint64_t shape[LKS_MAX_TENSOR_RANK];
    const char *data; /* not aligned */
    uint64_t bytes;
} lks_tensor;

typedef struct {
    char *path;
    const char *name; /* the end of the path, from the folder on */
    lks_mapping mapping;
    json_t *header;
} lks_tensor_file;

typedef struct {
    LKS_VEC(lks_tensor_file) files;
    LKS_VEC(lks_tensor) tensors; /* sorted by name, each name once */
    LKS_VEC(char *) names;       /* of the tensors that no header has */
} lks_tensor_set;

/* Close *out whether or not these succeed. The second reads no index, and the third is
 * for lks_checkpoint_open_bare. */
lks_status lks_tensor_set_open(const char *dir, lks_tensor_set *out, lks_error *err);
lks_status lks_tensor_set_open_files(const char *dir, char *const *names, size_t count,
                                     lks_tensor_set *out, lks_error *err);
lks_status lks_tensor_set_open_bare(const char *path, const char *header, lks_tensor_set *out,
                                    lks_error *err);
void lks_tensor_set_close(lks_tensor_set *set);

typedef struct {
    LKS_VEC(const lks_tensor *) removed;
    LKS_VEC(lks_tensor) added;
} lks_tensor_changes;

/* Pointers to the set's tensors are stale afterwards. Fails if a name is there twice. */
lks_status lks_tensor_set_change(lks_tensor_set *set, const lks_tensor_changes *changes,
                                 lks_error *err);

/* NULL if there is none. */
const lks_tensor *lks_tensor_find(const lks_tensor_set *set, const char *name);

/* 0 for a type that Lockstep does not read, whose tensors' sizes go unchecked. */
uint64_t lks_element_bytes(const char *dtype);

/* False if it is none of the types of dense weights. */
bool lks_tensor_dtype(const lks_tensor *t, lks_dtype *dtype);

/* Fails unless it has the shape that config.json calls for. */
lks_status lks_tensor_check_shape(const lks_tensor *t, int rank, const uint64_t *shape,
                                  lks_error *err);

/* Reads the folder's LKS_INDEX_FILE as {file: [tensor names]}, where no file is outside the folder.
 * It leaves out what is no part of the language model, so such files are neither downloaded nor
 * opened. The caller owns *out, NULL on failure. */
lks_status lks_index_read(const char *dir, json_t **out, lks_error *err);
