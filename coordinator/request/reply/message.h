/* Writes a reply's reasoning and calls as the members of an OpenAI chat message or delta. */
#pragma once

#include "coordinator/request/reply/parts.h"

/* Appends ,"reasoning":...,"reasoning_content":... and ,"tool_calls":[...], each if there is any.
 * vLLM's clients read the first name, and SGLang's and DeepSeek's the second. A stream's calls have
 * an index. Returns whether there was reasoning. */
bool lks_message_put_parts(lks_buf *out, const lks_parts *parts, bool stream);
