/* The kernels of kernels/operators.h. They move a few words for each item, so one thread does. */
#include "kernels/cpu/cpu.h"

void lks_cpu_metadata(lks_device *dev, const lks_metadata_args *a)
{
    int64_t before = 0;

    (void)dev;
    for (int b = 0; b < a->requests; b++) {
        lks_metadata_request(a, b, before, 0, 1);
        before += lks_metadata_length(a, b);
    }
}

void lks_cpu_kv_lengths(lks_device *dev, const lks_kv_lengths_args *a)
{
    (void)dev;
    for (int b = 0; b < a->n_seqs; b++)
        a->kv_len[b] = lks_kv_length(a, b);
}

void lks_cpu_pack_rows(lks_device *dev, const lks_pack_rows_args *a)
{
    (void)dev;
    for (int r = 0; r < a->rows; r++)
        lks_pack_row(a, r);
}

void lks_cpu_unpack_sampled(lks_device *dev, const lks_unpack_sampled_args *a)
{
    (void)dev;
    for (int r = 0; r < a->rows; r++)
        lks_unpack_sampled_token(a, r);
}
