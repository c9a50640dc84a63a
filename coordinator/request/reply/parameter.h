/* Some formats write a string argument without quotes, so only the tool's schema can tell the text
 * 42 from the number. The parser and the grammars share these judgements. */
#pragma once

#include <jansson.h>

#include "text/utf8.h"

typedef enum {
    LKS_TYPE_STRING = 1 << 0,
    LKS_TYPE_NULL = 1 << 1,
    LKS_TYPE_BOOLEAN = 1 << 2,
    LKS_TYPE_NUMBER = 1 << 3,
    LKS_TYPE_ARRAY = 1 << 4,
    LKS_TYPE_OBJECT = 1 << 5,
    LKS_TYPE_ANY = (1 << 6) - 1,
} lks_json_type;

typedef struct {
    unsigned types;        /* that its schema allows */
    bool is_text;          /* the schema takes a string or null, and asks nothing but `choices` */
    const json_t *choices; /* then its enum, or NULL for any string */
} lks_parameter;

/* `schema` is that of all the arguments, or NULL. An argument that it lacks is a string. */
lks_parameter lks_parameter_find(const json_t *schema, lks_text key);

/* Appends an unquoted value as JSON: as it stands if it is JSON of one of the `types` other than a
 * string, and otherwise as a string. Python's True, False and None count, as templates print them.
 */
void lks_parameter_write(unsigned types, lks_text value, lks_buf *out);

/* Whether a keyword only describes, and rules no value out. */
bool lks_is_annotation(const char *keyword);
