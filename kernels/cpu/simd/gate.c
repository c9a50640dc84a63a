#include "kernels/cpu/simd/vec.h"

static void gate_rows(const void *context, int64_t first, int64_t end, void *scratch)
{
    const lks_attention_gate_args *a = context;

    (void)scratch;
    for (int64_t row = first; row < end; row++) {
        for (int i = 0; i < a->columns; i += LKS_LANES) {
            const vec gate = vec_load(a->gate, a->dtype, row * a->gate_stride + i);
            const int64_t at = row * a->columns + i;

            vec_store(a->out, a->dtype, at, vec_load(a->out, a->dtype, at) / (1 + vec_exp(-gate)));
        }
    }
}

void LKS_SIMD(attention_gate)(lks_cpu *cpu, const lks_attention_gate_args *a)
{
    lks_cpu_run(cpu, &(lks_cpu_job){.run = gate_rows,
                                    .context = a,
                                    .items = a->rows,
                                    .work = (int64_t)a->rows * a->columns});
}
