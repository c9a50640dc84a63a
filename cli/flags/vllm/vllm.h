/* What lets a command line of `vllm serve` run as it is. Each setter's field is the lks_arguments.
 */
#pragma once

#include "cli/arguments.h"

/* Appends vLLM's other flags as hidden ones, which are translated, accepted or refused. */
void lks_vllm_add_flags(lks_command command, lks_flag_list *flags);

/* --speculative-config, and the three flags that each stand for one of its keys. */
lks_flag_setter lks_set_speculative_config;
lks_flag_setter lks_set_spec_method, lks_set_spec_model;

lks_flag_setter lks_set_structured_outputs_config;

/* Gives `set` each member of a JSON object but the nulls: a string as it is, and any other value as
 * JSON. The text lasts as long as the arguments. One message names all that are refused. */
typedef lks_status lks_key_setter(lks_arguments *arguments, const char *key, const char *text,
                                  lks_error *err);
lks_status lks_vllm_set_keys(lks_arguments *arguments, const char *text, lks_key_setter *set,
                             lks_error *err);
