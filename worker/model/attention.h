/* The attention sublayer:  QKV GEMM, RoPE and the write to the cache, attention, output GEMM. */
#pragma once

#include "worker/model/pass.h"

/* Once a step, before the layers. */
void lks_plan_attention(const lks_pass *pass);

/* Reads the workspace's `normed`. */
lks_branch lks_run_attention(const lks_pass *pass, int layer);

void lks_tune_attention(const lks_model *model, int layer);
