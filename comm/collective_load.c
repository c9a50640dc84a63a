#include "base/module.h"
#include "comm/collective_nccl.h"

lks_status lks_collective_open_nccl(lks_collective *host, const lks_nccl_options *options,
                                    lks_collective **out, lks_error *err)
{
    void *module;

    *out = NULL;
    if (lks_module_symbol("nccl", "lks_nccl", &module, err) != LKS_OK)
        return lks_error_wrap(err, "several GPUs need NCCL; install it, or put it on "
                                   "LD_LIBRARY_PATH");
    return ((const lks_nccl_module *)module)->open(host, options, out, err);
}

lks_status lks_trainer_open(const lks_trainer_options *options, lks_trainer **out, lks_error *err)
{
    void *module;

    *out = NULL;
    if (!options->stream)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "NCCL needs a GPU: on the CPU, use /update_weights_from_disk");
    if (lks_module_symbol("nccl", "lks_nccl", &module, err) != LKS_OK)
        return lks_error_wrap(err, "it needs NCCL; install that, or put it on LD_LIBRARY_PATH");
    return ((const lks_nccl_module *)module)->open_trainer(options, out, err);
}
