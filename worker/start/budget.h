/* How much memory a rank may take, and how many KV pages that leaves.
 *
 * On a GPU the budget is a fraction of the card, and covers all that this process puts there: the
 * driver's context, NCCL, libraries, weights, workspaces, graphs and pages. Other programs on the
 * card do not count against it, but it never exceeds what they have left. On the CPU it is the free
 * memory, of which the pages take a modest part. Ranks that share memory share the budget equally.
 */
#pragma once

#include "worker/model/setup.h"
#include "worker/start/device_context.h"

typedef struct {
    const lks_device_context *context; /* borrowed */
    uint64_t bytes;
    uint64_t overhead;   /* of those, taken before this rank allocated anything */
    uint64_t first_free; /* on the whole device, at that moment */
} lks_memory_budget;

/* All ranks call it together, before they allocate. */
lks_memory_budget lks_memory_budget_open(const lks_device_context *context,
                                         const Lks__Wire__Setup *wire);

/* The setups' number of sequence slots, or less if their recurrent states could never all have
 * pages. The arguments and the call are as for lks_memory_budget_context. */
int lks_memory_budget_seqs(const lks_memory_budget *budget, const lks_setup *target,
                           const lks_setup *draft, uint64_t fixed_bytes);

/* The setups' context, or less if one sequence of that length could never have its pages. Tables
 * for the longer one would waste gigabytes. `fixed_bytes` is all but the tables, workspaces and
 * pages, and `draft` may be NULL. All ranks call it together, and get the same answer. */
int lks_memory_budget_context(const lks_memory_budget *budget, const lks_setup *target,
                              const lks_setup *draft, uint64_t fixed_bytes);

/* The most for weights that leaves room for a page. `other_bytes` includes the workspace. */
uint64_t lks_memory_budget_weights(const lks_memory_budget *budget, const lks_setup *setup,
                                   uint64_t other_bytes);

/* Fails with the figures and the remedy if the weights are more than that. */
lks_status lks_memory_budget_check(const lks_memory_budget *budget, const lks_setup *setup,
                                   const lks_checkpoint *checkpoint, uint64_t weight_bytes,
                                   uint64_t other_bytes, lks_error *err);

/* All ranks call it together, once each holds `allocated` bytes and its libraries have taken what
 * they will. `reserved` bytes are kept back. */
uint64_t lks_memory_budget_pages(const lks_memory_budget *budget, const lks_setup *setup,
                                 uint64_t page_bytes, uint64_t allocated, uint64_t reserved);

/* This rank's share of what is free on its GPU now, inside the budget or not. */
uint64_t lks_free_gpu_memory(const lks_device_context *context);
