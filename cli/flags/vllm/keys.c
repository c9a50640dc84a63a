/* The part of vllm.h that takes a flag's JSON object key by key. */
#include <jansson.h>

#include "base/buf.h"
#include "cli/flags/vllm/vllm.h"

static const char *spell(lks_arguments *arguments, const json_t *value)
{
    return lks_words_keep(&arguments->kept, json_is_string(value)
                                                ? lks_strdup(json_string_value(value))
                                                : json_dumps(value, JSON_ENCODE_ANY));
}

lks_status lks_vllm_set_keys(lks_arguments *arguments, const char *text, lks_key_setter *set,
                             lks_error *err)
{
    json_error_t syntax;
    json_t *config = json_loads(text, JSON_DECODE_ANY | JSON_REJECT_DUPLICATES, &syntax), *value;
    lks_buf refused = {0};
    const char *key;

    if (!json_is_object(config))
        lks_buf_printf(&refused, "'%.100s' is not a JSON object%s%s", text, config ? "" : ": ",
                       config ? "" : syntax.text);
    json_object_foreach (config, key, value) {
        if (!json_is_null(value) && set(arguments, key, spell(arguments, value), err) != LKS_OK)
            lks_buf_printf(&refused, "%s%.100s: %s", refused.size ? ". " : "", key, err->message);
    }

    const lks_status rc = refused.size ? lks_fail(err, LKS_EINVAL, "%s", refused.data) : LKS_OK;

    lks_buf_free(&refused);
    json_decref(config);
    return rc;
}
