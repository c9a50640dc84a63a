/* The operations from logits to tokens: which rank samples which rows, and what becomes of sampled
 * tokens.
 */
#include "kernels/noise.h"
#include "worker/model/interpret.h"

/* Rank r samples the rows of a block from r * share on. The last ranks may have fewer, or none. */
static uint64_t share(const lks_machine *m)
{
    return LKS_ROUND_UP(LKS_CEIL_DIV(m->rows, m->setup->shard.ranks), m->unit);
}

static uint64_t sampled_rows(const lks_machine *m, int rank)
{
    const uint64_t first = LKS_MIN(rank * share(m), m->rows);

    return LKS_MIN(share(m), m->rows - first);
}

lks_cost lks_run_share_logits(lks_machine *m, const lks_op *op)
{
    const lks_shard *shard = &m->setup->shard;
    const size_t row = sizeof(float) * shard->shard_tokens;
    lks_exchange e = {.send = m->space->logits, .receive = m->space->received_logits};
    lks_cost cost = {0};

    (void)op;
    for (int rank = 0; rank < shard->ranks; rank++) {
        const size_t offset = rank * share(m) * row;

        if (shard->first_token < m->setup->vocab && sampled_rows(m, rank))
            e.to[rank] = (lks_extent){offset, sampled_rows(m, rank) * row};
        if (rank * shard->shard_tokens < m->setup->vocab)
            e.from[rank] = (lks_extent){offset, sampled_rows(m, shard->rank) * row};
        cost.bytes += rank == shard->rank ? 0 : e.to[rank].bytes;
    }
    if (m->pass->group)
        m->pass->group->all_to_all(m->pass->group, &e);
    return cost;
}

static uint64_t first_sampled(const lks_machine *m)
{
    return m->first_row + m->setup->shard.rank * share(m);
}

static lks_sample_args sample_args(const lks_machine *m, const lks_op *op)
{
    const lks_shard *shard = &m->setup->shard;

    return (lks_sample_args){
        .state = m->space->step.state,
        .rows = (int)sampled_rows(m, shard->rank),
        .vocab = m->setup->vocab,
        .shard_tokens = shard->shard_tokens,
        .shard_stride = (int64_t)(share(m) * shard->shard_tokens),
        .logits = shard->ranks > 1 ? m->space->received_logits : m->space->logits,
        .logit_rows = m->space->step.logit_rows + first_sampled(m),
        .workspace = m->space->sampler,
        .sampled = m->space->sampled + first_sampled(m),
        .unused = op->unused,
    };
}

/* Of this rank's rows, the first ones, which belong to rounds under rejection. */
static uint64_t rejection_rows(const lks_machine *m)
{
    const uint64_t all = m->unit > 1 ? m->pass->drafting.rounds * m->unit : 0;

    return LKS_MIN(all - LKS_MIN(all, first_sampled(m)), sampled_rows(m, m->setup->shard.rank));
}

lks_cost lks_run_reject(lks_machine *m, const lks_op *op)
{
    const lks_drafting *d = &m->pass->drafting;
    const size_t first_draft = first_sampled(m) / m->unit * d->drafts;
    lks_sample_args args = sample_args(m, op);

    args.rows = (int)rejection_rows(m);
    args.probs = m->space->target_probs;
    args.probs_stride = args.vocab;
    if (!args.rows)
        return (lks_cost){0};
    m->k->sample(m->dev, &args);
    m->k->rejection_sample(m->dev,
                           &(lks_rejection_args){
                               .rounds = args.rows / (int)m->unit,
                               .k = d->drafts,
                               .vocab = args.vocab,
                               .drafts = m->space->drafts + first_draft,
                               .draft_probs = d->first_pass.runs
                                                  ? m->space->draft_probs + first_draft * args.vocab
                                                  : NULL,
                               .target_probs = args.probs,
                               .seqs = args.state.seqs,
                               .logit_rows = args.logit_rows,
                               .out = m->space->chosen,
                           });
    return (lks_cost){.bytes = 2 * sizeof(float) * args.rows * args.vocab};
}

lks_cost lks_run_sample(lks_machine *m, const lks_op *op)
{
    const lks_drafting *d = &m->pass->drafting;
    lks_sample_args args = sample_args(m, op);

    if (d->rejection && m->setup->is_draft_model) {
        args.purpose = LKS_NOISE_DRAFT;
        args.probs =
            m->space->draft_probs + (m->first_row * d->drafts + m->pass->draft) * args.vocab;
        args.probs_stride = (int64_t)d->drafts * args.vocab;
    } else if (rejection_rows(m)) {
        args.given = m->space->chosen;
        args.n_given = (int)rejection_rows(m);
    }
    if (args.rows)
        m->k->sample(m->dev, &args);
    return (lks_cost){.bytes = sizeof(float) * args.rows * args.vocab};
}

/* Whole shares may run past the block, into sampled tokens that the next block has yet to write. */
lks_cost lks_run_gather_picks(lks_machine *m, const lks_op *op)
{
    const lks_shard *shard = &m->setup->shard;
    const size_t bytes = share(m) * sizeof(lks_sampled_token), others = (shard->ranks - 1) * bytes;
    lks_sampled_token *block = m->space->sampled + m->first_row,
                      *own = m->space->sampled + first_sampled(m);

    (void)op;
    if (m->pass->group)
        m->pass->group->all_gather(m->pass->group, own, block, bytes);
    else /* Token 0 for the absent ranks' rows: an old sampled token could end its new sequence. */
        m->k->zero(m->dev, block + share(m), others);
    return (lks_cost){.bytes = others};
}

lks_cost lks_run_commit(lks_machine *m, const lks_op *op)
{
    const lks_prepare_args *step = &m->space->step;

    (void)op;
    m->k->commit(m->dev, &(lks_commit_args){.state = step->state,
                                            .n_runs = m->pass->shape.runs,
                                            .runs = m->pass->runs,
                                            .kv_len = step->kv_len,
                                            .logit_start = step->logit_start,
                                            .sampled = m->space->sampled});
    return (lks_cost){0};
}

lks_cost lks_run_propose(lks_machine *m, const lks_op *op)
{
    (void)op;
    m->k->propose(m->dev, &(lks_propose_args){.state = m->space->step.state,
                                              .rows = (int)m->rows,
                                              .vocab = m->setup->vocab,
                                              .logit_rows = m->space->step.logit_rows,
                                              .sampled = m->space->sampled,
                                              .spoil = m->pass->drafting.spoil,
                                              .drafts = m->space->drafts + m->pass->draft,
                                              .stride = m->pass->drafting.drafts});
    return (lks_cost){0};
}
