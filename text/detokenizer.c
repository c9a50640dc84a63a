#include "text/detokenizer.h"

#include "text/decoder.h"

/* A search for one stop string by Knuth, Morris and Pratt, which reads each byte of text once. */
typedef struct {
    char *text;
    uint16_t *borders; /* [n]: the longest proper end of text[0..n) that is also its start */
    size_t size;
    size_t matched; /* the output ends with this many bytes of `text`; less than `size` */
} watcher;

struct lks_detokenizer {
    lks_decoding decoding;
    lks_buf held; /* decoded, and not yet given out */
    watcher *watchers;
    size_t n_watchers;
    uint32_t unstoppable; /* tokens still to come before a match counts */
    bool include_stop, skip_special, stopped;
    bool (*keeps)(const void *context, lks_text token);
    bool (*is_header)(const void *context, lks_text text);
    const void *context;
};

lks_status lks_stops_check(const lks_stop_string *stops, size_t count, lks_error *err)
{
    if (count > LKS_MAX_STOP_STRINGS)
        return lks_fail(err, LKS_EINVAL, "there are %zu stop strings, and the limit is %d", count,
                        LKS_MAX_STOP_STRINGS);
    for (size_t i = 0; i < count; i++) {
        if (stops[i].size == 0)
            return lks_fail(err, LKS_EINVAL, "a stop string is empty");
        if (stops[i].size > LKS_MAX_STOP_BYTES)
            return lks_fail(err, LKS_EINVAL, "a stop string has %zu bytes, and the limit is %d",
                            stops[i].size, LKS_MAX_STOP_BYTES);
        if (lks_utf8_valid(stops[i].text, stops[i].size) < stops[i].size)
            return lks_fail(err, LKS_EINVAL, "a stop string is not valid UTF-8");
    }
    return LKS_OK;
}

static size_t advance(const watcher *w, size_t matched, char byte)
{
    while (matched > 0 && w->text[matched] != byte)
        matched = w->borders[matched];
    return matched + (w->text[matched] == byte);
}

static watcher make_watcher(lks_stop_string stop)
{
    watcher w = {.text = lks_memdup(stop.text, stop.size),
                 .borders = lks_alloc(stop.size + 1, sizeof *w.borders),
                 .size = stop.size};

    for (size_t n = 1; n < w.size; n++)
        w.borders[n + 1] = (uint16_t)advance(&w, w.borders[n], w.text[n]);
    return w;
}

/* Reads text from `from` on. Returns where the first match ends, or 0. */
static size_t watch(watcher *w, const lks_buf *text, size_t from)
{
    size_t end = 0;

    for (size_t at = from; at < text->size; at++) {
        w->matched = advance(w, w->matched, text->data[at]);
        if (w->matched == w->size) {
            w->matched = w->borders[w->size];
            end = end ? end : at + 1;
        }
    }
    return end;
}

/* All that a prompt leaves in the decoder comes from its start and from its last character. */
static void read_prompt(lks_detokenizer *detokenizer, const int32_t *prompt, size_t count)
{
    enum { LAST_TOKENS = 8 };

    for (size_t i = 0; i < count; i++) {
        if (detokenizer->decoding.has_text && i + LAST_TOKENS < count) {
            i = count - LAST_TOKENS;
            detokenizer->decoding.n_partial = 0;
        }
        lks_decoding_push(&detokenizer->decoding, prompt[i], &detokenizer->held);
    }
    lks_buf_truncate(&detokenizer->held, 0);
}

lks_detokenizer *lks_detokenizer_create(const lks_tokenizer *tokenizer,
                                        const lks_detokenizer_options *options)
{
    lks_detokenizer *detokenizer = lks_alloc(1, sizeof *detokenizer);

    detokenizer->decoding.decoder = lks_tokenizer_decoder(tokenizer);
    detokenizer->decoding.skip_special = detokenizer->skip_special = options->skip_special_tokens;
    detokenizer->keeps = options->keeps;
    detokenizer->is_header = options->is_header;
    detokenizer->context = options->context;
    detokenizer->unstoppable = options->min_tokens;
    detokenizer->include_stop = options->include_stop_str_in_output;
    detokenizer->n_watchers = options->stop_count;
    detokenizer->watchers = lks_alloc(options->stop_count, sizeof *detokenizer->watchers);
    for (size_t i = 0; i < options->stop_count; i++)
        detokenizer->watchers[i] = make_watcher(options->stops[i]);
    read_prompt(detokenizer, options->prompt, options->prompt_count);
    return detokenizer;
}

static void release(lks_detokenizer *detokenizer, size_t size, lks_buf *delta)
{
    lks_buf_add(delta, lks_buf_text(&detokenizer->held).data, size);
    lks_buf_drop(&detokenizer->held, size);
}

static bool is_kept(const lks_detokenizer *detokenizer, int32_t id)
{
    const lks_decoder *decoder = detokenizer->decoding.decoder;
    const lks_text token = lks_vocab_piece(&decoder->bytes, id);

    return detokenizer->keeps && token.size > 0 && decoder->special[id] &&
           detokenizer->keeps(detokenizer->context, token);
}

static bool holds_header(const lks_detokenizer *detokenizer)
{
    return detokenizer->n_watchers > 0 && detokenizer->is_header &&
           detokenizer->is_header(detokenizer->context, lks_buf_text(&detokenizer->held));
}

int lks_detokenizer_push(lks_detokenizer *detokenizer, int32_t id, lks_buf *delta)
{
    const size_t seen = detokenizer->held.size;
    size_t keep = 0;

    if (detokenizer->stopped)
        return LKS_NO_STOP;

    const bool kept = detokenizer->skip_special && is_kept(detokenizer, id);

    detokenizer->decoding.skip_special = detokenizer->skip_special && !kept;
    lks_decoding_push(&detokenizer->decoding, id, &detokenizer->held);

    const bool exempt = kept || holds_header(detokenizer);

    for (size_t i = 0; i < detokenizer->n_watchers; i++) {
        watcher *w = &detokenizer->watchers[i];
        const size_t end = exempt ? 0 : watch(w, &detokenizer->held, seen);

        if (exempt)
            w->matched = 0;
        if (end > 0 && detokenizer->unstoppable == 0) {
            release(detokenizer, detokenizer->include_stop ? end : end - w->size, delta);
            detokenizer->stopped = true;
            return (int)i;
        }
        keep = LKS_MAX(keep, w->matched);
    }
    detokenizer->unstoppable -= detokenizer->unstoppable > 0;
    release(detokenizer, detokenizer->held.size - (detokenizer->include_stop ? 0 : keep), delta);
    return LKS_NO_STOP;
}

void lks_detokenizer_finish(lks_detokenizer *detokenizer, lks_buf *delta)
{
    if (detokenizer->stopped)
        return;
    lks_decoding_finish(&detokenizer->decoding, &detokenizer->held);
    release(detokenizer, detokenizer->held.size, delta);
    detokenizer->stopped = true;
}

void lks_detokenizer_destroy(lks_detokenizer *detokenizer)
{
    if (!detokenizer)
        return;
    for (size_t i = 0; i < detokenizer->n_watchers; i++) {
        free(detokenizer->watchers[i].text);
        free(detokenizer->watchers[i].borders);
    }
    free(detokenizer->watchers);
    lks_buf_free(&detokenizer->held);
    free(detokenizer);
}
