#include "model/safetensors.h"

#include <dirent.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>

#include "base/buf.h"
#include "model/wrapper.h"

enum { LENGTH_BYTES = 8, MAX_HEADER_BYTES = 100 * 1000 * 1000, MAX_FILES = 4096 };

uint64_t lks_element_bytes(const char *dtype)
{
    static const struct {
        const char *dtype;
        uint64_t bytes;
    } sizes[] = {{"F32", 4}, {"I32", 4}, {"BF16", 2},    {"F16", 2},
                 {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E8M0", 1}};

    for (size_t i = 0; i < LKS_COUNT(sizes); i++) {
        if (strcmp(dtype, sizes[i].dtype) == 0)
            return sizes[i].bytes;
    }
    return 0;
}

static bool read_counts(const json_t *array, size_t most, uint64_t *counts)
{
    if (!json_is_array(array) || json_array_size(array) > most)
        return false;
    for (size_t i = 0; i < json_array_size(array); i++) {
        const json_t *count = json_array_get(array, i);

        if (!json_is_integer(count) || json_integer_value(count) < 0)
            return false;
        counts[i] = (uint64_t)json_integer_value(count);
    }
    return true;
}

static lks_status read_entry(const json_t *entry, lks_mapping data, lks_tensor *t, lks_error *err)
{
    const json_t *shape = json_object_get(entry, "shape");
    const json_t *offsets = json_object_get(entry, "data_offsets");
    uint64_t range[2] = {0};

    t->dtype = json_string_value(json_object_get(entry, "dtype"));
    t->rank = (int)json_array_size(shape);
    if (!t->dtype || !read_counts(shape, LKS_MAX_TENSOR_RANK, t->shape))
        return lks_fail(err, LKS_EFORMAT, "tensor %s has a bad dtype or shape", t->name);
    if (json_array_size(offsets) != 2 || !read_counts(offsets, 2, range) || range[0] > range[1])
        return lks_fail(err, LKS_EFORMAT, "tensor %s has bad data_offsets", t->name);
    if (range[1] > data.size)
        return lks_fail(err, LKS_EFORMAT,
                        "the file is truncated: tensor %s ends %" PRIu64
                        " bytes past its end; download it again",
                        t->name, range[1] - data.size);
    t->data = data.data + range[0];
    t->bytes = range[1] - range[0];

    uint64_t bytes = lks_element_bytes(t->dtype);
    bool overflow = false;
    for (int i = 0; i < t->rank; i++)
        overflow |= __builtin_mul_overflow(bytes, t->shape[i], &bytes);
    if (lks_element_bytes(t->dtype) && (overflow || bytes != t->bytes))
        return lks_fail(err, LKS_EFORMAT,
                        "tensor %s has %" PRIu64 " bytes, which does not match its shape and dtype",
                        t->name, t->bytes);
    return LKS_OK;
}

static int by_address(const void *left, const void *right)
{
    const lks_tensor *a = left, *b = right;

    if (a->data != b->data)
        return a->data < b->data ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static int by_name(const void *left, const void *right)
{
    return strcmp(((const lks_tensor *)left)->name, ((const lks_tensor *)right)->name);
}

static lks_status check_tiling(lks_tensor *tensors, size_t n, lks_mapping data, lks_error *err)
{
    const char *next = data.data;

    qsort(tensors, n, sizeof *tensors, by_address);
    for (size_t i = 0; i < n; next += tensors[i++].bytes) {
        if (tensors[i].data != next)
            return lks_fail(err, LKS_EFORMAT, "the data_offsets of tensor %s %s", tensors[i].name,
                            tensors[i].data < next ? "overlap another's" : "leave a gap");
    }
    if (next != data.data + data.size)
        return lks_fail(err, LKS_EFORMAT, "%td bytes follow the last tensor; download it again",
                        data.data + data.size - next);
    return LKS_OK;
}

/* Sets file->header, and *data to the bytes that follow it. */
static lks_status read_header(lks_tensor_file *file, lks_mapping *data, lks_error *err)
{
    const lks_mapping all = file->mapping;
    uint64_t length = 0;
    json_error_t why;

    if (all.size < LENGTH_BYTES)
        return lks_fail(err, LKS_EFORMAT, "the file is truncated to %zu bytes; download it again",
                        all.size);
    for (int i = 0; i < LENGTH_BYTES; i++)
        length |= (uint64_t)(unsigned char)all.data[i] << 8 * i;
    if (length > MAX_HEADER_BYTES)
        return lks_fail(err, LKS_EFORMAT,
                        "this is not a safetensors file: its header would have %" PRIu64 " bytes",
                        length);
    if (length > all.size - LENGTH_BYTES)
        return lks_fail(err, LKS_EFORMAT, "the file is truncated in its header; download it again");

    file->header = json_loadb(all.data + LENGTH_BYTES, length, JSON_REJECT_DUPLICATES, &why);
    if (!json_is_object(file->header))
        return lks_fail(err, LKS_EFORMAT, "the header is damaged: %s",
                        file->header ? "it is not a JSON object" : why.text);
    *data = (lks_mapping){all.data + LENGTH_BYTES + length, all.size - LENGTH_BYTES - length};
    return LKS_OK;
}

static lks_status read_entries(lks_tensor_set *set, const lks_tensor_file *file, lks_mapping data,
                               lks_error *err)
{
    const char *name;
    json_t *entry;

    json_object_foreach (file->header, name, entry) {
        lks_tensor tensor = {.name = name, .path = file->path};

        LKS_TRY(read_entry(entry, data, &tensor, err));
        LKS_PUSH(&set->tensors, tensor);
    }
    return LKS_OK;
}

static lks_status read_tensors(lks_tensor_set *set, lks_tensor_file *file, lks_error *err)
{
    const size_t first = set->tensors.count;
    lks_mapping data;

    LKS_TRY(read_header(file, &data, err));
    json_object_del(file->header, "__metadata__");
    LKS_TRY(read_entries(set, file, data, err));
    if (set->tensors.count == first)
        return lks_fail(err, LKS_EFORMAT, "the file holds no tensors");
    return check_tiling(set->tensors.items + first, set->tensors.count - first, data, err);
}

/* `promised` lists the tensors that the index puts in this file, and may be NULL. */
static lks_status add_file(lks_tensor_set *set, const char *dir, const char *name,
                           const json_t *promised, lks_error *err)
{
    LKS_PUSH(&set->files, (lks_tensor_file){.path = lks_format("%s/%s", dir, name)});
    lks_tensor_file *file = &set->files.items[set->files.count - 1];

    file->name = file->path + strlen(dir) + 1;
    LKS_TRY(lks_map_file(file->path, &file->mapping, err));
    if (read_tensors(set, file, err) != LKS_OK)
        return lks_error_wrap(err, "%s", file->path);
    for (size_t i = 0; i < json_array_size(promised); i++) {
        const char *tensor = json_string_value(json_array_get(promised, i));

        if (!json_object_get(file->header, tensor))
            return lks_fail(err, LKS_EFORMAT, "%s lacks tensor %s, which %s puts there", file->path,
                            tensor, LKS_INDEX_FILE);
    }
    return LKS_OK;
}

static lks_status invert_index(json_t *weight_map, json_t *files, lks_error *err)
{
    const char *tensor;
    json_t *value;

    if (json_object_size(weight_map) == 0)
        return lks_fail(err, LKS_EFORMAT, "it has no weight_map");
    json_object_foreach (weight_map, tensor, value) {
        const char *file = json_string_value(value);

        if (!file || !lks_is_inner_path(file))
            return lks_fail(err, LKS_EFORMAT,
                            "it puts tensor %s in \"%s\", which is not a file inside the folder",
                            tensor, file ? file : "");
        if (lks_is_outside_language_model(tensor))
            continue;
        if (!json_object_get(files, file))
            json_object_set_new(files, file, json_array());
        json_array_append_new(json_object_get(files, file), json_string(tensor));
    }
    if (json_object_size(files) > MAX_FILES)
        return lks_fail(err, LKS_EUNSUPPORTED, "it names more than %d files", MAX_FILES);
    return LKS_OK;
}

lks_status lks_index_read(const char *dir, json_t **out, lks_error *err)
{
    char *path = lks_format("%s/%s", dir, LKS_INDEX_FILE);
    json_t *index, *files = json_object();
    lks_status rc = lks_read_json(path, &index, err);

    if (rc == LKS_OK && invert_index(json_object_get(index, "weight_map"), files, err) != LKS_OK)
        rc = lks_error_wrap(err, "%s", path);
    *out = rc == LKS_OK ? json_incref(files) : NULL;
    json_decref(files);
    json_decref(index);
    free(path);
    return rc;
}

static lks_status add_shards(lks_tensor_set *set, const char *dir, lks_error *err)
{
    lks_status rc = LKS_OK;
    json_t *files, *tensors;
    const char *name;

    LKS_TRY(lks_index_read(dir, &files, err));
    json_object_foreach (files, name, tensors) {
        if (lks_file_exists(dir, name))
            rc = add_file(set, dir, name, tensors, err);
        else
            rc = lks_fail(err, LKS_ENOTFOUND, "%s/%s is missing, though %s puts tensor %s there",
                          dir, name, LKS_INDEX_FILE, json_string_value(json_array_get(tensors, 0)));
        if (rc != LKS_OK)
            break;
    }
    json_decref(files);
    return rc;
}

static bool has_file_like(const char *dir, const char *pattern)
{
    DIR *listing = opendir(dir);
    bool found = false;

    if (!listing)
        return false;
    for (const struct dirent *entry; !found && (entry = readdir(listing));)
        found = fnmatch(pattern, entry->d_name, FNM_EXTMATCH) == 0;
    closedir(listing);
    return found;
}

static lks_status explain_no_weights(const char *dir, lks_error *err)
{
    if (has_file_like(dir, "model-*.safetensors"))
        return lks_fail(err, LKS_ENOTFOUND, "%s has shards but no %s", dir, LKS_INDEX_FILE);
    if (has_file_like(dir, "@(pytorch_model*.bin|*.pt|*.pth)"))
        return lks_fail(err, LKS_EUNSUPPORTED, "%s " LKS_PICKLE_REMEDY, dir);
    if (has_file_like(dir, "*.gguf"))
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "%s has GGUF weights, which are not supported; use the model's safetensors",
                        dir);
    return lks_fail(err, LKS_ENOTFOUND,
                    "%s has neither %s nor %s; --load-format dummy runs without weights", dir,
                    LKS_WEIGHTS_FILE, LKS_INDEX_FILE);
}

static lks_status sort_by_name(lks_tensor_set *set, lks_error *err)
{
    lks_tensor *tensors = set->tensors.items;

    qsort(tensors, set->tensors.count, sizeof *tensors, by_name);
    for (size_t i = 1; i < set->tensors.count; i++) {
        if (by_name(&tensors[i - 1], &tensors[i]) == 0)
            return lks_fail(err, LKS_EFORMAT, "tensor %s is in both %s and %s", tensors[i].name,
                            tensors[i - 1].path, tensors[i].path);
    }
    return LKS_OK;
}

lks_status lks_tensor_set_open(const char *dir, lks_tensor_set *out, lks_error *err)
{
    *out = (lks_tensor_set){0};
    if (lks_file_exists(dir, LKS_WEIGHTS_FILE))
        LKS_TRY(add_file(out, dir, LKS_WEIGHTS_FILE, NULL, err));
    else if (lks_file_exists(dir, LKS_INDEX_FILE))
        LKS_TRY(add_shards(out, dir, err));
    return out->tensors.count ? sort_by_name(out, err) : explain_no_weights(dir, err);
}

lks_status lks_tensor_set_open_files(const char *dir, char *const *names, size_t count,
                                     lks_tensor_set *out, lks_error *err)
{
    *out = (lks_tensor_set){0};
    for (size_t i = 0; i < count; i++)
        LKS_TRY(add_file(out, dir, names[i], NULL, err));
    return out->tensors.count ? sort_by_name(out, err) : explain_no_weights(dir, err);
}

lks_status lks_tensor_set_change(lks_tensor_set *set, const lks_tensor_changes *changes,
                                 lks_error *err)
{
    lks_tensor *tensors = set->tensors.items;
    size_t kept = 0;

    for (size_t i = 0; i < changes->removed.count; i++)
        tensors[changes->removed.items[i] - tensors].name = NULL;
    for (size_t i = 0; i < set->tensors.count; i++) {
        if (tensors[i].name)
            tensors[kept++] = tensors[i];
    }
    set->tensors.count = kept;
    for (size_t i = 0; i < changes->added.count; i++)
        LKS_PUSH(&set->tensors, changes->added.items[i]);
    return sort_by_name(set, err);
}

lks_status lks_tensor_set_open_bare(const char *path, const char *header, lks_tensor_set *out,
                                    lks_error *err)
{
    *out = (lks_tensor_set){0};
    LKS_PUSH(&out->files, (lks_tensor_file){.path = lks_strdup(LKS_BARE_NAME),
                                            .name = "",
                                            .header = json_loads(header, 0, NULL)});
    lks_tensor_file *file = out->files.items;

    LKS_TRY(lks_map_file(path, &file->mapping, err));
    LKS_TRY(read_entries(out, file, file->mapping, err));
    return out->tensors.count ? sort_by_name(out, err)
                              : lks_fail(err, LKS_EFORMAT, LKS_BARE_NAME " has no tensors");
}

void lks_tensor_set_close(lks_tensor_set *set)
{
    for (size_t i = 0; i < set->files.count; i++) {
        free(set->files.items[i].path);
        lks_unmap_file(&set->files.items[i].mapping);
        json_decref(set->files.items[i].header);
    }
    for (size_t i = 0; i < set->names.count; i++)
        free(set->names.items[i]);
    free(set->names.items);
    free(set->files.items);
    free(set->tensors.items);
    *set = (lks_tensor_set){0};
}

const lks_tensor *lks_tensor_find(const lks_tensor_set *set, const char *name)
{
    const lks_tensor key = {.name = name};

    return bsearch(&key, set->tensors.items, set->tensors.count, sizeof key, by_name);
}

bool lks_tensor_dtype(const lks_tensor *t, lks_dtype *dtype)
{
    static const char *const names[] = {[LKS_F32] = "F32", [LKS_BF16] = "BF16", [LKS_F16] = "F16"};

    for (size_t i = 0; i < LKS_COUNT(names); i++) {
        if (strcmp(t->dtype, names[i]) == 0) {
            *dtype = (lks_dtype)i;
            return true;
        }
    }
    return false;
}

static void print_shape(lks_buf *out, int rank, const uint64_t *shape)
{
    lks_buf_putc(out, '[');
    for (int i = 0; i < rank; i++)
        lks_buf_printf(out, "%s%" PRIu64, i ? ", " : "", shape[i]);
    lks_buf_putc(out, ']');
}

lks_status lks_tensor_check_shape(const lks_tensor *t, int rank, const uint64_t *shape,
                                  lks_error *err)
{
    lks_buf text = {0};

    if (t->rank == rank && memcmp(t->shape, shape, (size_t)rank * sizeof *shape) == 0)
        return LKS_OK;
    print_shape(&text, t->rank, t->shape);
    lks_buf_puts(&text, ", but config.json calls for ");
    print_shape(&text, rank, shape);
    lks_error_set(err, LKS_EFORMAT, "%s: tensor %s has shape %s", t->path, t->name, text.data);
    lks_buf_free(&text);
    return LKS_EFORMAT;
}
