#include "cli/generate/resume.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/log.h"
#include "cli/generate/match.h"

enum { RECOMPUTED_RESULTS = 8 };

#define START_AGAIN                                                                                \
    "Use the input, model and options of the first run, or --overwrite to start again"
#define OR_MIX                                                                                     \
    "Use the model, options and release of the first run, or --allow-mixed-fingerprints to keep "  \
    "the old results and go on with this one"
#define AFTER_UPGRADE START_AGAIN ". After an upgrade, --allow-mixed-fingerprints keeps such a line"

/* Lines to stand in place of an error line. */
typedef struct {
    size_t start, end;
    lks_buf text;
} amendment;

struct lks_resume {
    const char *name;
    bool mixed;
    char *data; /* the file, mapped */
    size_t mapped, size;
    size_t recompute_from; /* an offset */
    lks_file_position unclaimed;
    const char *fingerprint; /* of the request that is claiming its lines */
    LKS_VEC(amendment) amendments;
    uint64_t n_foreign;  /* lines of another fingerprint, kept under `mixed` */
    lks_error first_odd; /* of those, the first that its request no longer matches */
    uint64_t first_odd_line;
};

static lks_status refuse(const lks_resume *r, uint64_t line, const char *why, const char *remedy,
                         lks_error *err)
{
    return lks_fail(err, LKS_EEXIST,
                    "cannot resume %s, which is left as it was: line %" PRIu64 " %s. %s", r->name,
                    line, why, remedy);
}

/* Moves past blank lines, and returns whether there is more. */
static bool has_line(const lks_resume *r, lks_file_position *at)
{
    while (at->offset < r->size && r->data[at->offset] && strchr(" \t\r\n", r->data[at->offset]))
        at->number += r->data[at->offset++] == '\n';
    return at->offset < r->size;
}

/* After has_line. The caller owns *out. */
static lks_status take_line(const lks_resume *r, lks_file_position *at, json_t **out,
                            lks_error *err)
{
    const char *text = r->data + at->offset, *end = memchr(text, '\n', r->size - at->offset);
    const size_t size = end ? (size_t)(end - text) + 1 : r->size - at->offset;

    at->offset += size;
    at->number++;
    *out = lks_result_parse(text, size);
    return *out ? LKS_OK : refuse(r, at->number, "is not a result", START_AGAIN, err);
}

/* Where the line starts that holds the byte before `end`. */
static size_t line_start(const lks_resume *r, size_t end)
{
    const char *newline = memrchr(r->data, '\n', end - 1);

    return newline ? (size_t)(newline - r->data) + 1 : 0;
}

/* Anything else that ends the file stays, to be refused: it is not ours to remove. */
static bool is_cut_short(const char *text, size_t size)
{
    static const char opening[] = "{\"id\": ";

    if (text[size - 1] == '\n' || size > LKS_MAX_RESULT_BYTES)
        return false;
    /* A host that lost power may leave zeros in place of the last writes. */
    while (size > 0 && text[size - 1] == '\0')
        size--;
    if (memcmp(text, opening, LKS_MIN(size, strlen(opening))) != 0)
        return false;

    json_t *whole = json_loadb(text, size, JSON_ALLOW_NUL | JSON_DISABLE_EOF_CHECK, NULL);

    json_decref(whole);
    return !whole;
}

/* Errors are no witnesses of the model, and so do not count. */
static size_t find_last_results(const lks_resume *r)
{
    static const char mark[] = "\"token_ids\"";
    size_t start = r->size;

    for (int found = 0; start > 0 && found < RECOMPUTED_RESULTS;) {
        const size_t end = start;

        start = line_start(r, end);
        found += memmem(r->data + start, end - start, mark, strlen(mark)) != NULL;
    }
    return start;
}

static lks_status read_file(lks_resume *r, int fd, lks_error *err)
{
    struct stat st;
    lks_file_position first = {0};
    json_t *line = NULL;

    if (fstat(fd, &st) != 0)
        return lks_fail(err, LKS_EIO, "cannot read %s: %s", r->name, strerror(errno));
    if (st.st_size == 0)
        return LKS_OK;

    void *data = mmap(NULL, (size_t)st.st_size, PROT_READ, MAP_SHARED, fd, 0);

    if (data == MAP_FAILED)
        return lks_fail(err, LKS_EIO, "cannot map %s: %s", r->name, strerror(errno));
    r->data = data;
    r->size = r->mapped = (size_t)st.st_size;

    const size_t last = line_start(r, r->size);

    if (is_cut_short(r->data + last, r->size - last))
        r->size = last;
    r->recompute_from = find_last_results(r);
    /* This finds a file of the wrong kind before the model loads. */
    if (has_line(r, &first))
        LKS_TRY(take_line(r, &first, &line, err));
    json_decref(line);
    return LKS_OK;
}

lks_status lks_resume_open(int fd, const char *name, bool mixed, lks_resume **out, lks_error *err)
{
    lks_resume *r = lks_alloc(1, sizeof *r);

    r->name = name;
    r->mixed = mixed;

    const lks_status rc = read_file(r, fd, err);

    *out = rc == LKS_OK ? r : NULL;
    if (rc != LKS_OK)
        lks_resume_close(r);
    return rc;
}

static void drop_amendments(lks_resume *r)
{
    while (r->amendments.count > 0)
        lks_buf_free(&r->amendments.items[--r->amendments.count].text);
}

void lks_resume_close(lks_resume *r)
{
    if (!r)
        return;
    if (r->data)
        munmap(r->data, r->mapped);
    drop_amendments(r);
    free(r->amendments.items);
    free(r);
}

size_t lks_resume_size(const lks_resume *r)
{
    return r->size;
}

lks_status lks_resume_set_date(const lks_resume *r, lks_model_files *model, lks_error *err)
{
    const lks_text file = {r->data, r->size}, mark = lks_text_of("\"chat_template_date\"");
    lks_file_position at = {0};
    lks_status rc = LKS_OK;
    json_t *line;

    while (rc == LKS_OK && !model->chat_date.tm_mday && at.offset < r->size &&
           (at.offset = lks_text_find(file, at.offset, mark)) < r->size) {
        at.offset = line_start(r, at.offset + 1);
        if (take_line(r, &at, &line, err) != LKS_OK)
            continue; /* It is refused in its turn, with its number. */

        const char *date = lks_result_string(line, "chat_template_date");

        if (date && lks_model_files_set_date(model, date, err) != LKS_OK)
            rc = lks_fail(err, LKS_EEXIST, "cannot resume %s: '%.40s' is no chat_template_date",
                          r->name, date);
        json_decref(line);
    }
    return rc;
}

static lks_status refuse_mismatch(const lks_resume *r, const lks_batch_item *item,
                                  const char *difference, const char *remedy, lks_error *err)
{
    lks_error why;

    lks_describe_mismatch(item, difference, &why);
    return refuse(r, r->unclaimed.number, why.message, remedy, err);
}

static lks_status refuse_fingerprint(const lks_resume *r, const json_t *line, lks_error *err)
{
    lks_error why;

    lks_error_set(&why, LKS_EEXIST,
                  "has the fingerprint %.40s, and this run gives it %s: the model's files, dtype, "
                  "device, build, --chat-template-date or another option that changes bits differs",
                  lks_result_string(line, "fingerprint"), r->fingerprint);
    return refuse(r, r->unclaimed.number, why.message, OR_MIX, err);
}

/* For the line just taken. */
static lks_status check_line(lks_resume *r, const json_t *line, const lks_batch_item *item,
                             int32_t index, lks_error *err)
{
    const char *fingerprint = lks_result_string(line, "fingerprint");
    const char *other = lks_find_other_request(line, item, index);

    /* A request that can no longer be read has lost its id too, which is not the cause. */
    if (other && !(item->error && !r->mixed && !lks_result_string(line, "error")))
        return refuse_mismatch(r, item, other, START_AGAIN, err);
    if (lks_result_string(line, "error"))
        return LKS_OK;

    const bool own = fingerprint && !item->error && strcmp(fingerprint, r->fingerprint) == 0;
    const char *difference = lks_find_other_settings(line, item);

    if (!own && r->mixed) {
        r->n_foreign++;
        if (difference && r->first_odd.status == LKS_OK) {
            lks_describe_mismatch(item, difference, &r->first_odd);
            r->first_odd_line = r->unclaimed.number;
        }
        return LKS_OK;
    }
    if (!own && fingerprint && !item->error)
        return refuse_fingerprint(r, line, err);
    if (difference)
        return refuse_mismatch(r, item, difference, fingerprint ? START_AGAIN : AFTER_UPGRADE, err);
    return LKS_OK;
}

/* Whether the next line is a further choice. A request that is refused has no n to go by. */
static bool has_choice(lks_resume *r, const lks_batch_item *item, const lks_kept *kept)
{
    if (kept->error || !has_line(r, &r->unclaimed))
        return false;
    if (kept->count == 0 || !item->error)
        return kept->count < (item->error ? 1 : item->n_results);

    lks_file_position at = r->unclaimed;
    lks_error ignored;
    json_t *line;

    take_line(r, &at, &line, &ignored);

    const bool more = json_integer_value(json_object_get(line, "index")) == kept->count;

    json_decref(line);
    return more;
}

static lks_status claim_line(lks_resume *r, const lks_batch_item *item, lks_kept *kept,
                             lks_error *err)
{
    json_t *line;

    LKS_TRY(take_line(r, &r->unclaimed, &line, err));
    kept->end = r->unclaimed.offset;
    kept->error = lks_result_string(line, "error");
    if (kept->count == 0 && !kept->error && !item->error && item->drawn_seed)
        item->requests->sampling.seed = (uint64_t)json_integer_value(json_object_get(line, "seed"));
    kept->recompute |= !kept->error && !r->mixed && !lks_result_string(line, "fingerprint") &&
                       kept->end > r->recompute_from;

    const lks_status rc = check_line(r, line, item, kept->count++, err);

    json_decref(line);
    return rc;
}

lks_status lks_resume_claim(lks_resume *r, const lks_batch_item *item, const char *fingerprint,
                            lks_kept *kept, lks_error *err)
{
    has_line(r, &r->unclaimed);
    r->fingerprint = fingerprint;
    *kept = (lks_kept){.next = r->unclaimed};
    while (has_choice(r, item, kept))
        LKS_TRY(claim_line(r, item, kept, err));
    return LKS_OK;
}

/* Less the members that a result without a fingerprint does not have. */
static json_t *without_fingerprint(json_t *line)
{
    json_object_del(line, "fingerprint");
    json_object_del(line, "chat_template_date");
    return line;
}

lks_status lks_resume_skip(const lks_resume *r, lks_kept *kept, const lks_buf *result, bool compare,
                           lks_error *err)
{
    json_t *before;

    has_line(r, &kept->next);
    LKS_TRY(take_line(r, &kept->next, &before, err));
    kept->count--;

    json_t *now = lks_result_parse(result->data, result->size);
    const bool same = !compare || json_equal(without_fingerprint(before), without_fingerprint(now));

    json_decref(before);
    json_decref(now);
    return same ? LKS_OK
                : refuse(r, kept->next.number,
                         "differs from what this run computes in its place, so the line or the "
                         "fingerprint (the model's files, dtype, device, build) has changed",
                         OR_MIX, err);
}

void lks_resume_amend(lks_resume *r, const lks_kept *kept, const lks_buf *result)
{
    const lks_text old = {r->data + kept->next.offset, kept->end - kept->next.offset};

    if (lks_text_equal(old, lks_buf_text(result)))
        return;
    if (r->amendments.count == 0 || r->amendments.items[r->amendments.count - 1].end != kept->end)
        LKS_PUSH(&r->amendments, (amendment){.start = kept->next.offset, .end = kept->end});
    lks_buf_add(&r->amendments.items[r->amendments.count - 1].text, result->data, result->size);
}

lks_status lks_resume_save(lks_resume *r, lks_sink *sink, lks_error *err)
{
    LKS_VEC(lks_text) pieces = {0};
    size_t at = 0;

    if (r->amendments.count == 0)
        return LKS_OK;
    for (size_t i = 0; i < r->amendments.count; i++) {
        const amendment *a = &r->amendments.items[i];

        LKS_PUSH(&pieces, (lks_text){r->data + at, a->start - at});
        LKS_PUSH(&pieces, lks_buf_text(&a->text));
        at = a->end;
    }
    LKS_PUSH(&pieces, (lks_text){r->data + at, r->size - at});

    const lks_status rc = lks_sink_replace(sink, pieces.items, pieces.count, err);

    free(pieces.items);
    drop_amendments(r);
    return rc;
}

lks_status lks_resume_check_end(const lks_resume *r, lks_error *err)
{
    lks_file_position rest = r->unclaimed;

    return has_line(r, &rest)
               ? refuse(r, rest.number + 1, "lies past the input's end", START_AGAIN, err)
               : LKS_OK;
}

void lks_resume_log(const lks_resume *r)
{
    if (r->n_foreign > 0)
        lks_warn("%s keeps %" PRIu64 " results that have another fingerprint, or none", r->name,
                 r->n_foreign);
    if (r->first_odd.status != LKS_OK)
        lks_warn("unless the new model or release explains it, line %" PRIu64 " of %s %s",
                 r->first_odd_line, r->name, r->first_odd.message);
}
