/* The parser's primitives. */
#include "text/jinja/parser.h"

lks_node *lks_parser_node(lks_parser *p, lks_node_kind kind, lks_node *a)
{
    lks_node *node = lks_render_alloc(p->run, 1, sizeof *node);

    *node = (lks_node){.kind = kind, .line = p->run->line, .a = a};
    return node;
}

void lks_parser_advance(lks_parser *p)
{
    p->current = lks_lexer_next(&p->lexer);
}

bool lks_parser_sees(const lks_parser *p, const char *word)
{
    return (p->current.kind == LKS_LEX_NAME || p->current.kind == LKS_LEX_SYMBOL) &&
           lks_text_is(p->current.text, word);
}

bool lks_parser_accept(lks_parser *p, const char *word)
{
    const bool seen = lks_parser_sees(p, word);

    if (seen)
        lks_parser_advance(p);
    return seen;
}

void lks_parser_unexpected(lks_parser *p, const char *wanted)
{
    if (p->current.kind == LKS_LEX_END)
        lks_render_fail(p->run, LKS_EFORMAT, "expected %s, but the template ends", wanted);
    lks_render_fail(p->run, LKS_EFORMAT, "expected %s, not '%.*s'", wanted,
                    LKS_QUOTE(p->current.text));
}

void lks_parser_expect(lks_parser *p, const char *word)
{
    lks_builder quoted = {0};

    if (lks_parser_accept(p, word))
        return;
    lks_builder_printf(p->run, &quoted, "'%s'", word);
    lks_builder_put_char(p->run, &quoted, 0);
    lks_parser_unexpected(p, quoted.data);
}

lks_text lks_parser_name(lks_parser *p)
{
    const lks_text name = p->current.text;

    if (p->current.kind != LKS_LEX_NAME)
        lks_parser_unexpected(p, "a name");
    lks_parser_advance(p);
    return name;
}
