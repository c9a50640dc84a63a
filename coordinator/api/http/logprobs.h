/* Log-probabilities in the three shapes that the API has for them. */
#pragma once

#include "coordinator/api/http/completion.h"

/* A completion's {"tokens", "token_logprobs", "top_logprobs", "text_offset"}: for the choice's
 * prompt if `prompt` is set, followed by `output` unless that is NULL. Moves the choice's cursor.
 */
void lks_put_completion_logprobs(lks_buf *out, lks_completion *completion, size_t index,
                                 bool prompt, const lks_score_list *output);

/* A chat's {"content": [{"token", "logprob", "bytes", "top_logprobs"}]}. */
void lks_put_chat_logprobs(lks_buf *out, const lks_completion *completion,
                           const lks_score_list *output);

/* vLLM's [null, {"TOKEN_ID": {"logprob", "rank", "decoded_token"}}]. */
void lks_put_prompt_logprobs(lks_buf *out, const lks_completion *completion,
                             const lks_score_list *prompt);
