/* Blocks whose addresses outlive their memory, so that graphs stay valid through a sleep. */
#include "kernels/cuda/driver.cuh"

namespace lks
{
namespace
{

CUmemAllocationProp properties(const Device &d)
{
    CUmemAllocationProp p = {};

    p.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    p.location = {CU_MEM_LOCATION_TYPE_DEVICE, d.ordinal};
    return p;
}

CUdeviceptr address_of(void *memory)
{
    return reinterpret_cast<CUdeviceptr>(memory);
}

} // namespace

void use_virtual_memory(lks_device *dev)
{
    Device &d = device(dev);
    const CUmemAllocationProp p = properties(d);

    if (LKS_DRIVER(d, cuMemGetAllocationGranularity)(
            &d.granule, &p, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED) != CUDA_SUCCESS)
        d.fail(LKS_EUNSUPPORTED, "--enable-weight-updates needs CUDA's virtual memory management, "
                                 "which this GPU or its driver lacks");
}

bool remap(lks_device *dev, void *memory, size_t)
{
    Device &d = device(dev);
    Device::Reservation &block = d.reservations.at(memory);
    const CUmemAllocationProp p = properties(d);
    const CUmemAccessDesc access = {p.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle;

    if (LKS_DRIVER(d, cuMemCreate)(&handle, block.bytes, &p, 0) != CUDA_SUCCESS)
        return false;
    block.mapped =
        LKS_DRIVER(d, cuMemMap)(address_of(memory), block.bytes, 0, handle, 0) == CUDA_SUCCESS;
    LKS_DRIVER(d, cuMemRelease)(handle); /* The mapping keeps the memory. */
    if (block.mapped &&
        LKS_DRIVER(d, cuMemSetAccess)(address_of(memory), block.bytes, &access, 1) != CUDA_SUCCESS)
        unmap(dev, memory, 0);
    if (block.mapped)
        d.k->zero(dev, memory, block.bytes);
    return block.mapped;
}

void unmap(lks_device *dev, void *memory, size_t)
{
    Device &d = device(dev);
    Device::Reservation &block = d.reservations.at(memory);

    d.ok(cudaStreamSynchronize(d.queue()), "a kernel");
    if (block.mapped && LKS_DRIVER(d, cuMemUnmap)(address_of(memory), block.bytes) != CUDA_SUCCESS)
        d.fail(LKS_EDEVICE, "CUDA failed in cuMemUnmap");
    block.mapped = false;
}

void *reserve(Device &d, size_t bytes)
{
    CUdeviceptr address;

    bytes = LKS_ROUND_UP(LKS_MAX(bytes, 1), d.granule);
    if (LKS_DRIVER(d, cuMemAddressReserve)(&address, bytes, 0, 0, 0) != CUDA_SUCCESS)
        return nullptr;

    void *memory = reinterpret_cast<void *>(address);

    d.reservations[memory] = {bytes, false};
    if (remap(&d, memory, bytes))
        return memory;
    unreserve(d, memory);
    return nullptr;
}

void unreserve(Device &d, void *memory)
{
    unmap(&d, memory, 0);
    LKS_DRIVER(d, cuMemAddressFree)(address_of(memory), d.reservations.at(memory).bytes);
    d.reservations.erase(memory);
}

} // namespace lks
