/* The host's account of each slot, kept from the steps alone. With it a step is checked before the
 * device sees it: no step that passes can make a kernel reach outside its arrays.
 *
 * The host does not see stop tokens, so it may count on for a sequence that the device has
 * finished. The device drops such runs. A round counts as one token until its result is known,
 * which is before the coordinator knows it. */
#pragma once

#include "worker/model/setup.h"

typedef struct lks_validator lks_validator;

/* Borrows `setup`. `pages` is the size of the pool. */
lks_validator *lks_validator_create(const lks_setup *setup, int pages);

/* Accepts NULL. */
void lks_validator_destroy(lks_validator *validator);

/* Checks a step and enters it. `attention` has an entry for each type of layer. After a failure the
 * validator is only good for destroying. */
lks_status lks_validator_enter(lks_validator *validator, const Lks__Wire__Step *step,
                               lks_shape *shape, lks_attention_work *attention, lks_error *err);

/* Whether so many runs of the step just entered begin with another's pages that attention should
 * look for what they share. It decides only what is launched, so a wrong guess costs time alone. */
bool lks_validator_shares_prefixes(const lks_validator *validator);

/* Whether a row of the step just entered may have alternatives. */
bool lks_validator_has_tops(const lks_validator *validator);

/* Enters the result of a round in step `step`, counted from 1: `accepted` tokens beyond the first.
 */
void lks_validator_accept_drafts(lks_validator *validator, uint64_t step, uint32_t index,
                                 uint32_t accepted);
