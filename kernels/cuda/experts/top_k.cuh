/* One warp chooses one token's experts. See lks_router for the maths.
 *
 * Order: lane l holds the logits l, l + 32, ... A sum over all experts goes along each lane, and a
 *        sum over the chosen has the i-th best in lane i; warp_reduce joins the lanes. */
#pragma once

#include "kernels/cuda/block_reduce.cuh"
#include "kernels/cuda/experts/experts.cuh"

namespace lks
{

/* Lane i has the i-th best. */
struct Choice {
    int id;
    float weight;
};

/* Orders logits as unsigned integers, with both zeros alike and NaN on top. None gives 0. */
__device__ __forceinline__ uint32_t rank_key(float logit)
{
    const uint32_t bits = __float_as_uint(logit + 0.0f);

    return isnan(logit) ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ __forceinline__ float logit_of(uint32_t key)
{
    return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
}

/* For up to 32 * EACH experts. */
template <int EACH>
class TopK
{
  public:
    /* Reads only weights, so it may come before pdl_wait(). */
    __device__ __forceinline__ explicit TopK(const Experts &a) : a(a)
    {
#pragma unroll
        for (int i = 0; i < EACH; i++)
            bias[i] = a.router.bias && id_of(i) < a.n_experts ? a.router.bias[id_of(i)] : 0;
    }

    __device__ __forceinline__ Choice choose(int64_t token) const
    {
        const bool is_padding = a.live && a.live[token] < 0;
        float logits[EACH];
        uint32_t keys[EACH], key = 0;
        int id = 0;

#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const bool exists = id_of(i) < a.n_experts;

            logits[i] = exists ? a.logits[token * a.logit_stride + id_of(i)] + bias[i] : -INFINITY;
            keys[i] = exists ? rank_key(logits[i]) : 0;
        }
#pragma unroll 1
        for (int place = 0; place < a.top_k; place++) {
            const auto [best, best_id] = take_best(keys);

            if (lane() == place) {
                key = best;
                id = best_id;
            }
        }

        const float weight = softmax(logits, logit_of(key));
        if (is_padding)
            return {-1, 0};
        return {id, a.router.scale ? weight * a.router.scale[id] : weight};
    }

  private:
    static __device__ __forceinline__ int lane()
    {
        return threadIdx.x % 32;
    }

    static __device__ __forceinline__ int id_of(int i)
    {
        return 32 * i + lane();
    }

    /* Returns the warp's largest key and its lowest id, and clears it. */
    static __device__ __forceinline__ uint2 take_best(uint32_t (&keys)[EACH])
    {
        uint32_t best = 0, id = ~0u;

#pragma unroll
        for (const uint32_t key : keys)
            best = max(best, key);
        best = __reduce_max_sync(ALL_LANES, best);
#pragma unroll
        for (int i = EACH - 1; i >= 0; i--)
            id = keys[i] == best ? id_of(i) : id;
        id = __reduce_min_sync(ALL_LANES, id);
#pragma unroll
        for (int i = 0; i < EACH; i++)
            keys[i] = id == id_of(i) ? 0 : keys[i];
        return {best, id};
    }

    __device__ __forceinline__ float softmax(const float (&logits)[EACH], float chosen) const
    {
        const float largest = __shfl_sync(ALL_LANES, chosen, 0);
        const auto exp = [&](float logit) { return exp2_fast((logit - largest) * 1.44269504f); };
        float sum = 0;

        if (a.router.renormalise) {
            sum = lane() < a.top_k ? exp(chosen) : 0;
        } else {
#pragma unroll
            for (const float logit : logits)
                sum += exp(logit);
        }
        return exp(chosen) / warp_reduce(sum, Sum());
    }

    const Experts &a;
    float bias[EACH];
};

} // namespace lks
