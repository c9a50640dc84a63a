/* Times the all-reduce over peer memory with no link: its ranks are streams on one GPU. That is the
 * kernel's own cost, to which a real link adds its latency. Prints a Markdown table.
 *
 * A sample is one replay, on every rank at once, of a graph of many calls. No call overlaps the one
 * before it, since early launches would take the room that the other ranks need. */
#include <stdio.h>
#include <stdlib.h>

#include "base/mem.h"
#include "kernels/kernels.h"

enum { HIDDEN = 8192, MOST_ROWS = 16, CALLS = 500, SAMPLES = 9 };
enum { ROOM = 128 }; /* blocks that an H100 holds at once, for all ranks together */
enum { ELEMENTS = MOST_ROWS * HIDDEN };

typedef struct {
    lks_device *dev;
    lks_reduce_add_norm_args args;
    void *part;
    lks_graph *graph;
} rank;

static const lks_kernels *k;
static rank ranks[LKS_MAX_RANKS];
static lks_packet *inboxes[LKS_MAX_RANKS];
static lks_error err;

static void require(bool holds, const char *message)
{
    if (!holds) {
        fprintf(stderr, "bench_reduce: %s\n", message);
        exit(1);
    }
}

static void *allocate(const rank *r, size_t bytes)
{
    void *memory = k->alloc(r->dev, bytes);

    require(memory, "the GPU has too little free memory");
    return memory;
}

static void *random_rows(const rank *r, lks_dtype dtype, int rows)
{
    void *out = allocate(r, lks_dtype_size(dtype) * rows * HIDDEN);

    k->fill(r->dev, &(lks_fill_args){.dtype = dtype,
                                     .tensor = (uint32_t)(r - ranks),
                                     .rows = rows,
                                     .columns = HIDDEN,
                                     .scale = 1,
                                     .out = out,
                                     .stride = HIDDEN});
    return out;
}

static void open_rank(int index)
{
    rank *r = &ranks[index];

    require(k->open(&(lks_device_options){0}, &r->dev, &err) == LKS_OK, err.message);
    r->part = random_rows(r, LKS_BF16, MOST_ROWS);
    r->args.norm = (lks_add_norm_args){.dtype = LKS_BF16,
                                       .hidden = HIDDEN,
                                       .eps = 1e-5f,
                                       .norm_weight = random_rows(r, LKS_F32, 1),
                                       .residual = random_rows(r, LKS_F32, MOST_ROWS),
                                       .out = random_rows(r, LKS_BF16, MOST_ROWS)};
    r->args.peers = (lks_peers){.rank = index,
                                .capacity = ELEMENTS * sizeof(uint16_t) / LKS_PACKET_DATA,
                                .turns = allocate(r, LKS_PEER_BLOCKS * sizeof(uint32_t)),
                                .gave_up = k->alloc_host(r->dev, sizeof(uint32_t)),
                                .patience = 5};
    *r->args.peers.gave_up = 0;
    inboxes[index] = allocate(r, lks_inbox_bytes(LKS_MAX_RANKS, r->args.peers.capacity));
}

static void record(rank *r, int n_ranks, int rows, bool two_shot)
{
    lks_reduce_add_norm_args a = r->args;

    a.rows = a.norm.rows = rows;
    a.two_shot = two_shot;
    a.norm.parts.at[lks_rank_leaf(a.peers.rank, n_ranks)] = r->part;
    a.peers.ranks = n_ranks;
    a.peers.max_blocks = ROOM / n_ranks;
    lks_peers_link(&a.peers, inboxes);
    k->zero(r->dev, inboxes[a.peers.rank], lks_inbox_bytes(n_ranks, a.peers.capacity));
    k->zero(r->dev, a.peers.turns, LKS_PEER_BLOCKS * sizeof(uint32_t));
    k->graph_begin(r->dev);
    for (int call = 0; call < CALLS; call++) {
        k->use_stream(r->dev, r->dev->stream);
        if (n_ranks == 1)
            k->add_norm(r->dev, &a.norm);
        else
            k->reduce_add_norm(r->dev, &a);
    }
    require(k->graph_end(r->dev, &r->graph, &err) == LKS_OK, err.message);
    require(k->sync(r->dev, &err) == LKS_OK, err.message);
}

/* The last rank to start is timed, as it waits for no launch of another. */
static double sample(int n_ranks)
{
    lks_device *last = ranks[n_ranks - 1].dev;
    lks_event *start = k->event_create(last), *end = k->event_create(last);

    for (rank *r = ranks; r < ranks + n_ranks; r++) {
        if (r->dev == last)
            k->event_record(last, start);
        k->graph_launch(r->dev, r->graph);
    }
    k->event_record(last, end);
    for (rank *r = ranks; r < ranks + n_ranks; r++) {
        require(k->sync(r->dev, &err) == LKS_OK, err.message);
        require(!*r->args.peers.gave_up, "the ranks do not all fit on this GPU at once");
    }

    const double seconds = k->event_seconds(last, start, end) / CALLS;
    k->event_destroy(last, start);
    k->event_destroy(last, end);
    return seconds;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median_microseconds(int n_ranks, int rows, bool two_shot)
{
    double seconds[SAMPLES];

    for (int r = 0; r < n_ranks; r++)
        record(&ranks[r], n_ranks, rows, two_shot);
    for (int i = 0; i < SAMPLES; i++)
        seconds[i] = sample(n_ranks);
    for (int r = 0; r < n_ranks; r++)
        k->graph_destroy(ranks[r].dev, ranks[r].graph);
    qsort(seconds, SAMPLES, sizeof *seconds, compare);
    return 1e6 * seconds[SAMPLES / 2];
}

int main(void)
{
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1); /* Else streams would wait for each other. */
    require(lks_cuda_kernels(&k, &err) == LKS_OK, err.message);
    for (int r = 0; r < LKS_MAX_RANKS; r++)
        open_rank(r);
    printf("Microseconds for rows of %d on %s\n\n", HIDDEN, ranks[0].dev->name);
    puts("| Ranks | Rows | One-shot | Two-shot | add_norm alone |\n|--:|--:|--:|--:|--:|");
    for (int n_ranks = 2; n_ranks <= LKS_MAX_RANKS; n_ranks *= 2) {
        for (int rows = 1; rows <= MOST_ROWS; rows *= 4)
            printf("| %d | %d | %.2f | %.2f | %.2f |\n", n_ranks, rows,
                   median_microseconds(n_ranks, rows, false),
                   median_microseconds(n_ranks, rows, true), median_microseconds(1, rows, false));
    }
    return 0;
}
