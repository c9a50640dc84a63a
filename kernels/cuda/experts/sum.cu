/* Adds each token's experts into leaves, and joins the leaves. See lks_experts_args for the order.
 *
 * Launch: a block for each token, run of columns and subtree, and a thread for each eight columns.
 *         A term is a row to add: one route's, or one leaf of the shared expert. Each warp sorts
 *         the terms into its lanes while the down product still runs.
 * Order:  in the shared expert's gate, thread i sums its columns in ascending order: 8i to 8i + 7,
 *         then those one block further. block_reduce joins the threads. */
#include "kernels/cuda/block_reduce.cuh"
#include "kernels/cuda/experts/experts.cuh"

namespace lks
{
namespace
{

constexpr int MOST_THREADS = 512, BIASED_THREADS = 128, HEIGHTS = 3;

static_assert(LKS_LEAVES == 1 << HEIGHTS && LKS_MAX_ACTIVE_EXPERTS + LKS_LEAVES < 32);

struct Args : Experts {
    int leaf_end[LKS_LEAVES];    /* the expert after the last of each of the rank's leaves */
    int subtree[LKS_LEAVES + 1]; /* as in Gemm */
};

struct Term {
    static constexpr int SHARED = LKS_MAX_EXPERTS; /* as an expert: after all the others */

    int leaf, expert;
    int row; /* of `sorted`, which the shared expert's leaves follow */
    float weight;
};

template <class T>
__device__ __forceinline__ float shared_gate(const Experts &a, int64_t token)
{
    float logit = 0;

    if (!a.shared.gate || !a.shared.down.k)
        return 1;
#pragma unroll 1
    for (int column = 8 * threadIdx.x; column < a.hidden; column += 8 * blockDim.x) {
        const Float8 x = unpack<T>(half8(a.x, token * a.hidden + column));
        const Float8 w = float8(a.shared.gate, column);

#pragma unroll
        for (int i = 0; i < 8; i++)
            logit = fmaf(w.at[i], x.at[i], logit);
    }
    return gate(1, block_reduce(logit, Sum()));
}

/* This lane's. Its leaf is counted from the rank's first, and is past the last if there is none. */
__device__ __forceinline__ Term find_term(const Args &a, int token, float shared_weight)
{
    const int lane = threadIdx.x % 32, route = token * a.top_k + lane;

    if (lane >= a.top_k) {
        const int leaf = a.shared.down.k ? lane - a.top_k : LKS_LEAVES;

        return {leaf, Term::SHARED, a.shared_row + leaf * a.rows + token, shared_weight};
    }

    Term term = {0, a.local(__ldcg(a.ids + route)), __ldcg(a.place + route),
                 __ldcg(a.weights + route)};
#pragma unroll
    for (const int end : a.leaf_end)
        term.leaf += unsigned(term.expert) >= end;
    return term;
}

/* The terms of one subtree, with the i-th in lane i. */
struct Terms {
    Term mine;
    int count;

    /* Bit i: the node of this height that holds term i has no later term. A leaf's height is 0. */
    unsigned ends[HEIGHTS + 1];

    __device__ __forceinline__ Terms(Term term, int first_leaf, int leaves)
    {
        const int lane = threadIdx.x % 32;
        const unsigned leaf = term.leaf - first_leaf;
        int key = leaf < leaves ? (leaf << 16 | term.expert) << 5 | lane : INT_MAX;
        int kept = leaves << 21;

        count = __popc(__ballot_sync(ALL_LANES, key != INT_MAX));
#pragma unroll 1
        for (int i = 0; i < count; i++) {
            const int least = __reduce_min_sync(ALL_LANES, key);

            key = key == least ? INT_MAX : key;
            kept = lane == i ? least : kept;
        }
        mine = {kept >> 21, kept >> 5 & 0xffff, __shfl_sync(ALL_LANES, term.row, kept),
                __shfl_sync(ALL_LANES, term.weight, kept)};
        if (lane >= count)
            mine.row = 0; /* It is loaded all the same, which is quicker than a test. */

        const int differences = mine.leaf ^ __shfl_down_sync(ALL_LANES, mine.leaf, 1);
#pragma unroll
        for (int height = 0; height <= HEIGHTS; height++)
            ends[height] = __ballot_sync(ALL_LANES, differences >> height);
    }
};

/* Eight columns of a subtree. A node waits at its height for its right sibling; where none waits,
 * zeros stand for a sibling that has no terms. */
template <class T>
struct Subtree {
    Float8 leaf = {};
    uint4 waiting[HEIGHTS] = {}, newest = {};

    __device__ __forceinline__ void add(const Terms &terms, int i, const Float8 &y)
    {
        const float weight = __shfl_sync(ALL_LANES, terms.mine.weight, i);

#pragma unroll
        for (int c = 0; c < 8; c++)
            leaf.at[c] = fmaf(weight, y.at[c], leaf.at[c]);
        if (terms.ends[0] >> i & 1) {
            newest = pack<T>(leaf);
            leaf = {};
            climb<0>(terms, i);
        }
    }

    template <int HEIGHT>
    __device__ __forceinline__ void climb(const Terms &terms, int i)
    {
        if constexpr (HEIGHT < HEIGHTS) {
            const bool climbs = terms.ends[HEIGHT + 1] >> i & 1;
            const uint4 node = newest;

            if (climbs)
                newest = add_pairs<T>(waiting[HEIGHT], node);
            waiting[HEIGHT] = climbs ? uint4{} : node;
            if (climbs)
                climb<HEIGHT + 1>(terms, i);
        }
    }
};

template <class T, bool BIASED>
__global__ void __launch_bounds__(MOST_THREADS, BIASED ? 1 : 2)
    sum_terms(const __grid_constant__ Args a)
{
    constexpr int IN_FLIGHT = BIASED ? 4 : 8;
    const int token = blockIdx.x, first_leaf = a.subtree[blockIdx.z];
    /* Spare threads repeat the last columns: their warps need them for the shuffles. */
    const int column = min(8 * (blockIdx.y * blockDim.x + threadIdx.x), a.hidden - 8);
    const uint4 *const rows = &half8(a.sorted, column);
    Subtree<T> subtree;

    pdl_launch_dependents();

    const Terms terms(find_term(a, token, shared_gate<T>(a, token)), first_leaf,
                      a.subtree[blockIdx.z + 1] - first_leaf);
#pragma unroll 1
    for (int first = 0; first == 0 || first < terms.count; first += IN_FLIGHT) {
        Float8 biases[IN_FLIGHT] = {};
        uint4 y[IN_FLIGHT];

#pragma unroll
        for (int i = 0; BIASED && i < IN_FLIGHT; i++) {
            const int expert = __shfl_sync(ALL_LANES, terms.mine.expert, first + i);

            if (first + i < terms.count && expert != Term::SHARED)
                biases[i] = float8(a.down_bias, expert * a.hidden + column);
        }
        pdl_wait();
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            const unsigned row = __shfl_sync(ALL_LANES, terms.mine.row, first + i);

            y[i] = rows[uint64_t(row) * (unsigned(a.hidden) / 8)];
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT && first + i < terms.count; i++) {
            Float8 wide = unpack<T>(y[i]);

            subtree.add(terms, first + i, BIASED ? wide += biases[i] : wide);
        }
    }
    half8(a.out, (int64_t(first_leaf) * a.rows + token) * a.hidden + column) = subtree.newest;
}

} // namespace

void sum_experts(Device &d, const Experts &layer)
{
    /* Narrow blocks that run together read the same columns of the biases, which stay in L1. */
    const int most = layer.down_bias && !layer.shared.gate ? BIASED_THREADS : MOST_THREADS;
    const int threads = LKS_MIN(most, LKS_ROUND_UP(layer.hidden / 8, 32));
    const int end = layer.first_leaf + layer.n_leaves;
    Args a = {layer, {}, {}};
    int subtrees = 0;

    for (int i = 0; i < LKS_LEAVES; i++)
        a.leaf_end[i] = lks_leaf_start(a.first_leaf + i + 1, a.n_experts) - a.first_expert;
    for (int leaf = a.first_leaf; leaf < end; a.subtree[++subtrees] = leaf - a.first_leaf)
        leaf += lks_subtree_leaves(leaf, end, LKS_LEAVES);
    d.launch("summing experts",
             {dim3(a.rows, LKS_CEIL_DIV(a.hidden / 8, threads), subtrees), threads},
             a.down_bias ? LKS_FOR_DTYPE(a.dtype, sum_terms<T, true>)
                         : LKS_FOR_DTYPE(a.dtype, sum_terms<T, false>),
             a);
}

} // namespace lks
