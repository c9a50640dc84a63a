/* Adds each token's experts into leaves, and joins the leaves. See lks_experts_args for the order.
 *
 * Launch: a block for each token, and a thread for each eight columns. A term is a row to add: one
 *         route's, or one leaf of the shared expert. Every warp keeps the terms in its lanes.
 * Order:  in the shared expert's gate, thread i sums its columns in ascending order: 8i to 8i + 7,
 *         then those one block further. block_reduce joins the threads. */
#include "kernels/cuda/block_reduce.cuh"
#include "kernels/cuda/experts/experts.cuh"

namespace lks
{
namespace
{

constexpr int MOST_THREADS = 512, IN_FLIGHT = 8;

static_assert(LKS_MAX_ACTIVE_EXPERTS + LKS_LEAVES <= 32);

struct Term {
    static constexpr int SHARED = LKS_MAX_EXPERTS; /* as an expert: after all the others */

    int leaf = LKS_LEAVES; /* counted from the rank's first; LKS_LEAVES where there is no term */
    int expert = 0, row = 0;
    float weight = 0;

    __device__ __forceinline__ int key() const
    {
        return leaf << 16 | expert;
    }

    __device__ __forceinline__ Term of_lane(int lane) const
    {
        const int both = __shfl_sync(ALL_LANES, key(), lane);

        return {both >> 16, both & 0xffff, __shfl_sync(ALL_LANES, row, lane),
                __shfl_sync(ALL_LANES, weight, lane)};
    }
};

template <class T>
__device__ __forceinline__ float shared_gate(const Experts &a, int64_t token)
{
    float logit = 0;

    if (!a.shared.gate || !a.shared.down.k)
        return 1;
    for (int column = 8 * threadIdx.x; column < a.hidden; column += 8 * blockDim.x) {
        const Float8 x = unpack<T>(half8(a.x, token * a.hidden + column));
        const Float8 w = float8(a.shared.gate, column);

#pragma unroll
        for (int i = 0; i < 8; i++)
            logit = fmaf(w.at[i], x.at[i], logit);
    }
    return gate(1, block_reduce(logit, Sum()));
}

__device__ __forceinline__ Term find_term(const Experts &a, int token, float shared_weight)
{
    const int lane = threadIdx.x % 32, route = token * a.top_k + lane;

    if (lane >= a.top_k) {
        const int leaf = lane - a.top_k;

        if (!a.shared.down.k || leaf >= a.n_leaves)
            return {};
        return {leaf, Term::SHARED, leaf * a.rows + token, shared_weight};
    }

    Term term = {0, a.local(__ldcg(a.ids + route)), __ldcg(a.place + route),
                 __ldcg(a.weights + route)};
#pragma unroll
    for (const int end : a.leaf_end)
        term.leaf += term.expert >= end;
    return term.expert < 0 ? Term{} : term;
}

/* Leaves the i-th term in lane i. Equal ones keep their order. */
__device__ __forceinline__ Term sort_terms(Term term, int count)
{
    const int lane = threadIdx.x % 32;
    int key = term.key() << 5 | lane, from = 31;

#pragma unroll 1
    for (int i = 0; i < count; i++) {
        const int least = __reduce_min_sync(ALL_LANES, key);

        key = key == least ? INT_MAX : key;
        from = lane == i ? least % 32 : from;
    }
    return term.of_lane(from);
}

/* Eight columns of one token's leaves, which are finished in turn. */
template <class T>
class Leaves
{
  public:
    __device__ __forceinline__ Leaves(const Experts &a, unsigned starts, int column)
        : a(a), starts(starts), column(column)
    {
    }

    __device__ __forceinline__ void add(Term term, uint4 row)
    {
        Float8 y = unpack<T>(row);

        finish_up_to(term.leaf);
        if (a.down_bias && term.expert != Term::SHARED && column < a.hidden)
            y += float8(a.down_bias, term.expert * a.hidden + column);
#pragma unroll
        for (int i = 0; i < 8; i++)
            sum.at[i] = fmaf(term.weight, y.at[i], sum.at[i]);
    }

    __device__ __forceinline__ void finish_up_to(int end)
    {
#pragma unroll 1
        for (; leaf < end; leaf++) {
            const int start = 31 - __clz(starts & ((2u << leaf) - 1)), index = leaf - start;
            uint4 node = pack<T>(sum);

            sum = {};
            climb(node, index);
            if (starts >> (leaf + 1) & 1 && column < a.hidden)
                half8(a.out, (int64_t(start) * a.rows + blockIdx.x) * a.hidden + column) = node;
        }
    }

  private:
    /* Joins leaf `index` of a subtree to the nodes before it, which wait by their height. */
    __device__ __forceinline__ void climb(uint4 &node, int index)
    {
#pragma unroll
        for (int height = 0; height < 3; height++) {
            if (index >> height & 1) {
                node = add_pairs<T>(waiting[height], node);
            } else {
                waiting[height] = node;
                return;
            }
        }
    }

    const Experts &a;
    const unsigned starts;
    const int column;
    int leaf = 0;
    Float8 sum = {};
    uint4 waiting[3] = {};
};

struct Args {
    Experts a;
    unsigned starts; /* a bit for each subtree's first leaf, and one for the end of the last */
};

template <class T>
__global__ void __launch_bounds__(MOST_THREADS) sum_terms(const __grid_constant__ Args args)
{
    const Experts &a = args.a;

    pdl_launch_dependents();

    const Term unsorted = find_term(a, blockIdx.x, shared_gate<T>(a, blockIdx.x));
    const int count = __popc(__ballot_sync(ALL_LANES, unsorted.leaf < LKS_LEAVES));
    const Term mine = sort_terms(unsorted, count);

    pdl_wait();
#pragma unroll 1
    for (int start = 0; start < a.hidden; start += 8 * blockDim.x) {
        const int column = start + 8 * threadIdx.x;
        Leaves<T> leaves(a, args.starts, column);

#pragma unroll 1
        for (int first = 0; first < count; first += IN_FLIGHT) {
            uint4 rows[IN_FLIGHT] = {};

#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                const Term term = mine.of_lane(first + i);

                if (first + i < count && column < a.hidden)
                    rows[i] = half8(term.expert == Term::SHARED ? a.shared_leaves : a.sorted,
                                    int64_t(term.row) * a.hidden + column);
            }
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                if (first + i < count)
                    leaves.add(mine.of_lane(first + i), rows[i]);
        }
        leaves.finish_up_to(a.n_leaves);
    }
}

} // namespace

void sum_experts(Device &d, const Experts &a)
{
    const unsigned mask = lks_subtree_mask(a.first_leaf, a.first_leaf + a.n_leaves, LKS_LEAVES);
    const int threads = LKS_MIN(MOST_THREADS, LKS_ROUND_UP(a.hidden / 8, 32));

    d.launch("summing experts", {a.rows, threads}, LKS_FOR_DTYPE(a.dtype, sum_terms<T>),
             Args{a, mask >> a.first_leaf | 1u << a.n_leaves});
}

} // namespace lks
