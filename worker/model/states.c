#include "worker/model/states.h"

#include "worker/model/delta_net.h"

static void plan(const lks_pass *pass, lks_states_phase phase, int n_runs)
{
    const lks_workspace *space = &pass->model->space;
    const lks_plan_states_args args = {
        .phase = phase,
        .n_runs = n_runs,
        .rounds = pass->drafting.rounds,
        .drafts = pass->drafting.drafts,
        .state_pages = pass->model->setup.state_pages,
        .seqs = space->step.state.seqs,
        .runs = pass->runs,
        .q_start = space->step.q_start,
        .kv_len = space->step.kv_len,
        .saves = space->state_saves,
        .out = space->state_runs,
    };

    LKS_LAUNCH(pass, "plan_states", plan_states, &args, (lks_cost){0});
}

void lks_plan_states(const lks_pass *pass)
{
    if (pass->model->setup.config.state.layers)
        plan(pass, lks_pass_verifies(pass) ? LKS_STATES_RUN : LKS_STATES_DRAFT, pass->shape.runs);
}

void lks_keep_accepted(const lks_pass *pass)
{
    if (!pass->model->setup.config.state.layers || !pass->drafting.rounds)
        return;
    plan(pass, LKS_STATES_REPLAY, pass->drafting.rounds);
    lks_replay_recurrent(pass);
}

void lks_copy_states(const lks_model *model, int n_pages)
{
    if (!model->setup.config.state.layers || !n_pages)
        return;
    model->dev->k->copy_states(model->dev, &(lks_copy_states_args){.pool = lks_model_states(model),
                                                                   .n_pages = n_pages,
                                                                   .from = model->space.state_from,
                                                                   .to = model->space.state_to});
}
