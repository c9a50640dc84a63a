/* A listening address on the event loop. The loop's thread only. */
#pragma once

#include <event2/event.h>
#include <stdbool.h>

#include "base/error.h"

typedef struct lks_listener lks_listener;

/* Takes over a new connection, which is non-blocking, and has TCP_NODELAY if it is TCP. */
typedef void lks_accept_handler(void *context, int fd);

/* `address` is HOST:PORT, [IPV6]:PORT, :PORT or PORT (both on loopback), or unix:PATH. Port 0 takes
 * a free one. A socket file that nobody listens at is replaced. Out of descriptors, it pauses and
 * tries again. The caller owns *out, which is NULL on failure. */
lks_status lks_listener_open(struct event_base *base, const char *address,
                             lks_accept_handler *handler, void *context, lks_listener **out,
                             lks_error *err);

/* What was bound, as in "127.0.0.1:8000", "[::1]:8000" or "unix:/run/lockstep.sock". */
const char *lks_listener_address(const lks_listener *listener);

/* Whether only this host can reach it: it is on loopback, or a Unix socket. */
bool lks_listener_is_local(const lks_listener *listener);

/* Also removes a socket file. Accepts NULL. */
void lks_listener_close(lks_listener *listener);
