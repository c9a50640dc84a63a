/* The Hopper GEMM of quantised weights and 16-bit activations. Each warp decodes its strip in
 * registers, so the sums are those of the dense GEMM.
 *
 * No wgmma is in flight across a branch. ptxas would then either run them all one by one, or reuse
 * their A registers too early. */
#include "kernels/cuda/gemm/dequantise.cuh"
#include "kernels/cuda/gemm/strips.cuh"

namespace lks
{
namespace
{

constexpr int MX_GROUP = 32;

/* Whether each stage of the leaf has four whole groups of MXFP4. At the matrix's end, the TMA's
 * zeros fill the last one. */
__device__ __forceinline__ bool has_mx_stages(const lks_matrix &w, StripLeaf leaf)
{
    return w.group == MX_GROUP && (w.phase + leaf.k) % MX_GROUP == 0 && w.k >= STRIP_STAGE_K &&
           (leaf.columns % STRIP_STAGE_K == 0 || leaf.k + leaf.columns == w.k);
}

template <int TOKENS_, int MOST_GROUPS_>
class DecodedProduct
{
  public:
    static constexpr int TOKENS = TOKENS_, MOST_GROUPS = MOST_GROUPS_;
    static constexpr bool FP8 = false;

    /* The leaf's columns are a multiple of 64. */
    template <class T>
    static __device__ __forceinline__ void sum_leaf(const StripArgs &a, StripRing &ring,
                                                    StripLeaf leaf, float (&sums)[TOKENS / 2])
    {
        const bool group_a_stage =
            (a.w.group | (a.w.phase + leaf.k) | leaf.columns) % STRIP_STAGE_K == 0;

        with_decoder<T>(a.w, [&](auto *decoder) {
            using D = std::remove_pointer_t<decltype(decoder)>;

            /* The commonest case by far, and so cheap that reading the scales would show. */
            if constexpr (std::is_same_v<D, Decoder<T, LKS_MATRIX_UINT4, true>>)
                if (group_a_stage)
                    return sum_with<T, D, STRIP_STAGE_K>(a, ring, leaf, sums);
            if constexpr (D::MX && is_bf16<T>)
                if (has_mx_stages(a.w, leaf))
                    return sum_with<T, D, STRIP_STAGE_K>(a, ring, leaf, sums);
            sum_with<T, D, TILE_K>(a, ring, leaf, sums);
        });
    }

  private:
    /* So many columns of a stage from `first` on. A whole stage is of one group, or in MXFP4 of
     * four. */
    template <class T, class D, int COLUMNS>
    static __device__ __forceinline__ void multiply(const StripArgs &a, uint32_t stage, int first,
                                                    int in_group, float (&sums)[TOKENS / 2])
    {
        constexpr int STEPS = COLUMNS / 16, PANEL_BYTES = TOKENS * SWIZZLE_BYTES;
        /* The columns that share one read of the scales. */
        constexpr int RUN = COLUMNS < STRIP_STAGE_K ? 16 : D::MX ? MX_GROUP : COLUMNS;
        const unsigned strip = threadIdx.x / 32, lane = threadIdx.x % 32;
        const auto *from = in_shared<typename D::Codes>(
            stage + a.codes_at + (strip * STRIP_STAGE_K + first) * 2 * D::BITS);
        const char *scales = in_shared<char>(stage + a.scales_at + strip * a.strip_scales);
        const uint64_t x = describe_tile(stage + first / TILE_K * PANEL_BYTES);
        typename D::Codes codes[STEPS];
        D decoders[COLUMNS / RUN];

#pragma unroll
        for (int i = 0; i < LKS_COUNT(decoders); i++) {
            const int group = COLUMNS == STRIP_STAGE_K ? i : (in_group + RUN * i) >> a.group_shift;

            decoders[i] = D(scales + group * D::GROUP_BYTES, lane / 4);
        }
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            codes[step] = from[32 * step + lane];

            /* Two steps are decoded while the two before them are multiplied. */
#pragma unroll
        for (int step = 0; step < STEPS; step += 2) {
            uint32_t w[8];

#pragma unroll
            for (int i = 0; i < 8; i++)
                w[i] =
                    decoders[(step + i / 4) * 16 / RUN].pair(codes[step + i / 4], i % 4 / 2, i % 2);
            pin(w);
            wgmma_begin();
#pragma unroll
            for (int i = step; i < step + 2; i++)
                wgmma<T, false>(sums, w + i % 2 * 4, x + i / 4 * PANEL_BYTES / 16 + i % 4 * 2,
                                true);
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin(sums);
    }

    template <class T, class D, int COLUMNS>
    static __device__ __forceinline__ void sum_with(const StripArgs &a, StripRing &ring,
                                                    StripLeaf leaf, float (&sums)[TOKENS / 2])
    {
        pin(sums);
#pragma unroll 1
        for (int k = 0; k < leaf.columns; k += STRIP_STAGE_K, ring.advance()) {
            const int in_group = (a.w.phase + leaf.k + k) & (a.w.group - 1);
            int first = 0;

            ring.wait_until_full();
#pragma unroll 1
            do
                multiply<T, D, COLUMNS>(a, ring.stage(), first, in_group + first, sums);
            while ((first += COLUMNS) < STRIP_STAGE_K && k + first < leaf.columns);
            ring.release();
        }
    }
};

} // namespace

unsigned gemm_hopper_quantised(Device &d, const Gemm &p, const lks_matrix &w)
{
    StripInput input = {p.x, p.rows, p.k, nullptr, {}};

    for (int i = 0; i < p.n_leaves; i++)
        input.leaves[i] = {p.bounds[i], p.bounds[i + 1] - p.bounds[i], p.bounds[i]};
    return run_strips<DecodedProduct<8, 4>, DecodedProduct<16, 4>, DecodedProduct<32, 4>,
                      DecodedProduct<64, 4>, DecodedProduct<128, 3>, DecodedProduct<256, 2>>(
        d, p, w, input);
}

} // namespace lks
