/* Decodes a whole quantised matrix to a dense one. For a prefill that costs less than decoding each
 * weight again for every tile of tokens, and the dense GEMM then runs at its full speed.
 *
 * Launch: a block for each strip and 256 columns. A thread takes 8 columns of the rows r and r + 8,
 *         which are half of four lanes' codes. */
#include "kernels/cuda/gemm/dequantise.cuh"

#include "kernels/cuda/gemm/gemm.cuh"

namespace lks
{
namespace
{

constexpr int DECODE_THREADS = 256;

struct Args {
    lks_matrix w;
    void *out;
};

template <class T>
__global__ void __launch_bounds__(DECODE_THREADS) dequantise(const __grid_constant__ Args a)
{
    const lks_matrix &w = a.w;
    const int strip = blockIdx.y, row = threadIdx.x / 8 % 8;
    const int column = blockIdx.x * DECODE_THREADS + threadIdx.x / 64 * 64 + threadIdx.x % 8 * 8;
    uint4 weights[2];

    if (column >= w.k)
        return;
    with_decoder<T>(w, [&](auto *kind) {
        using D = std::remove_pointer_t<decltype(kind)>;
        struct alignas(16) Quad {
            typename D::Codes of[4];
        };
        const char *data = static_cast<const char *>(w.data) + strip * lks_strip_code_bytes(&w);
        const char *scales =
            static_cast<const char *>(w.scales) + strip * lks_strip_scale_bytes(&w);
        const Quad codes = reinterpret_cast<const Quad *>(data)[column / 16 * 8 + row];
        const D decoder(scales + (w.phase + column) / w.group * lks_group_bytes(w.format), row);

#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            const auto pair = [&](int i) {
                return decoder.pair(codes.of[i], column / 8 % 2, lower);
            };

            weights[lower] = {pair(0), pair(1), pair(2), pair(3)};
        }
    });
    pdl_wait();
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
        const int64_t to_row = strip * LKS_STRIP_ROWS + 8 * lower + row;

        if (to_row < w.n)
            half8(a.out, to_row * w.k + column) = weights[lower];
    }
}

} // namespace

void Decoded::reserve(const lks_matrix &w)
{
    if (size_of(w) <= bytes)
        return;
    cudaFree(data);
    bytes = size_of(w);
    if (cudaMalloc(&data, bytes) != cudaSuccess) {
        cudaGetLastError(); /* Without it the GEMM is only slower. */
        *this = {};
    }
}

const void *Decoded::fill(Device &d, lks_dtype dtype, const lks_matrix &w) const
{
    if (!w.k || size_of(w) > bytes)
        return nullptr;
    d.launch("decoding weights",
             {dim3(LKS_CEIL_DIV(w.k, DECODE_THREADS), LKS_CEIL_DIV(w.n, LKS_STRIP_ROWS)),
              DECODE_THREADS},
             LKS_FOR_DTYPE(dtype, dequantise<T>), Args{w, data});
    d.serialize(); /* A GEMM reads its weights early. */
    return data;
}

} // namespace lks
