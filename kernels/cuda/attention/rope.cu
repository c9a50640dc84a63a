/* Bias, norm, rotation and the write to the cache, in one pass over q, k and v.
 *
 * Maths:  see lks_rope_args. (a, b) becomes (fma(a, cos, -(b*sin)), fma(b, cos, a*sin)).
 * Launch: a thread for each 16 elements of a head of q or k: eight pairs, or 16 that do not turn.
 *         A head takes a power of two of lanes. A thread of k also moves its columns of v.
 * Order:  for the norm, a thread sums its 16 squares in turn, and lanes join at rising distances.
 *
 * Tensor cores multiply a hidden token's value by p = 0, so one that is not finite would spoil rows
 * that cannot see it. It is stored as zeros, with a NaN in its key, whose score a mask replaces. */
#include <cuda_fp8.h>

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/ptx.cuh"

namespace lks
{
namespace
{

constexpr int ROPE_THREADS = 128;

__host__ __device__ int lanes_for(int head_dim)
{
    return head_dim <= 64 ? 4 : head_dim <= 128 ? 8 : head_dim <= 256 ? 16 : 32;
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

__device__ void normalise(Float8 &x, float rstd, const Float8 norm_weight)
{
#pragma unroll
    for (int i = 0; i < 8; i++)
        x.at[i] = x.at[i] * rstd * norm_weight.at[i];
}

__device__ void scale(Float8 &x, Float8 &y, float factor)
{
#pragma unroll
    for (int i = 0; i < 8; i++) {
        x.at[i] *= factor;
        y.at[i] *= factor;
    }
}

template <class T>
__device__ __forceinline__ Float8 biased(uint4 raw, const float *bias, int column)
{
    Float8 x = unpack<T>(raw);

    if (bias)
        x += float8(bias, column);
    return x;
}

template <class T>
__device__ __forceinline__ bool all_finite(uint4 rounded)
{
    float zero = 0;

#pragma unroll
    for (const float x : unpack<T>(rounded).at)
        zero = fmaf(x, 0, zero);
    return zero == 0;
}

__device__ __forceinline__ uint2 quantise(const Float8 &x, float scale)
{
    const auto four = [&](const float *at) {
        return __nv_fp8x4_e4m3(float4{at[0] / scale, at[1] / scale, at[2] / scale, at[3] / scale})
            .__x;
    };

    return {four(x.at), four(x.at + 4)};
}

/* Writes the codes of a thread's two runs of a head, and returns the head's scale. The threads of
 * the head call it together. */
template <class T>
__device__ __forceinline__ float store_codes(const lks_rope_args &a, const uint4 (&rounded)[2],
                                             float fixed, uint8_t *low, int gap)
{
    const int head_dim = a.heads.head_dim, first_lane = threadIdx.x % 32 & -lanes_for(head_dim);
    const Float8 x = unpack<T>(rounded[0]), y = unpack<T>(rounded[1]);
    unsigned top = 0; /* As integers, magnitudes keep their order, and NaN is above them all. */

#pragma unroll
    for (int i = 0; i < 8; i++)
        top = max(top, max(__float_as_uint(fabsf(x.at[i])), __float_as_uint(fabsf(y.at[i]))));
    top = __reduce_max_sync(ALL_LANES >> (32 - head_dim / 16) << first_lane, top);

    const float scale = float(T(lks_kv_scale(a.dtype, __uint_as_float(top), fixed)));
    *reinterpret_cast<uint2 *>(low) = quantise(x, scale);
    *reinterpret_cast<uint2 *>(low + gap) = quantise(y, scale);
    return scale;
}

/* All that does not need the GEMM's output comes before the wait. */
template <class T, bool NORM, bool FP8>
__global__ void __launch_bounds__(ROPE_THREADS) rotate_and_append(const lks_rope_args a)
{
    const lks_heads &h = a.heads;
    const int row = blockIdx.x, slot = a.kv_slots[row],
              index = blockIdx.y * ROPE_THREADS + threadIdx.x;
    const int head = index / lanes_for(h.head_dim), piece = index % lanes_for(h.head_dim);
    const int kv_head = head - h.q_heads;
    const bool live = slot >= 0 && kv_head < h.kv_heads && 16 * piece < h.head_dim;
    const bool is_k = live && kv_head >= 0, turns = live && 16 * piece < a.rotary_dim;
    const int gap = a.pairs_halves ? h.head_dim / 2 : turns ? a.rotary_dim / 2 : 8;
    const int low = turns || a.pairs_halves ? 8 * piece : 16 * piece, high = low + gap;
    const int first = head * h.head_dim;
    const int first_v = a.v_is_k ? first : first + h.kv_heads * h.head_dim;
    const int page = slot / h.page_size, within = kv_head * h.page_size + slot % h.page_size;
    const int64_t in_cache = page * a.cache.page_stride + within * h.head_dim;
    T *qkv = static_cast<T *>(a.qkv) + row * lks_qkv_stride(&a);
    T *to = is_k ? static_cast<T *>(a.cache.k) + in_cache : qkv + first;
    Float8 cosine, sine;

    pdl_launch_dependents();
    if (turns) {
        const int64_t angles = int64_t(a.positions[row]) * a.rotary_dim;

        cosine = float8(a.rope, angles + low);
        sine = float8(a.rope, angles + low + a.rotary_dim / 2);
    }
    const bool scales_q = a.q_scales && live && !is_k;
    const float q_scale = scales_q ? a.q_scales[a.positions[row]] : 1;
    pdl_wait();
    if (!NORM && !live)
        return;

    const auto load = [&](bool wanted, int column) {
        return wanted ? half8(qkv, column) : uint4{};
    };
    const uint4 raw[2] = {load(live, first + low), load(live, first + high)};
    const uint4 raw_v[2] = {load(is_k, first_v + low), load(is_k, first_v + high)};
    Float8 x = biased<T>(raw[0], live ? a.bias : nullptr, first + low);
    Float8 y = biased<T>(raw[1], live ? a.bias : nullptr, first + high);
    Float8 v_low = biased<T>(raw_v[0], is_k ? a.bias : nullptr, first_v + low);
    Float8 v_high = biased<T>(raw_v[1], is_k ? a.bias : nullptr, first_v + high);
    const float rstd = NORM ? inverse_rms(x, y, h.head_dim, a.eps) : 1;
    if (NORM && a.v_norm)
        scale(v_low, v_high, inverse_rms(v_low, v_high, h.head_dim, a.eps));
    if (!live)
        return;
    if (NORM) {
        const float *norm_weight = is_k ? a.k_norm : a.q_norm;

        normalise(x, rstd, float8(norm_weight, low));
        normalise(y, rstd, float8(norm_weight, high));
    }
#pragma unroll
    for (int i = 0; turns && i < 8; i++) {
        const float turned = fmaf(x.at[i], cosine.at[i], -(y.at[i] * sine.at[i]));

        y.at[i] = fmaf(y.at[i], cosine.at[i], x.at[i] * sine.at[i]);
        x.at[i] = turned;
    }
    if (scales_q)
        scale(x, y, q_scale);
    if (is_k) {
        uint4 v[2] = {pack<T>(v_low), pack<T>(v_high)};

        if (!all_finite<T>(v[0]) || !all_finite<T>(v[1])) {
            v[0] = v[1] = {};
            x.at[0] = NAN;
        }
        if constexpr (FP8) {
            const auto fixed = [&](int i) {
                return a.fixed_scales ? a.fixed_scales[2 * kv_head + i] : 0;
            };
            const auto codes = [&](void *of) {
                return static_cast<uint8_t *>(of) + in_cache + low;
            };
            const float of_k =
                store_codes<T>(a, {pack<T>(x), pack<T>(y)}, fixed(0), codes(a.cache.k), gap);
            const float of_v = store_codes<T>(a, v, fixed(1), codes(a.cache.v), gap);

            if (piece == 0)
                static_cast<uint32_t *>(a.cache.scales)[page * a.cache.scale_stride / 2 + within] =
                    pack<T>(of_k, of_v);
            return;
        }
        half8(a.cache.v, in_cache + low) = v[0];
        half8(a.cache.v, in_cache + high) = v[1];
    }
    half8(to, low) = pack<T>(x);
    half8(to, high) = pack<T>(y);
}

template <bool FP8>
auto kernel_for(const lks_rope_args &a)
{
    return a.q_norm ? LKS_FOR_DTYPE(a.dtype, rotate_and_append<T, true, FP8>)
                    : LKS_FOR_DTYPE(a.dtype, rotate_and_append<T, false, FP8>);
}

} // namespace

void rope_append(lks_device *dev, const lks_rope_args *args)
{
    const lks_heads &h = args->heads;
    const int pieces = (h.q_heads + h.kv_heads) * lanes_for(h.head_dim);

    device(dev).launch(
        "rope_append", {dim3(args->rows, LKS_CEIL_DIV(pieces, ROPE_THREADS)), ROPE_THREADS},
        args->cache.scales ? kernel_for<true>(*args) : kernel_for<false>(*args), *args);
}

} // namespace lks
