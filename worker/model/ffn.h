/* The feed-forward sublayer:  up GEMM with the activation as its epilogue, down GEMM. */
#pragma once

#include "worker/model/pass.h"

lks_epilogue lks_epilogue_of(lks_activation activation);

/* Reads the workspace's `normed`. */
lks_branch lks_run_ffn(const lks_pass *pass, int layer);

void lks_tune_ffn(const lks_model *model, int layer);
