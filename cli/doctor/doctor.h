/* `lockstep doctor`: checks that this host can run Lockstep, and says what to do where it cannot.
 */
#pragma once

#include "coordinator/runtime/launcher.h"
#include "coordinator/runtime/options.h"

typedef struct {
    int timeout; /* --timeout: seconds for each check that could hang */
} lks_doctor_options;

/* Reads the ranks and how they connect from `options`. `device` is "auto", "cpu" or "cuda", and the
 * launcher need not have one chosen. Prints its findings, and also fails if any is a failure. */
lks_status lks_doctor(const lks_options *options, const lks_doctor_options *doctor,
                      const char *device, const lks_launcher *launcher, lks_error *err);
