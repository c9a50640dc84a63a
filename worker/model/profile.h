/* Times the operations of one step with an event after each. Zero is an empty profile. */
#pragma once

#include "base/mem.h"
#include "kernels/kernels.h"
#include "proto/step.pb-c.h"

/* The least that an operation must move and compute. See OpTime in proto/step.proto. */
typedef struct {
    uint64_t bytes, flops;
} lks_cost;

typedef struct {
    const char *name;
    lks_cost cost;
    lks_event *end;
} lks_mark;

typedef struct {
    LKS_VEC(lks_mark) marks; /* their events are kept for later steps */
    size_t used;
    LKS_VEC(Lks__Wire__OpTime) totals;
    LKS_VEC(Lks__Wire__OpTime *) pointers;
} lks_profile;

/* Ends an operation, which began at the mark before. `name` is static. */
void lks_profile_mark(lks_profile *profile, lks_device *dev, const char *name, lks_cost cost);

/* Once the device is past the marks: adds them up by name, the first from `start`, and forgets
 * them. done->profile is borrowed until the next call. */
void lks_profile_report(lks_profile *profile, lks_device *dev, lks_event *start,
                        Lks__Wire__StepDone *done);

void lks_profile_free(lks_profile *profile, lks_device *dev);
