/* The inside of fake.h's device. */
#pragma once

#include "tests/coordinator/fake_model.h"

typedef struct {
    lks_seq seq;
    uint64_t key;
    int32_t *tokens, *tables[LKS_MAX_CACHE_GROUPS];
    uint32_t *state_pages;
    uint64_t last_run; /* a step's number */
} fake_slot;

typedef struct {
    Lks__Wire__StepDone done;
    LKS_VEC(int32_t) tokens, top_tokens;
    LKS_VEC(float) logprobs, top_logprobs;
    LKS_VEC(uint32_t) finishes, ranks, top_counts, accepted;
    LKS_VEC(uint64_t) routes;
    bool ranked;
    double seconds;
} fake_report;

typedef struct {
    uint64_t step;
    bool written;
} page_use;

/* The latest runs to read an entry that they do not compute, and to change it. */
typedef struct {
    uint64_t read_in, changed_in; /* steps */
    const fake_slot *changer;
} entry_use;

typedef enum { TARGET, DRAFT } which_model;

struct fake_device {
    lks_engine_config config;
    int32_t max_pages;
    fake_slot *slots;
    uint64_t *kv;         /* [n_pages][page_size] */
    uint64_t *draft_kv;   /* [n_pages][page_size][n_groups] */
    fake_history history; /* of the present run */
    uint64_t *contexts;   /* of the present run, by position */
    uint64_t *states[2];  /* [p]: each model's after p tokens, in the present run */
    page_use *uses;
    entry_use *entry_uses; /* [n_pages][page_size] */
    uint64_t n_run, n_reported;
    fake_report reports[LKS_MAX_IN_FLIGHT];
};

/* Fails if another run of the step has the page too, and either writes it. */
void fake_use_page(fake_device *device, uint32_t page, bool writes);

/* Recurrent states: fake_state.c. */

void fake_copy_states(fake_device *device, const Lks__Wire__Step *step);

/* As the slot's pages have it, right or not. */
uint64_t fake_load_state(const fake_device *device, which_model model, const fake_slot *slot);

/* Ends run `run` of the step, which began at `start`: writes its slot's state and its saves. */
void fake_store_states(fake_device *device, const Lks__Wire__Step *step, size_t run, int32_t start);
