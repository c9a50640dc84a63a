/* test_worker_peers cpu|cuda REDUCTIONS [RANKS]
 *
 * Races the all-reduce over peer memory. Its ranks are threads, with a stream each on one GPU. They
 * run that many reductions, shared out among 2 to 8 ranks or all on RANKS, in scripts of changing
 * sizes, paths, grids and delays.
 *
 * Each reduction adds its root to the residual, and the values are such that FP32 adds them
 * exactly, or nearly so once it is normed. So any wrong root shows when a script's residual is
 * compared with that of add_norm on one rank. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/mem.h"
#include "base/thread.h"
#include "kernels/kernels.h"
#include "kernels/noise.h"

enum {
    MOST_ELEMENTS = 1 << 17,  /* of one reduction */
    POOL = 2 * MOST_ELEMENTS, /* each leaf's values, and the results; a reduction takes a window */
    RESULT_BYTES = POOL * (sizeof(float) + sizeof(uint16_t)),
    MOST_ROWS = 40,
    SCRIPT = 100, /* reductions; few enough for exact sums */
    REPLAYS = 50, /* of a script, on a GPU */
    BLOCKS = 7,   /* for 8 ranks with two kernels each, on 114 multiprocessors or more */
    DELAY_BYTES = 8 << 20,
};

typedef struct {
    lks_add_norm_args norm; /* without pointers */
    int rows, input, output;
    bool norms_branch, two_shot, biased, gathers;
} reduction;

typedef struct {
    lks_device *dev;
    lks_peers peers;
    lks_packet *inbox;
    char *result, *fetched, *delay;
    lks_graph *graph;
    unsigned seed;
} rank;

static struct {
    const lks_kernels *k;
    uint16_t *leaves[2]; /* [LKS_LEAVES][POOL], in bfloat16 and in float16 */
    float *vector;       /* [POOL]: biases and norm weights */
    int32_t *gather;
    reduction script[SCRIPT];
    rank whole, ranks[LKS_MAX_RANKS];
    pthread_barrier_t barrier;
    int replays;
} test;

static void require(bool holds, const char *message)
{
    if (!holds) {
        fprintf(stderr, "FAILED: %s\n", message);
        _Exit(1);
    }
}

static void finish(const rank *r)
{
    lks_error err;

    require(test.k->sync(r->dev, &err) == LKS_OK, err.message);
}

static void *allocate(const rank *r, size_t bytes, const void *contents)
{
    void *memory = test.k->alloc(r->dev, bytes);

    require(memory, "no memory");
    if (contents)
        test.k->copy(r->dev, memory, contents, bytes);
    finish(r);
    return memory;
}

static void open_rank(rank *r, unsigned seed)
{
    lks_error err;

    require(test.k->open(&(lks_device_options){.threads = 1}, &r->dev, &err) == LKS_OK,
            err.message);
    r->seed = seed;
    r->result = allocate(r, RESULT_BYTES, NULL);
    r->delay = allocate(r, DELAY_BYTES, NULL);
    r->fetched = test.k->alloc_host(r->dev, RESULT_BYTES);
    r->peers = (lks_peers){.capacity = MOST_ELEMENTS * sizeof(uint16_t) / LKS_PACKET_DATA,
                           .turns = allocate(r, LKS_PEER_BLOCKS * sizeof(uint32_t), NULL),
                           .gave_up = test.k->alloc_host(r->dev, sizeof(uint32_t)),
                           .patience = test.k->host_memory ? 60 : 2};
    *r->peers.gave_up = 0;
    r->inbox = allocate(r, lks_inbox_bytes(LKS_MAX_RANKS, r->peers.capacity), NULL);
}

/* Multiples of 2^-10 below 4. Their sums are rounded in both types, so the tree's order shows. */
static void make_inputs(void)
{
    static float values[LKS_LEAVES * POOL];
    static uint16_t narrow[LKS_LEAVES * POOL];
    int32_t gather[MOST_ROWS];

    for (int i = 0; i < LKS_LEAVES * POOL; i++)
        values[i] = (float)(int)(4096 * lks_dummy_weight(0, 0, i)) / 1024;
    for (int type = 0; type < 2; type++) {
        lks_convert(narrow, type ? LKS_F16 : LKS_BF16, values, LKS_F32, LKS_COUNT(values));
        test.leaves[type] = allocate(&test.whole, sizeof narrow, narrow);
    }
    for (int i = 0; i < MOST_ROWS; i++)
        gather[i] = 2 * i;
    test.vector = allocate(&test.whole, POOL * sizeof(float), values);
    test.gather = allocate(&test.whole, sizeof gather, gather);
}

static int below(rank *r, int n)
{
    return rand_r(&r->seed) % n;
}

static reduction random_reduction(rank *r)
{
    static const int widths[] = {16, 576, 4096, 5120, 8192, 8192, LKS_MAX_HIDDEN};
    const int hidden = widths[below(r, LKS_COUNT(widths))];
    const int most = below(r, 4) ? 3 : LKS_MIN(MOST_ROWS, MOST_ELEMENTS / hidden);
    reduction x = {.norm = {.hidden = hidden, .eps = 1e-5f}};

    x.rows = 1 + below(r, most);
    x.input = 8 * below(r, MOST_ELEMENTS / 8);
    x.output = 8 * below(r, MOST_ELEMENTS / 8);
    x.two_shot = below(r, 2);
    x.biased = below(r, 2);
    x.gathers = below(r, 8) == 0;
    x.norm.rows = x.gathers ? 1 + below(r, (x.rows + 1) / 2) : x.rows;
    x.norm.dtype = below(r, 2) ? LKS_F16 : LKS_BF16;
    x.norm.norm = below(r, 2) ? LKS_NORM_LAYER : LKS_NORM_RMS;
    x.norms_branch = x.norm.norm == LKS_NORM_RMS && below(r, 2);
    return x;
}

static lks_add_norm_args norm_of(const rank *r, const reduction *x, int first_leaf, int end_leaf)
{
    lks_add_norm_args norm = x->norm;

    for (size_t leaf = first_leaf; leaf < (size_t)end_leaf; leaf++)
        norm.parts.at[leaf] = test.leaves[norm.dtype == LKS_F16] + leaf * POOL + x->input;
    norm.bias = x->biased ? test.vector + x->output : NULL;
    norm.norm_weight = test.vector + x->input;
    norm.branch_norm.weight = x->norms_branch ? test.vector + x->output : NULL;
    norm.gather = x->gathers ? test.gather : NULL;
    norm.residual = (float *)r->result + x->output;
    norm.out = (uint16_t *)(r->result + POOL * sizeof(float)) + x->output;
    return norm;
}

static void queue_script(rank *r)
{
    const int first = lks_rank_leaf(r->peers.rank, r->peers.ranks);
    const int end = lks_rank_leaf(r->peers.rank + 1, r->peers.ranks);

    for (int i = 0; i < SCRIPT; i++) {
        const reduction *x = &test.script[i];
        lks_reduce_add_norm_args args = {norm_of(r, x, first, end), x->rows, x->two_shot, r->peers};

        /* A rank with few blocks falls behind inside the kernel, and one that reads, before it. */
        args.peers.max_blocks = below(r, 4) ? BLOCKS : 1 + below(r, BLOCKS);
        if (below(r, 16) == 0)
            test.k->read(r->dev, r->delay, DELAY_BYTES >> below(r, 8));
        /* Else a rank's later kernels would launch early, and take up the room of other ranks. */
        if (test.k->use_stream && i % 2 == 0)
            test.k->use_stream(r->dev, r->dev->stream);
        test.k->reduce_add_norm(r->dev, &args);
    }
}

static void fetch_result(const rank *r)
{
    test.k->copy(r->dev, r->fetched, r->result, RESULT_BYTES);
    finish(r);
}

static void *run_rank(void *argument)
{
    rank *r = argument;

    for (int replay = 0; replay < test.replays; replay++) {
        test.k->zero(r->dev, r->result, RESULT_BYTES);
        finish(r);
        /* A copy engine is shared, so no rank may wait for it while another waits for that rank. */
        pthread_barrier_wait(&test.barrier);
        if (r->graph)
            test.k->graph_launch(r->dev, r->graph);
        else
            queue_script(r);
        finish(r);
        fetch_result(r);
        require(!*r->peers.gave_up, "a rank waited in vain");
        require(memcmp(r->fetched, test.whole.fetched, RESULT_BYTES) == 0, "a rank has wrong bits");
    }
    return NULL;
}

static void write_script(void)
{
    rank *whole = &test.whole;

    test.k->zero(whole->dev, whole->result, RESULT_BYTES);
    for (int i = 0; i < SCRIPT; i++) {
        test.script[i] = random_reduction(whole);

        const lks_add_norm_args norm = norm_of(whole, &test.script[i], 0, LKS_LEAVES);
        test.k->add_norm(whole->dev, &norm);
    }
    fetch_result(whole);
}

static void run_script(int ranks)
{
    pthread_t threads[LKS_MAX_RANKS];
    lks_error err;

    for (rank *r = test.ranks; test.k->graph_begin && r < test.ranks + ranks; r++) {
        test.k->graph_begin(r->dev);
        queue_script(r);
        require(test.k->graph_end(r->dev, &r->graph, &err) == LKS_OK, err.message);
    }
    for (int r = 0; r < ranks; r++)
        require(lks_start_thread(&threads[r], run_rank, &test.ranks[r], &err) == LKS_OK,
                err.message);
    for (int r = 0; r < ranks; r++)
        pthread_join(threads[r], NULL);
    for (rank *r = test.ranks; test.k->graph_begin && r < test.ranks + ranks; r++)
        test.k->graph_destroy(r->dev, r->graph);
}

/* The turns start just short of where their numbers wrap round. */
static void link_ranks(int ranks)
{
    lks_packet *inboxes[LKS_MAX_RANKS];
    uint32_t turns[LKS_PEER_BLOCKS];

    for (int i = 0; i < LKS_PEER_BLOCKS; i++)
        turns[i] = UINT32_MAX - SCRIPT / 2;
    for (int i = 0; i < LKS_MAX_RANKS; i++)
        inboxes[i] = test.ranks[i].inbox;
    for (int i = 0; i < ranks; i++) {
        rank *r = &test.ranks[i];

        r->peers.rank = i;
        r->peers.ranks = ranks;
        lks_peers_link(&r->peers, inboxes);
        test.k->zero(r->dev, r->inbox, lks_inbox_bytes(ranks, r->peers.capacity));
        test.k->copy(r->dev, r->peers.turns, turns, sizeof turns);
        finish(r);
    }
}

static void race(int ranks, long reductions)
{
    long done = 0;

    link_ranks(ranks);
    pthread_barrier_init(&test.barrier, NULL, ranks);
    for (; done < reductions; done += (long)SCRIPT * test.replays) {
        write_script();
        run_script(ranks);
    }
    pthread_barrier_destroy(&test.barrier);
    printf("%d ranks: %ld reductions gave the tree's bits\n", ranks, done);
}

/* Rank 1 never comes. */
static void a_lone_rank_gives_up(void)
{
    rank *r = &test.ranks[0];

    link_ranks(2);
    r->peers.patience = 0.05f;
    queue_script(r);
    finish(r);
    require(*r->peers.gave_up, "a lone rank did not give up");
    puts("a lone rank gave up");
}

int main(int argc, char **argv)
{
    const long reductions = argc > 2 ? strtol(argv[2], NULL, 10) : 0;
    const int first = argc > 3 ? (int)strtol(argv[3], NULL, 10) : 2;
    const int last = argc > 3 ? first : LKS_MAX_RANKS;
    lks_error err;

    require(reductions > 0 && first >= 2 && last <= LKS_MAX_RANKS,
            "usage: test_worker_peers cpu|cuda REDUCTIONS [RANKS]");
    /* Streams that shared a connection would wait for each other. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    setvbuf(stdout, NULL, _IOLBF, 0);
    test.k = lks_cpu_kernels();
    if (strcmp(argv[1], "cuda") == 0)
        require(lks_cuda_kernels(&test.k, &err) == LKS_OK, err.message);
    test.replays = test.k->graph_begin ? REPLAYS : 1;
    open_rank(&test.whole, 0);
    for (int r = 0; r < LKS_MAX_RANKS; r++)
        open_rank(&test.ranks[r], 1000 + r);
    make_inputs();
    for (int ranks = first; ranks <= last; ranks++)
        race(ranks, reductions / (last - first + 1));
    a_lone_rank_gives_up();
    return 0;
}
