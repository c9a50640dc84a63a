/* The part of request.h that applies truncate_prompt_tokens. */
#include "coordinator/request/request.h"

/* What -1 keeps: all that leaves room for the output. A default that fills the context stands for
 * whatever is left, which need be only one token. */
static size_t most_that_fits(const lks_sampling *sampling, int32_t context, int32_t default_tokens)
{
    const int32_t output =
        sampling->max_tokens >= 0
            ? sampling->max_tokens
            : LKS_MAX(default_tokens < context ? default_tokens : 1, sampling->min_tokens);

    return (size_t)LKS_MAX(context - output, 1);
}

static void cut(lks_request *request, size_t keep)
{
    lks_token_list *ids = &request->prompt;
    const size_t excess = ids->count - keep;

    /* As in transformers, BOS and the like stay, if there is room for them. */
    if (request->added_before + request->added_after > keep)
        request->added_before = request->added_after = 0;

    const size_t from =
        request->truncate_right ? keep - request->added_after : request->added_before;

    memmove(ids->items + from, ids->items + from + excess, (keep - from) * sizeof *ids->items);
    ids->count = keep;
}

void lks_request_truncate(lks_request *request, int32_t context, int32_t default_tokens)
{
    const int32_t asked = request->truncate_prompt_tokens;
    const size_t keep =
        asked > 0 ? (size_t)asked : most_that_fits(&request->sampling, context, default_tokens);

    if (asked == 0 || request->prompt.count <= keep)
        return;
    cut(request, keep);
    if (!request->echo || !request->tokenizer)
        return;
    lks_buf_free(&request->echoed);
    lks_tokenizer_decode(request->tokenizer, request->prompt.items + request->added_before,
                         keep - request->added_before - request->added_after, false,
                         &request->echoed);
}
