/* Writes JSON values straight into a buffer. A result holds thousands of numbers, and a tree of
 * them would cost the scheduler's thread more than the step that made them. */
#pragma once

#include "base/buf.h"

#define LKS_LOGPROB_FLOOR (-9999.0f) /* JSON has no -inf. */

/* Bytes that are not valid UTF-8 become U+FFFD. */
void lks_json_string(lks_buf *out, const char *text, size_t size);

/* The same, without the quotes. */
void lks_json_characters(lks_buf *out, const char *text, size_t size);

void lks_json_ids(lks_buf *out, const int32_t *ids, size_t count);

/* The double that equals the float, and at least LKS_LOGPROB_FLOOR. */
void lks_json_logprob(lks_buf *out, float logprob);
