/* One client's call on the built-in scheduler, over HTTP or gRPC: its id, its
 * metrics and its line in the log. The loop's thread only. */
#pragma once

#include "coordinator/api/server.h"

enum { LKS_MAX_CALL_ID = 128 /* bytes */ };

#define LKS_EXTERNAL_MESSAGE                                                                       \
    "this server runs with --scheduler external, so it generates only through the gRPC step API"

typedef struct lks_call lks_call;

/* Starts the clock. `what` is static and names the route for the log, as in "gRPC Generate".
 * The id is `prefix` followed by `id`, or by 32 random hex digits if `id` is NULL, too long, or
 * more than visible ASCII. */
lks_call *lks_call_open(lks_server *server, const char *what, const char *prefix, const char *id);

/* Replaces the prefix, and the rest too if `id` can be used. */
void lks_call_rename(lks_call *call, const char *prefix, const char *id);

const char *lks_call_id(const lks_call *call);
const char *lks_call_bare_id(const lks_call *call); /* without the prefix */

/* Adds NAME="TEXT" to the call's line in the log. `text` may be a client's: it is cut and quoted.
 */
void lks_call_note(lks_call *call, const char *name, const char *text);

/* lks_service_submit, at most once for a call, if the server can take it. The requests have the
 * same n. The handler may close the call.
 *
 *     LKS_ESTATE  the server is loading, stopping or paused, or has an external scheduler
 *     LKS_EFULL   the queue has no room (lks_scheduler_has_room): the client should try again
 *     LKS_EINVAL  a request cannot run */
lks_status lks_call_submit(lks_call *call, const lks_request *requests, size_t count,
                           lks_delta_handler *handler, void *context, lks_error *err);

/* Ends the choices that are still open. No delta follows. */
void lks_call_cancel(lks_call *call);

/* Ends each choice of the calls that have one of these ids, with or without its prefix, or of all
 * calls if there are no ids. Their handlers get LKS_REASON_ABORT. Returns how many calls that was.
 */
size_t lks_calls_abort(lks_server *server, const lks_text *ids, size_t n_ids);

/* Cancels the call, logs it with `outcome` ("200", "cancelled") unless that is NULL, and frees it.
 * Accepts NULL. */
void lks_call_close(lks_call *call, const char *outcome);
