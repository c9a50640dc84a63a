/* The requests of one `generate`, between being read and being written. They run in any order and
 * leave in the order that they came. One thread only. */
#pragma once

#include "cli/generate/format.h"
#include "cli/generate/resume.h"
#include "cli/lines.h"
#include "coordinator/request/acceptance.h"
#include "coordinator/request/service.h"

typedef struct lks_batch lks_batch;

typedef struct {
    uint64_t added, finished, taken; /* requests, failed ones included */
    uint64_t failed;                 /* of those taken */
    uint64_t kept; /* added with all of their results in the file that is resumed */
    uint64_t prompt_tokens, cached_tokens, output_tokens;
    uint64_t repeated_line, repeated_from; /* the first line to repeat a sample, and of which */
    uint64_t seed;                         /* of the latest request */
    lks_acceptance acceptance;
} lks_batch_totals;

/* With `plain`, the output is the text alone, as it grows. `resume` may be NULL. All but *setup
 * itself is borrowed. */
lks_batch *lks_batch_create(lks_service *service, const lks_batch_setup *setup, bool plain,
                            lks_resume *resume);

/* Accepts NULL. The service must not be pumped afterwards. */
void lks_batch_destroy(lks_batch *batch);

/* Whether to read on: there is enough to keep the engine busy, and never much more. */
bool lks_batch_has_room(const lks_batch *batch);

/* Adds the one request of the command line. */
lks_status lks_batch_add_prompt(lks_batch *batch, const char *prompt, lks_error *err);

/* Adds a line of a batch file. A bad line becomes its own result. Only resuming can fail. */
lks_status lks_batch_add_line(lks_batch *batch, const lks_line *line, lks_error *err);

/* Puts the next result, or in plain mode the next text, in the empty `out`, which stays empty if
 * it belongs among the resumed file's lines. *taken is false if there is none yet. *failure has the
 * cause if the request failed, and otherwise LKS_OK. Only resuming can fail. */
lks_status lks_batch_take(lks_batch *batch, lks_buf *out, bool *taken, lks_error *failure,
                          lks_error *err);

lks_batch_totals lks_batch_get_totals(const lks_batch *batch);
