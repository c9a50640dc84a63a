/* Reading the files of a model's folder. Internal to model/. Every error names the file. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "base/error.h"

typedef struct {
    const char *data;
    size_t size;
} lks_mapping;

/* Maps a regular file that is neither empty nor a Git LFS pointer. *out is zero on failure. */
lks_status lks_map_file(const char *path, lks_mapping *out, lks_error *err);

/* Accepts the zero mapping. */
void lks_unmap_file(lks_mapping *mapping);

/* Reads a JSON object, with every number as a real. The caller owns *out, NULL on failure. */
lks_status lks_read_json(const char *path, json_t **out, lks_error *err);

/* The same for a text, which errors call `name`. */
lks_status lks_parse_json(const char *name, const char *text, size_t size, json_t **out,
                          lks_error *err);

/* For a file that lks_read_json has accepted. */
void lks_warn_of_repeated_field(const char *path);

/* Up to `most` bytes from a file's start, for the caller to free. NULL if it cannot be read. */
char *lks_read_text(const char *path, size_t most);

/* A broken link counts, so that reading it reports the damage. */
bool lks_file_exists(const char *dir, const char *name);

/* Whether `name`, joined to a folder, stays inside it. */
bool lks_is_inner_path(const char *name);
