#include "coordinator/request/output.h"

lks_output *lks_output_create(const lks_model_files *model, const lks_request *request,
                              lks_delta_handler *handler, void *context)
{
    const lks_detokenizer_options options = {
        .prompt = request->prompt.items,
        .prompt_count = request->prompt.count,
        .stops = request->stops.items,
        .stop_count = request->stops.count,
        .min_tokens = (uint32_t)request->sampling.min_tokens,
        .include_stop_str_in_output = request->include_stop_str_in_output,
        .skip_special_tokens = request->skip_special_tokens,
    };
    lks_output *output = lks_alloc(1, sizeof *output);

    *output = (lks_output){.handler = handler,
                           .context = context,
                           .model = model,
                           .show_stop = request->include_stop_str_in_output};
    if (model->tokenizer)
        output->detokenizer = lks_detokenizer_create(model->tokenizer, &options);
    return output;
}

void lks_output_destroy(lks_output *output)
{
    if (!output)
        return;
    lks_detokenizer_destroy(output->detokenizer);
    free(output);
}

/* Turns the delta's tokens into text, and cuts them at a stop string. */
static void detokenize(const lks_output *output, lks_delta *delta, lks_buf *text)
{
    const bool hide_last = delta->finish == LKS_REASON_STOP && !output->show_stop;

    for (int32_t i = 0; i < delta->n_tokens - hide_last; i++) {
        delta->stop_string =
            lks_detokenizer_push(output->detokenizer, delta->tokens[i].token, text);
        if (delta->stop_string != LKS_NO_STOP) {
            delta->n_tokens = i + 1;
            delta->n_accepted = LKS_MIN(delta->n_accepted, delta->n_tokens);
            delta->finish = LKS_REASON_STOP;
            break;
        }
    }
    if (delta->finish != LKS_REASON_NONE)
        lks_detokenizer_finish(output->detokenizer, text);
}

static int32_t stop_token_of(const lks_output *output, const lks_delta *delta)
{
    if (delta->finish != LKS_REASON_STOP || delta->stop_string != LKS_NO_STOP)
        return -1;

    const int32_t token = delta->tokens[delta->n_tokens - 1].token;

    return lks_model_files_is_eos(output->model, token) ? -1 : token;
}

static void note_progress(lks_output_progress *progress, const lks_delta *delta)
{
    progress->n_deltas++;
    if (delta->n_tokens == 0)
        return;
    if (progress->n_tokens == 0)
        progress->first_token = delta->now;
    progress->latest_token = delta->now;
    progress->n_tokens += delta->n_tokens;
}

bool lks_output_advance(lks_output *output, const lks_result *result, double sent, double now,
                        lks_buf *text, lks_delta *delta)
{
    if (output->started == 0)
        output->started = sent;
    if (result->n_tokens == 0 && result->n_scores == 0 && result->finish == LKS_REASON_NONE)
        return false;
    *delta = (lks_delta){.tokens = result->tokens,
                         .n_tokens = result->n_tokens,
                         .n_drafts = result->n_drafts,
                         .n_accepted = result->n_accepted,
                         .scores = result->scores,
                         .n_scores = result->n_scores,
                         .cached_tokens = result->prefix_hit,
                         .started = output->started,
                         .now = now,
                         .before = output->progress,
                         .finish = result->finish,
                         .stop_string = LKS_NO_STOP};
    lks_buf_truncate(text, 0);
    if (output->detokenizer)
        detokenize(output, delta, text);
    delta->text = text->data ? text->data : "";
    delta->text_size = text->size;
    delta->stop_token = stop_token_of(output, delta);
    note_progress(&output->progress, delta);
    return true;
}
