#include "worker/model/reduce.h"

enum { SHARE_UNIT = 128 }; /* elements; keeps every share aligned */

/* A rank's largest aligned subtrees. */
typedef struct {
    int count;
    int start[LKS_LEAVES + 1]; /* with the end of the last */
} subtrees;

static subtrees subtrees_of(int rank, int ranks)
{
    const int end = lks_rank_leaf(rank + 1, ranks);
    subtrees s = {.start = {lks_rank_leaf(rank, ranks)}};

    for (int leaf = s.start[0]; leaf < end;) {
        leaf += lks_subtree_leaves(leaf, end, LKS_LEAVES);
        s.start[++s.count] = leaf;
    }
    return s;
}

static int most_subtrees(int ranks)
{
    int most = 0;

    for (int rank = 0; rank < ranks; rank++) {
        const int count = subtrees_of(rank, ranks).count;

        most = LKS_MAX(most, count);
    }
    return most;
}

static size_t plane_bytes(const lks_setup *setup, int rows)
{
    return lks_dtype_size(setup->dtype) * rows * setup->config.hidden;
}

/* The part of a plane that one rank adds up. The last ranks may have less, or nothing. */
static size_t share_bytes(const lks_setup *setup, int rows)
{
    const size_t share = LKS_CEIL_DIV(plane_bytes(setup, rows), setup->shard.ranks);
    const size_t unit = SHARE_UNIT * lks_dtype_size(setup->dtype);

    return LKS_ROUND_UP(share, unit);
}

static lks_extent share_of(const lks_reduce_args *a, int rank)
{
    const size_t plane = plane_bytes(a->setup, a->rows), share = share_bytes(a->setup, a->rows);
    const size_t offset = LKS_MIN(rank * share, plane);

    return (lks_extent){offset, LKS_MIN(share, plane - offset)};
}

size_t lks_reduce_partial_bytes(const lks_setup *setup)
{
    const int ranks = setup->shard.ranks, most = most_subtrees(ranks);

    return share_bytes(setup, setup->max_rows) * ranks * LKS_MAX(setup->shard.n_leaves, most);
}

size_t lks_reduce_received_bytes(const lks_setup *setup)
{
    const size_t whole = plane_bytes(setup, LKS_MIN(setup->max_rows, LKS_GATHER_ROWS));
    const size_t share = share_bytes(setup, setup->max_rows);
    const int ranks = setup->shard.ranks;

    return ranks > 2 ? LKS_MAX(whole, share) * ranks * most_subtrees(ranks) : 0;
}

/* The GEMM's subtrees in the leaves [first, end), numbered from `first`. */
static lks_partials written(const lks_reduce_args *a, int first, int end)
{
    const size_t plane = plane_bytes(a->setup, a->rows);
    lks_partials parts = {0};

    for (int leaf = first; leaf < end; leaf++) {
        if (a->mask >> leaf & 1)
            parts.at[leaf - first] = a->partials + (leaf - a->setup->shard.first_leaf) * plane;
    }
    return parts;
}

static void combine(const lks_reduce_args *a, const lks_partials *parts, size_t bytes, void *out)
{
    const lks_dtype dtype = a->setup->dtype;

    a->dev->k->combine(a->dev,
                       &(lks_combine_args){.dtype = dtype,
                                           .count = (int64_t)(bytes / lks_dtype_size(dtype)),
                                           .parts = *parts,
                                           .out = out});
}

/* Leaves the rank's j-th largest subtree in plane j. */
static void combine_own(const lks_reduce_args *a)
{
    const subtrees own = subtrees_of(a->setup->shard.rank, a->setup->shard.ranks);
    const size_t plane = plane_bytes(a->setup, a->rows);

    for (int j = 0; j < own.count; j++) {
        const unsigned leaves = (1U << own.start[j + 1]) - (1U << own.start[j]);
        const lks_partials parts = written(a, own.start[j], own.start[j + 1]);
        char *out = a->partials + j * plane;

        if (__builtin_popcount(a->mask & leaves) > 1 || parts.at[0] != out)
            combine(a, &parts, plane, out);
    }
}

/* Every rank's subtrees, when another's j-th is the piece (rank * most + j) of `received`. Those of
 * this rank are read where they are, from `offset` in their planes. */
static lks_partials all_subtrees(const lks_reduce_args *a, size_t piece, size_t offset)
{
    const int ranks = a->setup->shard.ranks, most = most_subtrees(ranks);
    lks_partials parts = {0};

    for (int rank = 0; rank < ranks; rank++) {
        const subtrees s = subtrees_of(rank, ranks);

        for (int j = 0; j < s.count; j++)
            parts.at[s.start[j]] = rank == a->setup->shard.rank
                                       ? a->partials + j * plane_bytes(a->setup, a->rows) + offset
                                       : a->received + (rank * most + j) * piece;
    }
    return parts;
}

static lks_partials gather_whole(const lks_reduce_args *a, uint64_t *sent)
{
    const int ranks = a->setup->shard.ranks;
    const size_t plane = plane_bytes(a->setup, a->rows), bytes = most_subtrees(ranks) * plane;

    if (a->group)
        a->group->all_gather(a->group, a->partials, a->received, bytes);
    *sent += (ranks - 1) * bytes;
    return all_subtrees(a, plane, 0);
}

/* Sends each rank its share of this one's j-th subtree, and takes in this one's share of theirs. */
static void exchange_shares(const lks_reduce_args *a, int j, uint64_t *sent)
{
    const int own = a->setup->shard.rank, ranks = a->setup->shard.ranks;
    lks_all_to_all e = {.send = a->partials + j * plane_bytes(a->setup, a->rows),
                        .receive = a->received};

    for (int rank = 0; rank < ranks; rank++) {
        const size_t piece = (size_t)rank * most_subtrees(ranks) + j;

        if (rank != own && j < subtrees_of(own, ranks).count)
            e.to[rank] = share_of(a, rank);
        if (rank != own && j < subtrees_of(rank, ranks).count)
            e.from[rank] =
                (lks_extent){piece * share_bytes(a->setup, a->rows), share_of(a, own).bytes};
        *sent += e.to[rank].bytes;
    }
    if (a->group)
        a->group->all_to_all(a->group, &e);
}

static lks_partials add_by_shares(const lks_reduce_args *a, uint64_t *sent)
{
    const int rank = a->setup->shard.rank, ranks = a->setup->shard.ranks;
    const size_t share = share_bytes(a->setup, a->rows);
    const lks_extent own = share_of(a, rank);
    const lks_partials parts = all_subtrees(a, share, own.offset);

    for (int j = 0; j < most_subtrees(ranks); j++)
        exchange_shares(a, j, sent);
    if (own.bytes)
        combine(a, &parts, own.bytes, a->partials + own.offset);
    if (a->group)
        a->group->all_gather(a->group, a->partials + rank * share, a->partials, share);
    *sent += (ranks - 1) * share;
    return (lks_partials){{a->partials}};
}

static lks_partials all_reduce(const lks_reduce_args *a, uint64_t *sent)
{
    if (a->group)
        a->group->all_reduce(a->group, a->partials, (size_t)a->rows * a->setup->config.hidden,
                             a->setup->dtype);
    *sent += plane_bytes(a->setup, a->rows);
    return (lks_partials){{a->partials}};
}

static int64_t peer_share(const lks_setup *setup, lks_reduce_path path, int rows)
{
    return lks_peer_share(plane_bytes(setup, rows), setup->shard.ranks,
                          path == LKS_REDUCE_TWO_SHOT);
}

static uint64_t bytes_to_peers(const lks_reduce_args *a)
{
    const lks_shard *shard = &a->setup->shard;
    const int planes =
        subtrees_of(shard->rank, shard->ranks).count + (a->path == LKS_REDUCE_TWO_SHOT);

    return sizeof(lks_packet) * peer_share(a->setup, a->path, a->rows) * planes *
           (shard->ranks - 1);
}

bool lks_reduce_fits(const lks_setup *setup, const lks_peers *peers, lks_reduce_path path, int rows)
{
    if (lks_over_peer_memory(path))
        return peer_share(setup, path, rows) <= peers->capacity;
    return path != LKS_REDUCE_ALL_GATHER || rows <= LKS_GATHER_ROWS;
}

lks_reduce_path lks_reduce_path_for(const lks_setup *setup, const lks_peers *peers,
                                    const lks_reduce_plan *plan, lks_reduce_path asked, int rows)
{
    if (plan->paths >> asked & 1 && lks_reduce_fits(setup, peers, asked, rows))
        return asked;
    for (const lks_reduce_size *size = plan->sizes; size < plan->sizes + plan->n_sizes; size++) {
        if (rows <= size->rows && lks_reduce_fits(setup, peers, size->path, rows))
            return size->path;
    }
    return lks_bulk_path(setup->shard.ranks);
}

static bool is_fused(const lks_reduce_args *a)
{
    return a->setup->shard.ranks > 1 && lks_over_peer_memory(a->path);
}

lks_partials lks_reduce(const lks_reduce_args *args, uint64_t *sent)
{
    if (is_fused(args))
        *sent += bytes_to_peers(args);
    if (is_fused(args) || args->setup->shard.ranks == 1)
        return written(args, 0, LKS_LEAVES);
    combine_own(args);
    if (args->path == LKS_REDUCE_ALL_REDUCE)
        return all_reduce(args, sent);
    return args->path == LKS_REDUCE_ALL_GATHER ? gather_whole(args, sent)
                                               : add_by_shares(args, sent);
}

void lks_reduce_add_norm(const lks_reduce_args *args, const lks_add_norm_args *norm)
{
    lks_device *dev = args->dev;

    if (is_fused(args))
        dev->k->reduce_add_norm(dev, &(lks_reduce_add_norm_args){*norm, args->rows,
                                                                 args->path == LKS_REDUCE_TWO_SHOT,
                                                                 *args->peers});
    else
        dev->k->add_norm(dev, norm);
}
