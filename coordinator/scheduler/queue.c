#include "coordinator/scheduler/queue.h"

#include <assert.h>

/* A key's heap of requests. */

static void put(lks_job_key *key, size_t at, lks_open_request *request)
{
    key->heap.items[at] = request;
    request->heap_index = at;
}

/* Puts the request into the heap, by way of the hole at `at`. */
static void sift(lks_job_key *key, size_t at, lks_open_request *request)
{
    lks_open_request **heap = key->heap.items;

    for (; at > 0 && lks_goes_before(request->standing, heap[(at - 1) / 2]->standing);
         at = (at - 1) / 2)
        put(key, at, heap[(at - 1) / 2]);
    for (size_t child; (child = 2 * at + 1) < key->heap.count; at = child) {
        if (child + 1 < key->heap.count &&
            lks_goes_before(heap[child + 1]->standing, heap[child]->standing))
            child++;
        if (lks_goes_before(request->standing, heap[child]->standing))
            break;
        put(key, at, heap[child]);
    }
    put(key, at, request);
}

void lks_queue_settle(lks_open_request *request)
{
    lks_job_key *key = request->key;
    const bool belongs = request->n_waiting > 0 && !request->passed_over;

    if (belongs && !request->in_heap) {
        request->heap_index = key->heap.count;
        LKS_PUSH(&key->heap, request);
    }
    if (belongs)
        sift(key, request->heap_index, request);
    else if (request->in_heap && request->heap_index < --key->heap.count)
        sift(key, request->heap_index, key->heap.items[key->heap.count]);
    request->in_heap = belongs;
}

lks_job *lks_queue_next(const lks_queue *queue)
{
    const lks_open_request *best = NULL;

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

/* A request's jobs count towards the limit only up to its share. */
static void count_waiting(lks_queue *queue, lks_open_request *request, size_t n_waiting)
{
    const size_t share = LKS_CEIL_DIV(queue->limit, LKS_SHARES);

    request->key->counted =
        request->key->counted - LKS_MIN(request->n_waiting, share) + LKS_MIN(n_waiting, share);
    queue->n_waiting = queue->n_waiting - request->n_waiting + n_waiting;
    request->n_waiting = n_waiting;
    lks_queue_settle(request);
}

void lks_queue_take(lks_queue *queue, lks_job *job)
{
    TAILQ_REMOVE(&job->request->waiting, job, link);
    count_waiting(queue, job->request, job->request->n_waiting - 1);
}

void lks_queue_put_back(lks_queue *queue, lks_job *job)
{
    TAILQ_INSERT_HEAD(&job->request->waiting, job, link);
    count_waiting(queue, job->request, job->request->n_waiting + 1);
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
    /* A key with nothing waiting may send any request, or a large one could never run. */
    return own == 0 || all + choices <= queue->limit || own + choices <= queue->limit / sharers;
}

/* Keys and requests. */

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
        TAILQ_INIT(&key->requests);
        LKS_PUSH(&queue->keys, key);
    }
    return queue->keys.items[at];
}

static void free_key(lks_job_key *key)
{
    free(key->heap.items);
    free(key);
}

void lks_queue_open(lks_queue *queue, lks_job *job)
{
    lks_open_request *request = job->request;

    if (request->n_open++ == 0) {
        request->key = open_key(queue, request->api_key);
        TAILQ_INIT(&request->waiting);
        TAILQ_INSERT_TAIL(&request->key->requests, request, link);
    }
    TAILQ_INSERT_TAIL(&request->waiting, job, link);
    count_waiting(queue, request, request->n_waiting + 1);
}

void lks_queue_close(lks_queue *queue, const lks_job *job)
{
    lks_open_request *request = job->request;
    lks_job_key *key = request->key;

    if (--request->n_open > 0)
        return;
    TAILQ_REMOVE(&key->requests, request, link);
    if (!TAILQ_EMPTY(&key->requests))
        return;

    const size_t at = find_key(queue, key->number);

    queue->keys.items[at] = queue->keys.items[--queue->keys.count];
    free_key(key);
}

void lks_queue_free(lks_queue *queue)
{
    for (size_t i = 0; i < queue->keys.count; i++)
        free_key(queue->keys.items[i]);
    free(queue->keys.items);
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
