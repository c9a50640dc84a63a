/* wgmma for each width in use. Inline PTX cannot loop over its operands, so they are spelled out.
 *
 * Each call is d = a·b + (accumulate ? d : 0), for a of 64x16 and b of 16xN. A thread holds N / 2
 * of the sums, four for each 8 columns (see ptx.cuh). */
#pragma once

#include "kernels/cuda/hopper.cuh"

// clang-format off
#define LKS_D4 "%0,%1,%2,%3"
#define LKS_D8 LKS_D4 ",%4,%5,%6,%7"
#define LKS_D16 LKS_D8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define LKS_D24 LKS_D16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define LKS_D32 LKS_D24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define LKS_D48 LKS_D32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define LKS_D64 LKS_D48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define LKS_D80 LKS_D64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define LKS_D96 LKS_D80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define LKS_D112 LKS_D96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define LKS_D128 LKS_D112 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define LKS_AT4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define LKS_AT16(i) LKS_AT4(i), LKS_AT4(i + 4), LKS_AT4(i + 8), LKS_AT4(i + 12)
#define LKS_SUMS4 LKS_AT4(0)
#define LKS_SUMS8 LKS_AT4(0), LKS_AT4(4)
#define LKS_SUMS16 LKS_AT16(0)
#define LKS_SUMS24 LKS_SUMS16, LKS_AT4(16), LKS_AT4(20)
#define LKS_SUMS32 LKS_SUMS16, LKS_AT16(16)
#define LKS_SUMS48 LKS_SUMS32, LKS_AT16(32)
#define LKS_SUMS64 LKS_SUMS48, LKS_AT16(48)
#define LKS_SUMS80 LKS_SUMS64, LKS_AT16(64)
#define LKS_SUMS96 LKS_SUMS80, LKS_AT16(80)
#define LKS_SUMS112 LKS_SUMS96, LKS_AT16(96)
#define LKS_SUMS128 LKS_SUMS112, LKS_AT16(112)

#define LKS_WGMMA_AS(k_and_types, n, sums, flag, operands, ...)                                    \
    asm volatile("{ .reg .pred add;\n"                                                             \
                 "setp.ne.b32 add, " flag ", 0;\n"                                                 \
                 "wgmma.mma_async.sync.aligned.m64n" #n k_and_types                                \
                 " {" LKS_D##sums "}, " operands "; }"                                             \
                 : LKS_SUMS##sums : "r"(int(accumulate)), __VA_ARGS__)

#define LKS_WGMMA(...)                                                                             \
    if constexpr (is_bf16<T>)                                                                      \
        LKS_WGMMA_AS("k16.f32.bf16.bf16", __VA_ARGS__);                                            \
    else                                                                                           \
        LKS_WGMMA_AS("k16.f32.f16.f16", __VA_ARGS__)

/* a and b in shared memory, each with k along its rows. */
#define LKS_FROM_SHARED(n, sums, a_at, b_at)                                                       \
    template <class T>                                                                             \
    __device__ __forceinline__ void wgmma(float (&d)[sums], uint64_t a, uint64_t b,                \
                                          bool accumulate)                                         \
    {                                                                                              \
        LKS_WGMMA(n, sums, "%" #sums, a_at ", " b_at ", add, 1, 1, 0, 0", "l"(a), "l"(b));         \
    }

/* a in four registers, as for mma. A transposed b has k down its columns. */
#define LKS_FROM_REGISTERS(n, sums, a_and_b_at, transposed_at)                                     \
    template <class T, bool TRANSPOSED>                                                            \
    __device__ __forceinline__ void wgmma(float (&d)[sums], const uint32_t *a, uint64_t b,         \
                                          bool accumulate)                                         \
    {                                                                                              \
        LKS_WGMMA(n, sums, "%" #sums, a_and_b_at ", add, 1, 1, " transposed_at, "r"(a[0]),         \
                  "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(TRANSPOSED)));                  \
    }

/* For E4M3, where a is 64x32 and b 32xN. A register has four neighbouring k of one row. */
#define LKS_FP8(n, sums, a_and_b_at)                                                               \
    __device__ __forceinline__ void wgmma_fp8(float (&d)[sums], const uint32_t *a, uint64_t b,     \
                                              bool accumulate)                                     \
    {                                                                                              \
        LKS_WGMMA_AS("k32.f32.e4m3.e4m3", n, sums, "%" #sums, a_and_b_at ", add, 1, 1",            \
                     "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                          \
    }

/* nvcc may leave a large lambda as a call, and ptxas then runs every wgmma of the kernel alone. */
#define LKS_INLINE_LAMBDA __attribute__((always_inline))

namespace lks
{
LKS_FROM_SHARED(8, 4, "%5", "%6")
LKS_FROM_SHARED(16, 8, "%9", "%10")
LKS_FROM_SHARED(32, 16, "%17", "%18")
LKS_FROM_SHARED(64, 32, "%33", "%34")
LKS_FROM_SHARED(96, 48, "%49", "%50")
LKS_FROM_SHARED(128, 64, "%65", "%66")
LKS_FROM_SHARED(160, 80, "%81", "%82")
LKS_FROM_SHARED(192, 96, "%97", "%98")
LKS_FROM_SHARED(224, 112, "%113", "%114")
LKS_FROM_SHARED(256, 128, "%129", "%130")
LKS_FROM_REGISTERS(8, 4, "{%5,%6,%7,%8}, %9", "%10")
LKS_FROM_REGISTERS(16, 8, "{%9,%10,%11,%12}, %13", "%14")
LKS_FROM_REGISTERS(32, 16, "{%17,%18,%19,%20}, %21", "%22")
LKS_FROM_REGISTERS(48, 24, "{%25,%26,%27,%28}, %29", "%30")
LKS_FROM_REGISTERS(64, 32, "{%33,%34,%35,%36}, %37", "%38")
LKS_FROM_REGISTERS(96, 48, "{%49,%50,%51,%52}, %53", "%54")
LKS_FROM_REGISTERS(128, 64, "{%65,%66,%67,%68}, %69", "%70")
LKS_FROM_REGISTERS(192, 96, "{%97,%98,%99,%100}, %101", "%102")
LKS_FROM_REGISTERS(256, 128, "{%129,%130,%131,%132}, %133", "%134")
LKS_FP8(8, 4, "{%5,%6,%7,%8}, %9")
LKS_FP8(16, 8, "{%9,%10,%11,%12}, %13")
LKS_FP8(32, 16, "{%17,%18,%19,%20}, %21")
LKS_FP8(64, 32, "{%33,%34,%35,%36}, %37")
LKS_FP8(128, 64, "{%65,%66,%67,%68}, %69")
} // namespace lks
// clang-format on
