/* The gated delta net's arithmetic. Its kernels differ in who holds what, and all of them compute
 * through these functions, so they give the same bits. The maths is in kernels/recurrent.h.
 *
 * Order: a sum over a head's channels takes four of them in turn in each lane, and the lanes join
 *        at falling distances. A column of S is shared by eight lanes. A sum over it takes, in the
 *        g-th of them, the rows 32i + 4g to 32i + 4g + 3 for i = 0 to 3 in turn, and the eight then
 *        join at rising distances. */
#pragma once

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/delta_state.h"

namespace lks::delta
{

constexpr int DIM = LKS_DELTA_DIM, HISTORY = LKS_CONV_HISTORY;
constexpr int SHORT_RUN = 1 + LKS_MAX_DRAFTS; /* and less; longer runs are left to scan.cu */
constexpr int LANE_ROWS = 16;                 /* of each column of S that a lane works on */
constexpr int WARP_COLUMNS = 4;               /* that a warp's lanes hold side by side */
constexpr int COLUMN_LANES = 32 / WARP_COLUMNS;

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

template <class T>
__device__ __forceinline__ uint2 pack4(const Float4 &x)
{
    return {pack<T>(x.at[0], x.at[1]), pack<T>(x.at[2], x.at[3])};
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

/* One value head's bytes of a state, found through its table. */
struct Head {
    const lks_delta_net_args &a;
    int32_t state;
    int head;

    __device__ __forceinline__ char *at(int offset) const
    {
        return lks_delta_at(&a, state, head, offset);
    }
};

/* The parts of a Head, or of anything else that has its at(). */
template <class H>
__device__ __forceinline__ float *column_of(const H &head, int column)
{
    return reinterpret_cast<float *>(head.at(lks_delta_column_offset(column)));
}

template <class H>
__device__ __forceinline__ uint2 &history_of(const H &head, int part, int row, int channel)
{
    return half4(head.at(lks_delta_history_offset(2, part, row)), channel);
}

template <class H>
__device__ __forceinline__ lks_delta_log_header &header_of(const H &head)
{
    return *reinterpret_cast<lks_delta_log_header *>(head.at(LKS_DELTA_HEADER_OFFSET));
}

template <class H>
__device__ __forceinline__ lks_delta_update &update_of(const H &head, int slot)
{
    return *reinterpret_cast<lks_delta_update *>(head.at(lks_delta_update_offset(slot)));
}

static_assert(LKS_DELTA_HEADER_OFFSET + sizeof(lks_delta_log_header) <= LKS_DELTA_LOG_OFFSET);
static_assert(LKS_DELTA_HEADER_OFFSET < LKS_DELTA_MATRIX_BYTES + LKS_STATE_TILE, "one tile");

/* Tells the compiler that a warp stays together, so that it need not test for that at shuffles. */
__device__ __forceinline__ int uniform(int value)
{
    return __shfl_sync(ALL_LANES, value, 0);
}

/* A lane's rows of q, of k or of a column of S. States are streamed past the caches.
 * The lanes that share a column are GAP apart. */
template <int GAP>
struct Rows {
    float at[LANE_ROWS];

    /* Which of its column's lanes this is. */
    static __device__ __forceinline__ int lane()
    {
        return threadIdx.x / GAP % COLUMN_LANES;
    }

    static __device__ __forceinline__ int first()
    {
        return lane() * 4;
    }

    /* Which of the warp's columns this lane shares. */
    static __device__ __forceinline__ int column()
    {
        return threadIdx.x / (GAP == 1 ? COLUMN_LANES : 1) % WARP_COLUMNS;
    }

    static __device__ __forceinline__ float join(float sum)
    {
#pragma unroll
        for (int gap = GAP; gap < GAP * COLUMN_LANES; gap *= 2)
            sum += __shfl_xor_sync(ALL_LANES, sum, gap);
        return sum;
    }

    /* Of a column of S, with a token's k and that column's d. */
    __device__ __forceinline__ void update(float decay, const Rows &k, float d)
    {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++)
            at[i] = fmaf(k.at[i], d, at[i] * decay);
    }

    __device__ __forceinline__ void read(const float *head)
    {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i += 4)
            float4_at(at, i) = float4_at(head, 8 * i + first());
    }

    __device__ __forceinline__ void load(const float *column)
    {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i += 4) {
            const float4 x = __ldcs(reinterpret_cast<const float4 *>(column + 8 * i + first()));

            at[i] = x.x, at[i + 1] = x.y, at[i + 2] = x.z, at[i + 3] = x.w;
        }
    }

    __device__ __forceinline__ void store(float *column) const
    {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i += 4)
            __stcs(reinterpret_cast<float4 *>(column + 8 * i + first()),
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

    template <class H>
    __device__ __forceinline__ void store(const H &head, int part, int channel) const
    {
        uint2 *first = &history_of(head, part, 0, channel);

#pragma unroll
        for (int row = 0; row < HISTORY; row++)
            half4(first, row * DIM) = rows[row];
    }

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

/* The same bits, for two heads that each column's lanes hold: a lane has the channels of four. */
template <int GAP>
__device__ __forceinline__ float dot(const Rows<GAP> &x, const Rows<GAP> &y)
{
    float lanes[4] = {};

#pragma unroll
    for (int i = 0; i < LANE_ROWS; i++)
        lanes[i / 4] = fmaf(x.at[i], y.at[i], lanes[i / 4]);

    float sum = (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
#pragma unroll
    for (int gap = GAP * COLUMN_LANES / 2; gap >= GAP; gap /= 2)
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
template <int GAP>
struct Token {
    Rows<GAP> q, k;
    float kq;
    Float4 v, decay, beta;
};

/* What a token does to each column, whose o is fma(decay, by_q joined, kq * d). */
struct Response {
    Float4 d, by_q;
};

/* One step of the recurrence, all but the update of S. Both sums are over the old state, so the
 * second keeps the warp busy while the first crosses the lanes. */
template <int GAP, int COLUMNS>
__device__ __forceinline__ Response respond(const Rows<GAP> (&state)[COLUMNS], const Token<GAP> &x)
{
    float by_k[COLUMNS] = {};
    Response r = {};

#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++)
            by_k[c] = fmaf(state[c].at[i], x.k.at[i], by_k[c]);
    }
#pragma unroll
    for (float &sum : by_k)
        sum = Rows<GAP>::join(sum);
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++)
            r.by_q.at[c] = fmaf(state[c].at[i], x.q.at[i], r.by_q.at[c]);
    }
#pragma unroll
    for (int c = 0; c < COLUMNS; c++)
        r.d.at[c] = x.beta.at[c] * fmaf(-x.decay.at[c], by_k[c], x.v.at[c]);
    return r;
}

/* A token's o, still to be joined. The g-th of a column's lanes gets that of its column g, so each
 * step of the join hands the other lane what that one goes on with. */
template <int GAP, int COLUMNS>
struct Output {
    Float4 by_q = {};
    float decay = 0, kq_d = 0;

    Output() = default;

    __device__ __forceinline__ Output(const Token<GAP> &x, const Response &r)
        : by_q(r.by_q), decay(own(x.decay)), kq_d(x.kq * own(r.d))
    {
    }

    static __device__ __forceinline__ float own(const Float4 &x)
    {
        float chosen = x.at[0];

#pragma unroll
        for (int c = 1; c < COLUMNS; c++) {
            const float other = x.at[c]; /* A choice of addresses would need local memory. */

            chosen = Rows<GAP>::lane() == c ? other : chosen;
        }
        return chosen;
    }

    __device__ __forceinline__ float join() const
    {
        Float4 sums = by_q;

#pragma unroll
        for (int bit = 1; bit < COLUMN_LANES; bit *= 2) {
#pragma unroll
            for (int c = 0; c < COLUMNS; c += 2 * bit) {
                const bool high = Rows<GAP>::lane() & bit;
                const float lower = sums.at[c], upper = sums.at[c + bit < COLUMNS ? c + bit : c];

                sums.at[c] = (high ? upper : lower) +
                             __shfl_xor_sync(ALL_LANES, high ? lower : upper, bit * GAP);
            }
        }
        return fmaf(decay, sums.at[0], kq_d);
    }
};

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
    return pack4<T>(x);
}

} // namespace lks::delta
