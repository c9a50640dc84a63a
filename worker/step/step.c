#include "worker/step/step.h"

#include "worker/model/states.h"
#include "worker/step/upload.h"

static lks_shape next_draft_shape(const lks_drafting *d, lks_shape last)
{
    if (!d->follows)
        return (lks_shape){d->rounds, d->rounds, d->rounds, 1};
    last.rows += d->rounds;
    last.longest_run++;
    return last;
}

static lks_pass following_pass(const lks_model *draft, const lks_pass *target)
{
    lks_pass pass = {.model = draft,
                     .runs = target->runs,
                     .shape = target->shape,
                     .shared_prefixes = target->shared_prefixes,
                     .drafting = target->drafting};

    pass.shape.logit_rows = 0;
    return pass;
}

static void run_draft_model(const lks_model *draft, const lks_pass *target)
{
    const lks_drafting *d = &target->drafting;
    lks_pass pass = {.model = draft,
                     .shape = d->first_pass,
                     .shared_prefixes = target->shared_prefixes,
                     .drafting = *d,
                     .proposes = true};

    for (; pass.draft < lks_draft_passes(d); pass.draft++) {
        pass.runs = lks_inbox_runs(&draft->space, 1 + pass.draft, target->shape.runs);
        lks_forward(&pass);
        lks_sample(&pass);
        pass.shape = next_draft_shape(d, pass.shape);
    }
    if (d->follows) {
        pass = following_pass(draft, target);
        lks_forward(&pass);
    }
}

static void look_up_ngrams(const lks_pass *pass)
{
    const lks_model *target = pass->model;

    target->dev->k->ngram(target->dev, &(lks_ngram_args){.state = target->space.step.state,
                                                         .n_runs = pass->drafting.rounds,
                                                         .k = pass->drafting.drafts,
                                                         .runs = pass->runs,
                                                         .drafts = target->space.drafts});
}

static void aim_at_target(const lks_model *target, lks_pass *pass)
{
    pass->model = target;
    pass->runs = lks_inbox_runs(&target->space, 0, pass->shape.runs);
}

void lks_step_run(const lks_model *target, const lks_model *draft, lks_pass pass)
{
    const bool has_model = lks_draft_passes(&pass.drafting) > 0 || pass.drafting.follows;

    aim_at_target(target, &pass);
    if (has_model || pass.drafting.rounds) {
        lks_op_begin(&pass, "draft");
        if (has_model)
            run_draft_model(draft, &pass);
        else
            look_up_ngrams(&pass);
        lks_op_end(&pass, "draft", (lks_cost){0});
    }
    lks_forward(&pass);
    if (!pass.masked)
        lks_step_sample(target, draft, pass);
}

void lks_step_sample(const lks_model *target, const lks_model *draft, lks_pass pass)
{
    aim_at_target(target, &pass);
    lks_sample(&pass);
    lks_keep_accepted(&pass);
    if (pass.drafting.follows) {
        pass = following_pass(draft, &pass);
        lks_keep_accepted(&pass);
    }
}
