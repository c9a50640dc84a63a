/* The requests that `bench --url` sends, from a table of lengths or from a ShareGPT file. Either
 * way they keep the file's order. */
#pragma once

#include "base/buf.h"
#include "base/mem.h"
#include "cli/commands.h"

typedef struct {
    lks_buf body;    /* of a streamed POST to /v1/completions */
    uint64_t number; /* of its line or conversation in the file, from 1 */
    int32_t prompt_tokens, max_tokens, choices;
} lks_sample;

typedef LKS_VEC(lks_sample) lks_dataset;

/* Reads options->model's tokenizer and config, and no weights. `served_name` goes into each body.
 * Free *out, which starts zeroed, even on failure. */
lks_status lks_dataset_read(const lks_options *options, const lks_bench_options *bench,
                            const char *served_name, lks_dataset *out, lks_error *err);

void lks_dataset_free(lks_dataset *dataset);
