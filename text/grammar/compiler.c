/* Tells the engine of the vocabulary, compiles grammars, and caches them. */
#include <pthread.h>
#include <string.h>

#include "base/bounds.h"
#include "text/grammar/compiled.h"
#include "text/grammar/trial.h"

enum { CACHED_GRAMMARS = 256, CACHED_BYTES = 256 << 20 };

struct lks_grammar_compiler {
    const lks_tokenizer *tokenizer;
    uint32_t vocab, n_eos, eos[LKS_MAX_STOP_IDS];

    pthread_mutex_t lock; /* guards all below */
    llg_tokenizer *tokens;
    TAILQ_HEAD(grammar_list, lks_grammar) cache; /* the last used first */
    size_t n_cached, cached_bytes;
};

typedef struct {
    const lks_grammar_compiler *compiler;
    lks_grammar *grammar;
} compilation;

lks_grammar_compiler *lks_grammar_compiler_create(const lks_tokenizer *tokenizer, int32_t vocab,
                                                  const int32_t *eos, int32_t n_eos)
{
    lks_grammar_compiler *c = lks_alloc(1, sizeof *c);

    c->tokenizer = tokenizer;
    c->vocab = (uint32_t)vocab;
    for (int32_t i = 0; i < n_eos; i++)
        if (eos[i] >= 0 && eos[i] < vocab)
            c->eos[c->n_eos++] = (uint32_t)eos[i];
    pthread_mutex_init(&c->lock, NULL);
    TAILQ_INIT(&c->cache);
    return c;
}

void lks_grammar_release(lks_grammar *grammar)
{
    if (!grammar || atomic_fetch_sub(&grammar->holders, 1) > 1)
        return;
    if (grammar->start)
        lks_llg.free_matcher(grammar->start);
    free(grammar->source);
    free(grammar);
}

static void evict_oldest(lks_grammar_compiler *c)
{
    lks_grammar *oldest = TAILQ_LAST(&c->cache, grammar_list);

    TAILQ_REMOVE(&c->cache, oldest, link);
    c->n_cached--;
    c->cached_bytes -= oldest->bytes;
    lks_grammar_release(oldest);
}

void lks_grammar_compiler_destroy(lks_grammar_compiler *compiler)
{
    if (!compiler)
        return;
    while (compiler->n_cached > 0)
        evict_oldest(compiler);
    if (compiler->tokens)
        lks_llg.free_tokenizer(compiler->tokens);
    pthread_mutex_destroy(&compiler->lock);
    free(compiler);
}

const lks_tokenizer *lks_grammar_compiler_tokenizer(const lks_grammar_compiler *compiler)
{
    return compiler->tokenizer;
}

static bool is_eos(const lks_grammar_compiler *c, uint32_t id)
{
    for (uint32_t i = 0; i < c->n_eos; i++)
        if (c->eos[i] == id)
            return true;
    return false;
}

static void spell_tokens(const lks_grammar_compiler *c, uint32_t *sizes, lks_buf *bytes)
{
    for (uint32_t id = 0; id < c->vocab; id++) {
        const size_t before = bytes->size;
        size_t size;
        const char *text = lks_tokenizer_bytes(c->tokenizer, (int32_t)id, &size);

        if (is_eos(c, id) || lks_tokenizer_is_marker(c->tokenizer, (int32_t)id))
            lks_buf_putc(bytes, LLG_SPECIAL_PREFIX);
        lks_buf_add(bytes, size ? text : "", size);
        sizes[id] = (uint32_t)(bytes->size - before);
    }
}

/* With no way to tokenize as the model does, the engine allows every spelling of a forced text. */
static lks_status describe_vocabulary(lks_grammar_compiler *c, lks_error *err)
{
    uint32_t *sizes = lks_alloc(c->vocab, sizeof *sizes);
    lks_buf bytes = {0};
    char why[256] = "";

    spell_tokens(c, sizes, &bytes);

    const llg_tokenizer_init init = {.struct_size = sizeof init,
                                     .vocab_size = c->vocab,
                                     .eos = c->eos[0],
                                     .token_sizes = sizes,
                                     .token_bytes = bytes.data,
                                     .tokenize_greedily = true,
                                     .more_eos = c->eos + 1,
                                     .n_more_eos = c->n_eos - 1};

    c->tokens = lks_llg.new_tokenizer_v2(&init, why, sizeof why);
    lks_buf_free(&bytes);
    free(sizes);
    return c->tokens ? LKS_OK
                     : lks_fail(err, LKS_EUNSUPPORTED,
                                "the grammar engine cannot use this tokenizer: %s", why);
}

static llg_matcher *new_matcher(const lks_grammar_compiler *c, lks_grammar_kind kind,
                                const char *source)
{
    static const char *const kinds[] = {[LKS_GRAMMAR_JSON] = "json_schema",
                                        [LKS_GRAMMAR_REGEX] = "regex",
                                        [LKS_GRAMMAR_LARK] = "lark"};
    uint32_t *mask = lks_alloc(LKS_CEIL_DIV(c->vocab, 32), sizeof *mask);
    llg_constraint_init init = {0};

    lks_llg.constraint_init_set_defaults(&init, c->tokens);
    init.log_buffer_level = init.log_stderr_level = 0;
    init.limits.verbose_errors = false;

    llg_matcher *matcher = lks_llg.new_matcher(&init, kinds[kind], source);

    /* Some grammars that allow no text, such as {"$ref": "#"}, fail only here. */
    lks_llg.matcher_compute_mask_into(matcher, mask, LKS_CEIL_DIV(c->vocab, 32) * sizeof *mask);
    free(mask);
    return matcher;
}

/* The engine fills some tables on first use, under a lock that a trial could inherit for ever from
 * another thread. This uses them all before there is any trial. */
static void warm_up(const lks_grammar_compiler *c)
{
    lks_llg.free_matcher(new_matcher(
        c, LKS_GRAMMAR_LARK,
        "start: /(?i)\\w/ %json {\"$schema\": \"http://json-schema.org/draft-07/schema#\","
        " \"pattern\": \"a\", \"minimum\": 0.5}"));
}

static lks_status start_engine(lks_grammar_compiler *c, lks_error *err)
{
    if (c->n_eos == 0)
        return lks_fail(err, LKS_EUNSUPPORTED, "the model has no EOS token to end the answer with");
    LKS_TRY(lks_llguidance_load(err));
    LKS_TRY(describe_vocabulary(c, err));
    warm_up(c);
    return LKS_OK;
}

static lks_grammar *look_up(lks_grammar_compiler *c, int32_t owner, lks_grammar_kind kind,
                            const char *source)
{
    for (lks_grammar *g = TAILQ_FIRST(&c->cache); g; g = TAILQ_NEXT(g, link)) {
        if (g->owner == owner && g->kind == kind && strcmp(g->source, source) == 0) {
            TAILQ_REMOVE(&c->cache, g, link);
            TAILQ_INSERT_HEAD(&c->cache, g, link);
            g->holders++;
            return g;
        }
    }
    return NULL;
}

static void store(lks_grammar_compiler *c, lks_grammar *grammar)
{
    pthread_mutex_lock(&c->lock);
    grammar->holders++;
    TAILQ_INSERT_HEAD(&c->cache, grammar, link);
    c->n_cached++;
    c->cached_bytes += grammar->bytes;
    while (c->n_cached > CACHED_GRAMMARS || c->cached_bytes > CACHED_BYTES)
        evict_oldest(c);
    pthread_mutex_unlock(&c->lock);
}

static void compile(void *argument)
{
    const compilation *job = argument;

    job->grammar->start = new_matcher(job->compiler, job->grammar->kind, job->grammar->source);
}

static lks_status try_and_compile(const lks_grammar_compiler *c, lks_grammar *grammar,
                                  lks_error *err)
{
    compilation job = {c, grammar};

    LKS_TRY(lks_grammar_trial(compile, &job, &grammar->bytes, err));
    grammar->bytes += strlen(grammar->source);
    compile(&job);
    return lks_llguidance_check(grammar->start, err);
}

lks_status lks_grammar_compile(lks_grammar_compiler *compiler, int32_t owner, lks_grammar_kind kind,
                               const char *source, lks_grammar **out, lks_error *err)
{
    *out = NULL;
    if (strlen(source) > LKS_MAX_GRAMMAR_BYTES)
        return lks_fail(err, LKS_EINVAL, "it has %zu bytes, but the limit is %d", strlen(source),
                        LKS_MAX_GRAMMAR_BYTES);
    pthread_mutex_lock(&compiler->lock);

    lks_status rc = compiler->tokens ? LKS_OK : start_engine(compiler, err);

    *out = look_up(compiler, owner, kind, source);
    pthread_mutex_unlock(&compiler->lock);
    if (rc != LKS_OK || *out)
        return rc;

    lks_grammar *grammar = lks_alloc(1, sizeof *grammar);

    *grammar = (lks_grammar){.holders = 1,
                             .mask_bytes = LKS_CEIL_DIV(compiler->vocab, 32) * sizeof(uint32_t),
                             .owner = owner,
                             .kind = kind,
                             .source = lks_strdup(source)};
    rc = try_and_compile(compiler, grammar, err);
    if (rc == LKS_OK)
        store(compiler, *out = grammar);
    else
        lks_grammar_release(grammar);
    return rc;
}
