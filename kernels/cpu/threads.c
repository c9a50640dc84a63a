/* The only use of OpenMP. Between jobs its threads spin for GOMP_SPINCOUNT turns and then sleep.
 * The runtime reads that as it loads, so only whoever starts the process can set it. */
#include <omp.h>
#include <stdatomic.h>

#include "kernels/cpu/cpu.h"

enum {
    MIN_SHARED_WORK = 1 << 15, /* less than this is done before other threads could join in */
    CHUNKS_PER_THREAD = 8,     /* enough to even out unlike items and cores that start late */
};

void lks_cpu_run(lks_cpu *cpu, const lks_cpu_job *job)
{
    if (job->items == 0)
        return;

    const size_t stride = LKS_ROUND_UP(job->scratch_bytes, LKS_CACHE_LINE);
    char *scratch = lks_scratch_reserve(&cpu->per_thread, stride * (size_t)cpu->threads);

    if (cpu->threads == 1 || job->items == 1 || job->work < MIN_SHARED_WORK) {
        job->run(job->context, 0, job->items, scratch);
        return;
    }

    const int64_t chunk = LKS_CEIL_DIV(job->items, (int64_t)cpu->threads * CHUNKS_PER_THREAD);
    _Atomic int64_t next = 0;

    /* Always the whole team: libgomp ends the threads that a smaller one leaves out. */
#pragma omp parallel num_threads(cpu->threads)
    {
        char *mine = scratch + stride * (size_t)omp_get_thread_num();

        for (int64_t first; (first = atomic_fetch_add(&next, chunk)) < job->items;)
            job->run(job->context, first, LKS_MIN(first + chunk, job->items), mine);
    }
}
