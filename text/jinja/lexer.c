#include "text/jinja/lexer.h"

#include <ctype.h>
#include <errno.h>

lks_lexer lks_lexer_start(lks_render *run, lks_text source)
{
    char *copy = lks_render_alloc(run, source.size + 1, 1);
    size_t size = 0;

    for (size_t i = 0; i < source.size; i++) {
        const bool is_cr = source.data[i] == '\r';

        copy[size++] = (char)(is_cr ? '\n' : source.data[i]);
        i += is_cr && i + 1 < source.size && source.data[i + 1] == '\n';
    }
    if (size > 0 && copy[size - 1] == '\n')
        copy[--size] = '\0';
    return (lks_lexer){.run = run, .source = {copy, size}, .line = 1};
}

static lks_text rest(const lks_lexer *l)
{
    return lks_text_slice(l->source, l->at, l->source.size);
}

static void skip_spaces(lks_lexer *l)
{
    l->at = l->source.size - lks_text_strip(rest(l), LKS_LEFT).size;
}

static void note_line(lks_lexer *l)
{
    for (; l->counted < l->at; l->counted++)
        l->line += l->source.data[l->counted] == '\n';
    l->run->line = l->line;
}

static lks_lexeme take(lks_lexer *l, lks_lexeme_kind kind, size_t size)
{
    l->at += size;
    return (lks_lexeme){.kind = kind, .text = lks_text_slice(l->source, l->at - size, l->at)};
}

/* After a tag, "-" takes all white space and "+" none. By default a block takes one line end. */
static void close_tag(lks_lexer *l, char sign, bool is_block)
{
    if (sign == '-')
        skip_spaces(l);
    else if (sign != '+' && is_block && l->source.data[l->at] == '\n')
        l->at++;
    l->closer = 0;
}

static size_t find_tag(const lks_lexer *l)
{
    const char *s = l->source.data;
    size_t at = l->at;

    while (at < l->source.size && !(s[at] == '{' && s[at + 1] && strchr("{%#", s[at + 1])))
        at++;
    return at;
}

/* Before a tag, "-" takes all white space and "+" none. By default a block takes its indent. */
static lks_lexeme read_data(lks_lexer *l, size_t tag)
{
    const char *s = l->source.data;
    lks_lexeme data = take(l, LKS_LEX_DATA, tag - l->at);
    const lks_text bare = lks_text_strip(data.text, LKS_RIGHT);

    if (tag == l->source.size || s[tag + 2] == '+')
        return data;
    if (s[tag + 2] == '-') {
        data.text = bare;
    } else if (s[tag + 1] != '{') {
        const char *start = s + tag;

        while (start > bare.data + bare.size && start[-1] != '\n')
            start--;
        if (start == s || start[-1] == '\n')
            data.text.size = (size_t)(start - data.text.data);
    }
    return data;
}

/* If the block tag at `tag` holds `word` alone, where it ends. Otherwise 0. */
static size_t bare_tag_end(const lks_lexer *l, size_t tag, const char *word)
{
    const char *s = l->source.data;
    lks_lexer ahead = *l;

    ahead.at = tag + (s[tag + 2] == '-' || s[tag + 2] == '+' ? 3 : 2);
    skip_spaces(&ahead);
    if (!lks_text_starts_with(rest(&ahead), lks_text_of(word)))
        return 0;
    ahead.at += strlen(word);
    skip_spaces(&ahead);
    ahead.at += s[ahead.at] == '-' || s[ahead.at] == '+';
    return lks_text_starts_with(rest(&ahead), lks_text_of("%}")) ? ahead.at + 2 : 0;
}

/* The text from `start` to the next endraw tag. Unlike other tags, raw keeps its line end. */
static lks_lexeme read_raw(lks_lexer *l, size_t start)
{
    size_t tag = start, end = 0;

    l->at = start;
    close_tag(l, l->source.data[start - 3], false);
    for (; (tag = lks_text_find(l->source, tag, lks_text_of("{%"))) < l->source.size; tag += 2)
        if ((end = bare_tag_end(l, tag, "endraw")) > 0)
            break;
    if (end == 0)
        lks_render_fail(l->run, LKS_EFORMAT, "a raw block is not closed");

    const lks_lexeme data = read_data(l, tag);

    l->at = end;
    close_tag(l, l->source.data[end - 3], true);
    return data;
}

static lks_lexeme read_outside(lks_lexer *l)
{
    const char *s = l->source.data;

    for (;;) {
        const size_t tag = find_tag(l);

        note_line(l);
        if (tag > l->at)
            return read_data(l, tag);
        if (tag == l->source.size)
            return take(l, LKS_LEX_END, 0);
        const char kind = s[tag + 1];
        const size_t size = s[tag + 2] == '-' || s[tag + 2] == '+' ? 3 : 2;
        const size_t raw = kind == '%' ? bare_tag_end(l, tag, "raw") : 0;
        if (raw > 0)
            return read_raw(l, raw);
        if (kind != '#') {
            l->closer = kind == '{' ? '}' : '%';
            return take(l, kind == '{' ? LKS_LEX_PRINT_START : LKS_LEX_BLOCK_START, size);
        }
        const size_t end = lks_text_find(l->source, tag + size, lks_text_of("#}"));
        if (end == l->source.size)
            lks_render_fail(l->run, LKS_EFORMAT, "a comment is not closed");
        l->at = end + 2;
        close_tag(l, (char)(end > tag + size ? s[end - 1] : 0), true);
    }
}

/* Reads from `least` to `most` digits as the number of a character. */
static uint32_t read_code(lks_lexer *l, uint32_t base, int least, int most)
{
    static const char digits[] = "0123456789abcdef";
    uint32_t code = 0;
    int count = 0;

    for (; count < most; count++, l->at++) {
        const char *digit = memchr(digits, tolower((uint8_t)l->source.data[l->at]), base);

        if (!digit)
            break;
        code = code * base + (uint32_t)(digit - digits);
    }
    if (count < least || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000))
        lks_render_fail(l->run, LKS_EFORMAT, "a string has a bad escape");
    return code;
}

/* Reads what follows a backslash. An escape that Python lacks stays as it is. */
static void read_escape(lks_lexer *l, lks_builder *out)
{
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    const char c = l->source.data[l->at];
    const char *letter = c ? strchr(letters, c) : NULL;
    const int digits = c == 'x' ? 2 : c == 'u' ? 4 : c == 'U' ? 8 : 0;

    l->at += letter || digits || c == '\n';
    if (letter)
        lks_builder_put_char(l->run, out, (uint32_t)meanings[letter - letters]);
    else if (digits)
        lks_builder_put_char(l->run, out, read_code(l, 16, digits, digits));
    else if (c >= '0' && c <= '7')
        lks_builder_put_char(l->run, out, read_code(l, 8, 1, 3));
    else if (c == 'N')
        lks_render_fail(l->run, LKS_EUNSUPPORTED, "the escape \\N is not supported");
    else if (c != '\n')
        lks_builder_puts(l->run, out, "\\");
}

static lks_lexeme read_string(lks_lexer *l)
{
    const size_t start = l->at;
    const uint32_t quote = lks_utf8_next(l->source.data, &l->at);
    lks_builder out = {0};

    for (;;) {
        if (l->at == l->source.size)
            lks_render_fail(l->run, LKS_EFORMAT, "a string is not closed");
        const uint32_t c = lks_utf8_next(l->source.data, &l->at);
        if (c == quote)
            return (lks_lexeme){LKS_LEX_LITERAL, lks_text_slice(l->source, start, l->at),
                                LKS_STRING(lks_builder_text(&out))};
        if (c == '\\')
            read_escape(l, &out);
        else
            lks_builder_put_char(l->run, &out, c);
    }
}

static lks_lexeme read_number(lks_lexer *l)
{
    static const char digits[] = "0123456789";
    const char *s = l->source.data + l->at;
    const size_t whole = strspn(s, digits);
    size_t size = whole;

    if (s[-1] != '.') { /* In a.0.1 both numbers are indices. */
        if (s[size] == '.' && isdigit((uint8_t)s[size + 1]))
            size += 1 + strspn(s + size + 1, digits);
        if (s[size] == 'e' || s[size] == 'E') {
            const size_t first = size + 1 + (s[size + 1] == '-' || s[size + 1] == '+');

            size = isdigit((uint8_t)s[first]) ? first + strspn(s + first, digits) : size;
        }
    }
    lks_lexeme number = take(l, LKS_LEX_LITERAL, size);
    errno = 0;
    number.value = size > whole ? LKS_FLOAT(strtod(s, NULL)) : LKS_INT(strtoll(s, NULL, 10));
    if (size == whole && errno == ERANGE)
        lks_render_fail(l->run, LKS_EUNSUPPORTED,
                        "an integer of more than 64 bits is not supported");
    return number;
}

static lks_lexeme read_symbol(lks_lexer *l)
{
    static const char *const pairs[] = {"==", "!=", "<=", ">=", "//", "**"};
    const char c = l->source.data[l->at];
    size_t size = 0;

    for (size_t i = 0; i < LKS_COUNT(pairs); i++)
        if (lks_text_starts_with(rest(l), lks_text_of(pairs[i])))
            return take(l, LKS_LEX_SYMBOL, 2);
    l->brackets += (c == '(' || c == '[' || c == '{') - (c == ')' || c == ']' || c == '}');
    lks_utf8_next(rest(l).data, &size);
    return take(l, LKS_LEX_SYMBOL, size); /* The parser refuses those that mean nothing. */
}

static lks_lexeme read_inside(lks_lexer *l)
{
    skip_spaces(l);
    note_line(l);
    const char *s = rest(l).data;
    const bool is_block = l->closer == '%', has_sign = *s == '-' || (*s == '+' && is_block);
    size_t size = 0;

    if (l->at == l->source.size)
        return take(l, LKS_LEX_END, 0);
    if (l->brackets == 0 && s[has_sign] == l->closer && s[has_sign + 1] == '}') {
        const lks_lexeme end = take(l, LKS_LEX_TAG_END, has_sign ? 3 : 2);

        close_tag(l, *s, is_block);
        return end;
    }
    if (*s == '\'' || *s == '"')
        return read_string(l);
    if (isdigit((uint8_t)*s))
        return read_number(l);
    for (size_t at = 0; lks_char_is_word(lks_utf8_next(s, &at));)
        size = at;
    return size > 0 ? take(l, LKS_LEX_NAME, size) : read_symbol(l);
}

lks_lexeme lks_lexer_next(lks_lexer *lexer)
{
    return lexer->closer ? read_inside(lexer) : read_outside(lexer);
}
