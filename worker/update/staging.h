/* Replaces the target's weights in two moves. A thread first loads the new shard into host memory,
 * by the code that loads it at start-up, while steps go on. Only once that has succeeded on every
 * rank is it copied over the old one. */
#pragma once

#include "worker/rank.h"
#include "worker/update/host_copy.h"

typedef struct lks_staging lks_staging;

/* Both are borrowed. Staging overwrites `copy`. */
lks_staging *lks_staging_create(lks_rank *rank, lks_host_copy *copy);

/* Waits for the thread. */
void lks_staging_destroy(lks_staging *staging);

/* Starts the thread. `received` is the path of what a trainer has sent. A shard of more than `room`
 * bytes is refused. */
lks_status lks_staging_start(lks_staging *staging, const Lks__Wire__Stage *stage,
                             const char *received, uint64_t room, lks_error *err);

/* False while the thread runs. The first call after its end fills *done, which then borrows from
 * `staging`, or sets *refusal. */
bool lks_staging_collect(lks_staging *staging, Lks__Wire__OrderDone *done, lks_error *refusal);

/* The device must be idle, and all ranks call it together. After a failure, the rank is only good
 * for freeing. */
lks_status lks_staging_commit(lks_staging *staging, lks_error *err);
