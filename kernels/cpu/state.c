/* The kernels of kernels/state.h. */
#include <string.h>

#include "kernels/cpu/cpu.h"
#include "kernels/state_rules.h"

void lks_cpu_plan_states(lks_device *dev, const lks_plan_states_args *a)
{
    (void)dev;
    for (int b = 0; b < a->n_runs; b++)
        lks_plan_state_run(a, b);
}

void lks_cpu_copy_states(lks_device *dev, const lks_copy_states_args *a)
{
    (void)dev;
    for (int i = 0; i < a->n_pages; i++) {
        for (int layer = 0; layer < a->pool.layers; layer++)
            memcpy(lks_state_block(&a->pool, a->to[i], layer),
                   lks_state_block(&a->pool, a->from[i], layer), (size_t)1 << a->pool.block_shift);
    }
}
