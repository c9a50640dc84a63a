/* The all-reduce over peer memory: see kernels/peers.h.
 *
 * Why it is right on any link, by PTX's memory model alone:
 *
 * 1. Every access to an inbox is a relaxed 64-bit access at system scope. (A vector access counts
 *    as one for each element.) Two of them to one word are morally strong, so they do not race, and
 *    a load returns all of one store: the data in a word belongs to the flag beside it.
 * 2. A word has one writer, which stores to it at most once in a turn, and no two turns between
 *    clearings have the same flag. So a word with this turn's flag holds this turn's data. Nothing
 *    else comes from a peer, so no order between words is needed, and no fence.
 * 3. A word is not overwritten while it is wanted. Its next store is two turns later, as odd and
 *    even turns have their own planes. A rank cannot end turn t + 1 without a root, which is
 *    computed from stores that every rank made in t + 1. Each made those after pdl_wait(), and so
 *    after its kernel of turn t was complete. For a load of turn t to see a store of t + 2, that
 *    store would have to depend on the load, which the axiom against values out of thin air
 *    forbids. One writer's stores to a word stay in order by coherence.
 * 4. Every wait ends. A thread waits only for phases before its own, and all blocks are resident
 *    together: there is at most one for each multiprocessor, and the next kernel takes no room
 *    until all have started. If a rank is gone, the deadline ends the wait.
 *
 * A broken assumption in 3 or 4 can cost a time-out. By 1 and 2, it cannot give a wrong sum. */
#include <algorithm>

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/reduce/add_norm.cuh"

namespace lks
{
namespace
{

constexpr int PACKET_ELEMENTS = LKS_PACKET_DATA / 2;
constexpr int POLLS_PER_LOOK = 256; /* at the clock, and at a flag that is across the bus */

/* One multiprocessor has a small part of a link's bandwidth, so even one row is spread out: further
 * in one shot, where each packet goes to every rank. */
constexpr int ONE_SHOT_PACKETS = 128, TWO_SHOT_PACKETS = 256; /* for a block */

struct Exchange {
    lks_reduce_add_norm_args args;
    lks_peer_route route;
};

__device__ __forceinline__ void store_packet(lks_packet *to, uint2 data, uint32_t flag)
{
    const uint64_t high = uint64_t(flag) << 32;

    asm volatile("st.relaxed.sys.global.v2.b64 [%0], {%1, %2};" ::"l"(to), "l"(high | data.x),
                 "l"(high | data.y)
                 : "memory");
}

/* Returns whether both words have the flag. */
__device__ __forceinline__ bool load_packet(const lks_packet *from, uint2 &data, uint32_t flag)
{
    uint64_t low, high;

    asm volatile("ld.relaxed.sys.global.v2.b64 {%0, %1}, [%2];"
                 : "=l"(low), "=l"(high)
                 : "l"(from)
                 : "memory");
    data = {uint32_t(low), uint32_t(high)};
    return uint32_t(low >> 32) == flag && uint32_t(high >> 32) == flag;
}

__device__ __forceinline__ uint64_t nanoseconds()
{
    uint64_t now;

    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* Repeats `arrived` until it is true, or until this or any other wait has run out of patience. */
template <class Poll>
__device__ __forceinline__ void await(const lks_peers &peers, Poll arrived)
{
    volatile uint32_t *gave_up = peers.gave_up;
    uint64_t deadline = 0;

#pragma unroll 1
    for (unsigned polls = 1; !arrived(); polls++) {
        if (polls % POLLS_PER_LOOK)
            continue;
        if (!deadline)
            deadline = nanoseconds() + uint64_t(1e9f * peers.patience);
        if (nanoseconds() > deadline)
            *gave_up = 1;
        if (*gave_up)
            return;
    }
}

/* A graph freezes the arguments, so the turn is counted on the device. */
__device__ __forceinline__ uint32_t read_turn(const lks_peers &peers)
{
    return peers.turns[blockIdx.x] + 1;
}

/* Deals `count` packets to the warps, with neighbouring ones on different multiprocessors. */
template <class F>
__device__ __forceinline__ void each_packet(int count, F f)
{
    const int warp = threadIdx.x / 32 * gridDim.x + blockIdx.x;

#pragma unroll 1
    for (int i = 32 * warp + threadIdx.x % 32; i < count; i += gridDim.x * blockDim.x)
        f(i);
}

/* Each rank starts with another receiver, so that they do not all queue for one link. */
__device__ __forceinline__ void broadcast(const lks_peers &peers, int at, uint2 data, uint32_t flag)
{
#pragma unroll 1
    for (int i = 0, rank = peers.rank; i < peers.ranks; i++) {
        rank = rank + 1 == peers.ranks ? 0 : rank + 1;
        store_packet(peers.to[rank] + at, data, flag);
    }
}

template <class T>
__device__ __forceinline__ void send_subtrees(const Exchange &e)
{
    const lks_peers &peers = e.args.peers;
    const int share = e.route.share;

    each_packet(e.args.two_shot ? peers.ranks * share : share, [&](int i) {
#pragma unroll 1
        for (int plane = 0; plane < e.route.n_own; plane++) {
            const uint32_t turn =
                read_turn(peers); /* here, so that it is in flight with the data */
            const uint2 data = i < e.route.packets
                                   ? root<T, 1, uint2>(e.route.own[plane], i * PACKET_ELEMENTS)
                                   : uint2{};
            const int start = lks_plane_start(&peers, plane, turn);

            if (e.args.two_shot)
                store_packet(peers.to[i / share] + start + i % share, data, lks_turn_flag(turn));
            else
                broadcast(peers, start + i, data, lks_turn_flag(turn));
        }
    });
}

/* In one shot, the roots go through this rank's own mailbox to the blocks that norm them. */
template <class T>
__device__ __forceinline__ void add_share(const Exchange &e, uint32_t turn)
{
    const lks_peers &peers = e.args.peers;
    const uint32_t flag = lks_turn_flag(turn);

    each_packet(e.route.share, [&](int i) {
        const int at = lks_plane_start(&peers, LKS_ROOT_PLANE, turn) + i;
        uint2 node[LKS_LEAVES] = {};
        bool there[LKS_LEAVES];

        await(peers, [&] {
            bool all = true;

#pragma unroll
            for (int leaf = 0; leaf < LKS_LEAVES; leaf++) {
                const auto &source = e.route.sources[leaf];
                const int start = lks_plane_start(&peers, source.plane, turn);

                there[leaf] = source.mailbox != nullptr;
                if (there[leaf])
                    all &= load_packet(source.mailbox + start + i, node[leaf], flag);
            }
            return all;
        });

        const uint2 sum = join<T>(node, there);
        if (e.args.two_shot)
            broadcast(peers, at, sum, flag);
        else
            store_packet(peers.to[peers.rank] + at, sum, flag);
    });
}

/* Eight elements of the root, from element `index` on. */
__device__ __forceinline__ uint4 receive_root(const Exchange &e, uint32_t turn, int index)
{
    const lks_peers &peers = e.args.peers;
    const int packet = index / PACKET_ELEMENTS, share = e.route.share;
    const lks_packet *from = e.args.two_shot ? peers.from[packet / share] + packet % share
                                             : peers.from[peers.rank] + packet;
    const uint32_t flag = lks_turn_flag(turn);
    uint2 low, high;

    from += lks_plane_start(&peers, LKS_ROOT_PLANE, turn);
    await(peers, [&] {
        const bool first = load_packet(from, low, flag);

        return load_packet(from + 1, high, flag) && first;
    });
    return {low.x, low.y, high.x, high.y};
}

/* Launch: any number of NormBlocks that can be resident together. All of them send and add, and
 *         then they take the rows in turn.
 * Order:  that of add_norm, whatever the grid. */
template <class T, int CHUNKS, bool BRANCH_NORM>
__global__ void __launch_bounds__(MAX_NORM_THREADS, 1)
    reduce_add_norm_rows(const __grid_constant__ Exchange e)
{
    uint32_t *turns = e.args.peers.turns;

    pdl_launch_dependents();
    pdl_wait();
    send_subtrees<T>(e);

    const uint32_t turn = read_turn(e.args.peers);
    add_share<T>(e, turn);
    __syncthreads();
    /* The next grid may be larger, so a block also counts for some that are not in this one. */
#pragma unroll 1
    for (int block = blockIdx.x + threadIdx.x * gridDim.x; block < LKS_PEER_BLOCKS;
         block += blockDim.x * gridDim.x)
        turns[block] = turn;
#pragma unroll 1
    for (int row = blockIdx.x; row < e.args.norm.rows; row += gridDim.x) {
        const auto no_wait = [] {};
        const auto root_at = [&](int64_t index) { return receive_root(e, turn, int(index)); };

        if constexpr (BRANCH_NORM)
            norm_add_norm_row<T, CHUNKS>(e.args.norm, row, no_wait, root_at);
        else
            add_norm_row<T, CHUNKS, CHUNKS == 1>(e.args.norm, row, no_wait, root_at);
    }
}

template <int CHUNKS>
auto kernel_for(const lks_add_norm_args &a)
{
    return a.branch_norm.weight ? LKS_FOR_DTYPE(a.dtype, reduce_add_norm_rows<T, CHUNKS, true>)
                                : LKS_FOR_DTYPE(a.dtype, reduce_add_norm_rows<T, CHUNKS, false>);
}

} // namespace

void reduce_add_norm(lks_device *dev, const lks_reduce_add_norm_args *args)
{
    const NormBlock block(args->norm.hidden);
    const int resident = std::min<int>(device(dev).multiprocessors, LKS_PEER_BLOCKS);
    const int most = std::min(resident, args->peers.max_blocks ? args->peers.max_blocks : resident);
    Exchange e = {*args, {}};

    if (!args->norm.rows)
        return;
    lks_peer_route_of(args, &e.route);

    const int each = args->two_shot ? TWO_SHOT_PACKETS : ONE_SHOT_PACKETS;
    const int wanted = std::max(args->norm.rows, LKS_CEIL_DIV(e.route.packets, each));
    device(dev).launch("reduce_add_norm", {std::min(wanted, most), block.threads},
                       block.chunks > 1 ? kernel_for<2>(args->norm) : kernel_for<1>(args->norm), e);
}

} // namespace lks
