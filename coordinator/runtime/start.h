/* Takes a group of workers from Hello to Ready, the first one and each that replaces it. */
#pragma once

#include "coordinator/runtime/state.h"

lks_status lks_runtime_send_setup(lks_runtime *rt, lks_error *err);

/* Takes a report of a group that is not ready. LKS_EUNSUPPORTED: new workers would be no better. */
lks_status lks_runtime_take_start_report(lks_runtime *rt, const Lks__Wire__Report *report,
                                         lks_error *err);

/* Once the first group is ready, and for each new source of weights. */
void lks_runtime_set_fingerprint(lks_runtime *rt);
