/* Whether a line that an earlier run wrote is the result of a request. For resume.c. */
#pragma once

#include "cli/generate/format.h"

enum { LKS_MAX_RESULT_BYTES = 1 << 30 };

/* NULL unless the text is a result or an error line. One in OpenAI's format is cut down to the
 * native "id", "error", "fingerprint" and "chat_template_date", and a "digest". */
json_t *lks_result_parse(const char *text, size_t size);

/* A member, or NULL unless it is a string. */
const char *lks_result_string(const json_t *line, const char *name);

/* What rules out that a line is this choice's, whichever model made it; or NULL. */
const char *lks_find_other_request(const json_t *line, const lks_batch_item *item, int32_t index);

/* The same for what another model or release could explain, by its tokenizer, template, defaults
 * or checks. */
const char *lks_find_other_settings(const json_t *line, const lks_batch_item *item);

/* Words such a difference to follow "line N". */
void lks_describe_mismatch(const lks_batch_item *item, const char *difference, lks_error *out);
