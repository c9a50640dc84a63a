/* The built-in scheduler over the fake device. Every result is held against the plain loop. */
#pragma once

#include "coordinator/scheduler/scheduler.h"
#include "tests/coordinator/fake.h"

enum { NEVER = 1 << 30 };

typedef struct {
    fake_answer answer;
    bool open;
    int32_t prefix_hit;
    int first_update, first_token, last_token; /* numbers of reports, or NEVER */
    int longest_gap;                           /* in steps, from one token to the next */
} choice;

typedef struct {
    lks_job *jobs; /* [n]; they stay until the scheduler is destroyed */
    int32_t n;
    choice choices[];
} request;

typedef struct {
    lks_engine_config config;
    lks_engine *engine;
    lks_scheduler *scheduler;
    fake_device *device;
    LKS_VEC(request *) requests;
    int in_flight, reports, n_open;
    int32_t peak_pages;
    uint64_t random; /* if not 0, results sometimes lead to a cancel */
} rig;

void start(rig *r, lks_engine_config config);
void abandon(rig *r);

/* Adds a prompt to an open request. */
request *submit(rig *r, lks_open_request *open, const int32_t *prompt, int32_t length,
                const lks_sampling *sampling, int32_t n);

/* A request that runs to max_tokens. Prompts with one `stem` have their first `common` tokens in
 * common, and no others. */
typedef struct {
    int32_t length, max_tokens;
    int32_t stem, common;
    int32_t n, priority, key;
    bool score;
    lks_open_request *joins; /* or NULL, to be a request by itself */
} shape;

request *add(rig *r, shape s);

void cancel(rig *r, request *q, int32_t index);
void cancel_any(rig *r); /* a choice of a recent request */

/* Sends a step to the device, if there is one to send. */
bool plan(rig *r);

/* Takes the report of the oldest step in flight. */
void report(rig *r);

/* Takes up to n reports, with as many steps in flight as can be. */
void run(rig *r, int n);

/* Runs to the end, where every page must be free or evictable. */
lks_engine_load drain(rig *r);
