/* GEMMs of many rows through cuBLASLt.
 *
 * cuBLASLt promises no summation order. So for each shape and each class of row counts, tuning
 * takes the first algorithm without split-K whose output, on random inputs, equals the portable
 * kernel's at both ends of the class. Where there is none, our own kernels serve.
 *
 * The library writes round(s) for every leaf. An activation is a second pass, through the function
 * that the fused kernels use. */
#include <cublasLt.h>

#include <array>
#include <map>

#include "kernels/cuda/block_reduce.cuh"
#include "kernels/cuda/gemm/tiling.cuh"

namespace lks
{
namespace
{

constexpr int FEWEST_ROWS = 65; /* below this the streaming kernel is as fast */

/* Enough for a persistent kernel's tile counters, and too little for a tile of partial sums. So no
 * algorithm can share a sum between blocks at some row count that tuning did not try. */
constexpr size_t WORKSPACE_BYTES = 4 << 10;

constexpr int CANDIDATES = 8, THREADS = 256;

/* The most rows in the class of `rows`. */
int class_of(int rows)
{
    int most = 2 * (FEWEST_ROWS - 1);

    while (most < rows)
        most *= 2;
    return most;
}

/* One library call: `count` neighbouring leaves of equal width. */
struct Call {
    int leaf, count, width;
};

template <class F>
bool each_call(const Gemm &p, F f)
{
    for (int leaf = 0, count; leaf < p.n_leaves; leaf += count) {
        const int width = p.bounds[leaf + 1] - p.bounds[leaf];

        for (count = 1; leaf + count < p.n_leaves; count++)
            if (p.bounds[leaf + count + 1] - p.bounds[leaf + count] != width)
                break;
        if (!f(Call{leaf, count, width}))
            return false;
    }
    return true;
}

/* The GEMM as far as the library takes it. */
Gemm before_activation(Gemm p)
{
    if (p.activates()) {
        p.epilogue = LKS_EPILOGUE_PLAIN;
        p.out = p.scratch;
        p.out_stride = p.n;
    }
    return p;
}

cudaDataType data_type(lks_dtype dtype)
{
    switch (dtype) {
    case LKS_F32:
        return CUDA_R_32F;
    case LKS_BF16:
        return CUDA_R_16BF;
    case LKS_F16:
        return CUDA_R_16F;
    }
    abort();
}

/* A call's descriptors, in cuBLAS's column-major terms: outᵀ = w · xᵀ. */
struct Matmul {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t w, x, out;

    Matmul(const Gemm &p, Call call)
    {
        const cudaDataType type = data_type(p.dtype);
        const cublasOperation_t transpose = CUBLAS_OP_T;
        const auto describe = [&](cublasLtMatrixLayout_t layout, cudaDataType of, int height,
                                  int width, int64_t pitch, int64_t next) {
            cublasLtMatrixLayoutInit(layout, of, height, width, pitch);
            cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                                             &call.count, sizeof call.count);
            cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                             &next, sizeof next);
        };

        cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
        cublasLtMatmulDescSetAttribute(&operation, CUBLASLT_MATMUL_DESC_TRANSA, &transpose,
                                       sizeof transpose);
        describe(&w, type, call.width, p.n, p.k, call.width);
        describe(&x, type, call.width, p.rows, p.k, call.width);
        describe(&out, p.epilogue == LKS_EPILOGUE_F32 ? CUDA_R_32F : type, p.n, p.rows,
                 p.out_stride, int64_t(p.rows) * p.n);
    }
};

template <class T>
__global__ void __launch_bounds__(THREADS) activate(const __grid_constant__ Gemm p)
{
    const int width = lks_is_gated(p.epilogue) ? 16 : 8;
    const int token = blockIdx.x, column = (blockIdx.y * THREADS + threadIdx.x) * width;

    pdl_launch_dependents();
    pdl_wait();
    if (column >= p.n)
        return;

    const uint4 *sums = &half8(p.scratch, int64_t(token) * p.n + column);
    if (p.epilogue == LKS_EPILOGUE_SWIGLU)
        finish<T, LKS_EPILOGUE_SWIGLU>(p, p.out, token, column, sums);
    else if (p.epilogue == LKS_EPILOGUE_GEGELU)
        finish<T, LKS_EPILOGUE_GEGELU>(p, p.out, token, column, sums);
    else if (p.epilogue == LKS_EPILOGUE_GELU_MUL)
        finish<T, LKS_EPILOGUE_GELU_MUL>(p, p.out, token, column, sums);
    else
        finish<T, LKS_EPILOGUE_GELU>(p, p.out, token, column, sums);
}

struct DigestArgs {
    const uint16_t *out;
    int64_t stride;
    int columns;
    unsigned long long *digest;
};

/* Adds a hash of each 16-bit word and its place. A block takes a row. */
__global__ void __launch_bounds__(THREADS) digest_rows(const DigestArgs a)
{
    unsigned long long sum = 0;

    pdl_wait();
    for (int c = threadIdx.x; c < a.columns; c += THREADS) {
        const int64_t at = blockIdx.x * a.stride + c;
        const unsigned long long h = (at << 16 | a.out[at]) * 0x9e3779b97f4a7c15ULL;

        sum += (h ^ h >> 29) * 0xbf58476d1ce4e5b9ULL;
    }
    sum = block_reduce(sum, Sum());
    if (threadIdx.x == 0)
        atomicAdd(a.digest, sum);
}

} // namespace

struct CublasLt {
    using Key = std::array<int64_t, 8>;

    cublasLtHandle_t handle = nullptr;
    void *workspace = nullptr;
    unsigned long long *sum = nullptr;
    std::map<Key, cublasLtMatmulAlgo_t> chosen;

    static Key key(const Gemm &p, Call call)
    {
        return {p.dtype,      p.epilogue, p.n,        p.k,
                p.out_stride, call.count, call.width, class_of(p.rows)};
    }

    bool run(Device &d, const Gemm &p, Call call, const cublasLtMatmulAlgo_t &algorithm) const
    {
        Matmul m(p, call);
        const float one = 1, zero = 0;
        const int first = p.bounds[call.leaf];
        void *out = static_cast<uint16_t *>(p.out) + int64_t(call.leaf) * p.rows * p.n;

        d.serialize();
        return cublasLtMatmul(handle, &m.operation, &one,
                              static_cast<const uint16_t *>(p.w) + first, &m.w,
                              static_cast<const uint16_t *>(p.x) + first, &m.x, &zero, out, &m.out,
                              out, &m.out, &algorithm, workspace, WORKSPACE_BYTES,
                              d.queue()) == CUBLAS_STATUS_SUCCESS;
    }

    /* Of the call's output, which it then clears so that the next writer is judged alone. */
    unsigned long long digest(Device &d, const Gemm &p, Call call) const
    {
        const int words = p.epilogue == LKS_EPILOGUE_F32 ? 2 : 1, rows = call.count * p.rows;
        uint16_t *out = static_cast<uint16_t *>(p.out) + int64_t(call.leaf) * p.rows * p.n;
        unsigned long long result = 0;
        lks_error ignored; /* The device keeps a failure for the caller's next check. */

        d.k->zero(&d, sum, sizeof *sum);
        d.launch("a digest", {rows, THREADS}, digest_rows,
                 {out, words * p.out_stride, words * p.n, sum});
        d.ok(cudaMemset2DAsync(out, 2 * words * p.out_stride, 0, 2 * words * p.n, rows, d.queue()),
             "cudaMemset2DAsync");
        d.k->copy(&d, &result, sum, sizeof result);
        d.k->sync(&d, &ignored);
        return result;
    }

    bool agrees(Device &d, const Gemm &p, Call call, const cublasLtMatmulAlgo_t &algorithm) const
    {
        gemm_portable(d, p, 1);
        const unsigned long long expected = digest(d, p, call);
        return run(d, p, call, algorithm) && digest(d, p, call) == expected;
    }

    bool choose(Device &d, const Gemm &p, Call call)
    {
        Matmul m(p, call);
        cublasLtMatmulPreferenceOpaque_t preference;
        cublasLtMatmulHeuristicResult_t offers[CANDIDATES];
        const uint32_t no_split_k = 0, alignment = 16;
        Gemm fewest = p;
        int count = 0;

        fewest.rows = class_of(p.rows) / 2 + 1;
        cublasLtMatmulPreferenceInit(&preference);
        cublasLtMatmulPreferenceSetAttribute(&preference,
                                             CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                             &no_split_k, sizeof no_split_k);
        cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                             &WORKSPACE_BYTES, sizeof WORKSPACE_BYTES);
        for (const auto operand : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                                   CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                                   CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                                   CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
            cublasLtMatmulPreferenceSetAttribute(&preference, operand, &alignment,
                                                 sizeof alignment);
        cublasLtMatmulAlgoGetHeuristic(handle, &m.operation, &m.w, &m.x, &m.out, &m.out,
                                       &preference, CANDIDATES, offers, &count);
        for (int i = 0; i < count; i++) {
            if (agrees(d, p, call, offers[i].algo) && agrees(d, fewest, call, offers[i].algo)) {
                chosen[key(p, call)] = offers[i].algo;
                return true;
            }
        }
        return false;
    }
};

void destroy(CublasLt *cublaslt)
{
    if (!cublaslt)
        return;
    if (cublaslt->handle)
        cublasLtDestroy(cublaslt->handle);
    cudaFree(cublaslt->workspace);
    cudaFree(cublaslt->sum);
    delete cublaslt;
}

bool tune_cublaslt(Device &d, const Gemm &whole)
{
    Gemm p = before_activation(whole);

    if (p.rows < FEWEST_ROWS || !p.n || !p.k || (d.hopper && hopper_serves(p)))
        return true;
    if (!d.cublaslt) {
        d.cublaslt = new CublasLt();
        d.ok(cudaMalloc(&d.cublaslt->sum, sizeof *d.cublaslt->sum), "cudaMalloc");
        d.ok(cudaMalloc(&d.cublaslt->workspace, WORKSPACE_BYTES), "cudaMalloc");
        if (cublasLtCreate(&d.cublaslt->handle) != CUBLAS_STATUS_SUCCESS)
            d.fail(LKS_EDEVICE, "cannot start cuBLASLt");
    }
    if (!d.cublaslt->handle || !d.cublaslt->sum || !d.cublaslt->workspace)
        return false;

    const lks_fill_args noise = {p.dtype, 0, 0, 0, p.rows, p.k, 1, const_cast<void *>(p.x), p.k, 0};
    bool served = true;

    fill(&d, &noise);
    for (; p.rows >= FEWEST_ROWS; p.rows = class_of(p.rows) / 2) {
        each_call(p, [&](Call call) {
            if (call.width && !d.cublaslt->chosen.count(CublasLt::key(p, call)))
                served &= d.cublaslt->choose(d, p, call);
            return true;
        });
    }
    return served;
}

unsigned gemm_cublaslt(Device &d, const Gemm &whole)
{
    Gemm p = before_activation(whole);
    const auto run = [&](Call call) {
        const auto found = d.cublaslt->chosen.find(CublasLt::key(p, call));

        return found != d.cublaslt->chosen.end() && d.cublaslt->run(d, p, call, found->second);
    };

    if (!d.cublaslt || p.rows < FEWEST_ROWS || !p.out || !each_call(p, run))
        return 0;
    if (whole.activates()) {
        const int threads = p.n / (lks_is_gated(whole.epilogue) ? 16 : 8);

        d.launch("an activation", {dim3(p.rows, LKS_CEIL_DIV(threads, THREADS)), THREADS},
                 LKS_FOR_DTYPE(p.dtype, activate<T>), whole);
    }
    return p.join(1);
}

} // namespace lks
