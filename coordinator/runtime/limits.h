/* Turns flags into the engine's limits: the defaults that depend on the device or the model, and
 * what the memory allows. */
#pragma once

#include "coordinator/engine/sampling.h"
#include "coordinator/runtime/model_files.h"

/* Macros, as the help text quotes them. A CPU may take many minutes over a large model's step. */
#define LKS_CUDA_SEQS 1024
#define LKS_CPU_SEQS 64
#define LKS_CUDA_STEP_TOKENS 8192
#define LKS_CPU_STEP_TOKENS 512
#define LKS_CUDA_STEP_TIMEOUT 120
#define LKS_CPU_STEP_TIMEOUT 3600
#define LKS_CONNECT_TIMEOUT 180
#define LKS_LOAD_TIMEOUT 3600

/* In seconds. */
typedef struct {
    int connect, load, step;
} lks_timeouts;

lks_timeouts lks_limits_timeouts(const lks_options *options, bool cuda);

/* Checks what a flag's range cannot say, and the other calls take on trust. */
lks_status lks_limits_check(const lks_options *o, lks_error *err);

/* Sets all that is known before the workers start: not the pages, the vocabulary or EOS. */
lks_status lks_limits_choose(const lks_options *options, const lks_model_files *model, bool cuda,
                             lks_engine_config *out, lks_error *err);

/* What the workers have room for. */
typedef struct {
    uint64_t max_pages;        /* on the tightest rank */
    int32_t max_len, max_seqs; /* in their tables */
    int32_t state_pages;       /* that a recurrent state takes */
} lks_room;

/* Sizes the cache. If one whole context does not fit, that lowers a default max_model_len, and is
 * LKS_EFULL for a given one. max_seqs is lowered to the recurrent states that fit. */
lks_status lks_limits_fit(const lks_options *options, bool cuda, lks_room workers,
                          lks_engine_config *config, lks_error *err);
