/* An error in OpenAI's terms. */
#pragma once

#include <stdbool.h>

#include <jansson.h>

#include "base/buf.h"
#include "base/error.h"

typedef struct {
    int status;
    const char *code;    /* or NULL */
    lks_error cause;     /* its field is OpenAI's "param" */
    bool quotes_request; /* the message may hold a user's text, which must not be logged */
} lks_api_error;

/* For a body that could not be read: fills in the rest from `cause`. */
void lks_api_error_classify(lks_api_error *error);

/* Appends {"error": {"message", "type", "param", "code"}}. */
void lks_api_error_write(lks_buf *out, const lks_api_error *error);

/* Names the client's own field in an error about a request that was translated. `origins` maps our
 * names to the client's, and may be NULL. */
void lks_reword_error(const json_t *origins, lks_error *err);
