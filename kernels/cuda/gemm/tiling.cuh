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

/* A GEMM as tasks for pairs of blocks. Of a grouped one's, the host can only guess the number. */
struct Tasks {
    int columns, column_tiles;
    int token_tiles, tokens; /* the rows are shared out evenly */
    int count, pairs, rounds;

    Tasks(const Gemm &p, const Tile &tile, int multiprocessors)
        : columns(PAIR * tile.groups * TILE_ROWS), column_tiles(LKS_CEIL_DIV(p.n, columns)),
          token_tiles(p.grouped() ? p.grouping.likely_tiles : LKS_CEIL_DIV(p.rows, tile.tokens)),
          tokens(p.grouped() ? p.grouping.tokens : LKS_CEIL_DIV(p.rows, token_tiles)),
          count(column_tiles * token_tiles * p.n_subtrees), pairs(multiprocessors / PAIR),
          rounds(LKS_CEIL_DIV(count, pairs))
    {
    }

    /* The fewest that need no more rounds: equal shares end together. */
    int pairs_to_launch(const Gemm &p) const
    {
        return p.grouped() ? LKS_MIN(pairs, p.grouping.most_tiles * column_tiles)
                           : LKS_CEIL_DIV(count, rounds);
    }
};

/* Whether no weight is likely to be loaded twice, so that L2 need not keep it. */
__device__ __forceinline__ bool reads_weights_once(const Gemm &p, int token_tiles)
{
    return token_tiles <= max(1, p.grouping.experts + p.grouping.experts / 2);
}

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

/* A block's way through its tasks. `Args` has the Gemm as `p`, and the `tokens`, `token_tiles`,
 * `column_tiles` and `tasks` of its Tasks. x has `x_rows` rows, and a block takes `block_rows` of
 * the weights.
 *
 * A grouped GEMM's tasks go tile by tile, so that neighbouring tiles run at the same time. */
template <class Args>
class TaskWalk
{
  public:
    __device__ __forceinline__ TaskWalk(const Args &a, int x_rows, int block_rows)
        : a(a), x_rows(x_rows), block_rows(block_rows), count(a.tasks)
    {
        if (!a.p.grouped())
            return;
        a.p.grouping.wait_for_list();
        fetch_tile();
        count = a.p.grouping.count() * a.column_tiles;

        const unsigned last = max(count - 1, 0), rounds = last / pairs + 1;
        pairs = last / rounds + 1; /* as Tasks::pairs_to_launch() would */
        if (index >= pairs)
            count = 0;
    }

    __device__ __forceinline__ bool done() const
    {
        return index >= count;
    }

    __device__ __forceinline__ bool is_last() const
    {
        return index + pairs >= count;
    }

    __device__ __forceinline__ Task task() const
    {
        if (a.p.grouped())
            return {{0, column(column_tile), tile.first, tile.count, tile.expert * a.p.n}, 1};

        const TaskPlace at = place_task(index, a.token_tiles, a.column_tiles);
        /* The last tile overlaps the one before it, and writes the same bits there. */
        const int token = min(at.token_tile * a.tokens, x_rows - a.tokens);
        const int leaf = a.p.subtree[at.subtree];

        return {{leaf, column(at.column_tile), token, min(a.tokens, a.p.rows - token)},
                a.p.subtree[at.subtree + 1] - leaf};
    }

    __device__ __forceinline__ void advance()
    {
        index += pairs;
        if (a.p.grouped() && !done())
            fetch_tile();
    }

  private:
    __device__ __forceinline__ void fetch_tile()
    {
        tile = a.p.grouping.tile(unsigned(index) / a.column_tiles);
        column_tile = unsigned(index) % a.column_tiles;
    }

    /* The last blocks overlap, as the last tokens do: loading past the edge is slow. */
    __device__ __forceinline__ int column(int of_pair) const
    {
        const int last = max(LKS_ROUND_UP(a.p.n, LKS_STRIP_ROWS) - block_rows, 0);

        return min(int(of_pair * PAIR + blockIdx.x % PAIR) * block_rows, last);
    }

    const Args &a;
    const int x_rows, block_rows;
    int count, index = blockIdx.x / PAIR, pairs = gridDim.x / PAIR;
    ExpertTile tile = {}; /* these two in a grouped GEMM */
    int column_tile = 0;
};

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
