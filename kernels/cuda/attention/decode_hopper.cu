/* Builds of decode that do less than the portable one, as code slows a short step even where it is
 * jumped over. Any GPU could run them, but each would take its own time to compile. */
#include "kernels/cuda/attention/decode.cuh"

namespace lks
{
namespace
{

template <int D>
DecodeLaunch for_plain(const Device &d, lks_dtype dtype, Variant variant)
{
    if constexpr (D == 512)
        return decode_launch<D, PLAIN_CACHE, ANY>(d, dtype);
    else
        return variant == CAUSAL   ? decode_launch<D, PLAIN_CACHE, CAUSAL>(d, dtype)
               : variant == MASKED ? decode_launch<D, PLAIN_CACHE, MASKED>(d, dtype)
                                   : decode_launch<D, PLAIN_CACHE, SHARED_PREFIX>(d, dtype);
}

/* Decoding keeps these busy, so the masks' code costs even a long step a tenth. */
template <int D>
DecodeLaunch for_fp8(const Device &d, lks_dtype dtype, Variant variant)
{
    if constexpr (D % 64)
        return {};
    else if constexpr (D == 512)
        return decode_launch<D, FP8_CACHE, ANY>(d, dtype);
    else
        return variant == CAUSAL ? decode_launch<D, FP8_CACHE, CAUSAL>(d, dtype)
                                 : decode_launch<D, FP8_CACHE, ANY>(d, dtype);
}

} // namespace

DecodeLaunch hopper_decode(const Device &d, lks_dtype dtype, int head_dim, bool fp8,
                           Variant variant)
{
    DecodeLaunch chosen = {};

    with_head_size(head_dim, [&](auto size) {
        constexpr int D = decltype(size)::value;

        chosen = fp8 ? for_fp8<D>(d, dtype, variant) : for_plain<D>(d, dtype, variant);
    });
    return chosen;
}

} // namespace lks
