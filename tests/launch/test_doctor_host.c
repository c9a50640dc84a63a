#include <errno.h>

#include "cli/doctor/host.h"
#include "tests/launch/machine.h"

#define GIB (UINT64_C(1) << 30)

static void facts_come_from_proc_and_sys(void **state)
{
    static const struct {
        const char *name, *machine[6];
        lks_host_facts want;
    } cases[] = {
        {"nothing mounted", {NULL}, {LKS_UNLIMITED, LKS_UNLIMITED, .shm_error = ENOENT}},
        {"a host with InfiniBand",
         {"/proc/meminfo=MemFree: 1 kB\nMemAvailable:    2097152 kB", "/dev/shm/x",
          "/sys/class/infiniband/mlx5_0/x"},
         {2 * GIB, LKS_UNLIMITED, .infiniband = true}},
        {"a container",
         {"/proc/self/cgroup=0::/", "/sys/fs/cgroup/memory.max=1073741824", "/dev/shm/x"},
         {LKS_UNLIMITED, GIB, .shm_error = 0}},
        {"a step of a batch job",
         {"/proc/self/cgroup=0::/job/step", "/sys/fs/cgroup/job/step/memory.max=max",
          "/sys/fs/cgroup/job/memory.max=3221225472", "/sys/fs/cgroup/memory.max=4294967296",
          "/dev/shm/x"},
         {LKS_UNLIMITED, 3 * GIB, .shm_error = 0}},
        {"control groups of version 1",
         {"/proc/self/cgroup=5:cpu:/other\n4:memory:/job",
          "/sys/fs/cgroup/memory/job/memory.limit_in_bytes=1073741824", "/dev/shm/x"},
         {LKS_UNLIMITED, GIB, .shm_error = 0}},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        char *root = make_machine(cases[i].machine);
        const lks_host_facts got = lks_host_facts_read(root), want = cases[i].want;

        remove_machine(root);
        if (got.available_bytes != want.available_bytes || got.cgroup_bytes != want.cgroup_bytes ||
            got.shm_error != want.shm_error || got.infiniband != want.infiniband)
            fail_msg("%s: got %ju available, a limit of %ju, errno %d, InfiniBand %d",
                     cases[i].name, (uintmax_t)got.available_bytes, (uintmax_t)got.cgroup_bytes,
                     got.shm_error, got.infiniband);
    }
}

static void each_shortage_gets_one_warning_and_its_remedy(void **state)
{
    static const struct {
        const char *name;
        lks_host_facts host;
        bool cuda;
        const char *remedy; /* NULL if all is well */
    } cases[] = {
        {"roomy", {4 * GIB, LKS_UNLIMITED, 0, GIB, 65536, LKS_UNLIMITED, true}, true, NULL},
        {"unknown memory", {LKS_UNLIMITED, LKS_UNLIMITED, 0, GIB, 65536, 0, false}, true, NULL},
        {"busy host", {3 * GIB, 8 * GIB, 0, GIB, 65536, 0, false}, true, "stop other programs"},
        {"small container", {8 * GIB, 3 * GIB, 0, GIB, 65536, 0, false}, true, "memory limit"},
        {"Docker's shm, NCCL",
         {8 * GIB, 8 * GIB, 0, 64 << 20, 65536, 0, false},
         true,
         "--shm-size"},
        {"Docker's shm, MPI", {8 * GIB, 8 * GIB, 0, 64 << 20, 65536, 0, false}, false, NULL},
        {"full shm", {8 * GIB, 8 * GIB, 0, 63 << 20, 65536, 0, false}, false, "--shm-size"},
        {"read-only shm", {8 * GIB, 8 * GIB, EROFS, GIB, 65536, 0, false}, false, "--shm-size"},
        {"few files", {8 * GIB, 8 * GIB, 0, GIB, 4096, 0, false}, false, "ulimit -Hn"},
        {"InfiniBand", {8 * GIB, 8 * GIB, 0, GIB, 65536, 8 << 20, true}, true, "ulimit -l"},
        {"InfiniBand, unused", {8 * GIB, 8 * GIB, 0, GIB, 65536, 8 << 20, true}, false, NULL},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        char text[2048] = "";
        lks_findings f = {.out = fmemopen(text, sizeof text, "w")};
        const char *remedy = cases[i].remedy;

        lks_check_host(&cases[i].host, 4, cases[i].cuda, &f);
        fclose(f.out);
        if (f.failures != 0 || f.warnings != (remedy != NULL) || (remedy && !strstr(text, remedy)))
            fail_msg("%s: got\n%s", cases[i].name, text);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(facts_come_from_proc_and_sys),
        cmocka_unit_test(each_shortage_gets_one_warning_and_its_remedy),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
