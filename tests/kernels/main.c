/* test_kernels cpu|cpu-portable|cuda|cuda-portable [--quick] [--part I N] [FILTER]
 *
 * FILTER keeps the cases with that text in their name, such as "attention" or "bfloat16".
 * --quick keeps the small ones, for the sanitizers. --part deals the cases into N parts that can
 * run side by side, and keeps part I, counted from 0. Exits with 77 if there is no GPU. */
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/kernels/tests.h"

enum { EXIT_USAGE = 2, EXIT_SKIPPED = 77, MAX_MODEL_THREADS = 16 };

static const struct {
    const char *name;
    bool cuda;
    lks_device_options subject, twin;
} back_ends[] = {
    {"cpu", false, {.threads = 3}, {.threads = 1}},
    {"cpu-portable", false, {.threads = 2, .portable = true}, {.threads = 1}},
    {"cuda", true, {.threads = 1}, {.threads = 1, .portable = true}},
    {"cuda-portable", true, {.threads = 1, .portable = true}, {.threads = 1}},
};

static lks_device *open_device(const lks_kernels *k, lks_device_options options)
{
    lks_device *dev;
    lks_error err;

    if (k->open(&options, &dev, &err) != LKS_OK) {
        printf("cannot open the %s device: %s\n", k->name, err.message);
        exit(EXIT_FAILURE);
    }
    return dev;
}

static const lks_kernels *cuda_or_skip(void)
{
    lks_error err = {.message = "there is no GPU"};
    const lks_kernels *k;
    int devices;

    if (lks_cuda_kernels(&k, &err) != LKS_OK || k->count(&devices, &err) != LKS_OK || !devices) {
        printf("skipped: %s\n", err.message);
        exit(EXIT_SKIPPED);
    }
    return k;
}

/* -1 if it is none. */
static long whole_number(const char *text)
{
    char *end;
    const long number = strtol(text, &end, 10);

    return end == text || *end ? -1 : number;
}

static bool set_up(int argc, char **argv)
{
    const int cores = (int)sysconf(_SC_NPROCESSORS_ONLN);
    size_t b = 0;

    while (argc > 1 && b < LKS_COUNT(back_ends) && strcmp(argv[1], back_ends[b].name) != 0)
        b++;
    if (argc < 2 || b == LKS_COUNT(back_ends))
        return false;

    rig = (test_rig){
        .size = back_ends[b].cuda ? LARGE : MEDIUM, .filter = "", .parts = 1, .argv = argv};
    for (int i = 2; i < argc; i++) {
        if (strcmp(argv[i], "--quick") == 0) {
            rig.size = SMALL;
        } else if (strcmp(argv[i], "--part") == 0) {
            rig.part = whole_number(++i < argc ? argv[i] : "");
            rig.parts = whole_number(++i < argc ? argv[i] : "");
        } else {
            rig.filter = argv[i];
        }
    }
    if (rig.part < 0 || rig.part >= rig.parts)
        return false;

    const lks_kernels *k = back_ends[b].cuda ? cuda_or_skip() : lks_cpu_kernels();
    rig.subject = open_device(k, back_ends[b].subject);
    rig.twin = open_device(k, back_ends[b].twin);
    if (back_ends[b].cuda)
        rig.cpu = open_device(lks_cpu_kernels(),
                              (lks_device_options){.threads = LKS_MIN(cores, MAX_MODEL_THREADS)});
    return true;
}

int main(int argc, char **argv)
{
#define ENTRY(name) cmocka_unit_test(name),
    const struct CMUnitTest tests[] = {KERNEL_TESTS(ENTRY)};

    /* Reusing large blocks saves half the run, which would go to page faults. */
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 1 << 30);
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (!set_up(argc, argv)) {
        fprintf(stderr,
                "usage: %s cpu|cpu-portable|cuda|cuda-portable [--quick] [--part I N] [FILTER]\n",
                argv[0]);
        return EXIT_USAGE;
    }

    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    printf("%d cases on %s\n", cases_run(), rig.subject->name);
    rig.subject->k->close(rig.subject);
    rig.twin->k->close(rig.twin);
    if (rig.cpu)
        rig.cpu->k->close(rig.cpu);
    return failed || cases_run() == 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}
