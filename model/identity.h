/* A checkpoint's identity, for a fingerprint: a hash of the config's maths and of every byte of
 * the tensors that the model reads. It does not depend on the folder, or on how the tensors are
 * spread over files. Threads work it out in the background. One thread makes the calls.
 *
 * It outlives the files, and can tell whether a rank has loaded the very bytes that were hashed. */
#pragma once

#include "model/shard.h"

typedef struct lks_identity lks_identity;

/* Takes over `checkpoint`. The caller owns the result. */
lks_identity *lks_identity_start(const lks_config *config, lks_checkpoint *checkpoint);

/* The first call waits for the threads, and closes the checkpoint. */
uint64_t lks_identity_get(lks_identity *identity);

/* The sum of what lks_weight_read gives for all of a shard's weights, if it reads the bytes that
 * were hashed. 0 for dummy weights. Waits as lks_identity_get does. */
uint64_t lks_identity_digest(lks_identity *identity, const lks_shard *shard);

/* The checkpoint's files, for lks_checkpoint_reopen. The list lives as long as the identity. */
lks_file_names lks_identity_files(const lks_identity *identity);

/* Accepts NULL. Does not wait for the hash to be finished. */
void lks_identity_destroy(lks_identity *identity);
