#include <pthread.h>
#include <unistd.h>

#include "tests/launch/machine.h"
#include "worker/start/cores.h"

#define NEAR "/sys/bus/pci/devices/0000:3b:00.0/local_cpulist="

static cpu_set_t set_of(uint64_t mask)
{
    cpu_set_t set;

    CPU_ZERO(&set);
    for (int core = 0; core < 64; core++) {
        if (mask >> core & 1)
            CPU_SET(core, &set);
    }
    return set;
}

static void near_cores_are_chosen_only_where_they_suffice(void **state)
{
    static const struct {
        const char *name, *file;
        int ranks;
        uint64_t allowed, chosen;
    } cases[] = {
        {"two sockets", NEAR "0-7,16-23", 8, 0xffffffff, 0x00ff00ff},
        {"interleaved", NEAR "1,3,5,7", 1, 0xff, 0xaa},
        {"within a cpuset", NEAR "0-15", 2, 0x00fff000, 0xf000},
        {"a cpuset that is far", NEAR "0-15", 1, 0xff0000, 0xff0000},
        {"bound more narrowly", NEAR "0-15", 1, 0xf0, 0xf0},
        {"a small machine", NEAR "0-1", 1, 0xf, 0xf},
        {"too few for the ranks", NEAR "0-7", 8, 0xffff, 0xffff},
        {"past the largest set", NEAR "4-99999999999", 1, 0xff, 0xf0},
        {"no list", NEAR, 1, 0xff, 0xff},
        {"no such device", "/sys/other", 1, 0xff, 0xff},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        char *root = make_machine((const char *[]){cases[i].file, NULL});
        cpu_set_t cores = set_of(cases[i].allowed), want = set_of(cases[i].chosen);
        const bool narrowed = lks_cores_near(root, "0000:3b:00.0", cases[i].ranks, &cores);

        remove_machine(root);
        if (!CPU_EQUAL(&cores, &want) || narrowed != (cases[i].chosen != cases[i].allowed))
            fail_msg("%s: got %d cores", cases[i].name, CPU_COUNT(&cores));
    }
}

static void *wait_at(void *barrier)
{
    pthread_barrier_wait(barrier);
    return NULL;
}

static void binding_moves_threads_that_run_already(void **state)
{
    pthread_barrier_t barrier;
    pthread_t thread;
    cpu_set_t one, got;

    (void)state;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    pthread_barrier_init(&barrier, NULL, 2);
    assert_int_equal(pthread_create(&thread, NULL, wait_at, &barrier), 0);
    lks_cores_bind(&one);
    pthread_getaffinity_np(thread, sizeof got, &got);
    wait_at(&barrier);
    pthread_join(thread, NULL);
    assert_true(CPU_EQUAL(&got, &one));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(near_cores_are_chosen_only_where_they_suffice),
        cmocka_unit_test(binding_moves_threads_that_run_already),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
