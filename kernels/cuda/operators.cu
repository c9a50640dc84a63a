/* The kernels of kernels/operators.h. */
#include "kernels/cuda/block_reduce.cuh"
#include "kernels/cuda/device.cuh"

namespace lks
{
namespace
{

constexpr int OPERATOR_THREADS = 256;

/* Launch: a block for each request. Where there are no prefix sums, each makes its own. */
__global__ void __launch_bounds__(OPERATOR_THREADS)
    move_requests(const __grid_constant__ lks_metadata_args a)
{
    const int b = blockIdx.x;
    int64_t before = 0;

    pdl_wait();
    if (a.op == LKS_TO_RAGGED) {
        for (int i = threadIdx.x; i < b; i += OPERATOR_THREADS)
            before += lks_metadata_length(&a, i);
        before = block_reduce(before, Sum());
    }
    lks_metadata_request(&a, b, before, threadIdx.x, OPERATOR_THREADS);
}

__device__ void do_item(const lks_kv_lengths_args &a, int b)
{
    if (b < a.n_seqs)
        a.kv_len[b] = lks_kv_length(&a, b);
}

__device__ void do_item(const lks_pack_rows_args &a, int r)
{
    if (r < a.rows)
        lks_pack_row(&a, r);
}

__device__ void do_item(const lks_unpack_sampled_args &a, int r)
{
    if (r < a.rows)
        lks_unpack_sampled_token(&a, r);
}

/* Launch: a thread for each item. */
template <class Args>
__global__ void __launch_bounds__(OPERATOR_THREADS) each_item(const __grid_constant__ Args a)
{
    pdl_wait();
    do_item(a, blockIdx.x * OPERATOR_THREADS + threadIdx.x);
}

template <class Args>
void launch_items(lks_device *dev, const char *what, int items, const Args &args)
{
    device(dev).launch(what, {LKS_CEIL_DIV(items, OPERATOR_THREADS), OPERATOR_THREADS},
                       each_item<Args>, args);
    device(dev).serialize();
}

} // namespace

void metadata(lks_device *dev, const lks_metadata_args *args)
{
    device(dev).launch("metadata", {args->requests, OPERATOR_THREADS}, move_requests, *args);
    device(dev).serialize();
}

void kv_lengths(lks_device *dev, const lks_kv_lengths_args *args)
{
    launch_items(dev, "kv_lengths", args->n_seqs, *args);
}

void pack_rows(lks_device *dev, const lks_pack_rows_args *args)
{
    launch_items(dev, "pack_rows", args->rows, *args);
}

void unpack_sampled(lks_device *dev, const lks_unpack_sampled_args *args)
{
    launch_items(dev, "unpack_sampled", args->rows, *args);
}

} // namespace lks
