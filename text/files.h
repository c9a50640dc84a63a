/* Reading a checkpoint's tokenizer files. */
#pragma once

#include <jansson.h>

#include "base/error.h"
#include "text/utf8.h"

enum { LKS_MAX_TOKENIZER_FILE = 256 << 20 };

/* Appends a whole file to *contents, less any byte order mark. LKS_ENOTFOUND if there is no such
 * file. */
lks_status lks_text_read_file(const char *path, lks_buf *contents, lks_error *err);

/* Parses folder/name, which must hold an object. All numbers are read as reals, since configs hold
 * integers of 31 digits. The caller owns *out. */
lks_status lks_text_read_json(const char *folder, const char *name, json_t **out, lks_error *err);

/* The folder's tokenizer_config.json (empty if it has none), with the special tokens that
 * transformers would take from special_tokens_map.json or the tokenizer's class. The caller owns
 * *out. */
lks_status lks_text_read_settings(const char *folder, json_t **out, lks_error *err);

/* A hash of the folder's vocabulary and of the files that hold those settings. */
uint64_t lks_text_hash_files(const char *folder);

/* The keys of the settings that name one special token each. Ends with NULL. */
extern const char *const lks_special_token_keys[];

/* The text of a token given as a string or as an object. `data` is NULL for anything else. */
lks_text lks_field_token(const json_t *token);

/* A string's text. `data` is NULL for anything else. */
lks_text lks_field_text(const json_t *string);

bool lks_field_flag(const json_t *object, const char *key, bool otherwise);
bool lks_field_is(const json_t *object, const char *key, const char *value);

/* A whole number in [0, limit), or -1. */
int32_t lks_field_index(const json_t *number, int32_t limit);

/* Calls `add` for a component of the pipeline, or for each member of a Sequence, whose list is
 * under `list_key`. A null component is an empty sequence. */
enum { LKS_MAX_COMPONENTS = 16 };
typedef lks_status lks_component_fn(void *context, const json_t *component, lks_error *err);
lks_status lks_components_each(const json_t *component, const char *list_key, lks_component_fn *add,
                               void *context, lks_error *err);

/* Fails with the component's type and the list of those that work. */
lks_status lks_component_refuse(const json_t *component, const char *supported, lks_error *err);
