#include "coordinator/request/answer.h"

static void add_scores(lks_score_list *list, const lks_scored_token *tokens, int32_t count)
{
    for (const lks_scored_token *t = tokens; count > 0; t++, count--) {
        LKS_PUSH(&list->scores,
                 (lks_score){t->token, t->logprob, t->rank, t->n_top, list->tops.count});
        for (int32_t i = 0; i < t->n_top; i++)
            LKS_PUSH(&list->tops, (lks_alternative){t->top_tokens[i], t->top_logprobs[i]});
    }
}

static void free_scores(lks_score_list *list)
{
    free(list->scores.items);
    free(list->tops.items);
}

/* Only choice 0 has the routes that all choices share. */
static void add_routes(lks_answer *answer, lks_choice *choice, const lks_delta *delta)
{
    const int32_t before_last = LKS_MAX(delta->prompt_tokens - 1 - delta->first_route, 0);
    const size_t shared = (size_t)LKS_MIN(before_last, delta->n_routes) * delta->route_bytes;

    lks_buf_add(&answer->routes, delta->routes, shared);
    lks_buf_add(&choice->routes, (const char *)delta->routes + shared,
                (size_t)delta->n_routes * delta->route_bytes - shared);
}

void lks_answer_init(lks_answer *answer, int32_t n)
{
    *answer = (lks_answer){.choices = lks_alloc((size_t)n, sizeof(lks_choice)), .n = n};
}

void lks_answer_add(void *context, const lks_delta *delta)
{
    lks_answer *answer = (lks_answer *)context + delta->prompt;
    lks_choice *choice = &answer->choices[delta->choice];

    add_scores(&answer->prompt, delta->scores, delta->n_scores);
    add_scores(&choice->output, delta->tokens, delta->n_tokens);
    lks_weight_spans_add(&answer->prompt_weights, delta->weights, delta->n_scores);
    lks_weight_spans_add(&choice->weights, delta->weights, delta->n_tokens);
    if (delta->n_routes > 0)
        add_routes(answer, choice, delta);
    lks_buf_add(&choice->text, delta->text, delta->text_size);
    lks_parts_extend(&choice->parts, delta->parts);
    for (size_t i = 0; i < delta->parts->count; i++)
        choice->n_calls += delta->parts->items[i].name != NULL;
    choice->reasoning_tokens += delta->reasoning_tokens;
    choice->finish = delta->finish;
    choice->stop_string = delta->stop_string;
    choice->stop_token = delta->stop_token;
    if (delta->choice == 0)
        answer->cached_tokens = delta->cached_tokens;
}

const char *lks_choice_finish_name(const lks_choice *choice, const lks_request *request)
{
    if (choice->finish == LKS_REASON_ABORT)
        return "abort";
    if (choice->finish != LKS_REASON_STOP)
        return "length";
    return choice->n_calls > 0 && request->tools.choice != LKS_CHOICE_NAMED ? "tool_calls" : "stop";
}

void lks_answer_free(lks_answer *answer)
{
    for (int32_t i = 0; i < answer->n; i++) {
        free_scores(&answer->choices[i].output);
        lks_buf_free(&answer->choices[i].routes);
        lks_buf_free(&answer->choices[i].text);
        lks_parts_clear(&answer->choices[i].parts);
        free(answer->choices[i].weights.items);
    }
    free(answer->choices);
    free_scores(&answer->prompt);
    free(answer->prompt_weights.items);
    lks_buf_free(&answer->routes);
    *answer = (lks_answer){0};
}
