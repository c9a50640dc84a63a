/* The numbers that shape the distribution that a token is drawn from. They have vLLM's names and
 * meanings, and kernels/sample.h says how they act. One struct holds them all the way from a
 * request, through the Admit message, to the device. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

LKS_BEGIN_C

/* X(type, name, default, least, most, the flag's value, the flag's help)
 *
 * A row is a field of a JSON request and of generation_config.json, and a flag of `generate`. It is
 * checked, logged, and hashed for the fingerprint and for --resume. gRPC finds it by name in
 * SamplingParams. The type is float or int32_t, and the default changes nothing. Add rows at the
 * end, since stored results depend on the order. */
// clang-format off
#define LKS_SAMPLER_FIELDS(X)                                                                      \
    X(float,   temperature,        1, 0,    INFINITY, "T",                                         \
      "0 is greedy (default: the model's, else 1)")                                                \
    X(float,   top_p,              1, 0,    1,        "P",                                         \
      "keep the best tokens up to this probability")                                               \
    X(int32_t, top_k,              0, -1,   INFINITY, "K",                                         \
      "keep the K best tokens; 0 keeps all")                                                       \
    X(float,   min_p,              0, 0,    1,        "P",                                         \
      "drop tokens below P times the best probability")                                            \
    X(float,   repetition_penalty, 1, 1e-6, 1e6,      "R", /* so that no logit overflows */        \
      "above 1 discourages tokens seen before")                                                    \
    X(float,   frequency_penalty,  0, -2,   2,        "F",                                         \
      "taken off a logit for each use in the output")                                              \
    X(float,   presence_penalty,   0, -2,   2,        "F",                                         \
      "taken off a logit once used in the output")
// clang-format on

#define LKS_SAMPLER_MEMBER(type, name, ...) type name;
#define LKS_SAMPLER_DEFAULT(type, name, neutral, ...) .name = (neutral),

typedef struct {
    LKS_SAMPLER_FIELDS(LKS_SAMPLER_MEMBER)
} lks_sampler_params;

/* An initializer. */
#define LKS_SAMPLER_DEFAULTS                                                                       \
    {                                                                                              \
        LKS_SAMPLER_FIELDS(LKS_SAMPLER_DEFAULT)                                                    \
    }

enum { LKS_N_SAMPLER_FIELDS = sizeof(lks_sampler_params) / sizeof(int32_t) };

LKS_ANY_DEVICE bool lks_sampler_penalises(const lks_sampler_params *p)
{
    return p->repetition_penalty != 1 || p->frequency_penalty != 0 || p->presence_penalty != 0;
}

LKS_ANY_DEVICE bool lks_is_within(float x, float low, float high)
{
    return x >= low && x <= high;
}

/* The operator library's ranges, which allow larger penalties than the rows above do. */
LKS_ANY_DEVICE bool lks_sampler_can_run(const lks_sampler_params *p)
{
    const float most = 0x1p127f;

    return lks_is_within(p->temperature, 0, most) && lks_is_within(p->top_p, 0, 1) &&
           lks_is_within(p->min_p, 0, 1) && lks_is_within(p->repetition_penalty, 0x1p-126f, most) &&
           lks_is_within(p->frequency_penalty, -most, most) &&
           lks_is_within(p->presence_penalty, -most, most);
}

/* The rows, for code that walks them. */
typedef struct {
    const char *name;
    size_t offset;
    bool is_integer;
    double neutral, low, high;
} lks_sampler_field;

extern const lks_sampler_field lks_sampler_fields[LKS_N_SAMPLER_FIELDS];

#define LKS_EACH_SAMPLER_FIELD(field)                                                              \
    for (const lks_sampler_field *(field) = lks_sampler_fields;                                    \
         (field) < lks_sampler_fields + LKS_N_SAMPLER_FIELDS; (field)++)

/* NULL if there is none of that name. */
const lks_sampler_field *lks_sampler_find(const char *name);

/* An integer below 0 turns its field off as 0 does, and is given as 0. */
double lks_sampler_get(const lks_sampler_params *params, const lks_sampler_field *field);

/* The field's type must be able to hold the value. */
void lks_sampler_set(lks_sampler_params *params, const lks_sampler_field *field, double value);

/* LKS_EINVAL, with the field's name, unless each is finite and in its range. */
lks_status lks_sampler_check(const lks_sampler_params *params, lks_error *err);

/* The same for any one number. `high` may be INFINITY. */
lks_status lks_check_number(const char *name, double value, double low, double high,
                            lks_error *err);

LKS_END_C
