/* Chooses an implementation for each GEMM. */
#include <algorithm>

#include "kernels/cuda/gemm/gemm.cuh"

namespace lks
{
namespace
{

template <class Args>
Gemm operands(const Args &a)
{
    Gemm p = {};

    p.dtype = a.dtype;
    p.rows = a.rows;
    p.n = a.w.n;
    p.k = a.w.k;
    p.x = a.x;
    p.w = a.w.data;
    p.out = a.out;
    return p;
}

Gemm describe(const lks_gemm_args &a)
{
    Gemm p = operands(a);

    p.epilogue = a.epilogue;
    p.bias = a.bias;
    p.limit = a.limit;
    p.scratch = a.scratch;
    p.out_stride = a.out_stride;
    p.n_leaves = 1;
    p.bounds[1] = p.k;
    return p;
}

Gemm describe(const lks_row_parallel_gemm_args &a)
{
    Gemm p = operands(a);

    p.epilogue = LKS_EPILOGUE_PLAIN;
    p.out_stride = p.n;
    p.first_leaf = a.first_leaf;
    p.n_leaves = a.n_leaves;
    std::copy_n(a.bounds, a.n_leaves + 1, p.bounds);
    return p;
}

template <class Args>
unsigned run(Device &d, const Args &args)
{
    Gemm p = describe(args);

    if (!p.rows || !p.n || !d.reads_as_is(args.w, args.dtype))
        return p.join(LKS_LEAVES);

    unsigned mask = d.hopper ? gemm_hopper(d, p) : 0;
    if (!mask)
        mask = gemm_cublaslt(d, p);
    return mask ? mask : gemm_portable(d, p);
}

} // namespace

void gemm(lks_device *dev, const lks_gemm_args *args)
{
    run(device(dev), *args);
}

unsigned row_parallel_gemm(lks_device *dev, const lks_row_parallel_gemm_args *args)
{
    return run(device(dev), *args);
}

bool tune_gemm(lks_device *dev, const lks_gemm_args *args)
{
    return tune_cublaslt(device(dev), describe(*args));
}

bool tune_row_parallel_gemm(lks_device *dev, const lks_row_parallel_gemm_args *args)
{
    return tune_cublaslt(device(dev), describe(*args));
}

} // namespace lks
