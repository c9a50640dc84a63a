#include "coordinator/request/output.h"

#include <xxhash.h>

/* Call ids come back in later prompts, so a run can only be repeated if they are. */
static lks_reply_parser *create_parser(const lks_request *request, int32_t choice)
{
    const size_t prompt_bytes = request->prompt.count * sizeof *request->prompt.items;
    const uint64_t facts[] = {
        request->sampling.seed, request->sampling.choice + (uint64_t)choice,
        request->reply.calls ? XXH3_64bits(request->prompt.items, prompt_bytes) : 0};

    return lks_reply_parser_create(&request->reply, XXH3_64bits(facts, sizeof facts));
}

static bool is_marker(const void *parser, lks_text token)
{
    return lks_reply_parser_reads(parser, token);
}

static bool is_header(const void *parser, lks_text next)
{
    return lks_reply_parser_is_header(parser, next);
}

lks_output *lks_output_create(const lks_model_files *model, const lks_request *request,
                              int32_t choice, lks_delta_handler *handler, void *context)
{
    lks_reply_parser *parser = request->is_chat ? create_parser(request, choice) : NULL;
    const lks_detokenizer_options options = {
        .prompt = request->prompt.items,
        .prompt_count = request->prompt.count,
        .stops = request->stops.items,
        .stop_count = request->stops.count,
        .min_tokens = (uint32_t)request->sampling.min_tokens,
        .include_stop_str_in_output = request->include_stop_str_in_output,
        .skip_special_tokens = request->skip_special_tokens,
        .keeps = parser ? is_marker : NULL,
        .is_header = parser ? is_header : NULL,
        .context = parser,
    };
    lks_output *output = lks_alloc(1, sizeof *output);

    *output = (lks_output){.handler = handler,
                           .context = context,
                           .model = model,
                           .parser = parser,
                           .prompt_tokens = (int32_t)request->prompt.count,
                           .needs_end = lks_constraint_needs_end(&request->constraint),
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
    lks_reply_parser_destroy(output->parser);
    free(output);
}

/* Moves a chat's newest text from the storage through the parser. */
static void parse(const lks_output *output, lks_delta_storage *storage)
{
    lks_reply_parser_push(output->parser, lks_buf_text(&storage->text), &storage->parts);
    lks_buf_truncate(&storage->text, 0);
}

/* Returns whether the token ends the choice, as a stop string or the last allowed call does. */
static bool take_token(const lks_output *output, int32_t token, lks_delta *delta,
                       lks_delta_storage *storage)
{
    delta->stop_string = lks_detokenizer_push(output->detokenizer, token, &storage->text);
    if (!output->parser)
        return delta->stop_string != LKS_NO_STOP;

    const bool was_reasoning = lks_reply_parser_is_reasoning(output->parser);

    parse(output, storage);
    delta->reasoning_tokens += was_reasoning || lks_reply_parser_is_reasoning(output->parser);
    return delta->stop_string != LKS_NO_STOP || lks_reply_parser_is_done(output->parser);
}

/* Turns the delta's tokens into text, and cuts them where that ends the choice. */
static void detokenize(const lks_output *output, lks_delta *delta, lks_delta_storage *storage)
{
    const bool hide_last = delta->finish == LKS_REASON_STOP && !output->show_stop;

    for (int32_t i = 0; i < delta->n_tokens - hide_last; i++) {
        if (take_token(output, delta->tokens[i].token, delta, storage)) {
            delta->n_tokens = i + 1;
            delta->n_accepted = LKS_MIN(delta->n_accepted, delta->n_tokens);
            delta->finish = LKS_REASON_STOP;
            break;
        }
    }
    if (delta->finish != LKS_REASON_NONE)
        lks_detokenizer_finish(output->detokenizer, &storage->text);
    if (!output->parser)
        return;
    parse(output, storage);
    if (delta->finish != LKS_REASON_NONE)
        lks_reply_parser_finish(output->parser, &storage->parts);
    lks_parts_join(&storage->parts, LKS_PART_CONTENT, &storage->text);
}

static int32_t stop_token_of(const lks_output *output, const lks_delta *delta)
{
    if (delta->finish != LKS_REASON_STOP || delta->stop_string != LKS_NO_STOP ||
        (output->parser && lks_reply_parser_is_done(output->parser)))
        return -1;

    const int32_t token = delta->tokens[delta->n_tokens - 1].token;

    return lks_model_files_is_eos(output->model, token) ? -1 : token;
}

/* Whether one of the request's own stops has ended a call or a text that its grammar had not. A
 * marker comes only where the grammar names it. */
static bool is_cut_short(const lks_output *output, const lks_delta *delta)
{
    if (output->parser && lks_reply_parser_cut_a_call(output->parser))
        return true;
    return output->needs_end &&
           (delta->stop_string != LKS_NO_STOP ||
            (delta->stop_token >= 0 &&
             !lks_tokenizer_is_marker(output->model->tokenizer, delta->stop_token)));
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

/* Makes output of the scores that are past the request's own prompt. */
static void take_output_prefix(const lks_output *output, const lks_result *result, lks_delta *delta)
{
    const int32_t past = result->first_score + result->n_scores - output->prompt_tokens;
    const int32_t count = LKS_MIN(past, result->n_scores);

    if (count <= 0)
        return;
    delta->n_scores -= count;
    delta->tokens = delta->scores + delta->n_scores;
    delta->n_tokens += count;
    if (output->prefix_stops && delta->finish == LKS_REASON_LENGTH)
        delta->finish = LKS_REASON_STOP;
}

bool lks_output_advance(lks_output *output, const lks_result *result, double sent, double now,
                        lks_delta_storage *storage, lks_delta *delta)
{
    if (output->started == 0)
        output->started = sent;
    output->cached_tokens = result->prefix_hit;
    if (result->n_tokens + result->n_scores + result->n_routes == 0 &&
        result->finish == LKS_REASON_NONE)
        return false;
    *delta = (lks_delta){.tokens = result->tokens,
                         .n_tokens = result->n_tokens,
                         .n_drafts = result->n_drafts,
                         .n_accepted = result->n_accepted,
                         .scores = result->scores,
                         .n_scores = result->n_scores,
                         .routes = result->routes,
                         .first_route = result->first_route,
                         .prompt_tokens = output->prompt_tokens,
                         .cached_tokens = result->prefix_hit,
                         .started = output->started,
                         .now = now,
                         .before = output->progress,
                         .finish = result->finish,
                         .stop_string = LKS_NO_STOP};
    take_output_prefix(output, result, delta);
    lks_buf_truncate(&storage->text, 0);
    lks_parts_clear(&storage->parts);
    if (output->detokenizer)
        detokenize(output, delta, storage);
    delta->text = lks_buf_text(&storage->text).data;
    delta->text_size = storage->text.size;
    delta->parts = &storage->parts;
    delta->stop_token = stop_token_of(output, delta);
    if (is_cut_short(output, delta))
        delta->finish = LKS_REASON_LENGTH;
    note_progress(&output->progress, delta);

    const int32_t last = output->prompt_tokens + output->progress.n_tokens - 1;

    delta->n_routes = LKS_MAX(0, LKS_MIN(result->n_routes, last - result->first_route));
    return true;
}
