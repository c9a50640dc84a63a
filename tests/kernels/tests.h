#pragma once

#include "tests/kernels/harness.h"

void test_memory(void **state);
void test_events_and_graphs(void **state);
void test_fill(void **state);
void test_embed(void **state);
void test_gemm(void **state);
void test_row_parallel_gemm(void **state);
void test_quantised(void **state);
void test_combine(void **state);
void test_add_norm(void **state);
void test_rope(void **state);
void test_attention(void **state);
void test_attention_variants(void **state);
void test_attention_sparse_sweep(void **state);
void test_overflow(void **state);
void test_scatter(void **state);
void test_prepare_and_commit(void **state);
void test_commit_rounds(void **state);
void test_metadata(void **state);
void test_kv_lengths(void **state);
void test_noise(void **state);
void test_sample(void **state);
void test_sample_distribution(void **state);
void test_sample_for_rejection(void **state);
void test_propose(void **state);
void test_ngram(void **state);
void test_rejection(void **state);
void test_rounds(void **state);
void test_rejection_distribution(void **state);
