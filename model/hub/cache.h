/* One model's part of the Hugging Face cache, laid out as huggingface_hub has it:
 *
 *     .locks/models--ORG--NAME/ETAG.lock    flock()ed by whoever downloads that blob
 *     models--ORG--NAME/
 *         blobs/ETAG[.incomplete]           ETAG: SHA-256 of an LFS file, else Git's SHA-1
 *         snapshots/COMMIT/FILE             a relative link to a blob
 *         .no_exist/COMMIT/FILE             empty: that commit has no such file
 *         refs/REVISION                     holds a commit
 *
 * Invariant: a blob gets its name only once it is verified, and links and refs appear whole. */
#pragma once

#include "model/hub/http.h"

enum { LKS_SHA1_DIGITS = 40, LKS_SHA256_DIGITS = 64 };

typedef struct {
    char *dir, *locks;
    char commit[LKS_SHA1_DIGITS + 1];
    char *snapshot; /* of that commit; NULL until one is chosen */
} lks_cache;

/* A file as the hub describes it. `name` is borrowed, and stays inside the snapshot. */
typedef struct {
    const char *name;
    char etag[LKS_SHA256_DIGITS + 1];
    int64_t size;
} lks_remote_file;

bool lks_is_hex(const char *text, size_t digits);

/* `repo` is a valid name. Touches no file. */
lks_cache lks_cache_open(const char *root, const char *repo);
void lks_cache_close(lks_cache *cache);

/* Chooses the snapshot of a commit, or of a ref in the cache. False if there is no such ref. */
bool lks_cache_choose(lks_cache *cache, const char *revision);

/* The rest are about the chosen snapshot. */
bool lks_cache_has(const lks_cache *cache, const char *name);
bool lks_cache_knows_absent(const lks_cache *cache, const char *name);
void lks_cache_note_absent(const lks_cache *cache, const char *name); /* if it can */
lks_status lks_cache_set_ref(const lks_cache *cache, const char *revision, lks_error *err);

/* How much of the file is still to be downloaded. */
int64_t lks_cache_missing_bytes(const lks_cache *cache, const lks_remote_file *file);
lks_status lks_cache_check_space(const lks_cache *cache, uint64_t bytes, lks_error *err);

/* Puts the file into the snapshot, downloading what the cache lacks of it. Waits for any other
 * process that is at the same blob. */
lks_status lks_cache_fetch(const lks_cache *cache, const lks_remote_file *file,
                           lks_hub_client *http, const char *url, lks_error *err);
