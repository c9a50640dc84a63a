#include "model/wrapper.h"

#include <string.h>

#include "base/macros.h"

const char *const lks_wrapped_prefixes[] = {"model.language_model.", "language_model.model.", NULL};

/* The family that text_config has if it names none. NULL if this is no wrapper that we know. */
static const lks_arch *wrapped_family(const json_t *root)
{
    const char *type = json_string_value(lks_setting(root, "model_type"));

    for (const lks_arch *arch = lks_archs; type && arch->name; arch++) {
        if (arch->wrapper && strcmp(type, arch->wrapper) == 0)
            return arch;
    }
    return NULL;
}

static void inherit(json_t *text, const json_t *root)
{
    static const char *const outer_wins[] = {
        "architectures",        "auto_map",     "compression_config",  "dtype",
        "eos_token_id",         "quantization", "quantization_config", "torch_dtype",
        "transformers_weights",
    };
    static const char tied[] = "tie_word_embeddings";

    for (size_t i = 0; i < LKS_COUNT(outer_wins); i++) {
        if (lks_setting(root, outer_wins[i]))
            json_object_set(text, outer_wins[i], json_object_get(root, outer_wins[i]));
    }
    /* transformers 4 reads the inner one, and 5 the outer. Either may tie them, since a stored head
     * that differs is used all the same. */
    if (lks_setting(root, tied) && !json_is_true(lks_setting(text, tied)))
        json_object_set(text, tied, json_object_get(root, tied));
}

lks_status lks_unwrap_config(json_t *root, lks_error *err)
{
    const lks_arch *family = wrapped_family(root);
    json_t *text = json_object_get(root, "text_config");

    if (!family)
        return LKS_OK;
    if (!json_is_object(text))
        return lks_fail(err, LKS_EFORMAT, "a %s model needs a text_config, which is an object",
                        family->wrapper);
    if (!lks_setting(text, "model_type"))
        json_object_set_new(text, "model_type", json_string(family->model_type));
    inherit(text, root);
    json_incref(text);
    json_object_clear(root);
    json_object_update_new(root, text);
    return LKS_OK;
}

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

const char *lks_head_prefix(const char *prefix)
{
    return starts_with(prefix, "language_model.") ? "language_model." : "";
}

bool lks_is_outside_language_model(const char *tensor)
{
    static const char *const modules[] = {
        "audio_tower.",           "embed_audio.",  "embed_vision.", "mtp.",
        "multi_modal_projector.", "vision_tower.", "visual.",
    };

    if (starts_with(tensor, "model."))
        tensor += strlen("model.");
    for (size_t i = 0; i < LKS_COUNT(modules); i++) {
        if (starts_with(tensor, modules[i]))
            return true;
    }
    return false;
}
