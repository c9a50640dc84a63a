/* The flags of `vllm serve` (0.26 to 0.36, and a few older ones that still go round) that Lockstep
 * does not implement. A flag of Lockstep's own hides a row of the same name. */
#pragma once

#include <stddef.h>

/* One that is accepted whatever its value, as it could change no reply. */
typedef struct {
    const char *name;
    const char *value; /* as an lks_flag's */
} lks_idle_flag;

/* One that is accepted only with a value that asks for what Lockstep does anyway. */
typedef struct {
    const char *name, *value;
    const char *accepted; /* "a|b", in which a switch is "true" or "false"; "" for none */
    const char *instead;  /* what to do about any other value */
} lks_limited_flag;

typedef struct {
    const char *name, *alias;
} lks_short_form;

/* Each ends with a row whose name is NULL. */
extern const lks_idle_flag lks_vllm_idle_flags[];
extern const lks_limited_flag lks_vllm_limited_flags[];
extern const lks_short_form lks_vllm_short_forms[];
