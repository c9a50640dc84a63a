/* What liblockstep_nccl.so exports. Internal to comm/. */
#pragma once

#include "comm/collective.h"
#include "comm/trainer.h"

typedef struct {
    __typeof__(lks_collective_open_nccl) *open;
    __typeof__(lks_trainer_open) *open_trainer;
} lks_nccl_module;

extern const lks_nccl_module lks_nccl;

__typeof__(lks_trainer_open) lks_nccl_open_trainer;
