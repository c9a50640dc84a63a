/* `serve --config FILE`: a YAML mapping from the names of flags to their values, as vLLM reads it.
 *
 *     tensor-parallel-size: 4
 *     enforce-eager: true                  a switch
 *     served-model-name: [big, llama]      a list
 *     speculative-config:                  JSON
 *       method: ngram */
#pragma once

#include "cli/flags/settings.h"

/* Adds the file's settings, or its mistakes. */
void lks_config_file_read(lks_settings *settings, const char *path);
