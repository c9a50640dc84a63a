/* The sampler over plain arrays. Each row becomes a sequence of a batch state in the workspace. */
#include "kernels/library/call.h"

_Static_assert((int)LOCKSTEP_VOCAB_BLOCK % (int)LKS_VOCAB_BLOCK == 0, "the stride is public");
_Static_assert((int)LOCKSTEP_MAX_TOP_LOGPROBS <= (int)LKS_MAX_TOP_LOGPROBS, "the limit is public");

enum { MAX_ROWS = 65535 }; /* the height of a CUDA grid */

/* Offsets in the workspace, which starts with the sequences. */
typedef struct {
    size_t logit_rows, sampled, tops, sampler, end;
} layout;

typedef struct {
    const lockstep_sample_args *args;
    int64_t *bytes;
} size_request;

static size_t after(size_t start, int64_t count, size_t size)
{
    return start + LKS_ROUND_UP((size_t)count * size, LKS_WORKSPACE_ALIGN);
}

static bool measure(lks_op_call *call, lockstep_sample_args a, layout *l)
{
    LKS_RANGE(rows, 0, MAX_ROWS);
    LKS_RANGE(vocab, 1, LKS_MAX_VOCAB);
    LKS_RANGE(n_top, 0, LOCKSTEP_MAX_TOP_LOGPROBS);
    if (!lks_passed(call))
        return false;
    l->logit_rows = after(0, a.rows, sizeof(lks_seq));
    l->sampled = after(l->logit_rows, a.rows, sizeof(lks_logit_row));
    l->tops = after(l->sampled, a.rows, sizeof(lks_sampled_token));
    l->sampler =
        after(l->tops, a.rows * LKS_MAX(a.n_top, LKS_DEFAULT_TOP_LOGPROBS), sizeof(lks_top_token));
    l->end = l->sampler + call->dev->k->sample_workspace(call->dev, (int)a.rows, (int)a.vocab);
    return true;
}

static void check_penalties(lks_op_call *call, lockstep_sample_args a)
{
    const bool penalises = a.repetition_penalty || a.frequency_penalty || a.presence_penalty;

    LKS_ARRAY(repetition_penalty, false);
    LKS_ARRAY(frequency_penalty, false);
    LKS_ARRAY(presence_penalty, false);
    LKS_RANGE(history_stride, 0, LKS_MAX_CONTEXT);
    lks_require(call, !penalises || (a.history && a.prompt_lengths),
                "penalties need history and prompt_lengths");
    LKS_ARRAY(history, false);
    LKS_ARRAY(prompt_lengths, false);
    for (int r = 0; a.history && a.positions && lks_can_read(call) && r < a.rows; r++) {
        for (int i = 0; i < LKS_MIN(a.positions[r], a.history_stride); i++)
            lks_check_range(call, "a token of history", a.history[r * a.history_stride + i], 0,
                            INT32_MAX, 1);
    }
}

static void check_arrays(lks_op_call *call, lockstep_sample_args a)
{
    LKS_DATA(logits, true);
    LKS_ARRAY(scored, false);
    lks_require(call, !a.scored || a.processed || (!a.positions && !a.history),
                "scoring takes no positions or history unless it is processed");
    LKS_ARRAY(positions, !a.scored || a.history);
    LKS_ARRAY(seeds, !a.scored);
    LKS_ARRAY(choices, false);
    LKS_ARRAY(temperature, false);
    LKS_ARRAY(top_k, false);
    LKS_ARRAY(top_p, false);
    LKS_ARRAY(min_p, false);
    check_penalties(call, a);
    LKS_ARRAY(tokens, !a.scored);
    LKS_ARRAY(logprobs, true);
    LKS_ARRAY(top_tokens, a.n_top);
    LKS_ARRAY(top_logprobs, a.n_top);
}

static void launch(lks_device *dev, const lockstep_sample_args *a, const layout *l)
{
    char *workspace = a->workspace;
    const lks_pack_rows_args pack = {
        .rows = (int)a->rows,
        .n_top = (int)a->n_top,
        .processed = a->processed,
        .history = (int)a->history_stride,
        .scored = a->scored,
        .positions = a->positions,
        .prompt_lengths = a->prompt_lengths,
        .choices = a->choices,
        .top_k = a->top_k,
        .seeds = a->seeds,
        .temperature = a->temperature,
        .top_p = a->top_p,
        .min_p = a->min_p,
        .repetition_penalty = a->repetition_penalty,
        .frequency_penalty = a->frequency_penalty,
        .presence_penalty = a->presence_penalty,
        .seqs = a->workspace,
        .logit_rows = (lks_logit_row *)(workspace + l->logit_rows),
    };
    const bool raw_scores = a->scored && !a->processed;
    const int32_t *tokens = raw_scores ? a->scored : a->history;
    /* Tables that no row reads still need an address to count from. */
    const lks_sample_args sample = {
        .state = {.max_seqs = pack.rows,
                  .max_len = raw_scores ? 1 : pack.history,
                  .seqs = pack.seqs,
                  .tokens = tokens ? (int32_t *)tokens : a->workspace,
                  .logit_bias = a->workspace},
        .rows = pack.rows,
        .vocab = (int)a->vocab,
        .shard_tokens = (int)a->logits_stride,
        .logits = a->logits,
        .logit_rows = pack.logit_rows,
        .workspace = workspace + l->sampler,
        .sampled = (lks_sampled_token *)(workspace + l->sampled),
        .max_top = pack.n_top,
        .tops = (lks_top_token *)(workspace + l->tops),
        .given = a->scored,
        .n_given = a->scored && a->processed ? pack.rows : 0,
    };

    dev->k->pack_rows(dev, &pack);
    dev->k->sample(dev, &sample);
    dev->k->unpack_sampled(dev, &(lks_unpack_sampled_args){.rows = pack.rows,
                                                           .n_top = pack.n_top,
                                                           .sampled = sample.sampled,
                                                           .tops = sample.tops,
                                                           .tokens = a->tokens,
                                                           .logprobs = a->logprobs,
                                                           .top_tokens = a->top_tokens,
                                                           .top_logprobs = a->top_logprobs});
}

static void sample(lks_op_call *call, const void *args)
{
    lockstep_sample_args a;
    layout l;

    lks_read_args(call, args, &a, sizeof a);
    LKS_RANGE(processed, 0, 1);
    if (!measure(call, a, &l) || !a.rows)
        return;
    LKS_MULTIPLE(logits_stride, LOCKSTEP_VOCAB_BLOCK, a.vocab, INT32_MAX);
    check_arrays(call, a);
    lks_check_workspace(call, a.workspace, a.workspace_bytes, l.end);
    if (lks_passed(call))
        launch(call->dev, &a, &l);
}

LKS_ENTRY(sample)

static void workspace_size(lks_op_call *call, const void *args)
{
    const size_request *r = args;
    lockstep_sample_args a;
    layout l;

    lks_read_args(call, r->args, &a, sizeof a);
    lks_require(call, r->bytes, "bytes is NULL");
    if (measure(call, a, &l))
        *r->bytes = (int64_t)l.end;
}

lockstep_status lockstep_sample_workspace(lockstep_context *context,
                                          const lockstep_sample_args *args, int64_t *bytes)
{
    return lks_call_run("sample_workspace", context, NULL, workspace_size,
                        &(size_request){.args = args, .bytes = bytes});
}
