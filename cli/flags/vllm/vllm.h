/* What lets a command line of `vllm serve` run as it is. Each setter's field is the lks_arguments.
 */
#pragma once

#include "cli/arguments.h"

/* Appends vLLM's other flags as hidden ones, which are translated, accepted or refused. */
void lks_vllm_add_flags(lks_command command, lks_flag_list *flags);

/* --speculative-config, and the three flags that each stand for one of its keys. */
lks_flag_setter lks_set_speculative_config;
lks_flag_setter lks_set_spec_method, lks_set_spec_model;
