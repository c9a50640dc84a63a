/* The driver's own functions. Asking the runtime for them spares a link to the driver, which CPU
 * hosts lack. */
#pragma once

#include <cuda.h>

#include "kernels/cuda/device.cuh"

namespace lks
{

/* As CUDA 12.0 has it. Null on failure, which the device keeps. */
inline void *driver_function(Device &d, const char *name)
{
    void *function = nullptr;

#if CUDART_VERSION >= 12050
    d.ok(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
#else
    d.ok(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), name);
#endif
    return function;
}

#define LKS_DRIVER(d, name) reinterpret_cast<decltype(&name)>(driver_function(d, #name))

} // namespace lks
