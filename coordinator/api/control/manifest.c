#include "coordinator/api/control/manifest.h"

#include <string.h>

#include "coordinator/request/request.h"

enum { MAX_RANK = 8, ALIGNMENT = 16 };

static const uint64_t most_tensor_bytes = 1UL << 40;

/* By PyTorch's names. A model may have tensors that Lockstep does not read, in any of these. */
static const struct {
    const char *torch, *stored;
    uint64_t bytes;
} dtypes[] = {
    {"bfloat16", "BF16", 2},
    {"float16", "F16", 2},
    {"float32", "F32", 4},
    {"float64", "F64", 8},
    {"float8_e4m3fn", "F8_E4M3", 1},
    {"float8_e5m2", "F8_E5M2", 1},
    {"float8_e8m0fnu", "F8_E8M0", 1},
    {"uint8", "U8", 1},
    {"int8", "I8", 1},
    {"int16", "I16", 2},
    {"int32", "I32", 4},
    {"int64", "I64", 8},
    {"bool", "BOOL", 1},
};

/* Reading. */

static lks_status read_dtype(const json_t *name, lks_sent_tensor *t, lks_error *err)
{
    for (size_t i = 0; i < LKS_COUNT(dtypes) && json_is_string(name); i++) {
        if (strcmp(json_string_value(name), dtypes[i].torch) == 0) {
            t->dtype = dtypes[i].stored;
            t->bytes = dtypes[i].bytes;
            return LKS_OK;
        }
    }
    return lks_wrong_value("its dtype", "a name such as \"bfloat16\"", name, err);
}

static lks_status read_shape(const json_t *shape, lks_sent_tensor *t, lks_error *err)
{
    int64_t size;

    if (!json_is_array(shape) || json_array_size(shape) > MAX_RANK)
        return lks_wrong_value("its shape", "a list of up to 8 sizes", shape, err);
    for (size_t i = 0; i < json_array_size(shape); i++) {
        if (!lks_as_integer(json_array_get(shape, i), 0, INT32_MAX, &size))
            return lks_wrong_value("its shape", "a list of sizes", shape, err);
        if (__builtin_mul_overflow(t->bytes, size, &t->bytes) || t->bytes > most_tensor_bytes)
            return lks_fail(err, LKS_EINVAL, "it is larger than the limit of 1 TiB");
        json_array_append_new(t->shape, json_integer(size));
    }
    return LKS_OK;
}

static lks_status read_tensor(const json_t *name, const json_t *dtype, const json_t *shape,
                              lks_tensor_list *list, lks_error *err)
{
    const char *text = json_string_value(name);

    if (!text || strlen(text) != json_string_length(name) || strlen(text) > LKS_MAX_SENT_NAME)
        return lks_wrong_value("each of names", "a text of up to 256 bytes", name, err);
    LKS_PUSH(list, (lks_sent_tensor){.name = lks_strdup(text), .shape = json_array()});

    lks_sent_tensor *t = &list->items[list->count - 1];

    if (read_dtype(dtype, t, err) != LKS_OK || read_shape(shape, t, err) != LKS_OK)
        return lks_error_wrap(err, "tensor %s", text);
    return LKS_OK;
}

lks_status lks_tensor_list_read(const json_t *info, lks_tensor_list *out, lks_error *err)
{
    static const char *const keys[] = {"names", "dtype_names", "shapes"};
    const size_t count = json_array_size(json_object_get(info, "names"));
    const json_t *lists[LKS_COUNT(keys)];

    for (size_t i = 0; i < LKS_COUNT(keys); i++) {
        lists[i] = json_object_get(info, keys[i]);
        if (lks_is_given(lists[i]) && !json_is_array(lists[i]))
            return lks_wrong_value(keys[i], "a list", lists[i], err);
        if (json_array_size(lists[i]) != count)
            return lks_fail(err, LKS_EINVAL, "names has %zu items, but %s has %zu", count, keys[i],
                            json_array_size(lists[i]));
    }
    for (size_t i = 0; i < count; i++)
        LKS_TRY(read_tensor(json_array_get(lists[0], i), json_array_get(lists[1], i),
                            json_array_get(lists[2], i), out, err));
    return LKS_OK;
}

void lks_tensor_list_free(lks_tensor_list *list)
{
    for (size_t i = 0; i < list->count; i++) {
        free(list->items[i].name);
        json_decref(list->items[i].shape);
    }
    free(list->items);
    *list = (lks_tensor_list){0};
}

/* Packing. */

typedef struct {
    lks_sizes sizes;
    lks_sizes offsets;     /* of each tensor, from the first broadcast's start */
    uint64_t sent, filled; /* bytes in those broadcasts, and in the next */
} layout;

static void flush(layout *l)
{
    if (l->filled > 0)
        LKS_PUSH(&l->sizes, l->filled);
    l->sent += l->filled;
    l->filled = 0;
}

static void pack_whole(layout *l, uint64_t bytes, uint64_t buffer_bytes)
{
    LKS_PUSH(&l->offsets, l->sent + l->filled);
    l->filled += bytes;
    if (l->filled > buffer_bytes)
        flush(l);
}

/* A tensor is cut only where a buffer is wholly full, so in the file its parts lie together. */
static void pack_split(layout *l, uint64_t bytes, uint64_t buffer_bytes)
{
    const uint64_t capacity = buffer_bytes / ALIGNMENT * ALIGNMENT;

    if (bytes > 0)
        l->filled = LKS_ROUND_UP(l->filled, ALIGNMENT);
    LKS_PUSH(&l->offsets, l->sent + l->filled);
    while (bytes > 0 && l->sizes.count <= LKS_MAX_BROADCASTS) {
        const uint64_t part = LKS_MIN(bytes, capacity - l->filled);

        l->filled += part;
        bytes -= part;
        if (LKS_ROUND_UP(l->filled, ALIGNMENT) == capacity)
            flush(l);
    }
}

static layout lay_out(const lks_tensor_list *tensors, bool split, uint64_t buffer_bytes)
{
    layout l = {0};

    for (size_t i = 0; i < tensors->count; i++)
        (split ? pack_split : pack_whole)(&l, tensors->items[i].bytes, buffer_bytes);
    flush(&l);
    return l;
}

static void free_layout(layout *l)
{
    free(l->sizes.items);
    free(l->offsets.items);
}

static bool are_equal(const lks_sizes *a, const lks_sizes *b)
{
    return a->count == b->count && memcmp(a->items, b->items, a->count * sizeof *a->items) == 0;
}

static lks_status check_layout(const layout *l, const lks_tensor_list *tensors, lks_packing packing,
                               lks_error *err)
{
    if (l->sent == 0)
        return lks_fail(err, LKS_EINVAL, "the update names no tensor that has any bytes");
    if (l->sizes.count > LKS_MAX_BROADCASTS)
        return lks_fail(err, LKS_EINVAL,
                        "that takes more than %d broadcasts: raise packed_buffer_size_bytes",
                        LKS_MAX_BROADCASTS);
    if (packing.kind != LKS_PACKED_EITHER)
        return LKS_OK;

    layout other = lay_out(tensors, true, packing.buffer_bytes);
    const bool same = are_equal(&l->sizes, &other.sizes) && are_equal(&l->offsets, &other.offsets);

    free_layout(&other);
    return same ? LKS_OK : lks_fail(err, LKS_ESTATE, LKS_PACKING_MESSAGE);
}

static void describe(lks_manifest *m, const lks_sent_tensor *t, uint64_t offset)
{
    const uint64_t end = offset + t->bytes;

    if (!m->header)
        m->header = json_object();
    json_object_set_new(m->header, t->name,
                        json_pack("{ss sO s[II]}", "dtype", t->dtype, "shape", t->shape,
                                  "data_offsets", (json_int_t)offset, (json_int_t)end));
}

lks_status lks_manifest_add(lks_manifest *m, const lks_tensor_list *tensors, lks_packing packing,
                            lks_sizes *sizes, lks_error *err)
{
    if (json_object_size(m->header) + tensors->count > LKS_MAX_SENT_TENSORS)
        return lks_fail(err, LKS_EINVAL, "an update may have at most %d tensors",
                        LKS_MAX_SENT_TENSORS);

    layout l = lay_out(tensors, packing.kind == LKS_PACKED_SPLIT,
                       packing.kind == LKS_UNPACKED ? 0 : packing.buffer_bytes);
    const lks_status rc = check_layout(&l, tensors, packing, err);

    if (rc == LKS_OK) {
        for (size_t i = 0; i < tensors->count; i++)
            describe(m, &tensors->items[i], m->bytes + l.offsets.items[i]);
        for (size_t i = 0; i < l.sizes.count; i++)
            LKS_PUSH(sizes, l.sizes.items[i]);
        m->bytes += l.sent;
    }
    free_layout(&l);
    return rc;
}

char *lks_manifest_header(const lks_manifest *m)
{
    return json_dumps(m->header, JSON_COMPACT);
}

void lks_manifest_free(lks_manifest *m)
{
    json_decref(m->header);
    *m = (lks_manifest){0};
}
