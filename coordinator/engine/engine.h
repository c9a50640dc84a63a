/* The engine: sequences, their pages and the prefix cache. It does no I/O. One thread only.
 *
 *     scheduler --lks_plan--> lks_engine_step   --Step-->     workers
 *     scheduler <-lks_result- lks_engine_finish <-StepDone--  rank 0
 *
 * A sequence is known by the id that its scheduler gave it, from admission until release. It takes
 * a slot, and what the prefix cache has of it, when it first runs. It keeps its slot and pages,
 * even once finished, until it is preempted or released; but a report frees the pages that a
 * sliding window has left behind (cache/groups.h). The engine has every confirmed token, so
 * whatever the device holds can be computed again. Sequences without a slot cost host memory alone:
 * the front ends limit their number, or have lks_plan.bounded do it. */
#pragma once

#include "coordinator/engine/cache/events.h"
#include "coordinator/engine/cache/groups.h"
#include "coordinator/engine/sampling.h"
#include "proto/step.pb-c.h"

typedef struct lks_engine lks_engine;

/* The caller owns *out, which is NULL on failure. */
lks_status lks_engine_create(const lks_engine_config *config, lks_engine **out, lks_error *err);

/* Accepts NULL. There may be live sequences and steps in flight. */
void lks_engine_destroy(lks_engine *engine);

const lks_engine_config *lks_engine_get_config(const lks_engine *engine);

/* Steps. */

/* A sequence that takes a slot is sent whole, however little of it is left to compute. This bounds
 * their lengths together in one step, and so the message. */
static inline int32_t lks_max_sent_tokens(const lks_engine_config *config)
{
    return LKS_MAX(config->max_model_len, 1 << 20);
}

/* These bound the host memory of a plan that comes from outside. */
enum {
    LKS_MAX_LIVE_SEQUENCES = 2 * LKS_MAX_SEQUENCES,
    LKS_MAX_LIVE_TOKENS = 1 << 28, /* the prompts and max_tokens of them all */
};

typedef struct {
    uint64_t id;
    const int32_t *prompt;
    size_t n_prompt;
    const lks_sampling *sampling;
} lks_plan_admit;

/* A new sequence with the parent's prompt, parameters and first n_output confirmed output tokens.
 * It shares the full pages that the parent had computed of those before this step, copies the
 * partial one, and is left at least one token to compute. It does not score its prompt, and
 * has routes from its last token on.
 * If a window of the parent's has left a page behind that it would need, it starts with none.
 * With recurrent state it may have to compute more: see recurrent.h. */
typedef struct {
    uint64_t id, parent;
    uint64_t seed;
    uint32_t choice;
    int32_t n_output;
    bool keep_seed; /* the parent's, in place of `seed` */
} lks_plan_fork;

/* Computes n_tokens more of a sequence, or as many as it has left, counting a token that the step
 * in flight will sample. A run that reaches the sequence's end samples the next token, or with
 * speculation perhaps several. Drafts do not count among a step's tokens. A run with a mask or a
 * constraint has none. */
typedef struct {
    uint64_t id;
    int32_t n_tokens;
} lks_plan_run;

/* What a scheduler knows of a run's future, by which recurrent states are saved (saves.h). */
typedef struct {
    int32_t shared_prefix; /* a waiting prompt begins with this many of its tokens: whole pages */
    bool forks;            /* it will be forked at its prompt's end */
} lks_save_hint;

/* A scheduler's choices for one step, applied in the order of the fields. All is borrowed for the
 * call. A sequence is released, preempted or run, once at most; a parent may only run. */
typedef struct {
    const uint64_t *releases; /* forgotten, with any result still in flight */
    const uint64_t *preempts; /* lose their slots and pages; a result in flight still counts */
    const lks_plan_admit *admits;
    const lks_plan_fork *forks;
    const lks_plan_run *runs;
    const uint32_t *const *masks; /* NULL, or for each run NULL or the tokens that it may sample */
    const lks_save_hint *hints;   /* NULL, or one for each run */
    size_t n_releases, n_preempts, n_admits, n_forks, n_runs;
    bool profile; /* see Step.profile */
    bool bounded; /* hold it to LKS_MAX_LIVE_SEQUENCES and LKS_MAX_LIVE_TOKENS */
} lks_plan;

/* Checks the whole plan, then applies it. A refused plan changes nothing:
 *
 *     LKS_ENOTFOUND  an unknown sequence
 *     LKS_EEXIST     a new sequence's id is in use
 *     LKS_EINVAL     a repeated sequence, bad parameters, or too many tokens for the step or for
 *                    the whole sequence
 *     LKS_EFULL      too few pages or slots, or past lks_max_sent_tokens or a bound above
 *     LKS_ESTATE     LKS_MAX_IN_FLIGHT steps are in flight
 *
 * Pages. With pages(n) = ceil(n / page_size), a plan needs in each cache group at most
 *
 *     pages(length)                                 for a run of a sequence that holds none
 *     pages(computed + n_tokens) - pages(computed)  for any other run
 *     1                                             for a fork
 *
 * with lks_sequence_info.lookahead more tokens for a run that reaches its sequence's end, and is
 * never short if the total is within available_pages plus the pages that only its released
 * and preempted sequences hold. Only plans lower available_pages. A run that takes a slot also
 * needs lks_charged_state_pages.
 *
 * *step is the message for the workers, valid until the next call. It is NULL if the plan only
 * releases and admits: such a plan is not in flight, and is taken at any time. */
lks_status lks_engine_step(lks_engine *engine, const lks_plan *plan, Lks__Wire__Step **step,
                           lks_error *err);

/* Masks. A step with masked runs waits for a Masks message, which depends on the tokens of the step
 * before it. So these are about the oldest step in flight. */

/* The number of that step, or of the next if there is none. */
uint64_t lks_engine_oldest_step(const lks_engine *engine);

size_t lks_engine_count_masks(const lks_engine *engine);

/* Writes mask[lks_mask_words] for entry `index` of Masks.choices. Calls for different entries may
 * run on several threads at once. */
void lks_engine_fill_mask(lks_engine *engine, size_t index, uint32_t *mask);

/* The first four values are those of StepDone.finishes. */
typedef enum {
    LKS_REASON_NONE,      /* not finished */
    LKS_REASON_STOP,      /* its last token is a stop or EOS token */
    LKS_REASON_LENGTH,    /* it has max_tokens */
    LKS_REASON_NONFINITE, /* its logits held a NaN or +inf, or nothing could be sampled */
    LKS_REASON_FAULT,     /* it kept killing the workers (replay/replay.h) */
    LKS_REASON_NO_TOKEN,  /* its mask allowed none */
    LKS_REASON_ABORT,     /* never the engine's: see lks_service_abort_choice */
} lks_finish_reason;

/* A sampled token, or a scored one of the prompt. */
typedef struct {
    int32_t token;
    float logprob;
    int32_t rank; /* from 1; 0 if not asked for */
    int32_t n_top;
    const int32_t *top_tokens; /* best first */
    const float *top_logprobs;
} lks_scored_token;

/* What came of one run. */
typedef struct {
    uint64_t id;
    bool skipped; /* a no-op: the sequence had finished, or was released meanwhile */
    lks_finish_reason finish;
    int32_t n_computed; /* tokens that this run computed */
    int32_t computed;   /* tokens in the KV cache at the run's end */
    int32_t length;     /* prompt and output */
    int32_t prefix_hit; /* tokens that it did not compute when it first ran: cached, or forked */

    const lks_scored_token *tokens; /* new output, cut at a stop token or max_tokens */
    int32_t n_tokens;
    int32_t n_drafts;   /* that the run tried; 0 unless it was a round of speculation */
    int32_t n_accepted; /* the first of `tokens` that are drafts */

    /* Prompt tokens from position first_score on. Over a sequence's life, each position from
     * lks_first_scored on comes once and in order. `tokens` follows them in memory. */
    const lks_scored_token *scores;
    int32_t n_scores, first_score;

    /* The experts that the tokens from position first_route on took, best first, and zeros for a
     * layer without any: [n_routes][route_layers][route_top_k]. Over a sequence's life, each
     * position that it computes from routes_start on comes once and in order. */
    const uint16_t *routes;
    int32_t n_routes, first_route;
} lks_result;

/* Takes rank 0's report of the oldest step in flight, and gives one result for each run of its
 * plan, in order. They point into `done`, and are valid while it is and until the next call.
 * LKS_EWORKER, with nothing changed, if the report does not fit the step. */
lks_status lks_engine_finish(lks_engine *engine, const Lks__Wire__StepDone *done,
                             const lks_result **results, size_t *n_results, lks_error *err);

/* Queries. Pointers that they give are valid until the engine next changes. */

typedef struct {
    uint64_t id;
    lks_finish_reason finish;
    bool has_slot;
    const lks_sampling *sampling;
    const int32_t *tokens; /* [length], all confirmed */
    int32_t prompt_length, length;
    double mask_seconds; /* that one of its masks takes to work out: a moving average */

    /* These count the steps in flight, and take every draft in them as rejected. */
    int32_t computed;
    int32_t left;       /* the most that a run could compute now; 0 if it would be a no-op */
    int32_t lookahead;  /* drafts that a run of them all may need pages for too */
    int32_t n_pages;    /* that it holds, in all groups */
    lks_footprint held; /* where those are in its page tables */
} lks_sequence_info;

/* False if there is no such sequence. */
bool lks_engine_sequence(const lks_engine *engine, uint64_t id, lks_sequence_info *info);

/* Lists the live sequences, in no particular order. Start with *cursor = 0; false ends the list. */
bool lks_engine_next_sequence(const lks_engine *engine, size_t *cursor, lks_sequence_info *info);

typedef struct {
    int32_t tokens;     /* a sequence that started now would not compute these */
    int32_t idle_pages; /* of the pages that it would hold, those now available */
    bool saves_shared;  /* it would save a recurrent state where it leaves what is cached */
} lks_match;

/* How much of a prompt is cached: whole pages, short of its last token. Changes nothing. */
lks_match lks_engine_match_prefix(const lks_engine *engine, const int32_t *tokens, size_t n_tokens,
                                  lks_salt salt);

/* The same for a live sequence that holds no pages. Tokens whose scores or routes are still to
 * come never match. */
lks_match lks_engine_match_sequence(const lks_engine *engine, uint64_t id);

/* Whether a fork at a live sequence's prompt's end could start there, now or once that is computed.
 */
bool lks_engine_keeps_prompt(const lks_engine *engine, uint64_t id);

/* The pages that a live sequence shares with no other: releasing it makes them available. */
int32_t lks_engine_own_pages(const lks_engine *engine, uint64_t id);

typedef struct {
    int32_t in_flight;
    int32_t sequences, used_slots;

    /* Pages of the pool. Users are told lks_engine_whole_pages. */
    int32_t used_pages;      /* held by sequences */
    int32_t available_pages; /* all the others: free, or cached and evictable */
    int32_t cached_pages;    /* held or not */
    int32_t favoured_pages;  /* available, but best left alone: see cache/saved.h */
    int32_t cached_states;

    /* Totals since the start. */
    uint64_t steps;
    uint64_t mixed_steps;      /* with both a prefill and a decode */
    uint64_t chunked_prefills; /* runs that stopped short of their sequence's end */
    uint64_t preemptions, forks, evictions;
    uint64_t queried_tokens, hit_tokens; /* of the prefix cache, when a sequence first runs */
    uint64_t computed_tokens, sampled_tokens;
    uint64_t state_copies; /* into sequences that took a slot */
} lks_engine_load;

lks_engine_load lks_engine_get_load(const lks_engine *engine);

typedef struct {
    int32_t total, used, available, cached;
} lks_page_counts;

/* The load in whole pages (cache/groups.h). Part of one counts as used, or as cached. */
lks_page_counts lks_engine_whole_pages(const lks_engine *engine);

/* Tokens that unfinished sequences have yet to compute, less what is cached. Visits them all. */
int64_t lks_engine_backlog(const lks_engine *engine);

/* The prefix cache. */

/* Sets the one listener; NULL removes it. */
void lks_engine_listen(lks_engine *engine, lks_cache_listener *listener, void *context);

/* Gives `listener` a LKS_CACHE_STORED for each cached page of one API key, parents first; it may
 * be NULL. Returns the number of that key's latest event, after which the snapshot stands. */
uint64_t lks_engine_snapshot(const lks_engine *engine, int32_t api_key,
                             lks_cache_listener *listener, void *context);

/* Empties the cache, of saved states too. Sequences keep the pages that they hold, and those are
 * not cached again. */
void lks_engine_clear_cache(lks_engine *engine);
