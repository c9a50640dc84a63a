#include "worker/step/step.h"

#include "worker/step/upload.h"

static void run_draft_model(const lks_model *draft, const lks_pass *target)
{
    const lks_drafting *d = &target->drafting;
    lks_pass pass = {.shape = d->first_pass, .drafting = *d, .cache = &draft->cache};

    for (; pass.draft < lks_draft_passes(d); pass.draft++) {
        pass.runs = lks_inbox_runs(&draft->space, 1 + pass.draft, target->shape.runs);
        lks_forward_run(&draft->forward, &pass);
        pass.shape = (lks_shape){d->rounds, d->rounds, d->rounds, 1};
    }
}

static void look_up_ngrams(const lks_model *target, const lks_pass *pass)
{
    lks_device *dev = target->forward.dev;

    dev->k->ngram(dev, &(lks_ngram_args){.state = target->space.step.state,
                                         .n_runs = pass->drafting.rounds,
                                         .k = pass->drafting.drafts,
                                         .runs = pass->runs,
                                         .drafts = target->space.drafts});
}

void lks_step_run(const lks_model *target, const lks_model *draft, lks_pass pass)
{
    const bool has_model = lks_draft_passes(&pass.drafting) > 0;
    lks_device *dev = target->forward.dev;

    pass.cache = &target->cache;
    pass.runs = lks_inbox_runs(&target->space, 0, pass.shape.runs);
    if (has_model || pass.drafting.rounds) {
        dev->k->range_push(dev, "draft");
        if (has_model)
            run_draft_model(draft, &pass);
        else
            look_up_ngrams(target, &pass);
        dev->k->range_pop(dev);
        if (pass.profile)
            lks_profile_mark(pass.profile, dev, "draft", (lks_cost){0});
    }
    lks_forward_run(&target->forward, &pass);
}
