#include "cli/verify/masks.h"

/* It can always go on, so that every probe reaches its max_tokens. */
static const char endless_regex[] = "([a-m]{1,9} [0-9]{1,3}, )+";

static const enum {
    FREE,
    GRAMMAR,
    LIST
} holds[LKS_MAX_PROBES] = {
    GRAMMAR, FREE, LIST, GRAMMAR, GRAMMAR, LIST, [LKS_MAX_PROBES - 1] = GRAMMAR};

static bool has_eos(const lks_model_files *model)
{
    for (int32_t i = 0; i < model->n_eos; i++)
        if (model->eos[i] >= 0 && model->eos[i] < model->vocab)
            return true;
    return false;
}

lks_status lks_probes_constrain(lks_probes *probes, const lks_model_files *model,
                                const lks_engine_config *config, lks_error *err)
{
    for (int i = 0; i < probes->count; i++) {
        lks_constraint_spec *spec = &probes->requests[i].constraint;

        if (holds[i] == GRAMMAR && model->grammars && has_eos(model))
            lks_constraint_set_grammar(spec, "verify's grammar", LKS_GRAMMAR_REGEX,
                                       lks_strdup(endless_regex));
        else if (holds[i] != FREE)
            for (int32_t token = i; token < model->vocab; token += 7)
                LKS_PUSH(&spec->allowed, token);
    }
    return lks_requests_compile(probes->requests, (size_t)probes->count, model, config, err);
}

static bool same_tokens(const lks_answer *a, const lks_answer *b)
{
    const lks_score_list *x = &a->choices->output, *y = &b->choices->output;

    for (size_t i = 0; i < x->scores.count && i < y->scores.count; i++)
        if (x->scores.items[i].token != y->scores.items[i].token)
            return false;
    return true;
}

lks_status lks_masks_baseline(lks_trial *t, lks_error *err)
{
    int held = 0, changed = 0;

    LKS_TRY(lks_traffic_batched(t, err));
    for (int i = 0; i < t->probes->count; i++) {
        const lks_finish_reason finish = t->answers.of[i].choices->finish;
        const bool same = same_tokens(&t->answers.of[i], &t->baseline->of[i]);

        if (finish != LKS_REASON_LENGTH)
            return lks_fail(err, LKS_ESTATE, "request '%s' ended early under its mask",
                            t->probes->names[i]);
        if (holds[i] == FREE && !same)
            return lks_fail(err, LKS_ESTATE, "the bits differ: others' masks changed request '%s'",
                            t->probes->names[i]);
        held += holds[i] != FREE;
        changed += !same;
    }
    t->occurred = changed > 0;
    lks_buf_truncate(&t->evidence, 0);
    lks_buf_printf(&t->evidence, "%d of %d requests constrained; %d gave other tokens for it", held,
                   t->probes->count, changed);
    return LKS_OK;
}
