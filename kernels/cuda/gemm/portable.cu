/* The GEMM on mma.sync, for any shape. It streams weights for few rows, and is the reference that
 * the other implementations must equal. See gemm.cuh for the maths and the order.
 *
 * Launch: a block for each (STRIPS x 64 weight rows, TOKENS tokens, subtree). Its
 *         operands arrive through a ring of cp.async stages, which runs on from leaf to leaf. Under
 *         PDL the ring fills with weights while the kernels that compute x still run. */
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/tile.cuh"

namespace lks
{
namespace
{

/* A quad of warps takes all the weight rows and an equal part of the tokens. Each warp has 16 rows
 * of every strip, so more strips share each load of x among more mma. */
template <int STRIPS_, int TOKENS_, int STAGE_K_, int STAGES_, int QUADS_ = 1>
struct Ring {
    static constexpr int STRIPS = STRIPS_, TOKENS = TOKENS_, STAGE_K = STAGE_K_, STAGES = STAGES_;
    static constexpr int THREADS = 128 * QUADS_, QUAD_TOKENS = TOKENS / QUADS_;
    static constexpr int W_ROWS = STRIPS * TILE_ROWS;
    using Stage = SwizzledTile<W_ROWS + TOKENS, STAGE_K>; /* the weights, and then the tokens */
    static constexpr int BYTES = STAGES * Stage::BYTES;

    /* If the next kernel's blocks fit beside this one's, they may start at once. If not, they wait
     * for the last load, or they would all crowd onto the few multiprocessors that are free. */
    static constexpr bool SHARES_SM = BYTES <= 99 << 10;

    uint32_t start;
    int index = 0;

    /* The first of the block's tokens that this warp multiplies. */
    static __device__ __forceinline__ int quad_start()
    {
        return QUADS_ > 1 ? threadIdx.x / 128 * QUAD_TOKENS : 0;
    }

    /* The next stage in turn. */
    __device__ __forceinline__ Stage take()
    {
        const Stage stage = {start + index * Stage::BYTES};

        index = index + 1 == STAGES ? 0 : index + 1;
        return stage;
    }
};

/* Copies a block's rows of w or of x into the ring, stage after stage. No stage crosses a leaf. */
template <class R, int TO_ROW, int ROWS>
class Loader
{
  public:
    __device__ __forceinline__ Loader(const Gemm &p, R ring, const void *matrix, int first_row,
                                      int rows, int first_leaf, int end_leaf)
        : p(p), ring(ring), rows(rows), end_leaf(end_leaf), leaf(first_leaf),
          k(p.bounds[first_leaf]), mine(&half8(matrix, int64_t(first_row + row()) * p.k) + chunk())
    {
        skip_finished_leaves();
    }

    __device__ __forceinline__ bool done() const
    {
        return leaf == end_leaf;
    }

    /* Rows past the matrix stay stale, and reach only sums that are never stored. */
    __device__ __forceinline__ void load_next()
    {
        if (done())
            return;

        const auto stage = ring.take();
        if (k + 8 * chunk() < p.bounds[leaf + 1]) {
#pragma unroll
            for (int r = 0; r < ROWS; r += ROWS_AT_ONCE)
                if (r + row() < min(rows, ROWS))
                    copy_async(stage.at(TO_ROW + r + row(), chunk()),
                               mine + (int64_t(r) * p.k + k) / 8, true);
        }
        k += R::STAGE_K;
        skip_finished_leaves();
    }

  private:
    static constexpr int CHUNKS = R::STAGE_K / 8, ROWS_AT_ONCE = R::THREADS / CHUNKS;

    static __device__ __forceinline__ int row()
    {
        return threadIdx.x / CHUNKS;
    }

    static __device__ __forceinline__ int chunk()
    {
        return threadIdx.x % CHUNKS;
    }

    __device__ __forceinline__ void skip_finished_leaves()
    {
        while (leaf < end_leaf && k >= p.bounds[leaf + 1])
            k = p.bounds[++leaf];
    }

    const Gemm &p;
    R ring;
    const int rows, end_leaf;
    int leaf, k;
    const uint4 *const mine;
};

template <class R>
using Sums = float[R::STRIPS][R::QUAD_TOKENS / 2];

/* The 16 columns of a stage from `k` on. */
template <class T, class R>
__device__ __forceinline__ void multiply(typename R::Stage stage, int k, Sums<R> &sums)
{
    uint32_t a[R::STRIPS][4], b[4];

#pragma unroll
    for (int strip = 0; strip < R::STRIPS; strip++)
        load_matrices(a[strip], stage.down(strip * TILE_ROWS + threadIdx.x / 32 % 4 * 16, k));
#pragma unroll
    for (int t = 0; t < R::QUAD_TOKENS; t += 16) {
        load_matrices(b, stage.across(R::W_ROWS + R::quad_start() + t, k));
#pragma unroll
        for (int strip = 0; strip < R::STRIPS; strip++)
            mma_16x16<T>(sums[strip] + t / 2, a[strip], b);
    }
}

template <class R>
struct Pipeline {
    R ring;
    Loader<R, 0, R::W_ROWS> w;
    Loader<R, R::W_ROWS, R::TOKENS> x;

    __device__ __forceinline__ void start()
    {
        if constexpr (R::SHARES_SM)
            pdl_launch_dependents();
#pragma unroll 1
        for (int i = 0; i < R::STAGES - 1; i++)
            w.load_next();
        pdl_wait();
#pragma unroll 1
        for (int i = 0; i < R::STAGES - 1; i++) {
            x.load_next();
            commit_copies();
        }
    }

    /* Waits for the next stage, and starts to refill the one before it. */
    __device__ __forceinline__ typename R::Stage next()
    {
        wait_for_copies<R::STAGES - 2>();
        __syncthreads();
        w.load_next();
        x.load_next();
        commit_copies();
        if (!R::SHARES_SM && w.done())
            pdl_launch_dependents();
        return ring.take();
    }

    template <class T>
    __device__ __forceinline__ void sum_leaf(int width, Sums<R> &sums)
    {
#pragma unroll 1
        for (; width >= R::STAGE_K; width -= R::STAGE_K) {
            const auto stage = next();

#pragma unroll
            for (int k = 0; k < R::STAGE_K; k += 16)
                multiply<T, R>(stage, k, sums);
        }
        if (width > 0) {
            const auto stage = next();

#pragma unroll 1
            for (int k = 0; k < width; k += 16)
                multiply<T, R>(stage, k, sums);
        }
    }
};

template <class T, class R>
__global__ void __launch_bounds__(R::THREADS) portable_gemm(const __grid_constant__ Gemm p)
{
    extern __shared__ __align__(128) char memory[];
    const int first = p.subtree[blockIdx.z], end = p.subtree[blockIdx.z + 1];
    const int token = blockIdx.x * R::TOKENS, tokens = min(R::TOKENS, p.rows - token);
    const int column = blockIdx.y * R::W_ROWS;
    const auto coord = [&](int strip) {
        return TileCoord{first, column + strip * TILE_ROWS, token + R::quad_start(),
                         min(tokens - R::quad_start(), R::QUAD_TOKENS)};
    };
    const int quad = threadIdx.x / 128;
    const R ring = {shared_address(memory)};
    Pipeline<R> pipeline = {ring,
                            {p, ring, p.w, column, p.n - column, first, end},
                            {p, ring, p.x, token, tokens, first, end}};
    Tree<T, R::QUAD_TOKENS> trees[R::STRIPS] = {};
    typename Tree<T, R::QUAD_TOKENS>::Waiting waiting[R::STRIPS];

    pipeline.start();
    for (int leaf = first; leaf < end; leaf++) {
        Sums<R> sums = {};

        pipeline.template sum_leaf<T>(p.bounds[leaf + 1] - p.bounds[leaf], sums);
#pragma unroll
        for (int strip = 0; strip < R::STRIPS; strip++) {
            if (p.epilogue == LKS_EPILOGUE_F32)
                store_tile<R::QUAD_TOKENS>(p, coord(strip), sums[strip]);
            else
                trees[strip].add(sums[strip], leaf - first, end - first, waiting[strip]);
        }
    }
    if (p.epilogue == LKS_EPILOGUE_F32)
        return;
    __syncthreads(); /* The ring's memory now stages the results. */
#pragma unroll
    for (int strip = 0; strip < R::STRIPS; strip++)
        store_tile<T, R::QUAD_TOKENS>(p, coord(strip), trees[strip].top,
                                      memory + quad * STAGED_BYTES<R::QUAD_TOKENS>, 1 + quad);
}

template <class R>
unsigned launch(Device &d, Gemm &p, int most)
{
    dim3 blocks(LKS_CEIL_DIV(p.rows, R::TOKENS), LKS_CEIL_DIV(p.n, R::W_ROWS));

    /* Leaves are the only way to cut k, so spread them until the GPU is full. */
    while (most > 1 && 2 * int(blocks.x * blocks.y) * p.n_leaves < 3 * d.multiprocessors * most)
        most /= 2;
    const unsigned mask = p.join(most);
    blocks.z = p.n_subtrees;
    d.launch("a GEMM", {blocks, R::THREADS, R::BYTES}, LKS_FOR_DTYPE(p.dtype, portable_gemm<T, R>),
             p);
    return mask;
}

/* A GEMM with too few blocks to fill the GPU, as QKV's often has, keeps memory busy only if each
 * block has much in flight. The usual rings fit the 99 KB of the smallest cards. */
template <class Usual, class Deep>
unsigned launch_either(Device &d, Gemm &p, int most)
{
    static_assert(Usual::SHARES_SM && !Deep::SHARES_SM);
    const int blocks =
        LKS_CEIL_DIV(p.rows, Deep::TOKENS) * LKS_CEIL_DIV(p.n, Deep::W_ROWS) * p.n_leaves;

    return blocks <= d.multiprocessors && Deep::BYTES <= d.max_shared ? launch<Deep>(d, p, most)
                                                                      : launch<Usual>(d, p, most);
}

} // namespace

/* The rings are the best of a search over Llama-3.1-8B's four GEMMs on an H200. */
unsigned gemm_portable(Device &d, Gemm p, int most_leaves)
{
    if (p.rows <= 16)
        return launch_either<Ring<1, 16, 128, 4>, Ring<1, 16, 256, 4>>(d, p, most_leaves);
    if (p.rows <= 32)
        return launch_either<Ring<1, 32, 128, 4>, Ring<1, 32, 256, 3>>(d, p, most_leaves);
    return launch_either<Ring<2, 64, 128, 2, 2>, Ring<1, 64, 128, 5, 2>>(d, p, most_leaves);
}

} // namespace lks
