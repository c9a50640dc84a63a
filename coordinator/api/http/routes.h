/* The parts of the routes that server.c lists. See lks_route. */
#pragma once

#include "coordinator/api/http/exchange.h"

lks_status lks_route_read_completion(lks_exchange *exchange, json_t *body, lks_error *err);
lks_status lks_route_read_chat(lks_exchange *exchange, json_t *body, lks_error *err);
lks_status lks_route_read_either(lks_exchange *exchange, json_t *body, lks_error *err);
lks_status lks_route_read_responses(lks_exchange *exchange, json_t *body, lks_error *err);
lks_status lks_route_read_anthropic(lks_exchange *exchange, json_t *body, lks_error *err);
lks_exchange_step lks_route_generate;

lks_status lks_route_count_responses(lks_exchange *exchange, json_t *body, lks_error *err);
lks_status lks_route_count_anthropic(lks_exchange *exchange, json_t *body, lks_error *err);

lks_status lks_route_tokenize(lks_exchange *exchange, json_t *body, lks_error *err);
lks_status lks_route_detokenize(lks_exchange *exchange, json_t *body, lks_error *err);
lks_exchange_step lks_route_tokenizer_info;

lks_exchange_step lks_route_models, lks_route_model, lks_route_version;
lks_exchange_step lks_route_health, lks_route_ready, lks_route_load, lks_route_metrics;
