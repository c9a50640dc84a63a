/* The work of a decode step, recorded once for each of a few sizes and each number of drafts. A
 * step is padded to the next size with runs that the device drops. Zero is the empty set. */
#pragma once

#include "worker/step/step.h"

/* Looking for shared prefixes costs every layer a launch, so steps with none have their own graph.
 */
typedef struct {
    lks_graph *plain, *sharing; /* the latter may be NULL */
} lks_graph_pair;

typedef struct {
    /* Both by the number of drafts. */
    int largest[LKS_MAX_DRAFTS + 1];             /* the most runs that a graph has; may be 0 */
    lks_graph_pair *by_size[LKS_MAX_DRAFTS + 1]; /* [largest + 1]; NULL between the sizes */
    bool draft_model, rejection, shares_prefixes;
} lks_graphs;

/* Chooses the graphs, and records none. */
lks_graphs lks_graphs_plan(const lks_setup *setup);

/* The size that a step of 1 to `largest` runs is padded to. */
int lks_graph_size(int runs, int largest);

/* Of those with this many drafts. */
int lks_graphs_count(const lks_graphs *graphs, int drafts);

/* Runs nothing. Free `graphs` whether or not this succeeds. */
lks_status lks_graphs_record(lks_graphs *graphs, const lks_model *target, const lks_model *draft,
                             lks_collective *group, lks_error *err);

/* The size of the graph that serves this pass, or 0 if there is none. */
int lks_graphs_find(const lks_graphs *graphs, const lks_pass *pass);

lks_graph *lks_graphs_get(const lks_graphs *graphs, const lks_pass *pass, int size);

void lks_graphs_free(lks_graphs *graphs, lks_device *dev);
