/* Filters, tests, methods and global functions: tables of C functions with one signature. */
#pragma once

#include "text/jinja/value.h"

enum { LKS_MAX_PARAMETERS = 4 };

typedef struct {
    lks_values positional;
    lks_values named; /* a dictionary */
} lks_jinja_arguments;

typedef struct {
    lks_value self;                    /* what is filtered or tested, or the method's owner */
    lks_value arg[LKS_MAX_PARAMETERS]; /* by parameter; LKS_V_ABSENT where none was given */
    const lks_jinja_arguments *given;  /* for a function that takes any arguments */
    int variant;
} lks_jinja_call;

typedef struct lks_builtin {
    const char *name;
    lks_value (*function)(lks_render *run, const lks_jinja_call *call);
    const char *parameters[LKS_MAX_PARAMETERS]; /* {"*"} takes any arguments */
    int required;                               /* how many of them must be given */
    int variant;                                /* for rows that share a function */
} lks_builtin;

/* Each ends with a row that has no name. */
extern const lks_builtin lks_filters[], lks_tests[], lks_globals[];

/* NULL if there is none. */
const lks_builtin *lks_find_builtin(const lks_builtin *table, lks_text name);
const lks_builtin *lks_find_method(lks_value value, lks_text name);

/* Finds a filter or a test, or fails by its name. */
const lks_builtin *lks_need_builtin(lks_render *run, const lks_builtin *table, lks_text name);

lks_value lks_call_builtin(lks_render *run, const lks_builtin *builtin, lks_value self,
                           const lks_jinja_arguments *arguments);

/* The length of Python's range(start, stop, step). */
uint64_t lks_range_length(lks_render *run, int64_t start, int64_t stop, int64_t step);

/* Functions of strings that are both filters and methods. As filters they print `self` first. */
typedef enum {
    LKS_CASE_LOWER,
    LKS_CASE_UPPER,
    LKS_CASE_CAPITAL,
    LKS_CASE_TITLE_METHOD,
    LKS_CASE_TITLE_FILTER
} lks_case;
lks_value lks_string_case(lks_render *run,
                          const lks_jinja_call *call); /* the variant is an lks_case */
lks_value lks_string_strip(lks_render *run,
                           const lks_jinja_call *call); /* the variant is an lks_ends */
lks_value lks_string_replace(lks_render *run, const lks_jinja_call *call); /* old, new, count */

/* Python's str.format(). */
lks_value lks_string_format(lks_render *run, const lks_jinja_call *call);

/* Python's splitlines(), and its join() after str() of each item. */
lks_value lks_string_lines(lks_render *run, lks_text text);
lks_value lks_string_join(lks_render *run, lks_text separator, const lks_values *items);
