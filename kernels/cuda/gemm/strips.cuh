/* The pipeline of the Hopper GEMMs for quantised weights, which lie in strips (kernels/matrix.h).
 *
 * Launch: as in hopper.cu, persistent pairs of blocks take tasks in turn, and share their tokens.
 *         A stage is 128 columns. One thread loads codes and scales, from before the input exists;
 *         another loads tokens. Each warp of up to four warpgroups takes one strip's codes into
 *         registers, as the A operand of wgmma.
 *
 * A Product says how:
 *
 *     TOKENS, MOST_GROUPS     the tile, as in a StripTile
 *     FP8                     x is in E4M3, with scales
 *     sum_leaf(a, ring, leaf, sums)
 */
#pragma once

#include "kernels/cuda/gemm/strip_tiling.cuh"
#include "kernels/cuda/tensor_map.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace lks
{

constexpr int STRIP_SHARED_BYTES = 224 << 10, MOST_STAGES = 32;
constexpr int STRIP_LEAD_K = 2048; /* what is left to load when the next kernel may launch */

/* The first column of its weights, which may be below 0, and of its x, counted in 16-bit steps. */
struct StripLeaf {
    int k, columns, x;
};

/* x as the TMA reads it: rows of `pitch` 16-bit steps. */
struct StripInput {
    const void *data;
    int rows, pitch;
    const float *scales; /* [leaf][rows], for FP8 */
    StripLeaf leaves[LKS_LEAVES];
};

struct StripArgs {
    CUtensorMap codes, scales, x[PAIR];
    Gemm p;
    StripInput input;
    lks_matrix w;
    int column_bytes, group_bytes, group_shift; /* for a strip */

    int groups, tokens, first_share; /* of a block's tile; the share is as in hopper.cu */
    int token_tiles, column_tiles, tasks;

    /* A stage holds x, the codes of each strip, their scales, and any scales of x. */
    int stages, stage_bytes, strip_codes, strip_scales, codes_at, scales_at, x_scales_at;
};

template <class P>
struct StripShape {
    static constexpr int PANELS = P::FP8 ? 1 : 2, PANEL_BYTES = P::TOKENS * SWIZZLE_BYTES;

    /* Wide tiles need the loaders' registers, and only a whole warpgroup can give them away. */
    static constexpr bool WIDE = P::TOKENS >= 128;
    static constexpr int KEPT = P::MOST_GROUPS == 2 ? 40 : 32,
                         TAKEN = P::MOST_GROUPS == 2 ? 232 : 160;

    /* Shared memory holds the barriers, each warpgroup's staging, padding and the stages. */
    static constexpr int BARRIER_BYTES = 16 * MOST_STAGES;

    static constexpr int threads(int groups)
    {
        return WIDE ? (P::MOST_GROUPS + 1) * WARPGROUP : groups * WARPGROUP + 64;
    }

    static constexpr __host__ __device__ int bytes_before_stages(int groups)
    {
        return BARRIER_BYTES + groups * STAGED_BYTES<P::TOKENS>;
    }
};

/* One warp's way round the stages. */
struct StripRing {
    const StripArgs &a;
    const uint32_t barriers, stages;
    RingSlot slot;

    __device__ __forceinline__ uint32_t full() const
    {
        return barriers + 16 * slot.stage;
    }

    __device__ __forceinline__ uint32_t empty() const
    {
        return full() + 8;
    }

    __device__ __forceinline__ uint32_t stage() const
    {
        return stages + slot.stage * a.stage_bytes;
    }

    __device__ __forceinline__ void advance()
    {
        slot.advance(a.stages);
    }

    __device__ __forceinline__ void wait_until_full() const
    {
        barrier_wait_briefly(full(), slot.lap);
    }

    __device__ __forceinline__ void wait_until_empty() const
    {
        barrier_wait_briefly(empty(), slot.lap ^ 1);
    }

    /* Tells both blocks' loaders that this warp is done with the stage. */
    __device__ __forceinline__ void release() const
    {
        __syncwarp();
        if (threadIdx.x % 32 < PAIR)
            barrier_arrive_at(empty(), threadIdx.x % 32);
    }
};

template <class V>
__device__ __forceinline__ const V *in_shared(uint32_t address)
{
    return static_cast<const V *>(__cvta_shared_to_generic(address));
}

/* Calls f(task, is_last) for this block's tasks. */
template <class F>
__device__ __forceinline__ void each_strip_task(const StripArgs &a, F f)
{
#pragma unroll 1
    for (TaskWalk<StripArgs> tasks(a, a.input.rows, a.groups * TILE_ROWS); !tasks.done();
         tasks.advance())
        f(tasks.task(), tasks.is_last());
}

__device__ __forceinline__ void load_strips(const StripArgs &a, StripRing ring)
{
    const uint64_t policy = l2_policy(reads_weights_once(a.p, a.token_tiles));
    const int bytes = 4 * a.groups * (a.strip_codes + a.strip_scales);
    int early = a.stages;

    each_strip_task(a, [&](Task task, bool) {
        const int strip = (task.at.stack_row + task.at.column) / LKS_STRIP_ROWS;

        for (int i = task.at.leaf; i < task.at.leaf + task.leaves; i++) {
            const StripLeaf leaf = a.input.leaves[i];

#pragma unroll 1
            for (int k = leaf.k; k < leaf.k + leaf.columns; k += STRIP_STAGE_K, ring.advance()) {
                const int group = (a.w.phase + k) >> a.group_shift;

                if (early-- == 0)
                    pdl_wait();
                ring.wait_until_empty();
                barrier_expect(ring.full(), bytes);
                load_tile(ring.stage() + a.codes_at, a.codes, strip, k * a.column_bytes >> 3,
                          ring.full(), policy);
                load_tile(ring.stage() + a.scales_at, a.scales, strip, group * a.group_bytes >> 3,
                          ring.full(), policy);
            }
        }
    });
}

template <class P>
__device__ __forceinline__ void load_tokens(const StripArgs &a, StripRing ring)
{
    using S = StripShape<P>;
    const int rank = blockIdx.x % PAIR, first = rank * a.first_share;
    const bool has_share = rank > 0 || a.first_share > 0;
    const int bytes = a.tokens * (S::PANELS * SWIZZLE_BYTES + (P::FP8 ? sizeof(float) : 0));

    if (has_share)
        prefetch_map(a.x[rank]);
    pdl_wait();
    each_strip_task(a, [&](Task task, bool is_last) {
        const int end = task.at.leaf + task.leaves;
        int lead = is_last ? a.p.bounds[end] - STRIP_LEAD_K : INT_MAX;

        for (int i = task.at.leaf; i < end; i++) {
            const StripLeaf leaf = a.input.leaves[i];

#pragma unroll 1
            for (int k = 0, x = leaf.x; k < leaf.columns; k += STRIP_STAGE_K, ring.advance()) {
                if (leaf.k + k >= lead) {
                    pdl_launch_dependents();
                    lead = INT_MAX;
                }
                ring.wait_until_empty();
                barrier_expect(ring.full(), bytes);
                if constexpr (P::FP8)
                    load_bytes(ring.stage() + a.x_scales_at,
                               a.input.scales + i * a.input.rows + task.at.token,
                               a.tokens * sizeof(float), ring.full());
#pragma unroll
                for (int panel = 0; panel < S::PANELS; panel++, x += TILE_K)
                    if (has_share)
                        broadcast_tile<PAIR>(ring.stage() + panel * S::PANEL_BYTES +
                                                 first * SWIZZLE_BYTES,
                                             a.x[rank], task.at.token + first, x, ring.full());
            }
        }
    });
    /* The other block still signals this one's barriers, so this one must outlast it. */
    for (int i = 0; i < a.stages; i++, ring.advance())
        ring.wait_until_empty();
}

/* Joins leaf `index` of `count` to the subtrees before it, which wait by their height. The last
 * leaves the root in `pairs`. `waiting` is in local memory: the sums need the registers. */
template <class T, int PAIRS>
__device__ __forceinline__ void climb_tree(uint32_t (&pairs)[PAIRS], int index, int count,
                                           uint4 (&waiting)[3][(PAIRS + 3) / 4])
{
    int height = 0;

#pragma unroll 1
    for (; index >> height & 1; height++) {
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
            const uint4 left = waiting[height][i / 4];
            const uint32_t words[] = {left.x, left.y, left.z, left.w};

            pairs[i] = add_pairs<T>(words[i % 4], pairs[i]);
        }
    }
    if (index == count - 1)
        return;
#pragma unroll
    for (int i = 0; i < PAIRS; i += 4)
        waiting[height][i / 4] = {pairs[i], pairs[i + 1], pairs[(i + 2) % PAIRS],
                                  pairs[(i + 3) % PAIRS]};
}

template <class T, class P>
__device__ __forceinline__ void multiply_strips(const StripArgs &a, StripRing ring, int group,
                                                char *staging)
{
    constexpr int PAIRS = P::TOKENS / 4;
    uint4 waiting[3][(PAIRS + 3) / 4];

    pdl_wait();
    each_strip_task(a, [&](Task task, bool) {
        task.at.column += group * TILE_ROWS;
#pragma unroll 1
        for (int i = 0; i < task.leaves; i++) {
            float sums[2 * PAIRS] = {};
            uint32_t pairs[PAIRS];

            P::template sum_leaf<T>(a, ring, a.input.leaves[task.at.leaf + i], sums);
            if (!P::FP8 && a.p.epilogue == LKS_EPILOGUE_F32)
                return store_tile<P::TOKENS>(a.p, task.at, sums);
#pragma unroll
            for (int j = 0; j < PAIRS; j++)
                pairs[j] = pack<T>(sums[2 * j], sums[2 * j + 1]);
            climb_tree<T>(pairs, i, task.leaves, waiting);
            if (i == task.leaves - 1)
                store_tile<T, P::TOKENS>(a.p, task.at, pairs, staging, 1 + group);
        }
    });
}

template <class T, class P>
__global__ void __cluster_dims__(PAIR) __launch_bounds__(StripShape<P>::threads(P::MOST_GROUPS), 1)
    strip_gemm(const __grid_constant__ StripArgs a)
{
    using S = StripShape<P>;
    extern __shared__ __align__(16) char memory[];
    const uint32_t barriers = uniform(shared_address(memory));
    const StripRing ring = {
        a, barriers, LKS_ROUND_UP(barriers + S::bytes_before_stages(a.groups), SWIZZLE_ALIGN), {}};
    const int warp = uniform(threadIdx.x / 32), group = warp / 4;

    if (threadIdx.x < a.stages) {
        barrier_init(barriers + 16 * threadIdx.x, 2);
        barrier_init(barriers + 16 * threadIdx.x + 8, 4 * a.groups * PAIR);
        fence_async_proxy();
    } else if (threadIdx.x == blockDim.x - 1) {
        prefetch_map(a.codes);
        prefetch_map(a.scales);
    }
    __syncthreads();
    publish_barriers();

    if (group == (blockDim.x - 1) / WARPGROUP) {
        if constexpr (S::WIDE)
            give_registers<S::KEPT>();
        if (warp % 4 == 0 && elect_one())
            load_strips(a, ring);
        else if (warp % 4 == 1 && elect_one())
            load_tokens<P>(a, ring);
    } else {
        if constexpr (S::WIDE)
            take_registers<S::TAKEN>();
        if (group < a.groups)
            multiply_strips<T, P>(a, ring, group,
                                  memory + S::BARRIER_BYTES + group * STAGED_BYTES<P::TOKENS>);
    }
}

/* The most groups of scales that a stage touches. */
inline int groups_in_stage(const Gemm &p, const lks_matrix &w, const StripInput &input)
{
    int starts = STRIP_STAGE_K;

    for (int i = 0; i < p.n_leaves; i++)
        starts |= w.phase + input.leaves[i].k;

    const int alignment = std::min(starts & -starts, w.group);
    return std::min(LKS_CEIL_DIV(STRIP_STAGE_K - alignment, w.group) + 1, lks_matrix_groups(&w));
}

template <class P>
void lay_out_stages(StripArgs &a)
{
    using S = StripShape<P>;
    const int strips = 4 * a.groups;

    a.strip_codes = STRIP_STAGE_K * a.column_bytes;
    a.strip_scales = groups_in_stage(a.p, a.w, a.input) * a.group_bytes;
    a.codes_at = S::PANELS * S::PANEL_BYTES;
    a.scales_at = a.codes_at + strips * a.strip_codes;
    a.x_scales_at = a.scales_at + strips * a.strip_scales;
    a.stage_bytes = LKS_ROUND_UP(a.x_scales_at + (P::FP8 ? 4 * P::TOKENS : 0), SWIZZLE_ALIGN);
    a.stages = std::min(MOST_STAGES,
                        (STRIP_SHARED_BYTES - S::bytes_before_stages(a.groups) - SWIZZLE_ALIGN) /
                            a.stage_bytes);
}

template <class P>
void launch_strips(Device &d, const Gemm &p, const lks_matrix &w, const StripInput &input,
                   int groups)
{
    const Tasks tasks(p, {groups, P::TOKENS, 1}, d.multiprocessors);
    const int strips = LKS_CEIL_DIV(w.n, LKS_STRIP_ROWS);
    StripArgs a = {};

    a.p = p;
    a.input = input;
    a.w = w;
    a.column_bytes = LKS_STRIP_ROWS * lks_traits_of(w.format).bits / 8;
    a.group_bytes = lks_group_bytes(w.format);
    a.group_shift = __builtin_ctz(w.group);
    a.groups = groups;
    a.tokens = P::FP8 ? LKS_ROUND_UP(tasks.tokens, 8) : tasks.tokens;
    a.first_share = a.tokens > 8 ? LKS_ROUND_UP(a.tokens / 2, 8) : 0;
    a.token_tiles = tasks.token_tiles;
    a.column_tiles = tasks.column_tiles;
    a.tasks = tasks.count;
    lay_out_stages<P>(a);
    a.codes = map_bytes(d, w.data, strips, lks_strip_code_bytes(&w), 4 * groups, a.strip_codes);
    a.scales =
        map_bytes(d, w.scales, strips, lks_strip_scale_bytes(&w), 4 * groups, a.strip_scales);
    if (a.first_share)
        a.x[0] = map_tiles(d, input.data, input.rows, input.pitch, a.first_share);
    a.x[1] = map_tiles(d, input.data, input.rows, input.pitch, a.tokens - a.first_share);

    d.launch("a quantised GEMM",
             {tasks.pairs_to_launch(p) * PAIR, StripShape<P>::threads(groups), STRIP_SHARED_BYTES},
             LKS_FOR_DTYPE(p.dtype, strip_gemm<T, P>), a);
}

/* Runs the GEMM with the Product whose tile suits it best, and returns its subtrees' mask. */
template <class... Products>
unsigned run_strips(Device &d, Gemm p, const lks_matrix &w, const StripInput &input)
{
    const StripSchedule best = choose_strip_schedule(
        p, w, {StripTile{Products::TOKENS, Products::MOST_GROUPS}...}, d.multiprocessors);
    const unsigned mask = p.join(best.most_leaves);

    ((best.tokens == Products::TOKENS ? launch_strips<Products>(d, p, w, input, best.groups)
                                      : void()),
     ...);
    return mask;
}

} // namespace lks
