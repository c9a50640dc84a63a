#include "coordinator/scheduler/shares.h"

/* Slots and pages. The whole machine weighs slots * pages. */

int64_t lks_shares_weigh(const lks_shares *shares, const lks_job *job, bool has_sibling)
{
    const int64_t pages = has_sibling ? job->output_pages : job->pages;

    return LKS_MAX(pages * shares->slots, shares->pages);
}

static void set_round(const lks_shares *shares, lks_open_request *request)
{
    const int64_t whole = (int64_t)shares->slots * shares->pages;
    const int64_t round =
        request->weight * LKS_SHARES < whole ? 0 : request->weight * LKS_SHARES / whole;

    if (round == request->standing.round)
        return;
    request->standing.round = round;
    lks_queue_settle(request);
}

void lks_shares_seat(const lks_shares *shares, lks_job *job, int64_t weight)
{
    job->standing = job->request->standing;
    job->weight = weight;
    job->request->weight += weight;
    job->request->key->weight += weight;
    set_round(shares, job->request);
}

void lks_shares_unseat(const lks_shares *shares, lks_job *job)
{
    job->request->weight -= job->weight;
    job->request->key->weight -= job->weight;
    job->weight = 0;
    set_round(shares, job->request);
}

static int by_standing(const void *left, const void *right)
{
    const lks_job *a = *(lks_job *const *)left, *b = *(lks_job *const *)right;

    if (a->request == b->request)
        return a->id < b->id ? -1 : a->id > b->id;
    return lks_goes_before(a->standing, b->standing) ? -1 : 1;
}

static int by_level(const void *left, const void *right)
{
    const lks_job *a = *(lks_job *const *)left, *b = *(lks_job *const *)right;

    if (a->level != b->level)
        return a->level < b->level ? -1 : 1;
    return a->id < b->id ? -1 : a->id > b->id;
}

/* Ordinary traffic is in order as it arrives. */
static void sort_jobs(lks_jobs *jobs, int (*compare)(const void *, const void *))
{
    for (size_t i = 1; i < jobs->count; i++)
        if (compare(&jobs->items[i - 1], &jobs->items[i]) > 0) {
            qsort(jobs->items, jobs->count, sizeof(lks_job *), compare);
            return;
        }
}

/* Without this, a steady stream of better priorities would keep a request waiting for ever. */
static void age(const lks_job_key *key, uint64_t step)
{
    lks_open_request *oldest = TAILQ_FIRST(&key->requests);

    if (oldest->weight > 0 || step < oldest->idle_since + LKS_PATIENCE)
        return;
    oldest->standing.priority = INT64_MIN;
    lks_queue_settle(oldest);
}

static void set_levels(lks_shares *shares, const lks_queue *queue)
{
    for (size_t i = 0; i < queue->keys.count; i++)
        queue->keys.items[i]->weight = 0;
    for (size_t i = 0; i < shares->ranked.count; i++) {
        lks_job *job = shares->ranked.items[i];

        job->level = job->request->key->weight;
        job->request->key->weight += job->weight;
    }
}

void lks_shares_rank(lks_shares *shares, lks_queue *queue, const lks_jobs *running, uint64_t step)
{
    shares->ranked.count = shares->prefills.count = 0;
    for (size_t i = 0; i < queue->keys.count; i++) {
        lks_job_key *key = queue->keys.items[i];

        key->wanted = 0;
        key->closed = false;
        age(key, step);
    }
    for (size_t i = 0; i < running->count; i++)
        lks_shares_unseat(shares, running->items[i]);
    for (size_t i = 0; i < running->count; i++) {
        lks_job *job = running->items[i];
        const bool has_sibling = i > 0 && running->items[i - 1]->prompt == job->prompt;

        job->request->idle_since += job->request->weight == 0;
        job->tokens = 0;
        lks_shares_seat(shares, job, lks_shares_weigh(shares, job, has_sibling));
        LKS_PUSH(&shares->ranked, job);
    }
    sort_jobs(&shares->ranked, by_standing);
    set_levels(shares, queue);
    sort_jobs(&shares->ranked, by_level);
}

lks_job *lks_shares_victim(const lks_shares *shares, const lks_job *job, int64_t weight)
{
    const lks_job_key *key = job->request->key;

    for (size_t i = shares->ranked.count; i-- > 0;) {
        lks_job *other = shares->ranked.items[i];

        if (other->request->key == key)
            return lks_outranks(job->request->standing, other->standing) ? other : NULL;
        /* The other key must be left with no less than this one, or it would take its job back. */
        if (other->level >= key->weight + weight)
            return other;
    }
    return NULL;
}

static void remove_job(lks_jobs *jobs, const lks_job *job)
{
    size_t at = jobs->count - 1;

    while (jobs->items[at] != job)
        at--;
    memmove(jobs->items + at, jobs->items + at + 1, (--jobs->count - at) * sizeof(lks_job *));
}

static void add_wanted(const lks_job *job, int32_t tokens)
{
    job->request->wanted += tokens;
    job->request->key->wanted += tokens;
}

void lks_shares_drop(lks_shares *shares, lks_job *job)
{
    remove_job(&shares->ranked, job);
    if (job->tokens > 0 && job->left > 1) {
        remove_job(&shares->prefills, job);
        add_wanted(job, 1 - job->left);
    }
    lks_shares_unseat(shares, job);
}

/* Tokens. */

/* A part is about the fewest tokens that keep a GPU's GEMMs bound by arithmetic, so that a cut
 * costs little. More parts than this are a backlog, which large steps clear soonest. */
enum { PART_TOKENS = 512, MAX_PARTS = 4 };

static int32_t share_left(const lks_shares *shares, const lks_open_request *request)
{
    return (int32_t)LKS_MAX(LKS_CEIL_DIV(shares->step_tokens, LKS_SHARES) - request->wanted, 0);
}

void lks_shares_ask(lks_shares *shares, lks_job *job)
{
    job->tokens = 1;
    if (job->left == 1)
        return;
    job->in_share = LKS_MIN(job->left - 1, share_left(shares, job->request));
    LKS_PUSH(&shares->prefills, job);
    add_wanted(job, job->left - 1);
}

/* The tokens that the first round would deal before it came to a new prefill of this request. */
static int64_t wanted_ahead(const lks_shares *shares, const lks_open_request *request)
{
    int64_t tokens = 0;

    for (size_t i = 0; i < shares->prefills.count; i++) {
        const lks_job *job = shares->prefills.items[i];

        if (job->request->key == request->key &&
            job->standing.priority <= request->standing.priority)
            tokens += job->in_share;
    }
    return tokens;
}

lks_token_outlook lks_shares_outlook(const lks_shares *shares, const lks_open_request *request,
                                     int32_t spare)
{
    spare = LKS_MAX(spare, 1); /* A preemption gives its token back. */
    if (request->key->wanted < spare)
        return LKS_TOKENS_LEFT;
    if (wanted_ahead(shares, request) >= spare)
        return LKS_KEY_SPENT;
    return share_left(shares, request) > 0 ? LKS_TOKENS_LEFT : LKS_REQUEST_SPENT;
}

static bool has_stream(const lks_shares *shares)
{
    for (size_t i = 0; i < shares->ranked.count; i++)
        if (shares->ranked.items[i]->left == 1)
            return true;
    return false;
}

/* Every stream waits for the whole step. So while some run and no job waits, the prefills are
 * spread evenly over the next few steps. Returns how many of the spare tokens this one takes. */
static int32_t spread(const lks_shares *shares, const lks_queue *queue, int32_t spare)
{
    const int32_t given = (int32_t)shares->prefills.count;
    int64_t tokens = given;

    for (size_t i = 0; i < queue->keys.count; i++)
        tokens += queue->keys.items[i]->wanted;

    const int64_t parts = LKS_CEIL_DIV(tokens, PART_TOKENS);

    if (queue->n_waiting > 0 || parts < 2 || parts > MAX_PARTS || !has_stream(shares))
        return spare;
    return (int32_t)LKS_MIN(spare, LKS_CEIL_DIV(tokens, parts) - given);
}

/* Equal parts, but what one key does not want goes to the others. */
static void deal_to_keys(const lks_queue *queue, int32_t spare)
{
    lks_job_key *const *keys = queue->keys.items;
    int32_t wanting = 0;

    for (size_t i = 0; i < queue->keys.count; i++) {
        keys[i]->quota = 0;
        wanting += keys[i]->wanted > 0;
    }
    while (spare > 0 && wanting > 0) {
        const int32_t part = LKS_MAX(spare / wanting, 1);

        for (size_t i = 0; i < queue->keys.count; i++) {
            const int32_t tokens =
                (int32_t)LKS_MIN(keys[i]->wanted - keys[i]->quota, LKS_MIN(part, spare));

            keys[i]->quota += tokens;
            spare -= tokens;
            wanting -= tokens > 0 && keys[i]->quota == keys[i]->wanted;
        }
    }
}

static int by_priority(const void *left, const void *right)
{
    const lks_job *a = *(lks_job *const *)left, *b = *(lks_job *const *)right;

    if (a->standing.priority != b->standing.priority)
        return a->standing.priority < b->standing.priority ? -1 : 1;
    return a->id < b->id ? -1 : a->id > b->id;
}

static void give(lks_job *job, int32_t wanted)
{
    lks_job_key *key = job->request->key;
    const int32_t tokens = LKS_MIN(wanted, key->quota);

    job->tokens += tokens;
    key->quota -= tokens;
}

/* After one round of shares, the first in order takes all that it can. Further rounds would only
 * make every long prompt end as late as the last. */
void lks_shares_deal(lks_shares *shares, const lks_queue *queue, int32_t spare)
{
    lks_jobs *prefills = &shares->prefills;

    deal_to_keys(queue, spread(shares, queue, spare));
    sort_jobs(prefills, by_priority);
    for (size_t i = 0; i < prefills->count; i++)
        give(prefills->items[i], prefills->items[i]->in_share);
    for (size_t i = 0; i < prefills->count; i++) {
        lks_job *job = prefills->items[i];

        give(job, job->left - job->tokens);
        job->request->wanted = 0;
    }
}
