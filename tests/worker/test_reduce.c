/* Runs under mpirun. Holds the MPI collectives, and the reduction built on them, to a sum that
 * each rank works out alone. */
#include <mpi.h>
#include <string.h>

#include "base/mem.h"
#include "kernels/noise.h"
#include "tests/unit.h"
#include "worker/model/reduce.h"

static lks_collective *group;
static lks_device *cpu;

static float rounded(float x, lks_dtype dtype)
{
    char narrow[sizeof x];

    lks_convert(narrow, dtype, &x, LKS_F32, 1);
    lks_convert(&x, LKS_F32, narrow, dtype, 1);
    return x;
}

/* Element i of the subtree of `leaves` leaves from `first`, as base/tree.h defines it. */
static float subtree(int first, int leaves, size_t i, lks_dtype dtype)
{
    float node[LKS_LEAVES] = {0};

    for (int leaf = 0; leaf < leaves; leaf++)
        node[leaf] =
            rounded(lks_dummy_weight(first + leaf, 0, i) * (float)(3 + leaf + first), dtype);
    for (int width = leaves / 2; width > 0; width /= 2) {
        for (size_t j = 0; j < (size_t)width; j++)
            node[j] = rounded(node[2 * j] + node[2 * j + 1], dtype);
    }
    return node[0];
}

static void write_subtree(char *out, int first, int leaves, size_t count, lks_dtype dtype)
{
    for (size_t i = 0; i < count; i++) {
        const float x = subtree(first, leaves, i, dtype);

        lks_convert(out + i * lks_dtype_size(dtype), dtype, &x, LKS_F32, 1);
    }
}

typedef struct {
    const char *name;
    lks_dtype dtype;
    int rows, hidden;
    int joined; /* the most leaves that the GEMM has joined */
} reduce_case;

static bool reduces_rightly(const reduce_case *c)
{
    const int first = lks_rank_leaf(group->rank, group->ranks);
    const int end = lks_rank_leaf(group->rank + 1, group->ranks);
    const size_t count = (size_t)c->rows * c->hidden, plane = count * lks_dtype_size(c->dtype);
    const lks_setup setup = {
        .config.hidden = c->hidden,
        .shard = {group->rank, group->ranks, first, .n_leaves = end - first},
        .dtype = c->dtype,
        .max_rows = c->rows,
    };
    const lks_reduce_args args = {cpu,
                                  group,
                                  &setup,
                                  c->rows,
                                  lks_subtree_mask(first, end, c->joined),
                                  lks_alloc(lks_reduce_partial_bytes(&setup), 1),
                                  lks_alloc(lks_reduce_received_bytes(&setup), 1),
                                  group->ranks > 2 && c->rows <= LKS_GATHER_ROWS
                                      ? LKS_REDUCE_ALL_GATHER
                                      : lks_bulk_path(group->ranks),
                                  NULL};
    char *got = lks_alloc(plane, 1), *want = lks_alloc(plane, 1);
    uint64_t sent = 0;

    for (int leaf = first; leaf < end; leaf += lks_subtree_leaves(leaf, end, c->joined))
        write_subtree(args.partials + (leaf - first) * plane, leaf,
                      lks_subtree_leaves(leaf, end, c->joined), count, c->dtype);
    cpu->k->combine(cpu,
                    &(lks_combine_args){c->dtype, (int64_t)count, lks_reduce(&args, &sent), got});
    write_subtree(want, 0, LKS_LEAVES, count, c->dtype);

    const bool same = memcmp(got, want, plane) == 0;
    free(args.partials);
    free(args.received);
    free(got);
    free(want);
    return same;
}

static void every_rank_gets_the_root_of_the_tree(void **state)
{
    static const reduce_case cases[] = {
        {"one row of single leaves", LKS_BF16, 1, 16, 1},
        {"pairs of leaves", LKS_F16, 5, 48, 2},
        {"already joined", LKS_F32, 3, 144, 8},
        {"the most rows that are gathered", LKS_BF16, LKS_GATHER_ROWS, 32, 1},
        {"shares, of which the last are empty", LKS_BF16, LKS_GATHER_ROWS + 1, 16, 1},
        {"uneven shares", LKS_F16, 131, 144, 4},
        {"more than one piece of an all-reduce", LKS_F32, 300, 1008, 8},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        if (!reduces_rightly(&cases[i])) {
            print_error("%s: rank %d has a wrong sum\n", cases[i].name, group->rank);
            MPI_Abort(MPI_COMM_WORLD, 1); /* Its peers would wait in the next case. */
        }
    }
}

static size_t message_bytes(int from, int to)
{
    return (size_t)((from + 2 * to) % 3) * 40001;
}

static void all_to_all_moves_messages_of_any_size(void **state)
{
    enum { ROOM = 1 << 17 };
    static unsigned char send[LKS_MAX_RANKS][ROOM], received[LKS_MAX_RANKS][ROOM];
    lks_all_to_all e = {.send = send, .receive = received};

    (void)state;
    for (int r = 0; r < group->ranks; r++) {
        memset(send[r], 1 + group->rank * LKS_MAX_RANKS + r, ROOM);
        e.to[r] = (lks_extent){(size_t)r * ROOM, message_bytes(group->rank, r)};
        e.from[r] = (lks_extent){(size_t)r * ROOM, message_bytes(r, group->rank)};
    }
    group->all_to_all(group, &e);
    for (int r = 0; r < group->ranks; r++) {
        for (size_t i = 0; i < ROOM; i++)
            assert_int_equal(received[r][i],
                             i < e.from[r].bytes ? 1 + r * LKS_MAX_RANKS + group->rank : 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_rank_gets_the_root_of_the_tree),
        cmocka_unit_test(all_to_all_moves_messages_of_any_size),
    };
    lks_error err;

    MPI_Init(NULL, NULL);
    if (lks_collective_open_mpi(&group, &err) != LKS_OK ||
        lks_cpu_kernels()->open(&(lks_device_options){.threads = 1}, &cpu, &err) != LKS_OK)
        return 1;

    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    cpu->k->close(cpu);
    group->close(group);
    MPI_Finalize();
    return failures;
}
