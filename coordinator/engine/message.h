/* Builds Step messages in buffers that are kept from one step to the next. */
#pragma once

#include "base/mem.h"
#include "coordinator/engine/sequence.h"

typedef LKS_VEC(uint32_t) lks_u32_list;

/* Zero is ready for use. */
typedef struct {
    Lks__Wire__Step step;
    LKS_VEC(Lks__Wire__Admit) admits;
    LKS_VEC(Lks__Wire__Admit *) admit_list;
    LKS_VEC(int32_t) stop_ids, bias_tokens; /* of all admits, end to end */
    LKS_VEC(float) bias_values;
    lks_u32_list state_pages;
    lks_u32_list page_slots, page_groups, page_firsts, page_counts, pages;
    lks_u32_list copy_from, copy_to, state_from, state_to;
    lks_u32_list save_runs, save_positions, save_pages;
    lks_u32_list run_slots, run_tokens, run_logits, run_masks;
    lks_u32_list draft_lags, draft_tokens;
    lks_u32_list routed_runs;
    int32_t rows, route_rows; /* of logits and of routes, so far */
} lks_message;

void lks_message_start(lks_message *message, const lks_engine_config *config);

/* Puts the sequence, as it now is, into its slot. The message borrows its tokens. */
void lks_message_admit(lks_message *message, const lks_sequence *seq);

/* Sends the entries of its page tables from seq->synced on. Those behind a window are never read,
 * and name page 0. */
void lks_message_pages(lks_message *message, const lks_sequence *seq);

void lks_message_copy(lks_message *message, int32_t from, int32_t to);

/* Both have the pages of a recurrent state. */
void lks_message_copy_state(lks_message *message, const lks_engine_config *config,
                            const int32_t *from, const int32_t *to);

/* Call it in order of run, and then of position. */
void lks_message_save_state(lks_message *message, const lks_engine_config *config, int32_t run,
                            const lks_saved_state *state);

void lks_message_run(lks_message *message, int32_t slot, int32_t n_tokens, int32_t n_logits);

/* Gives the last run its entry of Step.run_masks. */
void lks_message_mask(lks_message *message, int32_t number);

/* Asks for the routes of the last run, which has so many tokens and drafts. */
void lks_message_routes(lks_message *message, int32_t rows);

/* Makes the last run a round. Rounds come first, so every run before it must be one. */
void lks_message_round(lks_message *message, int32_t n_drafts, const lks_speculation *speculation);

/* The draft model's part in the last run. Either every run has one, or none. */
void lks_message_draft(lks_message *message, int32_t lag, int32_t n_tokens);

/* Valid until the next start. */
Lks__Wire__Step *lks_message_end(lks_message *message, uint64_t number, bool profile);

void lks_message_free(lks_message *message);
