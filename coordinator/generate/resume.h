/* The results that an earlier run left in an --output file, which --resume matches, in order, with
 * the requests of this one. One thread only.
 *
 * A result does not say which model or options made it. So the last few are computed again, from
 * their seeds, and must come out the same. All are checked by what they repeat of their
 * request, and by a hash of the rest (settings.h). Every refusal is LKS_EEXIST, and names the line.
 */
#pragma once

#include "coordinator/request.h"

typedef struct lks_resume lks_resume;

/* Some of the file's lines. */
typedef struct {
    size_t offset;   /* at which to look for the first */
    uint64_t number; /* of the line before it */
    int32_t count;
} lks_kept;

/* A request of this run, before it is submitted. */
typedef struct {
    uint64_t line;        /* of the input */
    const char *id;       /* as JSON */
    lks_request *request; /* completed; NULL if it was refused */
    bool drawn_seed;      /* then the request gets the seed of its result */
    const char *refusal;  /* why it was refused, with its line */
} lks_claim;

typedef enum {
    LKS_RESUME_RUN,       /* it has no result, or one to compute again and compare */
    LKS_RESUME_DONE,      /* its result stands */
    LKS_RESUME_FAILED,    /* its result is an error: it must be refused again */
    LKS_RESUME_NONFINITE, /* its result is that error, which stands */
    LKS_RESUME_FAULT,     /* likewise: running it would kill the workers again */
} lks_resume_verdict;

/* `fd` is a regular file that nobody else changes. `name` must outlive *out, which is NULL on
 * failure. */
lks_status lks_resume_open(int fd, const char *name, lks_resume **out, lks_error *err);

/* Accepts NULL. */
void lks_resume_close(lks_resume *resume);

/* The bytes to keep: all but a last line that was cut short. */
size_t lks_resume_size(const lks_resume *resume);

/* Takes the lines of the next request. The last request may have fewer than it has choices. */
lks_status lks_resume_claim(lks_resume *resume, const lks_claim *claim, lks_kept *kept,
                            lks_resume_verdict *verdict, lks_error *err);

/* Checks the first line of `kept` against what this run made in its place, and drops it. */
lks_status lks_resume_compare(const lks_resume *resume, lks_kept *kept, const lks_buf *result,
                              lks_error *err);

/* Refuses the first line of `kept`, an error, as its request has now been accepted. */
lks_status lks_resume_refuse_error(const lks_resume *resume, lks_kept kept, lks_error *err);

/* For the end of the input: refuses lines that no request has claimed. */
lks_status lks_resume_check_end(const lks_resume *resume, lks_error *err);
