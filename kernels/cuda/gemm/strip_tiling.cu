/* A model of the time of strips.cuh's GEMMs, in cycles, and the search over it. The constants are
 * fitted to timings of Llama-3.1-8B's four shapes on an H200. Only the ranking matters. */
#include "kernels/cuda/gemm/strip_tiling.cuh"

namespace lks
{
namespace
{

constexpr double FROM_MEMORY = 2400, FROM_L2 = 4300, INTO_ONE_BLOCK = 56; /* bytes a cycle */
constexpr double ALONE = 180; /* what a warpgroup waits in a slice, unless others fill that time */

/* More than two warpgroups leave no registers for the kernel before them, so they cannot load
 * weights while it runs. */
constexpr double LATE_START = 1500;

/* Of all the warpgroups, for one slice. Few tokens leave the tensor cores waiting for the decoding,
 * which hides latency poorly. */
double slice_cycles(const lks_matrix &w, const Tile &tile)
{
    const bool plain_int4 = w.format == LKS_MATRIX_UINT4 && w.scale_class != LKS_SCALES_ANY;
    const double decoding = plain_int4 ? 150 : w.format == LKS_MATRIX_MXFP4 ? 210 : 350;
    const double busy = w.fp8_input ? 80 + 2.1 * tile.tokens : 30 + 4.0 * tile.tokens;
    const double multiplying = std::max(tile.groups * busy, busy + ALONE);
    const double decoded = tile.groups * (decoding + tile.tokens) + 200 + 320 / tile.depth;

    return w.fp8_input ? multiplying : std::max(multiplying, decoded);
}

double cycles(const Gemm &p, const lks_matrix &w, const Tile &tile, int multiprocessors)
{
    const Tasks tasks(p, tile, multiprocessors);
    const double slices = double(p.k) / p.n_subtrees / SLICE_K;
    const double weight_bytes = lks_traits_of(w.format).bits / 8.0;

    /* For one slice. */
    const double x_bytes = SLICE_K * tasks.tokens * (w.fp8_input ? 1 : 2);
    const double w_bytes = SLICE_K * tile.groups * TILE_ROWS * weight_bytes;
    const double slice = std::max(slice_cycles(w, tile), (x_bytes + w_bytes) / INTO_ONE_BLOCK);

    const double block = tasks.rounds * slices * slice;
    const double l2 = tasks.count * slices * (x_bytes + PAIR * w_bytes) / FROM_L2;
    const double memory = weight_bytes * p.n * p.k / FROM_MEMORY;
    const double stores = tasks.rounds * (500 + 8 * tasks.tokens);
    const double joins = tasks.rounds * (p.n_leaves / p.n_subtrees - 1) * (100 + 2 * tasks.tokens);
    const double partials = (p.n_subtrees - 1) * (200 + 4.0 * p.rows * p.n / FROM_L2);
    const double start = tile.groups > 2 && !p.grouped() ? LATE_START : 0;

    return std::max({block, l2, memory}) + 0.1 * (block + l2) + stores + joins + partials + start;
}

/* A stage costs a few hundred cycles of waiting whatever its depth, but a ring needs several.
 * MXFP4 is so slow to decode that two will do. */
int choose_depth(const lks_matrix &w, const StripTile &tile, int groups)
{
    const int most_stage_bytes = (w.format == LKS_MATRIX_MXFP4 ? 80 : 50) << 10;
    const int column_bytes =
        groups * TILE_ROWS * lks_traits_of(w.format).bits / 8 + tile.tokens * (w.fp8_input ? 1 : 2);
    int depth = std::min(tile.most_depth, w.group / 8); /* or the scales overflow a TMA box */

    while (depth > 1 && depth * SLICE_K * column_bytes > most_stage_bytes)
        depth /= 2;
    return depth;
}

} // namespace

StripSchedule choose_strip_schedule(Gemm p, const lks_matrix &w,
                                    std::initializer_list<StripTile> tiles, int multiprocessors)
{
    StripSchedule best = {};
    double least = INFINITY;

    for (int most = lks_subtree_leaves(0, p.n_leaves, LKS_LEAVES); most >= 1; most /= 2) {
        p.join(most);
        for (const StripTile &tile : tiles) {
            if (p.grouped() && tile.tokens < p.grouping.tokens)
                continue;
            for (int groups = 1; groups <= tile.most_groups; groups++) {
                const Tile candidate = {groups, tile.tokens, choose_depth(w, tile, groups)};
                const double cost = cycles(p, w, candidate, multiprocessors);

                if (cost < least) {
                    least = cost;
                    best = {candidate, most};
                }
            }
            if (tile.tokens >= p.most_tokens())
                break;
        }
    }
    return best;
}

} // namespace lks
