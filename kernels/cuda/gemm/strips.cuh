/* The pipeline of the Hopper GEMMs for quantised weights, which lie in strips (kernels/matrix.h).
 *
 * Launch: as in hopper.cu, persistent pairs of blocks take tasks in turn, and share their tokens.
 *         A stage of the ring (ring.cuh) is one to four slices of 128 columns. Each warp of up to
 *         four warpgroups takes one strip's codes into registers, as the A operand of wgmma.
 *
 * A Product says how:
 *
 *     TILE                    a StripTile
 *     FP8                     x is in E4M3, with scales
 *     sum_leaf(a, ring, leaf, tokens, sums)      only the sums of the first `tokens` are used
 */
#pragma once

#include "kernels/cuda/gemm/ring.cuh"
#include "kernels/cuda/gemm/strip_tiling.cuh"
#include "kernels/cuda/tensor_map.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace lks
{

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

    int tokens, first_share; /* of a block's tile; the share is as in hopper.cu */
    int token_tiles, column_tiles, tasks;

    /* A stage holds each slice's x, each slice's codes, the strips' scales, and any scales of x. */
    RingShape ring;
    int stage_k, slice_codes, strip_scales, codes_at, scales_at, x_scales_at;
};

template <class P>
struct StripShape {
    static constexpr int TOKENS = P::TILE.tokens, MOST_GROUPS = P::TILE.most_groups;
    static constexpr int PANELS = P::FP8 ? 1 : 2, PANEL_BYTES = TOKENS * SWIZZLE_BYTES;

    /* Wide tiles need the loaders' registers, and only a whole warpgroup can give them away. */
    static constexpr bool WIDE = TOKENS >= 128;
    static constexpr int KEPT = MOST_GROUPS == 2 ? 40 : 32;
    static constexpr int TAKEN = !WIDE ? 0 : MOST_GROUPS == 2 ? 232 : 160;

    static constexpr int threads(int groups = MOST_GROUPS)
    {
        return WIDE ? (MOST_GROUPS + 1) * WARPGROUP : groups * WARPGROUP + 64;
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
    for (TaskWalk<StripArgs> tasks(a, a.input.rows, a.ring.groups * TILE_ROWS); !tasks.done();
         tasks.advance())
        f(tasks.task(), tasks.is_last());
}

/* Calls f(k, columns) for the stages of a leaf, and moves on after each. k counts from the leaf's
 * start. */
template <class F>
__device__ __forceinline__ void each_strip_stage(const StripArgs &a, Ring &ring, StripLeaf leaf,
                                                 F f)
{
#pragma unroll 1
    for (int k = 0; k < leaf.columns; k += a.stage_k, ring.advance())
        f(k, min(a.stage_k, leaf.columns - k));
}

__device__ __forceinline__ int count_slices(unsigned columns)
{
    return LKS_CEIL_DIV(columns, SLICE_K);
}

__device__ __forceinline__ void load_strips(const StripArgs &a, Ring ring)
{
    const uint64_t policy = l2_policy(reads_weights_once(a.p, a.token_tiles));

    each_strip_task(a, [&](Task task, bool) {
        const int strip = (task.at.stack_row + task.at.column) / LKS_STRIP_ROWS;

        for (int i = task.at.leaf; i < task.at.leaf + task.leaves; i++) {
            const StripLeaf leaf = a.input.leaves[i];

            each_strip_stage(a, ring, leaf, [&](int k, int columns) {
                const int slices = count_slices(columns), first = leaf.k + k;
                const int group = (a.w.phase + first) >> a.group_shift;
                const uint32_t barrier =
                    ring.expect_weights(slices * a.slice_codes + a.x_scales_at - a.scales_at);

#pragma unroll 1
                for (int slice = 0; slice < slices; slice++)
                    load_tile(ring.stage() + a.codes_at + slice * a.slice_codes, a.codes, strip,
                              (first + slice * SLICE_K) * a.column_bytes >> 3, barrier, policy);
                load_tile(ring.stage() + a.scales_at, a.scales, strip, group * a.group_bytes >> 3,
                          barrier, policy);
            });
        }
    });
}

/* The scales of FP8 tokens come with a leaf's last stage. */
template <class P>
__device__ __forceinline__ void load_tokens(const StripArgs &a, Ring ring)
{
    using S = StripShape<P>;
    const int rank = blockIdx.x % PAIR, first = rank * a.first_share;
    const bool has_share = rank > 0 || a.first_share > 0;

    if (has_share)
        prefetch_map(a.x[rank]);
    pdl_wait();
    each_strip_task(a, [&](Task task, bool is_last) {
        const int end = task.at.leaf + task.leaves;
        int lead = is_last ? a.p.bounds[end] - STRIP_LEAD_K : INT_MAX;

        for (int i = task.at.leaf; i < end; i++) {
            const StripLeaf leaf = a.input.leaves[i];

            each_strip_stage(a, ring, leaf, [&](int k, int columns) {
                if (leaf.k + k >= lead) {
                    pdl_launch_dependents();
                    lead = INT_MAX;
                }
                const int panels = count_slices(columns) * S::PANELS;
                const int x = leaf.x + k / SLICE_K * S::PANELS * TILE_K;
                const int scale_bytes =
                    P::FP8 && k + columns == leaf.columns ? a.tokens * sizeof(float) : 0;
                const uint32_t barrier =
                    ring.expect_tokens(panels * a.tokens * SWIZZLE_BYTES + scale_bytes);

#pragma unroll 1
                for (int panel = 0; has_share && panel < panels; panel++)
                    broadcast_tile<PAIR>(
                        ring.stage() + panel * S::PANEL_BYTES + first * SWIZZLE_BYTES, a.x[rank],
                        task.at.token + first, x + panel * TILE_K, barrier);
                if (scale_bytes)
                    load_bytes(ring.stage() + a.x_scales_at,
                               a.input.scales + i * a.input.rows + task.at.token, scale_bytes,
                               barrier);
            });
        }
    });
    ring.drain();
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
__device__ __forceinline__ void multiply_strips(const StripArgs &a, Ring ring, int group,
                                                char *staging)
{
    constexpr int TOKENS = StripShape<P>::TOKENS, PAIRS = TOKENS / 4;
    uint4 waiting[3][(PAIRS + 3) / 4];

    pdl_wait();
    each_strip_task(a, [&](Task task, bool) LKS_INLINE_LAMBDA {
        task.at.column += group * TILE_ROWS;
#pragma unroll 1
        for (int i = 0; i < task.leaves; i++) {
            float sums[2 * PAIRS] = {};
            uint32_t pairs[PAIRS];

            P::template sum_leaf<T>(a, ring, a.input.leaves[task.at.leaf + i], task.at.tokens,
                                    sums);
            if (!P::FP8 && a.p.epilogue == LKS_EPILOGUE_F32)
                return store_tile<TOKENS>(a.p, task.at, sums);
#pragma unroll
            for (int j = 0; j < PAIRS; j++)
                pairs[j] = pack<T>(sums[2 * j], sums[2 * j + 1]);
            climb_tree<T>(pairs, i, task.leaves, waiting);
            if (i == task.leaves - 1)
                store_tile<T, TOKENS>(a.p, task.at, pairs, staging, 1 + group);
        }
    });
}

template <class T, class P>
__global__ void __cluster_dims__(PAIR) __launch_bounds__(StripShape<P>::threads(), 1)
    strip_gemm(const __grid_constant__ StripArgs a)
{
    if (threadIdx.x == blockDim.x - 1) {
        prefetch_map(a.codes);
        prefetch_map(a.scales);
    }
    run_ring<StripShape<P>::KEPT, StripShape<P>::TAKEN>(
        a.ring, [&](Ring ring) { load_strips(a, ring); },
        [&](Ring ring) { load_tokens<P>(a, ring); },
        [&](Ring ring, int group, char *staging)
            LKS_INLINE_LAMBDA { multiply_strips<T, P>(a, ring, group, staging); });
}

/* The most groups of scales that a stage touches. */
inline int groups_in_stage(const StripArgs &a)
{
    int starts = a.stage_k;

    for (int i = 0; i < a.p.n_leaves; i++)
        starts |= a.w.phase + a.input.leaves[i].k;

    const int alignment = std::min(starts & -starts, a.w.group);
    return std::min(LKS_CEIL_DIV(a.stage_k - alignment, a.w.group) + 1, lks_matrix_groups(&a.w));
}

template <class P>
void lay_out_stages(StripArgs &a, const Tile &tile, int blocks)
{
    using S = StripShape<P>;
    const int strips = 4 * tile.groups;

    a.stage_k = tile.depth * SLICE_K;
    a.slice_codes = strips * SLICE_K * a.column_bytes;
    a.strip_scales = groups_in_stage(a) * a.group_bytes;
    a.codes_at = tile.depth * S::PANELS * S::PANEL_BYTES;
    a.scales_at = a.codes_at + tile.depth * a.slice_codes;
    a.x_scales_at = a.scales_at + strips * a.strip_scales;
    a.ring =
        RingShape::fit(a.p.rows, tile.groups, STAGED_BYTES<S::TOKENS>,
                       LKS_ROUND_UP(a.x_scales_at + (P::FP8 ? 4 * S::TOKENS : 0), SWIZZLE_ALIGN),
                       blocks * tile.depth * a.slice_codes);
}

template <class P>
void launch_strips(Device &d, const Gemm &p, const lks_matrix &w, const StripInput &input,
                   const Tile &tile)
{
    const Tasks tasks(p, tile, d.multiprocessors);
    const int strips = LKS_CEIL_DIV(w.n, LKS_STRIP_ROWS), blocks = tasks.pairs_to_launch(p) * PAIR;
    StripArgs a = {};

    a.p = p;
    a.input = input;
    a.w = w;
    a.column_bytes = LKS_STRIP_ROWS * lks_traits_of(w.format).bits / 8;
    a.group_bytes = lks_group_bytes(w.format);
    a.group_shift = __builtin_ctz(w.group);
    a.tokens = P::FP8 ? LKS_ROUND_UP(tasks.tokens, 8) : tasks.tokens;
    a.first_share = a.tokens > 8 ? LKS_ROUND_UP(a.tokens / 2, 8) : 0;
    a.token_tiles = tasks.token_tiles;
    a.column_tiles = tasks.column_tiles;
    a.tasks = tasks.count;
    lay_out_stages<P>(a, tile, blocks);
    a.codes = map_bytes(d, w.data, strips, lks_strip_code_bytes(&w), 4 * tile.groups,
                        SLICE_K * a.column_bytes);
    a.scales =
        map_bytes(d, w.scales, strips, lks_strip_scale_bytes(&w), 4 * tile.groups, a.strip_scales);
    if (a.first_share)
        a.x[0] = map_tiles(d, input.data, input.rows, input.pitch, a.first_share);
    a.x[1] = map_tiles(d, input.data, input.rows, input.pitch, a.tokens - a.first_share);

    d.launch("a quantised GEMM", {blocks, StripShape<P>::threads(tile.groups), RING_SHARED_BYTES},
             LKS_FOR_DTYPE(p.dtype, strip_gemm<T, P>), a);
}

/* Runs the GEMM with the Product whose tile suits it best, and returns its subtrees' mask. */
template <class... Products>
unsigned run_strips(Device &d, Gemm p, const lks_matrix &w, const StripInput &input)
{
    const StripSchedule best = choose_strip_schedule(p, w, {Products::TILE...}, d.multiprocessors);
    const unsigned mask = p.join(best.most_leaves);

    ((best.tile.tokens == Products::TILE.tokens ? launch_strips<Products>(d, p, w, input, best.tile)
                                                : void()),
     ...);
    return mask;
}

} // namespace lks
