/* The steps that are in flight on a rank's device. One thread only.
 *
 *     device:   upload n | forward n | sampled tokens n | upload n+1 | forward n+1 | ...
 *     host:        submit n+1                    collect n, submit n+2
 *
 * Each step in flight has pinned buffers and events of its own, so an ordinary step neither
 * allocates nor waits. After a failure the pipeline is only good for destroying. */
#pragma once

#include "worker/rank.h"
#include "worker/step/waiter.h"

/* A step that waits for a lost rank never ends, and only asking brings the cause to light. So call
 * lks_pipeline_collect at least this often while a step is in flight. */
enum { LKS_FAULT_POLL_MS = 100 };

typedef struct lks_pipeline lks_pipeline;

/* Borrows `rank`, which has its KV cache. The caller owns *out, which is NULL on failure. */
lks_status lks_pipeline_create(const lks_rank *rank, lks_pipeline **out, lks_error *err);

/* Waits for the steps in flight. Accepts NULL. */
void lks_pipeline_destroy(lks_pipeline *pipeline);

/* Steps that were submitted and not yet collected. */
int lks_pipeline_in_flight(const lks_pipeline *pipeline);

/* Checks a step and queues it. Fewer than LKS_MAX_IN_FLIGHT are in flight. */
lks_status lks_pipeline_submit(lks_pipeline *pipeline, const Lks__Wire__Step *step, lks_error *err);

/* Queues the rest of a step with masked runs, which is not in flight until then. */
lks_status lks_pipeline_give_masks(lks_pipeline *pipeline, const Lks__Wire__Masks *masks,
                                   lks_error *err);

/* Readable while a step is done and not collected. Never read it. */
int lks_pipeline_fd(const lks_pipeline *pipeline);

/* The oldest step's result, borrowed until the next call; NULL if no step is in flight, or if it is
 * not done and `wait` is false. */
lks_status lks_pipeline_collect(lks_pipeline *pipeline, bool wait, Lks__Wire__StepDone **out,
                                lks_error *err);
