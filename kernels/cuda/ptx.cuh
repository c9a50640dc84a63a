/* Instructions that every supported GPU has.
 *
 * In an m16n8 accumulator, lane 4g + t holds rows g and g + 8 at columns 2t and 2t + 1:
 *     c[0] = (g, 2t)   c[1] = (g, 2t + 1)   c[2] = (g + 8, 2t)   c[3] = (g + 8, 2t + 1)
 * wgmma lays out each warp's 16 rows the same way, and adds in the same order. */
#pragma once

#include "kernels/cuda/number.cuh"

namespace lks
{

constexpr unsigned ALL_LANES = 0xffffffff;

/* See device.cuh. Without PDL, stream order does the work of both. */
__device__ __forceinline__ void pdl_wait()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void pdl_launch_dependents()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ uint32_t shared_address(const void *pointer)
{
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/* A barrier for `threads` threads of the block. Barrier 0 is __syncthreads'. */
__device__ __forceinline__ void sync_named(int barrier, int threads)
{
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ __forceinline__ void arrive_named(int barrier, int threads)
{
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/* What is read once should not push activations and partial results out of L2. */
__device__ __forceinline__ uint64_t l2_policy(bool read_once)
{
    uint64_t policy;

    if (read_once)
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else
        asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

/* Copies 16 bytes to shared memory, or without `valid` writes zeros and reads nothing. */
__device__ __forceinline__ void copy_async(uint32_t to, const void *from, bool valid)
{
    asm volatile("{ .reg .pred skip;\n"
                 "setp.eq.b32 skip, %2, 0;\n"
                 "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip; }" ::"r"(to),
                 "l"(from), "r"(int(valid))
                 : "memory");
}

/* `to` must not be a sum with a term that the whole warp shares, other than a constant. CUDA 13.0's
 * ptxas may keep that in a uniform register, and then emits an illegal LDGSTS with `desc[UR1]`. */
__device__ __forceinline__ void copy_async(uint32_t to, const void *from, bool valid,
                                           uint64_t policy)
{
    asm volatile(
        "{ .reg .pred skip;\n"
        "setp.eq.b32 skip, %2, 0;\n"
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, skip, %3; }" ::"r"(to),
        "l"(from), "r"(int(valid)), "l"(policy)
        : "memory");
}

/* Copies four bytes, or without `valid` writes zeros. */
__device__ __forceinline__ void copy_word_async(uint32_t to, const void *from, bool valid)
{
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
                 "r"(valid ? 4 : 0)
                 : "memory");
}

__device__ __forceinline__ void commit_copies()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING>
__device__ __forceinline__ void wait_for_copies()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

__device__ __forceinline__ void prefetch_l2(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* Four 8x8 matrices, or two. Lane 8i + r gives the address of row r of matrix i. */
__device__ __forceinline__ void load_matrices(uint32_t (&m)[4], uint32_t row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row)
                 : "memory");
}

__device__ __forceinline__ void load_matrices(uint32_t (&m)[2], uint32_t row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(m[0]), "=r"(m[1])
                 : "r"(row)
                 : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&m)[4], uint32_t row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row)
                 : "memory");
}

/* c[0..4) += a·b, for a of 16x16 and b of 16x8. */
template <class T>
__device__ __forceinline__ void mma(float *c, const uint32_t *a, uint32_t b0, uint32_t b1)
{
#define LKS_MMA(type)                                                                              \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                             \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                           \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (is_bf16<T>)
        LKS_MMA("bf16");
    else
        LKS_MMA("f16");
#undef LKS_MMA
}

/* c[0..8) += a·b, for the two B operands of one load. */
template <class T>
__device__ __forceinline__ void mma_16x16(float *c, const uint32_t *a, const uint32_t (&b)[4])
{
    mma<T>(c, a, b[0], b[1]);
    mma<T>(c + 4, a, b[2], b[3]);
}

/* Stores an m16n8 result, packed as its upper and lower eight rows, as 8 rows of 16 elements. */
__device__ __forceinline__ void store_transposed(uint32_t to, int pitch, uint32_t upper,
                                                 uint32_t lower)
{
#if __CUDA_ARCH__ >= 900
    to += threadIdx.x % 8 * pitch + threadIdx.x / 8 % 2 * 16;
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(to),
                 "r"(upper), "r"(lower)
                 : "memory");
#else
    to += threadIdx.x % 32 / 4 * pitch + threadIdx.x % 4 * 4;
    asm volatile("{ .reg .b32 a, b;\n"
                 "movmatrix.sync.aligned.m8n8.trans.b16 a, %1;\n"
                 "movmatrix.sync.aligned.m8n8.trans.b16 b, %2;\n"
                 "st.shared.b32 [%0], a;\n"
                 "st.shared.b32 [%0 + 16], b; }" ::"r"(to),
                 "r"(upper), "r"(lower)
                 : "memory");
#endif
}

/* 2^x to 2 ulp. Exactly 1 at 0, and 0 at -inf. */
__device__ __forceinline__ float exp2_fast(float x)
{
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

} // namespace lks
