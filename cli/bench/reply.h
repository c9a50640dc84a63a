/* Reads one streamed completion of the OpenAI API, and keeps what a benchmark needs of it.
 * It does no I/O. A chunk is an event that has a choice, with or without text. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/buf.h"
#include "base/mem.h"

enum { LKS_MAX_REPLY_LINE = 1 << 20 };

typedef LKS_VEC(double) lks_times;

/* Zero is the start. Times are by lks_now. */
typedef struct {
    double sent;
    lks_times chunks; /* when each arrived */
    bool finished;    /* it has given a finish_reason or [DONE] */
    bool has_usage;
    int64_t prompt_tokens, cached_tokens, output_tokens; /* from the usage */
    char *failure;                                       /* the first cause, or NULL */
    lks_buf pending; /* an unfinished line, or an error's body */
} lks_reply;

/* Takes the next bytes of the body. Returns false once the reply has failed. */
bool lks_reply_add(lks_reply *reply, long http_status, const char *data, size_t size, double now);

/* `broke` is why the transfer failed, or NULL. Without a failure there is at least one chunk. */
void lks_reply_end(lks_reply *reply, long http_status, const char *broke);

void lks_reply_free(lks_reply *reply);

/* "HTTP 400: " and the message in an error's body. The caller frees it. */
char *lks_describe_http_error(long status, const lks_buf *body);
