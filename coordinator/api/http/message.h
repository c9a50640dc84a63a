/* Reads HTTP/1.1 requests from bytes as they arrive (RFC 9112). It does no I/O, and refuses what
 * two readers could frame in different ways. */
#pragma once

#include "base/error.h"
#include "text/utf8.h"

enum { LKS_MAX_HEAD_BYTES = 64 << 10 }; /* the request line and the headers together */

/* Why a request cannot be served. */
typedef struct {
    int status; /* HTTP's */
    const char *message;
} lks_http_fault;

/* Zero is a message that has not begun. The strings point into `head`. */
typedef struct {
    /* Set once the head has been read. The headers are NULL if absent. */
    const char *method, *path; /* the path has no query, and is still percent-encoded */
    const char *query;         /* after the ?, or NULL */
    const char *authorization, *request_id, *origin, *requested_headers, *host, *user_agent;
    const char *x_api_key;
    bool old_version; /* HTTP/1.0 */
    bool keep_alive, expects_continue, chunked;

    lks_buf body;
    size_t left; /* of the body, or of the chunk being read */

    /* Private. */
    enum { LKS_AT_HEAD, LKS_AT_DATA, LKS_AT_SIZE, LKS_AT_DATA_END, LKS_AT_TRAILER, LKS_AT_END } at;
    lks_buf head, line;
    size_t trailer_bytes;
    bool has_length;
} lks_http_message;

typedef enum {
    LKS_HTTP_MORE,  /* all of the input is used */
    LKS_HTTP_HEAD,  /* the head is complete; call again, even with no input */
    LKS_HTTP_WHOLE, /* and so is the body */
    LKS_HTTP_FAULT,
} lks_http_progress;

/* Takes bytes from the front of *input. The caller limits the body, by watching its size plus
 * `left`. */
lks_http_progress lks_http_read(lks_http_message *message, lks_text *input, lks_http_fault *fault);

/* Whether the head announced a body, and some of it is still to be read. */
bool lks_http_has_more(const lks_http_message *message);

/* Leaves a message that has not begun. */
void lks_http_message_free(lks_http_message *message);
