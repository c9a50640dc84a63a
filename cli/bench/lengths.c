#include "cli/bench/lengths.h"

#include <ctype.h>
#include <inttypes.h>
#include <strings.h>

#include "base/bounds.h"
#include "base/log.h"
#include "cli/lines.h"
#include "text/utf8.h"

enum { PROMPT, OUTPUT, LOGPROBS, N_COLUMNS, MAX_CELLS = 64, ABSENT = MAX_CELLS };

static const struct {
    const char *name;
    int32_t low, high;
} columns[N_COLUMNS] = {
    {"prompt_tokens", 1, LKS_MAX_WORKLOAD_TOKENS},
    {"output_tokens", 1, LKS_MAX_WORKLOAD_TOKENS},
    {"prompt_logprobs", 0, LKS_DEFAULT_TOP_LOGPROBS},
};

typedef struct {
    lks_text cells[MAX_CELLS + 1]; /* those past `count` are empty */
    size_t count;
    char separator;
} row;

typedef struct {
    size_t places[N_COLUMNS]; /* the cell of each column */
    size_t width;
    bool named;     /* by a heading. Otherwise the columns are in their order, and may be aligned */
    char separator; /* of the first line; 0 before it */
} layout;

/* Commas and spaces also stand inside numbers, so they separate only where nothing else does. */
static char find_separator(lks_text line)
{
    static const char separators[] = "\t;, ";
    const char *best = &separators[strlen(separators) - 1];
    bool quoted = false;

    for (size_t i = 0; i < line.size; i++) {
        const char *found = strchr(separators, line.data[i]);

        quoted ^= line.data[i] == '"';
        if (!quoted && found && found < best)
            best = found;
    }
    return *best;
}

static lks_text unquote(lks_text cell)
{
    cell = lks_text_strip(cell, LKS_BOTH_ENDS);
    if (cell.size >= 2 && cell.data[0] == '"' && cell.data[cell.size - 1] == '"')
        return lks_text_strip(lks_text_slice(cell, 1, cell.size - 1), LKS_BOTH_ENDS);
    return cell;
}

/* `aligned`: a run of tabs is one separator, as a run of spaces always is. */
static lks_status split(lks_text line, bool aligned, row *out, lks_error *err)
{
    bool quoted = false;

    *out = (row){.separator = find_separator(line)};
    if (lks_utf8_valid(line.data, line.size) < line.size)
        return lks_fail(err, LKS_EFORMAT, "it is not UTF-8");
    for (size_t start = 0, end = 0, place = 0; end <= line.size; end++) {
        quoted ^= end < line.size && line.data[end] == '"';
        if (end < line.size && (quoted || line.data[end] != out->separator))
            continue;

        const lks_text cell = unquote(lks_text_slice(line, start, end));

        if (cell.size > 0 && place >= MAX_CELLS)
            return lks_fail(err, LKS_EFULL, "it has more than %d columns", MAX_CELLS);
        if (cell.size > 0) {
            out->cells[place] = cell;
            out->count = place + 1;
        }
        place += cell.size > 0 || !(out->separator == ' ' || (out->separator == '\t' && aligned));
        start = end + 1;
    }
    return LKS_OK;
}

static bool is_named(lks_text cell, const char *name)
{
    return cell.size == strlen(name) && strncasecmp(cell.data, name, cell.size) == 0;
}

/* False, and *table stays as it is, unless the row is a heading. */
static bool read_heading(const row *heading, layout *table)
{
    layout found = {{ABSENT, ABSENT, ABSENT}, heading->count, true, heading->separator};

    for (size_t c = 0; c < N_COLUMNS; c++)
        for (size_t i = 0; i < heading->count; i++)
            if (found.places[c] == ABSENT && is_named(heading->cells[i], columns[c].name))
                found.places[c] = i;
    if (found.places[PROMPT] == ABSENT || found.places[OUTPUT] == ABSENT)
        return false;
    for (size_t i = 0; i < heading->count; i++)
        if (heading->cells[i].size > 0 && i != found.places[PROMPT] && i != found.places[OUTPUT] &&
            i != found.places[LOGPROBS])
            lks_warn("the workload's column '%.*s' is not used",
                     (int)LKS_MIN(heading->cells[i].size, 80), heading->cells[i].data);
    /* Under the usual two headings, a third number needs none. */
    if (heading->count > 2 || found.places[PROMPT] > 0)
        *table = found;
    return true;
}

/* 1200, 1,200 or, as data frames write a column with gaps, 1200.0. Anything else is -1. */
static int64_t parse_count(lks_text cell)
{
    int64_t count = 0;

    if (cell.size > 2 && memcmp(cell.data + cell.size - 2, ".0", 2) == 0)
        cell.size -= 2;
    /* A leading zero is what is left of 1,020 where commas separate. */
    if (cell.size == 0 || cell.size > sizeof "1,000,000,000" || !isdigit((uint8_t)cell.data[0]) ||
        (cell.data[0] == '0' && cell.size > 1))
        return -1;

    const bool grouped = memchr(cell.data, ',', cell.size);

    for (size_t i = 0; i < cell.size; i++) {
        const bool comma = grouped && (cell.size - i) % 4 == 0;

        if (comma ? cell.data[i] != ',' : !isdigit((uint8_t)cell.data[i]))
            return -1;
        count = comma ? count : count * 10 + (cell.data[i] - '0');
    }
    return count;
}

static lks_status read_cell(const row *r, const layout *table, size_t column, int32_t *out,
                            lks_error *err)
{
    const lks_text cell = r->cells[table->places[column]];
    const int64_t count = parse_count(cell);

    *out = -1;
    if (cell.size == 0 && column == LOGPROBS)
        return LKS_OK;
    if (count < columns[column].low || count > columns[column].high)
        return lks_fail(err, LKS_EFORMAT,
                        "%s must be a whole number from %d to %d, not '%.*s'. A line holds "
                        "prompt_tokens, output_tokens and perhaps prompt_logprobs, or those "
                        "headings",
                        columns[column].name, columns[column].low, columns[column].high,
                        (int)LKS_MIN(cell.size, 40), cell.size ? cell.data : "");
    *out = (int32_t)count;
    return LKS_OK;
}

static bool is_blank(char separator)
{
    return separator == ' ' || separator == '\t';
}

static lks_status check_shape(const row *r, const layout *table, lks_error *err)
{
    if (r->count > 1 && r->separator != table->separator &&
        !(is_blank(r->separator) && is_blank(table->separator)))
        return lks_fail(err, LKS_EFORMAT, "its columns are not separated as the first line's are");
    if (r->count > table->width)
        return lks_fail(err, LKS_EFORMAT, "it has %zu columns, where at most %zu belong", r->count,
                        table->width);
    if (!table->named && r->count == 3 && (r->separator == ',' || r->separator == ' ') &&
        r->cells[0].size <= 3 && r->cells[1].size == 3)
        return lks_fail(err, LKS_EFORMAT,
                        "%.*s%c%.3s could be one number or two: separate the columns with tabs, or "
                        "give prompt_logprobs a heading",
                        (int)r->cells[0].size, r->cells[0].data, r->separator, r->cells[1].data);
    return LKS_OK;
}

static lks_status add_line(const lks_line *line, layout *table, lks_workload *out, lks_error *err)
{
    const bool first = !table->separator;
    lks_text text = {line->text, line->size};
    lks_lengths lengths = {.line = line->number};
    row r;

    if (line->kind == LKS_LINE_TOO_LONG)
        return lks_fail(err, LKS_EFULL, "it is longer than %d MiB", LKS_MAX_LINE_BYTES >> 20);
    if (first && text.data[0] == '#') /* as NumPy writes a heading */
        text = lks_text_slice(text, 1, text.size);
    LKS_TRY(split(text, !table->named, &r, err));
    if (r.count == 0)
        return LKS_OK;
    if (first)
        table->separator = r.separator;
    if (first && read_heading(&r, table))
        return LKS_OK;
    if (text.size < line->size)
        return lks_fail(err, LKS_EFORMAT, "only a heading may start with #");
    LKS_TRY(check_shape(&r, table, err));
    LKS_TRY(read_cell(&r, table, PROMPT, &lengths.prompt_tokens, err));
    LKS_TRY(read_cell(&r, table, OUTPUT, &lengths.output_tokens, err));
    LKS_TRY(read_cell(&r, table, LOGPROBS, &lengths.prompt_logprobs, err));
    LKS_PUSH(out, lengths);
    return LKS_OK;
}

static lks_status read_lines(lks_lines *lines, lks_workload *workload, lks_error *err)
{
    layout table = {.places = {PROMPT, OUTPUT, LOGPROBS}, .width = N_COLUMNS};
    uint64_t tokens = 0;
    lks_line line;

    for (;;) {
        const size_t before = workload->count;

        LKS_TRY(lks_lines_next(lines, true, &line, err));
        if (line.kind == LKS_LINE_END)
            break;
        if (add_line(&line, &table, workload, err) != LKS_OK)
            return lks_error_wrap(err, "%s: line %" PRIu64, lines->name, line.number);
        if (workload->count > before)
            tokens += (uint64_t)workload->items[before].prompt_tokens;
        if (workload->count > LKS_MAX_WORKLOAD_REQUESTS || tokens > LKS_MAX_WORKLOAD_TOKENS)
            return lks_fail(err, LKS_EFULL, "%s has more than %d requests or %d prompt tokens",
                            lines->name, LKS_MAX_WORKLOAD_REQUESTS, LKS_MAX_WORKLOAD_TOKENS);
    }
    if (workload->count == 0)
        return lks_fail(err, LKS_EFORMAT, "%s holds no requests", lines->name);
    return LKS_OK;
}

lks_status lks_workload_read(const char *path, lks_workload *out, lks_error *err)
{
    lks_lines lines;
    lks_status rc = lks_lines_open(&lines, path, err);

    if (rc == LKS_OK)
        rc = read_lines(&lines, out, err);
    lks_lines_close(&lines);
    return rc;
}
