/* A client of an OpenAI server, which holds thousands of streams on the calling thread. The work
 * for an event does not grow with the number of streams. It uses no proxy and follows no redirect.
 */
#pragma once

#include "cli/bench/dataset.h"
#include "cli/bench/reply.h"

typedef struct lks_client lks_client;

/* Connects to nothing yet. `bench` must outlive *out, which is NULL on failure. */
lks_status lks_client_create(const lks_bench_options *bench, lks_client **out, lks_error *err);

/* Checks that the server answers and takes the key. *name is --served-model-name, or else the first
 * model that the server lists; the caller frees it. */
lks_status lks_client_find_model(lks_client *client, char **name, lks_error *err);

/* Sends the samples in order, at the rate and concurrency of the options, and fills the zeroed
 * replies[dataset->count]. A failed request is no failure of this call. */
lks_status lks_client_replay(lks_client *client, const lks_dataset *dataset, lks_reply *replies,
                             lks_error *err);

/* Accepts NULL. */
void lks_client_destroy(lks_client *client);
