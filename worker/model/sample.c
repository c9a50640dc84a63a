/* The second part of forward.h: from logits to committed tokens. */
#include "kernels/noise.h"
#include "worker/model/forward.h"
#include "worker/model/head.h"

/* Among the pass's rows of logits, the first that this rank samples of the block. */
static int first_own_row(const lks_pass *pass, lks_logit_block block)
{
    return block.first + pass->model->setup.shard.rank * block.share;
}

static lks_sample_args sample_args(const lks_pass *pass, lks_logit_block block)
{
    const lks_model *model = pass->model;
    const lks_shard *shard = &model->setup.shard;
    const lks_workspace *space = &model->space;

    return (lks_sample_args){
        .state = space->step.state,
        .rows = lks_rows_of_rank(block, shard->rank),
        .vocab = model->setup.scored_vocab,
        .shard_tokens = shard->shard_tokens,
        .shard_stride = (int64_t)block.share * shard->shard_tokens,
        .logits = shard->ranks > 1 ? space->received_logits : space->logits,
        .logit_rows = space->step.logit_rows + first_own_row(pass, block),
        .workspace = space->sampler,
        .sampled = space->sampled + first_own_row(pass, block),
        .max_top = model->setup.max_top,
        .listed = space->listed_tops,
        .tops = space->tops + (size_t)first_own_row(pass, block) * model->setup.max_top,
        .unused = model->weights.tables.unused,
        .suppressed = model->weights.tables.suppressed,
        .suppressed_first = model->weights.tables.suppressed_first,
        .masks = pass->masked ? lks_workspace_masks(&model->setup, space) : (lks_token_masks){0},
    };
}

/* How many of this rank's rows belong to rounds under rejection sampling. They come first. */
static int rejection_rows(const lks_pass *pass, lks_logit_block block)
{
    const int all = block.unit > 1 ? pass->drafting.rounds * block.unit : 0;
    const int own = lks_rows_of_rank(block, pass->model->setup.shard.rank);

    return LKS_MAX(0, LKS_MIN(all - first_own_row(pass, block), own));
}

/* Chooses those rows' tokens, for the sampler to report with their log-probabilities. */
static void reject(const lks_pass *pass, lks_logit_block block)
{
    const lks_drafting *d = &pass->drafting;
    const lks_workspace *space = &pass->model->space;
    const size_t first_draft = (size_t)first_own_row(pass, block) / block.unit * d->drafts;
    lks_device *dev = pass->model->dev;
    lks_sample_args target = sample_args(pass, block);

    /* The two models may pad their vocabularies differently, and padding has no probability. */
    target.vocab = pass->model->setup.vocab;
    target.rows = rejection_rows(pass, block);
    target.probs = space->target_probs;
    target.probs_stride = target.vocab;

    const lks_rejection_args args = {
        .rounds = target.rows / block.unit,
        .k = d->drafts,
        .vocab = target.vocab,
        .drafts = space->drafts + first_draft,
        .draft_probs = d->first_pass.runs ? space->draft_probs + first_draft * target.vocab : NULL,
        .target_probs = target.probs,
        .seqs = target.state.seqs,
        .logit_rows = target.logit_rows,
        .out = space->chosen,
    };
    lks_op_begin(pass, "reject");
    dev->k->sample(dev, &target);
    dev->k->rejection_sample(dev, &args);
    lks_op_end(pass, "reject", (lks_cost){.bytes = 2 * sizeof(float) * target.rows * target.vocab});
}

static void sample_block(const lks_pass *pass, lks_logit_block block)
{
    const lks_drafting *d = &pass->drafting;
    const lks_workspace *space = &pass->model->space;
    lks_sample_args args = sample_args(pass, block);
    const lks_cost cost = {.bytes = sizeof(float) * args.rows * args.vocab};

    if (d->rejection && pass->model->setup.is_draft_model) {
        args.purpose = LKS_NOISE_DRAFT;
        args.probs =
            space->draft_probs + ((size_t)block.first * d->drafts + pass->draft) * args.vocab;
        args.probs_stride = (int64_t)d->drafts * args.vocab;
    } else if (rejection_rows(pass, block)) {
        reject(pass, block);
        args.given = space->chosen;
        args.n_given = rejection_rows(pass, block);
    }
    if (args.rows)
        LKS_LAUNCH(pass, "sample", sample, &args, cost);
}

/* Every rank sends a whole share, so the gather may write past the block's last row. The next block
 * overwrites that, and after the last one the workspace has room for it. */
static void gather_tokens(const lks_pass *pass, lks_logit_block block)
{
    const lks_model *model = pass->model;
    const size_t bytes = block.share * sizeof(lks_sampled_token);
    const size_t others = (model->setup.shard.ranks - 1) * bytes;
    lks_sampled_token *all = model->space.sampled + block.first;

    lks_op_begin(pass, "gather_tokens");
    if (pass->group)
        pass->group->all_gather(pass->group, model->space.sampled + first_own_row(pass, block), all,
                                bytes);
    else /* Token 0 for the absent ranks' rows: a stale stop token could end a new sequence. */
        model->dev->k->zero(model->dev, all + block.share, others);
    lks_op_end(pass, "gather_tokens", (lks_cost){.bytes = others});
}

static void commit(const lks_pass *pass)
{
    const lks_workspace *space = &pass->model->space;
    const lks_commit_args args = {
        .state = space->step.state,
        .n_runs = pass->shape.runs,
        .runs = pass->runs,
        .kv_len = space->step.kv_len,
        .logit_start = space->step.logit_start,
        .sampled = space->sampled,
    };

    LKS_LAUNCH(pass, "commit", commit, &args, (lks_cost){0});
}

static void propose(const lks_pass *pass)
{
    const lks_workspace *space = &pass->model->space;
    const lks_propose_args args = {
        .state = space->step.state,
        .rows = pass->shape.logit_rows,
        .vocab = pass->model->setup.vocab,
        .logit_rows = space->step.logit_rows,
        .sampled = space->sampled,
        .spoil = pass->drafting.spoil,
        .drafts = space->drafts + pass->draft,
        .stride = pass->drafting.drafts,
    };

    LKS_LAUNCH(pass, "propose", propose, &args, (lks_cost){0});
}

void lks_sample(const lks_pass *pass)
{
    const lks_setup *setup = &pass->model->setup;

    for (int first = 0; first < pass->shape.logit_rows;) {
        const lks_logit_block block = lks_logit_block_at(pass, first);

        if (first > 0)
            lks_run_head(pass, block);
        sample_block(pass, block);
        if (setup->shard.ranks > 1)
            gather_tokens(pass, block);
        first += block.rows;
    }
    if (!setup->is_draft_model)
        commit(pass);
    else if (pass->shape.logit_rows)
        propose(pass);
}

void lks_gather_tops(const lks_pass *pass)
{
    const lks_model *model = pass->model;
    const lks_shard *shard = &model->setup.shard;
    const size_t row = model->setup.max_top * sizeof(lks_top_token);

    for (int first = 0; pass->group && first < pass->shape.logit_rows;) {
        const lks_logit_block block = lks_logit_block_at(pass, first);
        lks_all_to_all e = {.send = model->space.tops, .receive = model->space.tops};

        for (int rank = 1; rank < shard->ranks; rank++) {
            const lks_extent rows = {(size_t)(first + rank * block.share) * row,
                                     lks_rows_of_rank(block, rank) * row};

            if (rows.bytes && shard->rank == 0)
                e.from[rank] = rows;
            if (rows.bytes && shard->rank == rank)
                e.to[0] = rows;
        }
        pass->group->all_to_all(pass->group, &e);
        first += block.rows;
    }
}
