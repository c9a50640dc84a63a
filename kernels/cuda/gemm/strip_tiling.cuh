/* How the Hopper GEMMs for quantised weights cut their work. It is about speed alone. */
#pragma once

#include <algorithm>
#include <initializer_list>

#include "kernels/cuda/gemm/tiling.cuh"

namespace lks
{

constexpr int SLICE_K = 128; /* A Tile's depth counts slices here. */

/* A kernel's tile: so many tokens, by any number of groups and any depth up to these limits. */
struct StripTile {
    int tokens, most_groups, most_depth;
};

struct StripSchedule {
    Tile tile;
    int most_leaves; /* in one task */
};

/* `tiles` go from narrow to wide. */
StripSchedule choose_strip_schedule(Gemm p, const lks_matrix &w,
                                    std::initializer_list<StripTile> tiles, int multiprocessors);

} // namespace lks
