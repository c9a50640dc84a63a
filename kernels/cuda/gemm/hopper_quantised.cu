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

/* A lane's codes for four steps. To ldmatrix, a step of 4-bit codes is one matrix. */
__device__ __forceinline__ void load_codes(uint32_t *codes, uint32_t from)
{
    load_matrices(reinterpret_cast<uint32_t(&)[4]>(*codes), from + threadIdx.x % 32 * 16);
}

__device__ __forceinline__ void load_codes(uint2 *codes, uint32_t from)
{
#pragma unroll
    for (int i = 0; i < 4; i++)
        codes[i] = in_shared<uint2>(from)[32 * i + threadIdx.x % 32];
}

/* Whether SmallMxDecoder can take all of this warpgroup's part of the stage. */
__device__ __forceinline__ bool has_small_scales(const StripArgs &a, uint32_t stage)
{
    const int bytes = 4 * a.strip_scales;
    const uint32_t first = stage + a.scales_at + threadIdx.x / WARPGROUP * bytes;
    uint32_t all = 0;

#pragma unroll 1
    for (int i = 16 * (threadIdx.x % 32); i < bytes; i += 16 * 32) {
        const uint4 scales = *in_shared<uint4>(first + i);

        all |= scales.x | scales.y | scales.z | scales.w;
    }
    return !__any_sync(ALL_LANES, all & SmallMxDecoder::TOO_LARGE);
}

template <int TOKENS, int MOST_GROUPS, int MOST_DEPTH>
class DecodedProduct
{
  public:
    static constexpr StripTile TILE = {TOKENS, MOST_GROUPS, MOST_DEPTH};
    static constexpr bool FP8 = false;

    /* The leaf's columns are a multiple of 64. */
    template <class T>
    static __device__ __forceinline__ void sum_leaf(const StripArgs &a, Ring &ring, StripLeaf leaf,
                                                    int tokens, float (&sums)[TOKENS / 2])
    {
        with_decoder<T>(a.w, [&](auto *decoder) LKS_INLINE_LAMBDA {
            using D = std::remove_pointer_t<decltype(decoder)>;

            /* The commonest formats by far, and so cheap to decode that reading a scale at every
             * step would show. */
            constexpr bool PLAIN_INT4 = std::is_same_v<D, Decoder<T, LKS_MATRIX_UINT4, true>> ||
                                        std::is_same_v<D, SymmetricDecoder>;
            constexpr int RUN = PLAIN_INT4 ? SLICE_K : D::MX && is_bf16<T> ? MX_GROUP : 0;

            if constexpr (RUN == MX_GROUP && TOKENS >= Narrowing::LEAST &&
                          TOKENS <= Narrowing::MOST)
                sum_narrowest<T, D, RUN>(a, ring, leaf, uniform(tokens), sums);
            else
                sum_with<T, D, RUN>(a, ring, leaf, sums);
        });
    }

  private:
    static constexpr int DEEP_K = MOST_DEPTH * SLICE_K;

    /* So many columns of a stage from `first` on. Each RUN of them share a scale. `in_group` is
     * where the stage starts in its first group. */
    template <class T, class D, int COLUMNS, int RUN, int SUMS>
    static __device__ __forceinline__ void
    multiply(const StripArgs &a, uint32_t stage, unsigned first, int in_group, float (&sums)[SUMS])
    {
        constexpr int STEPS = LKS_MIN(COLUMNS, SLICE_K) / 16, PANEL_BYTES = TOKENS * SWIZZLE_BYTES;
        constexpr int SLICES = LKS_CEIL_DIV(COLUMNS, SLICE_K), RUNS = STEPS * 16 / RUN;
        const unsigned strip = threadIdx.x / 32, lane = threadIdx.x % 32;
        const char *scales = in_shared<char>(stage + a.scales_at + strip * a.strip_scales);
        const uint32_t from = stage + a.codes_at + first / SLICE_K * a.slice_codes +
                              (strip * SLICE_K + first % SLICE_K) * 2 * D::BITS;
        const uint64_t x = describe_tile(stage + first / TILE_K * PANEL_BYTES);
        typename D::Codes codes[SLICES * STEPS];
        D decoders[SLICES * RUNS];
        const auto load = [&](int slice) {
#pragma unroll
            for (int i = slice * RUNS; i < (slice + 1) * RUNS; i++) {
                const int group = RUN == MX_GROUP ? first / MX_GROUP + i
                                  : RUN == DEEP_K ? 0
                                                  : (in_group + first + RUN * i) >> a.group_shift;

                decoders[i] = D(scales + group * D::GROUP_BYTES, lane / 4);
            }
#pragma unroll
            for (int i = 0; i < STEPS; i += 4)
                load_codes(codes + slice * STEPS + i,
                           from + slice * a.slice_codes + i * 32 * sizeof *codes);
        };

        load(0);
        /* Two steps are decoded while those before them are multiplied. */
#pragma unroll
        for (int step = 0; step < SLICES * STEPS; step += 2) {
            uint32_t w[8];

            if (step % STEPS == STEPS / 2 && step / STEPS + 1 < SLICES)
                load(step / STEPS + 1);
            if (SLICES > 1 && step >= 6)
                wgmma_wait<2>(); /* frees their registers */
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
            if (SLICES > 1 || step + 2 == STEPS)
                wgmma_commit();
        }
        wgmma_wait<0>();
        pin(sums);
    }

    /* The whole slices among a stage's `columns`. Returns their columns. */
    template <class T, class D, int RUN, int SUMS>
    static __device__ __forceinline__ int multiply_slices(const StripArgs &a, uint32_t stage,
                                                          int columns, int in_group,
                                                          float (&sums)[SUMS])
    {
        int done = 0;

        if (columns == DEEP_K) {
            multiply<T, D, DEEP_K, RUN>(a, stage, 0, in_group, sums);
            return columns;
        }
#pragma unroll 1
        for (; MOST_DEPTH > 1 && done + SLICE_K <= columns; done += SLICE_K)
            multiply<T, D, SLICE_K, RUN>(a, stage, done, in_group, sums);
        return done;
    }

    template <class T, class D, int RUN, int SUMS>
    static __device__ __forceinline__ void sum_with(const StripArgs &a, Ring &ring, StripLeaf leaf,
                                                    float (&sums)[SUMS])
    {
        const int start = a.w.phase + leaf.k;
        const bool in_runs = RUN == MX_GROUP ? a.w.group == MX_GROUP && start % MX_GROUP == 0
                                             : (a.w.group | start) % SLICE_K == 0;

        pin(sums);
        each_strip_stage(a, ring, leaf, [&](int k, int columns) {
            const int in_group = (start + k) & (a.w.group - 1);
            int done = 0;

            ring.wait_until_full();
            if constexpr (RUN > 0) {
                using Small = std::conditional_t<RUN == MX_GROUP, SmallMxDecoder, D>;

                if (RUN == MX_GROUP && in_runs && has_small_scales(a, ring.stage()))
                    done = multiply_slices<T, Small, RUN>(a, ring.stage(), columns, in_group, sums);
                else if (in_runs)
                    done = multiply_slices<T, D, RUN>(a, ring.stage(), columns, in_group, sums);
            }
#pragma unroll 1
            for (; done < columns; done += TILE_K)
                multiply<T, D, TILE_K, 16>(a, ring.stage(), done, in_group, sums);
            __syncwarp();
            ring.release(ring.index());
        });
    }

    /* With the narrowest wgmma that has all the tokens. */
    template <class T, class D, int RUN, int SUMS>
    static __device__ __forceinline__ void
    sum_narrowest(const StripArgs &a, Ring &ring, StripLeaf leaf, int tokens, float (&sums)[SUMS])
    {
        constexpr int FEWER = SUMS - TOKENS / 2 / Narrowing::PARTS;

        if constexpr (FEWER > 0)
            if (tokens <= 2 * FEWER)
                return sum_narrowest<T, D, RUN>(a, ring, leaf, tokens,
                                                reinterpret_cast<float(&)[FEWER]>(sums));
        sum_with<T, D, RUN>(a, ring, leaf, sums);
    }
};

} // namespace

unsigned gemm_hopper_quantised(Device &d, const Gemm &p, const lks_matrix &w)
{
    StripInput input = {p.x, p.rows, p.k, nullptr, {}};

    for (int i = 0; i < p.n_leaves; i++)
        input.leaves[i] = {p.bounds[i], p.bounds[i + 1] - p.bounds[i], p.bounds[i]};
    return run_strips<DecodedProduct<8, 4, 4>, DecodedProduct<16, 4, 4>, DecodedProduct<32, 4, 4>,
                      DecodedProduct<64, 4, 2>, DecodedProduct<128, 3, 1>,
                      DecodedProduct<256, 2, 1>>(d, p, w, input);
}

} // namespace lks
