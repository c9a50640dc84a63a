/* The recurrent states of one model on a rank (kernels/state.h). Without recurrent layers, none of
 * these queues anything. */
#pragma once

#include "worker/model/pass.h"

/* After prepare: fills the workspace's state_runs for the pass. */
void lks_plan_states(const lks_pass *pass);

/* After commit: takes each round's state past the tokens that it kept. */
void lks_keep_accepted(const lks_pass *pass);

/* Queues the copies of the first n_pages pairs of the workspace's state_from and state_to. */
void lks_copy_states(const lks_model *model, int n_pages);
