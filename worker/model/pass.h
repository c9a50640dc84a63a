/* What the parts of the forward pass share: the step that they work on, and how they launch. */
#pragma once

#include "base/reduce_plan.h"
#include "comm/collective.h"
#include "worker/model/model.h"
#include "worker/model/profile.h"

/* One model's pass over one step. What is queued depends on this alone, so a graph can record it.
 */
typedef struct {
    const lks_model *model;
    const lks_run *runs;  /* on the device */
    lks_shape shape;      /* of those; there is at least one */
    bool shared_prefixes; /* many of the runs may begin with the same pages */
    bool masked;          /* the workspace's masks apply, and come only after the forward pass */
    lks_drafting drafting;
    bool proposes;         /* it is a draft model's, and draws a draft */
    int draft;             /* which of a round's drafts a draft model's pass draws */
    lks_collective *group; /* NULL skips the collectives, for one rank or for timing alone */

    /* How the ranks' sums meet: see lks_reduce_path_for. With no plan, by the collectives. */
    const lks_reduce_plan *reduce_plan;
    const lks_peers *peers;
    lks_reduce_path reduce_path;

    lks_profile *profile;                              /* or NULL */
    lks_attention_work attention[LKS_MAX_LAYER_TYPES]; /* of the runs, for the profile */
} lks_pass;

/* Whether its rounds' last rows are drafts that commit may keep. */
static inline bool lks_pass_verifies(const lks_pass *pass)
{
    return !pass->proposes;
}

/* What a sublayer adds to the residual stream. The next add_norm adds it. */
typedef struct {
    lks_partials parts;
    const float *bias; /* or NULL */
    lks_branch_norm norm;
} lks_branch;

/* An operation is an NVTX range, and a line of the profile. `name` is static. */
void lks_op_begin(const lks_pass *pass, const char *name);
void lks_op_end(const lks_pass *pass, const char *name, lks_cost cost);

/* An operation that is one kernel. */
#define LKS_LAUNCH(pass, name, kernel, args, cost)                                                 \
    do {                                                                                           \
        lks_op_begin(pass, name);                                                                  \
        (pass)->model->dev->k->kernel((pass)->model->dev, args);                                   \
        lks_op_end(pass, name, cost);                                                              \
    } while (0)

/* Whether each add_norm into the workspace's `normed` leaves that in FP8 too. */
bool lks_norms_round_to_fp8(const lks_model *model);

void lks_run_gemm(const lks_pass *pass, const char *name, const lks_gemm_args *args);

/* x·wᵀ over this rank's leaves, into the workspace's partials. */
lks_row_parallel_gemm_args lks_row_parallel_args(const lks_model *model, int rows, const void *x,
                                                 lks_matrix w, const int *bounds);

/* Runs it, and brings all ranks' results together. */
lks_partials lks_run_row_parallel_gemm(const lks_pass *pass, const char *name,
                                       const lks_row_parallel_gemm_args *args);

/* Brings together the subtrees in the workspace's partials, of which `mask` has this rank's. */
lks_partials lks_run_reduce(const lks_pass *pass, unsigned mask);

/* These log a shape that is left to a slower kernel. */
void lks_tune_gemm(const lks_model *model, const lks_gemm_args *args);
void lks_tune_row_parallel_gemm(const lks_model *model, const lks_row_parallel_gemm_args *args);

/* Adds a branch that lks_run_reduce gave, and norms. */
void lks_run_reduce_add_norm(const lks_pass *pass, const lks_add_norm_args *args, lks_cost cost);

/* The path of its reductions, if it has several ranks. */
lks_reduce_path lks_pass_reduce_path(const lks_pass *pass);

/* The bytes of so many activations. */
static inline uint64_t lks_activation_bytes(const lks_pass *pass, uint64_t rows, uint64_t columns)
{
    return rows * columns * lks_dtype_size(pass->model->setup.dtype);
}
