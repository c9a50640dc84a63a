/* The fixed requests of `verify`, and the comparison of their answers. */
#pragma once

#include "coordinator/request/answer.h"

enum { LKS_MAX_PROBES = 12, LKS_MIN_PROBE_CONTEXT = 64, LKS_PROBE_LOGPROBS = 70 };

/* How often drafts are right. N-grams do so on probe LKS_FIRST_NGRAM_PROBE + this, in any model. */
typedef enum { LKS_ALWAYS, LKS_SOMETIMES, LKS_NEVER, LKS_N_HITS } lks_hits;

enum { LKS_FIRST_NGRAM_PROBE = 6 };

typedef struct {
    bool quick;
    int count;
    int32_t max_tokens; /* of each */
    int32_t context;    /* the longest prompt with its output */
    const char *names[LKS_MAX_PROBES];
    lks_request requests[LKS_MAX_PROBES];
} lks_probes;

/* One answer for each probe. Zero is empty. */
typedef struct {
    lks_answer of[LKS_MAX_PROBES];
    bool scored;        /* each output was appended to its prompt and scored, not generated */
    unsigned left_out;  /* bit i: probe i was not run */
    int32_t max_tokens; /* if not 0, in place of the probes' */
} lks_answers;

/* Prompts are cut to fit `context`, which is at least LKS_MIN_PROBE_CONTEXT. A quick set has the
 * probes for n-grams only with `ngrams`. */
void lks_probes_init(lks_probes *probes, int32_t vocab, int32_t context, bool quick, bool ngrams);
void lks_probes_free(lks_probes *probes);

/* The pages that the probes hold once each has `n_output` tokens in the cache. Prompts above
 * `longest_prompt` do not count, unless it is 0. */
int32_t lks_probes_pages(const lks_probes *probes, size_t longest_prompt, int32_t n_output,
                         int32_t page_size);

/* True if every bit is the same. Otherwise appends the first request and token that differ. */
bool lks_answers_equal(const lks_probes *probes, const lks_answers *baseline,
                       const lks_answers *answers, lks_buf *difference);

/* Leaves them empty. */
void lks_answers_free(lks_answers *answers);
