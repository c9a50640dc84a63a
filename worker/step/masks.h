/* Takes a step's masks to the device, between its forward pass and its sampling.
 *
 *     staging (pinned) and workspace:   a mask's number for each slot, or -1 | the masks */
#pragma once

#include "base/mem.h"
#include "worker/model/workspace.h"

typedef struct {
    uint32_t slot, number; /* see Step.run_masks */
} lks_masked_run;

/* What a step keeps while it waits for its Masks. Zero is ready for use. */
typedef LKS_VEC(lks_masked_run) lks_masked_slots;

/* `step` has been checked. */
void lks_masks_list(const Lks__Wire__Step *step, lks_masked_slots *out);

/* Checks the message, and queues its copy. `staging` belongs to the device until that is done. */
lks_status lks_masks_upload(lks_device *dev, const lks_setup *setup, const lks_workspace *space,
                            const lks_masked_slots *runs, const Lks__Wire__Masks *masks,
                            int32_t *staging, lks_error *err);
