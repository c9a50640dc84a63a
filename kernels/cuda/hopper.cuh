/* Hopper's own instructions: transaction barriers, TMA, clusters and wgmma.
 * Shared memory is addressed by its 32-bit offsets. */
#pragma once

#include <cuda.h>

#include "kernels/cuda/ptx.cuh"

namespace lks
{

constexpr int WARPGROUP = 128;

/* A swizzled tile has rows of 128 bytes, and starts at a multiple of 1,024. The 16-byte chunk c of
 * row r is stored as chunk c ^ (r % 8). */
constexpr int SWIZZLE_BYTES = 128, SWIZZLE_ALIGN = 1024;

/* Tells the compiler that the whole warp has this value, and makes it keep the value: it would work
 * a shared address out again in every loop, from a special register that is slow to read. */
__device__ __forceinline__ uint32_t uniform(uint32_t value)
{
    return __shfl_sync(ALL_LANES, value, 0);
}

/* True in one lane. Unlike a test of the lane's number, it keeps the warp's values in uniform
 * registers, where TMA wants them. */
__device__ __forceinline__ bool elect_one()
{
    int elected;

    asm volatile("{ .reg .pred me;\n"
                 "elect.sync _|me, 0xffffffff;\n"
                 "selp.b32 %0, 1, 0, me; }"
                 : "=r"(elected));
    return elected;
}

__device__ __forceinline__ void barrier_init(uint32_t barrier, int arrivals)
{
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals)
                 : "memory");
}

/* Waits until the phase with this parity is over. On a new barrier, parity 1 is over already. It
 * traps if that lasts, so it is for a wait that only this kernel can end: after pdl_wait(). */
__device__ __forceinline__ void barrier_wait_briefly(uint32_t barrier, uint32_t parity)
{
    asm volatile("{ .reg .pred p; .reg .b32 tries;\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
                 "@p bra over;\n"
                 "mov.b32 tries, 0;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
                 "@p bra over;\n"
                 "add.u32 tries, tries, 1;\n"
                 "setp.lt.u32 p, tries, 0x1000000;\n"
                 "@p bra again;\n"
                 "trap;\n"
                 "over: }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

/* Whether that phase is over, after waiting a little. */
__device__ __forceinline__ bool barrier_test(uint32_t barrier, uint32_t parity)
{
    int over;

    asm volatile("{ .reg .pred p;\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
                 "selp.b32 %0, 1, 0, p; }"
                 : "=r"(over)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    return over;
}

__device__ __forceinline__ void barrier_arrive(uint32_t barrier)
{
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* Arrives at the barrier with this offset in one block of the cluster. */
__device__ __forceinline__ void barrier_arrive_at(uint32_t barrier, int block)
{
    asm volatile("{ .reg .b32 there;\n"
                 "mapa.shared::cluster.u32 there, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(barrier),
                 "r"(block)
                 : "memory");
}

/* Arrives, and keeps the phase open until TMA has delivered `bytes`. */
__device__ __forceinline__ void barrier_expect(uint32_t barrier, int bytes)
{
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

/* Arrives once this thread's copy_async calls so far have landed. */
__device__ __forceinline__ void barrier_arrive_after_copies(uint32_t barrier)
{
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/* Orders ordinary accesses to shared memory before those of wgmma and TMA. */
__device__ __forceinline__ void fence_async_proxy()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Newly initialised barriers are usable throughout the cluster, once every thread has published and
 * the one that uses them has waited. */
__device__ __forceinline__ void publish_barriers()
{
    asm volatile("fence.mbarrier_init.release.cluster;\n"
                 "barrier.cluster.arrive.relaxed;" ::
                     : "memory");
}

__device__ __forceinline__ void wait_for_cluster()
{
    asm volatile("barrier.cluster.wait;" ::: "memory");
}

/* A place in a ring of stages, and the parity of the lap. */
struct RingSlot {
    int stage = 0;
    uint32_t lap = 0;

    __device__ __forceinline__ void advance(int stages)
    {
        if (++stage == stages) {
            stage = 0;
            lap ^= 1;
        }
    }
};

/* TMA fills what lies outside the tensor with zeros, but far more slowly than it loads.
 */
__device__ __forceinline__ void load_tile(uint32_t to, const CUtensorMap &map, int row, int column,
                                          uint32_t barrier, uint64_t policy)
{
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
                 "l"(&map), "r"(column), "r"(row), "r"(barrier), "l"(policy)
                 : "memory");
}

/* Both addresses and `bytes` are multiples of 16. */
__device__ __forceinline__ void load_bytes(uint32_t to, const void *from, int bytes,
                                           uint32_t barrier)
{
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(barrier)
                 : "memory");
}

/* To the same offsets in each block of the cluster. */
template <int BLOCKS>
__device__ __forceinline__ void broadcast_tile(uint32_t to, const CUtensorMap &map, int row,
                                               int column, uint32_t barrier)
{
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
                 "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(uint16_t((1 << BLOCKS) - 1))
                 : "memory");
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap &map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/* A block of three warpgroups starts with 168 registers a thread. The one that only loads gives
 * most of them to the two that compute. */
template <int LEFT = 40>
__device__ __forceinline__ void give_registers()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LEFT));
}

template <int TOTAL = 232>
__device__ __forceinline__ void take_registers()
{
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(TOTAL));
}

/* Describes a swizzled tile to wgmma. A transposed operand of more than 64 columns continues in
 * the tile `next_tile` bytes on. Adding n to the result moves its start by 16n bytes. */
__device__ __forceinline__ uint64_t describe_tile(uint32_t tile, uint32_t next_tile = 16)
{
    constexpr uint64_t eight_rows = SWIZZLE_ALIGN / 16, swizzle_128 = 1;

    return (tile & 0x3ffff) / 16 | next_tile / 16 << 16 | eight_rows << 32 | swizzle_128 << 62;
}

/* Stops the compiler from moving accesses to these registers across an asynchronous wgmma. */
template <int N>
__device__ __forceinline__ void pin(float (&registers)[N])
{
#pragma unroll
    for (int i = 0; i < N; i++)
        asm volatile("" : "+f"(registers[i])::"memory");
}

template <int N>
__device__ __forceinline__ void pin(uint32_t (&registers)[N])
{
#pragma unroll
    for (int i = 0; i < N; i++)
        asm volatile("" : "+r"(registers[i])::"memory");
}

__device__ __forceinline__ void wgmma_begin()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
__device__ __forceinline__ void wgmma_wait()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

} // namespace lks
