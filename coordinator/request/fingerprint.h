/* A reply's fingerprint: the runtime's, and the date if the chat template used one. */
#pragma once

#include "coordinator/runtime/runtime.h"

typedef struct {
    char text[sizeof "fp_0123456789abcdef"];
} lks_fingerprint;

/* `date` is a request's chat_date. If that is "", the result is the runtime's own fingerprint. */
lks_fingerprint lks_reply_fingerprint(const lks_runtime *runtime, const char *date);

/* The same for a fingerprint that the runtime has had. */
lks_fingerprint lks_dated_fingerprint(const char *own, const char *date);

/* What a runtime's weights were called when it computed something. */
typedef struct {
    lks_fingerprint fingerprint;
    char version[LKS_MAX_WEIGHT_VERSION + 1];
} lks_weights_name;

lks_weights_name lks_name_weights(const lks_runtime *runtime);
