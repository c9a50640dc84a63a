#include "model/generation.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "base/log.h"
#include "base/mem.h"
#include "model/files.h"
#include "model/settings.h"

static const char file_name[] = "generation_config.json", flag[] = "--override-generation-config";

/* Every field that bears on which tokens come out. */
typedef struct {
    const char *key;
    bool applied;
    double neutral; /* the number that asks for nothing, or NAN */
} field;

#define APPLIED(key)                                                                               \
    {                                                                                              \
        key, true, NAN                                                                             \
    }
#define SAMPLER(type, name, ...) APPLIED(#name),

static const field fields[] = {
    LKS_SAMPLER_FIELDS(SAMPLER) /* temperature, top_p and the rest */
    APPLIED("do_sample"),
    APPLIED("max_new_tokens"),
    APPLIED("min_new_tokens"),
    APPLIED("stop_strings"),
    APPLIED("sequence_bias"),
    APPLIED("skip_special_tokens"),
    APPLIED("suppress_tokens"),
    APPLIED("begin_suppress_tokens"),
    APPLIED("bad_words_ids"),
    {"max_length", false, 20}, /* transformers' own default, which old configs spell out */
    {"min_length", false, 0},
    {"num_beams", false, 1},
    {"num_return_sequences", false, 1},
    {"typical_p", false, 1},
    {"epsilon_cutoff", false, 0},
    {"eta_cutoff", false, 0},
    {"no_repeat_ngram_size", false, 0},
    {"encoder_no_repeat_ngram_size", false, 0},
    {"encoder_repetition_penalty", false, 1},
    {"guidance_scale", false, 1},
    {"penalty_alpha", false, 0},
    {"forced_bos_token_id", false, NAN},
    {"forced_eos_token_id", false, NAN},
    {"exponential_decay_length_penalty", false, NAN},
};

/* Bookkeeping, transformers' own workings, and what only qualifies num_beams. */
static const char *const harmless[] = {
    "_from_model_config",
    "_commit_hash",
    "transformers_version",
    "bos_token_id",
    "pad_token_id",
    "eos_token_id",
    "decoder_start_token_id",
    "use_cache",
    "cache_implementation",
    "cache_config",
    "compile_config",
    "attn_implementation",
    "output_attentions",
    "output_hidden_states",
    "output_scores",
    "output_logits",
    "return_dict_in_generate",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
    "assistant_lookbehind",
    "target_lookbehind",
    "early_stopping",
    "length_penalty",
    "num_beam_groups",
    "diversity_penalty",
};

static const field *find_field(const char *key)
{
    for (size_t i = 0; i < LKS_COUNT(fields); i++) {
        if (strcmp(fields[i].key, key) == 0)
            return &fields[i];
    }
    return NULL;
}

static bool is_left_out(const char *key, const json_t *value)
{
    const field *f = find_field(key);

    if (json_is_null(value) || json_is_false(value) ||
        (json_is_array(value) && json_array_size(value) == 0))
        return false;
    if (f)
        return !f->applied && !(json_is_number(value) && json_number_value(value) == f->neutral);
    for (size_t i = 0; i < LKS_COUNT(harmless); i++) {
        if (strcmp(harmless[i], key) == 0)
            return false;
    }
    return true;
}

static void name_left_out(json_t *root, const char *origin)
{
    lks_buf names = {0};
    const char *key;
    json_t *value;

    json_object_foreach (root, key, value) {
        if (is_left_out(key, value))
            lks_buf_printf(&names, "%s%.80s", names.size ? ", " : "", key);
    }
    if (names.size)
        lks_warn("%s: Lockstep does not apply %s", origin, names.data);
    lks_buf_free(&names);
}

static lks_status read_param(const json_t *root, const lks_sampler_field *f,
                             lks_sampler_params *params, lks_error *err)
{
    double number = lks_sampler_get(params, f);

    if (f->is_integer) {
        int integer = (int)number;

        LKS_TRY(lks_setting_int(root, f->name, (int)f->low, (int)fmin(f->high, INT32_MAX), &integer,
                                err));
        number = LKS_MAX(integer, 0);
    } else {
        LKS_TRY(lks_setting_number(root, f->name, f->low, fmin(f->high, FLT_MAX), &number, err));
    }
    lks_sampler_set(params, f, number);
    return LKS_OK;
}

static lks_status read_defaults(const json_t *root, lks_generation_config *s, lks_error *err)
{
    bool samples = true, skips_special = true;

    LKS_EACH_SAMPLER_FIELD (f) {
        LKS_TRY(read_param(root, f, &s->params, err));
    }
    LKS_TRY(lks_setting_int(root, "max_new_tokens", 1, INT32_MAX, &s->max_tokens, err));
    LKS_TRY(lks_setting_int(root, "min_new_tokens", 0, INT32_MAX, &s->min_tokens, err));
    LKS_TRY(lks_setting_bool(root, "do_sample", &samples, err));
    LKS_TRY(lks_setting_bool(root, "skip_special_tokens", &skips_special, err));
    s->params.temperature = samples ? s->params.temperature : 0;
    s->keep_special_tokens = !skips_special;
    return LKS_OK;
}

/* As in transformers, an id past the vocabulary is no error. */
static lks_status add_ids(const json_t *list, const char *key, int vocab, int32_t *ids, int *count,
                          lks_error *err)
{
    if (list && !json_is_array(list))
        return lks_fail(err, LKS_EFORMAT, "%s must hold lists of token ids", key);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *entry = json_array_get(list, i);
        const double id = json_number_value(entry);

        if (!json_is_number(entry) || id != floor(id))
            return lks_fail(err, LKS_EFORMAT, "%s holds something that is not a token's id", key);
        if (id < 0 || id >= vocab)
            continue;
        if (*count == LKS_MAX_SUPPRESSED_IDS)
            return lks_fail(err, LKS_EUNSUPPORTED, "%s: at most %d tokens can be suppressed", key,
                            LKS_MAX_SUPPRESSED_IDS);
        ids[(*count)++] = (int32_t)id;
    }
    return LKS_OK;
}

static void name_longer(const char *origin, const char *key, int count)
{
    if (count)
        lks_warn("%s: Lockstep does not apply the %d of %s that have several tokens", origin, count,
                 key);
}

/* A bad word of one token is a suppressed token. As in transformers, an EOS token never is one. */
static lks_status read_bad_words(const json_t *root, const char *origin, lks_config *c,
                                 lks_error *err)
{
    static const char key[] = "bad_words_ids";
    const json_t *words = lks_setting(root, key);
    int longer = 0;

    if (words && !json_is_array(words))
        return lks_fail(err, LKS_EFORMAT, "%s must hold lists of token ids", key);
    for (size_t i = 0; i < json_array_size(words); i++) {
        const json_t *word = json_array_get(words, i), *first = json_array_get(word, 0);

        if (json_array_size(word) > 1)
            longer++;
        else if (!json_is_number(first) || !lks_config_has_eos(c, json_number_value(first)))
            LKS_TRY(add_ids(word, key, c->vocab, c->suppressed_ids, &c->n_suppressed, err));
    }
    name_longer(origin, key, longer);
    return LKS_OK;
}

/* As in transformers, a token's last entry counts. */
static lks_status set_bias(lks_generation_config *s, int32_t id, double bias, lks_error *err)
{
    int at = 0;

    while (at < s->n_biases && s->biased_ids[at] != id)
        at++;
    if (at == LKS_MAX_LOGIT_BIAS)
        return lks_fail(err, LKS_EUNSUPPORTED, "sequence_bias: at most %d tokens can have a bias",
                        at);
    s->n_biases += at == s->n_biases;
    s->biased_ids[at] = id;
    s->biases[at] = (float)fmax(-FLT_MAX, fmin(bias, FLT_MAX));
    return LKS_OK;
}

static lks_status read_biases(const json_t *root, const char *origin, lks_config *c, lks_error *err)
{
    static const char key[] = "sequence_bias";
    static const char form[] =
        "must be a list of token ids with their bias, such as [[[13], -2.5]]";
    const json_t *pairs = lks_setting(root, key);
    int longer = 0;

    if (pairs && !json_is_array(pairs))
        return lks_fail(err, LKS_EFORMAT, "%s %s", key, form);
    for (size_t i = 0; i < json_array_size(pairs); i++) {
        const json_t *pair = json_array_get(pairs, i);
        const json_t *ids = json_array_get(pair, 0), *bias = json_array_get(pair, 1);
        int32_t id = 0;
        int found = 0;

        if (json_array_size(ids) == 0 || !json_is_number(bias))
            return lks_fail(err, LKS_EFORMAT, "%s %s", key, form);
        if (json_array_size(ids) > 1)
            longer++;
        else
            LKS_TRY(add_ids(ids, key, c->vocab, &id, &found, err));
        if (found)
            LKS_TRY(set_bias(&c->sampling, id, json_number_value(bias), err));
    }
    name_longer(origin, key, longer);
    return LKS_OK;
}

static lks_status read_stops(const json_t *root, lks_generation_config *s, lks_error *err)
{
    const json_t *given = lks_setting(root, "stop_strings");
    const bool list = json_is_array(given);
    size_t used = 0;

    for (size_t i = 0; given && i < (list ? json_array_size(given) : 1); i++) {
        const json_t *stop = list ? json_array_get(given, i) : given;
        const size_t size = json_string_length(stop);

        if (size == 0 || size != strlen(json_string_value(stop)))
            return lks_fail(err, LKS_EFORMAT,
                            "stop_strings must hold strings that are not empty, and have no NUL");
        if (i == LKS_MAX_DEFAULT_STOPS || size >= sizeof s->stops - used)
            return lks_fail(err, LKS_EUNSUPPORTED,
                            "stop_strings: the limit is %d strings, with %zu bytes in all",
                            LKS_MAX_DEFAULT_STOPS, sizeof s->stops);
        memcpy(s->stops + used, json_string_value(stop), size + 1);
        used += size + 1;
        s->n_stops++;
    }
    return LKS_OK;
}

static lks_status read_fields(json_t *root, const char *origin, lks_config *c, lks_error *err)
{
    static const char always[] = "suppress_tokens", first[] = "begin_suppress_tokens";

    LKS_TRY(lks_eos_read(root, c, err));
    LKS_TRY(read_defaults(root, &c->sampling, err));
    LKS_TRY(add_ids(lks_setting(root, always), always, c->vocab, c->suppressed_ids,
                    &c->n_suppressed, err));
    LKS_TRY(add_ids(lks_setting(root, first), first, c->vocab, c->first_suppressed_ids,
                    &c->n_first_suppressed, err));
    LKS_TRY(read_bad_words(root, origin, c, err));
    LKS_TRY(read_biases(root, origin, c, err));
    LKS_TRY(read_stops(root, &c->sampling, err));
    name_left_out(root, origin);
    return LKS_OK;
}

static void keep_only(json_t *root, bool (*wanted)(const char *key))
{
    const char *key;
    json_t *value;
    void *next;

    json_object_foreach_safe (root, next, key, value) {
        if (!wanted(key))
            json_object_del(root, key);
    }
}

static bool is_field(const char *key)
{
    return find_field(key) != NULL;
}

static bool is_eos(const char *key)
{
    return strcmp(key, "eos_token_id") == 0;
}

static bool is_folder(const char *source)
{
    return source && strcmp(source, "auto") != 0 && strcmp(source, "vllm") != 0;
}

/* A model from before generation_config.json has the same fields in its config.json. */
static lks_status read_source(const char *dir, const char *source, lks_buf *path, json_t **root,
                              lks_error *err)
{
    const bool old = !is_folder(source) && !lks_file_exists(dir, file_name);

    lks_buf_printf(path, "%s/%s", is_folder(source) ? source : dir,
                   old ? "config.json" : file_name);
    if (lks_read_json(path->data, root, err) != LKS_OK)
        return is_folder(source)
                   ? lks_error_wrap(err, "--generation-config takes auto, vllm or a folder")
                   : err->status;
    if (old)
        keep_only(*root, is_field);
    else
        lks_warn_of_repeated_field(path->data);
    if (source && strcmp(source, "vllm") == 0)
        keep_only(*root, is_eos);
    return LKS_OK;
}

static lks_status check_spelling(json_t *overrides, lks_error *err)
{
    json_t *known = json_object();

    for (size_t i = 0; i < LKS_COUNT(fields); i++)
        json_object_set(known, fields[i].key, json_null());
    for (size_t i = 0; i < LKS_COUNT(harmless); i++)
        json_object_set(known, harmless[i], json_null());

    const lks_status rc = lks_refuse_near_misses(flag, overrides, known, err);

    json_decref(known);
    return rc;
}

static lks_status apply_overrides(json_t *root, const char *text, lks_config *c, lks_error *err)
{
    json_t *overrides;

    LKS_TRY(lks_parse_json(flag, text, strlen(text), &overrides, err));

    const lks_status rc = check_spelling(overrides, err);

    if (lks_setting(overrides, "temperature")) /* To name a temperature is to ask for it. */
        json_object_del(root, "do_sample");
    c->sampling.max_tokens_is_limit |= lks_setting(overrides, "max_new_tokens") != NULL;
    json_object_update(root, overrides);
    json_decref(overrides);
    return rc;
}

lks_status lks_generation_load(const char *dir, const char *source, const char *overrides,
                               lks_config *config, lks_error *err)
{
    lks_buf origin = {0};
    json_t *root;
    lks_status rc = read_source(dir, source, &origin, &root, err);

    /* As in vLLM, the model's own max_new_tokens is a default, and the operator's is a limit. */
    config->sampling.max_tokens_is_limit = is_folder(source);
    if (rc == LKS_OK && overrides) {
        lks_buf_printf(&origin, " with %s", flag);
        rc = apply_overrides(root, overrides, config, err);
    }
    if (rc == LKS_OK && read_fields(root, origin.data, config, err) != LKS_OK)
        rc = lks_error_wrap(err, "%s", origin.data);
    config->sampling.max_tokens_is_limit &= config->sampling.max_tokens > 0;
    json_decref(root);
    lks_buf_free(&origin);
    return rc;
}

void lks_generation_describe(const lks_config *config, lks_buf *facts)
{
    const lks_generation_config *s = &config->sampling;

    LKS_EACH_SAMPLER_FIELD (f) {
        lks_buf_printf(facts, "%s %a\n", f->name, lks_sampler_get(&s->params, f));
    }
    lks_buf_printf(facts, "output %d %d %d\n", s->max_tokens, s->max_tokens_is_limit,
                   s->keep_special_tokens);
    if (s->min_tokens)
        lks_buf_printf(facts, "at least %d\n", s->min_tokens);
    for (int i = 0; i < s->n_biases; i++)
        lks_buf_printf(facts, "bias %d %a\n", s->biased_ids[i], s->biases[i]);
    if (s->n_stops)
        lks_buf_add(facts, s->stops, sizeof s->stops);
    for (int i = 0; i < config->n_suppressed; i++)
        lks_buf_printf(facts, "never %d\n", config->suppressed_ids[i]);
    for (int i = 0; i < config->n_first_suppressed; i++)
        lks_buf_printf(facts, "not first %d\n", config->first_suppressed_ids[i]);
}

void lks_generation_log(const lks_config *config)
{
    const lks_generation_config *s = &config->sampling;
    const struct {
        const char *name;
        int count;
    } others[] = {
        {s->max_tokens_is_limit ? "max_tokens never above" : "max_tokens up to", s->max_tokens},
        {"min_tokens", s->min_tokens},
        {"stop strings", s->n_stops},
        {"biased tokens", s->n_biases},
        {"suppressed tokens", config->n_suppressed},
        {"tokens that cannot come first", config->n_first_suppressed},
    };
    lks_buf text = {0};

    lks_buf_printf(&text, "temperature %g%s", s->params.temperature,
                   s->params.temperature ? "" : " (greedy)");
    LKS_EACH_SAMPLER_FIELD (f) {
        const double value = lks_sampler_get(&s->params, f);

        if (value != f->neutral && f->offset != offsetof(lks_sampler_params, temperature))
            lks_buf_printf(&text, ", %s %g", f->name, value);
    }
    for (size_t i = 0; i < LKS_COUNT(others); i++) {
        if (others[i].count > 0)
            lks_buf_printf(&text, ", %s %d", others[i].name, others[i].count);
    }
    lks_info("sampling defaults: %s%s", text.data,
             s->keep_special_tokens ? ", skip_special_tokens false" : "");
    lks_buf_free(&text);
}
