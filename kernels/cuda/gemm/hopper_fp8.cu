/* The GEMM with FP8 activations: one kernel rounds x, and the next multiplies. See
 * kernels/fp8_input.h for the maths and the order.
 *
 * wgmma gets each 16 columns in the order 0, 1, 8, 9, 2, 3, 10, 11, ..., which is how a strip holds
 * them; the rounded x is stored in that order too. A group takes a whole stage, and has zeros in x
 * wherever its block of 128 columns reaches past its leaf. */
#include "kernels/cuda/block_reduce.cuh"
#include "kernels/cuda/gemm/strips.cuh"
#include "kernels/fp8_input.h"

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

/* Two runs of eight columns, as 16 codes. */
__device__ __forceinline__ uint4 encode(const Float8 &left, const Float8 &right, float factor)
{
    uint32_t words[4];

#pragma unroll
    for (int i = 0; i < 4; i++)
        asm("{ .reg .b16 low, high;\n"
            "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
            "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
            "mov.b32 %0, {low, high}; }"
            : "=r"(words[i])
            : "f"(left.at[2 * i] * factor), "f"(left.at[2 * i + 1] * factor),
              "f"(right.at[2 * i] * factor), "f"(right.at[2 * i + 1] * factor));
    return {words[0], words[1], words[2], words[3]};
}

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
    const auto largest = [](const Float8 &left, const Float8 &right, float top) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            top = fmaxf(top, fmaxf(fabsf(left.at[i]), fabsf(right.at[i])));
        return top;
    };
    uint4 *codes = a.codes + (int64_t(token) * a.groups * TILE_K + leaf.x) / 8;

    pdl_launch_dependents();
    pdl_wait();
    if (a.grouping.sources && (source = a.grouping.sources[token]) >= a.grouping.source_rows)
        return;

    const Float8 left = load(mine), right = load(mine + 8);
    float top = largest(left, right, LKS_FP8_FLOOR);
#pragma unroll 1
    for (int at = mine + step; at < leaf.columns; at += step)
        top = largest(load(at), load(at + 8), top);
    top = block_reduce(top, Max(), 0.0f);

    const float factor = __fdiv_rn(LKS_E4M3_MAX, top);
    if (mine < leaf.columns)
        codes[threadIdx.x] = encode(left, right, factor);
#pragma unroll 1
    for (int at = mine + step; at < leaf.columns; at += step)
        codes[at / 16] = encode(load(at), load(at + 8), factor);
    if (threadIdx.x == 0)
        a.scales[blockIdx.y * a.rows + token] = __fdiv_rn(top, LKS_E4M3_MAX);
}

StripInput round_to_fp8(Device &d, const Gemm &p, const lks_matrix &w, void *scratch)
{
    RoundArgs a = {
        p.x, p.k,       {}, {}, static_cast<uint4 *>(scratch), nullptr, LKS_ROUND_UP(p.rows, 8),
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
    a.scales = reinterpret_cast<float *>(a.codes + int64_t(a.rows) * a.groups * LKS_FP8_GROUP / 16);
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

unsigned gemm_hopper_fp8(Device &d, const Gemm &p, const lks_matrix &w, void *scratch)
{
    return run_strips<Fp8Product<16, 4>, Fp8Product<32, 4>, Fp8Product<64, 4>, Fp8Product<128, 3>,
                      Fp8Product<256, 2>>(d, p, w, round_to_fp8(d, p, w, scratch));
}

} // namespace lks
