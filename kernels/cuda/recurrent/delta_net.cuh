/* The gated delta net's arithmetic. Its kernels differ in who holds what, and all of them compute
 * through these functions, so they give the same bits. The maths is in kernels/recurrent.h.
 *
 * Order: a sum over a head's channels takes four of them in turn in each lane, and the lanes join
 *        at falling distances. A sum over a column of S takes, in lane 4g + j, the rows
 *        32i + 4g to 32i + 4g + 3 for i = 0 to 3 in turn; the eight lanes with that j then join at
 *        rising distances. */
#pragma once

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/ptx.cuh"

namespace lks::delta
{

constexpr int DIM = LKS_DELTA_DIM, HISTORY = LKS_CONV_HISTORY;
constexpr int SHORT_RUN = 1 + LKS_MAX_DRAFTS; /* and less; longer runs are left to scan.cu */
constexpr int LANE_ROWS = 16;                 /* of each column of S that a lane works on */
constexpr int WARP_COLUMNS = 4;               /* that a warp's lanes hold side by side */

void launch_scan(Device &d, const lks_delta_net_args &a);

struct alignas(16) Float4 {
    float at[4];
};

template <class T>
__device__ __forceinline__ Float4 unpack4(uint2 pairs)
{
    const float2 low = unpack<T>(pairs.x), high = unpack<T>(pairs.y);

    return {{low.x, low.y, high.x, high.y}};
}

/* The four 16-bit elements, or the four floats, from element `index` on. */
__device__ __forceinline__ uint2 &half4(void *array, int64_t index)
{
    return *reinterpret_cast<uint2 *>(static_cast<uint16_t *>(array) + index);
}

__device__ __forceinline__ const uint2 &half4(const void *array, int64_t index)
{
    return half4(const_cast<void *>(array), index);
}

__device__ __forceinline__ Float4 &float4_at(float *array, int index)
{
    return *reinterpret_cast<Float4 *>(array + index);
}

__device__ __forceinline__ const Float4 &float4_at(const float *array, int index)
{
    return float4_at(const_cast<float *>(array), index);
}

__device__ __forceinline__ const uint16_t *row_of(const lks_delta_net_args &a, const void *array,
                                                  int row)
{
    return static_cast<const uint16_t *>(array) + int64_t(row) * a.stride;
}

/* Tells the compiler that a warp stays together, so that it need not test for that at shuffles. */
__device__ __forceinline__ int uniform(int value)
{
    return __shfl_sync(ALL_LANES, value, 0);
}

__device__ __forceinline__ int first_lane_row()
{
    return threadIdx.x % 32 / WARP_COLUMNS * 4;
}

/* A lane's rows of q, of k or of a column of S. States are streamed past the caches. */
struct Rows {
    float at[LANE_ROWS];

    __device__ __forceinline__ void read(const float *head)
    {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i += 4)
            float4_at(at, i) = float4_at(head, 8 * i + first_lane_row());
    }

    __device__ __forceinline__ void load(const float *column)
    {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i += 4) {
            const float4 x = __ldcs(reinterpret_cast<const float4 *>(column + 8 * i));

            at[i] = x.x, at[i + 1] = x.y, at[i + 2] = x.z, at[i + 3] = x.w;
        }
    }

    __device__ __forceinline__ void store(float *column) const
    {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i += 4)
            __stcs(reinterpret_cast<float4 *>(column + 8 * i),
                   float4{at[i], at[i + 1], at[i + 2], at[i + 3]});
    }
};

__device__ __forceinline__ float sigmoid(float x)
{
    float y;

    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(1 + exp2_fast(x * -float(M_LOG2E))));
    return y;
}

/* Of the convolution of four channels. */
struct Taps {
    Float4 of[4];

    __device__ __forceinline__ void load(const lks_delta_net_args &a, int channel)
    {
#pragma unroll
        for (int c = 0; c < 4; c++)
            of[c] = float4_at(a.taps, (channel + c) * LKS_CONV_TAPS);
    }
};

/* Those channels' last inputs, the oldest first. */
struct Window {
    uint2 rows[HISTORY];

    /* Also moves it on. */
    template <class T>
    __device__ __forceinline__ Float4 convolve(const Taps &taps, uint2 input)
    {
        Float4 u = {};

#pragma unroll
        for (int j = 0; j < LKS_CONV_TAPS; j++) {
            const Float4 x = unpack4<T>(j < HISTORY ? rows[j] : input);

#pragma unroll
            for (int c = 0; c < 4; c++)
                u.at[c] = fmaf(taps.of[c].at[j], x.at[c], u.at[c]);
        }
#pragma unroll
        for (float &x : u.at)
            x *= sigmoid(x);
        *this = {{rows[1], rows[2], input}};
        return u;
    }
};

/* Of two heads that a warp holds, four channels to a lane. */
__device__ __forceinline__ float dot(const Float4 &x, const Float4 &y)
{
    float sum = 0;

#pragma unroll
    for (int c = 0; c < 4; c++)
        sum = fmaf(x.at[c], y.at[c], sum);
#pragma unroll
    for (int gap = 16; gap > 0; gap /= 2)
        sum += __shfl_xor_sync(ALL_LANES, sum, gap);
    return sum;
}

__device__ __forceinline__ Float4 normalised(Float4 x, int part)
{
    const float scale = rsqrtf((dot(x, x) + 1e-6f) * (part == LKS_DELTA_Q ? DIM : 1));

#pragma unroll
    for (float &channel : x.at)
        channel *= scale;
    return x;
}

/* What turns a value head's a into its decay. */
struct Decay {
    float rate, bias;

    __device__ __forceinline__ Decay(const lks_delta_net_args &a, int head)
        : rate(expf(a.a_log[head])), bias(a.dt_bias[head])
    {
    }

    /* The fast exponential is not exact enough, since a slow decay's error adds up. */
    __device__ __forceinline__ float operator()(float a) const
    {
        const float x = a + bias;

        return expf(-rate * (x > 20 ? x : log1pf(expf(x))));
    }
};

/* What a lane needs of one token, for columns that may be of different value heads. */
struct Token {
    Rows q, k;
    float kq;
    Float4 v, decay, beta;
};

__device__ __forceinline__ float join_column(float sum)
{
#pragma unroll
    for (int gap = WARP_COLUMNS; gap < 32; gap *= 2)
        sum += __shfl_xor_sync(ALL_LANES, sum, gap);
    return sum;
}

/* One step of the recurrence, which gives each column's o. Both sums are over the old state, so
 * the second and the decay keep the warp busy while the first crosses the lanes. */
template <int COLUMNS>
__device__ __forceinline__ Float4 advance(Rows (&state)[COLUMNS], const Token &x)
{
    float by_k[COLUMNS] = {}, by_q[COLUMNS] = {};
    Float4 o = {};

#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++)
            by_k[c] = fmaf(state[c].at[i], x.k.at[i], by_k[c]);
    }
#pragma unroll
    for (float &sum : by_k)
        sum = join_column(sum);
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++)
            by_q[c] = fmaf(state[c].at[i], x.q.at[i], by_q[c]);
    }
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
        const float decay = x.decay.at[c], d = x.beta.at[c] * fmaf(-decay, by_k[c], x.v.at[c]);

        o.at[c] = fmaf(decay, join_column(by_q[c]), x.kq * d);
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++)
            state[c].at[i] = fmaf(x.k.at[i], d, state[c].at[i] * decay);
    }
    return o;
}

/* Of a head that a warp holds. */
template <class T>
__device__ __forceinline__ uint2 gated_norm(const lks_delta_net_args &a, const Float4 &weight,
                                            uint2 o, uint2 z)
{
    const Float4 gate = unpack4<T>(z);
    Float4 x = unpack4<T>(o);
    const float rstd = rsqrtf(dot(x, x) / DIM + a.eps);

#pragma unroll
    for (int c = 0; c < 4; c++) {
        const float open = sigmoid(gate.at[c]) * (a.sigmoid_gate ? 1 : gate.at[c]);

        x.at[c] = x.at[c] * rstd * weight.at[c] * open;
    }
    return {pack<T>(x.at[0], x.at[1]), pack<T>(x.at[2], x.at[3])};
}

} // namespace lks::delta
