/* Keeps web pages from using a server through their visitor's browser. */
#pragma once

#include "coordinator/api/http/message.h"
#include "coordinator/api/options.h"

/* Whether --cors-origin lists it. Accepts NULL. */
bool lks_origin_is_listed(const lks_serve_options *options, const char *origin);

/* A page whose own name has been pointed at the loopback address (DNS rebinding) may read from this
 * server as from its own, and its GET then has no Origin. This is true of a browser's request for a
 * name that such a page could have. */
bool lks_origin_may_be_rebound(const lks_serve_options *options, const lks_http_message *message);
