/* A request's JSON body. Safe off the loop. */
#pragma once

#include "coordinator/api/http/exchange.h"

/* Parses exchange->body, checks the model that it names, and gives it to the route's `read`.
 * A failure sets exchange->error. */
void lks_body_read(lks_exchange *exchange);

/* Leaves *out as it is if the member is absent or null. */
lks_status lks_body_boolean(const json_t *object, const char *name, bool *out, lks_error *err);

/* lks_wrong_value, for a member of the body, which gets the blame. */
lks_status lks_body_wrong_value(const char *name, const char *wanted, const json_t *value,
                                lks_error *err);

/* Blames the field with a route's input, unless another is at fault. Returns the error's status. */
lks_status lks_body_blame_input(lks_error *err, const char *input);
