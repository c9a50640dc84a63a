/* A model of the Hopper GEMM's time, in cycles, and the search over it. The constants are fitted
 * to timings of Llama-3.1-8B's four shapes on an H200. Only the ranking matters. */
#include "kernels/cuda/gemm/tiling.cuh"

#include <algorithm>

namespace lks
{
namespace
{

/* Bytes a cycle. */
constexpr double FROM_MEMORY = 2000, FROM_L2 = 4300, INTO_ONE_BLOCK = 56, IN_SHARED = 142;
constexpr double LAUNCH_CYCLES = 6000;

/* The slowest of one block, L2 and memory, and then what nothing hides: the stores, and reading
 * back partial results. */
double cycles(const Gemm &p, const Tile &tile, int multiprocessors)
{
    const Tasks tasks(p, tile, multiprocessors);
    const double rows = tile.groups * TILE_ROWS, k = double(p.k) / p.n_subtrees;
    const int matrices = p.grouped() ? std::min(p.grouping.experts, tasks.token_tiles) : 1;

    /* For one k. A block does 2,048 multiply-adds a cycle; each warpgroup reads both operands. */
    const double multiply = rows * tile.tokens / 2048, load = 2 * (rows + tasks.tokens);
    const double shared = load + 2 * (rows + tile.groups * tile.tokens);
    const double block =
        tasks.rounds * k * std::max({multiply, load / INTO_ONE_BLOCK, shared / IN_SHARED});
    const double l2 = 2 * k * (tasks.columns + tasks.tokens) * tasks.count / FROM_L2;
    const double memory = 2.0 * p.k * p.n * matrices / FROM_MEMORY;
    const double stores = tasks.rounds * (500 + 8 * tasks.tokens);

    /* With many tokens, a partial result for every leaf slows the rest of the layer too. */
    const double crowding = p.n_subtrees == LKS_LEAVES && p.rows > 128 ? 1.5 : 1;
    const double partials = crowding * 4 * p.rows * p.n * (p.n_subtrees - 1) / FROM_L2;

    /* An H200's memory needs loads in flight from nearly every multiprocessor. With few tokens,
     * more subtrees are a cheap way to get them. */
    const double idle = 1 - double(tasks.pairs_to_launch(p)) / tasks.pairs;
    const double cost_of_idle = p.n_leaves == 1 || p.rows > 64 ? 0 : p.rows > 16 ? 0.2 : 0.3;
    const double starved = cost_of_idle * idle * memory;

    /* A limit that is nearly reached slows the others too. */
    return std::max({block, l2, memory}) + 0.1 * (block + l2) + stores + partials + starved;
}

struct Choice {
    size_t tile;
    double cycles;
};

Choice choose_tile(const Gemm &p, int multiprocessors)
{
    const int too_wide = 2 * std::max(p.most_tokens(), TILES[0].tokens);
    Choice best = {0, INFINITY};

    for (size_t i = 0; i < LKS_COUNT(TILES) && TILES[i].tokens < too_wide; i++) {
        const double cost = cycles(p, TILES[i], multiprocessors);

        /* Loading past the edge is slow, and for so few weight rows most loads would. */
        const bool overhangs = TILES[i].groups > 1 && PAIR * TILES[i].groups * TILE_ROWS > p.n;

        if (cost < best.cycles && (p.grouped() ? TILES[i].tokens >= p.grouping.tokens : !overhangs))
            best = {i, cost};
    }
    return best;
}

} // namespace

Schedule choose_schedule(Gemm p, int multiprocessors)
{
    Schedule best = {};
    double least = INFINITY;
    const auto offer = [&](const Schedule &schedule, double cost) {
        if (cost < least) {
            least = cost;
            best = schedule;
        }
    };

    for (int most = lks_subtree_leaves(0, p.n_leaves, LKS_LEAVES); most >= 1; most /= 2) {
        p.join(most);

        const Choice whole = choose_tile(p, multiprocessors);
        const Tasks tasks(p, TILES[whole.tile], multiprocessors);
        const int in_full_rounds = (tasks.rounds - 1) * tasks.pairs;
        const int columns = in_full_rounds / (tasks.count / tasks.column_tiles) * tasks.columns;

        offer({most, p.n, whole.tile, 0}, whole.cycles);
        if (columns == 0 || p.grouped())
            continue;
        const Choice rest = choose_tile(p.columns(columns, p.n - columns), multiprocessors);
        const double main = cycles(p.columns(0, columns), TILES[whole.tile], multiprocessors);
        offer({most, columns, whole.tile, rest.tile}, main + LAUNCH_CYCLES + rest.cycles);
    }
    return best;
}

} // namespace lks
