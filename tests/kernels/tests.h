#pragma once

#include "tests/kernels/harness.h"

/* In the order in which they run. */
#define KERNEL_TESTS(X)                                                                            \
    X(test_memory)                                                                                 \
    X(test_events_and_graphs)                                                                      \
    X(test_fill)                                                                                   \
    X(test_embed)                                                                                  \
    X(test_combine)                                                                                \
    X(test_add_norm)                                                                               \
    X(test_rope)                                                                                   \
    X(test_soft_cap)                                                                               \
    X(test_scatter)                                                                                \
    X(test_prepare_and_commit)                                                                     \
    X(test_commit_rounds)                                                                          \
    X(test_plan_states)                                                                            \
    X(test_copy_states)                                                                            \
    X(test_metadata)                                                                               \
    X(test_kv_lengths)                                                                             \
    X(test_noise)                                                                                  \
    X(test_sample)                                                                                 \
    X(test_sample_distribution)                                                                    \
    X(test_sample_for_rejection)                                                                   \
    X(test_propose)                                                                                \
    X(test_ngram)                                                                                  \
    X(test_rejection)                                                                              \
    X(test_rounds)                                                                                 \
    X(test_rejection_distribution)                                                                 \
    X(test_gemm)                                                                                   \
    X(test_row_parallel_gemm)                                                                      \
    X(test_quantised)                                                                              \
    X(test_experts)                                                                                \
    X(test_attention)                                                                              \
    X(test_attention_fp8)                                                                          \
    X(test_attention_variants)                                                                     \
    X(test_attention_sparse_sweep)                                                                 \
    X(test_fp8_append)                                                                             \
    X(test_attention_gate)                                                                         \
    X(test_delta_net)                                                                              \
    X(test_overflow)

#define DECLARE_TEST(name) void name(void **state);
KERNEL_TESTS(DECLARE_TEST)
