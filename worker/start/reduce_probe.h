/* One reduction and its norm on buffers of their own, to test and time each path before a model is
 * loaded. All ranks call each function together. */
#pragma once

#include "worker/model/reduce.h"
#include "worker/start/device_context.h"

typedef struct {
    const lks_device_context *context; /* borrowed */
    const lks_setup *setup;            /* borrowed; max_rows is the most that will be tried */
    char *memory;
    char *partials, *received;
    float *norm_weight;
    float *residual; /* and the norm's output, straight after the rows in use */
    char *pinned;
} lks_reduce_probe;

/* After any failure of the device or a collective, do not close it: that could wait for ever. */
lks_status lks_reduce_probe_open(const lks_device_context *context, const lks_setup *setup,
                                 lks_reduce_probe *out, lks_error *err);
void lks_reduce_probe_close(lks_reduce_probe *probe);

/* Holds the path to the tree as the host works it out, on ties, -0 and subnormals. If any rank sees
 * other bits or waits in vain, all get the cause in *fault, whose status is otherwise LKS_OK. */
lks_status lks_reduce_probe_test(const lks_reduce_probe *probe, lks_reduce_path path,
                                 lks_error *fault, lks_error *err);

/* This rank's seconds for one of several reductions in a row. */
lks_status lks_reduce_probe_time(const lks_reduce_probe *probe, lks_reduce_path path, int rows,
                                 bool in_graph, float *seconds, lks_error *err);
