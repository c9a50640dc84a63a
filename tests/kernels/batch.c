/* scatter, prepare and commit, which every back end must get exactly right. */
#include <stdlib.h>

#include "tests/kernels/state.h"
#include "tests/kernels/tests.h"

static void *blank_words(int count)
{
    return upload(rig.subject, random_matrix(LKS_F32, 1, count, 1));
}

/* Two segments to a row, in no order, with gaps between them. */
static void check_scatter(int n_segments, int longest)
{
    lks_device *dev = rig.subject;
    const int stride = 2 * longest + 6, words = (n_segments / 2 + 1) * stride;
    const int32_t *places = random_order(n_segments), *ragged = random_order(words);
    int32_t *table = random_order(words);
    lks_segment *segments = host_alloc((size_t)n_segments, sizeof *segments);
    lks_scatter_args a = {n_segments, NULL, UPLOAD(dev, ragged, words), UPLOAD(dev, table, words),
                          stride};

    for (int i = 0, start = 0; i < n_segments; start += segments[i++].count) {
        segments[i] = (lks_segment){places[i] / 2, places[i] % 2 * stride / 2 + random_below(3),
                                    start, i ? random_below(longest + 1) : longest};
        memcpy(&table[segments[i].row * stride + segments[i].column], &ragged[start],
               (size_t)segments[i].count * sizeof *table);
    }
    a.segments = UPLOAD(dev, segments, n_segments);
    dev->k->scatter(dev, &a);
    EXPECT_WORDS("the table", a.table, table, words);
}

void test_scatter(void **state)
{
    static const struct {
        const char *name;
        int segments, longest;
    } cases[] = {{"nothing", 0, 1}, {"one word", 1, 1}, {"long", 5, 3000}, {"many", 1500, 4}};

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        if (begin_case(SMALL, "scatter: %s", cases[i].name))
            check_scatter(cases[i].segments, cases[i].longest);
    }
    end_cases();
}

enum {
    MAX_LEN = 330,
    FIRST_STOP = 1000, /* the stop tokens count up from here */
    N_STOP = 40,
    LAST_STOP = FIRST_STOP + N_STOP - 1,
    IGNORED_EOS = LAST_STOP + 1,
    PADDING = -1,
};

static const struct run_case {
    const char *name;
    int length, computed, finish, max_length; /* finish may be PADDING */
    int n_tokens, n_logits, skip;
    int token;  /* of its last sampled token */
    int broken; /* 1 + which of its sampled tokens is non-finite */
    int want_kv_len, want_length, want_finish;
} run_cases[] = {
    {"decode", 17, 16, LKS_RUNNING, 99, 1, 1, 0, 7, 0, 17, 18, LKS_RUNNING},
    {"padding", 0, 0, PADDING, 0, 1, 1, 0, -1, 0, 0, 0, LKS_RUNNING},
    {"whole prompt", 300, 0, LKS_RUNNING, MAX_LEN, 300, 1, 0, 7, 0, 300, 301, LKS_RUNNING},
    {"first chunk", 50, 0, LKS_RUNNING, 99, 32, 0, 0, 0, 0, 32, 50, LKS_RUNNING},
    {"no logits at the end", 9, 4, LKS_RUNNING, 99, 5, 0, 0, 0, 0, 9, 9, LKS_RUNNING},
    {"scored stop token", 50, 3, LKS_RUNNING, 99, 13, 13, 0, FIRST_STOP, 0, 16, 50, LKS_RUNNING},
    {"scored, then sampled", 290, 10, LKS_RUNNING, 299, 280, 270, 0, 7, 0, 290, 291, LKS_RUNNING},
    {"already finished", 12, 11, LKS_FINISH_STOP, 99, 3, 2, 0, -1, 0, 0, 12, LKS_FINISH_STOP},
    {"first stop token", 5, 4, LKS_RUNNING, 99, 1, 1, 0, FIRST_STOP, 0, 5, 6, LKS_FINISH_STOP},
    {"last stop token", 5, 4, LKS_RUNNING, 99, 1, 1, 0, LAST_STOP, 0, 5, 6, LKS_FINISH_STOP},
    {"ignored EOS", 5, 4, LKS_RUNNING, 99, 1, 1, 0, IGNORED_EOS, 0, 5, 6, LKS_RUNNING},
    {"one short of its limit", 5, 4, LKS_RUNNING, 7, 1, 1, 0, 7, 0, 5, 6, LKS_RUNNING},
    {"fills its row", 329, 328, LKS_RUNNING, MAX_LEN, 1, 1, 0, 7, 0, 329, 330, LKS_FINISH_LENGTH},
    {"stops at its limit", 5, 4, LKS_RUNNING, 6, 1, 1, 0, FIRST_STOP, 0, 5, 6, LKS_FINISH_STOP},
    {"non-finite", 5, 4, LKS_RUNNING, 99, 1, 1, 0, -1, 1, 5, 5, LKS_FINISH_NONFINITE},
    {"non-finite while scoring", 60, 0, LKS_RUNNING, 99, 60, 60, 0, 7, 41, 60, 60,
     LKS_FINISH_NONFINITE},
    {"starts before its mark", 20, 19, LKS_RUNNING, 99, 2, 1, -1, 7, 0, 20, 21, LKS_RUNNING},
    {"drafts", 15, 14, LKS_RUNNING, 99, 3, 0, 2, 0, 0, 19, 15, LKS_RUNNING},
};

static const struct run_case *case_of(int run)
{
    return &run_cases[(size_t)run % LKS_COUNT(run_cases)];
}

static void expect_pages(lks_prepare_args *a, int group)
{
    const int size = a->state.page_size;

    a->pages[group] = host_alloc(a->page_start[a->n_runs], sizeof(int32_t));
    a->kv_slots[group] = host_alloc(a->q_start[a->n_runs], sizeof(int32_t));
    for (int b = 0; b < a->n_runs; b++) {
        const int64_t table = ((int64_t)a->runs[b].seq * CACHE_GROUPS + group) * a->state.max_pages;
        const int32_t *tables = a->state.page_tables;

        for (int p = 0; p < a->kv_len[b]; p += size)
            a->pages[group][a->page_start[b] + p / size] = tables[table + p / size];
        for (int row = a->q_start[b]; row < a->q_start[b + 1]; row++) {
            const int p = a->positions[row];

            a->kv_slots[group][row] =
                a->kv_len[b] ? tables[table + p / size] * size + p % size : -1;
        }
    }
}

/* Sets up the sequences, and returns what prepare must make of them, all on the host. */
static lks_prepare_args make_step(int n_runs, int page_size)
{
    const size_t n = (size_t)n_runs + 1, most = n * MAX_LEN, word = sizeof(int32_t);
    const int32_t *seqs = random_order(n_runs);
    lks_run *runs = host_alloc(n, sizeof *runs);
    lks_prepare_args a = {.state = host_state(n_runs, MAX_LEN, page_size),
                          .n_runs = n_runs,
                          .runs = runs,
                          .q_start = host_alloc(n, word),
                          .logit_start = host_alloc(n, word),
                          .kv_len = host_alloc(n, word),
                          .page_start = host_alloc(n, word),
                          .tokens = host_alloc(most, word),
                          .positions = host_alloc(most, word),
                          .gather = host_alloc(most, word),
                          .logit_rows = host_alloc(most, sizeof(lks_logit_row))};

    a.state.tokens = random_order(n_runs * MAX_LEN);
    a.state.page_tables = random_order(n_runs * CACHE_GROUPS * a.state.max_pages);
    for (int b = 0, row = 0, logit = 0, page = 0; b < n_runs; b++) {
        const struct run_case *c = case_of(b);
        const bool live = c->want_kv_len > 0;
        lks_seq *seq = &a.state.seqs[seqs[b]];

        *seq = (lks_seq){c->length,
                         c->computed,
                         LKS_MAX(c->finish, 0),
                         .n_stop = N_STOP,
                         .n_masked = N_STOP + 1,
                         .max_length = c->max_length};
        for (int i = 0; i < seq->n_masked; i++)
            seq->stop_ids[i] = FIRST_STOP + i;
        runs[b] = (lks_run){c->finish == PADDING ? -1 : seqs[b], c->n_tokens, c->n_logits, c->skip};
        for (int i = 0; i < c->n_tokens; i++, row++) {
            const int p = a.positions[row] = live ? c->computed + c->skip + i : 0;

            a.tokens[row] = live ? a.state.tokens[seqs[b] * MAX_LEN + p] : 0;
            if (i >= c->n_tokens - c->n_logits) {
                a.logit_rows[logit] =
                    live ? (lks_logit_row){seqs[b], p + 1} : (lks_logit_row){-1, 0};
                a.gather[logit++] = row;
            }
        }
        page += LKS_CEIL_DIV(c->want_kv_len, page_size);
        a.kv_len[b] = c->want_kv_len;
        a.q_start[b + 1] = row;
        a.logit_start[b + 1] = logit;
        a.page_start[b + 1] = page;
    }
    for (int group = 0; group < CACHE_GROUPS; group++)
        expect_pages(&a, group);
    return a;
}

static lks_prepare_args check_prepare(const lks_prepare_args *want)
{
    lks_device *dev = rig.subject;
    const int n = want->n_runs, rows = want->q_start[n], logits = want->logit_start[n];
    lks_prepare_args a = {.state = upload_state(dev, want->state),
                          .n_runs = n,
                          .runs = UPLOAD(dev, want->runs, n),
                          .q_start = blank_words(n + 1),
                          .logit_start = blank_words(n + 1),
                          .kv_len = blank_words(n),
                          .page_start = blank_words(n + 1),
                          .tokens = blank_words(rows),
                          .positions = blank_words(rows),
                          .gather = blank_words(logits),
                          .logit_rows = blank_words(2 * logits)};

    for (int group = 0; group < CACHE_GROUPS; group++) {
        a.pages[group] = blank_words(want->page_start[n]);
        a.kv_slots[group] = blank_words(rows);
    }
    dev->k->prepare(dev, &a);
    EXPECT_WORDS("q_start", a.q_start, want->q_start, n + 1);
    EXPECT_WORDS("logit_start", a.logit_start, want->logit_start, n + 1);
    EXPECT_WORDS("kv_len", a.kv_len, want->kv_len, n);
    EXPECT_WORDS("page_start", a.page_start, want->page_start, n + 1);
    EXPECT_WORDS("tokens", a.tokens, want->tokens, rows);
    EXPECT_WORDS("positions", a.positions, want->positions, rows);
    for (int group = 0; group < CACHE_GROUPS; group++) {
        EXPECT_WORDS("pages", a.pages[group], want->pages[group], want->page_start[n]);
        EXPECT_WORDS("KV slots", a.kv_slots[group], want->kv_slots[group], rows);
    }
    EXPECT_WORDS("gather", a.gather, want->gather, logits);
    EXPECT_WORDS("logit_rows", a.logit_rows, want->logit_rows, logits);
    expect_state(a.state, want->state);
    return a;
}

static void check_commit(const lks_prepare_args *host, const lks_prepare_args *prepared)
{
    lks_device *dev = rig.subject;
    const int n = host->n_runs, logits = host->logit_start[n];
    lks_sampled_token *sampled = host_alloc((size_t)logits, sizeof *sampled);
    lks_seq *got = host_alloc((size_t)n, sizeof *got);

    for (int b = 0; b < n; b++) {
        if (case_of(b)->n_logits)
            sampled[host->logit_start[b + 1] - 1].token = case_of(b)->token;
        if (case_of(b)->broken)
            sampled[host->logit_start[b] + case_of(b)->broken - 1].finish = LKS_FINISH_NONFINITE;
    }

    const lks_commit_args a = {prepared->state,       n,
                               prepared->runs,        prepared->kv_len,
                               prepared->logit_start, UPLOAD(dev, sampled, logits)};
    dev->k->commit(dev, &a);
    download_bytes(dev, got, a.state.seqs, (size_t)n * sizeof *got);
    for (int b = 0; b < n; b++) {
        const struct run_case *c = case_of(b);
        const int s = host->runs[b].seq;

        if (c->want_kv_len == 0)
            continue;
        host->state.seqs[s].computed = c->want_kv_len;
        host->state.seqs[s].length = c->want_length;
        host->state.seqs[s].finish = c->want_finish;
        if (c->want_length > c->length) {
            host->state.tokens[s * MAX_LEN + c->length] = c->token;
            sampled[host->logit_start[b + 1] - 1].finish = c->want_finish;
        }
        if (c->broken)
            sampled[host->logit_start[b + 1] - 1].token = -1;
        expect_ints(c->name, (const int32_t *)&got[s], (const int32_t *)&host->state.seqs[s],
                    sizeof *got / sizeof(int32_t));
    }
    expect_state(a.state, host->state);
    EXPECT_WORDS("the sampled tokens", a.sampled, sampled, logits);
}

void test_prepare_and_commit(void **state)
{
    static const struct {
        case_size size;
        int runs, page_size;
    } cases[] = {{SMALL, 1, 16}, {SMALL, 18, 1}, {SMALL, 35, 256}, {MEDIUM, 1100, 16}};

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        if (!begin_case(cases[i].size, "prepare and commit: %d runs, pages of %d", cases[i].runs,
                        cases[i].page_size))
            continue;
        const lks_prepare_args host = make_step(cases[i].runs, cases[i].page_size);
        const lks_prepare_args prepared = check_prepare(&host);

        check_commit(&host, &prepared);
    }
    end_cases();
}

enum { BROKEN = -1, ROUND_LENGTH = 5 };

/* Sequences of ROUND_LENGTH tokens, whose drafts are 1, 2, 3 and so on. */
static const struct round_case {
    const char *name;
    int k, scored; /* the latter are rows before the sampled ones; if negative, one is broken */
    int sampled[LKS_MAX_DRAFTS + 1];
    int stop, room; /* its stop token, and the tokens that it may yet have */
    int want_kept, want_accepted, want_finish;
} round_cases[] = {
    {"all right", 3, 0, {1, 2, 3, 9}, 50, 20, 4, 3, LKS_RUNNING},
    {"most drafts", 8, 0, {1, 2, 3, 4, 5, 6, 7, 8, 7}, 50, 20, 9, 8, LKS_RUNNING},
    {"a stale draft is no draft", 2, 0, {1, 2, 3}, 50, 20, 3, 2, LKS_RUNNING},
    {"first wrong", 3, 0, {9, 2, 3, 9}, 50, 20, 1, 0, LKS_RUNNING},
    {"last wrong", 3, 0, {1, 2, 9, 9}, 50, 20, 3, 2, LKS_RUNNING},
    {"after scoring", 2, 3, {1, 9, 9}, 50, 20, 2, 1, LKS_RUNNING},
    {"an accepted stop", 3, 0, {1, 2, 3, 9}, 2, 20, 2, 2, LKS_FINISH_STOP},
    {"a stop in place of a draft", 3, 0, {1, 50, 3, 9}, 50, 20, 2, 1, LKS_FINISH_STOP},
    {"a stop that does not count", 3, 0, {9, 50, 3, 9}, 50, 20, 1, 0, LKS_RUNNING},
    {"a rejected stop", 3, 0, {1, 9, 3, 9}, 2, 20, 2, 1, LKS_RUNNING},
    {"room for one", 3, 0, {1, 2, 3, 9}, 50, 1, 1, 1, LKS_FINISH_LENGTH},
    {"room for all", 3, 0, {1, 2, 3, 9}, 50, 4, 4, 3, LKS_FINISH_LENGTH},
    {"wrong before its limit", 3, 0, {9, 2, 3, 9}, 50, 2, 1, 0, LKS_RUNNING},
    {"broken at once", 3, 0, {BROKEN, 2, BROKEN, 9}, 50, 20, 0, 0, LKS_FINISH_NONFINITE},
    {"broken after two", 3, 0, {1, 2, BROKEN, 9}, 50, 20, 2, 2, LKS_FINISH_NONFINITE},
    {"broken after a wrong draft", 3, 0, {9, BROKEN, 3, 9}, 50, 20, 1, 0, LKS_RUNNING},
    {"broken after a stop", 3, 0, {1, BROKEN, 3, 9}, 1, 20, 1, 1, LKS_FINISH_STOP},
    {"broken while scoring", 2, -2, {1, 2, 9}, 50, 20, 0, 0, LKS_FINISH_NONFINITE},
};

/* What commit must make of a round. `sampled tokens` are its sampled ones. */
static void commit_by_hand(const struct round_case *c, lks_batch_state state,
                           lks_sampled_token *sampled)
{
    const int kept = c->want_kept;
    const bool breaks = c->want_finish == LKS_FINISH_NONFINITE;

    for (int i = 0; i < kept; i++) {
        state.tokens[ROUND_LENGTH + i] = c->sampled[i];
        sampled[i].accepted = i < c->want_accepted;
        sampled[i].finish = i == kept - 1 && !breaks ? c->want_finish : LKS_RUNNING;
    }
    for (int i = kept + (breaks && c->scored >= 0); i <= c->k; i++)
        sampled[i] = (lks_sampled_token){.token = -1};
    state.seqs->length += kept;
    state.seqs->computed = kept ? state.seqs->length - 1 : ROUND_LENGTH + c->k;
    state.seqs->finish = c->want_finish;
}

static void check_round(const struct round_case *c)
{
    lks_device *dev = rig.subject;
    const int scored = abs(c->scored), rows = scored + c->k + 1;
    const int32_t kv_len = ROUND_LENGTH + c->k, logit_start[] = {0, rows};
    const lks_run run = {0, rows, rows, 0};
    const lks_batch_state state = host_state(1, kv_len + 1, 16);
    lks_sampled_token *sampled = host_alloc((size_t)rows, sizeof *sampled);

    *state.seqs = (lks_seq){ROUND_LENGTH, kv_len - rows, .max_length = ROUND_LENGTH + c->room,
                            .n_stop = 1, .stop_ids = {c->stop}};
    sampled[0].finish = c->scored < 0 ? LKS_FINISH_NONFINITE : LKS_RUNNING;
    for (int i = 0; i <= c->k; i++) {
        state.tokens[ROUND_LENGTH + i] = 1 + i;
        sampled[scored + i].token = c->sampled[i];
        sampled[scored + i].finish = c->sampled[i] == BROKEN ? LKS_FINISH_NONFINITE : LKS_RUNNING;
    }

    const lks_commit_args a = {upload_state(dev, state),    1,
                               UPLOAD(dev, &run, 1),        UPLOAD(dev, &kv_len, 1),
                               UPLOAD(dev, logit_start, 2), UPLOAD(dev, sampled, rows)};
    dev->k->commit(dev, &a);
    commit_by_hand(c, state, sampled + scored);
    expect_state(a.state, state);
    EXPECT_WORDS("the sampled tokens", a.sampled, sampled, rows);
}

void test_commit_rounds(void **state)
{
    (void)state;
    for (size_t i = 0; i < LKS_COUNT(round_cases); i++) {
        if (begin_case(SMALL, "commit a round: %s", round_cases[i].name))
            check_round(&round_cases[i]);
    }
    end_cases();
}
