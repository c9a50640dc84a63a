/* Finds the faults that only the coordinator can see, and puts them into words. */
#pragma once

#include "coordinator/runtime/state.h"

/* These return LKS_EWORKER or LKS_OK. */
lks_status lks_runtime_check_deadline(const lks_runtime *rt, lks_error *err);
lks_status lks_runtime_check_agreement(const lks_runtime *rt, uint64_t step, lks_error *err);

/* Returns LKS_EWORKER. */
lks_status lks_runtime_refuse_report(const Lks__Wire__Report *report, lks_error *err);

/* Adds the stage or the step to a fault's message. */
void lks_runtime_say_when(const lks_runtime *rt, lks_error *err);
