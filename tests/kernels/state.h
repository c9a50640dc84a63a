/* A batch's state on the host, for the tests of the kernels that read it. */
#pragma once

#include "tests/kernels/harness.h"

enum { CACHE_GROUPS = 3 };

/* Zeroed. */
static inline lks_batch_state host_state(int max_seqs, int max_len, int page_size)
{
    const size_t n = (size_t)max_seqs;
    const int max_pages = LKS_CEIL_DIV(max_len, page_size);

    return (lks_batch_state){max_seqs,
                             max_len,
                             max_pages,
                             page_size,
                             CACHE_GROUPS,
                             host_alloc(n, sizeof(lks_seq)),
                             host_alloc(n * (size_t)max_len, sizeof(int32_t)),
                             host_alloc(n * CACHE_GROUPS * (size_t)max_pages, sizeof(int32_t)),
                             host_alloc(n * LKS_MAX_LOGIT_BIAS, sizeof(lks_logit_bias))};
}

static inline lks_batch_state upload_state(lks_device *dev, lks_batch_state s)
{
    s.seqs = UPLOAD(dev, s.seqs, s.max_seqs);
    s.tokens = UPLOAD(dev, s.tokens, (int64_t)s.max_seqs * s.max_len);
    s.page_tables = UPLOAD(dev, s.page_tables, (int64_t)s.max_seqs * s.n_groups * s.max_pages);
    s.logit_bias = UPLOAD(dev, s.logit_bias, (int64_t)s.max_seqs * LKS_MAX_LOGIT_BIAS);
    return s;
}

#define EXPECT_WORDS(what, memory, want, count)                                                    \
    expect_words(what, memory, want, (size_t)(count) * sizeof *(want))

static inline void expect_words(const char *what, const void *memory, const void *want,
                                size_t bytes)
{
    int32_t *got = host_alloc(bytes, 1);

    download_bytes(rig.subject, got, memory, bytes);
    expect_ints(what, got, want, bytes / sizeof *got);
}

static inline void expect_state(lks_batch_state got, lks_batch_state want)
{
    EXPECT_WORDS("the sequences", got.seqs, want.seqs, want.max_seqs);
    EXPECT_WORDS("the histories", got.tokens, want.tokens, want.max_seqs * want.max_len);
    EXPECT_WORDS("the page tables", got.page_tables, want.page_tables,
                 want.max_seqs * want.n_groups * want.max_pages);
}
