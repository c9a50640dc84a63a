#include "kernels/cuda/device.cuh"

#include <cstdarg>
#include <cstdio>

namespace lks
{

void Device::fail(lks_status status, const char *format, ...)
{
    const std::lock_guard<std::mutex> hold(failure_lock);
    va_list args;

    if (failure.status != LKS_OK)
        return;
    failure.status = status;
    va_start(args, format);
    vsnprintf(failure.message, sizeof failure.message, format, args);
    va_end(args);
}

bool Device::ok(cudaError_t result, const char *what)
{
    if (result != cudaSuccess)
        fail(LKS_EDEVICE, "CUDA failed in %s: %s", what, cudaGetErrorString(result));
    return result == cudaSuccess;
}

lks_status Device::status(lks_error *err)
{
    const std::lock_guard<std::mutex> hold(failure_lock);

    if (failure.status != LKS_OK)
        *err = failure;
    return failure.status;
}

bool Device::reads_as_is(const lks_matrix &matrix, lks_dtype dtype)
{
    const lks_format_traits stored = lks_traits_of(matrix.format);
    const bool reads = !stored.quantised && stored.dtype == dtype && stored.bits == 16;

    if (!reads)
        fail(LKS_EUNSUPPORTED, "CUDA has no kernel for %s weights with %s activations",
             stored.quantised ? "quantised" : lks_dtype_name(stored.dtype), lks_dtype_name(dtype));
    return reads;
}

const Device::Kernel &Device::configure(const char *what, const Grid &grid, const void *kernel)
{
    const auto [entry, is_new] = configured.try_emplace(kernel);
    cudaFuncAttributes attributes = {};

    if (!is_new)
        return entry->second;
    if (grid.shared)
        ok(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                int(grid.shared)),
           what);
    /* Kernels can share a multiprocessor only if they split its memory alike. */
    ok(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                            cudaSharedmemCarveoutMaxShared),
       what);
    ok(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&entry->second.occupancy, kernel, grid.threads,
                                                     grid.shared),
       what);
    ok(cudaFuncGetAttributes(&attributes, kernel), what);
    entry->second.pdl = attributes.ptxVersion >= 90;
    return entry->second;
}

void Device::launch(const char *what, const Grid &grid, const void *kernel, const void *args)
{
    if (!grid.blocks.x || !grid.blocks.y)
        return;
    if (!kernel)
        return fail(LKS_EUNSUPPORTED, "CUDA has no kernel of this type for %s", what);

    const bool pdl = configure(what, grid, kernel).pdl;
    cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization, {}, {}};
    const cudaLaunchConfig_t config = {grid.blocks, dim3(grid.threads), grid.shared, queue(),
                                       &early,      overlap && pdl};
    void *parameters[] = {const_cast<void *>(args)};

    early.val.programmaticStreamSerializationAllowed = 1;
    ok(cudaLaunchKernelExC(&config, kernel, parameters), what);
    overlap = true;
}

} // namespace lks
