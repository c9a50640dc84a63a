#include "cli/flags/config_file.h"

#include <string.h>

#include "cli/flags/yaml_document.h"
#include "launch/small_file.h"

enum { MAX_BYTES = 256 << 10, MAX_ENTRIES = 1024, MAX_EXPANDED_BYTES = 1 << 20 };

typedef struct {
    lks_settings *settings;
    const char *path;
    yaml_document_t document;
    size_t expanded; /* bytes of the values so far, which aliases can multiply */
} config_file;

/* A scalar is passed on as it was typed, so that a key of 0123 or a revision of 1e5 stays text. */
static lks_status add_value(config_file *file, lks_setting setting, const yaml_node_t *node,
                            lks_error *err)
{
    const lks_flag *flag = setting.use.flag;
    char *text;

    if (lks_yaml_text(node))
        text = lks_strdup(lks_yaml_text(node));
    else if (lks_flag_is_json(flag) || !flag->section)
        LKS_TRY(lks_yaml_to_json(&file->document, node, &text, err));
    else
        return lks_fail(err, LKS_EINVAL, "it takes one plain value: %s",
                        flag->value ? flag->value : "true or false");
    setting.use.value = lks_words_keep(file->settings->kept, text);
    file->expanded += strlen(text);
    if (file->expanded > MAX_EXPANDED_BYTES)
        return lks_fail(err, LKS_EFULL, "aliases take the file past %d KiB",
                        MAX_EXPANDED_BYTES >> 10);
    LKS_PUSH(&file->settings->list, setting);
    return LKS_OK;
}

static lks_status add_values(config_file *file, lks_setting setting, const yaml_node_t *node,
                             lks_error *err)
{
    const bool is_list = lks_flag_is_list(setting.use.flag);
    const bool has_items = is_list && node->type == YAML_SEQUENCE_NODE;
    const yaml_node_item_t *items = has_items ? node->data.sequence.items.start : NULL;
    const ptrdiff_t count = has_items ? node->data.sequence.items.top - items : 1;

    /* No value leaves the default, but an API key that went missing must not pass. */
    if (count == 0 || lks_yaml_is_null(node))
        return is_list && setting.use.flag->section
                   ? lks_fail(err, LKS_EINVAL, "the value is empty")
                   : LKS_OK;
    if (!has_items)
        return add_value(file, setting, node, err);
    if (count > MAX_ENTRIES)
        return lks_fail(err, LKS_EFULL, "the limit is %d items", MAX_ENTRIES);
    for (ptrdiff_t i = 0; i < count; i++) {
        const yaml_node_t *item = yaml_document_get_node(&file->document, items[i]);

        if (lks_yaml_is_null(item)) /* or the word "null" would be an API key */
            return lks_fail(err, LKS_EINVAL, "item %td is empty", i + 1);
        LKS_TRY(add_value(file, setting, item, err));
    }
    return LKS_OK;
}

/* YAML forbids it, and its readers differ on which one counts. */
static bool is_repeated(const lks_settings *settings, const lks_flag_use *use)
{
    for (size_t i = 0; i < settings->list.count; i++) {
        const lks_setting *earlier = &settings->list.items[i];
        const char *keys = earlier->use.keys;

        if (earlier->source == LKS_FROM_FILE && earlier->use.flag == use->flag &&
            (keys && use->keys ? strcmp(keys, use->keys) == 0 : keys == use->keys))
            return true;
    }
    return false;
}

static lks_status identify(const lks_settings *settings, const char *arg, lks_flag_use *use,
                           lks_error *err)
{
    *use = lks_flag_identify(settings->flags, arg);
    if (!use->flag || use->value) {
        char *meant = lks_flag_meant(settings->flags, arg);

        lks_error_set(err, LKS_EINVAL,
                      meant ? "unknown option; did you mean %s?" : "unknown option", meant);
        free(meant);
        return LKS_EINVAL;
    }
    if (strcmp(use->flag->name, "config") == 0)
        return lks_fail(err, LKS_EINVAL, "one file cannot name another");
    return is_repeated(settings, use) ? lks_fail(err, LKS_EINVAL, "it is given twice") : LKS_OK;
}

/* Returns false once a limit is passed. */
static bool read_entry(config_file *file, const yaml_node_pair_t *pair)
{
    lks_settings *settings = file->settings;
    const yaml_node_t *key = yaml_document_get_node(&file->document, pair->key);
    const char *name = lks_yaml_text(key) ? lks_yaml_text(key) : "?";
    const char *arg =
        lks_words_keep(settings->kept, lks_format("--%.200s", name + strspn(name, "-")));
    char *origin = lks_format("%s:%zu: %.100s", file->path, key->start_mark.line + 1, name);
    lks_setting setting = {.source = LKS_FROM_FILE,
                           .origin = lks_words_keep(settings->kept, origin)};
    lks_error err = {0};

    if (identify(settings, arg, &setting.use, &err) != LKS_OK ||
        add_values(file, setting, yaml_document_get_node(&file->document, pair->value), &err) !=
            LKS_OK)
        lks_settings_complain(settings, "%s: %s", origin, err.message);
    return err.status != LKS_EFULL;
}

static lks_status read_entries(config_file *file, lks_error *err)
{
    const yaml_node_t *root = yaml_document_get_root_node(&file->document);

    /* An empty file is more likely to be a failed copy than to ask for an open server. */
    if (!root || root->type != YAML_MAPPING_NODE)
        return lks_fail(err, LKS_EFORMAT, "it must hold lines such as 'port: 8000'");

    const yaml_node_pair_t *pair = root->data.mapping.pairs.start;

    if (root->data.mapping.pairs.top - pair > MAX_ENTRIES)
        return lks_fail(err, LKS_EFULL, "the limit is %d options", MAX_ENTRIES);
    while (pair < root->data.mapping.pairs.top && read_entry(file, pair))
        pair++;
    return LKS_OK;
}

void lks_config_file_read(lks_settings *settings, const char *path)
{
    config_file file = {.settings = settings, .path = path};
    lks_buf text = {0};
    lks_error err;
    lks_status rc = lks_read_small_file(path, MAX_BYTES, &text, &err);

    if (rc == LKS_OK)
        rc = lks_yaml_load(&text, &file.document, &err);
    if (rc == LKS_OK) {
        rc = read_entries(&file, &err);
        yaml_document_delete(&file.document);
    }
    if (rc != LKS_OK)
        lks_settings_complain(settings, "cannot read the config file %s: %s", path, err.message);
    lks_buf_free(&text);
}
