#include "text/normalizer.h"

#include <utf8proc.h>

#include "text/tokenizer.h"

enum { MAX_NORMAL_BYTES = 4 * LKS_MAX_TEXT_BYTES, MAX_DECOMPOSITION = 18 /* that of U+FDFA */ };

typedef LKS_VEC(int32_t) char_list;

static lks_status add_step(void *context, const json_t *json, lks_error *err)
{
    static const char *const forms[] = {"NFD", "NFC", "NFKD", "NFKC"};
    lks_normalizer *normalizer = context;
    lks_normalizer_step *step = &normalizer->steps[normalizer->count++];
    lks_text content;

    for (size_t i = 0; i < LKS_COUNT(forms); i++) {
        if (lks_field_is(json, "type", forms[i])) {
            step->kind = LKS_NORMALIZE_UNICODE;
            step->compose = i % 2;
            step->compatibility = i / 2;
            return LKS_OK;
        }
    }
    if (lks_field_is(json, "type", "Prepend")) {
        step->kind = LKS_NORMALIZE_PREPEND;
        content = lks_field_text(json_object_get(json, "prepend"));
    } else if (lks_field_is(json, "type", "Replace")) {
        step->kind = LKS_NORMALIZE_REPLACE;
        content = lks_field_text(json_object_get(json, "content"));
        LKS_TRY(lks_pattern_load(&step->pattern, json_object_get(json, "pattern"), err));
    } else {
        return lks_component_refuse(json, "NFC, NFD, NFKC, NFKD, Prepend, Replace, Sequence", err);
    }
    if (!content.data)
        return lks_fail(err, LKS_EFORMAT, "Prepend needs \"prepend\", and Replace \"content\"");
    lks_buf_add(&step->content, content.data, content.size);
    return LKS_OK;
}

lks_status lks_normalizer_load(lks_normalizer *normalizer, const json_t *json, lks_error *err)
{
    return lks_components_each(json, "normalizers", add_step, normalizer, err);
}

void lks_normalizer_free(lks_normalizer *normalizer)
{
    for (int i = 0; i < normalizer->count; i++) {
        lks_pattern_free(&normalizer->steps[i].pattern);
        lks_buf_free(&normalizer->steps[i].content);
    }
}

static lks_status check_size(size_t size, lks_error *err)
{
    if (size > MAX_NORMAL_BYTES)
        return lks_fail(err, LKS_EINVAL, "the text grows past %d MiB when it is normalized",
                        MAX_NORMAL_BYTES >> 20);
    return LKS_OK;
}

/* The characters up to Unicode 15 that take part in normal forms, but came after the tokenizers
 * library's tables were made. To it they are plain letters. Ascending. */
static const struct {
    uint32_t first, last;
} too_recent[] = {
    {0x7FD, 0x7FD},     {0x898, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},
    {0xC3C, 0xC3C},     {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x1715, 0x1715},
    {0x1ABF, 0x1ACE},   {0x1DF6, 0x1DFA},   {0x32FF, 0x32FF},   {0xA7F2, 0xA7F4},
    {0xA82C, 0xA82C},   {0xAB69, 0xAB69},   {0x10781, 0x10785}, {0x10787, 0x107B0},
    {0x107B2, 0x107BA}, {0x10D24, 0x10D27}, {0x10EAB, 0x10EAC}, {0x10EFD, 0x10EFF},
    {0x10F46, 0x10F50}, {0x10F82, 0x10F85}, {0x11070, 0x11070}, {0x1133B, 0x1133B},
    {0x1145E, 0x1145E}, {0x11839, 0x1183A}, {0x11930, 0x11930}, {0x11938, 0x11938},
    {0x1193D, 0x1193E}, {0x11943, 0x11943}, {0x119E0, 0x119E0}, {0x11A34, 0x11A34},
    {0x11A47, 0x11A47}, {0x11A99, 0x11A99}, {0x11D42, 0x11D42}, {0x11D44, 0x11D45},
    {0x11D97, 0x11D97}, {0x11F41, 0x11F42}, {0x16FF0, 0x16FF1}, {0x1E030, 0x1E06D},
    {0x1E08F, 0x1E08F}, {0x1E130, 0x1E136}, {0x1E2AE, 0x1E2AE}, {0x1E2EC, 0x1E2EF},
    {0x1E4EC, 0x1E4EF}, {0x1F16C, 0x1F16C}, {0x1FBF0, 0x1FBF9},
};

static bool is_too_recent(uint32_t c)
{
    for (size_t i = 0; i < LKS_COUNT(too_recent) && too_recent[i].first <= c; i++)
        if (c <= too_recent[i].last)
            return true;
    return false;
}

static int combining_class(int32_t c)
{
    return utf8proc_get_property(c)->combining_class;
}

/* A stable counting sort by class. utf8proc's own sort is quadratic in a run of marks. */
static void sort_marks(int32_t *marks, size_t count)
{
    int32_t *copy = lks_memdup(marks, count * sizeof *marks);
    uint32_t starts[257] = {0};

    for (size_t i = 0; i < count; i++)
        starts[combining_class(copy[i]) + 1]++;
    for (size_t i = 1; i < LKS_COUNT(starts); i++)
        starts[i] += starts[i - 1];
    for (size_t i = 0; i < count; i++)
        marks[starts[combining_class(copy[i])]++] = copy[i];
    free(copy);
}

/* Orders decomposed characters, composes them if asked to, and moves them to *out. */
static void flush_chars(char_list *chars, bool compose, lks_buf *out)
{
    for (size_t start = 0, end = 0; start < chars->count; start = ++end) {
        while (end < chars->count && combining_class(chars->items[end]) != 0)
            end++;
        if (end - start > 1)
            sort_marks(chars->items + start, end - start);
    }
    if (compose && chars->count > 1)
        chars->count = (size_t)utf8proc_normalize_utf32(
            chars->items, (utf8proc_ssize_t)chars->count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (size_t i = 0; i < chars->count; i++)
        lks_utf8_put(out, (uint32_t)chars->items[i]);
    chars->count = 0;
}

static lks_status normal_form(const lks_normalizer_step *step, lks_text text, lks_buf *out,
                              lks_error *err)
{
    const int options = UTF8PROC_DECOMPOSE | (step->compatibility ? UTF8PROC_COMPAT : 0);
    lks_status rc = LKS_OK;
    char_list chars = {0};

    for (size_t at = 0; at < text.size && rc == LKS_OK;) {
        const uint32_t c = lks_utf8_next(text.data, &at);

        if (is_too_recent(c)) {
            flush_chars(&chars, step->compose, out);
            lks_utf8_put(out, c);
            continue;
        }
        /* Neither joins what came before, though utf8proc takes U+11A7 for a final consonant. */
        if (c < 0x80 || c == 0x11A7)
            flush_chars(&chars, step->compose, out);
        LKS_RESERVE(&chars, chars.count + MAX_DECOMPOSITION);
        chars.count += (size_t)utf8proc_decompose_char((int32_t)c, chars.items + chars.count,
                                                       MAX_DECOMPOSITION, options, NULL);
        rc = check_size(out->size + chars.count, err);
    }
    flush_chars(&chars, step->compose, out);
    free(chars.items);
    return rc;
}

typedef struct {
    lks_text content;
    lks_buf *out;
} replacing;

static lks_status replace_part(void *context, lks_text part, bool is_match, lks_error *err)
{
    const replacing *r = context;
    const lks_text text = is_match ? r->content : part;

    lks_buf_add(r->out, text.data, text.size);
    return check_size(r->out->size, err);
}

lks_status lks_normalize(const lks_normalizer *normalizer, lks_text *text,
                         lks_normalizer_scratch *scratch, lks_error *err)
{
    for (int i = 0; i < normalizer->count && text->size > 0; i++) {
        const lks_normalizer_step *step = &normalizer->steps[i];
        lks_buf *out = &scratch->turns[i % 2];
        replacing r = {lks_buf_text(&step->content), out};

        lks_buf_truncate(out, 0);
        switch (step->kind) {
        case LKS_NORMALIZE_UNICODE:
            LKS_TRY(normal_form(step, *text, out, err));
            break;
        case LKS_NORMALIZE_PREPEND:
            lks_buf_add(out, r.content.data, r.content.size);
            lks_buf_add(out, text->data, text->size);
            break;
        case LKS_NORMALIZE_REPLACE:
            LKS_TRY(
                lks_pattern_each(&step->pattern, *text, &scratch->pattern, replace_part, &r, err));
            break;
        }
        *text = lks_buf_text(out);
    }
    return check_size(text->size, err);
}

void lks_normalizer_scratch_free(lks_normalizer_scratch *scratch)
{
    lks_buf_free(&scratch->turns[0]);
    lks_buf_free(&scratch->turns[1]);
    lks_pattern_scratch_free(&scratch->pattern);
}
