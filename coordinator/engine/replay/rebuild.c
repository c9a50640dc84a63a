/* Chooses the runs of a replay, in this order:
 *
 *   1. Runs in flight whose sequences were preempted since. They have no pages, so they come while
 *      every page is still empty.
 *   2. The KV of each sequence that holds pages, up to its first run in flight. With recurrent
 *      state, each is computed from its start, as none is saved any more.
 *   3. The slots.
 *   4. The other runs in flight, step by step.
 *
 * It goes by the pages that sequences hold now. So it need not repeat what a step in flight has
 * freed, shared or copied: only that step's runs. */
#include "coordinator/engine/replay/rebuild.h"

#include <assert.h>

#include "coordinator/engine/routes.h"

/* What the steps so far leave in a page. A spare one may be used as scratch. */
typedef enum { PAGE_SPARE, PAGE_PARTIAL, PAGE_FULL } page_state;

typedef LKS_VEC(int32_t) page_list;

typedef struct {
    const lks_sequence *seq;
    int32_t computed; /* before its runs in flight */
} holder;

typedef struct {
    lks_engine *engine;
    const lks_engine_config *config;
    lks_script_writer writer;
    int32_t n_pages; /* of the device */
    uint8_t *pages;  /* a page_state for each */

    /* For the sequence being computed. */
    page_list scratch;                     /* spare pages that no ring has yet */
    page_list rings[LKS_MAX_CACHE_GROUPS]; /* the pages that each table goes round */
    page_list tables[LKS_MAX_CACHE_GROUPS];
    page_list state; /* if it has no pages of its own for that */
} rebuild;

static const lks_flight *flight_at(const rebuild *r, int32_t age)
{
    return lks_engine_flight(r->engine, lks_engine_oldest_step(r->engine) + (uint64_t)age);
}

/* Finds up to `most` spare pages. It looks from the end, where the pages are that the engine hands
 * out last, or never. */
static void find_scratch(rebuild *r, int64_t most)
{
    r->scratch.count = 0;
    for (int32_t page = r->n_pages - 1; page >= 0 && (int64_t)r->scratch.count < most; page--)
        if (r->pages[page] == PAGE_SPARE)
            LKS_PUSH(&r->scratch, page);
}

static void take_scratch(rebuild *r, page_list *list, size_t n_pages)
{
    assert(n_pages <= r->scratch.count);
    for (; n_pages > 0; n_pages--) {
        const int32_t page = r->scratch.items[--r->scratch.count];

        LKS_PUSH(list, page);
    }
}

/* Deals the scratch pages in turn to the rings of the groups that have pages behind a window. */
static void share_scratch(rebuild *r, const lks_footprint *kept)
{
    for (bool taken = true; taken;) {
        taken = false;
        for (int32_t g = 0; g < r->config->n_groups && r->scratch.count > 0; g++) {
            if (kept->behind[g] > 0) {
                take_scratch(r, &r->rings[g], 1);
                taken = true;
            }
        }
    }
}

/* The scratch pages with which every ring has room for a whole step beside its window. */
static int64_t ample_scratch(const rebuild *r)
{
    return lks_pages_needed(r->config, 0, r->config->max_step_tokens) +
           2 * (int64_t)r->config->n_groups;
}

/* A key depends on every token before it, so the pages behind a window are needed once more. They
 * pass through a ring: the group's table repeats a few pages, each of which is overwritten once the
 * window has left it.
 *
 * Computes `seq` from its start to `end`. On entry, each ring has the pages that the entries of
 * `kept` must end up in. Returns the slot. */
static int32_t compute_in_rings(rebuild *r, const lks_sequence *seq, const lks_footprint *kept,
                                int32_t end)
{
    int32_t periods[LKS_MAX_CACHE_GROUPS] = {0};
    lks_sequence copy = *seq;

    share_scratch(r, kept);
    for (int32_t g = 0; g < r->config->n_groups; g++) {
        const int32_t period = periods[g] = (int32_t)r->rings[g].count;

        assert(period > 0);
        r->tables[g].count = 0;
        for (int32_t i = -kept->behind[g]; i < kept->length - kept->behind[g]; i++)
            LKS_PUSH(&r->tables[g], r->rings[g].items[(i % period + period) % period]);
        copy.tables[g] = r->tables[g].items;
        r->rings[g].count = 0;
    }
    copy.held = (lks_footprint){.length = kept->length};
    copy.computed = 0;
    if (!copy.state.pages)
        copy.state.pages = r->state.items;
    lks_script_writer_compute(&r->writer, &copy, end, periods);
    return copy.slot;
}

/* Where a sequence's first run in flight starts. run->start was set before the round ahead of it
 * was reported, and lacks the drafts that this accepted. */
static int32_t true_start(const lks_flight_run *run)
{
    return run->samples ? run->seq->length - run->n_tokens : run->start;
}

/* The run fitted the pool when it was planned, so the spare pages suffice. */
static void redo_preempted_run(rebuild *r, const lks_flight_run *run)
{
    const lks_engine_config *config = r->config;
    const int32_t start = true_start(run), end = start + run->n_tokens + run->n_drafts;
    lks_footprint kept = lks_footprint_at(config, start);

    /* A draft model that is catching up writes further back. */
    kept.behind[0] = LKS_MIN(kept.behind[0], (start - run->draft_lag) / config->page_size);
    find_scratch(r, lks_pages_held(config, &kept) + lks_pages_needed(config, kept.length, end) +
                        ample_scratch(r) + config->state_pages);
    kept.length = lks_table_length(config, end);
    for (int32_t g = 0; g < config->n_groups; g++)
        take_scratch(r, &r->rings[g], (size_t)(kept.length - kept.behind[g]));
    r->state.count = 0;
    take_scratch(r, &r->state, (size_t)config->state_pages);

    const int32_t slot = compute_in_rings(r, run->seq, &kept, start);

    lks_script_writer_flush(&r->writer);
    lks_script_writer_redo(&r->writer, run, slot);
    lks_script_writer_flush(&r->writer);
}

static void redo_preempted(rebuild *r, const lks_flight *flight)
{
    for (size_t i = 0; i < flight->count; i++)
        if (!lks_flight_run_skipped(&flight->items[i]) && flight->items[i].seq->slot == LKS_NO_SLOT)
            redo_preempted_run(r, &flight->items[i]);
}

static void redo_resident(rebuild *r, const lks_flight *flight, bool rounds)
{
    for (size_t i = 0; i < flight->count; i++) {
        const lks_flight_run *run = &flight->items[i];

        if (!lks_flight_run_skipped(run) && run->seq->slot != LKS_NO_SLOT &&
            (run->n_drafts > 0) == rounds)
            lks_script_writer_redo(&r->writer, run, run->seq->slot);
    }
}

static void redo_step(rebuild *r, const lks_flight *flight)
{
    lks_script_step *last = &r->writer.step;

    redo_resident(r, flight, true);
    redo_resident(r, flight, false);
    last->completes = true;
    last->engine_route_bytes = lks_routes_bytes(r->config, flight);
    for (size_t i = 0; i < flight->count; i++) {
        last->engine_rows += (size_t)flight->items[i].n_logits + (size_t)flight->items[i].n_drafts;
        last->engine_rounds += flight->items[i].n_drafts > 0;
    }
    lks_script_writer_end(&r->writer);
}

/* Notes what the holder's pages have, once it is computed from entry `first` on. */
static void mark_pages(rebuild *r, const holder *h, int32_t first)
{
    const lks_sequence *seq = h->seq;
    const int32_t page_size = r->config->page_size;

    for (int32_t g = 0; g < r->config->n_groups; g++)
        for (int32_t i = LKS_MAX(first, seq->held.behind[g]); i * page_size < h->computed; i++)
            r->pages[seq->tables[g][i]] =
                (i + 1) * page_size <= h->computed ? PAGE_FULL : PAGE_PARTIAL;
}

static void compute_from_start(rebuild *r, const holder *h)
{
    const lks_sequence *seq = h->seq;
    lks_footprint kept = seq->held;

    kept.length = lks_table_length(r->config, h->computed);
    mark_pages(r, h, 0);
    find_scratch(r, ample_scratch(r));
    for (int32_t g = 0; g < r->config->n_groups; g++)
        for (int32_t i = kept.behind[g]; i < kept.length; i++)
            LKS_PUSH(&r->rings[g], seq->tables[g][i]);
    compute_in_rings(r, seq, &kept, h->computed);
}

/* The first entry that some group lacks. Earlier holders have computed the shared ones before it.
 */
static int32_t first_missing(const rebuild *r, const holder *h)
{
    int32_t first = lks_table_length(r->config, h->computed);

    for (int32_t g = 0; g < r->config->n_groups; g++)
        for (int32_t i = h->seq->held.behind[g]; i < first; i++)
            if (r->pages[h->seq->tables[g][i]] != PAGE_FULL)
                first = i;
    return first;
}

static void compute_pages(rebuild *r, const holder *h)
{
    const int32_t first = r->config->state_pages ? 0 : first_missing(r, h);
    int32_t periods[LKS_MAX_CACHE_GROUPS];
    lks_sequence copy = *h->seq;

    copy.computed = first * r->config->page_size;
    if (copy.computed >= h->computed)
        return;
    if (!lks_can_run_from(r->config, &copy.held, copy.computed)) {
        compute_from_start(r, h);
        return;
    }
    for (size_t g = 0; g < LKS_COUNT(periods); g++)
        periods[g] = copy.held.length; /* No page repeats. */
    mark_pages(r, h, first);
    lks_script_writer_compute(&r->writer, &copy, h->computed, periods);
}

static int by_id(const void *a, const void *b)
{
    const uint64_t x = ((const holder *)a)->seq->id, y = ((const holder *)b)->seq->id;

    return (x > y) - (x < y);
}

static int32_t most_behind(const holder *h)
{
    int32_t most = 0;

    for (int32_t g = 0; g < h->seq->config->n_groups; g++)
        most = LKS_MAX(most, h->seq->held.behind[g]);
    return most;
}

/* Those with most behind their windows go first, while most pages are spare. */
static int by_turn(const void *a, const void *b)
{
    const int32_t more = most_behind(b) - most_behind(a);

    return more ? more : by_id(a, b);
}

/* The sequences that hold pages, in their turn. */
static holder *find_holders(const rebuild *r, size_t *count)
{
    holder *all = lks_alloc(r->engine->sequences.count, sizeof *all);
    const lks_sequence *seq;

    *count = 0;
    for (size_t cursor = 0; (seq = lks_id_map_next(&r->engine->sequences, &cursor));)
        if (seq->held.length > 0)
            all[(*count)++] = (holder){seq, seq->computed};
    qsort(all, *count, sizeof *all, by_id);
    for (int32_t age = r->engine->load.in_flight - 1; age >= 0; age--) {
        const lks_flight *flight = flight_at(r, age);

        for (size_t i = 0; i < flight->count; i++) {
            const lks_flight_run *run = &flight->items[i];
            holder *h = bsearch(&(holder){.seq = run->seq}, all, *count, sizeof *all, by_id);

            if (h && !lks_flight_run_skipped(run))
                h->computed = true_start(run);
        }
    }
    qsort(all, *count, sizeof *all, by_turn);
    return all;
}

static void restore_sequences(rebuild *r)
{
    size_t count;
    holder *holders = find_holders(r, &count);

    for (size_t i = 0; i < count; i++)
        compute_pages(r, &holders[i]);
    lks_script_writer_flush(&r->writer);
    for (size_t i = 0; i < count; i++) {
        lks_sequence copy = *holders[i].seq;

        copy.computed = holders[i].computed;
        if (copy.slot != LKS_NO_SLOT && copy.finish == LKS_REASON_NONE)
            lks_script_writer_admit(&r->writer, &copy);
    }
    free(holders);
}

void lks_rebuild_script(lks_engine *engine, int32_t device_pages, bool isolate, lks_script *out)
{
    rebuild r = {.engine = engine,
                 .config = &engine->config,
                 .writer = lks_script_writer_open(&engine->config, device_pages, isolate, out),
                 .n_pages = device_pages};

    r.pages = lks_alloc((size_t)r.n_pages, sizeof *r.pages);
    r.writer.redone = lks_engine_oldest_step(engine);
    /* A preemption is a step of its own, so only the oldest step can have runs of
     * sequences that are preempted now. */
    if (engine->load.in_flight > 0)
        redo_preempted(&r, flight_at(&r, 0));
    restore_sequences(&r);
    for (int32_t age = 0; age < engine->load.in_flight; age++, r.writer.redone++)
        redo_step(&r, flight_at(&r, age));
    lks_script_writer_close(&r.writer);
    free(r.pages);
    free(r.scratch.items);
    free(r.state.items);
    for (size_t g = 0; g < LKS_MAX_CACHE_GROUPS; g++) {
        free(r.rings[g].items);
        free(r.tables[g].items);
    }
}
