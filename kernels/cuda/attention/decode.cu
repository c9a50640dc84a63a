/* Launches decode. The portable kernel does everything, with one build for each head size. */
#include "kernels/cuda/attention/decode.cuh"

#include <algorithm>

namespace lks
{
namespace
{

/* No kernel if there is none for the head size. */
DecodeLaunch choose(const Device &d, lks_dtype dtype, int head_dim, bool fp8, Variant variant)
{
    DecodeLaunch chosen =
        d.hopper ? hopper_decode(d, dtype, head_dim, fp8, variant) : DecodeLaunch{};

    if (!chosen.kernel)
        with_head_size(head_dim, [&](auto size) {
            chosen = decode_launch<decltype(size)::value, EITHER_CACHE, ANY>(d, dtype);
        });
    return chosen;
}

} // namespace

int resident_decode_blocks(Device &d, int head_dim, bool fp8)
{
    const DecodeLaunch chosen = choose(d, LKS_BF16, head_dim, fp8, CAUSAL);

    if (!chosen.kernel)
        return 1;
    return std::clamp(d.occupancy(chosen.grid, chosen.kernel), 1, chosen.blocks_each) *
           d.multiprocessors;
}

void attend_decode(Device &d, lks_dtype dtype, const Attention &a)
{
    const Variant variant = a.shares ? SHARED_PREFIX : a.plain() ? CAUSAL : MASKED;
    DecodeLaunch chosen = choose(d, dtype, a.heads.head_dim, a.cache.scales, variant);

    chosen.grid.blocks = a.plan.n_items;
    d.launch("decode attention", chosen.grid, chosen.kernel, a);
}

} // namespace lks
