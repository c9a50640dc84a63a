/* The work of a decode step, recorded once for each of a few sizes and each number of drafts. A
 * step is padded to the next size with runs that the device drops. Zero is the empty set. */
#pragma once

#include "worker/step/step.h"

/* The graphs of one size, by these bits. Looking for shared prefixes costs every layer a launch, so
 * steps with none have their own. A masked step's ends before the sampling. */
enum { LKS_GRAPH_SHARING = 1, LKS_GRAPH_MASKED = 2, LKS_GRAPH_VARIANTS = 4 };

typedef struct {
    lks_graph *of[LKS_GRAPH_VARIANTS]; /* all but the first may be NULL */
} lks_graph_variants;

typedef struct {
    /* Both by the number of drafts. */
    int largest[LKS_MAX_DRAFTS + 1];                 /* the most runs that a graph has; may be 0 */
    lks_graph_variants *by_size[LKS_MAX_DRAFTS + 1]; /* [largest + 1]; NULL between the sizes */
    bool draft_model, draft_follows, rejection, shares_prefixes;
} lks_graphs;

/* Chooses the graphs, and records none. */
lks_graphs lks_graphs_plan(const lks_setup *setup);

/* The size that a step of 1 to `largest` runs is padded to. */
int lks_graph_size(int runs, int largest);

/* Of those with this many drafts. */
int lks_graphs_count(const lks_graphs *graphs, int drafts);

/* Runs nothing. `target` is from lks_rank_pass. Free `graphs` whether or not this succeeds. */
lks_status lks_graphs_record(lks_graphs *graphs, const lks_model *draft, lks_pass target,
                             lks_error *err);

/* The size of the graph that serves this pass, or 0 if there is none. */
int lks_graphs_find(const lks_graphs *graphs, const lks_pass *pass);

/* The shape that a graph of that size computes in its place. */
lks_shape lks_graphs_shape(const lks_graphs *graphs, const lks_pass *pass, int size);

lks_graph *lks_graphs_get(const lks_graphs *graphs, const lks_pass *pass, int size);

void lks_graphs_free(lks_graphs *graphs, lks_device *dev);
