#include "tests/coordinator/scheduler_rig.h"

#include "tests/unit.h"

void start(rig *r, lks_engine_config config)
{
    *r = (rig){.config = config, .engine = fake_engine(&config)};
    r->scheduler = lks_scheduler_create(r->engine);
    r->device = fake_device_create(&config);
}

void abandon(rig *r)
{
    for (size_t i = 0; i < r->requests.count; i++) {
        for (int32_t j = 0; j < r->requests.items[i]->n; j++)
            fake_answer_free(&r->requests.items[i]->choices[j].answer);
        free(r->requests.items[i]);
    }
    free(r->requests.items);
    fake_device_destroy(r->device);
    lks_scheduler_destroy(r->scheduler);
    lks_engine_destroy(r->engine);
}

request *submit(rig *r, lks_open_request *open, const int32_t *prompt, int32_t length,
                const lks_sampling *shared, int32_t n)
{
    request *q = lks_alloc(1, sizeof *q + (size_t)n * sizeof(choice));
    lks_error err;

    LKS_PUSH(&r->requests, q);
    if (lks_scheduler_add(r->scheduler, open, prompt, (size_t)length, shared, n, &err) != LKS_OK)
        fail_msg("%s", err.message);
    q->jobs = open->prompts.items[open->prompts.count - 1]->jobs;
    for (; q->n < n; q->n++, r->n_open++) {
        lks_sampling sampling = *shared;
        choice *c = &q->choices[q->n];

        q->jobs[q->n].user = q;
        sampling.choice += (uint32_t)q->n;
        if (q->n > 0) {
            sampling.prompt_logprobs = -1;
            sampling.routes_start = LKS_MAX(sampling.routes_start, length - 1);
        }
        *c = (choice){.open = true, .first_update = NEVER, .first_token = NEVER};
        fake_answer_init(&c->answer, &r->config, prompt, length, length, &sampling);
    }
    return q;
}

request *add(rig *r, shape s)
{
    int32_t *prompt = lks_alloc((size_t)s.length, sizeof *prompt);
    uint64_t stem = (uint64_t)s.stem, own = 1000 + r->requests.count;
    lks_sampling sampling = lks_sampling_defaults();
    request *q;

    for (int32_t i = 0; i < s.length; i++)
        prompt[i] = fake_between(i < s.common ? &stem : &own, 0, 40);
    sampling.max_tokens = s.max_tokens;
    sampling.ignore_eos = true;
    sampling.prompt_logprobs = s.score ? 1 : -1;
    q = submit(r, s.joins ? s.joins : lks_scheduler_open(r->scheduler, s.key, s.priority), prompt,
               s.length, &sampling, LKS_MAX(s.n, 1));
    free(prompt);
    return q;
}

void cancel(rig *r, request *q, int32_t index)
{
    lks_scheduler_cancel(r->scheduler, &q->jobs[index]);
    r->n_open -= q->choices[index].open;
    q->choices[index].open = false;
}

void cancel_any(rig *r)
{
    const int32_t last = (int32_t)r->requests.count - 1;
    request *q = r->requests.items[fake_between(&r->random, LKS_MAX(last - 12, 0), last)];

    cancel(r, q, fake_between(&r->random, 0, q->n - 1));
}

bool plan(rig *r)
{
    const Lks__Wire__Step *step = lks_scheduler_next(r->scheduler);
    const lks_scheduler_load load = lks_scheduler_get_load(r->scheduler);

    assert_int_equal(load.running + load.waiting, r->n_open);
    assert_true(step || r->in_flight > 0 || r->n_open == 0); /* or it would hang */
    if (step) {
        fake_device_run(r->device, step);
        r->in_flight++;
    }
    r->peak_pages = LKS_MAX(r->peak_pages, lks_engine_get_load(r->engine).used_pages);
    return step != NULL;
}

static void take_result(rig *r, const lks_job *job, const lks_result *result)
{
    request *q = job->user;
    choice *c = &q->choices[lks_job_choice(job)];

    assert_int_equal(result->id, job->id);
    assert_true(c->open);
    fake_answer_take(&c->answer, result);
    c->prefix_hit = result->prefix_hit;
    c->first_update = LKS_MIN(c->first_update, r->reports);
    if (result->n_tokens > 0) {
        if (c->first_token == NEVER)
            c->first_token = c->last_token = r->reports;
        c->longest_gap = LKS_MAX(c->longest_gap, r->reports - c->last_token);
        c->last_token = r->reports;
    }
    if (result->finish != LKS_REASON_NONE) {
        c->open = false;
        r->n_open--;
    }
}

void report(rig *r)
{
    const lks_result *result;
    lks_error err;

    if (lks_scheduler_finish(r->scheduler, fake_device_report(r->device), &err) != LKS_OK)
        fail_msg("%s", err.message);
    r->in_flight--;
    assert_true(++r->reports < 200000);
    for (lks_job *job; (job = lks_scheduler_poll(r->scheduler, &result));) {
        take_result(r, job, result);
        if (r->random && fake_one_in(&r->random, 150))
            cancel_any(r);
    }
}

void run(rig *r, int n)
{
    for (;; report(r)) {
        while (plan(r))
            continue;
        if (n-- == 0 || r->in_flight == 0)
            return;
    }
}

lks_engine_load drain(rig *r)
{
    lks_engine_load load;

    run(r, NEVER);
    load = lks_engine_get_load(r->engine);
    assert_int_equal(load.available_pages, r->config.n_pages);
    assert_true(r->n_open == 0 && load.sequences == 0 && load.used_slots == 0);
    return load;
}
