/* The rows that the sampler is tested on. A batch goes round the cases, with raw and with processed
 * log-probabilities in turn, and each row has a seed of its own. */
#pragma once

#include "tests/kernels/sample_reference.h"
#include "tests/kernels/state.h"

enum { MAX_LEN = 48, N_MASKS = 3 };

typedef struct {
    lks_batch_state state;
    matrix logits; /* [rows][vocab] */
    lks_logit_row *rows;
    int32_t *listed;
    uint32_t *unused, *suppressed, *suppressed_first;
    lks_token_masks masks; /* N_MASKS of them */

    uint32_t purpose;
    matrix probs; /* that the rows must give, with a gap after each */
    int32_t *given;
    int n_given;
} sample_inputs;

extern const int n_sample_cases;

const char *sample_case_name(int64_t row);
bool is_processed(int64_t row);

/* Makes the rows, and returns the sampled tokens that they must give. */
const sample_result *make_sample_batch(sample_inputs *in, int rows, int vocab);
