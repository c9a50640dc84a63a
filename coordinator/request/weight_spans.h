/* Which weights computed which of a list of tokens. They can change while a request is open. */
#pragma once

#include "base/buf.h"
#include "base/mem.h"
#include "coordinator/request/fingerprint.h"

typedef struct {
    int32_t start, end;
    lks_weights_name name;
} lks_weight_span;

/* In order, from 0 and without gaps. Zero is the empty list, and free(items) releases it. */
typedef struct {
    lks_weight_span *items;
    size_t count;
} lks_weight_spans;

/* Appends `count` tokens, which may be none. */
void lks_weight_spans_add(lks_weight_spans *spans, const lks_weights_name *name, int32_t count);

/* The fingerprint that some tokens have in common. Zero stands for no tokens. */
typedef struct {
    const char *fingerprint; /* borrowed from their spans */
    bool mixed;
} lks_common_weights;

/* Adds the tokens from `first` on. */
void lks_common_weights_add(lks_common_weights *common, const lks_weight_spans *spans,
                            size_t first);

/* Appends [{"version", "fingerprint", "start", "end"}, ...], with `shift` added to each position.
 * `date` is as for lks_reply_fingerprint. */
void lks_weight_spans_write(lks_buf *out, const lks_weight_spans *spans, int32_t shift,
                            const char *date);
