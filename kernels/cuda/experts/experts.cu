/* A mixture-of-experts layer. */
#include "kernels/cuda/device.cuh"

namespace lks
{

size_t experts_workspace(lks_device *, const lks_experts_args *)
{
    return 0;
}

void experts(lks_device *dev, const lks_experts_args *)
{
    device(dev).fail(LKS_EUNSUPPORTED, "CUDA has no kernels for experts; pass --device cpu");
}

} // namespace lks
