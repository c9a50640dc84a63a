/* Deals a model's layers into cache groups, each with a page table of its own.
 *
 * All groups draw on one pool, so a page holds the same number of layers in every group. A model
 * with five windowed layers to each full one thus has six groups, five of them windowed. Where the
 * counts do not divide, a group's pages have layers to spare.
 *
 * Each place in a page fits the widest layer. Gemma 4's global layers are half as wide as its local
 * ones, so two of them share a place. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "model/shard.h"

enum { LONG_SEQUENCE = 32768, USUAL_GROUPS = 8 };

static int reach(int window)
{
    return window ? window : INT_MAX;
}

typedef struct {
    lks_cache_spec spec;
    int layers;
    int width; /* of a token's keys, on the rank that has most */
    int per_place;
} spec_count;

static lks_cache_spec spec_of(const lks_config *config, int layer)
{
    const lks_mixer *mixer = &lks_type_of(config, layer)->mixer;

    return (lks_cache_spec){mixer->kv_heads, mixer->head_dim, mixer->window,
                            config->quantization.kv_type != LKS_KV_PLAIN};
}

static bool same_spec(lks_cache_spec a, lks_cache_spec b)
{
    return memcmp(&a, &b, sizeof a) == 0;
}

static int widest_first(const void *left, const void *right)
{
    const int a = reach(((const spec_count *)left)->spec.window);
    const int b = reach(((const spec_count *)right)->spec.window);

    return (a < b) - (a > b);
}

static void find_widths(const lks_config *config, int ranks, int widths[LKS_MAX_LAYER_TYPES])
{
    for (int rank = 0; rank < ranks; rank++) {
        const lks_shard shard = lks_shard_plan(config, rank, ranks);

        for (int type = 0; type < config->n_types; type++)
            widths[type] = LKS_MAX(widths[type], lks_shard_key_width(config, &shard, type));
    }
}

static int count_specs(const lks_config *config, int ranks, spec_count counts[LKS_MAX_LAYER_TYPES])
{
    int widths[LKS_MAX_LAYER_TYPES] = {0}, widest = 0, n = 0;

    find_widths(config, ranks, widths);
    for (int layer = 0; layer < config->layers; layer++) {
        const lks_cache_spec spec = spec_of(config, layer);
        int i = 0;

        if (lks_is_recurrent(config, layer))
            continue;
        while (i < n && !same_spec(counts[i].spec, spec))
            i++;
        if (i == n)
            counts[n++] = (spec_count){.spec = spec, .width = widths[config->layer[layer].type]};
        counts[i].layers++;
        widest = LKS_MAX(widest, counts[i].width);
    }
    for (int i = 0; i < n; i++)
        counts[i].per_place = LKS_MIN(widest / counts[i].width, counts[i].layers);
    qsort(counts, n, sizeof *counts, widest_first);
    return n;
}

/* Each page table costs time in every step. Only layers that share places are worth more tables,
 * as they fill a page with fewer. */
static int most_groups(const spec_count *counts, int n_specs)
{
    for (int i = 0; i < n_specs; i++) {
        if (counts[i].per_place > 1)
            return LKS_MAX_CACHE_GROUPS;
    }
    return USUAL_GROUPS;
}

/* The places in a page with which a long sequence takes least memory, and then the fewest groups.
 * A spare layer costs little behind a window, and much in a group that keeps every token. */
static int choose_page_layers(const spec_count *counts, int n_specs, int layers)
{
    int64_t least = INT64_MAX;
    int best = layers;

    for (int depth = layers; depth > 0; depth--) {
        int64_t memory = 0;
        int groups = 0;

        for (int i = 0; i < n_specs; i++) {
            const int own = LKS_CEIL_DIV(counts[i].layers, depth * counts[i].per_place);

            groups += own;
            memory += (int64_t)own * depth * LKS_MIN(reach(counts[i].spec.window), LONG_SEQUENCE);
        }
        if (groups <= most_groups(counts, n_specs) && memory < least) {
            best = depth;
            least = memory;
        }
    }
    return best;
}

/* `index` counts the group's layers. */
static void add_to_group(lks_config *config, int layer, int index, int per_place)
{
    if (index == 0)
        config->cache_groups[config->n_cache_groups++] = spec_of(config, layer);
    config->layer[layer].cache_group = (uint8_t)(config->n_cache_groups - 1);
    config->layer[layer].cache_layer = (uint16_t)(index / per_place);
    config->layer[layer].cache_part = (uint16_t)(index % per_place);
}

static void find_recurrent_layers(lks_config *config)
{
    config->state = (lks_state_spec){0};
    for (int layer = 0; layer < config->layers; layer++) {
        if (!lks_is_recurrent(config, layer))
            continue;
        config->state.delta = lks_type_of(config, layer)->mixer.delta;
        config->layer[layer].cache_layer = (uint16_t)config->state.layers++;
    }
}

void lks_config_group_layers(lks_config *config, int ranks)
{
    spec_count counts[LKS_MAX_LAYER_TYPES];
    const int n_specs = count_specs(config, ranks, counts);

    find_recurrent_layers(config);
    config->page_layers =
        choose_page_layers(counts, n_specs, config->layers - config->state.layers);
    config->n_cache_groups = 0;
    for (int i = 0; i < n_specs; i++) {
        const int per_place = counts[i].per_place, per_group = per_place * config->page_layers;

        for (int layer = 0, dealt = 0; layer < config->layers; layer++) {
            if (same_spec(spec_of(config, layer), counts[i].spec))
                add_to_group(config, layer, dealt++ % per_group, per_place);
        }
    }
}

lks_status lks_config_fit_draft(lks_config *draft, const lks_config *target, lks_error *err)
{
    const int window = target->cache_groups[0].window;

    if (draft->state.layers && !target->state.layers)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "a model with recurrent layers can draft only for another that has them");
    for (int type = 0; window && type < draft->n_types; type++) {
        lks_mixer *mixer = &draft->types[type].mixer;

        if (mixer->sparsity.block)
            return lks_fail(err, LKS_EUNSUPPORTED,
                            "a block-sparse model cannot draft for one with a sliding window");
        mixer->window = LKS_MIN(reach(mixer->window), window);
    }
    draft->n_suppressed = target->n_suppressed;
    draft->n_first_suppressed = target->n_first_suppressed;
    memcpy(draft->suppressed_ids, target->suppressed_ids, sizeof draft->suppressed_ids);
    memcpy(draft->first_suppressed_ids, target->first_suppressed_ids,
           sizeof draft->first_suppressed_ids);
    draft->page_layers = 0;
    draft->n_cache_groups = 0;
    for (int layer = 0; layer < draft->layers; layer++) {
        if (!lks_is_recurrent(draft, layer))
            add_to_group(draft, layer, draft->page_layers++, 1);
    }
    return LKS_OK;
}
