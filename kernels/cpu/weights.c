/* The kernels that make weights up, and that look their rows up. */
#include <string.h>

#include "kernels/cpu/cpu.h"
#include "kernels/noise.h"

enum { FILL_RUN = 256 };

static void fill_rows(const void *context, int64_t first, int64_t end, void *scratch)
{
    const lks_fill_args *a = context;
    const int64_t size = (int64_t)lks_dtype_size(a->dtype);
    float values[FILL_RUN];

    (void)scratch;
    for (int64_t r = first; r < end; r++) {
        const int64_t row = a->run ? r + r / a->run * a->run : r;

        for (int c = 0; c < a->columns; c += FILL_RUN) {
            const int n = LKS_MIN(FILL_RUN, a->columns - c);

            for (int i = 0; i < n; i++)
                values[i] = a->scale * lks_dummy_weight(a->tensor, (uint32_t)(a->first_row + r),
                                                        (uint32_t)(a->first_column + c + i));
            lks_convert((char *)a->out + (row * a->stride + c) * size, a->dtype, values, LKS_F32,
                        (size_t)n);
        }
    }
}

void lks_cpu_fill(lks_device *dev, const lks_fill_args *a)
{
    lks_cpu_run(lks_cpu_of(dev), &(lks_cpu_job){.run = fill_rows,
                                                .context = a,
                                                .items = a->rows,
                                                .work = (int64_t)a->rows * a->columns});
}

void lks_cpu_embed(lks_device *dev, const lks_embed_args *a)
{
    const lks_matrix *table = &a->table;
    const lks_dtype stored = lks_traits_of(table->format).dtype;
    const size_t row_bytes = table->k * lks_dtype_size(a->dtype);

    (void)dev;
    for (int t = 0; t < a->rows; t++) {
        const int token = a->tokens[t] - a->first_token;
        char *out = (char *)a->out + t * row_bytes;

        if (token >= 0 && token < table->n)
            lks_convert(out, a->dtype,
                        (const char *)table->data +
                            (size_t)token * table->k * lks_dtype_size(stored),
                        stored, (size_t)table->k);
        else
            memset(out, 0, row_bytes);
    }
}
