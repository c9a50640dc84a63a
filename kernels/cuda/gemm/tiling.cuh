/* How the Hopper GEMM cuts its work. Every choice gives the same bits, so this is about speed
 * alone. */
#pragma once

#include "kernels/cuda/gemm/gemm.cuh"

namespace lks
{

/* What one block computes at a time. */
struct Tile {
    int groups; /* of 64 weight rows */
    int tokens;
    int depth; /* tiles of 64 k in a stage; narrow tiles need several to pay for a barrier */
};

constexpr Tile TILES[] = {
    {1, 8, 4},   {1, 16, 4},  {1, 32, 2},  {2, 32, 2},  {1, 64, 2},  {2, 64, 2},  {2, 96, 1},
    {2, 128, 1}, {3, 128, 1}, {2, 160, 1}, {2, 192, 1}, {2, 224, 1}, {2, 256, 1},
};

constexpr int PAIR = 2; /* blocks in a cluster */

/* A GEMM as tasks for pairs of blocks. */
struct Tasks {
    int columns, column_tiles;
    int token_tiles, tokens; /* the rows are shared out evenly */
    int count, pairs, rounds;

    Tasks(const Gemm &p, const Tile &tile, int multiprocessors)
        : columns(PAIR * tile.groups * TILE_ROWS), column_tiles(LKS_CEIL_DIV(p.n, columns)),
          token_tiles(LKS_CEIL_DIV(p.rows, tile.tokens)), tokens(LKS_CEIL_DIV(p.rows, token_tiles)),
          count(column_tiles * token_tiles * p.n_subtrees), pairs(multiprocessors / PAIR),
          rounds(LKS_CEIL_DIV(count, pairs))
    {
    }
};

struct Task {
    TileCoord at;
    int leaves;
};

struct TaskPlace {
    int subtree, token_tile, column_tile;
};

/* Tasks that run at the same time form a band of a few token tiles, so that they share both
 * weights and tokens in L2. */
__device__ __forceinline__ TaskPlace place_task(int index, int token_tiles, int column_tiles)
{
    constexpr int BAND = 8;
    const int tile = index % (token_tiles * column_tiles);
    const int band = tile / (BAND * column_tiles) * BAND;
    const int width = min(BAND, token_tiles - band), in_band = tile - band * column_tiles;

    return {index / (token_tiles * column_tiles), band + in_band % width, in_band / width};
}

/* Where the last round of tasks would leave much of the GPU idle, the columns past the full rounds
 * go to a second launch with smaller tiles. */
struct Schedule {
    int most_leaves; /* in one task */
    int main_columns;
    size_t main_tile, rest_tile; /* in TILES */
};

/* A tile of k may not reach into the next leaf. Past the last leaf it reads zeros. */
inline bool hopper_serves(const Gemm &p)
{
    for (int i = 0; i < p.n_leaves; i++)
        if (p.bounds[i] % TILE_K != 0 || p.bounds[i] == p.bounds[i + 1])
            return false;
    return true;
}

Schedule choose_schedule(Gemm p, int multiprocessors);

} // namespace lks
