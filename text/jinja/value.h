/* A template's values, which behave as Python's do. They are passed by copy, point into the run's
 * memory, the template or the variables, and never change once made, except for a namespace.
 * Strings are valid UTF-8. An operation that Python would refuse fails the run. */
#pragma once

#include "text/jinja/run.h"

typedef enum {
    LKS_V_ABSENT, /* an argument that was not given; templates never see it */
    LKS_V_UNDEFINED,
    LKS_V_NONE,
    LKS_V_BOOL,
    LKS_V_INT,
    LKS_V_FLOAT,
    LKS_V_STRING,
    LKS_V_LIST,
    LKS_V_TUPLE,
    LKS_V_GENERATOR, /* from map, select and their kin: always true, and without a length */
    LKS_V_DICT,
    LKS_V_NAMESPACE,
    LKS_V_LOOP,
    LKS_V_MACRO,
    LKS_V_BUILTIN,
} lks_value_type;

typedef struct lks_value lks_value;

/* A dictionary is a list of key, value, key, value, in the order of insertion. */
typedef struct {
    lks_value *items;
    size_t count, capacity;
} lks_values;

struct lks_value {
    lks_value_type type;
    bool markup; /* a string that went through `safe` */
    union {
        int64_t integer; /* a bool too */
        struct {
            double real;
            const char *spelling; /* of one of text/big_numbers.h; else NULL */
        };
        struct {
            lks_text text;       /* of a string, or the name of what is undefined */
            lks_builder *origin; /* if not NULL, holds `text` at its start */
        };
        struct {
            lks_values *values; /* of a list, tuple, generator, dict, namespace or loop */
            size_t position;    /* of a loop */
        };
        struct {
            const struct lks_node *macro;
            struct lks_scope *closure;
        };
        struct {
            const struct lks_builtin *builtin;
            const lks_value *self; /* of a method, or NULL */
        };
    };
};

#define LKS_NONE ((lks_value){.type = LKS_V_NONE})
#define LKS_BOOL(x) ((lks_value){.type = LKS_V_BOOL, .integer = (x) ? 1 : 0})
#define LKS_INT(x) ((lks_value){.type = LKS_V_INT, .integer = (int64_t)(x)})
#define LKS_FLOAT(x) ((lks_value){.type = LKS_V_FLOAT, .real = (x)})
#define LKS_STRING(x) ((lks_value){.type = LKS_V_STRING, .text = (x)})
#define LKS_UNDEFINED(name) ((lks_value){.type = LKS_V_UNDEFINED, .text = (name)})

/* Sets of types. */
#define LKS_TYPE(name) (1U << LKS_V_##name)
#define LKS_INTEGERS (LKS_TYPE(BOOL) | LKS_TYPE(INT))
#define LKS_NUMBERS (LKS_INTEGERS | LKS_TYPE(FLOAT))
#define LKS_ARRAYS (LKS_TYPE(LIST) | LKS_TYPE(TUPLE))
#define LKS_NOT_GIVEN (LKS_TYPE(ABSENT) | LKS_TYPE(NONE))

static inline bool lks_value_is(lks_value value, unsigned types)
{
    return types >> value.type & 1;
}

/* A string made from `source`, whose mark it keeps. */
static inline lks_value lks_string_like(lks_value source, lks_text text)
{
    return (lks_value){.type = LKS_V_STRING, .markup = source.markup, .text = text};
}

/* ---- value.c ---- */

/* An empty list, tuple, generator, dict or namespace, and the ways to fill one. */
lks_value lks_value_container(lks_render *run, lks_value_type type);
void lks_values_push(lks_render *run, lks_values *values, lks_value item);
void lks_dict_set(lks_render *run, lks_values *dict, lks_value key, lks_value value);
lks_value *lks_dict_find(lks_render *run, const lks_values *dict, lks_value key); /* or NULL */

/* A list of a dict's (key, value) tuples. */
lks_value lks_dict_pairs(lks_render *run, const lks_values *dict);

/* Strings keep pointing into `json`. */
lks_value lks_value_from_json(lks_render *run, const json_t *json);

/* Fails: `action` ("loop over") cannot be done to this value. */
noreturn void lks_value_refuse(lks_render *run, const char *action, lks_value value);
const char *lks_value_type_name(lks_value value);

bool lks_value_true(lks_value value);
bool lks_value_equal(lks_render *run, lks_value a, lks_value b);
int lks_value_order(lks_render *run, lks_value a, lks_value b); /* negative, 0 or positive */
size_t lks_value_length(lks_render *run, lks_value value);

/* A stable sort of `items` by keys[items->count], into a new list. */
lks_value lks_values_sort(lks_render *run, const lks_values *items, const lks_value *keys,
                          bool reverse);

/* What a loop would visit. Do not change the result. */
lks_values *lks_value_items(lks_render *run, lks_value value);

/* The value itself, which must have that type. */
int64_t lks_value_integer(lks_render *run, lks_value value);
double lks_value_real(lks_render *run, lks_value value);
lks_text lks_value_string(lks_render *run, lks_value value);

/* ---- print.c ---- */

/* Python's str() and repr(). */
lks_text lks_value_print(lks_render *run, lks_value value);
lks_text lks_value_repr(lks_render *run, lks_value value);

/* The arguments of Python's json.dumps(). */
typedef struct {
    lks_text indent; /* `data` is NULL for one line */
    lks_text comma, colon;
    bool ensure_ascii, sort_keys;
} lks_json_style;

lks_text lks_value_to_json(lks_render *run, lks_value value, const lks_json_style *style);

/* ---- format.c ---- */

/* format % given, where `format` is a string. */
lks_value lks_string_percent(lks_render *run, lks_value format, lks_value given);

/* ---- operators.c ---- */

typedef enum {
    LKS_OP_ADD,
    LKS_OP_SUBTRACT,
    LKS_OP_MULTIPLY,
    LKS_OP_DIVIDE,
    LKS_OP_FLOOR_DIVIDE,
    LKS_OP_MODULO,
    LKS_OP_POWER,
    LKS_OP_CONCAT,
    LKS_OP_EQUAL,
    LKS_OP_UNEQUAL,
    LKS_OP_LESS,
    LKS_OP_LESS_OR_EQUAL,
    LKS_OP_GREATER,
    LKS_OP_GREATER_OR_EQUAL,
    LKS_OP_IN,
    LKS_OP_NOT_IN,
} lks_operator;

lks_value lks_value_operate(lks_render *run, lks_operator op, lks_value a, lks_value b);

/* As a string that is marked `safe` takes this one in: escaped for HTML, unless it is marked too.
 */
lks_value lks_string_as_markup(lks_render *run, lks_value string);

/* ---- access.c ---- */

/* value.name looks for a method first, and value[key] for an item. */
lks_value lks_value_attribute(lks_render *run, lks_value value, lks_text name);
lks_value lks_value_item(lks_render *run, lks_value value, lks_value key);

/* ---- slice.c ---- */

/* `bounds` holds start, stop and step, each of which may be none. */
lks_value lks_value_slice(lks_render *run, lks_value value, const lks_value bounds[3]);

/* The `count` items at start, start + step and so on, which must be there. */
lks_value lks_value_take(lks_render *run, lks_value value, int64_t start, int64_t step,
                         int64_t count);
