/* Builds of decode that do less than the portable one, as code slows a short step even where it is
 * jumped over. Any GPU could run them, but each would take its own time to compile. */
#include "kernels/cuda/attention/decode.cuh"

namespace lks
{

DecodeLaunch hopper_decode(const Device &d, lks_dtype dtype, int head_dim, bool fp8,
                           Variant variant)
{
    DecodeLaunch chosen = {};

    if (fp8)
        with_size<64, 128, 256, 512>(head_dim, [&](auto size) {
            chosen = decode_launch<decltype(size)::value, FP8_CACHE, ANY>(d, dtype);
        });
    else if (variant != ANY)
        with_size<64, 80, 96, 128>(head_dim, [&](auto size) {
            constexpr int D = decltype(size)::value;

            chosen = variant == CAUSAL ? decode_launch<D, PLAIN_CACHE, CAUSAL>(d, dtype)
                                       : decode_launch<D, PLAIN_CACHE, SHARED_PREFIX>(d, dtype);
        });
    return chosen;
}

} // namespace lks
