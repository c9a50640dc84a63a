/* Bias, norm, rotation and the write to the cache, in one pass over q, k and v.
 *
 * Maths:  see lks_rope_args. (a, b) becomes (fma(a, cos, -(b*sin)), fma(b, cos, a*sin)).
 * Launch: a thread for each 16 elements of a head: eight pairs, or 16 that do not turn. A head
 *         takes a power of two of lanes.
 * Order:  for the norm, a thread sums its 16 squares in turn, and lanes join at rising distances.
 */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/ptx.cuh"

namespace lks
{
namespace
{

constexpr int THREADS = 128;

__host__ __device__ int lanes_for(int head_dim)
{
    return head_dim <= 64 ? 4 : head_dim <= 128 ? 8 : 16;
}

/* All lanes must call it. */
__device__ float inverse_rms(const Float8 &x, const Float8 &y, int head_dim, float eps)
{
    float squares = 0;

#pragma unroll
    for (int i = 0; i < 8; i++)
        squares = fmaf(y.at[i], y.at[i], fmaf(x.at[i], x.at[i], squares));
    for (int gap = 1; gap < lanes_for(head_dim); gap *= 2)
        squares += __shfl_xor_sync(ALL_LANES, squares, gap);
    return rsqrtf(squares / head_dim + eps);
}

__device__ void normalise(Float8 &x, float rstd, const Float8 gain)
{
#pragma unroll
    for (int i = 0; i < 8; i++)
        x.at[i] = x.at[i] * rstd * gain.at[i];
}

/* All that does not need the product's output comes before the wait. */
template <class T, bool NORM>
__global__ void __launch_bounds__(THREADS) rotate_and_append(const lks_rope_args a)
{
    const lks_heads &h = a.heads;
    const int heads = h.q_heads + 2 * h.kv_heads, row = blockIdx.x;
    const int index = blockIdx.y * THREADS + threadIdx.x;
    const int head = index / lanes_for(h.head_dim), piece = index % lanes_for(h.head_dim);
    const int slot = a.slots[row];
    const bool live = slot >= 0 && head < heads && 16 * piece < h.head_dim;
    const bool is_v = head >= h.q_heads + h.kv_heads, turns = !is_v && 16 * piece < a.rotary_dim;
    const int low = turns ? 8 * piece : 16 * piece, high = low + (turns ? a.rotary_dim / 2 : 8);
    T *from = static_cast<T *>(a.qkv) + (int64_t(row) * heads + head) * h.head_dim, *to = from;
    Float8 cosine, sine;

    start_next();
    if (live && turns) {
        const int64_t angles = int64_t(a.positions[row]) * a.rotary_dim;

        cosine = float8(a.rope, angles + low);
        sine = float8(a.rope, angles + high);
    }
    if (head >= h.q_heads) {
        const int kv_head = head - h.q_heads - (is_v ? h.kv_heads : 0);

        to = static_cast<T *>(is_v ? a.cache.v : a.cache.k) +
             slot / h.page_size * a.cache.page_stride +
             (kv_head * h.page_size + slot % h.page_size) * h.head_dim;
    }
    wait_for_previous();
    if (!NORM && !live)
        return;

    Float8 x = unpack<T>(live ? half8(from, low) : uint4{});
    Float8 y = unpack<T>(live ? half8(from, high) : uint4{});
    if (live && a.bias) {
        x += float8(a.bias, head * h.head_dim + low);
        y += float8(a.bias, head * h.head_dim + high);
    }
    const float rstd = NORM ? inverse_rms(x, y, h.head_dim, a.eps) : 1;
    if (!live)
        return;
    if (NORM && !is_v) {
        const float *gain = head < h.q_heads ? a.q_gain : a.k_gain;

        normalise(x, rstd, float8(gain, low));
        normalise(y, rstd, float8(gain, high));
    }
#pragma unroll
    for (int i = 0; turns && i < 8; i++) {
        const float turned = fmaf(x.at[i], cosine.at[i], -(y.at[i] * sine.at[i]));

        y.at[i] = fmaf(y.at[i], cosine.at[i], x.at[i] * sine.at[i]);
        x.at[i] = turned;
    }
    half8(to, low) = pack<T>(x);
    half8(to, high) = pack<T>(y);
}

} // namespace

void rope_append(lks_device *dev, const lks_rope_args *args)
{
    const lks_heads &h = args->heads;
    const int pieces = (h.q_heads + 2 * h.kv_heads) * lanes_for(h.head_dim);

    device(dev).launch("rope_append", {dim3(args->rows, LKS_CEIL_DIV(pieces, THREADS)), THREADS},
                       args->q_gain ? LKS_FOR_DTYPE(args->dtype, rotate_and_append<T, true>)
                                    : LKS_FOR_DTYPE(args->dtype, rotate_and_append<T, false>),
                       *args);
}

} // namespace lks
