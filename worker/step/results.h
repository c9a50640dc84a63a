/* A step's sampled tokens as the lists of StepDone. */
#pragma once

#include "worker/model/setup.h"

/* Gives *done lists for `max_sampled`, so that no step allocates. */
void lks_results_create(Lks__Wire__StepDone *done, size_t max_sampled, int max_top);

/* `tops` is [count][max_top]. */
void lks_results_set(Lks__Wire__StepDone *done, const lks_sampled_token *sampled,
                     const lks_top_token *tops, int max_top, size_t count);

/* See StepDone.checksum. Never 0. */
uint64_t lks_results_checksum(const int32_t *inputs, size_t n_inputs,
                              const lks_sampled_token *sampled, size_t n_sampled);

/* Accepts the zero value. */
void lks_results_free(Lks__Wire__StepDone *done);
