/* The two forms that a line of a batch may have, and in which it is answered. */
#pragma once

#include "cli/commands.h"
#include "coordinator/request/answer.h"

/* What all lines share. Borrowed. */
typedef struct {
    const lks_runtime *runtime;
    const lks_generate_options *options;
    const char *model; /* as given on the command line */
    json_t *defaults;  /* the fields that a request does not set */
} lks_batch_setup;

/* One line, and what has come of it. */
typedef struct {
    const lks_batch_setup *setup;
    uint64_t line;    /* 0 for the command line's prompt */
    char *id;         /* as JSON; NULL if it has none, or could not be read */
    lks_error *error; /* or NULL */

    /* The format sets these as it reads the line, and owns them. */
    lks_request *requests; /* completed; one for each prompt */
    lks_answer *answers;
    size_t n_requests;
    int32_t n_results;  /* its lines in the output, unless it fails */
    bool drawn_seed;    /* its one request may still get another */
    const char *digest; /* a result's whole proof of being this line's; or NULL */
    void *state;
} lks_batch_item;

typedef struct {
    const char *id_field;

    /* Takes a line, which is any JSON value and may be changed. Free the item even on failure. */
    lks_status (*read)(lks_batch_item *item, json_t *fields, lks_error *err);

    void (*gather)(lks_batch_item *item, const lks_delta *delta);

    /* Each appends one line. The second needs nothing that `free` releases. */
    void (*write_result)(lks_batch_item *item, int32_t index, lks_buf *out);
    void (*write_error)(const lks_batch_item *item, lks_buf *out);

    /* May be called again, and without `read`. */
    void (*free)(lks_batch_item *item);
} lks_batch_format;

/* A request's fields, and a line for each choice. */
extern const lks_batch_format lks_native_format;

/* OpenAI's: the HTTP API's request and reply, each inside a line. */
extern const lks_batch_format lks_openai_format;
