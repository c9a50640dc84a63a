#include "worker/step/graphs.h"

/* A larger step takes far longer than its launches do. */
enum { MOST_RUNS = 2048, MOST_SPECULATIVE_ROWS = 256 };

lks_graphs lks_graphs_plan(const lks_setup *setup)
{
    lks_graphs graphs = {.draft_model = setup->has_draft_model, .rejection = setup->rejection};

    graphs.draft_follows = setup->has_draft_model && setup->state_pages;
    for (int type = 0; type < setup->config.n_types; type++)
        graphs.shares_prefixes |= setup->shares_prefixes[type];
    graphs.largest[0] = LKS_MIN(LKS_MIN(setup->max_seqs, lks_max_step_tokens(setup)), MOST_RUNS);
    /* Under rejection every round has all of its drafts. */
    for (int k = setup->rejection ? setup->max_drafts : 1; k <= setup->max_drafts; k++)
        graphs.largest[k] = LKS_MIN(graphs.largest[0], MOST_SPECULATIVE_ROWS / (k + 1));
    return graphs;
}

int lks_graph_size(int runs, int largest)
{
    static const struct {
        int up_to, step;
    } tiers[] = {{2, 1}, {4, 4}, {256, 8}, {512, 32}, {1024, 64}, {MOST_RUNS, 128}};
    size_t tier = 0;

    while (tier + 1 < LKS_COUNT(tiers) && runs > tiers[tier].up_to)
        tier++;
    return LKS_MIN(LKS_ROUND_UP(runs, tiers[tier].step), largest);
}

/* A masked run is no round, so a step with both has no steady shape. */
static bool has_variant(const lks_graphs *graphs, int drafts, int size, int variant)
{
    const bool may_share = graphs->shares_prefixes && size >= LKS_FEWEST_SHARERS;

    return lks_graph_size(size, graphs->largest[drafts]) == size &&
           (may_share || !(variant & LKS_GRAPH_SHARING)) &&
           (drafts == 0 || !(variant & LKS_GRAPH_MASKED));
}

int lks_graphs_count(const lks_graphs *graphs, int drafts)
{
    int count = 0;

    for (int size = 1; size <= graphs->largest[drafts]; size++) {
        for (int variant = 0; variant < LKS_GRAPH_VARIANTS; variant++)
            count += has_variant(graphs, drafts, size, variant);
    }
    return count;
}

/* A step in which every run is a decode or, with drafts, a round that follows a round. */
static lks_pass steady_pass(const lks_graphs *graphs, lks_pass pass, int runs, int drafts)
{
    const int rows = runs * (drafts + 1),
              first = graphs->draft_follows ? 1 : LKS_STEADY_DRAFT_TOKENS;

    pass.shape = (lks_shape){runs, rows, rows, drafts + 1};
    if (drafts)
        pass.drafting =
            (lks_drafting){.rounds = runs, .drafts = drafts, .rejection = graphs->rejection};
    if (drafts && graphs->draft_model)
        pass.drafting.first_pass = (lks_shape){runs, first * runs, runs, first};
    pass.drafting.follows = graphs->draft_follows;
    return pass;
}

static lks_status record(const lks_model *draft, lks_pass pass, lks_graph **out, lks_error *err)
{
    lks_device *dev = pass.model->dev;

    dev->k->graph_begin(dev);
    lks_step_run(pass.model, draft, pass);

    /* A collective that failed also spoils the recording, and knows the cause. */
    const lks_status rc = dev->k->graph_end(dev, out, err);
    if ((pass.group && pass.group->check(pass.group, err) != LKS_OK) || rc != LKS_OK)
        return lks_error_wrap(
            err, "cannot record the graph for %d sequences (--enforce-eager runs without)",
            pass.shape.runs);
    return LKS_OK;
}

lks_status lks_graphs_record(lks_graphs *graphs, const lks_model *draft, lks_pass target,
                             lks_error *err)
{
    for (int k = 0; k <= LKS_MAX_DRAFTS; k++) {
        graphs->by_size[k] = lks_alloc(graphs->largest[k] + 1, sizeof(lks_graph_variants));
        for (int size = 1; size <= graphs->largest[k]; size++) {
            lks_pass pass = steady_pass(graphs, target, size, k);

            for (int variant = 0; variant < LKS_GRAPH_VARIANTS; variant++) {
                pass.shared_prefixes = variant & LKS_GRAPH_SHARING;
                pass.masked = variant & LKS_GRAPH_MASKED;
                if (has_variant(graphs, k, size, variant))
                    LKS_TRY(record(draft, pass, &graphs->by_size[k][size].of[variant], err));
            }
        }
    }
    return LKS_OK;
}

static bool same_shape(lks_shape a, lks_shape b)
{
    return a.runs == b.runs && a.rows == b.rows && a.logit_rows == b.logit_rows &&
           a.longest_run == b.longest_run;
}

int lks_graphs_find(const lks_graphs *graphs, const lks_pass *pass)
{
    const lks_drafting *d = &pass->drafting;
    const int runs = pass->shape.runs, largest = graphs->largest[d->drafts];
    const lks_pass steady = steady_pass(graphs, (lks_pass){0}, runs, d->drafts);
    const bool fits =
        same_shape(pass->shape, steady.shape) &&
        same_shape(d->first_pass, steady.drafting.first_pass) &&
        d->rounds == steady.drafting.rounds && d->follows == steady.drafting.follows &&
        d->rejection == steady.drafting.rejection && !d->spoil && !(pass->masked && d->drafts);

    return fits && runs <= largest ? lks_graph_size(runs, largest) : 0;
}

lks_shape lks_graphs_shape(const lks_graphs *graphs, const lks_pass *pass, int size)
{
    return steady_pass(graphs, (lks_pass){0}, size, pass->drafting.drafts).shape;
}

lks_graph *lks_graphs_get(const lks_graphs *graphs, const lks_pass *pass, int size)
{
    lks_graph *const *of = graphs->by_size[pass->drafting.drafts][size].of;
    const int plain = pass->masked ? LKS_GRAPH_MASKED : 0, sharing = plain | LKS_GRAPH_SHARING;

    return pass->shared_prefixes && of[sharing] ? of[sharing] : of[plain];
}

void lks_graphs_free(lks_graphs *graphs, lks_device *dev)
{
    for (int k = 0; k <= LKS_MAX_DRAFTS; k++) {
        for (int size = 1; graphs->by_size[k] && size <= graphs->largest[k]; size++) {
            for (int variant = 0; variant < LKS_GRAPH_VARIANTS; variant++)
                if (graphs->by_size[k][size].of[variant])
                    dev->k->graph_destroy(dev, graphs->by_size[k][size].of[variant]);
        }
        free(graphs->by_size[k]);
    }
    *graphs = (lks_graphs){0};
}
