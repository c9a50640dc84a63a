/* How each family of models writes its reasoning and its tool calls. A format is data: rules by
 * which coordinator/request/reply/parser.h reads a reply, and the exact text that a grammar makes
 * the model write. docs/tools.md shows each one. */
#pragma once

#include "base/error.h"
#include "text/utf8.h"

/* Where a reply has got to. Bits, so that a rule can hold in several places. */
typedef enum {
    LKS_AT_OPENING = 1 << 0, /* nothing yet: reasoning may open */
    LKS_IN_REASONING = 1 << 1,
    LKS_AT_ANSWER = 1 << 2, /* the reasoning is over, and the answer has not begun */
    LKS_IN_CONTENT = 1 << 3,
    LKS_AFTER_CALL = 1 << 4,

    /* Within a call. */
    LKS_IN_HEADER = 1 << 5, /* text of no interest, before the arguments */
    LKS_AFTER_HEADER = 1 << 6,
    LKS_IN_MEMBERS = 1 << 7,     /* of a JSON object that holds the name and the arguments */
    LKS_IN_JSON_MEMBER = 1 << 8, /* those arguments */
    LKS_IN_JSON = 1 << 9,        /* arguments that end the call */
    LKS_IN_QUOTES = 1 << 10,     /* a string of them, with nothing escaped */
    LKS_IN_PARAMETERS = 1 << 11, /* between tags that hold one argument each */
    LKS_IN_PARAMETER = 1 << 12,
} lks_reply_place;

/* At one of the places `from`, text that matches `pattern` is dropped and leads `to` another. The
 * first rule that matches wins. In a pattern:
 *
 *     a space   any white space, or none       %n   the function's name
 *     \n        a line break, or none          %k   an argument's name, in a tag
 *     %w        a word of no interest          %b   an argument's name, bare
 *     %$        the end of the reply
 */
typedef struct {
    unsigned from;
    const char *pattern; /* NULL ends a list */
    lks_reply_place to;
    bool variant;     /* a spelling that no grammar writes */
    const char *json; /* what the text stands for in a call's arguments, or NULL */
} lks_reply_rule;

typedef struct {
    const lks_reply_rule *rules;
    const char *open, *close, *after_close;
    const char *before_answer; /* what content starts with, whether or not there was reasoning */
    const char *channel;       /* a marker that the name of a channel follows, or NULL */
} lks_reasoning_format;

typedef enum {
    LKS_JSON_ARGUMENTS, /* {"city": "Oslo"} */
    LKS_TAG_ARGUMENTS,  /* <parameter=city>Oslo</parameter> */
    LKS_BARE_ARGUMENTS, /* {city:<|"|>Oslo<|"|>} */
} lks_argument_syntax;

/* Calls are written as: marker, before_name, NAME, after_name, ARGUMENTS, after_arguments; then
 * for each further call, `between` and the same from NAME on; and then `end`. */
typedef struct {
    const lks_reply_rule *rules;
    const char *marker; /* "" if calls can only open the answer */
    const char *before_name, *after_name, *after_arguments;
    const char *between; /* NULL if a reply has only one call */
    const char *end;
    const char *stops[2]; /* tokens that end a reply, which a checkpoint's configs may not list */
    lks_argument_syntax syntax;
    bool quotes_name;
    bool short_ids; /* the template wants nine letters or digits */
} lks_call_format;

/* Bare JSON, which a grammar can make any model write. */
extern const lks_call_format *const lks_plain_call_format;

/* A model's formats. The pointers are to static data, or NULL where it has none. */
typedef struct {
    const lks_reasoning_format *reasoning;
    const lks_call_format *calls;
    const char *reasoning_name, *calls_name; /* as the flags take them */
    bool one_call;                           /* the template takes no message with more */
} lks_reply_format;

/* The names are those of --reasoning-parser and --tool-call-parser: "none", one of vLLM's, or NULL
 * to go by the source of the chat template. */
lks_status lks_reply_format_choose(lks_text template, const char *reasoning_name,
                                   const char *calls_name, lks_reply_format *out, lks_error *err);

/* Where a reply to this rendered chat starts. `begun` is the text of the message that it continues,
 * or NULL. */
lks_reply_place lks_reply_format_start(const lks_reply_format *format, lks_text prompt,
                                       const lks_text *begun);
