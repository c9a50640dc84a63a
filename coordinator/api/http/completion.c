#include "coordinator/api/http/completion.h"

#include "coordinator/api/http/body.h"
#include "coordinator/request/routed_experts.h"

enum { TOKEN_BYTES = 64, CHOICE_BYTES = 256 }; /* rough sizes in a reply */

static lks_status create(lks_completion start, const lks_server *server, json_t *body,
                         lks_completion **out, lks_error *err)
{
    lks_completion *c = lks_memdup(&start, sizeof start);

    *out = NULL;
    if (lks_completion_read(c, server, body, err) != LKS_OK) {
        lks_completion_free(c);
        return lks_body_blame_input(err, start.chat ? "messages" : "prompt");
    }
    c->cursors = lks_alloc(lks_completion_choices(c), sizeof *c->cursors);
    c->answers = lks_alloc(c->requests.count, sizeof *c->answers);
    for (size_t i = 0; i < c->requests.count; i++)
        lks_answer_init(&c->answers[i], c->n);
    *out = c;
    return LKS_OK;
}

lks_status lks_completion_create(const lks_server *server, bool chat, int32_t api_key, json_t *body,
                                 lks_completion **out, lks_error *err)
{
    return create((lks_completion){.chat = chat, .api_key = api_key}, server, body, out, err);
}

lks_status lks_completion_create_fitted(const lks_server *server, int32_t api_key, json_t *body,
                                        lks_completion **out, lks_error *err)
{
    return create((lks_completion){.chat = true, .fitted = true, .api_key = api_key}, server, body,
                  out, err);
}

static void note_weights(lks_completion *c, const lks_delta *delta)
{
    const lks_fingerprint *fingerprint = &delta->weights->fingerprint;

    if (!c->has_delta)
        c->fingerprint = *fingerprint;
    else if (delta->n_tokens + delta->n_scores > 0)
        c->mixed |= strcmp(c->fingerprint.text, fingerprint->text) != 0;
    c->has_delta = true;
}

void lks_completion_gather(void *completion, const lks_delta *delta)
{
    lks_completion *c = completion;
    const int32_t listed = c->requests.items[0].sampling.logprobs + 1;

    lks_answer_add(c->answers, delta);
    c->n_scores += (size_t)delta->n_scores;
    c->output_tokens += (size_t)delta->n_tokens;
    c->reasoning_tokens += (size_t)delta->reasoning_tokens;
    c->output_bytes += lks_delta_bytes(delta) + (size_t)delta->n_tokens * listed * TOKEN_BYTES;
    c->output_bytes +=
        c->return_token_ids || !c->tokenizer ? (size_t)delta->n_tokens * LKS_ID_BYTES : 0;
    if (delta->n_routes > 0)
        c->output_bytes += lks_routed_experts_bytes((size_t)delta->n_tokens, c->config);
    note_weights(c, delta);
    c->complete = delta->last;
}

size_t lks_completion_bytes(const lks_completion *c)
{
    return c->prompt_bytes + lks_completion_choices(c) * CHOICE_BYTES + c->output_bytes;
}

void lks_completion_free(lks_completion *c)
{
    if (!c)
        return;
    for (size_t i = 0; c->cursors && i < lks_completion_choices(c); i++)
        lks_detokenizer_destroy(c->cursors[i].decoder);
    for (size_t i = 0; i < c->requests.count; i++) {
        lks_request_free(&c->requests.items[i]);
        if (c->answers)
            lks_answer_free(&c->answers[i]);
    }
    lks_buf_free(&c->envelope);
    lks_buf_free(&c->prompt_text);
    free(c->request_id);
    free(c->role);
    free(c->requests.items);
    free(c->answers);
    free(c->cursors);
    free(c);
}
