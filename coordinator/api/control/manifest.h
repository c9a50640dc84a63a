/* The tensors that a trainer announces, the broadcasts that bring them, and where they then lie in
 * the workers' file. The broadcasts are written there one after another. It does no I/O. */
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "base/error.h"
#include "base/mem.h"

enum {
    LKS_MAX_SENT_TENSORS = 1 << 17, /* in one update */
    LKS_MAX_BROADCASTS = 1 << 20,   /* for one call */
    LKS_MAX_SENT_NAME = 256,        /* bytes */
    LKS_PACKED_BYTES = 1 << 30,     /* vLLM's default for a buffer */
};

/* Both ends work out the sizes of the broadcasts, and NCCL does not notice if they differ. */
typedef struct {
    enum {
        LKS_UNPACKED,      /* a broadcast for each tensor */
        LKS_PACKED_WHOLE,  /* whole tensors side by side, until they are more than a buffer */
        LKS_PACKED_SPLIT,  /* at multiples of 16 bytes, and cut where a buffer is full */
        LKS_PACKED_EITHER, /* the trainer's requests do not tell those two apart */
    } kind;
    uint64_t buffer_bytes;
} lks_packing;

#define LKS_PACKING_MESSAGE                                                                        \
    "vLLM's releases pack these tensors in two ways, and its requests do not say which: start "    \
    "the "                                                                                         \
    "server with --weight-packing split if the trainer has vLLM 0.35 or later, and whole if not"

typedef struct {
    char *name;
    const char *dtype; /* static, as safetensors spells it */
    json_t *shape;
    uint64_t bytes;
} lks_sent_tensor;

typedef LKS_VEC(lks_sent_tensor) lks_tensor_list;
typedef LKS_VEC(uint64_t) lks_sizes;

/* Reads the names, dtype_names and shapes of an update_info. Free *out even on failure. */
lks_status lks_tensor_list_read(const json_t *info, lks_tensor_list *out, lks_error *err);
void lks_tensor_list_free(lks_tensor_list *list);

/* Zero is empty. */
typedef struct {
    json_t *header;
    uint64_t bytes; /* of the file */
} lks_manifest;

/* Appends to *sizes the broadcasts that bring these tensors. One that comes again replaces the
 * earlier. A failure leaves the manifest as it was. */
lks_status lks_manifest_add(lks_manifest *manifest, const lks_tensor_list *tensors,
                            lks_packing packing, lks_sizes *sizes, lks_error *err);

/* As a safetensors file would have it. The caller frees it. */
char *lks_manifest_header(const lks_manifest *manifest);

void lks_manifest_free(lks_manifest *manifest);
