#include "text/tokenizer.h"

#include "text/pipeline.h"

/* One call's working memory. */
typedef struct {
    const lks_tokenizer *tokenizer;
    lks_token_list *ids;
    lks_normalizer_scratch normalizing;
    lks_splitting splitting;
    lks_bpe_scratch merging;
} encoding;

typedef lks_status stage_fn(encoding *e, lks_text text, bool first, lks_error *err);

static void encode_word(void *context, lks_text word)
{
    encoding *e = context;

    lks_bpe_encode(&e->tokenizer->bpe, word, &e->merging, e->ids);
}

/* Takes the set's tokens out of `text`, and hands what lies between them to the next stage. */
static lks_status encode_around(encoding *e, const lks_added_set *set, lks_text text, bool first,
                                stage_fn *next, lks_error *err)
{
    lks_added_walk walk = {.set = set, .text = text};

    for (;; first = false) {
        lks_text plain;
        const int32_t id = lks_added_next(&walk, &plain);

        LKS_TRY(next(e, plain, first, err));
        if (id < 0)
            return LKS_OK;
        LKS_PUSH(e->ids, id);
    }
}

static lks_status split(encoding *e, lks_text text, bool first, lks_error *err)
{
    return lks_split(&e->splitting, text, first, err);
}

static lks_status normalize(encoding *e, lks_text text, bool first, lks_error *err)
{
    LKS_TRY(lks_normalize(&e->tokenizer->normalizer, &text, &e->normalizing, err));
    return encode_around(e, &e->tokenizer->normalized_added, text, first, split, err);
}

static void append_ids(lks_token_list *ids, const lks_token_list *more)
{
    for (size_t i = 0; i < more->count; i++)
        LKS_PUSH(ids, more->items[i]);
}

/* A client that knows the tokenizer to add no BOS may have written one. */
static bool has_own_bos(const lks_tokenizer *tokenizer, const char *text, size_t size)
{
    return tokenizer->supplied_bos.size > 0 &&
           lks_text_starts_with((lks_text){text, size}, tokenizer->supplied_bos);
}

lks_status lks_tokenizer_encode(const lks_tokenizer *tokenizer, const char *text, size_t size,
                                bool add_special_tokens, lks_token_list *ids, lks_error *err)
{
    const size_t old_count = ids->count;
    encoding e = {.tokenizer = tokenizer,
                  .ids = ids,
                  .splitting = {&tokenizer->splitter, encode_word, .context = &e}};

    if (size > LKS_MAX_TEXT_BYTES)
        return lks_fail(err, LKS_EINVAL, "the text has %zu bytes, and the limit is %d", size,
                        LKS_MAX_TEXT_BYTES);
    const size_t valid = lks_utf8_valid(text, size);
    if (valid < size)
        return lks_fail(err, LKS_EINVAL, "the text is not valid UTF-8 at byte %zu", valid);

    if (add_special_tokens && !has_own_bos(tokenizer, text, size))
        append_ids(ids, &tokenizer->before);
    const lks_status rc = encode_around(&e, &tokenizer->raw_added,
                                        (lks_text){size ? text : "", size}, true, normalize, err);
    if (add_special_tokens)
        append_ids(ids, &tokenizer->after);
    if (rc != LKS_OK)
        ids->count = old_count;
    lks_normalizer_scratch_free(&e.normalizing);
    lks_splitting_free(&e.splitting);
    lks_bpe_scratch_free(&e.merging);
    return rc;
}

void lks_tokenizer_decode(const lks_tokenizer *tokenizer, const int32_t *ids, size_t count,
                          bool skip_special_tokens, lks_buf *text)
{
    lks_decoding decoding = {&tokenizer->decoder, .skip_special = skip_special_tokens};

    lks_buf_puts(text, "");
    for (size_t i = 0; i < count; i++)
        lks_decoding_push(&decoding, ids[i], text);
    lks_decoding_finish(&decoding, text);
}

void lks_tokenizer_text(const lks_tokenizer *tokenizer, int32_t id, lks_buf *text)
{
    lks_decoding decoding = {&tokenizer->decoder, .has_token = true, .has_text = true};

    lks_buf_puts(text, "");
    lks_decoding_push(&decoding, id, text);
    lks_decoding_finish(&decoding, text);
}

static const char *look_up(const lks_vocab *vocab, int32_t id, size_t *size)
{
    const lks_text text = lks_vocab_piece(vocab, id);

    *size = text.size;
    return text.data;
}

const char *lks_tokenizer_bytes(const lks_tokenizer *tokenizer, int32_t id, size_t *size)
{
    return look_up(&tokenizer->decoder.bytes, id, size);
}

const char *lks_tokenizer_piece(const lks_tokenizer *tokenizer, int32_t id, size_t *size)
{
    return look_up(&tokenizer->pieces, id, size);
}

static bool is_added(const lks_added_set *set, lks_text piece, int32_t id)
{
    lks_text before;

    return lks_added_next(&(lks_added_walk){.set = set, .text = piece}, &before) == id;
}

bool lks_tokenizer_is_marker(const lks_tokenizer *tokenizer, int32_t id)
{
    const lks_text piece = lks_vocab_piece(&tokenizer->pieces, id);

    if (piece.size == 0)
        return false;

    const char first = piece.data[0], last = piece.data[piece.size - 1];
    const bool bracketed = (first == '<' && last == '>') || (first == '[' && last == ']');

    return tokenizer->decoder.special[id] ||
           (bracketed && (is_added(&tokenizer->raw_added, piece, id) ||
                          is_added(&tokenizer->normalized_added, piece, id)));
}

const lks_decoder *lks_tokenizer_decoder(const lks_tokenizer *tokenizer)
{
    return &tokenizer->decoder;
}

int32_t lks_tokenizer_size(const lks_tokenizer *tokenizer)
{
    return (int32_t)tokenizer->pieces.pieces.count;
}

int32_t lks_tokenizer_eos(const lks_tokenizer *tokenizer)
{
    return tokenizer->eos;
}

void lks_tokenizer_count_added(const lks_tokenizer *tokenizer, const char *text, size_t size,
                               size_t *before, size_t *after)
{
    *before = has_own_bos(tokenizer, text, size) ? 0 : tokenizer->before.count;
    *after = tokenizer->after.count;
}

const json_t *lks_tokenizer_settings(const lks_tokenizer *tokenizer)
{
    return tokenizer->settings;
}

uint64_t lks_tokenizer_identity(const lks_tokenizer *tokenizer)
{
    return tokenizer->identity;
}

lks_status lks_tokenizer_check_decode(const lks_tokenizer *tokenizer, const char *field,
                                      const int32_t *ids, size_t count, lks_error *err)
{
    size_t bytes = 0, size;

    for (size_t i = 0; i < count; i++) {
        lks_tokenizer_bytes(tokenizer, ids[i], &size);
        bytes += size;
    }
    if (bytes > LKS_MAX_TEXT_BYTES)
        return lks_fail(err, LKS_EINVAL, "%s: the ids stand for %zu bytes, but the limit is %d",
                        field, bytes, LKS_MAX_TEXT_BYTES);
    return LKS_OK;
}
