/* The GEMM with FP8 activations: one kernel rounds x, and the next multiplies. See
 * kernels/fp8_input.h for the maths and the order.
 *
 * A group takes a whole stage, and has zeros in x wherever its block of 128 columns reaches past
 * its leaf. */
#include "kernels/cuda/block_reduce.cuh"
#include "kernels/cuda/fp8.cuh"
#include "kernels/cuda/gemm/strips.cuh"

namespace lks
{
namespace
{

constexpr int MOST_THREADS = 1024;

struct RoundArgs {
    const void *x;
    int k, bounds[LKS_LEAVES + 1];
    StripLeaf leaves[LKS_LEAVES];
    uint4 *codes;  /* [rows][groups * 8] */
    float *scales; /* [leaf][rows] */
    int rows, groups;
    Grouping grouping;
};

/* Launch: a block for each token and leaf, and a thread for each 16 columns. Past 16,384 columns a
 * thread takes more, and reads those twice. */
template <class T>
__global__ void __launch_bounds__(MOST_THREADS) round_input(const __grid_constant__ RoundArgs a)
{
    const int token = blockIdx.x, mine = 16 * threadIdx.x, step = 16 * blockDim.x;
    const StripLeaf leaf = a.leaves[blockIdx.y];
    unsigned source = token;
    const auto load = [&](int at) {
        const int column = leaf.k + at;
        const bool inside = column >= a.bounds[blockIdx.y] && column < a.bounds[blockIdx.y + 1];

        return unpack<T>(inside ? half8(a.x, int64_t(source) * a.k + column) : uint4{});
    };
    uint4 *codes = a.codes + (int64_t(token) * a.groups * TILE_K + leaf.x) / 8;

    pdl_launch_dependents();
    pdl_wait();
    if (a.grouping.sources && (source = a.grouping.sources[token]) >= a.grouping.source_rows)
        return;

    const Float8 left = load(mine), right = load(mine + 8);
    float top = largest(left, largest(right, LKS_FP8_FLOOR));
#pragma unroll 1
    for (int at = mine + step; at < leaf.columns; at += step)
        top = largest(load(at), largest(load(at + 8), top));

    const Fp8Rounding rounding = {block_reduce(top, Max())};
    const auto encode = [&](const Float8 &first, const Float8 &second) {
        const uint2 a = rounding.codes(first), b = rounding.codes(second);
        const uint2 low = interleave(a.x, b.x), high = interleave(a.y, b.y);

        return uint4{low.x, low.y, high.x, high.y};
    };
    if (mine < leaf.columns)
        codes[threadIdx.x] = encode(left, right);
#pragma unroll 1
    for (int at = mine + step; at < leaf.columns; at += step)
        codes[at / 16] = encode(load(at), load(at + 8));
    if (threadIdx.x == 0)
        a.scales[blockIdx.y * a.rows + token] = rounding.scale();
}

StripInput round_to_fp8(Device &d, const Gemm &p, const lks_matrix &w)
{
    RoundArgs a = {
        p.x, p.k,       {}, {}, static_cast<uint4 *>(p.fp8_scratch), nullptr, fp8_rows(p.rows),
        0,   p.grouping};
    int longest = 0;

    std::copy_n(p.bounds, p.n_leaves + 1, a.bounds);
    for (int i = 0; i < p.n_leaves; i++) {
        const int start = lks_fp8_block_start(&w, p.bounds[i]), end = p.bounds[i + 1];
        const int groups = p.bounds[i] < end ? LKS_CEIL_DIV(end - start, LKS_FP8_GROUP) : 0;

        a.leaves[i] = {start, groups * LKS_FP8_GROUP, a.groups * TILE_K};
        a.groups += groups;
        longest = std::max(longest, a.leaves[i].columns);
    }
    a.scales = fp8_scales(a.codes, p.rows, a.groups * LKS_FP8_GROUP);
    if (!p.fp8_ready)
        d.launch("rounding to FP8",
                 {dim3(p.rows, p.n_leaves), std::min(LKS_ROUND_UP(longest / 16, 32), MOST_THREADS)},
                 LKS_FOR_DTYPE(p.dtype, round_input<T>), a);

    StripInput input = {a.codes, a.rows, a.groups * TILE_K, a.scales, {}};
    std::copy_n(a.leaves, p.n_leaves, input.leaves);
    return input;
}

static_assert(LKS_FP8_GROUP == STRIP_STAGE_K);

/* The Product of strips.cuh. While one warpgroup scales a group's sums, another multiplies. */
template <int TOKENS_, int MOST_GROUPS_>
class Fp8Product
{
  public:
    static constexpr int TOKENS = TOKENS_, MOST_GROUPS = MOST_GROUPS_;
    static constexpr bool FP8 = true;

    template <class T>
    static __device__ __forceinline__ void sum_leaf(const StripArgs &a, StripRing &ring,
                                                    StripLeaf leaf, float (&sums)[TOKENS / 2])
    {
        const unsigned strip = threadIdx.x / 32, lane = threadIdx.x % 32;

#pragma unroll 1
        for (int left = leaf.columns; left > 0; left -= LKS_FP8_GROUP, ring.advance()) {
            const uint32_t stage = ring.stage();
            const uint2 *codes =
                in_shared<uint2>(stage + a.codes_at + strip * LKS_STRIP_ROWS * LKS_FP8_GROUP);
            uint32_t w[16];

            ring.wait_until_full();
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const uint2 rows = codes[32 * i + lane];

                w[2 * i] = rows.x;
                w[2 * i + 1] = rows.y;
            }

            const float2 scales =
                in_shared<float2>(stage + a.scales_at + strip * a.strip_scales)[lane / 4];
            pin(w);
#pragma unroll
            for (int token = 0; token < TOKENS; token += CHUNK)
                add_group(w, scales, describe_tile(stage + token * SWIZZLE_BYTES),
                          sums + token / 2);
            if (left == LKS_FP8_GROUP)
                scale_tokens(in_shared<float2>(stage + a.x_scales_at) + lane % 4, sums);
            ring.release();
        }
    }

  private:
    /* The tokens of one wgmma. Its sums need registers beside the leaf's. */
    static constexpr int CHUNK = TOKENS < 128 ? TOKENS : 128;

    static __device__ __forceinline__ void add_group(const uint32_t (&w)[16], float2 scales,
                                                     uint64_t x, float *sums)
    {
        float group[CHUNK / 2];

        wgmma_begin();
#pragma unroll
        for (int step = 0; step < 4; step++)
            wgmma_fp8(group, w + 4 * step, x + 2 * step, step > 0);
        wgmma_commit();
        wgmma_wait<0>();
        pin(group);
#pragma unroll
        for (int i = 0; i < CHUNK / 2; i++) {
            sums[i] = fmaf(group[i], i % 4 < 2 ? scales.x : scales.y, sums[i]);
            asm volatile("" : "+f"(sums[i])); /* done before the next wgmma needs the registers */
        }
    }

    static __device__ __forceinline__ void scale_tokens(const float2 *scales,
                                                        float (&sums)[TOKENS / 2])
    {
#pragma unroll
        for (int i = 0; i < TOKENS / 2; i += 2) {
            sums[i] *= scales[i / 4 * 4].x;
            sums[i + 1] *= scales[i / 4 * 4].y;
        }
    }
};

} // namespace

unsigned gemm_hopper_fp8(Device &d, const Gemm &p, const lks_matrix &w)
{
    return run_strips<Fp8Product<16, 4>, Fp8Product<32, 4>, Fp8Product<64, 4>, Fp8Product<128, 3>,
                      Fp8Product<256, 2>>(d, p, w, round_to_fp8(d, p, w));
}

} // namespace lks
