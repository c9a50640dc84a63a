/* Times the scheduler and the engine alone: planning a step, packing its message, and taking in its
 * report. A stand-in for the device answers at once. Prints a line of JSON for each case, with
 * the time of this thread's CPU. */
#include <stdio.h>
#include <time.h>

#include "base/mem.h"
#include "coordinator/scheduler/scheduler.h"

enum { SEQS = 256, STEP_TOKENS = 8192, MAX_LENGTH = 4096, VOCAB = 128256 };

typedef struct {
    Lks__Wire__StepDone done;
    int32_t tokens[SEQS];
    float logprobs[SEQS];
    uint32_t finishes[SEQS];
} report;

typedef struct {
    lks_engine *engine;
    lks_scheduler *scheduler;
    LKS_VEC(uint8_t) packed;
    uint32_t to_go[SEQS]; /* for each slot, the tokens that it has yet to sample */
    report reports[LKS_MAX_IN_FLIGHT];
    uint64_t sent, reported, random;
} bench;

static double cpu_seconds(void)
{
    struct timespec t;

    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

static void check(lks_status status, const lks_error *err)
{
    if (status != LKS_OK) {
        fprintf(stderr, "%s\n", err->message);
        exit(1);
    }
}

static int32_t random_token(bench *b)
{
    b->random = b->random * 6364136223846793005 + 1442695040888963407;
    return (int32_t)((b->random >> 33) % VOCAB);
}

static bench *start(void)
{
    const lks_engine_config config = {.vocab = VOCAB,
                                      .max_model_len = MAX_LENGTH,
                                      .max_seqs = SEQS,
                                      .max_step_tokens = STEP_TOKENS,
                                      .page_size = 16,
                                      .n_groups = 1,
                                      .n_pages = 1 << 15,
                                      .prefix_caching = true};
    bench *b = lks_alloc(1, sizeof *b);
    lks_error err;

    check(lks_engine_create(&config, &b->engine, &err), &err);
    b->scheduler = lks_scheduler_create(b->engine);
    return b;
}

static void stop(bench *b)
{
    lks_scheduler_destroy(b->scheduler);
    lks_engine_destroy(b->engine);
    free(b->packed.items);
    free(b);
}

static void submit(bench *b, int32_t length, int32_t max_tokens)
{
    lks_sampling sampling = lks_sampling_defaults();
    int32_t prompt[MAX_LENGTH];
    lks_open_request *request = lks_scheduler_open(b->scheduler, 0, 0);
    lks_error err;

    for (int32_t i = 0; i < length; i++)
        prompt[i] = random_token(b);
    sampling.max_tokens = max_tokens;
    check(lks_scheduler_add(b->scheduler, request, prompt, (size_t)length, &sampling, 1, &err),
          &err);
}

static void answer(bench *b, const Lks__Wire__Step *step)
{
    report *r = &b->reports[b->sent++ % LKS_MAX_IN_FLIGHT];
    size_t n = 0;

    for (size_t i = 0; i < step->n_admits; i++)
        b->to_go[step->admits[i]->slot] =
            step->admits[i]->max_length - (uint32_t)step->admits[i]->n_tokens;
    for (size_t i = 0; i < step->n_run_slots; i++) {
        if (step->run_logits[i] == 0)
            continue;
        r->tokens[n] = random_token(b);
        r->finishes[n++] = --b->to_go[step->run_slots[i]] ? LKS_REASON_NONE : LKS_REASON_LENGTH;
    }
    lks__wire__step_done__init(&r->done);
    r->done.number = step->number;
    r->done.tokens = r->tokens;
    r->done.logprobs = r->logprobs;
    r->done.finishes = r->finishes;
    r->done.n_tokens = r->done.n_logprobs = r->done.n_finishes = n;
}

/* Fills the pipeline and takes one report. False once there is nothing left to do. */
static bool turn(bench *b)
{
    const Lks__Wire__Step *step;
    const lks_result *result;
    lks_error err;

    while ((step = lks_scheduler_next(b->scheduler))) {
        LKS_RESERVE(&b->packed, lks__wire__step__get_packed_size(step));
        lks__wire__step__pack(step, b->packed.items);
        answer(b, step);
    }
    if (b->reported == b->sent)
        return false;
    check(lks_scheduler_finish(b->scheduler, &b->reports[b->reported++ % LKS_MAX_IN_FLIGHT].done,
                               &err),
          &err);
    for (lks_job *job; (job = lks_scheduler_poll(b->scheduler, &result));)
        if (job->request->n_open == 0)
            lks_scheduler_close(b->scheduler, job->request);
    return true;
}

static void time_decode_steps(int queued)
{
    const int warm_up = 40, steps = 800;
    bench *b = start();
    double began;

    for (int i = 0; i < SEQS + queued; i++)
        submit(b, 1024, 1000);
    for (int i = 0; i < warm_up; i++)
        turn(b);
    began = cpu_seconds();
    for (int i = 0; i < steps; i++)
        turn(b);
    printf("{\"work\": \"step\", \"sequences\": %zu, \"queued\": %d, \"seconds\": %.3g}\n",
           lks_scheduler_get_load(b->scheduler).running, queued, (cpu_seconds() - began) / steps);
    stop(b);
}

static void run_requests(bench *b, int count)
{
    for (int i = 0; i < count; i++)
        submit(b, 32 + i * 37 % 448, 32 + i * 53 % 448);
    while (turn(b))
        continue;
}

static void time_requests(int queued)
{
    bench *b = start();
    double began;

    run_requests(b, 2000); /* From here on the cache is full, and each new page evicts one. */
    began = cpu_seconds();
    run_requests(b, queued);
    printf("{\"work\": \"request\", \"queued\": %d, \"seconds\": %.3g}\n", queued,
           (cpu_seconds() - began) / queued);
    stop(b);
}

int main(void)
{
    time_decode_steps(0);
    time_decode_steps(10000);
    time_requests(1000);
    time_requests(10000);
    return 0;
}
