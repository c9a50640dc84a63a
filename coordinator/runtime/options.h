/* The flags that every command shares, within the ranges and with the defaults of the flag table.
 * A zero stands for a default that depends on the device or the model: see limits.h. Strings are
 * borrowed. */
#pragma once

#include <stdbool.h>

typedef struct {
    const char *model;                /* a folder or a Hugging Face name */
    const char *revision;             /* --revision */
    const char *tokenizer;            /* --tokenizer: as `model` */
    const char *tokenizer_revision;   /* --tokenizer-revision */
    const char *hf_overrides;         /* --hf-overrides: JSON */
    const char *generation_config;    /* --generation-config */
    const char *generation_overrides; /* --override-generation-config: JSON */
    const char *download_dir;         /* --download-dir */
    const char *dtype;                /* --dtype */
    const char *quantization;         /* --quantization */
    const char *activation_dtype;     /* NULL is auto */
    const char *kv_cache_dtype;       /* --kv-cache-dtype */
    bool dummy_weights;               /* --load-format dummy */
    bool ignore_adapter;              /* --ignore-adapter */
    bool skip_tokenizer_init;         /* --skip-tokenizer-init */
    const char *chat_template;        /* --chat-template: a file, or the template itself */
    const char *chat_template_date;   /* --chat-template-date */
    const char *chat_template_kwargs; /* --default-chat-template-kwargs, as JSON */
    int tensor_parallel_size;         /* --tensor-parallel-size, --tp */
    int threads;                      /* --threads, for each rank */
    bool share_gpu;                   /* --share-gpu */
    bool disable_custom_all_reduce;   /* --disable-custom-all-reduce */
    int max_model_len;                /* --max-model-len; 0 for auto */
    int max_num_seqs;                 /* --max-num-seqs */
    int max_num_batched_tokens;       /* --max-num-batched-tokens */
    int block_size;                   /* --block-size */
    int num_gpu_blocks_override;      /* --num-gpu-blocks-override */
    double gpu_memory_utilization;    /* --gpu-memory-utilization */
    bool no_prefix_caching;           /* --no-enable-prefix-caching */
    bool external_scheduler;          /* serve --scheduler external */
    bool enforce_eager;               /* --enforce-eager */
    bool portable_kernels;            /* --portable-kernels */
    bool processed_logprobs;          /* --logprobs-mode processed_logprobs */
    int max_logprobs;                 /* --max-logprobs */
    int step_timeout;                 /* --step-timeout */
    int startup_timeout;              /* --startup-timeout */
    int max_restarts;                 /* --max-restarts */
    int least_states, most_states;    /* verify: recurrent ones, beside num_gpu_blocks_override */
    int share_of_ranks;               /* bench --share-of-ranks */
    int timed_width;                  /* doctor: see Setup.timed_width */

    int trainer_timeout; /* --weight-update-timeout */
    bool weight_updates; /* --enable-weight-updates */
    bool remote_trainer; /* serve: its HTTP can be reached from other hosts */

    const char *tool_call_parser;      /* --tool-call-parser */
    const char *reasoning_parser;      /* --reasoning-parser */
    const char *tool_strict_level;     /* --tool-strict-level */
    bool hide_unusable_tools;          /* --exclude-tools-when-tool-choice-none */
    bool compact_json, closed_objects; /* of --structured-outputs-config */

    const char *draft_model;        /* --draft-model: as `model` */
    const char *draft_revision;     /* --draft-revision */
    const char *draft_quantization; /* --draft-quantization */
    const char *accept;             /* --accept */
    int num_speculative_tokens;     /* --num-speculative-tokens */
    bool ngram;                     /* --ngram */
    bool fixed_speculation;         /* --fixed-speculation */
} lks_options;
