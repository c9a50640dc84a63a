#include "coordinator/request/sequence.h"

static bool is_among(int32_t token, const int32_t *ids, int count)
{
    for (int i = 0; i < count; i++)
        if (ids[i] == token)
            return true;
    return false;
}

lks_request_sequence lks_request_to_sequence(const lks_request *request,
                                             const lks_engine_config *config)
{
    const lks_token_list *prompt = &request->prompt, *prefix = &request->output_prefix;
    lks_request_sequence seq = {.tokens = lks_alloc(prompt->count + prefix->count, sizeof(int32_t)),
                                .sampling = request->sampling};
    lks_sampling *s = &seq.sampling;
    int32_t stops[LKS_MAX_STOP_IDS];
    int n_stops;

    lks_sampling_stop_ids(s, config, stops, &n_stops);
    for (; seq.length < prompt->count; seq.length++)
        seq.tokens[seq.length] = prompt->items[seq.length];
    for (size_t i = 0; i < prefix->count && !seq.stops; i++) {
        seq.tokens[seq.length++] = prefix->items[i];
        seq.stops = is_among(prefix->items[i], stops, n_stops);
        s->output_prefix++;
        s->max_tokens--;
    }
    if (seq.stops) {
        s->max_tokens = 0;
        s->min_tokens = LKS_MIN(s->min_tokens, s->output_prefix);
    }
    return seq;
}
