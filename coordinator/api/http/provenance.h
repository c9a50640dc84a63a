/* What a reply says of the weights that computed it. Its system_fingerprint is that of the tokens
 * that it holds, or "mixed" if they have several. The spans then follow, asked for or not. */
#pragma once

#include "coordinator/api/http/completion.h"

/* Each appends members, with a comma before each. */

/* system_fingerprint, for the prompts' scores and all output so far. */
void lks_put_reply_fingerprint(lks_buf *out, const lks_completion *completion);

/* The same for one event of a stream: a prompt's scores, or a choice's tokens from `first` on. */
void lks_put_event_fingerprint(lks_buf *out, const lks_completion *completion,
                               const lks_weight_spans *spans, size_t first);

/* weight_versions, which may be null. */
void lks_put_weight_versions(lks_buf *out, const lks_completion *completion,
                             const lks_choice *choice);

/* prompt_weight_versions, if there are scores and the spans are due. `in_event`: it looks at
 * nothing but that prompt. */
void lks_put_prompt_weight_versions(lks_buf *out, const lks_completion *completion,
                                    const lks_answer *answer, bool in_event);

/* For the dialects that have one choice, and no field of their own: system_fingerprint, and
 * weight_versions if they are due. */
void lks_put_provenance(lks_buf *out, const lks_completion *completion);
