/* The GEMM on mma.sync, for any shape. It streams weights for few rows, and is the reference
 * that the other implementations must equal. See gemm.cuh for the maths and the order.
 *
 * Launch: a block of four warps for each (64 weight rows, TOKENS tokens, subtree). Tiles of 64 k
 *         arrive through a ring of cp.async stages. */
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/tile.cuh"

namespace lks
{
namespace
{

constexpr int THREADS = 128;

template <int TOKENS>
struct Ring {
    using Stage = SwizzledTile<TILE_ROWS + TOKENS, TILE_K>; /* the weights, and then the tokens */

    static constexpr int STAGES = TOKENS <= 16 ? 6 : 4;
    static constexpr int BYTES = STAGES * Stage::BYTES;

    uint32_t start;

    __device__ Stage stage(int tile) const
    {
        return {start + tile % STAGES * Stage::BYTES};
    }
};

/* Rows past the matrix, and columns from `end` on, become zeros. */
template <int TO_ROW, int ROWS, class Stage>
__device__ void load_rows(Stage to, const void *matrix, int first_row, int rows, int k, int column,
                          int end)
{
    const int chunk = threadIdx.x % 8;

#pragma unroll
    for (int r = threadIdx.x / 8; r < ROWS; r += THREADS / 8) {
        const bool valid = first_row + r < rows && column + 8 * chunk < end;
        const int64_t at = valid ? int64_t(first_row + r) * k + column + 8 * chunk : 0;

        copy_async(to.at(TO_ROW + r, chunk), &half8(matrix, at), valid);
    }
}

template <class T, int TOKENS>
__device__ void sum_leaf(const Gemm &p, TileCoord at, int leaf, Ring<TOKENS> ring,
                         float (&sums)[TOKENS / 2])
{
    using R = Ring<TOKENS>;
    const int begin = p.bounds[leaf], end = p.bounds[leaf + 1];
    const int tiles = LKS_CEIL_DIV(end - begin, TILE_K);
    const auto load = [&](int tile) {
        const auto stage = ring.stage(tile);
        const int column = begin + tile * TILE_K;

        if (tile < tiles) {
            load_rows<0, TILE_ROWS>(stage, p.w, at.column, p.n, p.k, column, end);
            load_rows<TILE_ROWS, TOKENS>(stage, p.x, at.token, p.rows, p.k, column, end);
        }
        commit_copies();
    };

    for (int tile = 0; tile < R::STAGES - 1; tile++)
        load(tile);
    for (int tile = 0; tile < tiles; tile++) {
        const auto stage = ring.stage(tile);

        wait_for_copies<R::STAGES - 2>();
        __syncthreads();
        load(tile + R::STAGES - 1);
#pragma unroll
        for (int k = 0; k < TILE_K; k += 16) {
            uint32_t a[4], b[4];

            if (begin + tile * TILE_K + k >= end)
                break;
            load_matrices(a, stage.down(threadIdx.x / 32 * 16, k));
#pragma unroll
            for (int t = 0; t < TOKENS; t += 16) {
                load_matrices(b, stage.across(TILE_ROWS + t, k));
                mma_16x16<T>(sums + t / 2, a, b);
            }
        }
    }
    __syncthreads();
}

template <class T, int TOKENS>
__global__ void __launch_bounds__(THREADS) portable_gemm(const __grid_constant__ Gemm p)
{
    extern __shared__ __align__(128) char ring[];
    const int first = p.subtree[blockIdx.z], count = p.subtree[blockIdx.z + 1] - first;
    const int token = blockIdx.x * TOKENS;
    const TileCoord at = {first, int(blockIdx.y) * TILE_ROWS, token, min(TOKENS, p.rows - token)};
    Tree<T, TOKENS> tree = {};
    typename Tree<T, TOKENS>::Waiting waiting;

    pdl_launch_dependents();
    pdl_wait();
    for (int i = 0; i < count; i++) {
        float sums[TOKENS / 2] = {};

        sum_leaf<T, TOKENS>(p, at, first + i, {shared_address(ring)}, sums);
        if (p.epilogue == LKS_EPILOGUE_F32)
            return store_tile<TOKENS>(p, at, sums);
        tree.add(sums, i, count, waiting);
    }
    store_tile<T, TOKENS>(p, at, tree.top, ring, 1);
}

template <int TOKENS>
unsigned launch(Device &d, Gemm &p, int most)
{
    dim3 blocks(LKS_CEIL_DIV(p.rows, TOKENS), LKS_CEIL_DIV(p.n, TILE_ROWS));

    /* Leaves are the only way to cut k, so spread them until the GPU is full. */
    while (most > 1 && int(blocks.x * blocks.y) * p.n_leaves < 2 * d.multiprocessors * most)
        most /= 2;
    const unsigned mask = p.join(most);
    blocks.z = p.n_subtrees;
    d.launch("a GEMM", {blocks, THREADS, Ring<TOKENS>::BYTES},
             LKS_FOR_DTYPE(p.dtype, portable_gemm<T, TOKENS>), p);
    return mask;
}

} // namespace

unsigned gemm_portable(Device &d, Gemm p, int most_leaves)
{
    return p.rows <= 16 ? launch<16>(d, p, most_leaves) : launch<64>(d, p, most_leaves);
}

} // namespace lks
