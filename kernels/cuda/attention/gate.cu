/* See lks_attention_gate_args. Launch: a thread for each 8 elements. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/ptx.cuh"

namespace lks
{
namespace
{

constexpr int GATE_THREADS = 128;

template <class T>
__global__ void __launch_bounds__(GATE_THREADS) gate_rows(const lks_attention_gate_args a)
{
    const int64_t row = blockIdx.x;
    const int column = 8 * (blockIdx.y * GATE_THREADS + threadIdx.x);

    pdl_launch_dependents();
    pdl_wait();
    if (column >= a.columns)
        return;

    uint4 &out = half8(a.out, row * a.columns + column);
    const Float8 gate = unpack<T>(half8(a.gate, row * a.gate_stride + column));
    Float8 x = unpack<T>(out);
#pragma unroll
    for (int i = 0; i < 8; i++)
        x.at[i] = __fdividef(x.at[i], 1 + __expf(-gate.at[i]));
    out = pack<T>(x);
}

} // namespace

void attention_gate(lks_device *dev, const lks_attention_gate_args *args)
{
    device(dev).launch(
        "attention_gate",
        {dim3(args->rows, LKS_CEIL_DIV(args->columns, 8 * GATE_THREADS)), GATE_THREADS},
        LKS_FOR_DTYPE(args->dtype, gate_rows<T>), *args);
}

} // namespace lks
