/* The GEMM on mma.sync, for any kind of weights. See gemm.cuh for the maths and the order.
 *
 * Launch: a block for each (STRIPS x 64 weight rows, TOKENS tokens, subtree); in a grouped GEMM,
 *         for each tile that there could be. Its operands arrive through a ring of cp.async stages,
 *         which runs on from leaf to leaf. Under PDL the ring fills with weights while the kernels
 *         that compute x still run.
 *
 * A kind of weights is a class with these members:
 *     Ring, Args, STAGE_BYTES          Args has the Gemm as `p`
 *     (args, first weight row, end)    its constructor; in a stack, the expert ends at `end`
 *     stage_k()                        the columns in a stage, at most Ring::STAGE_K
 *     load(to, columns)                starts to copy a stage
 *     multiply<T>(from, x, columns, sums) */
#pragma once

#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/tile.cuh"

namespace lks
{

/* A quad of warps takes all the weight rows and an equal part of the tokens. Each warp has a strip
 * of 16 rows in every 64, so more strips share each load of x among more mma.
 *
 * A warp multiplies nothing while it issues cp.async, which for many tokens takes about as long. So
 * further quads may do all of the copying. Without any, the others do both. */
template <int STRIPS_, int TOKENS_, int STAGE_K_, int STAGES_, int QUADS_ = 1,
          int LOADING_QUADS = 0>
struct Ring {
    static constexpr int STRIPS = STRIPS_, TOKENS = TOKENS_, STAGE_K = STAGE_K_, STAGES = STAGES_;
    static constexpr int QUAD_TOKENS = TOKENS / QUADS_, W_ROWS = STRIPS * TILE_ROWS;

    /* The first threads sum, and the last ones load. */
    static constexpr bool SPECIALISED = LOADING_QUADS > 0;
    static constexpr int THREADS = 128 * (QUADS_ + LOADING_QUADS), SUMMERS = 128 * QUADS_;
    static constexpr int LOADERS = SPECIALISED ? 128 * LOADING_QUADS : THREADS;
    static constexpr int STAGE_BARRIER = QUADS_ + 1, SUMMERS_BARRIER = QUADS_ + 2;

    using Tokens = SwizzledTile<TOKENS, STAGE_K>;
    using Sums = float[STRIPS][QUAD_TOKENS / 2];

    /* The first of the block's tokens that this warp multiplies. */
    static __device__ __forceinline__ int quad_start()
    {
        return QUADS_ > 1 ? threadIdx.x / 128 * QUAD_TOKENS : 0;
    }

    /* sums += a·x, over the 16 columns of a stage from `k` on. */
    template <class T>
    static __device__ __forceinline__ void multiply(const uint32_t (&a)[STRIPS][4], Tokens x, int k,
                                                    Sums &sums)
    {
        constexpr int STEP = QUAD_TOKENS == 8 ? 8 : 16;

#pragma unroll
        for (int t = 0; t < QUAD_TOKENS; t += STEP) {
            uint32_t b[STEP / 4];

            load_matrices(b, x.across(quad_start() + t, k));
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++)
#pragma unroll
                for (int i = 0; i < STEP / 4; i += 2)
                    mma<T>(sums[strip] + t / 2 + 2 * i, a[strip], b[i], b[i + 1]);
        }
    }
};

struct Columns {
    int first, count;
};

/* Copies a block's rows of a row-major matrix into a tile. */
template <class R, int ROWS>
class RowLoader
{
  public:
    __device__ __forceinline__ RowLoader(const void *matrix, int k, int first_row, int rows)
        : k(k), rows(min(rows, ROWS)),
          mine(&half8(matrix, int64_t(first_row + row()) * k) + chunk())
    {
    }

    /* Rows past the matrix stay stale, and reach only sums that are never stored. */
    __device__ __forceinline__ void load(uint32_t to, Columns columns) const
    {
        const SwizzledTile<ROWS, R::STAGE_K> tile = {to};

        if (8 * chunk() >= columns.count)
            return;
#pragma unroll
        for (int r = 0; r < ROWS; r += R::LOADERS / CHUNKS)
            if (r + row() < rows)
                copy_async(tile.at(r + row(), chunk()), mine + (int64_t(r) * k + columns.first) / 8,
                           true);
    }

  private:
    static constexpr int CHUNKS = R::STAGE_K / 8;

    static __device__ __forceinline__ int row()
    {
        return (threadIdx.x - (R::THREADS - R::LOADERS)) / CHUNKS;
    }

    static __device__ __forceinline__ int chunk()
    {
        return threadIdx.x % CHUNKS;
    }

    const int k, rows;
    const uint4 *const mine;
};

/* A stage holds the tokens, and then the weights. */
template <class W>
constexpr int STAGE_BYTES = W::Ring::Tokens::BYTES + W::STAGE_BYTES;
template <class W>
constexpr int RING_BYTES = W::Ring::STAGES *STAGE_BYTES<W>;

/* If the next kernel's blocks fit beside this one's, they may start at once. If not, they wait for
 * the last load, or they would all crowd onto the few multiprocessors that are free. The smallest
 * cards also have just this much. */
template <class W>
constexpr bool SHARES_SM = RING_BYTES<W> <= 99 << 10;

/* Walks a block's columns and the ring together. No stage crosses a leaf. */
template <class W>
class Cursor
{
  public:
    __device__ __forceinline__ Cursor(const Gemm &p, uint32_t ring, int step, int leaf, int end)
        : p(p), ring(ring), step(step), end(end), leaf(leaf), k(p.bounds[leaf])
    {
        skip_finished_leaves();
    }

    __device__ __forceinline__ bool done() const
    {
        return leaf == end;
    }

    __device__ __forceinline__ bool is_in(int other) const
    {
        return leaf == other;
    }

    __device__ __forceinline__ Columns columns() const
    {
        return {k, min(step, p.bounds[leaf + 1] - k)};
    }

    __device__ __forceinline__ uint32_t tokens() const
    {
        return ring + stage * STAGE_BYTES<W>;
    }

    __device__ __forceinline__ uint32_t weights() const
    {
        return tokens() + W::Ring::Tokens::BYTES;
    }

    __device__ __forceinline__ void advance()
    {
        stage = stage + 1 == W::Ring::STAGES ? 0 : stage + 1;
        k += step;
        skip_finished_leaves();
    }

  private:
    __device__ __forceinline__ void skip_finished_leaves()
    {
        while (leaf < end && k >= p.bounds[leaf + 1])
            k = p.bounds[++leaf];
    }

    const Gemm &p;
    const uint32_t ring;
    const int step, end;
    int leaf, k, stage = 0;
};

template <class W, class R = typename W::Ring>
struct Pipeline {
    const W &w;
    const RowLoader<R, R::TOKENS> x;
    Cursor<W> loading, summing;

    __device__ __forceinline__ void start()
    {
        Cursor<W> early = loading;

        if constexpr (SHARES_SM<W>)
            pdl_launch_dependents();
#pragma unroll 1
        for (int i = 0; i < R::STAGES - 1 && !early.done(); i++, early.advance())
            w.load(early.weights(), early.columns());
        pdl_wait();
#pragma unroll 1
        for (int i = 0; i < R::STAGES - 1; i++) {
            if (!loading.done()) {
                x.load(loading.tokens(), loading.columns());
                loading.advance();
            }
            commit_copies();
        }
    }

    template <class T>
    __device__ __forceinline__ void sum_leaf(int leaf, typename R::Sums &sums)
    {
#pragma unroll 1
        for (; summing.is_in(leaf); summing.advance()) {
            if constexpr (R::SPECIALISED)
                sync_named(R::STAGE_BARRIER, R::THREADS);
            else
                turn_ring();
            w.template multiply<T>(summing.weights(), {summing.tokens()}, summing.columns(), sums);
        }
    }

    /* All the work of a thread that does not sum. */
    __device__ __forceinline__ void only_load()
    {
        start();
#pragma unroll 1
        for (; !summing.done(); summing.advance())
            turn_ring();
    }

  private:
    /* Hands over the next stage to sum, and loads into the one that was summed last. */
    __device__ __forceinline__ void turn_ring()
    {
        wait_for_copies<R::STAGES - 2>();
        sync_named(R::STAGE_BARRIER, R::THREADS);
        if (!loading.done()) {
            w.load(loading.weights(), loading.columns());
            x.load(loading.tokens(), loading.columns());
            loading.advance();
        }
        commit_copies();
        if (!SHARES_SM<W> && loading.done())
            pdl_launch_dependents();
    }
};

/* The block's tokens, which may be none, and its weight rows. */
template <class R>
__device__ __forceinline__ TileCoord place_block(const Gemm &p)
{
    if (!p.grouped()) {
        const int token = blockIdx.x * R::TOKENS;

        return {p.subtree[blockIdx.z], int(blockIdx.y) * R::W_ROWS, token,
                min(R::TOKENS, p.rows - token)};
    }
    p.grouping.wait_for_list();

    const int column_tiles = LKS_CEIL_DIV(p.n, R::W_ROWS), index = blockIdx.x / column_tiles;
    const ExpertTile tile = p.grouping.tile(index);

    return {0, int(blockIdx.x) % column_tiles * R::W_ROWS, tile.first,
            index < p.grouping.count() ? tile.count : 0, tile.expert * p.n};
}

/* Unless it is told how few blocks fit, ptxas saves registers, and small tiles lose a fifth. */
template <class T, class W>
__global__ void __launch_bounds__(W::Ring::THREADS, SHARES_SM<W> ? 2 : 1)
    mma_gemm(const __grid_constant__ typename W::Args args)
{
    using R = typename W::Ring;
    extern __shared__ __align__(128) char memory[];
    const Gemm &p = args.p;
    const TileCoord at = place_block<R>(p);
    const int first = at.leaf, end = p.subtree[blockIdx.z + 1];
    const auto coord = [&](int strip) {
        return TileCoord{first, at.column + strip * TILE_ROWS, at.token + R::quad_start(),
                         min(at.tokens - R::quad_start(), R::QUAD_TOKENS), at.stack_row};
    };

    if (at.tokens == 0)
        return pdl_wait(); /* Every block may be idle. */

    const int quad = threadIdx.x / 128;
    const W w(args, at.stack_row + at.column, at.stack_row + p.n);
    const Cursor<W> cursor(p, shared_address(memory), w.stage_k(), first, end);
    Pipeline<W> pipeline = {w, {p.x, p.k, at.token, at.tokens}, cursor, cursor};
    Tree<T, R::QUAD_TOKENS> trees[R::STRIPS] = {};
    typename Tree<T, R::QUAD_TOKENS>::Waiting waiting[R::STRIPS];

    if constexpr (R::SPECIALISED) {
        if (threadIdx.x >= R::SUMMERS)
            return pipeline.only_load();
        pdl_wait();
    } else {
        pipeline.start();
    }
    for (int leaf = first; leaf < end; leaf++) {
        typename R::Sums sums = {};

        pipeline.template sum_leaf<T>(leaf, sums);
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
    sync_named(R::SUMMERS_BARRIER, R::SUMMERS); /* The ring's memory now stages the results. */
#pragma unroll
    for (int strip = 0; strip < R::STRIPS; strip++)
        store_tile<T, R::QUAD_TOKENS>(p, coord(strip), trees[strip].top,
                                      memory + quad * STAGED_BYTES<R::QUAD_TOKENS>, 1 + quad);
}

/* If every leaf had its own. */
template <class R>
int most_blocks(const Gemm &p)
{
    const int token_tiles = p.grouped() ? p.grouping.most_tiles : LKS_CEIL_DIV(p.rows, R::TOKENS);

    return token_tiles * LKS_CEIL_DIV(p.n, R::W_ROWS) * p.n_leaves;
}

/* Joins at most `most_leaves` in a block, and returns the mask of the subtrees. */
template <class W>
unsigned launch_mma_gemm(Device &d, typename W::Args args, int most_leaves, int least_blocks)
{
    using R = typename W::Ring;
    Gemm &p = args.p;

    /* Leaves are the only way to cut k, so spread them until the GPU is full. */
    while (most_leaves > 1 && most_blocks<R>(p) < least_blocks * most_leaves)
        most_leaves /= 2;

    const unsigned mask = p.join(most_leaves);
    const dim3 blocks = p.grouped() ? dim3(most_blocks<R>(p))
                                    : dim3(LKS_CEIL_DIV(p.rows, R::TOKENS),
                                           LKS_CEIL_DIV(p.n, R::W_ROWS), p.n_subtrees);

    d.launch("a GEMM", {blocks, R::THREADS, RING_BYTES<W>}, LKS_FOR_DTYPE(p.dtype, mma_gemm<T, W>),
             args);
    return mask;
}

} // namespace lks
