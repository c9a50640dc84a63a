/* Chooses an implementation for each GEMM. */
#include <algorithm>

#include "kernels/cuda/gemm/gemm.cuh"

namespace lks
{
namespace
{

/* From here on, the portable path decodes quantised weights once, ahead of a dense GEMM. */
constexpr int DECODED_ROWS = 129;
constexpr int MOST_PORTABLE_TOKENS = 64; /* in one block */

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
    p.fp8_scratch = a.fp8_scratch;
    return p;
}

Gemm describe(const lks_gemm_args &a)
{
    Gemm p = operands(a);

    p.epilogue = a.epilogue;
    p.bias = a.bias;
    p.limit = a.limit;
    p.scratch = a.scratch;
    p.fp8_ready = a.fp8_ready;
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
    p.fp8_ready = a.fp8_ready;
    p.leaves_apart = a.leaves_apart;
    std::copy_n(a.bounds, a.n_leaves + 1, p.bounds);
    return p;
}

/* Whether the Hopper kernel decodes the weights, at any number of rows. It takes 64 columns at a
 * time. */
bool stays_quantised(const Device &d, const Gemm &p)
{
    return d.hopper && p.k &&
           std::all_of(p.bounds, p.bounds + p.n_leaves + 1, [](int k) { return k % TILE_K == 0; });
}

template <class Args>
unsigned run(Device &d, const Args &args, Gemm p)
{
    if (!p.rows || !p.n)
        return p.join(LKS_LEAVES);
    if (args.w.fp8_input && p.k) {
        if (d.hopper)
            return gemm_hopper_fp8(d, p, args.w);
        d.fail(LKS_EUNSUPPORTED, "FP8 activations need the Hopper kernels");
        return p.join(LKS_LEAVES);
    }
    if (lks_traits_of(args.w.format).quantised) {
        if (stays_quantised(d, p))
            return gemm_hopper_quantised(d, p, args.w);
        p.w = p.rows >= DECODED_ROWS && !p.grouped() ? d.decoded.fill(d, p.dtype, args.w) : nullptr;
        if (!p.w)
            return gemm_quantised(d, p, args.w);
    } else if (!d.reads_as_is(args.w, args.dtype)) {
        return p.join(LKS_LEAVES);
    }

    unsigned mask = d.hopper ? gemm_hopper(d, p) : 0;
    if (!mask && !p.grouped())
        mask = gemm_cublaslt(d, p);
    return mask ? mask : gemm_portable(d, p);
}

template <class Args>
bool tune(Device &d, const Args &args)
{
    Gemm p = describe(args);

    if (lks_traits_of(args.w.format).quantised) {
        if (p.rows < DECODED_ROWS || !p.n || args.w.fp8_input || stays_quantised(d, p))
            return true;
        d.decoded.reserve(args.w);
        p.w = d.decoded.fill(d, p.dtype, args.w);
    }
    return p.w ? tune_cublaslt(d, p) : !p.n || !p.k;
}

} // namespace

void gemm(lks_device *dev, const lks_gemm_args *args)
{
    run(device(dev), *args, describe(*args));
}

bool takes_tiles_of(const Device &d, const lks_matrix &w, int tokens)
{
    Gemm p = {};

    p.n_leaves = 1;
    p.k = p.bounds[1] = w.k;
    if (tokens <= MOST_PORTABLE_TOKENS)
        return true;
    if (!lks_traits_of(w.format).quantised)
        return d.hopper;
    return (w.fp8_input || stays_quantised(d, p)) && (tokens & (tokens - 1)) == 0;
}

bool narrows_tiles(const Device &d, const lks_matrix &w, lks_dtype dtype)
{
    return w.format == LKS_MATRIX_MXFP4 && dtype == LKS_BF16 &&
           takes_tiles_of(d, w, Narrowing::MOST);
}

void grouped_gemm(Device &d, const lks_gemm_args &args, const Grouping &grouping)
{
    Gemm p = describe(args);

    p.n /= grouping.experts;
    p.grouping = grouping;
    run(d, args, p);
}

unsigned row_parallel_gemm(lks_device *dev, const lks_row_parallel_gemm_args *args)
{
    return run(device(dev), *args, describe(*args));
}

bool tune_gemm(lks_device *dev, const lks_gemm_args *args)
{
    return tune(device(dev), *args);
}

bool tune_row_parallel_gemm(lks_device *dev, const lks_row_parallel_gemm_args *args)
{
    return tune(device(dev), *args);
}

} // namespace lks
