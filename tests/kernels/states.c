/* The kernels that plan and copy recurrent states. */
#include "tests/kernels/state.h"
#include "tests/kernels/tests.h"

enum { PAGES = 5, DRAFTS = 2, ROUNDS = 4, NONE = LKS_NO_STATE };

#define OWN(seq) ((seq)*4 * PAGES)
#define SAVE(run, i) (((run)*4 + 1 + (i)) * PAGES)

typedef struct {
    lks_run run;
    int32_t kv_len, committed; /* tokens: after the forward pass, and after commit */
    int32_t saves[LKS_MAX_STATE_SAVES];
    lks_state_run forward, replay;
} planned_run;

/* The rounds come first. */
static const planned_run step[] = {
    /* A round that keeps both drafts, and saves after the first. */
    {{3, 3, 3, 0},
     13,
     13,
     {12},
     {0, 3, 10, OWN(3), 0, {{0}}},
     {0, 3, 10, OWN(3), 2, {{2, SAVE(0, 0)}, {3, OWN(3)}}}},
    /* One that keeps none, and so does not get to its save. */
    {{0, 3, 3, 0},
     13,
     11,
     {12},
     {3, 3, 10, OWN(0), 0, {{0}}},
     {3, 1, 10, OWN(0), 1, {{1, OWN(0)}}}},
    /* One that ends a prefill from the start, with a save on each side of its confirmed tokens. */
    {{5, 9, 3, 0},
     9,
     8,
     {4, 7},
     {6, 9, 0, NONE, 2, {{4, SAVE(2, 0)}, {6, OWN(5)}}},
     {6, 2, 6, OWN(5), 2, {{1, SAVE(2, 1)}, {2, OWN(5)}}}},
    /* One of a sequence that has finished. */
    {{1, 3, 3, 0}, 0, 20, {21}, {15, 0, 0, NONE, 0, {{0}}}, {9, 0, 0, NONE, 0, {{0}}}},
    /* A chunk with saves at its start, within it and at its end. */
    {{2, 8, 0, 0},
     24,
     24,
     {16, 20, 24},
     {18, 8, 16, OWN(2), 3, {{4, SAVE(4, 1)}, {8, SAVE(4, 2)}, {8, OWN(2)}}},
     {0}},
    /* A decode, and padding. */
    {{4, 1, 1, 0}, 2, 2, {0}, {26, 1, 1, OWN(4), 1, {{1, OWN(4)}}}, {0}},
    {{-1, 1, 1, 0}, 0, 0, {0}, {27, 0, 0, NONE, 0, {{0}}}, {0}},
};

enum { RUNS = LKS_COUNT(step) };

static void check_phase(lks_states_phase phase)
{
    lks_device *dev = rig.subject;
    lks_seq *seqs = host_alloc(RUNS, sizeof *seqs);
    lks_state_run *got = host_alloc(RUNS, sizeof *got);
    int32_t q_start[RUNS + 1] = {0}, kv_len[RUNS], saves[RUNS][LKS_MAX_STATE_SAVES];
    lks_run runs[RUNS];

    for (int b = 0; b < RUNS; b++) {
        runs[b] = step[b].run;
        kv_len[b] = step[b].kv_len;
        q_start[b + 1] = q_start[b] + runs[b].n_tokens;
        memcpy(saves[b], step[b].saves, sizeof saves[b]);
        if (runs[b].seq >= 0)
            seqs[runs[b].seq].computed = step[b].committed;
    }

    const lks_plan_states_args args = {.phase = phase,
                                       .n_runs = phase == LKS_STATES_REPLAY ? ROUNDS : RUNS,
                                       .rounds = ROUNDS,
                                       .drafts = DRAFTS,
                                       .state_pages = PAGES,
                                       .seqs = UPLOAD(dev, seqs, RUNS),
                                       .runs = UPLOAD(dev, runs, RUNS),
                                       .q_start = UPLOAD(dev, q_start, RUNS + 1),
                                       .kv_len = UPLOAD(dev, kv_len, RUNS),
                                       .saves = UPLOAD(dev, saves, RUNS),
                                       .out = UPLOAD(dev, got, RUNS)};

    dev->k->plan_states(dev, &args);
    for (int b = 0; b < RUNS; b++) {
        got[b] = phase == LKS_STATES_REPLAY ? step[b].replay : step[b].forward;
        if (phase == LKS_STATES_DRAFT)
            got[b] = (lks_state_run){got[b].first_row, got[b].n_tokens, got[b].position,
                                     .load = got[b].load};
    }
    EXPECT_WORDS("the runs", args.out, got, RUNS);
}

void test_plan_states(void **state)
{
    static const char *const names[] = {"a forward pass", "a draft's pass", "a replay"};

    (void)state;
    for (lks_states_phase phase = LKS_STATES_RUN; phase <= LKS_STATES_REPLAY; phase++)
        if (begin_case(SMALL, "states of %s", names[phase]))
            check_phase(phase);
    end_cases();
}

/* A page may be larger than a state's block, and the rest of it is left alone. */
static void check_copy(int block_shift, int padding)
{
    enum { LAYERS = 3, POOL = 9, COPIES = 4 };
    static const int32_t from[COPIES] = {7, 2, 7, 0}, to[COPIES] = {1, 8, 3, 5};
    const int block = (1 << block_shift) / 4, page = block + padding / 4;
    const int words = LAYERS * POOL * page;
    int32_t *memory = host_alloc((size_t)words, sizeof *memory);
    lks_device *dev = rig.subject;

    for (int i = 0; i < words; i++)
        memory[i] = (int32_t)random_bits();

    const lks_copy_states_args args = {.pool = {.memory = UPLOAD(dev, memory, words),
                                                .layer_stride = 4L * POOL * page,
                                                .page_stride = 4L * page,
                                                .layers = LAYERS,
                                                .block_shift = block_shift},
                                       .n_pages = COPIES,
                                       .from = UPLOAD(dev, from, COPIES),
                                       .to = UPLOAD(dev, to, COPIES)};

    dev->k->copy_states(dev, &args);
    for (int layer = 0; layer < LAYERS; layer++)
        for (int i = 0; i < COPIES; i++)
            for (int j = 0; j < block; j++)
                memory[(layer * POOL + to[i]) * page + j] =
                    memory[(layer * POOL + from[i]) * page + j];
    EXPECT_WORDS("the pool", args.pool.memory, memory, words);
}

void test_copy_states(void **state)
{
    (void)state;
    if (begin_case(SMALL, "copies of states in the smallest blocks"))
        check_copy(__builtin_ctz(LKS_STATE_TILE), 0);
    if (begin_case(SMALL, "copies of states in pages that have room to spare"))
        check_copy(15, 1 << 14);
    end_cases();
}
