/* A model of the time of strips.cuh's GEMMs, in cycles, and the search over it. The constants are
 * fitted to timings of Llama-3.1-8B's four shapes on an H100. Only the ranking matters. */
#include "kernels/cuda/gemm/strip_tiling.cuh"

namespace lks
{
namespace
{

constexpr double FROM_L2 = 4300, INTO_ONE_BLOCK = 56; /* bytes a cycle */
constexpr double ALONE = 180; /* what a warpgroup waits in a stage, unless others fill that time */

/* Of one warpgroup and one stage. Few tokens leave the tensor cores waiting for the decoding. */
double busy_cycles(const lks_matrix &w, int tokens)
{
    const bool plain_int4 = w.format == LKS_MATRIX_UINT4 && w.narrow_scales;
    const double decoding = plain_int4 ? 200 : w.format == LKS_MATRIX_MXFP4 ? 260 : 400;

    return w.fp8_input ? 80 + 2.1 * tokens : std::max(decoding + 2.0 * tokens, 30 + 4.0 * tokens);
}

double cycles(const Gemm &p, const lks_matrix &w, const Tile &tile, int multiprocessors)
{
    const Tasks tasks(p, tile, multiprocessors);
    const double stages = double(p.k) / p.n_subtrees / STRIP_STAGE_K;

    /* For one stage. */
    const double x_bytes = STRIP_STAGE_K * tasks.tokens * (w.fp8_input ? 1 : 2);
    const double w_bytes =
        STRIP_STAGE_K * tile.groups * TILE_ROWS * lks_traits_of(w.format).bits / 8;
    const double busy = busy_cycles(w, tile.tokens);
    const double stage =
        std::max({tile.groups * busy, busy + ALONE, (x_bytes + w_bytes) / INTO_ONE_BLOCK});

    const double block = tasks.rounds * stages * stage;
    const double l2 = tasks.count * stages * (x_bytes + PAIR * w_bytes) / FROM_L2;
    const double stores = tasks.rounds * (500 + 8 * tasks.tokens);
    const double joins = tasks.rounds * (p.n_leaves / p.n_subtrees - 1) * (100 + 2 * tasks.tokens);
    const double partials = (p.n_subtrees - 1) * (200 + 4.0 * p.rows * p.n / FROM_L2);

    return std::max(block, l2) + 0.1 * (block + l2) + stores + joins + partials;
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
                const double cost = cycles(p, w, {groups, tile.tokens, 1}, multiprocessors);

                if (cost < least) {
                    least = cost;
                    best = {tile.tokens, groups, most};
                }
            }
            if (tile.tokens >= p.most_tokens())
                break;
        }
    }
    return best;
}

} // namespace lks
