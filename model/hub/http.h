/* Requests to the hub, with redirects and retries. The token goes to the endpoint's own scheme,
 * host and port, and nowhere else. One thread. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/progress.h"
#include "model/hub/environment.h"

typedef struct lks_hub_client lks_hub_client;

/* What the hub's headers said. Strings are empty and `size` is -1 where they said nothing. */
typedef struct {
    long status; /* 200 also for a redirect that describes the file */
    char commit[48], etag[80], error_code[48];
    int64_t size;
} lks_http_reply;

/* A file that is being filled: bytes [0, done) of `size` are in it. */
typedef struct {
    int fd;
    int64_t done, size;
    lks_progress progress;
} lks_http_sink;

/* `env` must outlive *out, which is NULL on failure. */
lks_status lks_http_open(const lks_hub_environment *env, lks_hub_client **out, lks_error *err);
void lks_http_close(lks_hub_client *http); /* Accepts NULL. */

/* The endpoint without any user name or password, for messages. */
const char *lks_http_site(const lks_hub_client *http);

/* The address of a repository's file, which the caller frees. */
char *lks_http_file_url(const lks_hub_client *http, const char *repo, const char *revision,
                        const char *file);

/* Any lasting answer is a success, 404 included. Without `patient` it tries once. */
lks_status lks_http_head(lks_hub_client *http, const char *url, bool patient, lks_http_reply *reply,
                         lks_error *err);

/* Fills the rest of the sink. A broken transfer goes on from where it stopped. */
lks_status lks_http_get(lks_hub_client *http, const char *url, lks_http_sink *sink, lks_error *err);
