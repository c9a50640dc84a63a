/* Opens a checkpoint that is to replace the weights of a running model. The config stays as it is,
 * so these refuse one that would need another. Ownership is as in checkpoint.h. */
#pragma once

#include "model/checkpoint.h"

/* A hash of the maths that the config.json in `dir` describes, under --hf-overrides. */
lks_status lks_config_identity(const char *dir, const char *overrides, uint64_t *out,
                               lks_error *err);

/* Fails unless `dir` is a folder whose config.json, if it has one, has that identity. */
lks_status lks_successor_check_config(const char *dir, const char *overrides, uint64_t identity,
                                      lks_error *err);

lks_status lks_successor_open(const char *dir, const lks_config *config, lks_checkpoint **out,
                              lks_error *err);

/* The same for what a trainer has sent: see lks_checkpoint_open_bare. */
lks_status lks_successor_open_received(const char *path, const char *header,
                                       const lks_config *config, lks_checkpoint **out,
                                       lks_error *err);
