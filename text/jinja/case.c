/* Changes the case of a string as Python does, by Unicode's full mappings. */
#include <utf8proc.h>

#include "text/jinja/builtins.h"

enum { CAPITAL_I_WITH_DOT = 0x130, CAPITAL_SIGMA = 0x3A3, FINAL_SIGMA = 0x3C2 };

static bool is_cased(uint32_t c)
{
    const utf8proc_category_t category = utf8proc_category((int32_t)c);

    return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

/* Marks and punctuation that may stand inside a word. */
static bool is_case_ignorable(uint32_t c)
{
    const utf8proc_category_t category = utf8proc_category((int32_t)c);

    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME ||
           category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_LM ||
           category == UTF8PROC_CATEGORY_SK || c == '\'' || c == '.' || c == ':' || c == 0xB7 ||
           c == 0x387 || c == 0x2018 || c == 0x2019;
}

static bool word_goes_on(lks_text text, size_t at)
{
    while (at < text.size) {
        const uint32_t c = lks_utf8_next(text.data, &at);

        if (!is_case_ignorable(c))
            return is_cased(c);
    }
    return false;
}

/* A small letter without a capital of its own, such as a ligature, becomes those that it folds to.
 */
static void put_capital(lks_render *run, lks_builder *out, int32_t c, bool title)
{
    int32_t parts[4];
    const ptrdiff_t count =
        utf8proc_decompose_char(c, parts, LKS_COUNT(parts), UTF8PROC_CASEFOLD, NULL);

    if (count < 2 || utf8proc_category(c) == UTF8PROC_CATEGORY_LU) {
        lks_builder_put_char(run, out, (uint32_t)(title ? utf8proc_totitle : utf8proc_toupper)(c));
        return;
    }
    for (ptrdiff_t i = 0; i < count; i++)
        lks_builder_put_char(run, out,
                             (uint32_t)(title && i > 0 ? parts[i] : utf8proc_toupper(parts[i])));
}

static void put_small(lks_render *run, lks_builder *out, int32_t c)
{
    if (c == CAPITAL_I_WITH_DOT)
        lks_builder_puts(run, out, "i\u0307");
    else
        lks_builder_put_char(run, out, (uint32_t)utf8proc_tolower(c));
}

static bool next_is_capital(lks_case style, uint32_t c)
{
    if (style == LKS_CASE_TITLE_METHOD)
        return !is_cased(c);
    if (style == LKS_CASE_TITLE_FILTER)
        return lks_char_is_python_space(c) || (c > 0 && c < 0x80 && strchr("-({[<", (int)c));
    return style == LKS_CASE_UPPER;
}

lks_value lks_string_case(lks_render *run, const lks_jinja_call *call)
{
    const lks_text text = lks_value_print(run, call->self);
    const lks_case style = (lks_case)call->variant;
    const bool title = style == LKS_CASE_CAPITAL || style == LKS_CASE_TITLE_METHOD;
    bool capital = style != LKS_CASE_LOWER, in_word = false;
    lks_builder out = {0};

    lks_render_spend_bytes(run, text.size);
    for (size_t at = 0; at < text.size;) {
        const uint32_t c = lks_utf8_next(text.data, &at);

        if (capital)
            put_capital(run, &out, (int32_t)c, title);
        else if (c == CAPITAL_SIGMA && in_word && !word_goes_on(text, at))
            lks_builder_put_char(run, &out, FINAL_SIGMA);
        else
            put_small(run, &out, (int32_t)c);
        capital = next_is_capital(style, c);
        in_word = is_cased(c) || (in_word && is_case_ignorable(c));
    }
    if (style == LKS_CASE_TITLE_FILTER)
        return LKS_STRING(lks_builder_text(&out));
    return lks_string_like(call->self, lks_builder_text(&out));
}
