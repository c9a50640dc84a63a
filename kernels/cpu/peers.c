/* The all-reduce over peer memory, one word at a time. It is the reference for the protocol: ranks
 * on the CPU reduce by MPI, as they may outnumber the cores. */
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/mem.h"
#include "kernels/cpu/cpu.h"

enum { NAP_MICROSECONDS = 50 };

typedef struct {
    lks_device *dev;
    const lks_reduce_add_norm_args *args;
    lks_peer_route route;
    uint32_t number;
    size_t share_bytes;
} turn;

static void send_share(const turn *t, int rank, int plane, const char *data)
{
    const lks_peers *peers = &t->args->peers;
    lks_packet *packets = peers->to[rank] + lks_plane_start(peers, plane, t->number);

    for (size_t i = 0; i < t->share_bytes / sizeof(uint32_t); i++) {
        uint32_t half;

        memcpy(&half, data + i * sizeof half, sizeof half);
        __atomic_store_n(&packets[i / 2].words[i % 2],
                         (uint64_t)lks_turn_flag(t->number) << 32 | half, __ATOMIC_RELAXED);
    }
}

static uint32_t await_word(const turn *t, const uint64_t *word)
{
    const lks_peers *peers = &t->args->peers;

    for (double deadline = 0;; usleep(NAP_MICROSECONDS)) {
        const uint64_t seen = __atomic_load_n(word, __ATOMIC_RELAXED);

        if (seen >> 32 == lks_turn_flag(t->number) ||
            __atomic_load_n(peers->gave_up, __ATOMIC_RELAXED))
            return (uint32_t)seen;
        if (deadline == 0)
            deadline = lks_now() + peers->patience;
        if (lks_now() > deadline)
            __atomic_store_n(peers->gave_up, 1, __ATOMIC_RELAXED);
    }
}

static void receive_share(const turn *t, const lks_packet *mailbox, int plane, char *data)
{
    const lks_packet *packets = mailbox + lks_plane_start(&t->args->peers, plane, t->number);

    for (size_t i = 0; i < t->share_bytes / sizeof(uint32_t); i++) {
        const uint32_t half = await_word(t, &packets[i / 2].words[i % 2]);

        memcpy(data + i * sizeof half, &half, sizeof half);
    }
}

static void combine(const turn *t, const lks_partials *parts, int packets, void *out)
{
    const lks_dtype dtype = t->args->norm.dtype;
    const size_t count = (size_t)packets * LKS_PACKET_DATA / lks_dtype_size(dtype);

    t->dev->k->combine(t->dev, &(lks_combine_args){dtype, (int64_t)count, *parts, out});
}

static void send_subtrees(const turn *t, char *scratch)
{
    for (int plane = 0; plane < t->route.n_own; plane++) {
        combine(t, &t->route.own[plane], t->route.packets, scratch);
        for (int rank = 0; rank < t->args->peers.ranks; rank++)
            send_share(t, rank, plane, scratch + (t->args->two_shot ? rank * t->share_bytes : 0));
    }
}

static void add_share(const turn *t, char *scratch)
{
    const lks_peers *peers = &t->args->peers;
    lks_partials parts = {0};

    for (int leaf = 0; leaf < LKS_LEAVES; leaf++) {
        char *place = scratch + leaf * t->share_bytes;

        if (!t->route.sources[leaf].mailbox)
            continue;
        receive_share(t, t->route.sources[leaf].mailbox, t->route.sources[leaf].plane, place);
        parts.at[leaf] = place;
    }
    combine(t, &parts, t->route.share, scratch);
    for (int rank = 0; t->args->two_shot && rank < peers->ranks; rank++)
        send_share(t, rank, LKS_ROOT_PLANE, scratch);
}

void lks_cpu_reduce_add_norm(lks_device *dev, const lks_reduce_add_norm_args *args)
{
    const lks_peers *peers = &args->peers;
    lks_add_norm_args norm = args->norm;
    turn t = {.dev = dev, .args = args};

    if (!norm.rows)
        return;
    lks_peer_route_of(args, &t.route);
    t.number = ++peers->turns[0];
    t.share_bytes = (size_t)t.route.share * LKS_PACKET_DATA;

    char *scratch = lks_alloc(LKS_LEAVES, t.share_bytes);

    send_subtrees(&t, scratch);
    add_share(&t, scratch);
    for (int rank = 0; args->two_shot && rank < peers->ranks; rank++)
        receive_share(&t, peers->from[rank], LKS_ROOT_PLANE, scratch + rank * t.share_bytes);
    norm.parts = (lks_partials){{scratch}};
    dev->k->add_norm(dev, &norm);
    free(scratch);
}
