/* Single passes over an array: the sampler's, and the measure of read bandwidth. */
#include "kernels/cpu/simd/vec.h"

enum { READ_UNIT = 256, READ_AHEAD = 16 * READ_UNIT };

float LKS_SIMD(largest)(const float *x, int n)
{
    vec most = vec_all(-INFINITY);
    vec_bits ordered = ~(vec_bits){0};
    float result = -INFINITY;

    for (int i = 0; i < n; i += LKS_LANES) {
        const vec next = vec_load(x, LKS_F32, i);

        most = vec_max(next, most);
        ordered &= (vec_bits)(next >= vec_all(-INFINITY));
    }
    for (int lane = 0; lane < LKS_LANES; lane++) {
        if (!ordered[lane])
            return NAN;
        result = LKS_MAX(result, most[lane]);
    }
    return result;
}

/* The sum goes by lanes, as in dots.h. */
float LKS_SIMD(sum_exp)(const float *x, int n, float shift)
{
    vec sum = vec_all(0);

    for (int i = 0; i < n; i += LKS_LANES)
        sum += vec_exp(vec_load(x, LKS_F32, i) - shift);
    return vec_sum(sum);
}

void LKS_SIMD(divide)(float *x, int n, float by)
{
    for (int i = 0; i < n; i += LKS_LANES)
        vec_store(x, LKS_F32, i, vec_load(x, LKS_F32, i) / by);
}

static void read_units(const void *memory, int64_t first, int64_t end, void *scratch)
{
    const char *stop = (const char *)memory + end * READ_UNIT;
    vec_bits seen = {0};

    for (const char *p = (const char *)memory + first * READ_UNIT; p < stop; p += READ_UNIT) {
        vec_bits unit = {0};

        for (int line = 0; line < READ_UNIT && stop - p > READ_AHEAD; line += LKS_CACHE_LINE)
            __builtin_prefetch(p + READ_AHEAD + line);
        LKS_UNROLL
        for (size_t i = 0; i < READ_UNIT; i += sizeof(vec))
            unit |= (vec_bits)vec_load(p + i, LKS_F32, 0);
        seen |= unit;
    }
    memcpy(scratch, &seen, sizeof seen); /* Or the compiler would drop the loads. */
}

void LKS_SIMD(read)(lks_cpu *cpu, const void *memory, size_t bytes)
{
    lks_cpu_run(cpu, &(lks_cpu_job){.run = read_units,
                                    .context = memory,
                                    .items = (int64_t)(bytes / READ_UNIT),
                                    .work = (int64_t)(bytes / sizeof(float)),
                                    .scratch_bytes = sizeof(vec)});
}
