/* The conditions of --enable-weight-updates. Each breaks in on running probes, as a trainer does.
 */
#pragma once

#include "cli/verify/traffic.h"

/* The workers sleep with their weights on the host, and wake. */
lks_trial_function lks_updates_slept;

/* They drop their weights in a sleep, and get them again from the model's folder. So only an update
 * that took effect can give the same bits. */
lks_trial_function lks_updates_reloaded;
