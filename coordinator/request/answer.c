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
    if (choice->finish != LKS_REASON_STOP)
        return "length";
    return choice->n_calls > 0 && request->tools.choice != LKS_CHOICE_NAMED ? "tool_calls" : "stop";
}

void lks_answer_free(lks_answer *answer)
{
    for (int32_t i = 0; i < answer->n; i++) {
        free_scores(&answer->choices[i].output);
        lks_buf_free(&answer->choices[i].text);
        lks_parts_clear(&answer->choices[i].parts);
    }
    free(answer->choices);
    free_scores(&answer->prompt);
    *answer = (lks_answer){0};
}
