/* Plays a script, and puts the engine's reports together from those of its steps. */
#include "coordinator/engine/replay/replay.h"

#include <assert.h>

#include "coordinator/engine/replay/rebuild.h"

/* What a StepDone says of one row of logits. */
typedef struct {
    int32_t token;
    float logprob;
    uint32_t finish, rank, n_top;
    size_t first_top;
} report_row;

struct lks_replay {
    bool isolate;
    lks_script script; /* its own steps, and then the deferred ones */
    size_t n_own, n_sent, n_reported;
    Lks__Wire__Step *step; /* the last one given out */

    /* The report of the engine's oldest step, as far as it is known. */
    LKS_VEC(report_row) rows;
    LKS_VEC(int32_t) top_tokens;
    LKS_VEC(float) top_logprobs;
    lks_u32_list accepted;
    LKS_VEC(uint8_t) routes;
    Lks__Wire__StepDone done; /* the last one given out */
};

int32_t lks_replay_spare_pages(const lks_engine_config *config)
{
    int32_t sliding = 0;

    for (int32_t g = 0; g < config->n_groups; g++)
        sliding += config->windows[g] > 0 && config->windows[g] < config->max_model_len;
    return sliding * (LKS_MAX_PAGE_SIZE / config->page_size + 1);
}

void lks_replay_forget_cache(lks_engine *engine)
{
    lks_sequence *seq;

    for (size_t cursor = 0; (seq = lks_id_map_next(&engine->sequences, &cursor));) {
        seq->published = 0;
        /* A fork that has yet to run has lost the recurrent state that it would start from. It
         * keeps its pages, and writes them from the start. */
        if (engine->config.state_pages && seq->slot == LKS_NO_SLOT)
            seq->computed = 0;
    }
    lks_pool_clear(engine->pool);
}

lks_replay *lks_replay_create(lks_engine *engine, bool isolate)
{
    const int32_t device_pages = engine->config.n_pages + lks_replay_spare_pages(&engine->config);
    lks_replay *replay = lks_alloc(1, sizeof *replay);

    lks_replay_forget_cache(engine);
    lks_rebuild_script(engine, device_pages, isolate, &replay->script);
    replay->isolate = isolate;
    replay->n_own = replay->script.count;
    return replay;
}

static void drop_step(lks_replay *replay)
{
    if (replay->step)
        lks__wire__step__free_unpacked(replay->step, NULL);
    replay->step = NULL;
}

static void drop_report(Lks__Wire__StepDone *done)
{
    void *buffers[] = {done->tokens,       done->logprobs,   done->finishes,
                       done->ranks,        done->top_counts, done->top_tokens,
                       done->top_logprobs, done->accepted,   done->routes.data};

    for (size_t i = 0; i < LKS_COUNT(buffers); i++)
        free(buffers[i]);
    lks__wire__step_done__init(done);
}

void lks_replay_destroy(lks_replay *replay)
{
    if (!replay)
        return;
    for (size_t i = 0; i < replay->script.count; i++) {
        lks_buf_free(&replay->script.items[i].packed);
        free(replay->script.items[i].results.items);
    }
    drop_step(replay);
    drop_report(&replay->done);
    free(replay->script.items);
    free(replay->rows.items);
    free(replay->top_tokens.items);
    free(replay->top_logprobs.items);
    free(replay->accepted.items);
    free(replay->routes.items);
    free(replay);
}

void lks_replay_defer(lks_replay *replay, const Lks__Wire__Step *step)
{
    lks_script_step deferred = {0};

    lks_script_pack(step, &deferred.packed);
    LKS_PUSH(&replay->script, deferred);
}

bool lks_replay_finished(const lks_replay *replay)
{
    return replay->n_reported == replay->n_own;
}

Lks__Wire__Step *lks_replay_next(lks_replay *replay)
{
    const size_t ahead = replay->isolate ? 1 : LKS_MAX_IN_FLIGHT;
    const size_t end = lks_replay_finished(replay)
                           ? replay->script.count
                           : LKS_MIN(replay->n_reported + ahead, replay->n_own);

    drop_step(replay);
    if (replay->n_sent < end) {
        lks_buf *packed = &replay->script.items[replay->n_sent++].packed;

        replay->step = lks__wire__step__unpack(NULL, packed->size, (uint8_t *)packed->data);
        lks_buf_free(packed);
    }
    return replay->step;
}

/* A row that no run fills gets token -1, as the device reports for a run that it drops. */
static void make_room(lks_replay *replay, size_t rows, size_t rounds)
{
    while (replay->rows.count < rows)
        LKS_PUSH(&replay->rows, (report_row){.token = -1});
    while (replay->accepted.count < rounds)
        LKS_PUSH(&replay->accepted, 0);
}

static void keep_rows(lks_replay *replay, const lks_script_step *step,
                      const Lks__Wire__StepDone *done)
{
    size_t row = 0, tops = 0;

    for (size_t i = 0; i < step->results.count; i++) {
        const lks_script_result to = step->results.items[i];

        make_room(replay, to.first_row + to.n_rows, to.is_round ? to.index + 1 : 0);
        if (to.is_round)
            replay->accepted.items[to.index] = done->accepted[i];
        for (size_t j = 0; j < to.n_rows; j++, row++) {
            report_row *p = &replay->rows.items[to.first_row + j];

            p->token = done->tokens[row];
            p->logprob = done->logprobs[row];
            p->finish = done->finishes[row];
            p->rank = done->n_ranks ? done->ranks[row] : 0;
            p->first_top = replay->top_tokens.count;
            for (; done->n_ranks && p->n_top < done->top_counts[row]; p->n_top++, tops++) {
                LKS_PUSH(&replay->top_tokens, done->top_tokens[tops]);
                LKS_PUSH(&replay->top_logprobs, done->top_logprobs[tops]);
            }
        }
    }
}

/* A run that was not run again has no result, so its routes are just zeros. */
static void make_room_for_routes(lks_replay *replay, size_t bytes)
{
    if (bytes <= replay->routes.count)
        return;
    LKS_RESERVE(&replay->routes, bytes);
    memset(replay->routes.items + replay->routes.count, 0, bytes - replay->routes.count);
    replay->routes.count = bytes;
}

static void keep_routes(lks_replay *replay, const lks_script_step *step, const uint8_t *routes)
{
    for (size_t i = 0; i < step->results.count; i++) {
        const lks_script_result to = step->results.items[i];

        if (to.route_bytes == 0)
            continue;
        make_room_for_routes(replay, to.first_route_byte + to.route_bytes);
        memcpy(replay->routes.items + to.first_route_byte, routes, to.route_bytes);
        routes += to.route_bytes;
    }
}

/* The report takes the buffer over. */
static void write_routes(lks_replay *replay, size_t bytes)
{
    make_room_for_routes(replay, bytes);
    replay->done.routes = (ProtobufCBinaryData){bytes, replay->routes.items};
    memset(&replay->routes, 0, sizeof replay->routes);
}

#define ALLOCATE(done, field, count)                                                               \
    ((done)->n_##field = (count), (done)->field = lks_alloc(count, sizeof *(done)->field))

static void write_report(lks_replay *replay, size_t rows, size_t rounds)
{
    Lks__Wire__StepDone *done = &replay->done;
    size_t tops = 0;

    make_room(replay, rows, rounds);
    for (size_t row = 0; row < rows; row++)
        tops += replay->rows.items[row].n_top;
    drop_report(done);
    ALLOCATE(done, tokens, rows);
    ALLOCATE(done, logprobs, rows);
    ALLOCATE(done, finishes, rows);
    ALLOCATE(done, ranks, rows);
    ALLOCATE(done, top_counts, rows);
    ALLOCATE(done, top_tokens, tops);
    ALLOCATE(done, top_logprobs, tops);
    tops = 0;
    for (size_t row = 0; row < rows; row++) {
        const report_row *p = &replay->rows.items[row];

        done->tokens[row] = p->token;
        done->logprobs[row] = p->logprob;
        done->finishes[row] = p->finish;
        done->ranks[row] = p->rank;
        done->top_counts[row] = p->n_top;
        for (size_t i = p->first_top; i < p->first_top + p->n_top; i++, tops++) {
            done->top_tokens[tops] = replay->top_tokens.items[i];
            done->top_logprobs[tops] = replay->top_logprobs.items[i];
        }
    }
    ALLOCATE(done, accepted, rounds);
    for (size_t i = 0; i < rounds; i++)
        done->accepted[i] = replay->accepted.items[i];
    replay->rows.count = replay->accepted.count = 0;
    replay->top_tokens.count = replay->top_logprobs.count = 0;
}

lks_status lks_replay_take(lks_replay *replay, const Lks__Wire__StepDone *done,
                           Lks__Wire__StepDone **out, lks_error *err)
{
    const lks_script_step *step = &replay->script.items[replay->n_reported];
    size_t rows = 0, rounds = 0, route_bytes = 0;

    assert(replay->n_reported < replay->n_sent && !lks_replay_finished(replay));
    *out = NULL;
    for (size_t i = 0; i < step->results.count; i++) {
        rows += step->results.items[i].n_rows;
        rounds += step->results.items[i].is_round;
        route_bytes += step->results.items[i].route_bytes;
    }
    if (!lks_report_has_shape(done, rows) || done->n_accepted != rounds ||
        done->routes.len != route_bytes)
        return lks_fail(err, LKS_EWORKER, "a report does not hold its %zu rows", rows);
    keep_rows(replay, step, done);
    keep_routes(replay, step, done->routes.data);
    replay->n_reported++;
    if (step->completes) {
        write_report(replay, step->engine_rows, step->engine_rounds);
        write_routes(replay, step->engine_route_bytes);
        replay->done.device_seconds = done->device_seconds;
        *out = &replay->done;
    }
    return LKS_OK;
}

bool lks_replay_suspect(const lks_replay *replay, uint64_t *id)
{
    if (!replay->isolate || lks_replay_finished(replay) || replay->n_reported == replay->n_sent)
        return false;
    *id = replay->script.items[replay->n_reported].last_id;
    return replay->script.items[replay->n_reported].n_runs > 0;
}

void lks_engine_poison(lks_engine *engine, uint64_t id)
{
    const lks_sequence *culprit = lks_engine_find(engine, id);
    lks_sequence *seq;

    if (!culprit)
        return;
    engine->poison_request = culprit->sampling->request_id;
    for (size_t cursor = 0; (seq = lks_id_map_next(&engine->sequences, &cursor));) {
        if (seq == culprit || lks_of_poison_request(engine, seq)) {
            lks_sequence_drop_pages(seq, engine->pool);
            seq->poisoned = true;
        }
    }
}
