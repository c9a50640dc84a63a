#include "coordinator/scheduler/queue.h"

#include <assert.h>

/* A key's heap of calls. */

static void put(lks_job_key *key, size_t at, lks_job_call *call)
{
    key->heap.items[at] = call;
    call->heap_index = at;
}

/* Puts the call into the heap, by way of the hole at `at`. */
static void sift(lks_job_key *key, size_t at, lks_job_call *call)
{
    lks_job_call **heap = key->heap.items;

    for (; at > 0 && lks_goes_before(call->standing, heap[(at - 1) / 2]->standing);
         at = (at - 1) / 2)
        put(key, at, heap[(at - 1) / 2]);
    for (size_t child; (child = 2 * at + 1) < key->heap.count; at = child) {
        if (child + 1 < key->heap.count &&
            lks_goes_before(heap[child + 1]->standing, heap[child]->standing))
            child++;
        if (lks_goes_before(call->standing, heap[child]->standing))
            break;
        put(key, at, heap[child]);
    }
    put(key, at, call);
}

void lks_queue_settle(lks_job_call *call)
{
    lks_job_key *key = call->key;
    const bool belongs = call->n_waiting > 0 && !call->passed_over;

    if (belongs && !call->in_heap) {
        call->heap_index = key->heap.count;
        LKS_PUSH(&key->heap, call);
    }
    if (belongs)
        sift(key, call->heap_index, call);
    else if (call->in_heap && call->heap_index < --key->heap.count)
        sift(key, call->heap_index, key->heap.items[key->heap.count]);
    call->in_heap = belongs;
}

lks_job *lks_queue_next(const lks_queue *queue)
{
    const lks_job_call *best = NULL;

    for (size_t i = 0; i < queue->keys.count; i++) {
        const lks_job_key *key = queue->keys.items[i];

        if (key->closed || key->heap.count == 0)
            continue;
        if (!best || key->weight < best->key->weight ||
            (key->weight == best->key->weight &&
             key->heap.items[0]->standing.arrival < best->standing.arrival))
            best = key->heap.items[0];
    }
    return best ? TAILQ_FIRST(&best->waiting) : NULL;
}

/* Waiting jobs. */

/* A call's jobs count towards the limit only up to its share. */
static void count_waiting(lks_queue *queue, lks_job_call *call, size_t n_waiting)
{
    const size_t share = LKS_CEIL_DIV(queue->limit, LKS_SHARES);

    call->key->counted =
        call->key->counted - LKS_MIN(call->n_waiting, share) + LKS_MIN(n_waiting, share);
    queue->n_waiting = queue->n_waiting - call->n_waiting + n_waiting;
    call->n_waiting = n_waiting;
    lks_queue_settle(call);
}

void lks_queue_open(lks_queue *queue, lks_job *job)
{
    job->call->n_open++;
    TAILQ_INSERT_TAIL(&job->call->waiting, job, link);
    count_waiting(queue, job->call, job->call->n_waiting + 1);
}

void lks_queue_take(lks_queue *queue, lks_job *job)
{
    TAILQ_REMOVE(&job->call->waiting, job, link);
    count_waiting(queue, job->call, job->call->n_waiting - 1);
}

void lks_queue_put_back(lks_queue *queue, lks_job *job)
{
    TAILQ_INSERT_HEAD(&job->call->waiting, job, link);
    count_waiting(queue, job->call, job->call->n_waiting + 1);
}

bool lks_queue_has_room(const lks_queue *queue, int32_t api_key, size_t choices)
{
    size_t all = 0, own = 0, sharers = 1;

    for (size_t i = 0; i < queue->keys.count; i++) {
        const lks_job_key *key = queue->keys.items[i];

        all += key->counted;
        if (key->number == api_key)
            own = key->counted;
        else
            sharers += key->counted > 0;
    }
    /* A key with nothing waiting may send any call, or a large one could never run. */
    return own == 0 || all + choices <= queue->limit || own + choices <= queue->limit / sharers;
}

/* Keys and calls. */

static size_t find_key(const lks_queue *queue, int32_t number)
{
    size_t at = 0;

    while (at < queue->keys.count && queue->keys.items[at]->number != number)
        at++;
    return at;
}

static lks_job_key *open_key(lks_queue *queue, int32_t number)
{
    const size_t at = find_key(queue, number);

    if (at == queue->keys.count) {
        lks_job_key *key = lks_alloc(1, sizeof *key);

        key->number = number;
        TAILQ_INIT(&key->calls);
        LKS_PUSH(&queue->keys, key);
    }
    return queue->keys.items[at];
}

static void free_key(lks_job_key *key)
{
    free(key->heap.items);
    free(key);
}

lks_job_call *lks_queue_call(lks_queue *queue, int32_t api_key, uint64_t family, int64_t priority,
                             uint64_t step)
{
    lks_job_call *call = lks_id_map_get(&queue->calls, family);

    if (call)
        return call;
    call = lks_alloc(1, sizeof *call);
    call->key = open_key(queue, api_key);
    call->standing = (lks_standing){.priority = priority, .arrival = family};
    call->idle_since = step;
    TAILQ_INIT(&call->waiting);
    TAILQ_INSERT_TAIL(&call->key->calls, call, link);
    lks_id_map_add(&queue->calls, family, call);
    return call;
}

void lks_queue_close(lks_queue *queue, const lks_job *job)
{
    lks_job_call *call = job->call;
    lks_job_key *key = call->key;

    if (--call->n_open > 0)
        return;
    lks_id_map_remove(&queue->calls, call->standing.arrival);
    TAILQ_REMOVE(&key->calls, call, link);
    free(call);
    if (!TAILQ_EMPTY(&key->calls))
        return;

    const size_t at = find_key(queue, key->number);

    queue->keys.items[at] = queue->keys.items[--queue->keys.count];
    free_key(key);
}

void lks_queue_free(lks_queue *queue)
{
    lks_job_call *call;

    for (size_t cursor = 0; (call = lks_id_map_next(&queue->calls, &cursor));)
        free(call);
    for (size_t i = 0; i < queue->keys.count; i++)
        free_key(queue->keys.items[i]);
    free(queue->keys.items);
    lks_id_map_free(&queue->calls);
}

/* How many of the list arrived before the job. */
static size_t place_in(const lks_jobs *list, const lks_job *job)
{
    size_t low = 0, high = list->count;

    while (low < high) {
        const size_t middle = low + (high - low) / 2;

        if (list->items[middle]->id < job->id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void lks_job_list_add(lks_jobs *list, lks_job *job)
{
    const size_t at = place_in(list, job);

    LKS_RESERVE(list, list->count + 1);
    memmove(list->items + at + 1, list->items + at, (list->count++ - at) * sizeof(lks_job *));
    list->items[at] = job;
}

void lks_job_list_remove(lks_jobs *list, const lks_job *job)
{
    const size_t at = place_in(list, job);

    assert(at < list->count && list->items[at] == job);
    memmove(list->items + at, list->items + at + 1, (--list->count - at) * sizeof(lks_job *));
}
