/* The grammar of tool calls, in any of the formats of text/reply_format.h. */
#pragma once

#include "coordinator/request/reply/lark.h"
#include "coordinator/request/reply/parser.h"

enum { LKS_MAX_PARAMETERS = 256 }; /* of a strict function, where arguments are not plain JSON */

/* Adds the rule `calls`, for all that follows the format's first marker. A strict function's
 * arguments are held to its schema, and another's to the syntax. Fails, naming the function and the
 * keyword, if a schema would not be enforced. */
lks_status lks_call_grammar_write(lks_lark *lark, const lks_reply_options *reply, lks_error *err);
