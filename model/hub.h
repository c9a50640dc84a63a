/* Turns the MODEL of the command line into a local folder, downloading into the Hugging Face
 * cache what is missing. docs/models.md lists the environment variables that it honours.
 * Call it before starting threads. Other processes may share the cache. */
#pragma once

#include <stdbool.h>

#include "base/error.h"

typedef struct {
    const char *revision;     /* a branch, tag or commit; NULL for "main" */
    const char *cache_dir;    /* --download-dir; NULL for the standard cache */
    bool skip_weights;        /* --load-format dummy */
    bool skip_tokenizer;      /* --skip-tokenizer-init, or a --tokenizer from elsewhere */
    bool only_tokenizer;      /* this is that --tokenizer */
    bool refuse_adapter;      /* before the weights are downloaded; see lks_refuse_adapter */
    const char *overrides;    /* --hf-overrides, without which the config might be refused */
    const char *quantization; /* --quantization, which the config might refuse */
} lks_hub_options;

/* `model` is a folder, or a name such as "openai-community/gpt2". *dir is an absolute path that
 * the caller frees, and NULL on failure. Killing the process loses nothing: a download resumes. */
lks_status lks_hub_resolve(const char *model, const lks_hub_options *options, char **dir,
                           lks_error *err);
