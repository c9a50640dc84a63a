/* A chat's reply, or a stretch of it, as content, reasoning and tool calls in the order written. */
#pragma once

#include "base/mem.h"
#include "text/utf8.h"

typedef enum { LKS_PART_CONTENT, LKS_PART_REASONING, LKS_PART_CALL } lks_part_kind;

/* Owns its strings. */
typedef struct {
    lks_part_kind kind;
    lks_buf text;    /* valid UTF-8; of a call, a piece of its arguments as JSON */
    int32_t call;    /* which of the reply's, from 0 */
    char *id, *name; /* in a call's first piece; else NULL */
} lks_part;

/* Zero is the empty list. Neighbouring pieces of one thing are one part. */
typedef LKS_VEC(lks_part) lks_parts;

/* Adds text, if there is any. `call` is 0 but for LKS_PART_CALL. */
void lks_parts_add(lks_parts *parts, lks_part_kind kind, int32_t call, lks_text text);

void lks_parts_open_call(lks_parts *parts, int32_t call, const char *id, const char *name);

/* Adds copies of `more`. */
void lks_parts_extend(lks_parts *parts, const lks_parts *more);

/* Appends the text of all parts of one kind. */
void lks_parts_join(const lks_parts *parts, lks_part_kind kind, lks_buf *text);

size_t lks_parts_bytes(const lks_parts *parts);

/* Leaves the empty list, which needs no more freeing. */
void lks_parts_clear(lks_parts *parts);
