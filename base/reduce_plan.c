#include "base/reduce_plan.h"

const char *lks_reduce_path_name(lks_reduce_path path)
{
    static const char *const names[LKS_REDUCE_PATHS] = {
        [LKS_REDUCE_PLANNED] = "planned",       [LKS_REDUCE_ONE_SHOT] = "one-shot",
        [LKS_REDUCE_TWO_SHOT] = "two-shot",     [LKS_REDUCE_ALL_REDUCE] = "all-reduce",
        [LKS_REDUCE_ALL_GATHER] = "all-gather", [LKS_REDUCE_ALL_TO_ALL] = "all-to-all",
    };

    return names[path];
}

void lks_reduce_plan_describe(const lks_reduce_plan *plan, lks_buf *out)
{
    const lks_reduce_path bulk = lks_bulk_path(plan->ranks);
    bool listed = false;

    for (int i = 0; i < plan->n_sizes; i++) {
        const lks_reduce_size *size = &plan->sizes[i];

        if (size->path == (i + 1 < plan->n_sizes ? size[1].path : bulk))
            continue;
        lks_buf_printf(out, "%s up to %d row%s, ", lks_reduce_path_name(size->path), size->rows,
                       size->rows == 1 ? "" : "s");
        listed = true;
    }
    lks_buf_printf(out, "%s%s", listed ? "then " : "", lks_reduce_path_name(bulk));
}
