/* What the server counts, and its Prometheus text. Zero is the start. The loop's thread only. */
#pragma once

#include "coordinator/request/acceptance.h"
#include "coordinator/request/service.h"

enum { LKS_HISTOGRAM_BUCKETS = 24 };

typedef struct {
    uint64_t counts[LKS_HISTOGRAM_BUCKETS + 1]; /* not cumulative; the last is past every bound */
    double sum;
} lks_histogram;

typedef struct {
    lks_histogram queue, first_token, between_tokens, per_token, whole; /* seconds, by choice */
    uint64_t prompt_tokens, output_tokens;
    uint64_t finished[LKS_REASON_NONFINITE + 1]; /* choices; LKS_REASON_NONE counts the cancelled */
    uint64_t refused;                            /* calls, for a full queue */
    lks_acceptance acceptance;                   /* under either scheduler */
} lks_metrics;

void lks_histogram_add(lks_histogram *histogram, double seconds);

/* `runtime` and `service` may be NULL. */
void lks_metrics_print(lks_buf *out, const lks_metrics *metrics, const char *model_name,
                       const lks_runtime *runtime, const lks_service *service);
