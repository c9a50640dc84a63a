/* Which checkpoints a host has, for the coordinator to compare with its own. They are hashed in the
 * background, while the weights load. */
#pragma once

#include "model/identity.h"
#include "worker/start/device_context.h"

typedef struct {
    lks_identity *model, *draft; /* ranks must agree on their drafts too */
    char text[LKS_IDENTITY_TEXT_BYTES];
} lks_provenance;

/* Ranks on one host see the same files, so all but the first do nothing. End *out even on failure.
 */
lks_status lks_provenance_start(const lks_device_context *context, const Lks__Wire__Setup *wire,
                                lks_provenance *out, lks_error *err);

/* Waits, and gives Loaded.checkpoint, which lives as long as the struct. */
char *lks_provenance_get(lks_provenance *provenance);

void lks_provenance_end(lks_provenance *provenance);
