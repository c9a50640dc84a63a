#include "coordinator/generate/resume.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "coordinator/generate/settings.h"
#include "coordinator/service.h"

enum { RECOMPUTED_RESULTS = 8, MAX_RESULT_BYTES = 1 << 30 };

struct lks_resume {
    const char *name;
    char *data; /* the file, mapped */
    size_t mapped, size;
    size_t recompute_from; /* an offset */
    lks_kept unclaimed;    /* without a count */
};

static lks_status refuse(const lks_resume *r, uint64_t line, const char *why, lks_error *err)
{
    return lks_fail(err, LKS_EEXIST,
                    "cannot resume %s, which is left as it was: line %" PRIu64 " %s. Use the "
                    "input, model and options of the first run, or --overwrite to start again",
                    r->name, line, why);
}

/* NULL unless the text is a result or an error line. */
static json_t *parse(const char *text, size_t size)
{
    json_t *line = size <= MAX_RESULT_BYTES ? json_loadb(text, size, JSON_ALLOW_NUL, NULL) : NULL;

    if (json_object_get(line, "id") && (json_is_array(json_object_get(line, "token_ids")) ||
                                        json_is_string(json_object_get(line, "error"))))
        return line;
    json_decref(line);
    return NULL;
}

/* Moves past blank lines, and returns whether there is more. */
static bool has_line(const lks_resume *r, lks_kept *at)
{
    while (at->offset < r->size && r->data[at->offset] && strchr(" \t\r\n", r->data[at->offset]))
        at->number += r->data[at->offset++] == '\n';
    return at->offset < r->size;
}

/* After has_line. The caller owns *out. */
static lks_status take_line(const lks_resume *r, lks_kept *at, json_t **out, lks_error *err)
{
    const char *text = r->data + at->offset, *end = memchr(text, '\n', r->size - at->offset);
    const size_t size = end ? (size_t)(end - text) + 1 : r->size - at->offset;

    at->offset += size;
    at->number++;
    *out = parse(text, size);
    return *out ? LKS_OK : refuse(r, at->number, "is not a result", err);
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

    if (text[size - 1] == '\n' || size > MAX_RESULT_BYTES)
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
    lks_kept first = {0};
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

lks_status lks_resume_open(int fd, const char *name, lks_resume **out, lks_error *err)
{
    lks_resume *r = lks_alloc(1, sizeof *r);

    r->name = name;

    const lks_status rc = read_file(r, fd, err);

    *out = rc == LKS_OK ? r : NULL;
    if (rc != LKS_OK)
        lks_resume_close(r);
    return rc;
}

void lks_resume_close(lks_resume *r)
{
    if (r && r->data)
        munmap(r->data, r->mapped);
    free(r);
}

size_t lks_resume_size(const lks_resume *r)
{
    return r->size;
}

static bool has_id(const json_t *line, const char *id)
{
    char *text = json_dumps(json_object_get(line, "id"), JSON_ENCODE_ANY);
    const bool same = text && strcmp(text, id) == 0;

    free(text);
    return same;
}

static bool has_tokens(const json_t *list, const lks_token_list *tokens)
{
    bool same = json_array_size(list) == tokens->count;

    for (size_t i = 0; same && i < tokens->count; i++)
        same = json_integer_value(json_array_get(list, i)) == tokens->items[i];
    return same;
}

/* What about a line rules out that it is this choice's, or NULL. */
static const char *find_difference(const json_t *line, const lks_claim *claim, int32_t index)
{
    const lks_request *request = claim->request;
    const json_t *choice = json_object_get(line, "index"), *error = json_object_get(line, "error");
    const char *reason = json_string_value(json_object_get(line, "finish_reason"));
    const char *settings = json_string_value(json_object_get(line, "settings_hash"));
    const int64_t length = (int64_t)json_array_size(json_object_get(line, "token_ids"));

    /* Before the id, which a line that cannot be read does not have. */
    if (!request && !error)
        return "that request is now refused";
    if (!has_id(line, claim->id))
        return "the id differs";
    if (error)
        return index == 0 ? NULL : "it is an error";
    if (!choice != (request->n == 1) || json_integer_value(choice) != index)
        return "n differs";
    if (!has_tokens(json_object_get(line, "prompt_token_ids"), &request->prompt))
        return "the prompt's tokens differ (if a chat template wrote the date into it, give that "
               "day with --chat-template-date)";
    if ((uint64_t)json_integer_value(json_object_get(line, "seed")) != request->sampling.seed)
        return "the seed differs";
    if (length > request->sampling.max_tokens ||
        (length < request->sampling.max_tokens && reason && strcmp(reason, "length") == 0))
        return "max_tokens differs";
    if (!settings || strcmp(settings, lks_hash_settings(request).hex) != 0)
        return "temperature, stop or another such field differs, in that line or in a flag or "
               "default that it takes";
    return NULL;
}

static lks_status claim_line(lks_resume *r, const lks_claim *claim, int32_t index,
                             lks_resume_verdict *verdict, lks_error *err)
{
    json_t *line;

    LKS_TRY(take_line(r, &r->unclaimed, &line, err));
    if (index == 0 && claim->request && claim->drawn_seed)
        claim->request->sampling.seed = (uint64_t)json_integer_value(json_object_get(line, "seed"));

    const char *difference = find_difference(line, claim, index);
    const char *error = json_string_value(json_object_get(line, "error"));

    if (error && strstr(error, LKS_FAULT_MESSAGE))
        *verdict = LKS_RESUME_FAULT;
    else if (error)
        *verdict = strstr(error, LKS_NONFINITE_MESSAGE) ? LKS_RESUME_NONFINITE : LKS_RESUME_FAILED;
    json_decref(line);
    if (!difference)
        return LKS_OK;

    char *why = lks_format(
        "is not the result of line %" PRIu64 " of the input (id %.100s): %s%s%.300s", claim->line,
        claim->id, difference, claim->refusal ? "; " : "", claim->refusal ? claim->refusal : "");
    const lks_status rc = refuse(r, r->unclaimed.number, why, err);

    free(why);
    return rc;
}

lks_status lks_resume_claim(lks_resume *r, const lks_claim *claim, lks_kept *kept,
                            lks_resume_verdict *verdict, lks_error *err)
{
    const int32_t n = claim->request ? claim->request->n : 1;

    *kept = r->unclaimed;
    *verdict = LKS_RESUME_RUN;
    while (kept->count < n && *verdict == LKS_RESUME_RUN && has_line(r, &r->unclaimed))
        LKS_TRY(claim_line(r, claim, kept->count++, verdict, err));
    if (*verdict == LKS_RESUME_RUN && kept->count == n && r->unclaimed.offset <= r->recompute_from)
        *verdict = LKS_RESUME_DONE;
    return LKS_OK;
}

lks_status lks_resume_compare(const lks_resume *r, lks_kept *kept, const lks_buf *result,
                              lks_error *err)
{
    json_t *before;

    has_line(r, kept);
    LKS_TRY(take_line(r, kept, &before, err));
    kept->count--;

    json_t *now = parse(result->data, result->size);
    const bool same = json_equal(before, now);

    json_decref(before);
    json_decref(now);
    return same ? LKS_OK
                : refuse(r, kept->number,
                         "differs from what this run computes in its place, so the line, its "
                         "request, an option or the fingerprint (checkpoint, dtype, device, build) "
                         "has changed",
                         err);
}

lks_status lks_resume_refuse_error(const lks_resume *r, lks_kept kept, lks_error *err)
{
    has_line(r, &kept);
    return refuse(r, kept.number + 1, "is an error, but its request is now accepted", err);
}

lks_status lks_resume_check_end(const lks_resume *r, lks_error *err)
{
    lks_kept rest = r->unclaimed;

    return has_line(r, &rest) ? refuse(r, rest.number + 1, "lies past the input's end", err)
                              : LKS_OK;
}
