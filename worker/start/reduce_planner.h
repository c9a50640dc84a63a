/* Finds which paths between the ranks work, and which is the fastest for each size of step. */
#pragma once

#include "worker/start/device_context.h"

/* Sets the context's peer memory and its plan. Peer memory that does not work is given up, with the
 * cause in the plan. LKS_EDEVICE if NCCL or MPI gives wrong bits. All ranks call it together. */
lks_status lks_plan_reductions(lks_device_context *context, const Lks__Wire__Setup *wire,
                               lks_error *err);
