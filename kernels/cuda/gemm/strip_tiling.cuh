/* How the Hopper GEMMs for quantised weights cut their work. It is about speed alone. */
#pragma once

#include <algorithm>
#include <initializer_list>

#include "kernels/cuda/gemm/tiling.cuh"

namespace lks
{

constexpr int STRIP_STAGE_K = 128;

/* A kernel's tile: so many tokens, by any number of groups of 64 weight rows up to a limit. */
struct StripTile {
    int tokens, most_groups;
};

struct StripSchedule {
    int tokens, groups;
    int most_leaves; /* in one task */
};

/* `tiles` go from narrow to wide. */
StripSchedule choose_strip_schedule(Gemm p, const lks_matrix &w,
                                    std::initializer_list<StripTile> tiles, int multiprocessors);

} // namespace lks
