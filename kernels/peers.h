/* The all-reduce over peer memory, fused with the residual and the norm that follow it.
 *
 * Every rank has an inbox in its own memory, with a mailbox for each sender. A rank only ever
 * stores to other ranks and loads from itself. One reduction is a turn:
 *
 *                 one-shot                          two-shot
 *     1. send     its subtrees to every rank        share r of its subtrees to rank r
 *     2. add      the whole tree, for itself        the tree over its share, for every rank
 *     3. norm     add_norm, on the roots that it was sent
 *
 * One-shot crosses the link once. Two-shot crosses it twice, with 2 / ranks of the bytes.
 * kernels/cuda/reduce/peers.cu has the argument for why no fence or barrier is needed. */
#pragma once

#include <stddef.h>
#include <string.h>

#include "base/macros.h"
#include "kernels/layers.h"

/* Each word has 4 bytes of data in its low half, and its turn's flag in its high half. */
typedef struct {
    uint64_t words[2];
} lks_packet;

enum {
    LKS_PACKET_DATA = 8,   /* bytes */
    LKS_SHARE_UNIT = 32,   /* packets; a warp's store */
    LKS_RANK_SUBTREES = 2, /* the most aligned subtrees that one rank's leaves make */
    LKS_PEER_BLOCKS = 256,

    /* A mailbox has a plane for each of the sender's subtrees and one for roots, and each twice:
     * for even and for odd turns. */
    LKS_ROOT_PLANE = LKS_RANK_SUBTREES,
    LKS_MAILBOX_PLANES = 2 * (LKS_RANK_SUBTREES + 1),
};

/* One rank's end of the exchange. All of its memory starts as zeros. */
typedef struct {
    int rank, ranks;
    int capacity;                    /* packets in a plane, a multiple of LKS_SHARE_UNIT */
    lks_packet *to[LKS_MAX_RANKS];   /* this rank's mailbox in each rank's inbox */
    lks_packet *from[LKS_MAX_RANKS]; /* each rank's mailbox in this rank's inbox */
    uint32_t *turns;                 /* [LKS_PEER_BLOCKS]: the turns so far, once for each block */

    /* A wait that lasts `patience` seconds sets *gave_up, which is `alloc_host` memory. That ends
     * all waits from then on, and their results are garbage. */
    uint32_t *gave_up;
    float patience;

    int max_blocks; /* 0, or a limit that lets several ranks run on one GPU at once */
} lks_peers;

/* Gives the bits of add_norm over all ranks' parts. All ranks make the same calls in the same
 * order, but for their pointers. A turn's flag comes round again after 2^31 turns, so zero the
 * inboxes more often than that. */
typedef struct {
    lks_add_norm_args norm; /* its parts tile this rank's leaves alone */
    int rows;               /* of the parts, which is more than norm.rows if that gathers */
    bool two_shot;
    lks_peers peers;
} lks_reduce_add_norm_args;

static inline size_t lks_inbox_bytes(int ranks, int capacity)
{
    return sizeof(lks_packet) * ranks * LKS_MAILBOX_PLANES * capacity;
}

/* Sets `to` and `from`, given where this rank sees each rank's inbox. */
static inline void lks_peers_link(lks_peers *peers, lks_packet *const *inboxes)
{
    const size_t mailbox = (size_t)LKS_MAILBOX_PLANES * peers->capacity;

    for (int r = 0; r < peers->ranks; r++) {
        peers->to[r] = inboxes[r] + peers->rank * mailbox;
        peers->from[r] = inboxes[peers->rank] + r * mailbox;
    }
}

/* The packets that each rank adds up, when a subtree has so many bytes. They must fit a plane. */
static inline int64_t lks_peer_share(size_t bytes, int ranks, bool two_shot)
{
    const int adders = two_shot ? ranks : 1;
    const int64_t share = LKS_CEIL_DIV((int64_t)bytes / LKS_PACKET_DATA, adders);

    return LKS_ROUND_UP(share, LKS_SHARE_UNIT);
}

/* Never 0, which is what an empty inbox holds. */
LKS_ANY_DEVICE uint32_t lks_turn_flag(uint32_t turn)
{
    return turn | 1U << 31;
}

/* Where a plane starts in a mailbox. */
LKS_ANY_DEVICE int lks_plane_start(const lks_peers *peers, int plane, uint32_t turn)
{
    return (2 * plane + (int)(turn % 2)) * peers->capacity;
}

/* What both back ends work out before a turn. */
typedef struct {
    int packets, share; /* in a subtree, and in one rank's share of it; the rest is padding */
    int n_own;
    lks_partials own[LKS_RANK_SUBTREES]; /* the parts of this rank's largest aligned subtrees */
    struct {
        const lks_packet *mailbox; /* NULL if no subtree starts at this leaf */
        int plane;
    } sources[LKS_LEAVES];
} lks_peer_route;

static inline void lks_peer_route_of(const lks_reduce_add_norm_args *a, lks_peer_route *route)
{
    const size_t bytes = lks_dtype_size(a->norm.dtype) * a->rows * a->norm.hidden;
    const int ranks = a->peers.ranks;

    memset(route, 0, sizeof *route);
    route->packets = (int)(bytes / LKS_PACKET_DATA);
    route->share = (int)lks_peer_share(bytes, ranks, a->two_shot);
    for (int rank = 0; rank < ranks; rank++) {
        const int end = lks_rank_leaf(rank + 1, ranks);

        for (int leaf = lks_rank_leaf(rank, ranks), plane = 0; leaf < end; plane++) {
            const int leaves = lks_subtree_leaves(leaf, end, LKS_LEAVES);

            route->sources[leaf].mailbox = a->peers.from[rank];
            route->sources[leaf].plane = plane;
            for (int i = 0; rank == a->peers.rank && i < leaves; i++)
                route->own[plane].at[i] = a->norm.parts.at[leaf + i];
            route->n_own += rank == a->peers.rank;
            leaf += leaves;
        }
    }
}
