#include "worker/update/host_copy.h"

#include <string.h>

lks_status lks_check_host_memory(size_t bytes, const char *purpose, lks_error *err)
{
    size_t free_bytes, total_bytes;

    lks_cpu_kernels()->memory(NULL, &free_bytes, &total_bytes);
    if (bytes <= free_bytes)
        return LKS_OK;
    return lks_fail(err, LKS_EFULL, "%s needs %.2f GiB of host memory, and %.2f GiB are free",
                    purpose, lks_gib(bytes), lks_gib(free_bytes));
}

lks_status lks_host_copy_fit(lks_host_copy *copy, const lks_model *model, lks_error *err)
{
    const size_t bytes = model->weights.bytes;
    lks_device *dev = model->dev;

    lks_host_copy_free(copy, dev);
    if (dev->k->host_memory)
        return LKS_OK;
    LKS_TRY(lks_check_host_memory(bytes, "--enable-weight-updates", err));
    copy->memory = dev->k->alloc_host(dev, bytes);
    if (!copy->memory)
        return lks_fail(err, LKS_EFULL,
                        "--enable-weight-updates cannot pin %.2f GiB of host memory",
                        lks_gib(bytes));
    copy->bytes = bytes;
    memset(copy->memory, 0, bytes);
    return LKS_OK;
}

void lks_host_copy_free(lks_host_copy *copy, lks_device *dev)
{
    if (copy->memory)
        dev->k->free_host(dev, copy->memory);
    *copy = (lks_host_copy){0};
}
