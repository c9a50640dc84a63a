/* Parts: a selector, and then
 *
 *     r   model.safetensors, byte for byte
 *     h   config.json, the index, and the headers of two files
 *
 * Under h, the length and the data are filled in, and so are data_offsets that a tensor lacks. With
 * no index, the first file is model.safetensors. */
#include "model/safetensors.h"
#include "model/shard.h"
#include "tests/fuzz/fuzz.h"

enum { MOST_DATA = 1 << 18 };

static json_int_t bytes_of(const json_t *entry)
{
    const json_t *shape = json_object_get(entry, "shape");
    const char *dtype = json_string_value(json_object_get(entry, "dtype"));
    uint64_t bytes = dtype && lks_element_bytes(dtype) ? lks_element_bytes(dtype) : 2;

    for (size_t i = 0; i < json_array_size(shape); i++)
        bytes *= (uint64_t)json_integer_value(json_array_get(shape, i));
    return (json_int_t)LKS_MIN(bytes, MOST_DATA);
}

/* Returns where the data ends. */
static size_t lay_out(json_t *header)
{
    json_int_t end = 0;
    const char *name;
    json_t *entry;

    json_object_foreach (header, name, entry) {
        if (json_object_get(entry, "shape") && !json_object_get(entry, "data_offsets"))
            json_object_set_new(entry, "data_offsets",
                                json_pack("[II]", end, end + bytes_of(entry)));

        const json_t *own_end = json_array_get(json_object_get(entry, "data_offsets"), 1);

        end = LKS_MIN(LKS_MAX(end, json_integer_value(own_end)), MOST_DATA);
    }
    return (size_t)end;
}

static void write_tensors(const char *name, lks_text given)
{
    static const char zeros[MOST_DATA];
    json_t *header = json_loadb(given.data, given.size, 0, NULL);
    lks_buf file = {0};

    if (header) {
        const size_t data_size = lay_out(header);
        char *text = json_dumps(header, JSON_COMPACT);
        const size_t length = strlen(text);

        for (int i = 0; i < 8; i++)
            lks_buf_putc(&file, (char)(length >> 8 * i));
        lks_buf_add(&file, text, length);
        lks_buf_add(&file, zeros, data_size);
        free(text);
    }
    fuzz_file(name, lks_buf_text(&file));
    lks_buf_free(&file);
    json_decref(header);
}

/* ASan does not watch mapped files, so this does. */
static bool lies_in_its_file(const lks_tensor_set *set, const lks_tensor *t)
{
    for (size_t i = 0; i < set->files.count; i++) {
        const lks_mapping file = set->files.items[i].mapping;

        if (set->files.items[i].path == t->path)
            return t->data > file.data && t->bytes <= file.size &&
                   (size_t)(t->data - file.data) <= file.size - t->bytes;
    }
    return false;
}

static bool check_tensors(void)
{
    lks_tensor_set set;
    lks_error err = {0};
    const bool ok = fuzz_ok(lks_tensor_set_open(fuzz_folder(), &set, &err), &err);

    for (size_t i = 0; ok && i < set.tensors.count; i++) {
        const lks_tensor *t = &set.tensors.items[i];
        double bytes = strcmp(t->dtype, "F32") == 0 ? 4 : 2;

        for (int axis = 0; axis < t->rank; axis++)
            bytes *= (double)t->shape[axis];
        if (!strcmp(t->dtype, "F32") || !strcmp(t->dtype, "F16") || !strcmp(t->dtype, "BF16"))
            assert(bytes == (double)t->bytes);
        assert(lies_in_its_file(&set, t) && lks_tensor_find(&set, t->name) == t);
    }
    lks_tensor_set_close(&set);
    return ok;
}

/* Only a bad value can fail once a checkpoint is open. The data is all zeros, and a header is not.
 */
static void read_last_rows(const lks_config *config, const lks_checkpoint *checkpoint)
{
    const lks_shard shard = lks_shard_plan(config, 0, 1);

    for (lks_weight_kind kind = 0; kind < LKS_WEIGHT_KINDS; kind++) {
        const lks_weight w = lks_shard_weight(config, checkpoint, &shard, kind, config->layers - 1);
        float *row = lks_realloc(NULL, (size_t)w.columns, sizeof *row);
        uint64_t digest = 0;
        lks_error err;

        assert(!w.present || lks_weight_read(checkpoint, &w, w.rows - 1, 1, LKS_F32, row, &digest,
                                             &err) == LKS_OK);
        for (int i = 0; w.present && i < w.columns; i++)
            assert(row[i] == 0);
        free(row);
    }
}

static void check_checkpoint(void)
{
    lks_checkpoint *checkpoint;
    lks_config config;
    lks_error err = {0};

    if (!fuzz_ok(lks_config_load(fuzz_folder(), &config, &err), &err) ||
        !fuzz_ok(lks_checkpoint_open(fuzz_folder(), &config, &checkpoint, &err), &err))
        return;
    read_last_rows(&config, checkpoint);
    lks_checkpoint_close(checkpoint);
}

void fuzz_one(lks_text input)
{
    const lks_text none = lks_text_of("");

    if (fuzz_selector(&input) == 'r') {
        fuzz_file(LKS_INDEX_FILE, none);
        fuzz_file(LKS_WEIGHTS_FILE, input);
        check_tensors();
        return;
    }
    fuzz_file("config.json", fuzz_part(&input));

    const lks_text index = fuzz_part(&input);

    fuzz_file(LKS_INDEX_FILE, index);
    fuzz_file(index.size > 0 ? LKS_WEIGHTS_FILE : "a", none);
    write_tensors(index.size > 0 ? "a" : LKS_WEIGHTS_FILE, fuzz_part(&input));
    write_tensors("b", input);
    if (check_tensors())
        check_checkpoint();
}
