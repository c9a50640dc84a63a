/* propose and ngram, which every back end must get exactly right. */
#include "tests/kernels/state.h"
#include "tests/kernels/tests.h"

static void check_propose(int rows, int spoil)
{
    enum { MAX_LEN = 12, VOCAB = 5, STRIDE = 3 };
    lks_device *dev = rig.subject;
    const int32_t *seqs = random_order(rows);
    lks_batch_state state = host_state(rows, MAX_LEN, 16);
    lks_logit_row *logit_rows = host_alloc((size_t)rows, sizeof *logit_rows);
    lks_sampled_token *sampled = host_alloc((size_t)rows, sizeof *sampled);
    int32_t *drafts = random_order(rows * STRIDE);

    state.tokens = random_order(rows * MAX_LEN);
    for (int r = 0; r < rows; r++) {
        const bool dropped = r % 7 == 3;

        logit_rows[r] = (lks_logit_row){dropped ? -1 : seqs[r], dropped ? 0 : r % MAX_LEN};
        sampled[r].token = dropped ? -1 : random_below(VOCAB + 1) - 1;
    }

    const lks_propose_args a = {.state = upload_state(dev, state),
                                .rows = rows,
                                .vocab = VOCAB,
                                .logit_rows = UPLOAD(dev, logit_rows, rows),
                                .sampled = UPLOAD(dev, sampled, rows),
                                .spoil = spoil,
                                .drafts = UPLOAD(dev, drafts, rows * STRIDE),
                                .stride = STRIDE};
    dev->k->propose(dev, &a);
    for (int64_t r = 0; r < rows; r++) {
        const lks_logit_row row = logit_rows[r];
        const bool wrong = row.seq >= 0 && spoil && row.position % spoil == 0;

        drafts[r * STRIDE] = (LKS_MAX(sampled[r].token, 0) + wrong) % VOCAB;
        if (row.seq >= 0)
            state.tokens[row.seq * MAX_LEN + row.position] = drafts[r * STRIDE];
    }
    EXPECT_WORDS("the drafts", a.drafts, drafts, rows * STRIDE);
    expect_state(a.state, state);
}

void test_propose(void **state)
{
    static const struct {
        int rows, spoil;
    } cases[] = {{0, 0}, {1, 0}, {300, 0}, {300, 1}, {129, 3}};

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        if (begin_case(SMALL, "propose: %d rows, spoil %d", cases[i].rows, cases[i].spoil))
            check_propose(cases[i].rows, cases[i].spoil);
    }
    end_cases();
}

/* `want` has k drafts for each sequence. Padding and a finished sequence run among them. */
static void check_ngram(lks_batch_state state, int k, const int32_t *want)
{
    lks_device *dev = rig.subject;
    const int finished = state.max_seqs - 1, n_runs = state.max_seqs + 1;
    const int32_t *order = random_order(n_runs);
    lks_run *runs = host_alloc((size_t)n_runs, sizeof *runs);
    int32_t *drafts = host_alloc((size_t)n_runs * k, sizeof *drafts);

    state.seqs[finished] = (lks_seq){.length = 2, .finish = LKS_FINISH_STOP};
    for (int b = 0; b < n_runs; b++)
        runs[b].seq = order[b] - 1;

    const lks_ngram_args a = {upload_state(dev, state), n_runs, k, UPLOAD(dev, runs, n_runs),
                              upload(dev, poisoned(LKS_F32, n_runs, k))};
    dev->k->ngram(dev, &a);
    for (int b = 0; b < n_runs; b++) {
        const int s = runs[b].seq;

        for (int j = 0; j < k && s >= 0 && s != finished; j++)
            drafts[b * k + j] = state.tokens[s * state.max_len + state.seqs[s].length + j] =
                want[s * k + j];
    }
    EXPECT_WORDS("the drafts", a.drafts, drafts, n_runs * k);
    expect_state(a.state, state);
}

static void check_text(const char *text, const char *drafts)
{
    const int length = (int)strlen(text), k = (int)strlen(drafts);
    const lks_batch_state state = host_state(2, length + k, 16);
    int32_t want[LKS_MAX_DRAFTS];

    state.seqs[0].length = length;
    for (int i = 0; i < length; i++)
        state.tokens[i] = (unsigned char)text[i];
    for (int j = 0; j < k; j++)
        want[j] = (unsigned char)drafts[j];
    check_ngram(state, k, want);
}

/* Tries the longest n-gram first, and for each its latest place first. */
static int reference_end(const int32_t *tokens, int length)
{
    for (int n = LKS_LONGEST_NGRAM; n > 0; n--) {
        for (int end = length - 1; end >= n; end--) {
            if (memcmp(&tokens[end - n], &tokens[length - n], (size_t)n * sizeof *tokens) == 0)
                return end;
        }
    }
    return length - 1;
}

/* From so few distinct tokens that long matches abound, to so many that there are none. A third of
 * the sequences start as they end, where a search from the end comes last. Another third have their
 * last token at every 1,024th place, which gives one GPU thread a tie. */
static void check_random_text(int length, int k)
{
    static const int alphabets[] = {1, 2, 3, 7, 50, 1000, 1 << 20};
    const int n = 3 * LKS_COUNT(alphabets), max_len = length + k;
    const lks_batch_state state = host_state(n + 1, max_len, 256);
    int32_t *want = host_alloc((size_t)n * k, sizeof *want);

    for (int s = 0; s < n; s++) {
        int32_t *tokens = &state.tokens[(int64_t)s * max_len];
        const int repeated = s % 3 == 1 ? 1 + random_below(LKS_LONGEST_NGRAM) : 0;

        state.seqs[s].length = length;
        for (int i = 0; i < max_len; i++)
            tokens[i] = random_below(alphabets[s / 3]);
        for (int i = length - 1; i >= 0 && s % 3 == 2; i -= 1024)
            tokens[i] = tokens[length - 1];
        memcpy(tokens, &tokens[length - repeated], (size_t)repeated * sizeof *tokens);
        for (int j = 0, from = reference_end(tokens, length); j < k; j++, from++)
            want[s * k + j] = from < length ? tokens[from] : want[s * k + from - length];
    }
    check_ngram(state, k, want);
}

void test_ngram(void **state)
{
    static const struct {
        const char *name, *text, *drafts;
    } texts[] = {
        {"one token", "a", "aaa"},
        {"no match", "abc", "cc"},
        {"a match at the start", "abcda", "bcd"},
        {"the latest of equals", "a1a2a3a", "3"},
        {"longer beats later", "ab1cb2ab", "1cb2"},
        {"drafts of drafts", "xabcab", "cabcabca"},
        {"seven lose to eight", "abcdefgh1bcdefgh2abcdefgh", "1b"},
        {"nine do not beat eight", "zabcdefgh1abcdefgh2zabcdefgh", "2z"},
    };
    static const struct {
        case_size size;
        int length, k;
    } sizes[] = {
        {SMALL, 20, 8}, {SMALL, 1024, 1}, {SMALL, 1026, 4}, {SMALL, 8194, 3}, {MEDIUM, 131071, 8}};

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(texts); i++) {
        if (begin_case(SMALL, "ngram: %s", texts[i].name))
            check_text(texts[i].text, texts[i].drafts);
    }
    for (size_t i = 0; i < LKS_COUNT(sizes); i++) {
        if (begin_case(sizes[i].size, "ngram: %d tokens", sizes[i].length))
            check_random_text(sizes[i].length, sizes[i].k);
    }
    end_cases();
}
