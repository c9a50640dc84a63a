/* Lockstep's HTTP server: OpenAI's API, as docs/openai-api.md describes it. The loop's thread only.
 */
#pragma once

#include "coordinator/api/server.h"

typedef struct lks_http lks_http;

/* Listens from now on, and logs where. The caller owns *out, which is NULL on failure. */
lks_status lks_http_create(lks_server *server, lks_http **out, lks_error *err);

/* Whether every reply has been written. */
bool lks_http_idle(const lks_http *http);

/* Answers each open request with a 503 that gives the reason. */
void lks_http_abort(lks_http *http, const char *why);

/* Call it before the service, the tasks and the loop go. Accepts NULL. */
void lks_http_destroy(lks_http *http);

/* See lks_listener_is_local. */
bool lks_http_is_local(const lks_http *http);
