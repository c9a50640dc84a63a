#include "text/jinja/builtins.h"
#include "text/jinja/parser.h"

/* From the loosest to the tightest. All of them group to the left. */
enum { COMPARISON, SUM, CONCAT, PRODUCT, POWER, UNARY };

static const struct {
    const char *word;
    int level;
    lks_operator op;
} operators[] = {
    {"==", COMPARISON, LKS_OP_EQUAL},
    {"!=", COMPARISON, LKS_OP_UNEQUAL},
    {"<", COMPARISON, LKS_OP_LESS},
    {"<=", COMPARISON, LKS_OP_LESS_OR_EQUAL},
    {">", COMPARISON, LKS_OP_GREATER},
    {">=", COMPARISON, LKS_OP_GREATER_OR_EQUAL},
    {"in", COMPARISON, LKS_OP_IN},
    {"not", COMPARISON, LKS_OP_NOT_IN},
    {"+", SUM, LKS_OP_ADD},
    {"-", SUM, LKS_OP_SUBTRACT},
    {"~", CONCAT, LKS_OP_CONCAT},
    {"*", PRODUCT, LKS_OP_MULTIPLY},
    {"/", PRODUCT, LKS_OP_DIVIDE},
    {"//", PRODUCT, LKS_OP_FLOOR_DIVIDE},
    {"%", PRODUCT, LKS_OP_MODULO},
    {"**", POWER, LKS_OP_POWER},
};

static lks_node *container(lks_parser *p, lks_value_type type, lks_node *items)
{
    lks_node *node = lks_parser_node(p, LKS_N_CONTAINER, items);

    node->variant = (int)type;
    return node;
}

lks_node *lks_parse_tuple(lks_parser *p, lks_parse_fn *item)
{
    lks_node *first = item(p), *last = first;

    if (!lks_parser_sees(p, ","))
        return first;
    while (lks_parser_accept(p, ",") && p->current.kind != LKS_LEX_TAG_END &&
           !lks_parser_sees(p, ")"))
        last = last->next = item(p);
    return container(p, LKS_V_TUPLE, first);
}

lks_node *lks_parse_list(lks_parser *p, lks_parse_fn *item, const char *closer)
{
    lks_node *first = NULL, **end = &first;

    while (!lks_parser_accept(p, closer)) {
        for (*end = item(p); *end;)
            end = &(*end)->next;
        if (!lks_parser_sees(p, closer))
            lks_parser_expect(p, ",");
    }
    return first;
}

static lks_node *parse_pair(lks_parser *p)
{
    lks_node *key = lks_parse_expression(p);

    lks_parser_expect(p, ":");
    key->next = lks_parse_expression(p);
    return key;
}

static lks_node *parse_argument(lks_parser *p)
{
    lks_parser ahead = *p;
    const int stars = lks_parser_accept(p, "**") ? 2 : lks_parser_accept(p, "*");

    if (stars > 0) {
        lks_node *unpack = lks_parser_node(p, LKS_N_UNPACK, lks_parse_expression(p));

        unpack->variant = stars;
        return unpack;
    }
    if (p->current.kind == LKS_LEX_NAME)
        lks_parser_advance(&ahead);
    if (p->current.kind != LKS_LEX_NAME || !lks_parser_accept(&ahead, "="))
        return lks_parse_expression(p);

    lks_node *named = lks_parser_node(p, LKS_N_NAMED, NULL);
    named->name = p->current.text;
    *p = ahead;
    named->a = lks_parse_expression(p);
    return named;
}

static lks_node *parse_literal(lks_parser *p)
{
    lks_node *node = lks_parser_node(p, LKS_N_LITERAL, NULL);

    node->value = p->current.value;
    for (lks_parser_advance(p);
         node->value.type == LKS_V_STRING && p->current.value.type == LKS_V_STRING;
         lks_parser_advance(p))
        node->value = lks_value_operate(p->run, LKS_OP_ADD, node->value, p->current.value);
    if (node->value.type == LKS_V_STRING)
        node->value.origin =
            NULL; /* Renderings share the tree, so none may extend this in place. */
    return node;
}

static lks_node *parse_name(lks_parser *p)
{
    lks_node *node = lks_parser_node(p, LKS_N_LITERAL, NULL);

    if (lks_parser_accept(p, "true") || lks_parser_accept(p, "True")) {
        node->value = LKS_BOOL(true);
    } else if (lks_parser_accept(p, "false") || lks_parser_accept(p, "False")) {
        node->value = LKS_BOOL(false);
    } else if (lks_parser_accept(p, "none") || lks_parser_accept(p, "None")) {
        node->value = LKS_NONE;
    } else {
        node->kind = LKS_N_NAME;
        node->name = lks_parser_name(p);
    }
    return node;
}

static lks_node *parse_primary(lks_parser *p)
{
    if (p->current.kind == LKS_LEX_LITERAL)
        return parse_literal(p);
    if (p->current.kind == LKS_LEX_NAME)
        return parse_name(p);
    if (lks_parser_accept(p, "["))
        return container(p, LKS_V_LIST, lks_parse_list(p, lks_parse_expression, "]"));
    if (lks_parser_accept(p, "{"))
        return container(p, LKS_V_DICT, lks_parse_list(p, parse_pair, "}"));
    if (!lks_parser_accept(p, "("))
        lks_parser_unexpected(p, "an expression");

    lks_node *inner = lks_parser_sees(p, ")") ? container(p, LKS_V_TUPLE, NULL)
                                              : lks_parse_tuple(p, lks_parse_expression);
    lks_parser_expect(p, ")");
    return inner;
}

static lks_node *parse_bound(lks_parser *p)
{
    return lks_parser_sees(p, ":") || lks_parser_sees(p, "]") ? NULL : lks_parse_expression(p);
}

static lks_node *parse_subscript(lks_parser *p, lks_node *owner)
{
    lks_node *node = lks_parser_node(p, LKS_N_ITEM, owner);

    node->b = lks_parser_sees(p, ":") ? NULL : lks_parse_expression(p);
    if (lks_parser_accept(p, ":")) {
        node->kind = LKS_N_SLICE;
        node->c = parse_bound(p);
        node->d = lks_parser_accept(p, ":") ? parse_bound(p) : NULL;
    }
    lks_parser_expect(p, "]");
    return node;
}

static lks_node *parse_postfix(lks_parser *p, lks_node *node)
{
    for (;;) {
        if (lks_parser_accept(p, "[")) {
            node = parse_subscript(p, node);
        } else if (lks_parser_accept(p, "(")) {
            node = lks_parser_node(p, LKS_N_CALL, node);
            node->b = lks_parse_list(p, parse_argument, ")");
        } else if (!lks_parser_accept(p, ".")) {
            return node;
        } else if (p->current.value.type == LKS_V_INT) {
            node = lks_parser_node(p, LKS_N_ITEM, node);
            node->b = parse_literal(p);
        } else {
            node = lks_parser_node(p, LKS_N_ATTRIBUTE, node);
            node->name = lks_parser_name(p);
        }
    }
}

/* As in jinja2, an unknown name inside an `if` block is an error only once it is reached. */
static lks_node *parse_builtin(lks_parser *p, lks_node_kind kind, lks_node *subject)
{
    lks_node *node = lks_parser_node(p, kind, subject);

    node->name = lks_parser_name(p);
    if (p->conditionals == 0)
        lks_need_builtin(p->run, kind == LKS_N_FILTER ? lks_filters : lks_tests, node->name);
    return node;
}

lks_node *lks_parse_filters(lks_parser *p, lks_node *node)
{
    while (lks_parser_accept(p, "|")) {
        node = parse_builtin(p, LKS_N_FILTER, node);
        if (lks_parser_accept(p, "("))
            node->b = lks_parse_list(p, parse_argument, ")");
    }
    return node;
}

/* A test may have one argument without parentheses: `x is divisibleby 3`. */
static bool sees_bare_argument(const lks_parser *p)
{
    if (p->current.kind == LKS_LEX_NAME)
        return !lks_parser_sees(p, "and") && !lks_parser_sees(p, "or") &&
               !lks_parser_sees(p, "else");
    return p->current.kind == LKS_LEX_LITERAL || lks_parser_sees(p, "[") || lks_parser_sees(p, "{");
}

static lks_node *parse_test(lks_parser *p, lks_node *subject)
{
    const bool negated = lks_parser_accept(p, "not");
    lks_node *node = parse_builtin(p, LKS_N_TEST, subject);

    if (lks_parser_accept(p, "("))
        node->b = lks_parse_list(p, parse_argument, ")");
    else if (sees_bare_argument(p))
        node->b = parse_postfix(p, parse_primary(p));
    return negated ? lks_parser_node(p, LKS_N_NOT, node) : node;
}

static lks_node *parse_signed(lks_parser *p)
{
    const int sign = lks_parser_accept(p, "-") ? -1 : lks_parser_accept(p, "+");

    if (sign == 0)
        return parse_postfix(p, parse_primary(p));
    lks_render_enter(p->run);
    lks_node *node = lks_parser_node(p, LKS_N_SIGN, parse_signed(p));
    lks_render_leave(p->run);
    node->variant = sign;
    return node;
}

static lks_node *parse_unary(lks_parser *p)
{
    lks_node *node = lks_parse_filters(p, parse_signed(p));

    while (lks_parser_accept(p, "is"))
        node = lks_parse_filters(p, parse_test(p, node));
    return node;
}

static lks_node *parse_level(lks_parser *p, int level);

/* An operator of this level with its right side, or NULL. */
static lks_node *parse_operator(lks_parser *p, int level)
{
    for (size_t i = 0; i < LKS_COUNT(operators); i++) {
        if (operators[i].level == level && lks_parser_accept(p, operators[i].word)) {
            lks_node *node = lks_parser_node(p, LKS_N_OPERATOR, NULL);

            if (operators[i].op == LKS_OP_NOT_IN)
                lks_parser_expect(p, "in");
            node->variant = (int)operators[i].op;
            node->b = parse_level(p, level + 1);
            return node;
        }
    }
    return NULL;
}

static lks_node *parse_level(lks_parser *p, int level)
{
    if (level == UNARY)
        return parse_unary(p);
    lks_node *left = parse_level(p, level + 1);

    for (lks_node *node; (node = parse_operator(p, level)) != NULL; left = node)
        node->a = left;
    return left;
}

static lks_node *parse_comparison(lks_parser *p)
{
    lks_node *left = parse_level(p, SUM), *link = parse_operator(p, COMPARISON);

    if (!link)
        return left;
    lks_node *node = lks_parser_node(p, LKS_N_COMPARE, left);
    for (node->b = link; link; link = link->next)
        link->next = parse_operator(p, COMPARISON);
    return node;
}

static lks_node *parse_not(lks_parser *p)
{
    lks_render_enter(p->run);
    lks_node *node = lks_parser_accept(p, "not") ? lks_parser_node(p, LKS_N_NOT, parse_not(p))
                                                 : parse_comparison(p);
    lks_render_leave(p->run);
    return node;
}

static lks_node *parse_chain(lks_parser *p, const char *word, lks_node_kind kind,
                             lks_parse_fn *side)
{
    lks_node *node = side(p);

    while (lks_parser_accept(p, word)) {
        node = lks_parser_node(p, kind, node);
        node->b = side(p);
    }
    return node;
}

static lks_node *parse_and(lks_parser *p)
{
    return parse_chain(p, "and", LKS_N_AND, parse_not);
}

lks_node *lks_parse_or(lks_parser *p)
{
    return parse_chain(p, "or", LKS_N_OR, parse_and);
}

lks_node *lks_parse_expression(lks_parser *p)
{
    lks_render_enter(p->run);
    lks_node *node = lks_parse_or(p);

    while (lks_parser_accept(p, "if")) {
        lks_node *choice = lks_parser_node(p, LKS_N_CHOICE, lks_parse_or(p));

        choice->b = node;
        choice->c = lks_parser_accept(p, "else") ? lks_parse_expression(p) : NULL;
        node = choice;
    }
    lks_render_leave(p->run);
    return node;
}
