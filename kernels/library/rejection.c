/* Chain rejection sampling. The kernel takes any values, so only the shapes need checks. */
#include "kernels/library/call.h"

_Static_assert((int)LOCKSTEP_MAX_DRAFTS <= (int)LKS_MAX_REJECTION_DRAFTS, "the limit is public");

enum { MAX_ROUNDS = 1 << 24 };

static void chain_speculative_sampling(lks_op_call *call, const void *args)
{
    lockstep_chain_speculative_sampling_args a;

    lks_read_args(call, args, &a, sizeof a);
    LKS_RANGE(rows, 0, MAX_ROUNDS);
    LKS_RANGE(k, 0, LOCKSTEP_MAX_DRAFTS);
    LKS_RANGE(vocab, 1, LKS_MAX_VOCAB);
    if (!lks_passed(call) || !a.rows)
        return;
    LKS_ARRAY(draft_probs, false);
    LKS_ARRAY(draft_token_ids, a.k);
    LKS_ARRAY(target_probs, true);
    LKS_ARRAY(uniforms, true);
    LKS_ARRAY(tokens, true);
    LKS_ARRAY(accepted, false);
    if (lks_passed(call))
        call->dev->k->rejection_sample(call->dev,
                                       &(lks_rejection_args){.rounds = (int)a.rows,
                                                             .k = (int)a.k,
                                                             .vocab = (int)a.vocab,
                                                             .drafts = a.draft_token_ids,
                                                             .draft_probs = a.draft_probs,
                                                             .target_probs = a.target_probs,
                                                             .uniforms = a.uniforms,
                                                             .out = a.tokens,
                                                             .accepted = a.accepted});
}

LKS_ENTRY(chain_speculative_sampling)
