/* Plans a layer of experts, and launches its kernels. The host knows only how many tokens there
 * are, so a graph of these launches serves any routes. */
#include "kernels/cuda/experts/experts.cuh"

#include <algorithm>
#include <cmath>

#include "kernels/fp8_input.h"

namespace lks
{
namespace
{

/* The widths of the GEMMs' tiles, in tokens. */
constexpr int NARROWEST = 8, WIDEST = 256;
constexpr int WIDTHS[] = {NARROWEST, 16, 32, 64, 96, 128, 160, 192, 224, WIDEST};
constexpr int TILE_OVERHEAD = 64; /* what a tile costs beside its tokens, counted in tokens */

/* The cheapest for a busy expert, if routes are spread evenly. It changes no bit. */
int choose_tile_tokens(const Device &d, const Experts &a)
{
    const double mean = double(a.rows) * a.top_k / a.n_experts;
    const int busy = std::min(a.rows, int(std::ceil(mean + 2.5 * std::sqrt(mean))));
    const auto cost = [&](int tokens) {
        const int tiles = LKS_CEIL_DIV(busy, tokens);

        return tiles * TILE_OVERHEAD + (a.narrowing ? busy : tiles * tokens);
    };
    int best = NARROWEST;

    for (const int tokens : WIDTHS)
        if (takes_tiles_of(d, a.up, tokens) && takes_tiles_of(d, a.down, tokens) &&
            !(a.narrowing && tokens > Narrowing::MOST) && cost(tokens) < cost(best))
            best = tokens;
    return std::min(best, a.rows);
}

int routes(const lks_experts_args &a)
{
    return a.rows * a.top_k;
}

/* Each expert's last tile may be short. */
int most_tiles(const lks_experts_args &a, int tile_tokens)
{
    return std::min(routes(a), a.up.experts + routes(a) / tile_tokens);
}

int likely_tiles(const Experts &a)
{
    const double share = double(a.top_k) / a.n_experts, mean = a.rows * share;
    const double touched = a.up.experts * (1 - std::pow(1 - share, a.rows));

    return int(std::ceil(touched * std::ceil(mean / a.tile_tokens)));
}

/* With the gaps between experts, and all that the last tile may load. */
int sorted_rows(const lks_experts_args &a, int tile_tokens)
{
    return routes(a) + std::min(routes(a), a.up.experts) * (Grouping::TILE_ALIGNMENT - 1) +
           LKS_ROUND_UP(tile_tokens, NARROWEST);
}

/* Points the arrays into the workspace, and returns its size. That never shrinks as rows grow. */
size_t lay_out(Experts &a)
{
    const size_t rows = a.rows, sorted = sorted_rows(a, WIDEST), row_bytes = 2 * a.hidden;
    const int widest = std::max(a.hidden, a.shared.down.k);
    size_t used = 0;
    const auto carve = [&](auto *&array, size_t bytes) {
        array = reinterpret_cast<std::decay_t<decltype(array)>>(uintptr_t(a.workspace) + used);
        used += LKS_ROUND_UP(bytes, 256);
    };

    a.logit_stride = LKS_ROUND_UP(a.n_experts, 8);
    a.shared_row =
        int(std::max(sorted, lks_fp8_input_bytes(int(sorted), a.hidden) / row_bytes + 1));
    carve(a.logits, rows * a.logit_stride * sizeof(float));
    carve(a.place, routes(a) * sizeof(int32_t));
    carve(a.n_tiles, sizeof(int));
    carve(a.tiles, routes(a) * sizeof(ExpertTile));
    carve(a.sources, sorted * sizeof(int32_t));
    carve(a.sorted, (a.shared_row + (a.shared.down.k ? a.n_leaves * rows : 0)) * row_bytes);
    carve(a.activated, 2 * std::max(sorted * a.down.k, rows * a.shared.down.k));
    carve(a.fp8_scratch, std::max(lks_fp8_input_bytes(int(sorted), a.down.k),
                                  lks_fp8_input_bytes(a.rows, widest)));
    return used;
}

Experts describe(const lks_experts_args &args)
{
    Experts a = {};

    static_cast<lks_experts_args &>(a) = args;
    a.first_expert = lks_first_expert(&args);
    return a;
}

lks_gemm_args product(const Experts &a, const void *x, int rows, const lks_matrix &w, void *out,
                      int out_stride, lks_epilogue epilogue)
{
    lks_gemm_args args = {};

    args.dtype = a.dtype;
    args.epilogue = epilogue;
    args.rows = rows;
    args.x = x;
    args.w = w;
    args.out = out;
    args.out_stride = out_stride;
    args.limit = a.limit;
    args.fp8_scratch = a.fp8_scratch;
    return args;
}

void run_router(Device &d, const Experts &a)
{
    const lks_gemm_args logits =
        product(a, a.router.x, a.rows, a.router.w, a.logits, a.logit_stride, LKS_EPILOGUE_F32);

    gemm(&d, &logits);
}

void run_routed(Device &d, const Experts &a)
{
    const int rows = sorted_rows(a, a.tile_tokens);
    lks_gemm_args up = product(a, a.sorted, rows, a.up, a.activated, a.down.k, a.epilogue);
    Grouping grouping = {a.up.experts,    a.tile_tokens, most_tiles(a, a.tile_tokens),
                         likely_tiles(a), false,         a.tiles,
                         a.n_tiles,       nullptr,       0};

    up.bias = a.up_bias;
    if (a.up.fp8_input) {
        up.x = a.x;
        up.fp8_scratch = a.sorted;
        grouping.sources = a.sources;
        grouping.source_rows = a.rows;
    }
    grouped_gemm(d, up, grouping);
    grouping.settled = true;
    grouping.sources = nullptr;
    grouped_gemm(d, product(a, a.activated, rows, a.down, a.sorted, a.hidden, LKS_EPILOGUE_PLAIN),
                 grouping);
}

void run_shared(Device &d, const Experts &a)
{
    lks_gemm_args up =
        product(a, a.x, a.rows, a.shared.up, a.activated, a.shared.down.k, a.epilogue);
    lks_row_parallel_gemm_args down = {};

    if (a.shared.fp8_x) {
        up.fp8_scratch = a.shared.fp8_x;
        up.fp8_ready = true;
    }
    down.dtype = a.dtype;
    down.rows = a.rows;
    down.first_leaf = a.first_leaf;
    down.n_leaves = a.n_leaves;
    std::copy_n(a.shared.bounds, a.n_leaves + 1, down.bounds);
    down.x = a.activated;
    down.w = a.shared.down;
    down.out = static_cast<uint16_t *>(a.sorted) + int64_t(a.shared_row) * a.hidden;
    down.fp8_scratch = a.fp8_scratch;
    down.leaves_apart = true;
    gemm(&d, &up);
    row_parallel_gemm(&d, &down);
}

} // namespace

size_t experts_workspace(lks_device *, const lks_experts_args *args)
{
    Experts a = describe(*args);

    return lay_out(a);
}

void experts(lks_device *dev, const lks_experts_args *args)
{
    Device &d = device(dev);
    Experts a = describe(*args);

    if (!a.rows)
        return;
    lay_out(a);
    a.narrowing = narrows_tiles(d, a.up, a.dtype);
    a.tile_tokens = choose_tile_tokens(d, a);
    if (a.shared.down.k)
        run_shared(d, a);
    if (a.router.x)
        run_router(d, a);
    route_and_sort(d, a);
    if (a.up.experts)
        run_routed(d, a);
    else
        d.serialize(); /* No grouped GEMM stands between the sort and the sum. */
    sum_experts(d, a);
}

} // namespace lks
