#include "text/files.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "base/mem.h"
#include "text/tokenizer.h"

const char *const lks_special_token_keys[] = {"bos_token", "eos_token", "unk_token",  "sep_token",
                                              "pad_token", "cls_token", "mask_token", NULL};

/* The special tokens that transformers' classes assume where the files name none. */
static const struct {
    const char *class_prefix, *model_type;
    const char *tokens[3]; /* in the order of lks_special_token_keys */
} classes[] = {
    {"GPT2Tokenizer", "gpt2", {"<|endoftext|>", "<|endoftext|>", "<|endoftext|>"}},
    {"LlamaTokenizer", NULL, {"<s>", "</s>", "<unk>"}},
    {"Phi3SmallTokenizer", "phi3small", {"<|endoftext|>", "<|endoftext|>", NULL}},
    {"Qwen2Tokenizer", "qwen2", {NULL, "<|endoftext|>", "<|endoftext|>"}},
};

lks_status lks_text_read_file(const char *path, lks_buf *contents, lks_error *err)
{
    lks_status rc = LKS_OK;
    const lks_text mark = lks_text_of("\xEF\xBB\xBF");
    char block[1 << 14];
    FILE *file = fopen(path, "rbe");

    if (!file) {
        rc = errno == ENOENT ? LKS_ENOTFOUND : LKS_EIO;
        return lks_fail(err, rc, "cannot read %s: %s", path, strerror(errno));
    }
    for (bool first = true; rc == LKS_OK && !feof(file); first = false) {
        const size_t got = fread(block, 1, sizeof block, file);
        const size_t skip =
            first && lks_text_starts_with((lks_text){block, got}, mark) ? mark.size : 0;

        if (ferror(file))
            rc = lks_fail(err, LKS_EIO, "cannot read %s: %s", path, strerror(errno));
        else if (contents->size + got > LKS_MAX_TOKENIZER_FILE)
            rc = lks_fail(err, LKS_EFULL, "%s is larger than the limit of %d MiB", path,
                          LKS_MAX_TOKENIZER_FILE >> 20);
        else
            lks_buf_add(contents, block + skip, got - skip);
    }
    fclose(file);
    return rc;
}

lks_status lks_text_read_json(const char *folder, const char *name, json_t **out, lks_error *err)
{
    char *path = lks_format("%s/%s", folder, name);
    lks_buf contents = {0};
    json_error_t error;
    lks_status rc = lks_text_read_file(path, &contents, err);

    *out = NULL;
    if (rc == LKS_OK) {
        *out = json_loadb(lks_buf_text(&contents).data, contents.size,
                          JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &error);
        if (!*out)
            rc = lks_fail(err, LKS_EFORMAT, "%s is damaged at line %d: %s; download it again", path,
                          error.line, error.text);
        else if (!json_is_object(*out))
            rc = lks_fail(err, LKS_EFORMAT, "%s does not hold a JSON object", path);
    }
    if (rc != LKS_OK) {
        json_decref(*out);
        *out = NULL;
    }
    lks_buf_free(&contents);
    free(path);
    return rc;
}

uint64_t lks_text_hash_files(const char *folder)
{
    static const char *const names[] = {"tokenizer.json", LKS_TIKTOKEN_FILE,
                                        "tokenizer_config.json", "special_tokens_map.json"};
    uint64_t hash = 0;

    for (size_t i = 0; i < LKS_COUNT(names); i++) {
        char *path = lks_format("%s/%s", folder, names[i]);
        lks_buf contents = {0};
        lks_error ignored; /* A missing file counts as empty. */

        lks_text_read_file(path, &contents, &ignored);
        hash = XXH3_64bits_withSeed(contents.data, contents.size, hash);
        lks_buf_free(&contents);
        free(path);
    }
    return hash;
}

static lks_status read_optional(const char *folder, const char *name, json_t **out, lks_error *err)
{
    const lks_status rc = lks_text_read_json(folder, name, out, err);

    if (rc != LKS_ENOTFOUND)
        return rc;
    *out = json_object();
    return LKS_OK;
}

static void add_class_defaults(const char *folder, json_t *settings)
{
    const char *class = json_string_value(json_object_get(settings, "tokenizer_class"));
    json_t *config = NULL;
    lks_error ignored; /* The model's loader judges config.json. */

    if (!class)
        lks_text_read_json(folder, "config.json", &config, &ignored);
    for (size_t i = 0; i < LKS_COUNT(classes); i++) {
        const char *prefix = classes[i].class_prefix, *type = classes[i].model_type;

        if (class ? strncmp(class, prefix, strlen(prefix)) != 0
                  : !type || !lks_field_is(config, "model_type", type))
            continue;
        for (size_t k = 0; k < LKS_COUNT(classes[i].tokens); k++) {
            const char *key = lks_special_token_keys[k];

            if (classes[i].tokens[k] && !json_object_get(settings, key))
                json_object_set_new(settings, key, json_string(classes[i].tokens[k]));
        }
    }
    json_decref(config);
}

lks_status lks_text_read_settings(const char *folder, json_t **out, lks_error *err)
{
    LKS_TRY(read_optional(folder, "tokenizer_config.json", out, err));
    if (!json_object_get(*out, "added_tokens_decoder")) { /* the layout before transformers 4.34 */
        json_t *map;

        if (read_optional(folder, "special_tokens_map.json", &map, err) != LKS_OK) {
            json_decref(*out);
            *out = NULL;
            return err->status;
        }
        json_object_update_new(*out, map);
    }
    add_class_defaults(folder, *out);
    return LKS_OK;
}

lks_text lks_field_token(const json_t *token)
{
    return lks_field_text(json_is_object(token) ? json_object_get(token, "content") : token);
}

lks_text lks_field_text(const json_t *string)
{
    return (lks_text){json_string_value(string), json_string_length(string)};
}

bool lks_field_flag(const json_t *object, const char *key, bool otherwise)
{
    const json_t *flag = json_object_get(object, key);

    return json_is_boolean(flag) ? json_is_true(flag) : otherwise;
}

bool lks_field_is(const json_t *object, const char *key, const char *value)
{
    const char *text = json_string_value(json_object_get(object, key));

    return text && strcmp(text, value) == 0;
}

int32_t lks_field_index(const json_t *number, int32_t limit)
{
    const double x = json_is_number(number) ? json_number_value(number) : -1;

    return x >= 0 && x < limit && x == (int32_t)x ? (int32_t)x : -1;
}

static lks_status walk(const json_t *component, const char *list_key, lks_component_fn *add,
                       void *context, int *seen, lks_error *err)
{
    const json_t *list = json_object_get(component, list_key);

    if (++*seen > LKS_MAX_COMPONENTS)
        return lks_fail(err, LKS_EUNSUPPORTED, "more than %d components", LKS_MAX_COMPONENTS);
    if (!lks_field_is(component, "type", "Sequence"))
        return add(context, component, err);
    if (!json_is_array(list))
        return lks_fail(err, LKS_EFORMAT, "a Sequence lacks its list \"%s\"", list_key);
    for (size_t i = 0; i < json_array_size(list); i++)
        LKS_TRY(walk(json_array_get(list, i), list_key, add, context, seen, err));
    return LKS_OK;
}

lks_status lks_components_each(const json_t *component, const char *list_key, lks_component_fn *add,
                               void *context, lks_error *err)
{
    int seen = 0;

    if (!component || json_is_null(component))
        return LKS_OK;
    return walk(component, list_key, add, context, &seen, err);
}

lks_status lks_component_refuse(const json_t *component, const char *supported, lks_error *err)
{
    const char *type = json_string_value(json_object_get(component, "type"));

    if (!type)
        return lks_fail(err, LKS_EFORMAT, "a component has no \"type\"");
    return lks_fail(err, LKS_EUNSUPPORTED, "%s is not supported (these are: %s)", type, supported);
}
