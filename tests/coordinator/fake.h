/* A made-up model, computed twice: by a device that follows Step messages as kernels/batch.h
 * describes, and by a plain loop over one request.
 *
 * A token has a "KV" entry in each cache group. It is a hash of the token, the group and the
 * entries that the token sees in all groups, each read through its group's page table. Sampled
 * tokens are hashes of those entries and of all the sampling parameters. So a page that is stale,
 * missing or wrongly shared changes the output, and so does a parameter that goes astray.
 *
 * A token's routes are the bytes of the hash of what it sees.
 *
 * With state_pages, the model also has a recurrent state: a hash of all the tokens so far, which
 * is spread over the state's pages and goes into every entry.
 *
 * The draft model is the same model, but for a wrong guess now and then. It has a cache of its own,
 * and reads the entries of all groups through the table of group 0. */
#pragma once

#include "base/mem.h"
#include "coordinator/engine/engine.h"

/* 50 tokens, of which 48 and 49 are EOS, a context of 256, and full attention. */
lks_engine_config fake_config(int32_t page_size, int32_t n_pages, int32_t max_seqs,
                              int32_t max_step_tokens);

lks_engine *fake_engine(const lks_engine_config *config);

/* After this token, the logits of some later position are not finite. It is never sampled. */
enum { FAKE_OVERFLOW = 47 };

/* The device: fake.c, and fake_state.c for its recurrent states. */

typedef struct fake_device fake_device;

fake_device *fake_device_create(const lks_engine_config *config);
void fake_device_destroy(fake_device *device);

/* Runs the step, after a trip through its wire format, and queues the report. */
void fake_device_run(fake_device *device, const Lks__Wire__Step *step);

/* Since the program began. */
typedef struct {
    int rounds, catch_ups;
} fake_draft_counts;

extern fake_draft_counts fake_drafts;

/* The oldest queued report, valid until the next run. */
Lks__Wire__StepDone *fake_device_report(fake_device *device);

/* The plain loop: fake_loop.c. */

/* What the model knows of one sequence while it computes. */
typedef struct {
    uint64_t (*entries)[LKS_MAX_CACHE_GROUPS]; /* by position */
    uint64_t all_before[LKS_MAX_CACHE_GROUPS]; /* the hash of each group's entries so far */
    uint64_t state;                            /* the recurrent one */
} fake_history;

/* A request, and what has come back for it so far. */
typedef struct {
    const lks_engine_config *config;
    lks_sampling *sampling;
    int32_t *tokens; /* the prompt, then the whole expected output */
    fake_history history;
    uint64_t *context; /* [p]: the hash of the entries that position p - 1 sees */
    int32_t prompt_length, final_length, final_scores;
    lks_finish_reason final_reason;

    int32_t length, n_scores, next_route;
    lks_finish_reason reason;
} fake_answer;

/* The first `length` tokens are given: the prompt, and a fork's inherited output. */
void fake_answer_init(fake_answer *answer, const lks_engine_config *config, const int32_t *tokens,
                      int32_t length, int32_t prompt_length, const lks_sampling *sampling);
void fake_answer_free(fake_answer *answer);

/* Fails the test unless the result holds exactly what comes next. */
void fake_answer_take(fake_answer *answer, const lks_result *result);

/* Seeded cases: fake_random.c. */

uint64_t fake_random(uint64_t *state);

/* From low to high, both included. */
int32_t fake_between(uint64_t *state, int32_t low, int32_t high);

/* True one time in n. */
bool fake_one_in(uint64_t *state, int32_t n);

/* Any kind of speculation, with 1 to LKS_MAX_DRAFTS tokens. */
lks_speculation fake_speculation(uint64_t *random);

/* One cache group without a window, one with, several groups with any windows, or the first with
 * recurrent state. */
typedef enum { FAKE_FULL, FAKE_WINDOWED, FAKE_MIXED, FAKE_RECURRENT } fake_layout;

/* Sets the cache groups, with windows of up to `widest`. */
void fake_groups_random(lks_engine_config *config, uint64_t *random, fake_layout layout,
                        int32_t widest);

enum { FAKE_MAX_PAGES = 40 * LKS_MAX_CACHE_GROUPS };

/* A small cache, a short step and up to `most_seqs` slots. One in eight has no prefix cache. */
lks_engine_config fake_config_random(uint64_t *random, int32_t most_seqs, fake_layout layout,
                                     lks_speculation speculation);

typedef void fake_game(uint64_t seed, fake_layout layout, lks_speculation speculation);

/* Plays each seed with some speculation and layout. */
void fake_play_with_speculation(fake_game *play, uint64_t n_seeds);

/* Plays each seed with recurrent state, and every other one with some speculation. */
void fake_play_with_state(fake_game *play, uint64_t n_seeds);

/* Random requests, which fit the configuration and often begin alike. */
typedef struct {
    int32_t prompt[256];
    int32_t n_prompt;
    int32_t stop_ids[3];
    lks_token_bias biases[3];
    lks_sampling sampling; /* points into this struct */
} fake_request;

void fake_request_random(fake_request *request, uint64_t *random, const lks_engine_config *config);
