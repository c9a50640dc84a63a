/* The CUDA back end's table, and its entries that only wrap the runtime. */
#include <nvtx3/nvToolsExt.h>

#include <cstdio>
#include <cstring>

#include "kernels/cuda/device.cuh"

namespace lks
{
namespace
{

cudaEvent_t handle(lks_event *event)
{
    return reinterpret_cast<cudaEvent_t>(event);
}

lks_status count(int *devices, lks_error *err)
{
    const cudaError_t result = cudaGetDeviceCount(devices);

    if (result == cudaSuccess)
        return LKS_OK;
    *devices = 0;
    if (result == cudaErrorNoDevice)
        return lks_fail(err, LKS_ENOTFOUND, "no GPU is visible; check CUDA_VISIBLE_DEVICES");
    return lks_fail(err, LKS_EDEVICE, "cannot use CUDA: %s; install an NVIDIA driver for CUDA %d",
                    cudaGetErrorString(result), CUDART_VERSION / 1000);
}

lks_status open(const lks_device_options *options, lks_device **out, lks_error *err);

void close(lks_device *dev)
{
    if (!dev)
        return;
    destroy(device(dev).cublaslt);
    cudaFree(device(dev).decoded.data);
    cudaStreamDestroy(device(dev).queue());
    delete &device(dev);
}

void memory(lks_device *dev, size_t *free_bytes, size_t *total_bytes)
{
    *free_bytes = *total_bytes = 0;
    device(dev).ok(cudaMemGetInfo(free_bytes, total_bytes), "cudaMemGetInfo");
}

void zero(lks_device *dev, void *to, size_t bytes)
{
    device(dev).ok(cudaMemsetAsync(to, 0, bytes, device(dev).queue()), "cudaMemsetAsync");
    device(dev).serialize();
}

void *alloc(lks_device *dev, size_t bytes)
{
    void *memory;

    if (device(dev).granule)
        return reserve(device(dev), bytes);
    if (cudaMalloc(&memory, LKS_MAX(bytes, 1)) != cudaSuccess)
        return nullptr;
    zero(dev, memory, bytes);
    return memory;
}

void release(lks_device *dev, void *memory)
{
    if (device(dev).reservations.count(memory))
        unreserve(device(dev), memory);
    else
        cudaFree(memory);
}

void *alloc_host(lks_device *, size_t bytes)
{
    void *memory;

    return cudaMallocHost(&memory, LKS_MAX(bytes, 1)) == cudaSuccess ? memory : nullptr;
}

void release_host(lks_device *, void *memory)
{
    cudaFreeHost(memory);
}

void copy(lks_device *dev, void *to, const void *from, size_t bytes)
{
    Device &d = device(dev);

    if (bytes)
        d.ok(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, d.queue()), "cudaMemcpyAsync");
    d.serialize();
}

/* These failures are not the device's, so the runtime must forget them too. */
lks_status ipc_status(cudaError_t result, const char *what, lks_error *err)
{
    if (result == cudaSuccess)
        return LKS_OK;
    cudaGetLastError();
    return lks_fail(err, LKS_EUNSUPPORTED, "%s: %s", what, cudaGetErrorString(result));
}

lks_status ipc_export(lks_device *, void *memory, lks_ipc_handle *out, lks_error *err)
{
    cudaIpcMemHandle_t name;

    static_assert(sizeof name == sizeof *out);
    LKS_TRY(ipc_status(cudaIpcGetMemHandle(&name, memory), "cudaIpcGetMemHandle", err));
    memcpy(out, &name, sizeof name);
    return LKS_OK;
}

lks_status ipc_open(lks_device *, const lks_ipc_handle *handle, void **out, lks_error *err)
{
    cudaIpcMemHandle_t name;

    memcpy(&name, handle, sizeof name);
    return ipc_status(cudaIpcOpenMemHandle(out, name, cudaIpcMemLazyEnablePeerAccess),
                      "cudaIpcOpenMemHandle", err);
}

void ipc_close(lks_device *, void *mapping)
{
    cudaIpcCloseMemHandle(mapping);
}

lks_status check(lks_device *dev, lks_error *err)
{
    return device(dev).status(err);
}

lks_status sync(lks_device *dev, lks_error *err)
{
    device(dev).ok(cudaStreamSynchronize(device(dev).queue()), "a kernel");
    device(dev).serialize();
    return check(dev, err);
}

lks_event *event_create(lks_device *dev)
{
    cudaEvent_t event = nullptr;

    device(dev).ok(cudaEventCreateWithFlags(&event, cudaEventBlockingSync), "cudaEventCreate");
    return reinterpret_cast<lks_event *>(event);
}

void event_destroy(lks_device *, lks_event *event)
{
    if (event)
        cudaEventDestroy(handle(event));
}

void event_record(lks_device *dev, lks_event *event)
{
    device(dev).ok(cudaEventRecord(handle(event), device(dev).queue()), "cudaEventRecord");
    device(dev).serialize();
}

lks_status event_wait(lks_device *dev, lks_event *event, lks_error *err)
{
    /* This may be another thread, whose current device would be the first. */
    device(dev).ok(cudaSetDevice(device(dev).ordinal), "cudaSetDevice");
    device(dev).ok(cudaEventSynchronize(handle(event)), "a kernel");
    return check(dev, err);
}

double event_seconds(lks_device *dev, lks_event *from, lks_event *to)
{
    float ms = 0;

    device(dev).ok(cudaEventElapsedTime(&ms, handle(from), handle(to)), "cudaEventElapsedTime");
    return 1e-3 * ms;
}

void use_stream(lks_device *dev, void *stream)
{
    dev->stream = stream;
    device(dev).serialize();
}

void graph_begin(lks_device *dev)
{
    device(dev).ok(cudaStreamBeginCapture(device(dev).queue(), cudaStreamCaptureModeThreadLocal),
                   "cudaStreamBeginCapture");
    device(dev).serialize();
}

lks_status graph_end(lks_device *dev, lks_graph **out, lks_error *err)
{
    Device &d = device(dev);
    cudaGraph_t graph;
    cudaGraphExec_t ready = nullptr;

    if (d.ok(cudaStreamEndCapture(d.queue(), &graph), "cudaStreamEndCapture")) {
        if (d.ok(cudaGraphInstantiate(&ready, graph, 0), "cudaGraphInstantiate"))
            d.ok(cudaGraphUpload(ready, d.queue()), "cudaGraphUpload");
        cudaGraphDestroy(graph);
    }
    d.serialize();
    *out = reinterpret_cast<lks_graph *>(ready);
    return d.status(err);
}

void graph_launch(lks_device *dev, lks_graph *graph)
{
    device(dev).ok(cudaGraphLaunch(reinterpret_cast<cudaGraphExec_t>(graph), device(dev).queue()),
                   "cudaGraphLaunch");
    device(dev).serialize();
}

void graph_destroy(lks_device *, lks_graph *graph)
{
    if (graph)
        cudaGraphExecDestroy(reinterpret_cast<cudaGraphExec_t>(graph));
}

void range_push(lks_device *, const char *name)
{
    nvtxRangePushA(name);
}

void range_pop(lks_device *)
{
    nvtxRangePop();
}

} // namespace
} // namespace lks

extern "C" __attribute__((visibility("default"))) const lks_kernels lks_cuda_table = {
    .name = "cuda",
    .host_memory = false,
    .count = lks::count,
    .open = lks::open,
    .close = lks::close,
    .memory = lks::memory,
    .alloc = lks::alloc,
    .free = lks::release,
    .alloc_host = lks::alloc_host,
    .free_host = lks::release_host,
    .copy = lks::copy,
    .zero = lks::zero,
    .use_virtual_memory = lks::use_virtual_memory,
    .unmap = lks::unmap,
    .remap = lks::remap,
    .ipc_export = lks::ipc_export,
    .ipc_open = lks::ipc_open,
    .ipc_close = lks::ipc_close,
    .check = lks::check,
    .sync = lks::sync,
    .event_create = lks::event_create,
    .event_destroy = lks::event_destroy,
    .event_record = lks::event_record,
    .event_wait = lks::event_wait,
    .event_seconds = lks::event_seconds,
    .use_stream = lks::use_stream,
    .graph_begin = lks::graph_begin,
    .graph_end = lks::graph_end,
    .graph_launch = lks::graph_launch,
    .graph_destroy = lks::graph_destroy,
    .range_push = lks::range_push,
    .range_pop = lks::range_pop,
    .read = lks::read,
    .tune_gemm = lks::tune_gemm,
    .tune_row_parallel_gemm = lks::tune_row_parallel_gemm,
    .attention_workspace = lks::attention_workspace,
    .experts_workspace = lks::experts_workspace,
    .sample_workspace = lks::sample_workspace,
    .row_parallel_gemm = lks::row_parallel_gemm,
#define LKS_KERNEL(name, arguments) .name = lks::name,
#include "kernels/kernels.def"
};

namespace lks
{
namespace
{

lks_status open(const lks_device_options *options, lks_device **out, lks_error *err)
{
    cudaDeviceProp gpu;
    cudaStream_t stream;
    cudaError_t result = cudaSetDevice(options->ordinal);

    *out = nullptr;
    if (result == cudaSuccess)
        result = cudaGetDeviceProperties(&gpu, options->ordinal);
    if (result == cudaSuccess && gpu.major < 8)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "the %s has compute capability %d.%d, and Lockstep needs 8.0 or later; "
                        "pass --device cpu",
                        gpu.name, gpu.major, gpu.minor);
    if (result == cudaSuccess)
        result = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    if (result != cudaSuccess)
        return lks_fail(err, LKS_EDEVICE, "cannot open GPU %d: %s", options->ordinal,
                        cudaGetErrorString(result));

    Device *d = new Device();
    d->k = &lks_cuda_table;
    snprintf(d->name, sizeof d->name, "%.100s, CUDA %d.%d", gpu.name, CUDART_VERSION / 1000,
             CUDART_VERSION % 1000 / 10);
    snprintf(d->bus_id, sizeof d->bus_id, "%04x:%02x:%02x.0", gpu.pciDomainID, gpu.pciBusID,
             gpu.pciDeviceID);
    d->stream = stream;
    d->ordinal = options->ordinal;
    d->multiprocessors = gpu.multiProcessorCount;
    d->max_shared = gpu.sharedMemPerBlockOptin;
    d->hopper = gpu.major == 9 && gpu.minor == 0 && !options->portable;
    d->fp8_inputs = d->hopper;
    *out = d;
    return LKS_OK;
}

} // namespace
} // namespace lks
