/* Chain rejection sampling, as kernels/speculate.h defines it.
 *
 * Launch: a block for each round. It reads P[n] and D[n] once, a warp for each piece of 1,024
 *         tokens, and keeps the pieces' masses. With a thread for each piece it finds the one that
 *         holds the threshold, and then with a thread for each of its tokens the winner.
 * Order:  none, as masses are integers. */
#include "kernels/cuda/block_reduce.cuh"
#include "kernels/cuda/device.cuh"
#include "kernels/speculate_rules.h"

namespace lks
{
namespace
{

constexpr int REJECTION_THREADS = 1024, REJECTION_WARPS = REJECTION_THREADS / 32,
              PIECE = REJECTION_THREADS;

static_assert(LKS_MAX_VOCAB <= REJECTION_THREADS * PIECE &&
              LKS_MAX_REJECTION_DRAFTS < REJECTION_THREADS);

template <int WIDTH>
struct alignas(WIDTH * sizeof(float)) Floats {
    float x[WIDTH];
};

/* Zeros past the vocabulary, and in place of a missing row. */
template <int WIDTH>
__device__ __forceinline__ Floats<WIDTH> load(const float *row, int token, int vocab)
{
    Floats<WIDTH> values = {};

    if (row && token < vocab)
        values = *reinterpret_cast<const Floats<WIDTH> *>(row + token);
    return values;
}

/* The mass of COUNT times WIDTH tokens, in runs that start a warp's width of runs apart. */
template <int COUNT, int WIDTH>
__device__ __forceinline__ uint64_t mass_from(const lks_residual &w, int first, int vocab)
{
    Floats<WIDTH> p[COUNT], d[COUNT];
    uint64_t mass = 0;

#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        p[i] = load<WIDTH>(w.p, first + 32 * WIDTH * i, vocab);
        d[i] = load<WIDTH>(w.d, first + 32 * WIDTH * i, vocab);
    }
#pragma unroll
    for (int i = 0; i < COUNT * WIDTH; i++) {
        const int run = i / WIDTH, at = i % WIDTH;

        mass += lks_residual_mass(&w, first + 32 * WIDTH * run + at, p[run].x[at], d[run].x[at]);
    }
    return mass;
}

/* Thread i gets the mass of piece i. */
template <int WIDTH>
__device__ uint64_t weigh_pieces(const lks_residual &w, int vocab)
{
    constexpr int IN_FLIGHT = 16; /* floats of each row, for each lane */
    __shared__ uint64_t masses[REJECTION_THREADS];
    const int lane = threadIdx.x % 32, pieces = LKS_CEIL_DIV(vocab, PIECE);

    for (int piece = threadIdx.x / 32; piece < pieces; piece += REJECTION_WARPS) {
        uint64_t mass = 0;

#pragma unroll 1
        for (int at = WIDTH * lane; at < PIECE; at += 32 * IN_FLIGHT)
            mass += mass_from<IN_FLIGHT / WIDTH, WIDTH>(w, piece * PIECE + at, vocab);
        mass = warp_reduce(mass, Sum());
        if (lane == 0)
            masses[piece] = mass;
    }
    __syncthreads();
    return int(threadIdx.x) < pieces ? masses[threadIdx.x] : 0;
}

/* Draws the token that follows `n` accepted drafts. False if there is no mass to draw from. */
template <int WIDTH>
__device__ bool draw(const lks_rejection_args &a, int n, const lks_residual &w, int32_t *out)
{
    __shared__ int first;
    __shared__ uint64_t before_first;
    uint64_t mass = weigh_pieces<WIDTH>(w, a.vocab), total = 0;
    uint64_t before = block_offset(mass, total);

    if (total == 0)
        return false;

    const uint64_t threshold = lks_rejection_threshold(&a, blockIdx.x, n, total);
    if (before <= threshold && threshold < before + mass) {
        first = threadIdx.x * PIECE;
        before_first = before;
    }
    __syncthreads();
    total = before_first;
    mass = mass_from<1, 1>(w, first + threadIdx.x, a.vocab);
    before = block_offset(mass, total);
    if (before <= threshold && threshold < before + mass)
        *out = first + threadIdx.x;
    return true;
}

/* Rows start at multiples of WIDTH floats. Without the bound of one block, the compiler saves
 * registers by issuing the loads one after another. */
template <int WIDTH>
__global__ void __launch_bounds__(REJECTION_THREADS, 1)
    reject_drafts(const __grid_constant__ lks_rejection_args a)
{
    const int64_t round = blockIdx.x;
    const int i = threadIdx.x;
    int32_t *out = a.out + lks_rejection_row(&a, round, 0);

    pdl_launch_dependents();
    pdl_wait();
    const bool dropped = lks_rejection_dropped(&a, round);
    const bool passes = !dropped && i < a.k && lks_rejection_passes(&a, round, i);
    const int n = block_reduce(passes ? a.k : i, Min(), a.k);

    if (i == 0 && a.accepted)
        a.accepted[round] = n;
    /* If no thread finds a winner, 0 stays. */
    if (i <= a.k)
        out[i] = i < n ? a.drafts[round * a.k + i] : i == n && !dropped ? 0 : -1;
    if (dropped)
        return;
#pragma unroll 1
    for (int less_draft = 1; less_draft >= 0; less_draft--)
        if (draw<WIDTH>(a, n, lks_rejection_residual(&a, round, n, less_draft), out + n))
            return;
}

} // namespace

void rejection_sample(lks_device *dev, const lks_rejection_args *args)
{
    const bool aligned = args->vocab % 4 == 0 && uintptr_t(args->target_probs) % 16 == 0 &&
                         uintptr_t(args->draft_probs) % 16 == 0;

    device(dev).launch("the rejection sampler", {args->rounds, REJECTION_THREADS},
                       aligned ? reject_drafts<4> : reject_drafts<1>, *args);
}

} // namespace lks
