/* Takes a step's runs and changes to the device with one copy and one scatter.
 *
 *     staging (pinned) and inbox (device):   runs | words | segments
 *
 * The runs come first, at the addresses that the graphs read: the target's, and then a list as long
 * for each pass of the draft model. Changes that overflow the inbox go in
 * pieces, and only then does the host wait for the device. */
#pragma once

#include "worker/model/workspace.h"

static inline const lks_run *lks_inbox_runs(const lks_workspace *space, int list, int n_runs)
{
    return (const lks_run *)space->inbox + (size_t)list * n_runs;
}

/* `step` has been checked. If it has fewer than `n_runs`, it is padded with runs like its first,
 * which the device drops. `staging` belongs to the device until it has done the queued work. */
lks_status lks_upload(lks_device *dev, const lks_setup *setup, const lks_workspace *space,
                      const Lks__Wire__Step *step, int n_runs, int32_t *staging, lks_error *err);
