/* The GEMM on wgmma, from one token to a whole prefill. See gemm.cuh for the maths and the
 * order.
 *
 * Launch: persistent pairs of blocks take tasks in turn. A block's task is GROUPS x 64 weight rows,
 *         up to TOKENS tokens and one subtree. GROUPS warpgroups multiply what comes through the
 *         ring (ring.cuh). The two blocks take neighbouring weight rows.
 *
 * With few tokens the time goes to reading weights, and what matters is that the reading never
 * stops. So a block fills its ring with weights while the kernels that compute its input still run,
 * and lets the next kernel launch a little before its own last load. */
#include "kernels/cuda/gemm/ring.cuh"
#include "kernels/cuda/tensor_map.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace lks
{
namespace
{

constexpr int LEAD_K = 1024; /* what is left to load when the next kernel may launch */

/* Loading past a tensor's edge is slow, so the boxes of x cover exactly the tokens of a tile, and
 * those of a router no more rows than it has. The rest of the tile holds stale bytes, which reach
 * only sums that are never stored. */
struct Args {
    CUtensorMap w, x[PAIR];
    Gemm p;
    RingShape ring;
    int weight_rows;         /* in a box */
    int tokens, first_share; /* in a tile, and of those the first block's: a multiple of 8, or 0 */
    int token_tiles, column_tiles, tasks; /* of a pair */
};

/* A stage is DEPTH tiles of k, each with its weights and then its tokens. */
template <int GROUPS_, int TOKENS_, int DEPTH_>
struct Shape {
    static constexpr int GROUPS = GROUPS_, TOKENS = TOKENS_, DEPTH = DEPTH_;
    static constexpr int W_BYTES = GROUPS * TILE_ROWS * SWIZZLE_BYTES;
    static constexpr int TILE_BYTES = W_BYTES + TOKENS * SWIZZLE_BYTES;

    /* Wide tiles need the loaders' registers, and only a whole warpgroup can give them away. */
    static constexpr bool WIDE = TOKENS > 128;
    static constexpr int THREADS = GROUPS * WARPGROUP + (WIDE ? WARPGROUP : 64);
};

template <class S>
__device__ __forceinline__ TaskWalk<Args> walk_tasks(const Args &a)
{
    return {a, a.p.rows, S::GROUPS * TILE_ROWS};
}

template <int TILES>
struct Count {
    __device__ constexpr operator int() const
    {
        return TILES;
    }
};

/* Calls f(k, count) for the stages of [k, end): DEPTH tiles each, then the rest one by one. */
template <int DEPTH, class F>
__device__ __forceinline__ void each_stage(int k, int end, F f)
{
#pragma unroll 1
    for (; DEPTH > 1 && k + DEPTH * TILE_K <= end; k += DEPTH * TILE_K)
        f(k, Count<DEPTH>());
#pragma unroll 1
    for (; k < end; k += TILE_K)
        f(k, Count<1>());
}

/* Calls f(k, count) for the stages of a task, and moves on after each. One thread runs this, and a
 * tile is due every 200 cycles: f must stay short. */
template <class S, class F>
__device__ __forceinline__ void each_stage(const Args &a, const Task &task, Ring &ring, F f)
{
    for (int leaf = task.at.leaf; leaf < task.at.leaf + task.leaves; leaf++)
        each_stage<S::DEPTH>(a.p.bounds[leaf], a.p.bounds[leaf + 1], [&](int k, int tiles) {
            f(k, tiles);
            ring.advance();
        });
}

template <class S>
__device__ __forceinline__ void load_weights(const Args &a, Ring ring)
{
    const uint64_t policy = l2_policy(reads_weights_once(a.p, a.token_tiles));

    for (TaskWalk<Args> tasks = walk_tasks<S>(a); !tasks.done(); tasks.advance()) {
        const Task task = tasks.task();

        each_stage<S>(a, task, ring, [&](int k, int tiles) {
            const uint32_t barrier = ring.expect_weights(tiles * a.weight_rows * SWIZZLE_BYTES);

#pragma unroll
            for (int i = 0; i < tiles; i++)
                load_tile(ring.stage() + i * S::TILE_BYTES, a.w, task.at.stack_row + task.at.column,
                          k + i * TILE_K, barrier, policy);
        });
    }
}

template <class S>
__device__ __forceinline__ void load_tokens(const Args &a, Ring ring)
{
    const int rank = blockIdx.x % PAIR, first = rank * a.first_share;
    const bool has_share = rank > 0 || a.first_share > 0;

    if (has_share)
        prefetch_map(a.x[rank]);

    TaskWalk<Args> tasks = walk_tasks<S>(a);
    for (pdl_wait(); !tasks.done(); tasks.advance()) {
        const Task task = tasks.task();
        int lead = tasks.is_last() ? a.p.bounds[task.at.leaf + task.leaves] - LEAD_K : INT_MAX;

        each_stage<S>(a, task, ring, [&](int k, int tiles) {
            if (k >= lead) {
                pdl_launch_dependents();
                lead = INT_MAX;
            }
            const uint32_t barrier = ring.expect_tokens(tiles * a.tokens * SWIZZLE_BYTES);
#pragma unroll
            for (int i = 0; has_share && i < tiles; i++)
                broadcast_tile<PAIR>(ring.stage() + i * S::TILE_BYTES + S::W_BYTES +
                                         first * SWIZZLE_BYTES,
                                     a.x[rank], task.at.token + first, k + i * TILE_K, barrier);
        });
    }
    ring.drain();
}

template <class T, class S>
__device__ __forceinline__ void sum_leaf(const Args &a, Ring &ring, int group, int leaf,
                                         float (&sums)[S::TOKENS / 2])
{
    const int begin = a.p.bounds[leaf], end = a.p.bounds[leaf + 1];
    const auto multiply = [&](auto tiles, bool accumulate) {
        const int stage = ring.index();
        const uint64_t w = describe_tile(ring.stage() + group * TILE_ROWS * SWIZZLE_BYTES);
        const uint64_t x = describe_tile(ring.stage() + S::W_BYTES);

        ring.wait_until_full();
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < tiles * TILE_K; k += 16) {
            const int offset = (k / TILE_K * S::TILE_BYTES + 2 * (k % TILE_K)) / 16;

            wgmma<T>(sums, w + offset, x + offset, accumulate || k > 0);
        }
        wgmma_commit();
        ring.advance();
        return stage;
    };

    if constexpr (S::DEPTH > 1) {
        /* Memory is the limit, so a stage goes back as soon as it can. */
#pragma unroll
        for (float &sum : sums)
            sum = 0;
        pin(sums);
        each_stage<S::DEPTH>(begin, end, [&](int, auto tiles) {
            const int stage = multiply(tiles, true);

            wgmma_wait<0>();
            pin(sums);
            ring.release(stage);
        });
    } else {
        /* The tensor cores are the limit, so one stage is issued while the one before runs. */
        int running = multiply(Count<1>(), false);

        each_stage<1>(begin + TILE_K, end, [&](int, auto tiles) {
            const int issued = multiply(tiles, true);

            wgmma_wait<1>();
            ring.release(running);
            running = issued;
        });
        wgmma_wait<0>();
        pin(sums);
        ring.release(running);
    }
}

template <class T, class S>
__device__ __forceinline__ void consume(const Args &a, Ring ring, int group, char *staging)
{
    typename Tree<T, S::TOKENS>::Waiting waiting;
    TaskWalk<Args> tasks = walk_tasks<S>(a);

    for (pdl_wait(); !tasks.done(); tasks.advance()) {
        Task task = tasks.task();

        task.at.column += group * TILE_ROWS;
        if (a.p.epilogue == LKS_EPILOGUE_F32) {
            float sums[S::TOKENS / 2];

            sum_leaf<T, S>(a, ring, group, 0, sums);
            store_tile<S::TOKENS>(a.p, task.at, sums);
            continue;
        }
        Tree<T, S::TOKENS> tree = {};
#pragma unroll 1
        for (int i = 0; i < task.leaves; i++) {
            float sums[S::TOKENS / 2];

            sum_leaf<T, S>(a, ring, group, task.at.leaf + i, sums);
            tree.add(sums, i, task.leaves, waiting);
        }
        store_tile<T, S::TOKENS>(a.p, task.at, tree.top, staging, 1 + group);
    }
}

template <class T, class S>
__global__ void __cluster_dims__(PAIR) __launch_bounds__(S::THREADS, 1)
    hopper_gemm(const __grid_constant__ Args a)
{
    if (threadIdx.x == blockDim.x - 1)
        prefetch_map(a.w);
    run_ring<40, S::WIDE ? 232 : 0>(
        a.ring, [&](Ring ring) { load_weights<S>(a, ring); },
        [&](Ring ring) { load_tokens<S>(a, ring); },
        [&](Ring ring, int group, char *staging) { consume<T, S>(a, ring, group, staging); });
}

template <class S>
void launch(Device &d, const Gemm &p, const Tile &tile)
{
    const Tasks tasks(p, tile, d.multiprocessors);
    const int blocks = tasks.pairs_to_launch(p) * PAIR;
    Args a = {};

    a.p = p;
    a.ring = RingShape::fit(p.rows, S::GROUPS, STAGED_BYTES<S::TOKENS>, S::DEPTH * S::TILE_BYTES,
                            blocks * S::DEPTH * S::W_BYTES);
    a.tokens = tasks.tokens;
    a.first_share = a.tokens > 8 ? LKS_ROUND_UP(a.tokens / 2, 8) : 0;
    a.token_tiles = tasks.token_tiles;
    a.column_tiles = tasks.column_tiles;
    a.tasks = tasks.count;
    a.weight_rows = std::min(p.n, S::GROUPS * TILE_ROWS);
    a.w = map_tiles(d, p.w, p.stack_rows(), p.k, a.weight_rows, S::WIDE);
    if (a.first_share)
        a.x[0] = map_tiles(d, p.x, p.rows, p.k, a.first_share);
    a.x[1] = map_tiles(d, p.x, p.rows, p.k, a.tokens - a.first_share);

    d.launch("a GEMM", {blocks, S::THREADS, RING_SHARED_BYTES},
             LKS_FOR_DTYPE(p.dtype, hopper_gemm<T, S>), a);
}

template <size_t I = 0>
void launch_tile(Device &d, const Gemm &p, size_t tile)
{
    if constexpr (I < LKS_COUNT(TILES)) {
        if (tile == I)
            launch<Shape<TILES[I].groups, TILES[I].tokens, TILES[I].depth>>(d, p, TILES[tile]);
        else
            launch_tile<I + 1>(d, p, tile);
    }
}

} // namespace

unsigned gemm_hopper(Device &d, Gemm p)
{
    if (!hopper_serves(p))
        return 0;

    const Schedule schedule = choose_schedule(p, d.multiprocessors);
    const unsigned mask = p.join(schedule.most_leaves);
    const int rest = p.n - schedule.main_columns;

    launch_tile(d, p.columns(0, schedule.main_columns), schedule.main_tile);
    if (rest)
        launch_tile(d, p.columns(schedule.main_columns, rest), schedule.rest_tile);
    return mask;
}

} // namespace lks
