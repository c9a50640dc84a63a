/* Checks made at start-up, before the ranks trust each other. */
#pragma once

#include "worker/start/device_context.h"

/* Runs the collectives that move data on known values. LKS_EDEVICE if one comes out wrong. A broken
 * link may also hang it, which the coordinator times. All ranks call it together. */
lks_status lks_selftest(const lks_device_context *context, lks_error *err);
