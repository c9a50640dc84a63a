/* Folds the states that decode left for the heads that it cut. See attention.cuh for the maths and
 * the order.
 *
 * A warp takes 128 columns of a row, and N states at a time. A maximum has no order, so each lane
 * works out one state's Fold from a scan, and only the multiply-adds are left to run in turn. */
#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/block_reduce.cuh"
#include "kernels/cuda/fp8.cuh"

namespace lks
{
namespace
{

constexpr int MERGE_COLUMNS = 128, MERGE_WARPS = 4, FEW_STATES = 8;
constexpr int SMALL_BLOCK = 256; /* whose threads have the registers for more states */

/* One row's states, of which a lane folds four columns. */
class CutRow
{
  public:
    /* Reads only what may be read before pdl_wait(). */
    __device__ __forceinline__ CutRow(const Attention &a, const Merge &merge, int row, int head,
                                      int first_column)
        : head_dim(a.heads.head_dim), column(min(first_column, head_dim - 4)),
          stride(merge.seq.q_len * a.heads.group * (head_dim + 4)), count(merge.count),
          states(a.plan.states + int64_t(merge.first_state + row) * (head_dim + 4)),
          sink(a.sinks ? a.sinks[head] : -INFINITY)
    {
    }

    /* The lane's columns of the output. */
    template <class T, int N>
    __device__ __forceinline__ uint2 fold() const
    {
        RowState total;
        float4 o = {};

#pragma unroll 1
        for (int first = 0; first < count; first += N)
            fold_some<N>(states + int64_t(first) * stride, min(count - first, N), total, o);

        const float inverse = total.inverse(sink);
        return {pack<T>(o.x * inverse, o.y * inverse), pack<T>(o.z * inverse, o.w * inverse)};
    }

  private:
    template <int N>
    __device__ __forceinline__ void fold_some(const float *from, int n, RowState &total,
                                              float4 &o) const
    {
        const int lane = threadIdx.x % 32;
        /* A lane past the end stands for a masked span, which changes nothing. */
        const float2 ml =
            lane < n ? __ldcg(reinterpret_cast<const float2 *>(from + lane * stride + head_dim))
                     : float2{-INFINITY, 0};
        float4 part[N];

#pragma unroll
        for (int i = 0; i < N && (i % FEW_STATES || i < n); i++)
            part[i] =
                __ldcg(reinterpret_cast<const float4 *>(from + min(i, n - 1) * stride + column));

        const float through = fmaxf(total.m, warp_scan(ml.x, Max()));
        const float before = __shfl_up_sync(ALL_LANES, through, 1);
        const Fold mine = Fold::of(lane ? before : total.m, ml.x);

        total.m = __shfl_sync(ALL_LANES, through, 31);
#pragma unroll
        for (int i = 0; i < N && (i % FEW_STATES || i < n); i++) {
            const Fold f = {__shfl_sync(ALL_LANES, mine.keep, i),
                            __shfl_sync(ALL_LANES, mine.add, i)};

            total.l = f(total.l, __shfl_sync(ALL_LANES, ml.y, i));
            o = {f(o.x, part[i].x), f(o.y, part[i].y), f(o.z, part[i].z), f(o.w, part[i].w)};
        }
    }

    int head_dim, column, stride, count;
    const float *states;
    float sink;
};

struct MergeArgs {
    Attention a;
    int most_rows, slices;
};

/* Launch: a warp for each slice of each row that may be cut. */
template <class T, int N>
__global__ void __launch_bounds__(32 * MERGE_WARPS, N == FEW_STATES ? 8 : 1)
    merge_heads(const __grid_constant__ MergeArgs args)
{
    const Attention &a = args.a;
    const int job = threadIdx.x / 32 * gridDim.x + blockIdx.x;
    const int per_merge = args.most_rows * args.slices, row = job % per_merge / args.slices;
    const int column = job % args.slices * MERGE_COLUMNS + threadIdx.x % 32 * 4;

    pdl_launch_dependents();
    if (job >= *a.plan.n_merges * per_merge) {
        if (job == 0)
            pdl_wait();
        return;
    }

    const Merge merge = a.plan.merges[job / per_merge];
    const Query mine(a, merge.seq, merge.head, row);
    if (!mine.valid)
        return pdl_wait();

    const CutRow cut(a, merge, row, mine.head, column);
    pdl_wait();
    const uint2 four = cut.fold<T, N>();
    if (column < a.heads.head_dim)
        *reinterpret_cast<uint2 *>(mine.out(a) + column) = four;
}

struct RoundingArgs {
    Attention a;
    lks_attention_fp8 to;
    int leaves_each;
};

/* Of sizes, whose bits keep their order. */
__device__ __forceinline__ float warp_top(float size)
{
    return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(size)));
}

/* Merges, and rounds every row as hopper_fp8.cu would.
 * Launch: a block for each token and few leaves, and a warp for each 128 columns. */
template <class T, int N>
__global__ void __launch_bounds__(N == FEW_STATES ? LKS_ATTENTION_FP8_COLUMNS / 4 : SMALL_BLOCK)
    merge_and_round(const __grid_constant__ RoundingArgs args)
{
    __shared__ float tops[32];
    const Attention &a = args.a;
    const int *bounds = args.to.bounds, columns = bounds[args.to.n_leaves];
    const int token = blockIdx.x, lane = threadIdx.x % 32;
    const int first_leaf = blockIdx.y * args.leaves_each, first = bounds[first_leaf];
    const int end = bounds[min(first_leaf + args.leaves_each, args.to.n_leaves)];
    const int column = first + 4 * threadIdx.x, head = column / a.heads.head_dim;
    const int64_t at = int64_t(token) * columns + column;
    uint2 *out = reinterpret_cast<uint2 *>(static_cast<T *>(a.out) + at);
    int leaf = first_leaf;

    pdl_launch_dependents();
    if (column >= end)
        return pdl_wait();
    while (column >= bounds[leaf + 1])
        leaf++;

    const int in_group = a.heads.phase + head;
    const int index = a.plan.merge_of[token * a.heads.kv_heads + in_group / a.heads.group];
    const Merge merge = index < 0 ? Merge{} : a.plan.merges[index];
    const CutRow cut(a, merge,
                     (token - merge.seq.q_start) * a.heads.group + in_group % a.heads.group, head,
                     column % a.heads.head_dim);
    pdl_wait();

    const uint2 four = index < 0 ? __ldcg(out) : cut.fold<T, N>();
    const Float8 x = unpack<T>(uint4{four.x, four.y, 0, 0});
    if (index >= 0)
        *out = four;
    const float top = warp_top(largest(x, LKS_FP8_FLOOR));
    if (lane == 0)
        tops[threadIdx.x / 32] = top;
    __syncthreads();

    const int there = first + lane * MERGE_COLUMNS;
    const Fp8Rounding rounding = {
        warp_top(there >= bounds[leaf] && there < bounds[leaf + 1] ? tops[lane] : 0)};
    const uint32_t own = rounding.codes(x).x, right = __shfl_down_sync(ALL_LANES, own, 2);
    if (lane % 4 < 2)
        static_cast<uint2 *>(args.to.scratch)[at / 16 * 2 + lane % 2] = interleave(own, right);
    if (column == bounds[leaf])
        fp8_scales(args.to.scratch, gridDim.x, columns)[leaf * fp8_rows(gridDim.x) + token] =
            rounding.scale();
}

/* The columns of the widest run of so many leaves. */
int widest(const lks_attention_fp8 &to, int leaves)
{
    int most = 0;

    for (int i = 0; i < to.n_leaves; i += leaves)
        most = LKS_MAX(most, to.bounds[LKS_MIN(i + leaves, to.n_leaves)] - to.bounds[i]);
    return most;
}

/* The fewer the heads, the more states each may have. Otherwise a small N is best, as it leaves the
 * next GEMM the registers to start beside this kernel. */
int states_at_once(const Device &d, const lks_attention_batch &batch)
{
    const int heads = batch.n_seqs * batch.limits.heads.kv_heads;

    return 4 * heads <= d.multiprocessors ? 32 : heads <= d.multiprocessors ? 16 : FEW_STATES;
}

} // namespace

void merge_states(Device &d, const lks_attention_batch &batch, const Attention &a)
{
    const int rows = LKS_MIN(batch.max_q_len * a.heads.group, DECODE_ROWS);
    const int slices = LKS_CEIL_DIV(a.heads.head_dim, MERGE_COLUMNS);
    const int jobs = LKS_MIN(batch.rows * a.heads.kv_heads, a.plan.n_items) * rows * slices;
    /* Few jobs may be long ones, so each gets a multiprocessor's bandwidth. */
    const int blocks = LKS_MAX(LKS_CEIL_DIV(jobs, MERGE_WARPS), LKS_MIN(jobs, d.multiprocessors));

    with_size<FEW_STATES, 16, 32>(states_at_once(d, batch), [&](auto states) {
        constexpr int N = decltype(states)::value;

        d.launch("decode attention", {blocks, 32 * MERGE_WARPS},
                 LKS_FOR_DTYPE(batch.dtype, merge_heads<T, N>), MergeArgs{a, rows, slices});
    });
}

void merge_states_to_fp8(Device &d, const lks_attention_batch &batch, const Attention &a,
                         const lks_attention_fp8 &to)
{
    int each = 1;

    /* A GEMM's shared memory leaves a multiprocessor room for two other blocks. */
    while (batch.rows * LKS_CEIL_DIV(to.n_leaves, each) > 2 * d.multiprocessors &&
           each < to.n_leaves && widest(to, 2 * each) <= LKS_ATTENTION_FP8_COLUMNS)
        each *= 2;

    const Grid grid = {dim3(batch.rows, LKS_CEIL_DIV(to.n_leaves, each)), widest(to, each) / 4};
    const int at_once = grid.threads <= SMALL_BLOCK ? states_at_once(d, batch) : FEW_STATES;
    with_size<FEW_STATES, 16, 32>(at_once, [&](auto states) {
        constexpr int N = decltype(states)::value;

        d.launch("decode attention", grid, LKS_FOR_DTYPE(batch.dtype, merge_and_round<T, N>),
                 RoundingArgs{a, to, each});
    });
}

} // namespace lks
