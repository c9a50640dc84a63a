/* The results that an earlier run left in an --output file, which --resume matches, in order, with
 * the requests of this one. One thread only.
 *
 * A result is checked by its fingerprint, by what it repeats of its request, and by a hash of the
 * rest (settings.h, or in OpenAI's format its id). If the last few have no fingerprint, they are
 * computed again from their seeds, and must come out the same. Every refusal is LKS_EEXIST, and
 * names the line. */
#pragma once

#include "cli/generate/format.h"
#include "cli/sink.h"

typedef struct lks_resume lks_resume;

/* A place in the file. */
typedef struct {
    size_t offset;
    uint64_t number; /* of the line before it */
} lks_file_position;

/* The lines that the file has for one request. */
typedef struct {
    lks_file_position next; /* of those that are left */
    size_t end;
    int32_t count;
    bool error;     /* the one line is an error */
    bool recompute; /* only computing them again shows that this model made them */
} lks_kept;

/* `fd` is a regular file that nobody else changes. With `mixed`, results of another fingerprint are
 * kept too. `name` must outlive *out, which is NULL on failure. */
lks_status lks_resume_open(int fd, const char *name, bool mixed, lks_resume **out, lks_error *err);

/* Accepts NULL. */
void lks_resume_close(lks_resume *resume);

/* The bytes to keep: all but a last line that was cut short. */
size_t lks_resume_size(const lks_resume *resume);

/* Gives the chat template the date that the results record, unless it has one. */
lks_status lks_resume_set_date(const lks_resume *resume, lks_model_files *model, lks_error *err);

/* Takes the lines of the next request, which has been read or refused, and whose results would have
 * `fingerprint`. A drawn seed gives way to theirs. The last request may have only some. */
lks_status lks_resume_claim(lks_resume *resume, const lks_batch_item *item, const char *fingerprint,
                            lks_kept *kept, lks_error *err);

/* Drops the first line of `kept`. If `compare` is set, it must equal what this run made of it. */
lks_status lks_resume_skip(const lks_resume *resume, lks_kept *kept, const lks_buf *result,
                           bool compare, lks_error *err);

/* Notes a result line that is to stand in place of an error line. In the file's order. */
void lks_resume_amend(lks_resume *resume, const lks_kept *kept, const lks_buf *result);

/* Puts what has been noted into the file, which `sink` has reopened and not yet flushed. */
lks_status lks_resume_save(lks_resume *resume, lks_sink *sink, lks_error *err);

/* For the end of the input: refuses lines that no request has claimed. */
lks_status lks_resume_check_end(const lks_resume *resume, lks_error *err);

/* Warns of the results that were kept although another fingerprint made them. */
void lks_resume_log(const lks_resume *resume);
