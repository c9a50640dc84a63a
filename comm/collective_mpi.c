/* Every collective is one round of point-to-point messages. MPI's own take several rounds, each of
 * which needs a rank to be scheduled when ranks outnumber cores, and they spin while they wait. */
#include <assert.h>
#include <limits.h>
#include <mpi.h>
#include <sched.h>
#include <string.h>

#include "base/clock.h"
#include "base/mem.h"
#include "comm/collective.h"

enum { REDUCE_BYTES = 1 << 20, LONG_BYTES = 64 << 10, ADD_RUN = 512, TAG = 1 };

typedef struct {
    lks_collective base;
    lks_error failure;
    char peer[REDUCE_BYTES];
} group;

/* A wait only yields at first. Then it sleeps for a small part of its length so far, which bounds
 * both the delay that sleeping adds and the CPU time that waiting takes. */
static void doze_until_done(MPI_Request request, double yield_seconds)
{
    const double start = lks_now(), longest_sleep = 2e-3;

    for (;;) {
        int done;

        MPI_Request_get_status(request, &done, MPI_STATUS_IGNORE);
        if (done)
            return;

        const double waited = lks_now() - start;
        if (waited < yield_seconds)
            sched_yield();
        else
            nanosleep(&(struct timespec){0, (long)(1e9 * LKS_MIN(waited / 32, longest_sleep))},
                      NULL);
    }
}

static void transfer(const lks_collective *self, const lks_all_to_all *e)
{
    const double patience = 500e-6, slow_bytes_per_second = 2e8;
    MPI_Request requests[2 * LKS_MAX_RANKS];
    size_t bytes = 0;
    int count = 0;

    for (int r = 0; r < self->ranks; r++) {
        const int out = (int)e->to[r].bytes, in = (int)e->from[r].bytes;

        if (r == self->rank)
            continue;
        if (in)
            MPI_Irecv((char *)e->receive + e->from[r].offset, in, MPI_BYTE, r, TAG, MPI_COMM_WORLD,
                      &requests[count++]);
        if (out)
            MPI_Isend((const char *)e->send + e->to[r].offset, out, MPI_BYTE, r, TAG,
                      MPI_COMM_WORLD, &requests[count++]);
        bytes += (size_t)in + out;
    }
    for (int i = 0; i < count; i++) {
        doze_until_done(requests[i], patience + (double)bytes / slow_bytes_per_second);
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    }
}

/* A long message moves only while both ends poll. So they first meet, by a byte, and do their
 * sleeping then. */
static void meet(const lks_collective *self, const lks_all_to_all *e)
{
    char bytes[1 + LKS_MAX_RANKS] = {0};
    lks_all_to_all greeting = {.send = bytes, .receive = bytes + 1};

    for (int r = 0; r < self->ranks; r++) {
        greeting.to[r].bytes = e->to[r].bytes + e->from[r].bytes > LONG_BYTES;
        greeting.from[r] = (lks_extent){r, greeting.to[r].bytes};
    }
    transfer(self, &greeting);
}

static void all_to_all(lks_collective *self, const lks_all_to_all *e)
{
    const char *own = (const char *)e->send + e->to[self->rank].offset;
    char *own_place = (char *)e->receive + e->from[self->rank].offset;

    for (int r = 0; r < self->ranks; r++) {
        if (e->to[r].bytes > INT_MAX || e->from[r].bytes > INT_MAX) {
            lks_error_set(&((group *)self)->failure, LKS_EFULL,
                          "MPI cannot send 2 GiB at once; lower --max-num-batched-tokens");
            return;
        }
    }
    if (own != own_place)
        memcpy(own_place, own, e->from[self->rank].bytes);
    meet(self, e);
    transfer(self, e);
}

static void all_gather(lks_collective *self, const void *send, void *receive, size_t bytes)
{
    lks_all_to_all e = {.send = send, .receive = receive};

    for (int r = 0; r < self->ranks; r++) {
        e.to[r] = (lks_extent){0, bytes};
        e.from[r] = (lks_extent){r * bytes, bytes};
    }
    all_to_all(self, &e);
}

static void add(char *data, const char *other, size_t count, lks_dtype dtype)
{
    const size_t size = lks_dtype_size(dtype);
    float a[ADD_RUN] = {0}, b[ADD_RUN] = {0};

    for (size_t at = 0; at < count; at += ADD_RUN) {
        const size_t n = LKS_MIN(ADD_RUN, count - at);

        lks_convert(a, LKS_F32, data + at * size, dtype, n);
        lks_convert(b, LKS_F32, other + at * size, dtype, n);
        for (size_t i = 0; i < ADD_RUN; i++) /* A fixed length lets the compiler use vectors. */
            a[i] += b[i];
        lks_convert(data + at * size, dtype, a, LKS_F32, n);
    }
}

static void all_reduce(lks_collective *self, void *data, size_t count, lks_dtype dtype)
{
    const size_t size = lks_dtype_size(dtype), bytes = count * size;
    const int other = 1 - self->rank;
    char *peer = ((group *)self)->peer;

    assert(self->ranks == 2);
    for (size_t at = 0; at < bytes; at += REDUCE_BYTES) {
        const size_t n = LKS_MIN(REDUCE_BYTES, bytes - at);
        lks_all_to_all e = {.send = data, .receive = peer};

        e.to[other] = (lks_extent){at, n};
        e.from[other] = (lks_extent){0, n};
        all_to_all(self, &e);
        add((char *)data + at, peer, n / size, dtype);
    }
}

static lks_status check(lks_collective *self, lks_error *err)
{
    const lks_error *failure = &((group *)self)->failure;

    if (failure->status != LKS_OK)
        *err = *failure;
    return failure->status;
}

static void close_group(lks_collective *self)
{
    free(self);
}

lks_status lks_collective_open_mpi(lks_collective **out, lks_error *err)
{
    int rank, ranks;

    *out = NULL;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks > LKS_MAX_RANKS)
        return lks_fail(err, LKS_EINVAL, "%d ranks were started, and at most %d can share a model",
                        ranks, LKS_MAX_RANKS);

    group *g = lks_alloc(1, sizeof *g);
    g->base = (lks_collective){rank, ranks, all_gather, all_to_all, all_reduce, check, close_group};
    *out = &g->base;
    return LKS_OK;
}
