#include "comm/collective.h"

lks_status lks_collective_agree(lks_collective *host, lks_status status, lks_error *err)
{
    lks_error all[LKS_MAX_RANKS] = {0};

    if (status != LKS_OK)
        all[host->rank] = *err;
    host->all_gather(host, &all[host->rank], all, sizeof *all);
    for (int r = 0; r < host->ranks; r++) {
        if (all[r].status != LKS_OK) {
            *err = all[r];
            return lks_error_wrap(err, "rank %d", r);
        }
    }
    return LKS_OK;
}
