/* Folds the states that decode left for the heads that it cut. See attention.cuh for the maths and
 * the order.
 *
 * Launch: a warp for each 64 columns of each row, so that even one long sequence spreads over many
 *         multiprocessors. States come 32 at a time. A maximum has no order, so each lane works out
 *         one state's Fold from a scan, and only the multiply-adds are left to run in turn. */
#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/block_reduce.cuh"

namespace lks
{
namespace
{

constexpr int THREADS = 128, WARPS = THREADS / 32, COLUMNS = 64;

struct Args {
    Attention a;
    int most_rows, slices;
};

/* Folds `count` states, at most N, that are `stride` floats apart. */
template <int N>
__device__ __forceinline__ void fold_batch(const float *states, int stride, int count, int head_dim,
                                           int column, RowState &total, float2 &o)
{
    const int lane = threadIdx.x % 32;
    const auto load = [&](int i, int at) {
        return *reinterpret_cast<const float2 *>(states + min(i, count - 1) * stride + at);
    };
    /* A lane past the end stands for a masked span, which changes nothing. */
    const float2 ml = lane < count ? load(lane, head_dim) : float2{-INFINITY, 0};
    float2 part[N];

#pragma unroll
    for (int i = 0; i < N; i++)
        part[i] = load(i, column);

    const float through = fmaxf(total.m, warp_scan(ml.x, Max()));
    const float before = __shfl_up_sync(ALL_LANES, through, 1);
    const Fold mine = Fold::of(lane ? before : total.m, ml.x);

    total.m = __shfl_sync(ALL_LANES, through, 31);
#pragma unroll
    for (int i = 0; i < N; i++) {
        const Fold f = {__shfl_sync(ALL_LANES, mine.keep, i), __shfl_sync(ALL_LANES, mine.add, i)};

        total.l = f(total.l, __shfl_sync(ALL_LANES, ml.y, i));
        o = {f(o.x, part[i].x), f(o.y, part[i].y)};
    }
}

template <class T>
__global__ void __launch_bounds__(THREADS, 4) merge_heads(const __grid_constant__ Args args)
{
    const Attention &a = args.a;
    const int head_dim = a.heads.head_dim, per_merge = args.most_rows * args.slices;
    const int jobs = *a.plan.n_merges * per_merge;

    pdl_launch_dependents();
    if (blockIdx.x == 0 && jobs == 0)
        pdl_wait();
    for (int job = threadIdx.x / 32 * gridDim.x + blockIdx.x; job < jobs;
         job += WARPS * gridDim.x) {
        const Merge merge = a.plan.merges[job / per_merge];
        const int row = job % per_merge / args.slices;
        const int column = job % args.slices * COLUMNS + threadIdx.x % 32 * 2;
        const int stride = merge.seq.q_len * a.heads.group * (head_dim + 4);
        const float *states = a.plan.states + int64_t(merge.first_state + row) * (head_dim + 4);
        const Query mine(a, merge.seq, merge.head, row);
        RowState total;
        float2 o = {};

        pdl_wait();
        if (!mine.valid)
            continue;
        const int at = min(column, head_dim - 2);
        int left = merge.count;
        for (; left >= 32; left -= 32, states += 32 * stride)
            fold_batch<32>(states, stride, 32, head_dim, at, total, o);
        if (left > 8)
            fold_batch<32>(states, stride, left, head_dim, at, total, o);
        else if (left > 0)
            fold_batch<8>(states, stride, left, head_dim, at, total, o);
        const float inverse = total.inverse(a, mine);
        if (column < head_dim)
            *reinterpret_cast<uint32_t *>(mine.out(a) + column) =
                pack<T>(o.x * inverse, o.y * inverse);
    }
}

} // namespace

void merge_states(Device &d, lks_dtype dtype, const Attention &a, int most_rows)
{
    d.launch("decode attention", {2 * d.multiprocessors, THREADS},
             LKS_FOR_DTYPE(dtype, merge_heads<T>),
             {a, most_rows, LKS_CEIL_DIV(a.heads.head_dim, COLUMNS)});
}

} // namespace lks
