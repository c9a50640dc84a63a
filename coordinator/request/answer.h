/* All of a prompt's deltas, gathered: what a front end needs when it does not stream. */
#pragma once

#include "coordinator/request/service.h"
#include "coordinator/request/weight_spans.h"

typedef struct {
    int32_t token;
    float logprob;
} lks_alternative;

typedef struct {
    int32_t token;
    float logprob;
    int32_t rank, n_top;
    size_t first_top; /* in the list's `tops` */
} lks_score;

/* Tokens with their log-probabilities. Zero is the empty list. */
typedef struct {
    LKS_VEC(lks_score) scores;
    LKS_VEC(lks_alternative) tops;
} lks_score_list;

typedef struct {
    lks_score_list output;
    lks_buf routes; /* from the prompt's last token on */
    lks_buf text;
    lks_parts parts;                   /* as in lks_delta */
    int32_t n_calls, reasoning_tokens; /* in all, even once a stream has taken the parts */
    lks_finish_reason finish;
    int stop_string; /* as in lks_delta */
    int32_t stop_token;
    lks_weight_spans weights; /* of all its tokens, even once a stream has taken them */
} lks_choice;

/* Owns all of its arrays. */
typedef struct {
    lks_choice *choices;
    int32_t n;
    lks_score_list prompt;           /* from position 1 */
    lks_weight_spans prompt_weights; /* of those scores */
    lks_buf routes;                  /* of the prompt, but for its last token */
    int32_t cached_tokens;           /* of choice 0 */
} lks_answer;

void lks_answer_init(lks_answer *answer, int32_t n);

/* A lks_delta_handler whose context is an array of lks_answer, one for each prompt. */
void lks_answer_add(void *answers, const lks_delta *delta);

/* The finish_reason of a choice that has ended well. As at OpenAI, a call that the request named
 * ends with "stop". */
const char *lks_choice_finish_name(const lks_choice *choice, const lks_request *request);

void lks_answer_free(lks_answer *answer);
