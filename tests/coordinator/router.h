/* A router that knows the prefix cache only from its events, as docs/step-api.md describes them. */
#pragma once

#include "tests/coordinator/fake.h"

typedef struct {
    const lks_engine_config *config;
    /* A page is named by its hash plus its group. */
    uint64_t hashes[FAKE_MAX_PAGES], parents[FAKE_MAX_PAGES], number;
    bool has_state[FAKE_MAX_PAGES];
    int32_t count, n_states;
} router;

/* A group's leading pages that have none of the window of `position`, nor of the page's worth
 * before it. A draft model may start a token before a run. */
int32_t pages_behind(const lks_engine_config *config, int32_t group, int32_t position);

/* A lks_cache_listener, which fails the test on an event that cannot be. */
void router_listen(void *context, const lks_cache_event *event);

/* The hit of the answer's first `most` tokens. */
int32_t router_match(const router *r, const fake_answer *a, int32_t most);

/* Fails the test unless the engine's snapshot is what the router knows. */
void router_check_snapshot(const router *r, const lks_engine *engine);

/* Matches that passed an evicted page, since the program began. */
extern int router_hits_past_gaps;
