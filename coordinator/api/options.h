/* The flags of `serve`. Strings are borrowed. */
#pragma once

#include <stdbool.h>

#include "coordinator/runtime/launcher.h"
#include "coordinator/runtime/options.h"

enum { LKS_MAX_NAMES = 32 };

/* The values of a flag that may be repeated. */
typedef struct {
    const char *items[LKS_MAX_NAMES];
    int count;
} lks_names;

typedef struct {
    const char *host;             /* --host */
    int port;                     /* --port; 0 takes a free one */
    const char *uds;              /* --uds: a Unix socket in place of the two above, or NULL */
    const char *grpc;             /* --grpc, or NULL */
    bool external_scheduler;      /* --scheduler external */
    lks_names served_model_names; /* --served-model-name */
    lks_names api_keys;           /* --api-key */
    lks_names allowed_origins;    /* --cors-origin */
    bool no_request_log;          /* --no-enable-log-requests */
    bool tokens_as_ids;           /* --return-tokens-as-token-ids */
    bool routed_experts;          /* --enable-return-routed-experts */
    bool force_include_usage;     /* --enable-force-include-usage */
    const char *weight_packing;   /* --weight-packing */

    /* Limits, each with the flag of its name. */
    int grpc_max_message_bytes;
    int max_body_bytes, max_total_body_bytes, max_json_depth, max_n, max_prompts, max_stop_strings;
    int max_waiting, max_connections, max_unsent_bytes, max_total_unsent_bytes;
    int idle_timeout, read_timeout, write_timeout, shutdown_timeout; /* seconds */
    bool limits_are_fixed; /* as a batch file's are, so that no message names their flags */
} lks_serve_options;

/* Serves until a signal asks it to stop, which is LKS_OK, or until a worker fails. */
lks_status lks_serve(const lks_options *options, const lks_serve_options *serve,
                     const lks_launcher *launcher, lks_error *err);
