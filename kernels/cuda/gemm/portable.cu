/* The GEMM of dense weights on mma.sync, for any shape. It streams weights for few rows, and is the
 * reference that the other implementations must equal. See pipeline.cuh for the launch. */
#include "kernels/cuda/gemm/pipeline.cuh"

namespace lks
{
namespace
{

template <class R>
class Dense : public RowLoader<R, R::W_ROWS>
{
    using Tile = SwizzledTile<R::W_ROWS, R::STAGE_K>;

  public:
    using Ring = R;
    struct Args {
        Gemm p;
    };
    static constexpr int STAGE_BYTES = Tile::BYTES;

    __device__ __forceinline__ Dense(const Args &a, int first_row, int end_row)
        : RowLoader<R, R::W_ROWS>(a.p.w, a.p.k, first_row, end_row - first_row)
    {
    }

    __device__ __forceinline__ int stage_k() const
    {
        return R::STAGE_K;
    }

    template <class T>
    __device__ __forceinline__ void multiply(uint32_t from, typename R::Tokens x, Columns columns,
                                             typename R::Sums &sums) const
    {
        const auto step = [&](int k) {
            uint32_t a[R::STRIPS][4];

#pragma unroll
            for (int strip = 0; strip < R::STRIPS; strip++)
                load_matrices(a[strip],
                              Tile{from}.down(strip * TILE_ROWS + threadIdx.x / 32 % 4 * 16, k));
            R::template multiply<T>(a, x, k, sums);
        };

        if (columns.count == R::STAGE_K) {
#pragma unroll
            for (int k = 0; k < R::STAGE_K; k += 16)
                step(k);
        } else {
#pragma unroll 1
            for (int k = 0; k < columns.count; k += 16)
                step(k);
        }
    }
};

/* A GEMM with too few blocks to fill the GPU, as QKV's often has, keeps memory busy only if each
 * block has much in flight. */
template <class Usual, class Deep>
unsigned launch(Device &d, const Gemm &p, int most_leaves)
{
    static_assert(SHARES_SM<Dense<Usual>> && !SHARES_SM<Dense<Deep>>);
    static_assert(RING_BYTES<Dense<Deep>> <= 163 << 10, "an A100 could not use it");
    const int least_blocks = 3 * d.multiprocessors / 2;

    if (most_blocks<Deep>(p) <= d.multiprocessors && RING_BYTES<Dense<Deep>> <= d.max_shared)
        return launch_mma_gemm<Dense<Deep>>(d, {p}, most_leaves, least_blocks);
    return launch_mma_gemm<Dense<Usual>>(d, {p}, most_leaves, least_blocks);
}

} // namespace

/* The rings are the best of a search over Llama-3.1-8B's four GEMMs on an H200. */
unsigned gemm_portable(Device &d, Gemm p, int most_leaves)
{
    if (p.most_tokens() <= 16)
        return launch<Ring<1, 16, 128, 4>, Ring<1, 16, 256, 4>>(d, p, most_leaves);
    if (p.most_tokens() <= 32)
        return launch<Ring<1, 32, 128, 4, 1, 1>, Ring<1, 32, 256, 3, 1, 2>>(d, p, most_leaves);
    return launch<Ring<2, 64, 128, 2, 1, 1>, Ring<1, 64, 128, 5, 2, 2>>(d, p, most_leaves);
}

} // namespace lks
