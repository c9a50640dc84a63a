/* Jinja's tests: the names that can follow `is`. */
#include "text/jinja/builtins.h"

/* What has a length and items. As in jinja2, that includes an undefined value. */
#define SEQUENCES (LKS_ARRAYS | LKS_TYPE(STRING) | LKS_TYPE(DICT) | LKS_TYPE(UNDEFINED))
#define CALLABLES (LKS_TYPE(MACRO) | LKS_TYPE(BUILTIN) | LKS_TYPE(LOOP) | LKS_TYPE(UNDEFINED))

static lks_value test_type(lks_render *run, const lks_jinja_call *call)
{
    (void)run;
    return LKS_BOOL(lks_value_is(call->self, (unsigned)call->variant));
}

static lks_value test_boolean(lks_render *run, const lks_jinja_call *call)
{
    (void)run;
    return LKS_BOOL(call->self.type == LKS_V_BOOL && call->self.integer == call->variant);
}

static lks_value test_operator(lks_render *run, const lks_jinja_call *call)
{
    return lks_value_operate(run, (lks_operator)call->variant, call->self, call->arg[0]);
}

/* The variant is the remainder, by the argument or by 2. */
static lks_value test_remainder(lks_render *run, const lks_jinja_call *call)
{
    const lks_value divisor = call->arg[0].type == LKS_V_ABSENT ? LKS_INT(2) : call->arg[0];
    const lks_value rest = lks_value_operate(run, LKS_OP_MODULO, call->self, divisor);

    return LKS_BOOL(lks_value_equal(run, rest, LKS_INT(call->variant)));
}

static lks_value test_sameas(lks_render *run, const lks_jinja_call *call)
{
    const lks_value a = call->self, b = call->arg[0];

    if (a.type != b.type || a.type == LKS_V_UNDEFINED)
        return LKS_BOOL(false);
    if (lks_value_is(a, LKS_ARRAYS | LKS_TYPE(DICT)))
        return LKS_BOOL(a.values == b.values);
    return LKS_BOOL(lks_value_equal(run, a, b));
}

const lks_builtin lks_tests[] = {
    {"boolean", test_type, {0}, 0, LKS_TYPE(BOOL)},
    {"callable", test_type, {0}, 0, CALLABLES},
    {"defined", test_type, {0}, 0, (int)~LKS_TYPE(UNDEFINED)},
    {"float", test_type, {0}, 0, LKS_TYPE(FLOAT)},
    {"integer", test_type, {0}, 0, LKS_TYPE(INT)},
    {"iterable", test_type, {0}, 0, SEQUENCES | LKS_TYPE(GENERATOR) | LKS_TYPE(LOOP)},
    {"mapping", test_type, {0}, 0, LKS_TYPE(DICT)},
    {"none", test_type, {0}, 0, LKS_TYPE(NONE)},
    {"number", test_type, {0}, 0, LKS_NUMBERS},
    {"sequence", test_type, {0}, 0, SEQUENCES},
    {"string", test_type, {0}, 0, LKS_TYPE(STRING)},
    {"undefined", test_type, {0}, 0, LKS_TYPE(UNDEFINED)},
    {"false", test_boolean, {0}, 0, 0},
    {"true", test_boolean, {0}, 0, 1},
    {"divisibleby", test_remainder, {"num"}, 1, 0},
    {"even", test_remainder, {0}, 0, 0},
    {"odd", test_remainder, {0}, 0, 1},
    {"sameas", test_sameas, {"other"}, 1, 0},
    {"in", test_operator, {"seq"}, 1, LKS_OP_IN},
    {"==", test_operator, {"other"}, 1, LKS_OP_EQUAL},
    {"eq", test_operator, {"other"}, 1, LKS_OP_EQUAL},
    {"equalto", test_operator, {"other"}, 1, LKS_OP_EQUAL},
    {"!=", test_operator, {"other"}, 1, LKS_OP_UNEQUAL},
    {"ne", test_operator, {"other"}, 1, LKS_OP_UNEQUAL},
    {"<", test_operator, {"other"}, 1, LKS_OP_LESS},
    {"lt", test_operator, {"other"}, 1, LKS_OP_LESS},
    {"lessthan", test_operator, {"other"}, 1, LKS_OP_LESS},
    {"<=", test_operator, {"other"}, 1, LKS_OP_LESS_OR_EQUAL},
    {"le", test_operator, {"other"}, 1, LKS_OP_LESS_OR_EQUAL},
    {">", test_operator, {"other"}, 1, LKS_OP_GREATER},
    {"gt", test_operator, {"other"}, 1, LKS_OP_GREATER},
    {"greaterthan", test_operator, {"other"}, 1, LKS_OP_GREATER},
    {">=", test_operator, {"other"}, 1, LKS_OP_GREATER_OR_EQUAL},
    {"ge", test_operator, {"other"}, 1, LKS_OP_GREATER_OR_EQUAL},
    {0},
};
