/* Routes tokens, and sorts them by expert.
 *
 * Each block of the sort places a run of tokens. It counts all the routes for itself, which costs
 * less than another kernel would, and leaves no counter in memory that must start at zero. With few
 * tokens it routes them all for itself too. Atomics decide the order of one expert's rows, which
 * changes no result. */
#include "kernels/cuda/experts/top_k.cuh"

namespace lks
{
namespace
{

constexpr int ROUTE_THREADS = 128;
constexpr int THREADS = LKS_MAX_EXPERTS;                /* of the sort: one for each expert */
constexpr int FEW_TOKENS = THREADS / 32;                /* a warp routes each */
constexpr int BATCH = THREADS / LKS_MAX_ACTIVE_EXPERTS; /* tokens: a thread places each route */

__device__ __forceinline__ void store_choice(const Experts &a, int token, Choice choice)
{
    const int lane = threadIdx.x % 32;

    if (lane < a.top_k) {
        a.ids[token * a.top_k + lane] = choice.id;
        a.weights[token * a.top_k + lane] = choice.weight;
    }
}

/* Launch: a warp for each token. */
template <int EACH>
__global__ void __launch_bounds__(ROUTE_THREADS) route(const __grid_constant__ Experts a)
{
    const int token = (blockIdx.x * ROUTE_THREADS + threadIdx.x) / 32;
    const TopK<EACH> top_k(a);

    pdl_launch_dependents();
    pdl_wait();
    if (token < a.rows)
        store_choice(a, token, top_k.choose(token));
}

class Sort
{
  public:
    struct Memory {
        int next[THREADS]; /* for each expert: the routes of earlier blocks, and then a row */
        int rest[THREADS]; /* its other routes; and then the places of a batch's routes */
        int narrow[Narrowing::PARTS]; /* tiles, counted by their empty parts */
    };

    const int first, end; /* this block's tokens */

    __device__ __forceinline__ Sort(const Experts &a, Memory &shared, int first, int end)
        : first(first), end(min(end, a.rows)), a(a), shared(shared)
    {
        shared.next[threadIdx.x] = shared.rest[threadIdx.x] = 0;
        if (threadIdx.x < Narrowing::PARTS)
            shared.narrow[threadIdx.x] = 0;
        __syncthreads();
    }

    /* Starts to read x, so that the first copy need not wait. */
    __device__ __forceinline__ void read_ahead()
    {
        ahead = piece(first, threadIdx.x);
    }

    __device__ __forceinline__ void count(bool is_earlier, int id) const
    {
        const int expert = a.local(id);

        if (expert >= 0)
            atomicAdd(is_earlier ? &shared.next[expert] : &shared.rest[expert], 1);
    }

    /* Once all the routes are counted. id_of(route) is asked only about this block's. */
    template <class F>
    __device__ __forceinline__ void finish(F id_of)
    {
        __syncthreads();
        share_out_rows();
#pragma unroll 1
        for (int token = first; token < end; token += BATCH) {
            const int tokens = min(BATCH, end - token), route = token * a.top_k + threadIdx.x;

            __syncthreads();
            if (threadIdx.x < tokens * a.top_k) {
                const int expert = a.local(id_of(route));
                const int place = expert < 0 ? -1 : atomicAdd(&shared.next[expert], 1);

                a.place[route] = shared.rest[threadIdx.x] = place;
                if (a.up.fp8_input && place >= 0)
                    a.sources[place] = route / a.top_k;
            }
            __syncthreads();
            if (!a.up.fp8_input)
                copy(token, tokens);
        }
    }

  private:
    /* Eight elements of x, counted from this token's first. */
    __device__ __forceinline__ uint4 piece(int token, int index) const
    {
        const int64_t at = int64_t(token) * a.hidden + 8 * index;

        return at < int64_t(end) * a.hidden ? half8(a.x, at) : uint4{};
    }

    /* Gives each expert its rows, and has the first block list their tiles. Narrowed ones come
     * last, by falling width: a GEMM's blocks take tiles in turn, and then all get a like mix. */
    __device__ __forceinline__ void share_out_rows() const
    {
        const int expert = threadIdx.x, count = shared.next[expert] + shared.rest[expert];
        const int tiles = LKS_CEIL_DIV(count, a.tile_tokens),
                  unused = tiles * a.tile_tokens - count;
        const int empty_parts = a.narrowing ? unused * Narrowing::PARTS / a.tile_tokens : 0;
        const int among_equals = empty_parts ? atomicAdd(&shared.narrow[empty_parts], 1) : 0;
        const int64_t wide = tiles - (empty_parts > 0);
        int64_t total = 0;
        const int64_t start =
            block_offset(wide << 32 | LKS_ROUND_UP(count, Grouping::TILE_ALIGNMENT), total);
        const auto narrow_from = [&](int parts) {
            int at = int(total >> 32);

#pragma unroll
            for (int i = 1; i < Narrowing::PARTS; i++)
                at += i < parts ? shared.narrow[i] : 0;
            return at;
        };

        shared.next[expert] += int(start);
        if (blockIdx.x > 0)
            return;
        if (expert == 0)
            *a.n_tiles = narrow_from(Narrowing::PARTS);
#pragma unroll 1
        for (int i = 0, done = 0; i < tiles; i++, done += a.tile_tokens)
            a.tiles[i < wide ? (start >> 32) + i : narrow_from(empty_parts) + among_equals] = {
                int(start) + done, int16_t(expert), int16_t(min(a.tile_tokens, count - done))};
    }

    __device__ __forceinline__ void copy(int token, int tokens)
    {
        const unsigned pieces = a.hidden / 8;

        if (token > first)
            ahead = piece(token, threadIdx.x);
#pragma unroll 1
        for (unsigned i = threadIdx.x; i < tokens * pieces; i += THREADS) {
            const int *places = shared.rest + i / pieces * a.top_k;
            uint4 *const column = static_cast<uint4 *>(a.sorted) + i % pieces;
            const uint4 x = ahead;

            ahead = piece(token, i + THREADS);
#pragma unroll 4
            for (int j = 0; j < a.top_k; j++)
                if (places[j] >= 0)
                    column[uint64_t(unsigned(places[j])) * pieces] = x;
        }
    }

    const Experts &a;
    Memory &shared;
    uint4 ahead;
};

/* Launch: up to two blocks for each multiprocessor. */
__global__ void __launch_bounds__(THREADS) sort(const __grid_constant__ Experts a)
{
    constexpr int IN_FLIGHT = 8;
    __shared__ Sort::Memory memory;
    Sort sort(a, memory, blockIdx.x * a.rows / gridDim.x, (blockIdx.x + 1) * a.rows / gridDim.x);
    const int routes = a.rows * a.top_k;

    pdl_launch_dependents();
    pdl_wait();
    sort.read_ahead();
#pragma unroll 1
    for (int route = threadIdx.x; route < routes; route += IN_FLIGHT * THREADS) {
        int ids[IN_FLIGHT];

#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            ids[i] = route + i * THREADS < routes ? a.ids[route + i * THREADS] : -1;
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            sort.count(route + i * THREADS < sort.first * a.top_k, ids[i]);
    }
    sort.finish([&](int route) { return a.ids[route]; });
}

/* Memory would be idle from the router until the up product has read its list. So each block asks
 * L2 for a share of the chosen experts' first weights. */
struct Prefetch {
    static constexpr int BLOCKS = 64, TOTAL_BYTES = 12 << 20;

    static_assert(BLOCKS >= FEW_TOKENS);

    int64_t expert_bytes;
    int bytes; /* of one route and block */

    explicit Prefetch(const Experts &a)
        : expert_bytes(int64_t(2 * a.down.k) * a.hidden * lks_traits_of(a.up.format).bits / 8),
          bytes(LKS_MIN(expert_bytes, TOTAL_BYTES / (a.rows * a.top_k)) / BLOCKS / 128 * 128)
    {
    }

    __device__ __forceinline__ void start(const Experts &a, int id) const
    {
#if __CUDA_ARCH__ >= 900
        const int expert = a.local(id);
        const char *first = static_cast<const char *>(a.up.data) + expert * expert_bytes;

        if (expert >= 0 && bytes)
            asm volatile(
                "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first + blockIdx.x * bytes),
                "r"(bytes));
#endif
    }
};

struct FewArgs : Experts {
    Prefetch prefetch;
};

/* Launch: a block for each of FEW_TOKENS or fewer, and more that only route and prefetch. */
template <int EACH>
__global__ void __launch_bounds__(THREADS) route_and_sort_few(const __grid_constant__ FewArgs a)
{
    __shared__ Sort::Memory memory;
    __shared__ int own_ids[32];
    const int token = threadIdx.x / 32, lane = threadIdx.x % 32;
    const TopK<EACH> top_k(a);
    Sort sort(a, memory, blockIdx.x, blockIdx.x + 1);

    pdl_launch_dependents();
    pdl_wait();
    sort.read_ahead();
    if (token < a.rows) {
        const Choice choice = top_k.choose(token);

        if (lane < a.top_k) {
            a.prefetch.start(a, choice.id);
            sort.count(token < sort.first, choice.id);
        }
        if (token == sort.first) {
            own_ids[lane] = choice.id;
            store_choice(a, token, choice);
        }
    }
    if (sort.first < a.rows)
        sort.finish([&](int) { return own_ids[lane]; });
}

} // namespace

void route_and_sort(Device &d, const Experts &a)
{
    constexpr int SOME = 4, MANY = LKS_MAX_EXPERTS / 32; /* logits in a lane */
    const bool many = a.n_experts > 32 * SOME;

    if (a.router.x && a.rows <= FEW_TOKENS)
        return d.launch("routing", {Prefetch::BLOCKS, THREADS},
                        many ? route_and_sort_few<MANY> : route_and_sort_few<SOME>,
                        FewArgs{a, Prefetch(a)});
    if (a.router.x)
        d.launch("routing", {LKS_CEIL_DIV(32 * a.rows, ROUTE_THREADS), ROUTE_THREADS},
                 many ? route<MANY> : route<SOME>, a);
    d.launch("sorting by expert", {LKS_MIN(a.rows, 2 * d.multiprocessors), THREADS}, sort, a);
}

} // namespace lks
