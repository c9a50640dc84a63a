#include "worker/start/peer_memory.h"

enum {
    /* Of a subtree in two shots: 256 rows of 8,192. Flags double the bytes on the link, so beyond
     * this NCCL is as fast. The inbox then takes 48 MiB. */
    MOST_BYTES = 4 << 20,
    BARRIER_BYTES = 16, /* from each rank */
    CLEARING_PERIOD = 1 << 16,
    FIRST_CLEARING = 2, /* early, so that every run tries it */
};

static size_t inbox_bytes(const lks_peer_memory *m)
{
    return lks_inbox_bytes(m->peers.ranks, m->peers.capacity);
}

/* The inbox is zeros by the time that any other rank hears of it. */
static lks_status allocate(lks_peer_memory *m, lks_error *err)
{
    lks_device *dev = m->dev;
    lks_peers *peers = &m->peers;

    m->inboxes[peers->rank] = dev->k->alloc(dev, inbox_bytes(m));
    m->barrier = dev->k->alloc(dev, (size_t)LKS_MAX_RANKS * BARRIER_BYTES);
    peers->turns = dev->k->alloc(dev, LKS_PEER_BLOCKS * sizeof *peers->turns);
    peers->gave_up = dev->k->alloc_host(dev, sizeof *peers->gave_up);
    LKS_TRY(dev->k->sync(dev, err));
    if (!m->inboxes[peers->rank] || !m->barrier || !peers->turns || !peers->gave_up)
        return lks_fail(err, LKS_EFULL, "no memory is free for an inbox");
    *peers->gave_up = 0;
    return LKS_OK;
}

static lks_status map_others(lks_peer_memory *m, const lks_ipc_handle *handles, lks_error *err)
{
    for (int r = 0; r < m->peers.ranks; r++) {
        void *mapping;

        if (r == m->peers.rank)
            continue;
        if (m->dev->k->ipc_open(m->dev, &handles[r], &mapping, err) != LKS_OK)
            return lks_error_wrap(err, "cannot map the memory of rank %d", r);
        m->inboxes[r] = mapping;
    }
    return LKS_OK;
}

static lks_status connect(lks_peer_memory *m, lks_error *err)
{
    lks_ipc_handle handles[LKS_MAX_RANKS] = {0}, *own = &handles[m->peers.rank];
    lks_collective *host = m->host;

    LKS_TRY(lks_collective_agree(
        host, m->dev->k->ipc_export(m->dev, m->inboxes[host->rank], own, err), err));
    host->all_gather(host, own, handles, sizeof *own);
    LKS_TRY(lks_collective_agree(host, map_others(m, handles, err), err));
    lks_peers_link(&m->peers, m->inboxes);
    return LKS_OK;
}

/* What this rank sends to another comes back as if from that one. */
static void connect_to_self(lks_peer_memory *m)
{
    lks_packet *inboxes[LKS_MAX_RANKS];

    for (int r = 0; r < LKS_MAX_RANKS; r++)
        inboxes[r] = m->inboxes[0];
    lks_peers_link(&m->peers, inboxes);
    memcpy(m->peers.to, m->peers.from, sizeof m->peers.to);
}

lks_status lks_peer_memory_open(lks_device *dev, lks_collective *host, const lks_setup *setup,
                                lks_peer_memory *out, lks_error *err)
{
    const int ranks = setup->shard.ranks;
    const size_t step_bytes = lks_dtype_size(setup->dtype) * setup->max_rows * setup->config.hidden;
    const int64_t capacity =
        LKS_MIN(lks_peer_share(step_bytes, ranks, false), lks_peer_share(MOST_BYTES, ranks, true));

    *out = (lks_peer_memory){
        .dev = dev,
        .host = host,
        .peers = {.rank = host->rank, .ranks = ranks, .capacity = (int)capacity},
    };
    LKS_TRY(lks_collective_agree(host, allocate(out, err), err));
    if (host->ranks == ranks)
        return connect(out, err);
    connect_to_self(out);
    return LKS_OK;
}

void lks_peer_memory_close(lks_peer_memory *memory)
{
    lks_device *dev = memory->dev;
    lks_error none;

    if (!dev)
        return;
    for (int r = 0; r < memory->peers.ranks; r++) {
        if (r != memory->peers.rank && memory->inboxes[r])
            dev->k->ipc_close(dev, memory->inboxes[r]);
    }
    lks_collective_agree(memory->host, LKS_OK,
                         &none); /* Now nobody has this rank's inbox mapped. */
    dev->k->free(dev, memory->inboxes[memory->peers.rank]);
    dev->k->free(dev, memory->barrier);
    dev->k->free(dev, memory->peers.turns);
    dev->k->free_host(dev, memory->peers.gave_up);
    *memory = (lks_peer_memory){0};
}

void lks_peer_memory_begin_step(const lks_peer_memory *memory, lks_collective *group, uint64_t step)
{
    const size_t rank = memory->peers.rank;

    _Static_assert((2LL * LKS_MAX_LAYERS + 1) * CLEARING_PERIOD < 1LL << 31, "flags stay unique");
    if (!memory->dev || step % CLEARING_PERIOD != FIRST_CLEARING)
        return;
    memory->dev->k->zero(memory->dev, memory->inboxes[rank], inbox_bytes(memory));
    if (group) /* No rank sends again until all have cleared. */
        group->all_gather(group, memory->barrier + rank * BARRIER_BYTES, memory->barrier,
                          BARRIER_BYTES);
}

lks_status lks_peer_memory_check(const lks_peer_memory *memory, lks_error *err)
{
    if (!memory->dev || !__atomic_load_n(memory->peers.gave_up, __ATOMIC_RELAXED))
        return LKS_OK;
    return lks_fail(err, LKS_EDEVICE, "another rank's part of a sum did not come within %g s",
                    (double)memory->peers.patience);
}
