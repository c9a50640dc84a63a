/* A plan is made in three passes, in the order that shares.h gives:
 *
 *   1. Running jobs claim pages for the tokens that they have, and take them from the last if
 *      need be. In a windowed cache group, they claim at most a window and the steps in flight.
 *   2. Waiting jobs start, in free room or in that of jobs which must give way to them.
 *   3. Every job gets a token, and the rest are dealt to the prefills.
 *
 * Nobody takes the room that a job before it waits for. So the first job always advances, and each
 * becomes the first in time. */
#include "coordinator/scheduler/policy.h"

#include <assert.h>

#include "coordinator/engine/cache/prefix.h"

enum {
    /* A job starts only if all could then grow by this many tokens. Filling the cache to the brim
     * would preempt it again before it had repaid its prefill. */
    HEADROOM = 32,
    /* A preempted job backs off a step for every so many tokens that it must compute again, or a
     * trickle of short requests would have it do so at every gap between them. */
    TOKENS_PER_BACK_OFF = 16,
    MAX_BACK_OFF = 64,
    /* Bounds the work of starting a job. */
    MAX_LEADERS_TRIED = 64,
};

/* A whole step waits for its masks. So the jobs whose masks are slow take turns, and together get
 * about a budget of CPU time in each step. In seconds: */
static const double slow_mask = 1e-3, slow_mask_budget = 32e-3;

typedef struct {
    lks_policy *policy;
    const lks_engine_config *config;
    uint64_t step;                /* how many came before */
    int32_t tokens, slots, pages; /* not yet given out */
    int32_t freed;                /* pages of preempted jobs, for the next step to give out */
    int32_t most_held;            /* pages, by one job */
    int32_t sendable;             /* what is left of lks_max_sent_tokens */
    int64_t headroom;             /* of `pages`, those kept for growth */
    double slow_masks;            /* see lks_policy; so far */
} planner;

/* How far a job may compute now, and what it claims for that and for the rest of its tokens. */
typedef struct {
    int32_t length;
    int32_t reach; /* with the drafts */
    int32_t pages; /* besides those that it holds */
} extent;

/* Towards `length`. It stops short of the end unless the drafts fit too. */
static extent furthest(const planner *p, const lks_footprint *held, int32_t length,
                       int32_t lookahead)
{
    const int32_t reach = length + lookahead;

    if (lks_pages_needed(p->config, held->length, reach) == 0) /* as for most decodes */
        return (extent){length, reach, 0};

    const int64_t limit = lks_write_limit(p->config, held);

    if (reach <= limit)
        return (extent){length, reach, lks_pages_to_reach(p->config, held, reach)};

    const int32_t stop = (int32_t)LKS_MIN(length - 1, limit);

    return (extent){stop, stop, lks_pages_to_reach(p->config, held, length - 1)};
}

static lks_sequence_info look_up(const planner *p, const lks_job *job)
{
    lks_sequence_info info;
    const bool known = lks_engine_sequence(p->policy->engine, job->id, &info);

    assert(known);
    (void)known;
    return info;
}

/* The pages to keep for a job to grow past `length`. Many stop well before max_tokens, so it is
 * given room for at most half of what remains. */
static int32_t headroom_for(const planner *p, const lks_job *job, int32_t length)
{
    const lks_job_prompt *prompt = job->prompt;
    const int32_t to_go = prompt->length + prompt->sampling->max_tokens - 1 - length;

    return (int32_t)lks_pages_needed(p->config, lks_table_length(p->config, length),
                                     length + LKS_MIN(LKS_MAX(to_go, 0) / 2, HEADROOM));
}

/* Notes what a job weighs, once it has the pages that it claims. */
static void note_pages(const planner *p, lks_job *job, const lks_footprint *held, extent e)
{
    const int32_t in_prompt = job->prompt->length / p->config->page_size;
    lks_footprint output = {.length = lks_table_length(p->config, e.reach)};

    for (int32_t g = 0; g < p->config->n_groups; g++)
        output.behind[g] = LKS_MAX(in_prompt, held->behind[g]);
    job->pages = (int32_t)lks_pages_held(p->config, held) + e.pages + p->config->state_pages;
    job->output_pages = (int32_t)lks_pages_held(p->config, &output) + p->config->state_pages;
}

static void give_token(planner *p, lks_job *job)
{
    lks_shares_ask(&p->policy->shares, job);
    p->tokens--;
}

/* Running jobs. */

/* Returns the pages that this frees. */
static int32_t preempt(planner *p, lks_job *job)
{
    lks_policy *policy = p->policy;

    lks_job_list_remove(&policy->running, job);
    lks_shares_drop(&policy->shares, job);
    job->state = LKS_JOB_PREEMPTED;
    job->preempted_at = p->step;
    lks_queue_put_back(&policy->queue, job);
    LKS_PUSH(&policy->preempts, job->id);
    p->slots++;
    return lks_engine_own_pages(policy->engine, job->id);
}

/* Whether some job's last run is in flight, so that pages will come free without a preemption. */
static bool any_ending(const planner *p)
{
    const lks_jobs *running = &p->policy->running;

    for (size_t i = 0; i < running->count; i++)
        if (look_up(p, running->items[i]).left == 0)
            return true;
    return false;
}

/* The first slow job always runs, so there is a step to wait for. */
static bool waits_for_its_turn(planner *p, const lks_job *job, const lks_sequence_info *info)
{
    const uint64_t turns = 1 + (uint64_t)(p->policy->slow_masks / slow_mask_budget);
    const bool first = p->slow_masks == 0;

    if (info->mask_seconds < slow_mask || info->left != 1)
        return false;
    p->slow_masks += info->mask_seconds;
    return !first && (p->step + job->id) % turns != 0;
}

static void claim_pages(planner *p)
{
    const lks_jobs *ranked = &p->policy->shares.ranked;
    bool is_short = false, may_preempt = false;

    for (size_t i = 0; i < ranked->count; i++) {
        lks_job *job = ranked->items[i];
        const lks_sequence_info info = look_up(p, job);
        const extent e = furthest(p, &info.held, info.computed + info.left, info.lookahead);
        const int32_t need = e.pages;

        if (need > p->pages && !is_short) {
            is_short = true;
            may_preempt = !any_ending(p);
        }
        while (need > p->pages && may_preempt && ranked->count > i + 1)
            p->pages += preempt(p, ranked->items[ranked->count - 1]);

        /* Without its pages it sits this step out, and nobody may start in what it lacks. */
        const bool runs = need <= p->pages && !waits_for_its_turn(p, job, &info);

        job->left = runs ? e.length - info.computed : 0;
        job->claimed = runs ? need : 0;
        job->headroom = runs ? headroom_for(p, job, e.reach) : need;
        job->forked = false;
        job->awaited = 0;
        p->pages -= job->claimed;
        p->headroom += job->headroom;
        note_pages(p, job, &info.held, e);
        if (job->left > 0)
            give_token(p, job);
        if (runs && job->confirmed < job->prompt->length)
            LKS_PUSH(&p->policy->leaders, job);
    }
    if (p->policy->preempts.count > 0) {
        p->freed = p->pages;
        p->pages = 0;
    }
}

/* Waiting jobs. */

/* How a waiting job would start. */
typedef struct {
    int32_t length;   /* to compute up to */
    int32_t sent;     /* all of its tokens */
    int32_t computed; /* by others: cached, or in the parent's pages */
    lks_job *parent;  /* a choice for the same prompt, to fork */
} start;

static bool scores_prompt(const lks_job *job)
{
    return job == job->prompt->jobs && job->prompt->sampling->prompt_logprobs >= 0;
}

/* The leading tokens of its prompt that it may take from the cache. Scores and routes
 * have to be computed, but only the first choice reports the prompt's. */
static int32_t reusable_tokens(const lks_job *job)
{
    const lks_job_prompt *prompt = job->prompt;
    const int32_t most = prompt->length - prompt->sampling->output_prefix - 1;

    if (scores_prompt(job))
        return 0;
    if (job == prompt->jobs && prompt->sampling->routed_experts)
        return LKS_MIN(prompt->sampling->routes_start, most);
    return most;
}

/* Whether a running job has, or will have, what a fork at the prompt's end needs. */
static bool keeps_prompt(const planner *p, const lks_job *job)
{
    lks_sequence_info info;

    return !lks_engine_sequence(p->policy->engine, job->id, &info) ||
           lks_engine_keeps_prompt(p->policy->engine, job->id);
}

/* A running choice for the same prompt, if the prompt has a full page to share. */
static lks_job *find_sibling(const planner *p, const lks_job *job)
{
    lks_job_prompt *prompt = job->prompt;

    if (prompt->length <= p->config->page_size)
        return NULL;
    for (lks_job *other = prompt->jobs; other < job; other++)
        if (other->state == LKS_JOB_RUNNING && keeps_prompt(p, other))
            return other;
    return NULL;
}

static bool can_fork(const planner *p, const lks_job *sibling)
{
    lks_sequence_info info;

    return lks_engine_sequence(p->policy->engine, sibling->id, &info) &&
           info.computed >= info.prompt_length - 1;
}

/* Also sets the pages that the job must find, and those that it would hold. */
static start plan_start(const planner *p, lks_job *job, lks_job *sibling)
{
    const lks_job_prompt *prompt = job->prompt;
    start s = {.length = prompt->length, .sent = prompt->length};
    lks_match match = {0};
    int32_t lookahead = 0;

    if (job->state == LKS_JOB_PREEMPTED) {
        const lks_sequence_info info = look_up(p, job);

        s.length = info.left;
        s.sent = info.length;
        lookahead = info.lookahead;
        match = lks_engine_match_sequence(p->policy->engine, job->id);
    } else if (sibling) {
        match.tokens = s.length - 1;
        s.parent = sibling;
    } else {
        match =
            lks_engine_match_prefix(p->policy->engine, prompt->tokens,
                                    (size_t)reusable_tokens(job) + 1, prompt->sampling->cache_salt);
    }
    s.computed = match.tokens;

    const lks_footprint shared = lks_footprint_at(p->config, s.computed);
    const extent e = furthest(p, &shared, s.length, lookahead);
    const int32_t pages =
        e.pages + match.idle_pages + (1 + match.saves_shared) * p->config->state_pages;

    s.length = e.length;
    job->reserved = LKS_MIN(pages + headroom_for(p, job, s.length), p->most_held);
    note_pages(p, job, &shared, e);
    return s;
}

/* The tokens that `job` could take from the cache after `leader`, if more than `cached`; else 0. */
static int32_t shared_tokens(const planner *p, const lks_job *job, const lks_job *leader,
                             int32_t cached)
{
    const lks_job_prompt *a = job->prompt, *b = leader->prompt;
    const int32_t page = p->config->page_size;
    const int32_t most = LKS_MIN(reusable_tokens(job), b->length);
    int32_t end = cached;

    while (end + page <= most &&
           memcmp(a->tokens + end, b->tokens + end, (size_t)page * sizeof *a->tokens) == 0)
        end += page;
    if (p->config->state_pages) /* Only a saved state gives a hit, and none is saved for less. */
        end = LKS_MIN(end, lks_prompt_save_position(p->config, b->length));
    if (end - cached < LKS_MAX(p->config->state_spacing, 1) ||
        !lks_salt_equal(a->sampling->cache_salt, b->sampling->cache_salt) ||
        memcmp(a->tokens, b->tokens, (size_t)cached * sizeof *a->tokens) != 0)
        return 0;
    return end;
}

/* A job waits only for one that is served no later than it would be. */
static bool may_lead(const lks_job *leader, const lks_job *job)
{
    return leader->state == LKS_JOB_RUNNING && leader->request->key == job->request->key &&
           !lks_goes_before(job->request->standing, leader->standing);
}

/* Has the leader save its recurrent state for the job, unless it is past that already. */
static void await(const planner *p, lks_job *leader, const lks_job *job)
{
    lks_sequence_info info;

    if (!p->config->state_pages ||
        (lks_engine_sequence(p->policy->engine, leader->id, &info) && info.computed >= job->shared))
        return;
    leader->awaited = leader->awaited ? LKS_MIN(leader->awaited, job->shared) : job->shared;
}

/* Looks for an earlier job that is about to cache more of this one's prompt. */
static bool find_leader(const planner *p, lks_job *job, int32_t cached)
{
    const lks_jobs *leaders = &p->policy->leaders;

    if (!p->config->prefix_caching || job->state != LKS_JOB_NEW ||
        reusable_tokens(job) < job->prompt->length - 1)
        return false;
    for (size_t i = 0; i < LKS_MIN(leaders->count, MAX_LEADERS_TRIED); i++) {
        lks_job *leader = leaders->items[leaders->count - 1 - i];

        job->shared = may_lead(leader, job) ? shared_tokens(p, job, leader, cached) : 0;
        if (job->shared > leader->confirmed) {
            job->leader = leader->id;
            await(p, leader, job);
            return true;
        }
    }
    return false;
}

static bool still_led(const planner *p, lks_job *job)
{
    lks_job *leader = job->leader ? lks_id_map_get(&p->policy->jobs, job->leader) : NULL;

    if (leader && may_lead(leader, job) && leader->confirmed < job->shared) {
        await(p, leader, job);
        return true;
    }
    job->leader = 0;
    return false;
}

/* Takes a waiting job out of the queue, with a slot and its pages. */
static void seat(planner *p, lks_job *job, int64_t weight, lks_jobs *among)
{
    lks_queue_take(&p->policy->queue, job);
    lks_shares_seat(&p->policy->shares, job, weight);
    LKS_PUSH(among, job);
    p->slots--;
    p->pages -= job->reserved;
}

static void introduce(lks_policy *policy, const lks_job *job, const lks_job *parent)
{
    const lks_job_prompt *prompt = job->prompt;
    lks_sampling sampling = *prompt->sampling;

    sampling.choice += (uint32_t)lks_job_choice(job);
    if (!scores_prompt(job))
        sampling.prompt_logprobs = -1;
    if (job != prompt->jobs)
        sampling.routes_start = LKS_MAX(sampling.routes_start, prompt->length - 1);
    if (parent) {
        LKS_PUSH(&policy->forks, (lks_plan_fork){job->id, parent->id, sampling.seed,
                                                 sampling.choice, .n_output = 0});
        return;
    }
    LKS_PUSH(&policy->samplings, sampling);
    LKS_PUSH(&policy->admits,
             (lks_plan_admit){job->id, prompt->tokens, (size_t)prompt->length, NULL});
}

static void start_job(planner *p, lks_job *job, const start *s)
{
    p->sendable -= s->sent;
    if (job->state == LKS_JOB_NEW)
        introduce(p->policy, job, s->parent);
    job->state = LKS_JOB_RUNNING;
    job->confirmed = s->computed;
    job->left = s->length - s->computed;
    give_token(p, job);
    if (s->parent)
        s->parent->forked = true;
    else
        LKS_PUSH(&p->policy->leaders, job);
}

/* Preempts those that must give way to the job, until it has room now or in the next step. It
 * cannot start in their pages at once, as some may be among the cached ones that it counts on. */
static bool make_room(planner *p, const lks_job *job, int64_t weight)
{
    while (p->slots == 0 || job->reserved > p->pages + p->freed - p->headroom) {
        lks_job *victim = lks_shares_victim(&p->policy->shares, job, weight);

        if (!victim || victim->forked)
            return false;
        p->tokens += victim->tokens;
        p->pages += victim->claimed;
        p->headroom -= victim->headroom;
        p->freed += preempt(p, victim);
    }
    return true;
}

static bool is_backing_off(const planner *p, const lks_job *job, const start *s)
{
    const int32_t steps = LKS_MIN((s->length - s->computed) / TOKENS_PER_BACK_OFF, MAX_BACK_OFF);

    return job->state == LKS_JOB_PREEMPTED && p->policy->running.count > 0 &&
           p->step <= job->preempted_at + (uint64_t)steps;
}

/* The job cannot start. Its key's later jobs wait behind it, and other keys leave it its room. */
static void block(planner *p, const lks_job *job)
{
    job->request->key->closed = true;
    if (p->slots == 0)
        return;
    p->slots--;
    p->pages -= job->reserved;
}

/* A prefill that no tokens would reach is not started, as it would hold pages for nothing. */
static bool waits_for_tokens(planner *p, const lks_job *job)
{
    const lks_token_outlook outlook =
        lks_shares_outlook(&p->policy->shares, job->request, p->tokens);

    if (outlook == LKS_KEY_SPENT)
        job->request->key->closed = true;
    if (outlook == LKS_REQUEST_SPENT) {
        job->request->passed_over = true;
        lks_queue_settle(job->request);
        LKS_PUSH(&p->policy->passed_over, job->request);
    }
    return outlook != LKS_TOKENS_LEFT;
}

/* Starts the next waiting job, or defers it, or finds that it must wait. A deferred job will soon
 * have its pages, or share another's work. It keeps its place while later ones start. */
static void try_to_start(planner *p, lks_job *job)
{
    lks_policy *policy = p->policy;

    if (job->state == LKS_JOB_PREEMPTED && job->preempted_at == p->step) {
        job->request->key->closed = true;
        return;
    }

    const bool led = still_led(p, job);
    lks_job *sibling = !led && job->state == LKS_JOB_NEW ? find_sibling(p, job) : NULL;

    if (!led && !sibling && waits_for_tokens(p, job))
        return;

    const start s = led ? (start){0} : plan_start(p, job, sibling);
    const int64_t weight = lks_shares_weigh(&policy->shares, job, sibling != NULL);

    if (is_backing_off(p, job, &s) || s.sent > p->sendable || !make_room(p, job, weight)) {
        block(p, job);
    } else if (led || job->reserved > p->pages - p->headroom ||
               (sibling ? !can_fork(p, sibling) : find_leader(p, job, s.computed))) {
        seat(p, job, weight, &policy->deferred);
    } else {
        seat(p, job, weight, &policy->started);
        start_job(p, job, &s);
    }
}

static void start_jobs(planner *p)
{
    lks_policy *policy = p->policy;

    for (lks_job *job; (job = lks_queue_next(&policy->queue));)
        try_to_start(p, job);
    for (size_t i = 0; i < policy->started.count; i++)
        lks_job_list_add(&policy->running, policy->started.items[i]);
    for (size_t i = policy->deferred.count; i-- > 0;) {
        lks_shares_unseat(&policy->shares, policy->deferred.items[i]);
        lks_queue_put_back(&policy->queue, policy->deferred.items[i]);
    }
    for (size_t i = 0; i < policy->passed_over.count; i++) {
        policy->passed_over.items[i]->passed_over = false;
        lks_queue_settle(policy->passed_over.items[i]);
    }
}

static void add_run(lks_policy *policy, const lks_job *job, int32_t tokens)
{
    const lks_job *last = job->prompt->jobs + job->prompt->n - 1;

    LKS_PUSH(&policy->runs, (lks_plan_run){job->id, tokens});
    LKS_PUSH(&policy->hints, (lks_save_hint){job->awaited, .forks = last->state == LKS_JOB_NEW});
}

static void list_runs(lks_policy *policy)
{
    for (size_t i = 0; i < policy->running.count; i++)
        if (policy->running.items[i]->left == 1)
            add_run(policy, policy->running.items[i], 1);
    for (size_t i = 0; i < policy->shares.prefills.count; i++) {
        const lks_job *job = policy->shares.prefills.items[i];

        add_run(policy, job, job->tokens);
    }
}

void lks_policy_init(lks_policy *policy, const lks_engine *engine)
{
    const lks_engine_config *config = lks_engine_get_config(engine);

    /* With no more jobs than a step has tokens, each can have one. */
    *policy = (lks_policy){.engine = engine,
                           .shares = {.slots = LKS_MIN(config->max_seqs, config->max_step_tokens),
                                      .pages = config->n_pages,
                                      .step_tokens = config->max_step_tokens}};
}

/* The states of shared prefixes are not given to new jobs. A state's worth more keeps the running
 * ones from growing into them before the next one ends. */
static int32_t headroom_for_states(const lks_engine_config *config, const lks_engine_load *load)
{
    return load->favoured_pages ? load->favoured_pages + config->state_pages : 0;
}

lks_plan lks_policy_plan(lks_policy *policy)
{
    const lks_engine_config *config = lks_engine_get_config(policy->engine);
    const lks_engine_load load = lks_engine_get_load(policy->engine);
    const int32_t longest = config->max_model_len + config->speculation.tokens;
    planner p = {.policy = policy,
                 .config = config,
                 .step = load.steps,
                 .tokens = config->max_step_tokens,
                 .slots = policy->shares.slots - (int32_t)policy->running.count,
                 .pages = load.available_pages,
                 .most_held =
                     lks_pages_to_reach(config, &(lks_footprint){0}, longest) + config->state_pages,
                 .headroom = headroom_for_states(config, &load),
                 .sendable = lks_max_sent_tokens(config)};

    policy->preempts.count = policy->admits.count = policy->samplings.count = 0;
    policy->forks.count = policy->runs.count = policy->hints.count = 0;
    policy->leaders.count = policy->started.count = policy->deferred.count = 0;
    policy->passed_over.count = 0;
    lks_shares_rank(&policy->shares, &policy->queue, &policy->running, p.step);
    claim_pages(&p);
    policy->slow_masks = p.slow_masks;
    start_jobs(&p);
    lks_shares_deal(&policy->shares, &policy->queue, p.tokens);
    list_runs(policy);
    for (size_t i = 0; i < policy->admits.count; i++)
        policy->admits.items[i].sampling = &policy->samplings.items[i];
    return (lks_plan){.preempts = policy->preempts.items,
                      .n_preempts = policy->preempts.count,
                      .admits = policy->admits.items,
                      .n_admits = policy->admits.count,
                      .forks = policy->forks.items,
                      .n_forks = policy->forks.count,
                      .runs = policy->runs.items,
                      .hints = policy->hints.items,
                      .n_runs = policy->runs.count};
}

void lks_policy_free(lks_policy *policy)
{
    void *buffers[] = {
        policy->running.items,  policy->passed_over.items,   policy->preempts.items,
        policy->admits.items,   policy->samplings.items,     policy->forks.items,
        policy->runs.items,     policy->leaders.items,       policy->started.items,
        policy->deferred.items, policy->shares.ranked.items, policy->shares.prefills.items,
        policy->hints.items};

    for (size_t i = 0; i < LKS_COUNT(buffers); i++)
        free(buffers[i]);
    lks_id_map_free(&policy->jobs);
    lks_queue_free(&policy->queue);
}
