/* Turns a call's arguments into JSON as they arrive, from any of the syntaxes of
 * text/reply_format.h. The text only grows, so it can be streamed. What is JSON already is kept
 * byte for byte. Zero is the state before the arguments open. */
#pragma once

#include "coordinator/request/reply/parameter.h"

typedef struct {
    lks_buf json;
    int depth; /* of open braces and brackets */
    bool in_string, escaped;

    /* The value in an open tag. */
    enum { LKS_VALUE_NONE, LKS_VALUE_STRING, LKS_VALUE_JSON, LKS_VALUE_UNTYPED } open_value;
    unsigned types;
    lks_buf value; /* an untyped one, until its end shows what it is */
} lks_arguments;

/* Takes a byte of JSON. False, and nothing is taken, for one that shows the JSON to have broken
 * off: a tag, or a line break in a string. */
bool lks_arguments_put_json(lks_arguments *arguments, char byte);

/* Takes a byte of a string or a tag's value, in which nothing is escaped. */
void lks_arguments_put_raw(lks_arguments *arguments, char byte);

void lks_arguments_put_key(lks_arguments *arguments, lks_text key);

/* Closes the tag that is open, if any, and opens the next. `schema` is that of all the arguments,
 * and `enforced` says that a grammar holds them to it. */
void lks_arguments_open_tag(lks_arguments *arguments, lks_text key, const json_t *schema,
                            bool enforced);

/* After the last tag. */
void lks_arguments_close_tags(lks_arguments *arguments);

/* Whether the text is one whole JSON object. */
bool lks_arguments_are_valid(const lks_arguments *arguments);

/* Leaves zero. */
void lks_arguments_clear(lks_arguments *arguments);
