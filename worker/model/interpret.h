/* What interpret.c and interpret_picks.c share. Each operation has a handler, which queues its
 * kernels and returns their cost. */
#pragma once

#include "worker/model/forward.h"

typedef struct {
    lks_device *dev;
    const lks_kernels *k;
    const lks_setup *setup;
    const lks_workspace *space;
    const lks_pass *pass;
    uint64_t element; /* the bytes of one activation */
    uint64_t unit;    /* rows of logits that must stay together: a round's, under rejection */
    uint64_t first_row, rows; /* of the operation at hand */

    /* From one operation to the next. */
    unsigned mask;
    lks_partials parts;
} lks_machine;

lks_cost lks_run_share_logits(lks_machine *m, const lks_op *op);
lks_cost lks_run_reject(lks_machine *m, const lks_op *op);
lks_cost lks_run_sample(lks_machine *m, const lks_op *op);
lks_cost lks_run_gather_picks(lks_machine *m, const lks_op *op);
lks_cost lks_run_commit(lks_machine *m, const lks_op *op);
lks_cost lks_run_propose(lks_machine *m, const lks_op *op);
