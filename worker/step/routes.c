#include "worker/step/routes.h"

static size_t bytes_for(const lks_setup *setup, int rows)
{
    return setup->config.layers * lks_route_stride(setup, rows) * sizeof(int32_t);
}

lks_status lks_routes_create(const lks_model *model, lks_routes *out, lks_error *err)
{
    const size_t bytes = bytes_for(&model->setup, model->setup.max_rows);

    *out = (lks_routes){.pinned = bytes ? model->dev->k->alloc_host(model->dev, bytes) : NULL};
    if (bytes && !out->pinned)
        return lks_fail(err, LKS_EFULL, "cannot pin host memory for the experts' routes");
    return LKS_OK;
}

void lks_routes_queue(lks_routes *routes, const lks_model *model, const Lks__Wire__Step *step,
                      int rows)
{
    routes->wanted.count = 0;
    if (!routes->pinned || step->n_routed_runs == 0)
        return;
    for (uint32_t run = 0, row = 0; routes->wanted.count < step->n_routed_runs; run++) {
        const uint32_t count = step->run_tokens[run] + (run < step->rounds ? step->drafts : 0);

        if (step->routed_runs[routes->wanted.count] == run)
            LKS_PUSH(&routes->wanted, (lks_row_span){(int)row, (int)count});
        row += count;
    }
    routes->stride = lks_route_stride(&model->setup, rows);
    model->dev->k->copy(model->dev, routes->pinned, model->space.routes,
                        bytes_for(&model->setup, rows));
}

static void pack_row(lks_routes *routes, const lks_config *config, size_t row)
{
    const size_t top_k = (size_t)lks_experts_of(config).top_k;

    LKS_RESERVE(&routes->packed, routes->packed.count + config->layers * top_k);
    for (int layer = 0; layer < config->layers; layer++) {
        const bool dense = lks_type_of(config, layer)->ffn.experts.count == 0;
        const int32_t *ids = routes->pinned + layer * routes->stride + row * top_k;

        for (size_t i = 0; i < top_k; i++)
            routes->packed.items[routes->packed.count++] = dense ? 0 : (uint16_t)ids[i];
    }
}

ProtobufCBinaryData lks_routes_pack(lks_routes *routes, const lks_config *config)
{
    routes->packed.count = 0;
    for (size_t i = 0; i < routes->wanted.count; i++) {
        const lks_row_span span = routes->wanted.items[i];

        for (int row = span.first; row < span.first + span.count; row++)
            pack_row(routes, config, (size_t)row);
    }
    return (ProtobufCBinaryData){routes->packed.count * sizeof(uint16_t),
                                 (uint8_t *)routes->packed.items};
}

void lks_routes_free(lks_routes *routes, lks_device *dev)
{
    dev->k->free_host(dev, routes->pinned);
    free(routes->wanted.items);
    free(routes->packed.items);
    *routes = (lks_routes){0};
}
