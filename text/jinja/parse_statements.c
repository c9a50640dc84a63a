/* Statements, and so a whole template. */
#include "text/jinja/parser.h"

static void end_tag(lks_parser *p)
{
    if (p->current.kind != LKS_LEX_TAG_END)
        lks_parser_unexpected(p, "the tag's end");
    lks_parser_advance(p);
}

static lks_node *parse_statements(lks_parser *p);

/* The rest of an opening tag, and the statements up to the name in the tag that ends them. */
static lks_node *parse_body(lks_parser *p, bool in_loop)
{
    const bool outer = p->in_loop;

    lks_parser_accept(p, ":");
    end_tag(p);
    p->in_loop = in_loop;
    lks_render_enter(p->run);
    lks_node *body = parse_statements(p);
    lks_render_leave(p->run);
    p->in_loop = outer;
    return body;
}

/* Leaves "endif" to be read. */
static lks_node *parse_branches(lks_parser *p)
{
    lks_node *first = NULL, **otherwise = &first;

    do {
        lks_node *node = lks_parser_node(p, LKS_N_IF, NULL);

        node->a = lks_parse_tuple(p, lks_parse_or);
        node->b = parse_body(p, p->in_loop);
        *otherwise = node;
        otherwise = &node->c;
    } while (lks_parser_accept(p, "elif"));
    if (lks_parser_accept(p, "else"))
        *otherwise = parse_body(p, p->in_loop);
    return first;
}

static lks_node *parse_if(lks_parser *p)
{
    p->conditionals++;
    lks_node *node = parse_branches(p);
    p->conditionals--;
    lks_parser_expect(p, "endif");
    return node;
}

static lks_node *parse_target(lks_parser *p)
{
    lks_node *node;

    if (lks_parser_accept(p, "(")) {
        lks_render_enter(p->run);
        node = lks_parse_tuple(p, parse_target);
        lks_render_leave(p->run);
        lks_parser_expect(p, ")");
        return node;
    }
    node = lks_parser_node(p, LKS_N_NAME, NULL);
    node->name = lks_parser_name(p);
    if (lks_parser_accept(p, ".")) {
        node = lks_parser_node(p, LKS_N_ATTRIBUTE, node);
        node->name = lks_parser_name(p);
    }
    return node;
}

static lks_node *parse_for(lks_parser *p)
{
    lks_node *node = lks_parser_node(p, LKS_N_FOR, lks_parse_tuple(p, parse_target));

    lks_parser_expect(p, "in");
    node->b = lks_parse_tuple(p, lks_parse_or);
    if (lks_parser_accept(p, "if"))
        node->filter = lks_parse_expression(p);
    if (lks_parser_sees(p, "recursive"))
        lks_render_fail(p->run, LKS_EUNSUPPORTED, "a recursive loop is not supported");
    node->c = parse_body(p, true);
    if (lks_parser_accept(p, "else"))
        node->d = parse_body(p, p->in_loop);
    lks_parser_expect(p, "endfor");
    return node;
}

/* A block whose text becomes a value, after any filters in its opening tag. */
static lks_node *parse_capture(lks_parser *p, const char *end)
{
    lks_node *capture = lks_parser_node(p, LKS_N_CAPTURE, NULL);
    lks_node *filtered = lks_parse_filters(p, capture);

    capture->a = parse_body(p, false);
    lks_parser_expect(p, end);
    return filtered;
}

static lks_node *parse_set(lks_parser *p)
{
    lks_node *node = lks_parser_node(p, LKS_N_SET, lks_parse_tuple(p, parse_target));

    node->b = lks_parser_accept(p, "=") ? lks_parse_tuple(p, lks_parse_expression)
                                        : parse_capture(p, "endset");
    return node;
}

static lks_node *parse_parameter(lks_parser *p)
{
    lks_node *node = lks_parser_node(p, LKS_N_NAMED, NULL);

    node->name = lks_parser_name(p);
    node->a = lks_parser_accept(p, "=") ? lks_parse_expression(p) : NULL;
    return node;
}

static lks_node *parse_macro(lks_parser *p)
{
    lks_node *node = lks_parser_node(p, LKS_N_MACRO, NULL);

    node->name = lks_parser_name(p);
    lks_parser_expect(p, "(");
    node->a = lks_parse_list(p, parse_parameter, ")");
    node->b = parse_body(p, false);
    lks_parser_expect(p, "endmacro");
    return node;
}

/* From a tag's name to just before the end of its last tag. */
static lks_node *parse_block(lks_parser *p)
{
    const lks_text name = lks_parser_name(p);

    if (lks_text_is(name, "if"))
        return parse_if(p);
    if (lks_text_is(name, "for"))
        return parse_for(p);
    if (lks_text_is(name, "set"))
        return parse_set(p);
    if (lks_text_is(name, "macro"))
        return parse_macro(p);
    if (lks_text_is(name, "generation")) /* transformers' mark for the assistant's tokens */
        return lks_parser_node(p, LKS_N_PRINT, parse_capture(p, "endgeneration"));
    if (!lks_text_is(name, "break") && !lks_text_is(name, "continue"))
        lks_render_fail(p->run, LKS_EUNSUPPORTED, "the tag '%.*s' is not supported",
                        LKS_QUOTE(name));
    if (!p->in_loop)
        lks_render_fail(p->run, LKS_EFORMAT, "'%.*s' is outside a loop", LKS_QUOTE(name));
    return lks_parser_node(p, lks_text_is(name, "break") ? LKS_N_BREAK : LKS_N_CONTINUE, NULL);
}

static bool sees_block_end(const lks_parser *p)
{
    return lks_parser_sees(p, "else") || lks_parser_sees(p, "elif") ||
           (p->current.kind == LKS_LEX_NAME &&
            lks_text_starts_with(p->current.text, lks_text_of("end")));
}

static lks_node *parse_statements(lks_parser *p)
{
    lks_node *first = NULL;

    for (lks_node **end = &first; p->current.kind != LKS_LEX_END; end = &(*end)->next) {
        const lks_lexeme start = p->current;

        lks_parser_advance(p);
        if (start.kind == LKS_LEX_DATA) {
            *end = lks_parser_node(p, LKS_N_PRINT, lks_parser_node(p, LKS_N_LITERAL, NULL));
            (*end)->a->value = LKS_STRING(start.text);
            continue;
        }
        if (start.kind == LKS_LEX_PRINT_START)
            *end = lks_parser_node(p, LKS_N_PRINT, lks_parse_tuple(p, lks_parse_expression));
        else if (sees_block_end(p))
            break;
        else
            *end = parse_block(p);
        end_tag(p);
    }
    return first;
}

const lks_node *lks_parse_template(lks_render *run, lks_text source)
{
    lks_parser p = {.run = run, .lexer = lks_lexer_start(run, source)};

    lks_parser_advance(&p);
    const lks_node *body = parse_statements(&p);
    if (p.current.kind != LKS_LEX_END)
        lks_render_fail(run, LKS_EFORMAT, "'%.*s' has no block to end", LKS_QUOTE(p.current.text));
    return body;
}
