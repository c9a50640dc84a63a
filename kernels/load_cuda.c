#include "base/module.h"
#include "kernels/kernels.h"

lks_status lks_cuda_kernels(const lks_kernels **out, lks_error *err)
{
    void *table;
    const lks_status rc = lks_module_symbol("cuda", "lks_cuda_table", &table, err);

    *out = table;
    if (rc == LKS_ENOTFOUND)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "this build has no CUDA back end; install the CUDA toolkit (12.3 or later) "
                        "and NCCL and build again");
    if (rc != LKS_OK)
        return lks_fail(err, LKS_EDEVICE, "%s; put the CUDA toolkit's libraries on LD_LIBRARY_PATH",
                        err->message);
    return LKS_OK;
}
