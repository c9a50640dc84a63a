#include "worker/model/stand_in.h"

#include "base/log.h"

/* A rank's work in one layer. Reading weights takes longer than using them. */
typedef struct {
    int first_expert, experts;
    int touched, routes;
} load;

bool lks_stands_in_with_experts(const lks_pass *pass)
{
    const lks_setup *setup = &pass->model->setup;

    return setup->shard.ranks > 1 && !pass->group && lks_experts_of(&setup->config).count;
}

void lks_embed_noise(const lks_model *model, const lks_embed_args *args)
{
    const lks_weight *table = &lks_weights_get(&model->weights, LKS_W_EMBEDDING, 0)->source;

    model->dev->k->fill(model->dev, &(lks_fill_args){.dtype = args->dtype,
                                                     .rows = args->rows,
                                                     .columns = args->table.k,
                                                     .scale = table->pieces[0].scale,
                                                     .out = args->out,
                                                     .stride = args->table.k});
}

static load load_of(const lks_setup *setup, int rank, const int32_t *ids, size_t n_ids)
{
    const int count = lks_experts_of(&setup->config).count, ranks = setup->shard.ranks;
    const int first = lks_leaf_start(lks_rank_leaf(rank, ranks), count);
    load l = {first, lks_leaf_start(lks_rank_leaf(rank + 1, ranks), count) - first, 0, 0};
    bool seen[LKS_MAX_EXPERTS] = {0};

    for (size_t i = 0; i < n_ids; i++) {
        if (ids[i] < first || ids[i] >= first + l.experts)
            continue;
        l.routes++;
        l.touched += !seen[ids[i]];
        seen[ids[i]] = true;
    }
    return l;
}

/* Only ranks with equally many experts can change places. */
static bool should_replace(load a, load b)
{
    return a.experts == b.experts &&
           (a.touched != b.touched ? a.touched > b.touched : a.routes > b.routes);
}

static lks_status swap_rows(lks_device *dev, const void *rows, size_t row_bytes, load a, load b,
                            lks_error *err)
{
    if (!rows || a.first_expert == b.first_expert)
        return LKS_OK;

    const size_t bytes = a.experts * row_bytes;
    char *left = (char *)rows + a.first_expert * row_bytes;
    char *right = (char *)rows + b.first_expert * row_bytes, *spare = lks_alloc(bytes, 1);

    dev->k->copy(dev, spare, left, bytes);
    dev->k->copy(dev, left, right, bytes);
    dev->k->copy(dev, right, spare, bytes);

    const lks_status rc = dev->k->sync(dev, err);
    free(spare);
    return rc;
}

/* Adds the experts that this rank and the busiest one touched to touched[0] and [1]. */
static lks_status take_over_layer(const lks_model *model, int layer, const int32_t *ids,
                                  size_t n_ids, int touched[2], lks_error *err)
{
    const lks_setup *setup = &model->setup;
    const lks_matrix router = lks_weights_matrix(&model->weights, LKS_W_ROUTER, layer);
    const load own = load_of(setup, setup->shard.rank, ids, n_ids);
    load busiest = own;

    for (int rank = 0; rank < setup->shard.ranks; rank++) {
        const load other = load_of(setup, rank, ids, n_ids);

        busiest = should_replace(other, busiest) ? other : busiest;
    }
    touched[0] += own.touched;
    touched[1] += busiest.touched;
    LKS_TRY(swap_rows(model->dev, router.data, lks_matrix_bytes(&router) / router.n, own, busiest,
                      err));
    return swap_rows(model->dev, lks_weights_vector(&model->weights, LKS_W_ROUTER_BIAS, layer),
                     sizeof(float), own, busiest, err);
}

static lks_status become_busiest(const lks_pass *pass, lks_error *err)
{
    const lks_model *model = pass->model;
    const lks_config *config = &model->setup.config;
    const size_t stride = lks_route_stride(&model->setup, pass->shape.rows);
    const size_t n_ids = (size_t)pass->shape.rows * lks_experts_of(config).top_k;
    int32_t *ids = lks_alloc(config->layers * stride, sizeof *ids);
    int touched[2] = {0};

    model->dev->k->copy(model->dev, ids, model->space.routes,
                        config->layers * stride * sizeof *ids);

    lks_status rc = model->dev->k->sync(model->dev, err);
    for (int layer = 0; rc == LKS_OK && layer < config->layers; layer++)
        if (lks_type_of(config, layer)->ffn.experts.count)
            rc = take_over_layer(model, layer, ids + layer * stride, n_ids, touched, err);
    free(ids);
    lks_debug("%d rows touched %d experts of this rank, and %d of each layer's busiest",
              pass->shape.rows, touched[0], touched[1]);
    return rc;
}

lks_status lks_stand_in_follow(lks_stand_in *s, const lks_pass *pass, int rows, lks_error *err)
{
    if (!lks_stands_in_with_experts(pass))
        return LKS_OK;
    *s = (lks_stand_in){rows, s->rows == rows ? s->passes + 1 : 1};
    /* New routes in one layer may tip a few in the next, which the second look mends. */
    return s->passes <= 2 ? become_busiest(pass, err) : LKS_OK;
}
