/* A layer's FFN, where it is a mixture of experts. */
#pragma once

#include "worker/model/pass.h"

/* Reads the workspace's inputs for them, and leaves the layer's routes there too. */
lks_branch lks_run_experts(const lks_pass *pass, int layer);
