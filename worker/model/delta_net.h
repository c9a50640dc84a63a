/* A layer's gated delta net: one GEMM, the recurrence, and the output's GEMM. */
#pragma once

#include "worker/model/pass.h"

/* Reads the workspace's `normed`. In a pass that verifies drafts, it keeps the rounds' inputs. */
lks_branch lks_run_delta_net(const lks_pass *pass, int layer);

/* Runs every recurrent layer over the inputs that it kept, as the workspace's state_runs say. */
void lks_replay_recurrent(const lks_pass *pass);

void lks_tune_delta_net(const lks_model *model, int layer);
