/* Builds a request's constraint, and works out its masks. */
#include "coordinator/request/constraint.h"

#include <string.h>

#include "base/log.h"

typedef struct {
    lks_constraint base;
    size_t words;         /* of a mask */
    lks_grammar *grammar; /* or NULL */
    bool needs_end;
    lks_reasoning_span reasoning;
    uint32_t *allowed; /* a mask, or NULL */
    LKS_VEC(lks_token_list) bad_words;

    /* The tokens that end the sequence, and for how long they are put off. */
    int32_t ends[LKS_MAX_STOP_IDS];
    int n_ends;
    int32_t min_tokens;
} constraint;

/* One sequence's way through it. */
typedef struct {
    int32_t seen; /* tokens of the output */
    bool in_reasoning;
    int32_t reasoned;     /* tokens since the reasoning began */
    lks_matcher *matcher; /* NULL without a grammar */
    uint32_t scratch[];   /* a mask */
} progress;

static void allow(uint32_t *mask, int32_t token)
{
    mask[token / 32] |= UINT32_C(1) << token % 32;
}

static void forbid(uint32_t *mask, int32_t token)
{
    mask[token / 32] &= ~(UINT32_C(1) << token % 32);
}

static void intersect(const constraint *c, uint32_t *mask, const uint32_t *other)
{
    for (size_t i = 0; i < c->words; i++)
        mask[i] &= other[i];
}

static bool may_start_reasoning(const constraint *c, const progress *p)
{
    return p->seen == 0 && c->reasoning.exists && !c->reasoning.open && c->reasoning.start >= 0;
}

static lks_status catch_up(const constraint *c, progress *p, const int32_t *output, int32_t n,
                           lks_error *err)
{
    for (; p->seen < n; p->seen++) {
        const int32_t token = output[p->seen];

        if (p->in_reasoning) {
            p->in_reasoning = token != c->reasoning.end;
            p->reasoned++;
        } else if (may_start_reasoning(c, p) && token == c->reasoning.start) {
            p->in_reasoning = true;
        } else if (p->matcher) {
            LKS_TRY(lks_matcher_accept(p->matcher, token, err));
        }
    }
    return LKS_OK;
}

static lks_status apply_grammar(const constraint *c, progress *p, uint32_t *mask, lks_error *err)
{
    if (!p->matcher || p->in_reasoning)
        return LKS_OK;
    LKS_TRY(lks_matcher_mask(p->matcher, p->scratch, err));
    if (may_start_reasoning(c, p))
        allow(p->scratch, c->reasoning.start);
    intersect(c, mask, p->scratch);
    return LKS_OK;
}

/* A word's last token is forbidden wherever the output ends with the rest of it. */
static void forbid_bad_words(const constraint *c, const int32_t *output, int32_t n, uint32_t *mask)
{
    for (size_t i = 0; i < c->bad_words.count; i++) {
        const lks_token_list *word = &c->bad_words.items[i];
        const size_t rest = word->count - 1;

        if (rest <= (size_t)n && memcmp(output + n - rest, word->items, rest * sizeof *output) == 0)
            forbid(mask, word->items[rest]);
    }
}

/* Forbids the tokens that end the sequence, unless that would leave none. */
static void put_off_end(const constraint *c, progress *p, uint32_t *mask)
{
    memcpy(p->scratch, mask, c->words * sizeof *mask);
    for (int i = 0; i < c->n_ends; i++)
        forbid(p->scratch, c->ends[i]);
    if (!lks_mask_is_empty(p->scratch, c->words))
        memcpy(mask, p->scratch, c->words * sizeof *mask);
}

static lks_status apply(const constraint *c, progress *p, const int32_t *output, int32_t n,
                        uint32_t *mask, lks_error *err)
{
    LKS_TRY(catch_up(c, p, output, n, err));
    if (p->in_reasoning && c->reasoning.budget >= 0 && p->reasoned >= c->reasoning.budget) {
        memset(mask, 0, c->words * sizeof *mask);
        allow(mask, c->reasoning.end);
        return LKS_OK;
    }
    LKS_TRY(apply_grammar(c, p, mask, err));
    if (c->allowed)
        intersect(c, mask, c->allowed);
    forbid_bad_words(c, output, n, mask);
    if (n < c->min_tokens || (p->in_reasoning && c->needs_end))
        put_off_end(c, p, mask);
    return LKS_OK;
}

static progress *start_progress(const constraint *c)
{
    progress *p = lks_alloc(1, sizeof *p + c->words * sizeof *p->scratch);

    p->in_reasoning = c->reasoning.exists && c->reasoning.open;
    p->matcher = c->grammar ? lks_matcher_create(c->grammar) : NULL;
    return p;
}

static void narrow(const lks_constraint *self, void **state, const int32_t *output, int32_t n,
                   uint32_t *mask)
{
    const constraint *c = (const constraint *)self;
    lks_error err;

    if (!*state)
        *state = start_progress(c);
    if (apply(c, *state, output, n, mask, &err) != LKS_OK) {
        lks_debug("a grammar failed after %d tokens", n);
        memset(mask, 0, c->words * sizeof *mask);
    }
}

static void free_progress(void *state)
{
    lks_matcher_destroy(((progress *)state)->matcher);
    free(state);
}

static bool may_end(const constraint *c, progress *p, int32_t token)
{
    lks_error ignored;

    if (p->in_reasoning)
        return !c->needs_end;
    return lks_matcher_mask(p->matcher, p->scratch, &ignored) == LKS_OK &&
           p->scratch[token / 32] >> token % 32 & 1;
}

int32_t lks_constraint_follow(const lks_constraint *self, const int32_t *output, int32_t n,
                              bool stops)
{
    const constraint *c = (const constraint *)self;

    if (!c->grammar)
        return n;

    progress *p = start_progress(c);
    lks_error ignored;
    const bool whole = catch_up(c, p, output, n - stops, &ignored) == LKS_OK &&
                       (!stops || may_end(c, p, output[n - 1]));
    const int32_t taken = whole ? n : p->seen;

    free_progress(p);
    return taken;
}

static void destroy(lks_constraint *self)
{
    constraint *c = (constraint *)self;

    for (size_t i = 0; i < c->bad_words.count; i++)
        free(c->bad_words.items[i].items);
    free(c->bad_words.items);
    free(c->allowed);
    lks_grammar_release(c->grammar);
    free(c);
}

/* Building. */

static lks_status add_allowed(constraint *c, const lks_token_list *ids, int32_t vocab,
                              lks_error *err)
{
    if (ids->count == 0)
        return LKS_OK;
    LKS_TRY(lks_check_token_ids("allowed_token_ids", ids->items, ids->count, vocab, err));
    c->allowed = lks_alloc(c->words, sizeof *c->allowed);
    for (size_t i = 0; i < ids->count; i++)
        allow(c->allowed, ids->items[i]);
    return LKS_OK;
}

static lks_status add_spelling(constraint *c, const lks_tokenizer *tokenizer, const char *text,
                               size_t size, int32_t vocab, lks_error *err)
{
    lks_token_list ids = {0};
    const lks_status rc = lks_tokenizer_encode(tokenizer, text, size, false, &ids, err);

    if (rc == LKS_OK && ids.count > 0 && ids.items[ids.count - 1] < vocab)
        LKS_PUSH(&c->bad_words, ids);
    else
        free(ids.items);
    return rc;
}

/* Each as it is spelt at the start of a text, and after a space. */
static lks_status add_bad_words(constraint *c, const json_t *words,
                                const lks_grammar_compiler *compiler, int32_t vocab, lks_error *err)
{
    if (json_array_size(words) > 0 && !compiler)
        return lks_fail(err, LKS_EINVAL, "bad_words needs the tokenizer");
    for (size_t i = 0; i < json_array_size(words); i++) {
        const lks_tokenizer *tokenizer = lks_grammar_compiler_tokenizer(compiler);
        const json_t *word = json_array_get(words, i);
        const size_t spaces = strspn(json_string_value(word), " ");
        const size_t size = json_string_length(word) - spaces;
        char spaced[1 + LKS_MAX_BAD_WORD_BYTES] = " ";

        memcpy(spaced + 1, json_string_value(word) + spaces, size);
        LKS_TRY(add_spelling(c, tokenizer, spaced + 1, size, vocab, err));
        LKS_TRY(add_spelling(c, tokenizer, spaced, size + 1, vocab, err));
    }
    return LKS_OK;
}

static lks_status add_grammar(constraint *c, const lks_constraint_spec *spec,
                              lks_grammar_compiler *compiler, int32_t owner, lks_error *err)
{
    if (!spec->source)
        return LKS_OK;
    if (!compiler)
        return lks_fail(err, LKS_EINVAL, "%s needs the tokenizer", spec->field);
    if (lks_grammar_compile(compiler, owner, spec->kind, spec->source, &c->grammar, err) != LKS_OK)
        return lks_error_wrap(err, "%s", spec->field);
    return LKS_OK;
}

static lks_status add_parts(constraint *c, const lks_constraint_spec *spec,
                            lks_grammar_compiler *compiler, int32_t vocab, int32_t owner,
                            lks_error *err)
{
    if (c->reasoning.exists) {
        const int32_t markers[] = {LKS_MAX(c->reasoning.start, 0), c->reasoning.end};

        LKS_TRY(lks_check_token_ids("the reasoning's markers", markers, 2, vocab, err));
    }
    LKS_TRY_FIELD(err, "allowed_token_ids", add_allowed(c, &spec->allowed, vocab, err));
    LKS_TRY_FIELD(err, "bad_words", add_bad_words(c, spec->bad_words, compiler, vocab, err));
    LKS_TRY_FIELD(err, spec->field, add_grammar(c, spec, compiler, owner, err));
    return LKS_OK;
}

lks_status lks_constraint_build(const lks_constraint_spec *spec, lks_grammar_compiler *compiler,
                                const lks_engine_config *config, lks_sampling *sampling,
                                lks_error *err)
{
    int n_stop;

    if (!lks_constraint_is_asked(spec))
        return LKS_OK;

    constraint *c = lks_alloc(1, sizeof *c);

    *c = (constraint){.base = {1, narrow, free_progress, destroy},
                      .words = lks_mask_words(config->vocab),
                      .needs_end = lks_constraint_needs_end(spec),
                      .reasoning = spec->reasoning,
                      .min_tokens = sampling->min_tokens};
    if (add_parts(c, spec, compiler, config->vocab, sampling->cache_salt.api_key, err) != LKS_OK) {
        destroy(&c->base);
        return err->status;
    }
    /* Nothing can follow a grammar's EOS, so to ignore it is to put it off for as long as can be.
     */
    if (c->grammar && sampling->ignore_eos) {
        c->min_tokens = INT32_MAX;
        sampling->ignore_eos = false;
    }

    int32_t ends[LKS_MAX_STOP_IDS];
    const int n_ends = lks_sampling_stop_ids(sampling, config, ends, &n_stop);

    for (int i = 0; i < n_ends; i++)
        if (ends[i] >= 0 && ends[i] < config->vocab)
            c->ends[c->n_ends++] = ends[i];
    sampling->constraint = &c->base;
    return LKS_OK;
}
