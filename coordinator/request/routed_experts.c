#include "coordinator/request/routed_experts.h"

#include <openssl/evp.h>

enum { HEADER_BYTES = 128, PREAMBLE_BYTES = 10 }; /* of the file */

static size_t id_bytes(const lks_engine_config *config)
{
    return config->n_experts <= 256 ? 1 : 2;
}

static void put_header(lks_buf *file, size_t positions, const lks_engine_config *config)
{
    char *fields = lks_format("{'descr': '%s', 'fortran_order': False, 'shape': (%zu, %d, %d), }",
                              id_bytes(config) == 1 ? "|u1" : "<u2", positions,
                              config->route_layers, config->route_top_k);
    const int size = HEADER_BYTES - PREAMBLE_BYTES;
    const char version_and_size[] = {1, 0, (char)size, 0};

    lks_buf_puts(file, "\x93NUMPY");
    lks_buf_add(file, version_and_size, sizeof version_and_size);
    lks_buf_printf(file, "%-*s\n", size - 1, fields);
    free(fields);
}

/* The routes are little-endian, so an id that fits in a byte is its first. */
static void put_ids(lks_buf *file, const lks_buf *routes, const lks_engine_config *config)
{
    for (size_t at = 0; at < routes->size; at += sizeof(uint16_t))
        lks_buf_add(file, routes->data + at, id_bytes(config));
}

static void put_base64(lks_buf *out, const lks_buf *file)
{
    enum { GROUPS = 1024 }; /* of three bytes */
    unsigned char digits[4 * GROUPS + 1];

    for (size_t at = 0; at < file->size; at += 3 * (size_t)GROUPS) {
        const int size = (int)LKS_MIN(file->size - at, 3 * (size_t)GROUPS);

        lks_buf_add(out, digits, (size_t)EVP_EncodeBlock(digits, (uint8_t *)file->data + at, size));
    }
}

void lks_json_routed_experts(lks_buf *out, const lks_request *request, const lks_answer *answer,
                             int32_t choice, const lks_engine_config *config)
{
    const lks_choice *own = &answer->choices[choice];
    const size_t end = request->prompt.count + own->output.scores.count - 1;
    const size_t positions = end - LKS_MIN(end, (size_t)request->sampling.routes_start);
    lks_buf file = {0};

    if (!request->sampling.routed_experts ||
        answer->routes.size + own->routes.size != positions * lks_route_bytes(config)) {
        lks_buf_puts(out, "null");
        return;
    }
    put_header(&file, positions, config);
    put_ids(&file, &answer->routes, config);
    put_ids(&file, &own->routes, config);
    lks_buf_putc(out, '"');
    put_base64(out, &file);
    lks_buf_putc(out, '"');
    lks_buf_free(&file);
}

size_t lks_routed_experts_bytes(size_t positions, const lks_engine_config *config)
{
    return positions * (lks_route_bytes(config) / sizeof(uint16_t)) * id_bytes(config) * 4 / 3;
}
