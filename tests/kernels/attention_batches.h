/* Runs pieces of one sequence through attention as a batch, each piece in pages of its own. */
#pragma once

#include "tests/kernels/harness.h"

enum { MAX_RUNS = 420 };

/* Keys and values as an FP8 cache has them. */
typedef struct {
    matrix k, v;   /* [length][kv_heads * head_dim / 2], with two codes in each 16-bit element */
    matrix scales; /* [length][kv_heads * 2] */
} fp8_tokens;

typedef struct {
    lks_heads heads;
    matrix q, k, v; /* [length][heads * head_dim] */
    matrix out;     /* of the whole prefill */
    lks_mask mask;
    matrix slopes, sinks; /* [1][q_heads] each, or absent */
    fp8_tokens fp8;       /* if it is there, the cache holds this in place of k and v */
} sequence;

typedef struct {
    const char *name;
    int n_runs;
    bool shares;
    struct {
        int rows, kv_len;
        int shared; /* leading tokens whose pages it takes from the run two before it */
    } runs[MAX_RUNS];
} batch;

typedef struct {
    int page_size;
    bool roomy;  /* limits well above what the batch needs */
    int64_t far; /* elements before the first page, roughly */
    bool rounds; /* to FP8 too, and then a GEMM checks that against its own rounding */
} layout;

static inline float scale_of(const sequence *s)
{
    return 1 / sqrtf((float)s->heads.head_dim);
}

/* From the format's definition. */
double e4m3_value(int code);

/* Runs rope_append on `qkv`, and returns what it made. `a` has the heads and any options. */
sequence appended(lks_device *dev, lks_rope_args a, matrix qkv, bool fp8);

/* The last `rows` of the sequence's first `kv_len` tokens. Ignored if there are no such rows. */
void add_run(batch *b, const sequence *s, int rows, int kv_len);

/* The same, on the pages of the run two before it for up to `shared` tokens. */
void add_sharing_run(batch *b, const sequence *s, int rows, int kv_len, int shared);

/* Absent if the device is too small for the layout. */
matrix run_batch(lks_device *dev, const sequence *s, const batch *b, layout l);

/* Every row must equal the whole prefill's to the bit. */
void check_batch(lks_device *dev, const sequence *s, const batch *b, layout l);
