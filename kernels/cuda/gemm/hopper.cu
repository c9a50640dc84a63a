/* The GEMM on wgmma, from one token to a whole prefill. See gemm.cuh for the maths and the
 * order.
 *
 * Launch: persistent pairs of blocks take tasks in turn. A block's task is GROUPS x 64 weight rows,
 *         up to TOKENS tokens and one subtree. One thread keeps a ring of stages full through the
 *         TMA, and GROUPS warpgroups multiply. The two blocks take neighbouring weight
 *         rows, and each loads half of the tokens for both.
 *
 * With few tokens the time goes to reading weights, and what matters is that the reading never
 * stops. So a block fills its ring with weights while the kernels that compute its input still run,
 * and lets the next kernel launch a little before its own last load. */
#include "kernels/cuda/gemm/tiling.cuh"
#include "kernels/cuda/tensor_map.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace lks
{
namespace
{

constexpr int SHARED_BYTES = 224 << 10; /* leaves room for a norm to wait beside the block */
constexpr int LEAD_K = 1024;            /* what is left to load when the next kernel may launch */

/* Loading past a tensor's edge is slow, so the boxes of x cover exactly the tokens of a tile. The
 * rest of the tile holds stale bytes, which reach only sums that are never stored. */
struct Args {
    CUtensorMap w, x[PAIR];
    Gemm p;
    int tokens, first_share; /* in a tile, and of those the first block's: a multiple of 8, or 0 */
    int token_tiles, column_tiles, tasks; /* of a pair */
};

template <int GROUPS_, int TOKENS_, int DEPTH_>
struct Ring {
    static constexpr int GROUPS = GROUPS_, TOKENS = TOKENS_, DEPTH = DEPTH_;
    static constexpr int W_BYTES = GROUPS * TILE_ROWS * SWIZZLE_BYTES;
    static constexpr int TILE_BYTES = W_BYTES + TOKENS * SWIZZLE_BYTES;
    static constexpr int STAGE_BYTES = DEPTH * TILE_BYTES;

    /* Shared memory holds each warpgroup's staging, the barriers, padding and the stages. */
    static constexpr int STAGING_BYTES = GROUPS * STAGED_BYTES<TOKENS>, BARRIER_BYTES = 256;
    static constexpr int OTHER_BYTES = STAGING_BYTES + BARRIER_BYTES + SWIZZLE_ALIGN;
    static constexpr int STAGES = (SHARED_BYTES - OTHER_BYTES) / STAGE_BYTES;
    static constexpr int BYTES = OTHER_BYTES + STAGES * STAGE_BYTES;
    static_assert(16 * STAGES <= BARRIER_BYTES);

    /* Wide tiles need the loader's registers, and only a whole warpgroup can give them away. */
    static constexpr bool WIDE = TOKENS > 128;
    static constexpr int THREADS = GROUPS * WARPGROUP + (WIDE ? WARPGROUP : 32);

    uint32_t barriers, stages;

    __device__ explicit Ring(uint32_t memory)
        : barriers(memory + STAGING_BYTES),
          stages(LKS_ROUND_UP(barriers + BARRIER_BYTES, SWIZZLE_ALIGN))
    {
    }
    __device__ uint32_t w(int stage, int tile) const
    {
        return stages + stage * STAGE_BYTES + tile * TILE_BYTES;
    }
    __device__ uint32_t x(int stage, int tile) const
    {
        return w(stage, tile) + W_BYTES;
    }
    __device__ uint32_t full(int stage) const
    {
        return barriers + 16 * stage;
    }
    __device__ uint32_t empty(int stage) const
    {
        return full(stage) + 8;
    }
};

template <class R>
__device__ __forceinline__ TaskWalk<Args> walk_tasks(const Args &a)
{
    return {a, a.p.rows, R::GROUPS * TILE_ROWS};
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

/* One thread runs this, and a tile is due every 200 cycles: its inner loop must stay short. */
template <class R>
struct Loader {
    const Args &a;
    const R ring;
    const int rank = blockIdx.x % PAIR;
    const bool has_share = rank > 0 || a.first_share > 0;
    const uint64_t policy = l2_policy(reads_weights_once(a.p, a.token_tiles));

    __device__ __forceinline__ void load_w(TileCoord at, int k, int tiles, int stage) const
    {
        barrier_expect(ring.full(stage), tiles * (R::W_BYTES + a.tokens * SWIZZLE_BYTES));
#pragma unroll
        for (int i = 0; i < tiles; i++)
            load_tile(ring.w(stage, i), a.w, at.stack_row + at.column, k + i * TILE_K,
                      ring.full(stage), policy);
    }

    __device__ __forceinline__ void load_x(TileCoord at, int k, int tiles, int stage) const
    {
        const int first = rank * a.first_share;

#pragma unroll
        for (int i = 0; has_share && i < tiles; i++)
            broadcast_tile<PAIR>(ring.x(stage, i) + first * SWIZZLE_BYTES, a.x[rank],
                                 at.token + first, k + i * TILE_K, ring.full(stage));
    }

    /* Starts on the weights of the first stages, and returns how many. */
    __device__ __forceinline__ int load_early(Task task) const
    {
        int stages = 0;

        for (int leaf = task.at.leaf; leaf < task.at.leaf + task.leaves; leaf++) {
            const int begin = a.p.bounds[leaf], room = (R::STAGES - stages) * R::DEPTH * TILE_K;

            each_stage<R::DEPTH>(begin, min(a.p.bounds[leaf + 1], begin + room),
                                 [&](int k, int tiles) {
                                     if (stages < R::STAGES)
                                         load_w(task.at, k, tiles, stages++);
                                 });
        }
        return stages;
    }

    __device__ __forceinline__ void run() const
    {
        RingSlot slot;

        if (has_share)
            prefetch_map(a.x[rank]);

        TaskWalk<Args> tasks = walk_tasks<R>(a);
        int early = tasks.done() ? 0 : load_early(tasks.task());
        pdl_wait();

        for (; !tasks.done(); tasks.advance()) {
            const Task task = tasks.task();
            const int end = task.at.leaf + task.leaves;
            int lead = tasks.is_last() ? a.p.bounds[end] - LEAD_K : INT_MAX;

            for (int leaf = task.at.leaf; leaf < end; leaf++) {
                each_stage<R::DEPTH>(a.p.bounds[leaf], a.p.bounds[leaf + 1], [&](int k, int tiles) {
                    if (k >= lead) {
                        pdl_launch_dependents();
                        lead = INT_MAX;
                    }
                    if (early-- <= 0) {
                        barrier_wait(ring.empty(slot.stage), slot.lap ^ 1);
                        load_w(task.at, k, tiles, slot.stage);
                    }
                    load_x(task.at, k, tiles, slot.stage);
                    slot.advance(R::STAGES);
                });
            }
        }
        /* The other block still signals this one's barriers, so this one must outlast it. */
        for (int i = 0; i < R::STAGES; i++, slot.advance(R::STAGES))
            barrier_wait(ring.empty(slot.stage), slot.lap ^ 1);
    }
};

template <class T, class R>
__device__ __forceinline__ void sum_leaf(const Args &a, R ring, int group, int leaf, RingSlot &slot,
                                         float (&sums)[R::TOKENS / 2])
{
    const int begin = a.p.bounds[leaf], end = a.p.bounds[leaf + 1], lane = threadIdx.x % 32;
    const auto multiply = [&](auto tiles, bool accumulate) {
        const int stage = slot.stage;
        const uint64_t w = describe_tile(ring.w(stage, 0) + group * TILE_ROWS * SWIZZLE_BYTES);
        const uint64_t x = describe_tile(ring.x(stage, 0));

        barrier_wait(ring.full(stage), slot.lap);
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < tiles * TILE_K; k += 16) {
            const int offset = (k / TILE_K * R::TILE_BYTES + 2 * (k % TILE_K)) / 16;

            wgmma<T>(sums, w + offset, x + offset, accumulate || k > 0);
        }
        wgmma_commit();
        slot.advance(R::STAGES);
        return stage;
    };
    const auto release = [&](int stage) {
        if (lane < PAIR)
            barrier_arrive_at(ring.empty(stage), lane);
    };

    if constexpr (R::DEPTH > 1) {
        /* Memory is the limit, so a stage goes back as soon as it can. */
#pragma unroll
        for (float &sum : sums)
            sum = 0;
        pin(sums);
        each_stage<R::DEPTH>(begin, end, [&](int, auto tiles) {
            const int stage = multiply(tiles, true);

            wgmma_wait<0>();
            pin(sums);
            release(stage);
        });
    } else {
        /* The tensor cores are the limit, so one stage is issued while the one before runs. */
        int running = multiply(Count<1>(), false);

        each_stage<1>(begin + TILE_K, end, [&](int, auto tiles) {
            const int issued = multiply(tiles, true);

            wgmma_wait<1>();
            release(running);
            running = issued;
        });
        wgmma_wait<0>();
        pin(sums);
        release(running);
    }
}

template <class T, class R>
__device__ __forceinline__ void consume(const Args &a, R ring, int group, char *staging)
{
    RingSlot slot;
    typename Tree<T, R::TOKENS>::Waiting waiting;

    for (TaskWalk<Args> tasks = walk_tasks<R>(a); !tasks.done(); tasks.advance()) {
        Task task = tasks.task();

        task.at.column += group * TILE_ROWS;
        if (a.p.epilogue == LKS_EPILOGUE_F32) {
            float sums[R::TOKENS / 2];

            sum_leaf<T>(a, ring, group, 0, slot, sums);
            store_tile<R::TOKENS>(a.p, task.at, sums);
            continue;
        }
        Tree<T, R::TOKENS> tree = {};
#pragma unroll 1
        for (int i = 0; i < task.leaves; i++) {
            float sums[R::TOKENS / 2];

            sum_leaf<T>(a, ring, group, task.at.leaf + i, slot, sums);
            tree.add(sums, i, task.leaves, waiting);
        }
        store_tile<T, R::TOKENS>(a.p, task.at, tree.top, staging, 1 + group);
    }
}

template <class T, class R>
__global__ void __cluster_dims__(PAIR) __launch_bounds__(R::THREADS, 1)
    hopper_gemm(const __grid_constant__ Args a)
{
    extern __shared__ __align__(16) char memory[];
    const R ring(uniform(shared_address(memory)));
    const int warp = uniform(threadIdx.x / 32), group = warp / 4;

    if (threadIdx.x == R::GROUPS * WARPGROUP)
        prefetch_map(a.w);
    if (threadIdx.x < R::STAGES) {
        barrier_init(ring.full(threadIdx.x), 1);
        barrier_init(ring.empty(threadIdx.x), 4 * R::GROUPS * PAIR);
        fence_async_proxy();
    }
    __syncthreads();
    publish_barriers();

    if (group == R::GROUPS) {
        if constexpr (R::WIDE)
            give_registers();
        if (warp % 4 == 0 && elect_one())
            Loader<R>{a, ring}.run();
    } else {
        if constexpr (R::WIDE)
            take_registers();
        consume<T>(a, ring, group, memory + group * STAGED_BYTES<R::TOKENS>);
    }
}

template <class R>
void launch(Device &d, const Gemm &p, const Tile &tile)
{
    const Tasks tasks(p, tile, d.multiprocessors);
    Args a = {};

    a.p = p;
    a.tokens = tasks.tokens;
    a.first_share = a.tokens > 8 ? LKS_ROUND_UP(a.tokens / 2, 8) : 0;
    a.token_tiles = tasks.token_tiles;
    a.column_tiles = tasks.column_tiles;
    a.tasks = tasks.count;
    a.w = map_tiles(d, p.w, p.stack_rows(), p.k, R::GROUPS * TILE_ROWS, R::WIDE);
    if (a.first_share)
        a.x[0] = map_tiles(d, p.x, p.rows, p.k, a.first_share);
    a.x[1] = map_tiles(d, p.x, p.rows, p.k, a.tokens - a.first_share);

    d.launch("a GEMM", {tasks.pairs_to_launch(p) * PAIR, R::THREADS, R::BYTES},
             LKS_FOR_DTYPE(p.dtype, hopper_gemm<T, R>), a);
}

template <size_t I = 0>
void launch_tile(Device &d, const Gemm &p, size_t tile)
{
    if constexpr (I < LKS_COUNT(TILES)) {
        if (tile == I)
            launch<Ring<TILES[I].groups, TILES[I].tokens, TILES[I].depth>>(d, p, TILES[tile]);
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
