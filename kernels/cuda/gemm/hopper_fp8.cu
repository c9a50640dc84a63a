/* The GEMM with FP8 activations: one kernel rounds x, and the next multiplies. See
 * kernels/fp8_input.h for the maths and the order.
 *
 * A group takes a whole slice, and has zeros in x wherever its block of 128 columns reaches past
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

static_assert(LKS_FP8_GROUP == SLICE_K);

/* The Product of strips.cuh. A chunk is the tokens of one wgmma, in one slice. */
template <int TOKENS, int MOST_GROUPS, int MOST_DEPTH>
class Fp8Product
{
  public:
    static constexpr StripTile TILE = {TOKENS, MOST_GROUPS, MOST_DEPTH};
    static constexpr bool FP8 = true;

    template <class T>
    static __device__ __forceinline__ void sum_leaf(const StripArgs &a, Ring &ring, StripLeaf leaf,
                                                    int, float (&sums)[TOKENS / 2])
    {
        each_strip_stage(a, ring, leaf, [&](int k, int columns) {
            const int in_group = (a.w.phase + leaf.k + k) & (a.w.group - 1);
            const int slices = count_slices(columns);
            int done = 0;

            ring.wait_until_full();
            if (MOST_DEPTH == 1 || slices == MOST_DEPTH) {
                multiply<MOST_DEPTH>(a, ring.stage(), 0, in_group, sums);
            } else {
#pragma unroll 1
                for (; done + 2 <= slices; done += 2)
                    multiply<2>(a, ring.stage(), done, in_group, sums);
                if (done < slices)
                    multiply<1>(a, ring.stage(), done, in_group, sums);
            }
            if (k + columns == leaf.columns)
                scale_tokens(in_shared<float2>(ring.stage() + a.x_scales_at) + threadIdx.x % 4,
                             sums);
            __syncwarp();
            ring.release(ring.index());
        });
    }

  private:
    /* A chunk's sums need registers beside the leaf's. A narrow tile has room for two, and scales
     * one while the next is multiplied. In a wide one, another warpgroup fills that time. */
    static constexpr int CHUNK = TOKENS >= 128 ? 128 : LKS_MIN(TOKENS, 32);
    static constexpr int CHUNKS = TOKENS / CHUNK, AHEAD = TOKENS < 128;

    struct Slice {
        uint32_t codes[16];
        float2 scales;
    };

    static __device__ __forceinline__ Slice load(const StripArgs &a, uint32_t stage, int slice,
                                                 int in_group)
    {
        const unsigned strip = threadIdx.x / 32, lane = threadIdx.x % 32;
        const int group = MOST_DEPTH > 1 ? (in_group + slice * SLICE_K) >> a.group_shift : 0;
        const uint2 *codes = in_shared<uint2>(stage + a.codes_at + slice * a.slice_codes +
                                              strip * LKS_STRIP_ROWS * SLICE_K);
        Slice w;

#pragma unroll
        for (int i = 0; i < 8; i++) {
            const uint2 rows = codes[32 * i + lane];

            w.codes[2 * i] = rows.x;
            w.codes[2 * i + 1] = rows.y;
        }
        w.scales =
            in_shared<float2>(stage + a.scales_at + strip * a.strip_scales)[8 * group + lane / 4];
        return w;
    }

    /* So many slices of a stage from `first` on. */
    template <int SLICES>
    static __device__ __forceinline__ void multiply(const StripArgs &a, uint32_t stage, int first,
                                                    int in_group, float (&sums)[TOKENS / 2])
    {
        constexpr int COUNT = SLICES * CHUNKS;
        const uint64_t x = describe_tile(stage + first * TOKENS * SWIZZLE_BYTES);
        Slice w[SLICES];
        float products[1 + AHEAD][CHUNK / 2];

        w[0] = load(a, stage, first, in_group);
#pragma unroll
        for (int next = 0; next < COUNT + AHEAD; next++) {
            const int chunk = next - AHEAD;

            if (next < COUNT) {
                if (next % CHUNKS == 0)
                    pin(w[next / CHUNKS].codes);
                wgmma_begin();
#pragma unroll
                for (int step = 0; step < 4; step++)
                    wgmma_fp8(products[next % (1 + AHEAD)], w[next / CHUNKS].codes + 4 * step,
                              x + next * CHUNK * SWIZZLE_BYTES / 16 + 2 * step, step > 0);
                wgmma_commit();
            }
            if (chunk >= 0 && next < COUNT)
                wgmma_wait<AHEAD>();
            else if (chunk >= 0)
                wgmma_wait<0>();
            if (next % CHUNKS == 0 && next / CHUNKS + 1 < SLICES)
                w[next / CHUNKS + 1] = load(a, stage, first + next / CHUNKS + 1, in_group);
            if (chunk >= 0)
                add_scaled(products[chunk % (1 + AHEAD)], w[chunk / CHUNKS].scales,
                           sums + chunk % CHUNKS * CHUNK / 2);
        }
    }

    static __device__ __forceinline__ void add_scaled(float (&products)[CHUNK / 2], float2 scales,
                                                      float *sums)
    {
        pin(products);
#pragma unroll
        for (int i = 0; i < CHUNK / 2; i++) {
            sums[i] = fmaf(products[i], i % 4 < 2 ? scales.x : scales.y, sums[i]);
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
    return run_strips<Fp8Product<16, 4, 4>, Fp8Product<32, 4, 4>, Fp8Product<64, 3, 2>,
                      Fp8Product<128, 3, 1>, Fp8Product<256, 2, 1>>(d, p, w, round_to_fp8(d, p, w));
}

} // namespace lks
