#include <string.h>
#include <utf8proc.h>
#include <xxhash.h>

#include "base/bounds.h"
#include "text/pipeline.h"
#include "text/tiktoken.h"

typedef struct {
    lks_tokenizer *tokenizer;
    LKS_VEC(lks_added_token) added;
    json_t *places; /* from an added token's content to its index in `added` */
    bool has_template, tiktoken;
} loading;

static lks_added_token *find_added(const loading *l, lks_text content)
{
    const json_t *place = content.data ? json_object_get(l->places, content.data) : NULL;

    return place && l->added.items ? &l->added.items[json_integer_value(place)] : NULL;
}

/* As in the tokenizers library, a token that BPE has keeps its id and any other takes the next.
 * The ids that the files state are not read. A token added again takes the new flags. */
static lks_status add_token(loading *l, const json_t *json, bool special, lks_error *err)
{
    lks_tokenizer *t = l->tokenizer;
    const lks_text content = lks_field_token(json);
    lks_added_token *known = find_added(l, content);

    if (!content.data || content.size > LKS_MAX_ADDED_BYTES)
        return lks_fail(err, LKS_EFORMAT, "an added token needs a \"content\" of at most %d bytes",
                        LKS_MAX_ADDED_BYTES);
    if (strlen(content.data) < content.size)
        return lks_fail(err, LKS_EUNSUPPORTED, "a NUL in an added token is not supported");
    if (content.size == 0)
        return LKS_OK;
    special = special || lks_field_flag(json, "special", false);
    lks_added_token token = {.id = known ? known->id : lks_vocab_find(&t->bpe.vocab, content),
                             .special = special,
                             .normalized = lks_field_flag(json, "normalized", !special),
                             .single_word = lks_field_flag(json, "single_word", false),
                             .lstrip = lks_field_flag(json, "lstrip", false),
                             .rstrip = lks_field_flag(json, "rstrip", false)};
    if (known) {
        *known = token;
        return LKS_OK;
    }
    if (token.id < 0) {
        token.id = lks_tokenizer_size(t);
        if (token.id >= LKS_MAX_VOCAB)
            return lks_fail(err, LKS_EFULL, "there are more than %d tokens", LKS_MAX_VOCAB);
        lks_vocab_set(&t->pieces, token.id, content);
    }
    json_object_set_new(l->places, content.data, json_integer((json_int_t)l->added.count));
    LKS_PUSH(&l->added, token);
    return LKS_OK;
}

static lks_status add_named_token(loading *l, const json_t *json, lks_error *err)
{
    const lks_text content = lks_field_token(json);

    return !content.data || find_added(l, content) ? LKS_OK : add_token(l, json, true, err);
}

static int by_number(const void *a, const void *b)
{
    const long x = strtol(*(const char *const *)a, NULL, 10);
    const long y = strtol(*(const char *const *)b, NULL, 10);

    return (x > y) - (x < y);
}

static lks_status add_numbered_tokens(loading *l, json_t *tokens, lks_error *err)
{
    const char **keys = lks_alloc(json_object_size(tokens), sizeof *keys);
    lks_status rc = LKS_OK;
    size_t count = 0;

    for (void *it = json_object_iter(tokens); it; it = json_object_iter_next(tokens, it))
        keys[count++] = json_object_iter_key(it);
    qsort(keys, count, sizeof *keys, by_number);
    for (size_t i = 0; i < count && rc == LKS_OK; i++)
        rc = add_token(l, json_object_get(tokens, keys[i]), false, err);
    free(keys);
    return rc;
}

static int32_t named_id(const loading *l, const json_t *settings, const char *key)
{
    const lks_added_token *token = find_added(l, lks_field_token(json_object_get(settings, key)));

    return token ? token->id : -1;
}

static lks_status apply_settings(loading *l, const json_t *settings, lks_error *err)
{
    static const char *const lists[] = {"additional_special_tokens", "extra_special_tokens"};

    LKS_TRY(add_numbered_tokens(l, json_object_get(settings, "added_tokens_decoder"), err));
    for (const char *const *key = lks_special_token_keys; *key; key++)
        LKS_TRY(add_named_token(l, json_object_get(settings, *key), err));
    for (size_t k = 0; k < LKS_COUNT(lists); k++) {
        json_t *list = json_object_get(settings, lists[k]);

        for (size_t i = 0; i < json_array_size(list); i++)
            LKS_TRY(add_named_token(l, json_array_get(list, i), err));
        for (void *it = json_object_iter(list); it; it = json_object_iter_next(list, it))
            LKS_TRY(add_named_token(l, json_object_iter_value(it), err));
    }
    l->tokenizer->eos = named_id(l, settings, "eos_token");
    return LKS_OK;
}

/* A normalized token is both sought and decoded in its normal form. */
static lks_status index_added(loading *l, lks_error *err)
{
    lks_tokenizer *t = l->tokenizer;
    lks_normalizer_scratch scratch = {0};
    lks_status rc = LKS_OK;

    for (size_t i = 0; i < l->added.count && rc == LKS_OK; i++) {
        const lks_added_token token = l->added.items[i];
        const lks_text raw = lks_vocab_piece(&t->pieces, token.id);
        lks_text content = raw;

        if (token.normalized)
            rc = lks_normalize(&t->normalizer, &content, &scratch, err);
        if (rc == LKS_OK && content.size > LKS_MAX_ADDED_BYTES)
            rc = lks_fail(err, LKS_EFORMAT, "token %d is too long once normalized", token.id);
        if (rc != LKS_OK)
            break;
        lks_added_insert(token.normalized ? &t->normalized_added : &t->raw_added, content, token);
        if (content.data != raw.data)
            lks_vocab_set(&t->pieces, token.id, content);
    }
    lks_normalizer_scratch_free(&scratch);
    return rc;
}

static lks_status add_template_ids(const lks_tokenizer *t, const json_t *template,
                                   const json_t *item, lks_token_list *out, lks_error *err)
{
    const char *name =
        json_string_value(json_object_get(json_object_get(item, "SpecialToken"), "id"));
    const json_t *ids =
        json_object_get(json_object_get(json_object_get(template, "special_tokens"), name), "ids");

    if (!name || !json_is_array(ids))
        return lks_fail(err, LKS_EFORMAT,
                        "TemplateProcessing uses a token that it does not define");
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const int32_t id = lks_field_index(json_array_get(ids, i), lks_tokenizer_size(t));

        if (id < 0)
            return lks_fail(err, LKS_EFORMAT, "the id of \"%s\" is not in the vocabulary", name);
        LKS_PUSH(out, id);
    }
    return LKS_OK;
}

static lks_status add_post_processor(void *context, const json_t *json, lks_error *err)
{
    loading *l = context;
    lks_tokenizer *t = l->tokenizer;
    const json_t *items = json_object_get(json, "single");
    int texts = 0;

    if (lks_field_is(json, "type", "ByteLevel")) /* It changes offsets, never ids. */
        return LKS_OK;
    if (!lks_field_is(json, "type", "TemplateProcessing"))
        return lks_component_refuse(json, "ByteLevel, Sequence, TemplateProcessing", err);
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);

        if (json_object_get(item, "Sequence"))
            texts++;
        else
            LKS_TRY(add_template_ids(t, json, item, texts ? &t->after : &t->before, err));
    }
    if (texts != 1 || l->has_template)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "only one TemplateProcessing, which holds the text once, is supported");
    l->has_template = true;
    return LKS_OK;
}

/* Gemma writes nonsense without BOS, which some of its tokenizers leave to the chat template. */
static void supply_bos(const loading *l, const json_t *settings)
{
    lks_tokenizer *t = l->tokenizer;
    const lks_text class = lks_field_text(json_object_get(settings, "tokenizer_class"));
    const int32_t bos = named_id(l, settings, "bos_token");

    if (t->before.count > 0 || bos < 0 || !lks_text_starts_with(class, lks_text_of("Gemma")))
        return;
    LKS_PUSH(&t->before, bos);
    t->supplied_bos = lks_vocab_piece(&t->pieces, bos);
}

/* Sets *part to the key that is being read, for the error's sake. */
static lks_status build(loading *l, const json_t *root, const json_t *settings, const char **part,
                        lks_error *err)
{
    lks_tokenizer *t = l->tokenizer;

    *part = "model";
    LKS_TRY(lks_bpe_load(&t->bpe, json_object_get(root, *part), err));
    if (l->tiktoken)
        lks_bpe_merge_by_id(&t->bpe);
    for (int32_t id = 0; (size_t)id < t->bpe.vocab.pieces.count; id++)
        lks_vocab_set(&t->pieces, id, lks_vocab_piece(&t->bpe.vocab, id));
    *part = "normalizer";
    LKS_TRY(lks_normalizer_load(&t->normalizer, json_object_get(root, *part), err));
    *part = "pre_tokenizer";
    LKS_TRY(lks_splitter_load(&t->splitter, json_object_get(root, *part), err));

    *part = "added_tokens";
    const json_t *added = json_object_get(root, *part);
    if (added && !json_is_array(added))
        return lks_fail(err, LKS_EFORMAT, "this is not a list");
    for (size_t i = 0; i < json_array_size(added); i++)
        LKS_TRY(add_token(l, json_array_get(added, i), false, err));
    *part = "added_tokens, with those of tokenizer_config.json";
    LKS_TRY(apply_settings(l, settings, err));
    LKS_TRY(index_added(l, err));

    *part = "post_processor";
    LKS_TRY(lks_components_each(json_object_get(root, *part), "processors", add_post_processor, l,
                                err));
    supply_bos(l, settings);
    *part = "decoder";
    LKS_TRY(lks_decoder_build(&t->decoder, json_object_get(root, *part), &t->pieces, err));
    for (size_t i = 0; i < l->added.count; i++)
        t->decoder.special[l->added.items[i].id] = l->added.items[i].special;
    return LKS_OK;
}

/* The installed libraries decide how the newest characters are normalized and split. */
static uint64_t with_unicode_versions(uint64_t hash)
{
    const char *normal_forms = utf8proc_unicode_version();
    char patterns[24] = {0}; /* the size that PCRE2 asks for */

    pcre2_config(PCRE2_CONFIG_UNICODE_VERSION, patterns);
    hash = XXH3_64bits_withSeed(patterns, sizeof patterns, hash);
    return XXH3_64bits_withSeed(normal_forms, strlen(normal_forms), hash);
}

lks_status lks_tokenizer_load(const char *folder, lks_tokenizer **out, lks_error *err)
{
    loading l = {.tokenizer = lks_alloc(1, sizeof *l.tokenizer), .places = json_object()};
    json_t *root = NULL, *settings = NULL;
    const char *part;
    const uint64_t files = lks_text_hash_files(folder);
    lks_status rc = lks_text_read_json(folder, "tokenizer.json", &root, err);

    l.tiktoken = rc == LKS_ENOTFOUND;
    if (l.tiktoken)
        rc = lks_tiktoken_read(folder, &root, err);
    if (rc == LKS_ENOTFOUND)
        rc = lks_fail(err, LKS_ENOTFOUND,
                      "%s has no tokenizer.json; write one with transformers' save_pretrained, or "
                      "pass --skip-tokenizer-init and use token ids",
                      folder);
    if (rc == LKS_OK)
        rc = lks_text_read_settings(folder, &settings, err);
    if (rc == LKS_OK && build(&l, root, settings, &part, err) != LKS_OK)
        rc = lks_error_wrap(err, "%s/%s: %s", folder,
                            l.tiktoken ? LKS_TIKTOKEN_FILE : "tokenizer.json", part);
    if (rc == LKS_OK && lks_text_hash_files(folder) != files)
        rc = lks_fail(err, LKS_EIO, "the tokenizer's files in %s changed while they were read",
                      folder);
    if (rc == LKS_OK) {
        l.tokenizer->settings = json_incref(settings);
        l.tokenizer->identity = with_unicode_versions(files);
    } else {
        lks_tokenizer_destroy(l.tokenizer);
        l.tokenizer = NULL;
    }
    *out = l.tokenizer;
    json_decref(root);
    json_decref(settings);
    json_decref(l.places);
    free(l.added.items);
    return rc;
}

void lks_tokenizer_destroy(lks_tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    json_decref(tokenizer->settings);
    lks_added_free(&tokenizer->raw_added);
    lks_added_free(&tokenizer->normalized_added);
    lks_normalizer_free(&tokenizer->normalizer);
    lks_splitter_free(&tokenizer->splitter);
    lks_bpe_free(&tokenizer->bpe);
    free(tokenizer->before.items);
    free(tokenizer->after.items);
    lks_vocab_free(&tokenizer->pieces);
    lks_decoder_free(&tokenizer->decoder);
    free(tokenizer);
}
