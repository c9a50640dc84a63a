/* The GEMM of quantised weights. Each warp decodes its own strips straight into mma.sync's A
 * operand, so the sums are those of the dense GEMM. See pipeline.cuh for the launch. */
#include "kernels/cuda/gemm/dequantise.cuh"
#include "kernels/cuda/gemm/pipeline.cuh"

namespace lks
{
namespace
{

constexpr int RUN = 64; /* columns that share one read of the scales, where groups allow */

template <class R>
class Quantised
{
    static_assert(R::THREADS == 128, "a second quad would decode the same weights");

    /* A stage has this for each strip: its codes, and then the scales of the groups that they
     * touch. It takes STAGE_K columns of 4 bits in groups of 128. */
    static constexpr int SLOT_BYTES = 8 * R::STAGE_K + 256;

  public:
    using Ring = R;
    static constexpr int STAGE_BYTES = 4 * R::STRIPS * SLOT_BYTES;

    struct Args {
        Gemm p;
        lks_matrix w;
        int column_bytes, group_bytes, group_shift; /* for a strip */
        int stage_k = R::STAGE_K;                   /* as many columns as fit a slot */
        bool has_runs;                              /* no group starts inside a run */

        Args(const Gemm &p, const lks_matrix &w)
            : p(p), w(w), column_bytes(LKS_STRIP_ROWS * lks_traits_of(w.format).bits / 8),
              group_bytes(lks_group_bytes(w.format)), group_shift(__builtin_ctz(w.group)),
              has_runs(w.group % RUN == 0 && w.phase % RUN == 0)
        {
            const auto most_groups = [&] { return LKS_CEIL_DIV(stage_k - 16, w.group) + 1; };

            while (stage_k * column_bytes + most_groups() * group_bytes > SLOT_BYTES)
                stage_k /= 2;
            for (int i = 0; i < p.n_leaves; i++)
                has_runs &= p.bounds[i] % RUN == 0;
        }
    };

    __device__ __forceinline__ Quantised(const Args &a, int first_row, int end_row)
        : a(a), first_strip(first_row / LKS_STRIP_ROWS + threadIdx.x / 32), end_row(end_row),
          code_pitch(lks_strip_code_bytes(&a.w)), scale_pitch(lks_strip_scale_bytes(&a.w))
    {
    }

    __device__ __forceinline__ int stage_k() const
    {
        return a.stage_k;
    }

    __device__ __forceinline__ void load(uint32_t to, Columns columns) const
    {
        const int group = group_of(columns.first);
        const int groups = group_of(columns.first + columns.count - 1) - group + 1;

#pragma unroll
        for (int i = 0; i < R::STRIPS; i++) {
            const int64_t strip = first_strip + 4 * i;

            if (strip * LKS_STRIP_ROWS >= end_row)
                return;
            copy<8 * R::STAGE_K>(slot(to, i), a.w.data,
                                 strip * code_pitch + columns.first * a.column_bytes,
                                 columns.count * a.column_bytes);
            copy<SLOT_BYTES / 2>(slot(to, i) + a.stage_k * a.column_bytes, a.w.scales,
                                 strip * scale_pitch + group * a.group_bytes,
                                 groups * a.group_bytes);
        }
    }

    template <class T>
    __device__ __forceinline__ void multiply(uint32_t from, typename R::Tokens x, Columns columns,
                                             typename R::Sums &sums) const
    {
        const char *slots = static_cast<const char *>(__cvta_shared_to_generic(slot(from, 0)));
        const auto scales = [&](int k) {
            return slots + a.stage_k * a.column_bytes +
                   (group_of(columns.first + k) - group_of(columns.first)) * a.group_bytes;
        };

        with_decoder<T>(a.w, [&](auto *decoder) {
            using D = std::remove_pointer_t<decltype(decoder)>;
            int k = 0;

#pragma unroll 1
            for (; a.has_runs && k + RUN <= columns.count; k += RUN)
                multiply<T, D, RUN>(slots, scales(k), x, k, sums);
#pragma unroll 1
            for (; k < columns.count; k += 16)
                multiply<T, D, 16>(slots, scales(k), x, k, sums);
        });
    }

  private:
    __device__ __forceinline__ int group_of(int column) const
    {
        return (a.w.phase + column) >> a.group_shift;
    }

    /* Of this warp's strip i. */
    static __device__ __forceinline__ uint32_t slot(uint32_t stage, int i)
    {
        return stage + (4 * i + threadIdx.x / 32) * SLOT_BYTES;
    }

    /* By one warp. */
    template <int MOST_BYTES>
    static __device__ __forceinline__ void copy(uint32_t to, const void *array, int64_t offset,
                                                int bytes)
    {
        const int mine = threadIdx.x % 32 * 16;

#pragma unroll
        for (int at = 0; at < MOST_BYTES; at += 32 * 16)
            if (mine + at < bytes)
                copy_async(to + mine + at, static_cast<const char *>(array) + offset + mine + at,
                           true);
    }

    /* The COLUMNS of a stage from `k` on, which are of one group. */
    template <class T, class D, int COLUMNS>
    static __device__ __forceinline__ void multiply(const char *slots, const char *scales,
                                                    typename R::Tokens x, int k,
                                                    typename R::Sums &sums)
    {
        const unsigned lane = threadIdx.x % 32, column = k;
        uint32_t w[COLUMNS / 16][R::STRIPS][4];

#pragma unroll
        for (int i = 0; i < R::STRIPS; i++) {
            const D decoder(scales + 4 * i * SLOT_BYTES, lane / 4);
            const auto *codes = reinterpret_cast<const typename D::Codes *>(
                slots + 4 * i * SLOT_BYTES + column * 2 * D::BITS);

#pragma unroll
            for (int step = 0; step < COLUMNS / 16; step++)
#pragma unroll
                for (int r = 0; r < 4; r++)
                    w[step][i][r] = decoder.pair(codes[32 * step + lane], r / 2, r % 2);
        }
#pragma unroll
        for (int step = 0; step < COLUMNS / 16; step++)
            R::template multiply<T>(w[step], x.panel(column),
                                    column % 64 / COLUMNS * COLUMNS + 16 * step, sums);
    }

    const Args &a;
    const int first_strip, end_row, code_pitch, scale_pitch;
};

template <class R>
unsigned launch(Device &d, const Gemm &p, const lks_matrix &w)
{
    static_assert(SHARES_SM<Quantised<R>>);
    return launch_mma_gemm<Quantised<R>>(d, {p, w}, LKS_LEAVES, 3 * d.multiprocessors);
}

} // namespace

/* The rings come from a search over Llama-3.1-8B's four GEMMs in 4 bits, on an H100. */
unsigned gemm_quantised(Device &d, const Gemm &p, const lks_matrix &w)
{
    if (p.most_tokens() <= 8)
        return launch<Ring<1, 8, 256, 4>>(d, p, w);
    if (p.most_tokens() <= 16)
        return launch<Ring<1, 16, 256, 3>>(d, p, w);
    if (p.grouping.tokens <= 32 && most_blocks<Ring<2, 64, 128, 3>>(p) < d.multiprocessors)
        return launch<Ring<1, 32, 256, 3>>(d, p, w);
    if (p.most_tokens() <= 32)
        return launch<Ring<1, 32, 128, 4>>(d, p, w);
    return launch<Ring<2, 64, 128, 3>>(d, p, w);
}

} // namespace lks
