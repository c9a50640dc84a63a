#include "coordinator/runtime/draft.h"

#include <string.h>

#include "model/hub.h"
#include "model/quant/choice.h"
#include "model/quant/kv_cache.h"
#include "text/utf8.h"

enum { SHOWN_BYTES = 40 /* of a token in a message */ };

lks_speculation lks_speculation_choose(const lks_options *o)
{
    if (!o->draft_model && !o->ngram)
        return (lks_speculation){0};
    return (lks_speculation){
        .tokens = o->num_speculative_tokens,
        .model = o->draft_model != NULL,
        .rejection = o->accept && strcmp(o->accept, "rejection") == 0,
        .fixed = o->fixed_speculation,
    };
}

static lks_status open_model(const lks_options *options, int32_t context, lks_draft *out,
                             lks_error *err)
{
    const lks_hub_options hub = {.revision = options->draft_revision,
                                 .cache_dir = options->download_dir,
                                 .skip_weights = options->dummy_weights,
                                 .skip_tokenizer = options->skip_tokenizer_init,
                                 .quantization = options->draft_quantization};
    lks_checkpoint *checkpoint = NULL;

    LKS_TRY(lks_hub_resolve(options->draft_model, &hub, &out->dir, err));
    LKS_TRY(lks_config_load(out->dir, &out->config, err));
    LKS_TRY(lks_quantization_choose(&out->config, options->draft_quantization, err));
    lks_kv_cache_choose(&out->config, options->kv_cache_dtype);
    lks_config_fit_rope(&out->config, context);
    if (!options->dummy_weights)
        LKS_TRY(lks_checkpoint_open(out->dir, &out->config, &checkpoint, err));
    lks_quantization_log("draft model", &out->config, checkpoint);
    out->identity = lks_identity_start(&out->config, checkpoint);
    return LKS_OK;
}

lks_status lks_draft_open(const lks_options *options, int32_t context, lks_draft *out,
                          lks_error *err)
{
    *out = (lks_draft){0};
    if (!options->draft_model || open_model(options, context, out, err) == LKS_OK)
        return LKS_OK;
    return lks_error_wrap(err, "--draft-model");
}

static void name_token(const char *piece, size_t size, lks_buf *name)
{
    if (size == 0)
        lks_buf_puts(name, "missing");
    else
        lks_buf_printf(name, "'%.*s'", (int)lks_utf8_valid(piece, LKS_MIN(size, SHOWN_BYTES)),
                       piece);
}

static lks_status compare_token(const lks_tokenizer *target, const lks_tokenizer *draft, int32_t id,
                                lks_error *err)
{
    size_t size, draft_size;
    const char *piece = lks_tokenizer_piece(target, id, &size);
    const char *draft_piece = lks_tokenizer_piece(draft, id, &draft_size);

    if (size == draft_size && (size == 0 || memcmp(piece, draft_piece, size) == 0))
        return LKS_OK;

    lks_buf name = {0}, draft_name = {0};

    name_token(piece, size, &name);
    name_token(draft_piece, draft_size, &draft_name);
    lks_error_set(err, LKS_EINVAL,
                  "it needs the model's vocabulary, but token %d is %s in the model's and %s in "
                  "the draft's",
                  id, name.data, draft_name.data);
    lks_buf_free(&name);
    lks_buf_free(&draft_name);
    return LKS_EINVAL;
}

/* The draft never reads or proposes an id past `vocab`, so what it has there is padding. */
static lks_status compare_tokenizers(const lks_draft *draft, const lks_tokenizer *target,
                                     int32_t vocab, lks_error *err)
{
    lks_tokenizer *tokenizer;
    lks_status rc = lks_tokenizer_load(draft->dir, &tokenizer, err);

    if (rc == LKS_ENOTFOUND)
        return LKS_OK;
    for (int32_t id = 0; id < vocab && rc == LKS_OK; id++)
        rc = compare_token(target, tokenizer, id, err);
    lks_tokenizer_destroy(tokenizer);
    return rc;
}

lks_status lks_draft_check_vocab(const lks_draft *draft, const lks_tokenizer *tokenizer,
                                 int32_t vocab, lks_error *err)
{
    if (!draft->dir)
        return LKS_OK;
    if (tokenizer && compare_tokenizers(draft, tokenizer, vocab, err) != LKS_OK)
        return lks_error_wrap(err, "--draft-model");
    if (draft->config.vocab < vocab)
        return lks_fail(err, LKS_EINVAL,
                        "--draft-model: it needs the model's vocabulary of %d tokens, but has %d",
                        vocab, draft->config.vocab);
    return LKS_OK;
}

/* Past the positions that it was trained on, any other kind of model merely drafts badly. */
int32_t lks_draft_context(const lks_draft *draft)
{
    return draft->config.features & LKS_LEARNED_POSITIONS ? draft->config.max_positions
                                                          : LKS_MAX_CONTEXT;
}

void lks_draft_close(lks_draft *draft)
{
    lks_identity_destroy(draft->identity);
    free(draft->dir);
    *draft = (lks_draft){0};
}
