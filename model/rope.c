/* RoPE's settings and its table.
 *
 *     f[i] = theta^(-2i/dim), then scaled by type;  angle = position * f[i]
 *     table = amplitude * (cos(angle), sin(angle))
 *
 * Frequencies and angles are rounded to FP32 at the points where transformers rounds them. At
 * position 100,000 one ulp of a frequency is about 0.01 radians, so more precision would not give
 * the model that was trained. */
#include <math.h>
#include <string.h>

#include "base/mem.h"
#include "model/settings.h"

static const double least = 1e-6, most = 1e30, most_amplitude = 1e3, usual_theta = 10000;

const char *const lks_rope_shared_keys[] = {"rope_theta", "partial_rotary_factor",
                                            "original_max_position_embeddings", NULL};

static lks_status require(const json_t *object, const char *key, double *value, lks_error *err)
{
    if (!lks_setting(object, key))
        return lks_fail(err, LKS_EFORMAT, "the RoPE scaling has no %s", key);
    return lks_setting_number(object, key, least, most, value, err);
}

static lks_status read_original(const json_t *root, const json_t *scaling, const lks_config *config,
                                lks_rope *rope, lks_error *err)
{
    static const char key[] = "original_max_position_embeddings";
    const json_t *object = lks_setting(root, key) ? root : scaling;
    double *original = &rope->original_positions;

    *original = config->max_positions;
    LKS_TRY(lks_setting_number(object, key, 2, LKS_MAX_CONTEXT, original, err));
    return *original >= 2 ? LKS_OK : lks_fail(err, LKS_EFORMAT, "the RoPE scaling has no %s", key);
}

static lks_status read_llama3(const json_t *scaling, lks_rope *rope, lks_error *err)
{
    LKS_TRY(require(scaling, "low_freq_factor", &rope->low_freq_factor, err));
    LKS_TRY(require(scaling, "high_freq_factor", &rope->high_freq_factor, err));
    if (rope->high_freq_factor <= rope->low_freq_factor)
        return lks_fail(err, LKS_EFORMAT, "high_freq_factor must be above low_freq_factor");
    return LKS_OK;
}

/* The pair, as a real number, that turns so many times over the original context. */
static double pair_that_turns(const lks_rope *rope, double turns)
{
    return rope->dim * log(rope->original_positions / (turns * 2 * M_PI)) / (2 * log(rope->theta));
}

static double yarn_amplitude(const lks_rope *rope, double weight)
{
    return rope->factor <= 1 ? 1 : 0.1 * weight * log(rope->factor) + 1;
}

static lks_status read_yarn(const json_t *scaling, lks_config *config, lks_rope *rope,
                            lks_error *err)
{
    double fast = 32, slow = 1, weight = 0, divisor = 0;
    bool truncate = !json_is_null(json_object_get(scaling, "truncate")); /* as in transformers */

    LKS_TRY(lks_setting_number(scaling, "beta_fast", least, most, &fast, err));
    LKS_TRY(lks_setting_number(scaling, "beta_slow", least, most, &slow, err));
    LKS_TRY(lks_setting_number(scaling, "mscale", 0, most_amplitude, &weight, err));
    LKS_TRY(lks_setting_number(scaling, "mscale_all_dim", 0, most_amplitude, &divisor, err));
    LKS_TRY(lks_setting_bool(scaling, "truncate", &truncate, err));
    if (rope->theta == 1)
        return lks_fail(err, LKS_EFORMAT, "yarn needs a rope_theta above 1");

    const double start = pair_that_turns(rope, fast), end = pair_that_turns(rope, slow);
    rope->ramp_start = fmax(truncate ? floor(start) : start, 0);
    rope->ramp_end = fmin(truncate ? ceil(end) : end, rope->dim - 1);
    if (rope->ramp_start == rope->ramp_end)
        rope->ramp_end += 0.001;
    rope->amplitudes[0] = weight > 0 && divisor > 0
                              ? yarn_amplitude(rope, weight) / yarn_amplitude(rope, divisor)
                              : yarn_amplitude(rope, 1);

    /* Qwen's users turn yarn on and leave max_position_embeddings as it was. */
    const double reach = fmin(rope->original_positions * rope->factor, LKS_MAX_CONTEXT);
    config->max_positions = LKS_MAX(config->max_positions, (int)reach);
    return lks_setting_number(scaling, "attention_factor", least, most_amplitude, rope->amplitudes,
                              err);
}

static lks_status read_pair_factors(const json_t *scaling, const char *key, int pairs,
                                    float *factors, lks_error *err)
{
    const json_t *list = lks_setting(scaling, key);

    for (int i = 0; i < pairs; i++) {
        const double factor = json_number_value(json_array_get(list, i));

        if (json_array_size(list) != (size_t)pairs || factor < least || factor > most)
            return lks_fail(err, LKS_EFORMAT, "%s must be a list of %d positive numbers", key,
                            pairs);
        factors[i] = (float)factor;
    }
    return LKS_OK;
}

static lks_status read_longrope(const json_t *scaling, lks_rope *rope, lks_error *err)
{
    static const char *const factors[] = {"short_factor", "long_factor"};
    static const char *const amplitudes[] = {"short_mscale", "long_mscale"};
    double amplitude = sqrt(1 + log(fmax(rope->factor, 1)) / log(rope->original_positions));

    LKS_TRY(
        lks_setting_number(scaling, "attention_factor", least, most_amplitude, &amplitude, err));
    for (int i = 0; i < 2; i++) {
        rope->amplitudes[i] = amplitude;
        LKS_TRY(lks_setting_number(scaling, amplitudes[i], least, most_amplitude,
                                   &rope->amplitudes[i], err));
        LKS_TRY(read_pair_factors(scaling, factors[i], rope->dim / 2, rope->pair_factors[i], err));
    }
    return LKS_OK;
}

/* The first Phi-3 configs had other names for longrope. */
static const char *usual_name(const json_t *scaling, const char *name)
{
    const bool longrope = strcmp(name, "su") == 0 ||
                          (strcmp(name, "yarn") == 0 && lks_setting(scaling, "long_factor"));

    return longrope ? "longrope" : name;
}

static lks_status read_type_name(const json_t *scaling, const char **name, lks_error *err)
{
    const char *old = NULL;

    LKS_TRY(lks_setting_string(scaling, "type", &old, err));
    *name = old ? old : "default";
    LKS_TRY(lks_setting_string(scaling, "rope_type", name, err));
    if (old && strcmp(usual_name(scaling, old), usual_name(scaling, *name)) != 0)
        return lks_fail(err, LKS_EFORMAT,
                        "RoPE's type is \"%.40s\" but its rope_type is \"%.40s\": keep only the "
                        "one that you mean",
                        old, *name);
    *name = usual_name(scaling, *name);
    return LKS_OK;
}

static lks_status read_type(const json_t *scaling, lks_rope_type *type, lks_error *err)
{
    static const char *const names[] = {
        [LKS_ROPE_DEFAULT] = "default",   [LKS_ROPE_LINEAR] = "linear",
        [LKS_ROPE_LLAMA3] = "llama3",     [LKS_ROPE_YARN] = "yarn",
        [LKS_ROPE_LONGROPE] = "longrope", [LKS_ROPE_PROPORTIONAL] = "proportional",
    };
    const char *name;

    if (lks_setting(scaling, "full_attention") || lks_setting(scaling, "sliding_attention"))
        return lks_fail(err, LKS_EUNSUPPORTED, "RoPE settings by layer type are not supported");
    LKS_TRY(read_type_name(scaling, &name, err));
    if (strcmp(name, "dynamic") == 0) /* It sets in only past the end of the context. */
        name = "default";
    for (size_t i = 0; i < LKS_COUNT(names); i++) {
        if (strcmp(name, names[i]) == 0) {
            *type = (lks_rope_type)i;
            return LKS_OK;
        }
    }
    return lks_fail(err, LKS_EUNSUPPORTED,
                    "RoPE type \"%s\" is not supported; default, dynamic, linear, llama3, yarn, "
                    "longrope and proportional are",
                    name);
}

/* For the types that leave the angles as they are. */
static lks_status check_unscaled(const json_t *scaling, const lks_config *config, lks_error *err)
{
    const json_t *factor = lks_setting(scaling, "factor");
    const char *name;

    LKS_TRY(read_type_name(scaling, &name, err));
    if (strcmp(name, "dynamic") == 0) {
        if (!config->max_positions || lks_setting(scaling, "alpha"))
            return lks_fail(err, LKS_EUNSUPPORTED,
                            "RoPE type \"dynamic\" needs max_position_embeddings, and no alpha");
    } else if (factor && json_number_value(factor) != 1) {
        return lks_fail(err, LKS_EFORMAT,
                        "the RoPE scaling has a factor, but no rope_type that uses one: set "
                        "rope_type, or remove the factor");
    }
    return LKS_OK;
}

static bool is_usual(const char *key, const json_t *value)
{
    return (strcmp(key, "rope_theta") == 0 && json_number_value(value) == usual_theta) ||
           (strcmp(key, "partial_rotary_factor") == 0 && json_number_value(value) == 1);
}

/* Given both, transformers drops all of rope_parameters, and with it the model's rope_theta. That
 * is accepted only if nothing is lost. */
static lks_status check_both_objects(const json_t *root, const json_t *scaling, json_t *parameters,
                                     lks_error *err)
{
    const char *type, *own_type, *key, *lost = NULL;
    json_t *value;

    LKS_TRY(read_type_name(scaling, &type, err));
    LKS_TRY(read_type_name(parameters, &own_type, err));
    if (strcmp(own_type, "default") != 0 && strcmp(own_type, type) != 0)
        lost = "rope_type";
    json_object_foreach (parameters, key, value) {
        const json_t *kept = lks_setting(lks_setting(scaling, key) ? scaling : root, key);
        const bool is_type = strcmp(key, "rope_type") == 0 || strcmp(key, "type") == 0;

        if (!is_type && !json_is_null(value) &&
            !(kept ? json_equal(kept, value) : is_usual(key, value)))
            lost = key;
    }
    if (lost)
        return lks_fail(err, LKS_EFORMAT,
                        "rope_scaling would replace rope_parameters, and its %.40s would be lost: "
                        "move the fields of rope_scaling into rope_parameters, and remove "
                        "rope_scaling",
                        lost);
    return LKS_OK;
}

static lks_status check_shared_keys(const json_t *root, const json_t *scaling, const char *name,
                                    lks_error *err)
{
    for (const char *const *key = lks_rope_shared_keys; *key; key++) {
        const json_t *outer = lks_setting(root, *key), *inner = lks_setting(scaling, *key);

        if (json_is_number(outer) && json_is_number(inner) && !json_equal(outer, inner))
            return lks_fail(err, LKS_EFORMAT,
                            "%s is %.10g, but %.10g in %s: keep only the one that you mean", *key,
                            json_number_value(outer), json_number_value(inner), name);
    }
    return LKS_OK;
}

/* transformers 4 writes rope_scaling, and transformers 5 rope_parameters. *out may be NULL. */
static lks_status find_scaling(const json_t *root, const json_t **out, lks_error *err)
{
    const json_t *scaling = lks_setting(root, "rope_scaling");
    json_t *parameters = (json_t *)lks_setting(root, "rope_parameters");
    const bool old = json_object_size(scaling) > 0;

    *out = old ? scaling : parameters;
    if ((scaling && !json_is_object(scaling)) || (parameters && !json_is_object(parameters)))
        return lks_fail(err, LKS_EFORMAT, "rope_scaling and rope_parameters must be objects");
    if (old)
        LKS_TRY(check_both_objects(root, scaling, parameters, err));
    return check_shared_keys(root, *out, old ? "rope_scaling" : "rope_parameters", err);
}

static lks_status read_scaling(const json_t *root, const json_t *scaling, lks_config *config,
                               lks_rope *rope, lks_error *err)
{
    if (rope->type == LKS_ROPE_DEFAULT) {
        LKS_TRY(check_unscaled(scaling, config, err));
        return lks_setting_number(root, lks_key_name(root, config->arch, LKS_KEY_ROPE_FACTOR),
                                  least, most, &rope->factor, err);
    }
    if (rope->type == LKS_ROPE_PROPORTIONAL)
        return lks_setting_number(scaling, "factor", least, most, &rope->factor, err);
    if (rope->type == LKS_ROPE_LINEAR)
        return require(scaling, "factor", &rope->factor, err);

    LKS_TRY(read_original(root, scaling, config, rope, err));
    if (rope->type == LKS_ROPE_LLAMA3 || lks_setting(scaling, "factor") || !config->max_positions)
        LKS_TRY(require(scaling, "factor", &rope->factor, err));
    else
        rope->factor = config->max_positions / rope->original_positions;
    if (rope->type == LKS_ROPE_LLAMA3)
        return read_llama3(scaling, rope, err);
    return rope->type == LKS_ROPE_YARN ? read_yarn(scaling, config, rope, err)
                                       : read_longrope(scaling, rope, err);
}

lks_status lks_rope_read(const json_t *root, lks_config *config, lks_mixer *mixer, lks_error *err)
{
    const json_t *scaling;
    const char *theta = lks_key_name(root, config->arch, LKS_KEY_ROPE_THETA);
    lks_rope *rope = &config->ropes[config->n_ropes];
    double partial = config->arch->partial_rotary > 0 ? config->arch->partial_rotary : 1;

    LKS_TRY(find_scaling(root, &scaling, err));
    *rope = (lks_rope){
        .head_dim = mixer->head_dim, .theta = usual_theta, .factor = 1, .amplitudes = {1}};
    if (config->arch->rope_theta > 0)
        rope->theta = config->arch->rope_theta;
    const json_t *const outer_then_inner[] = {root, scaling};
    for (size_t i = 0; i < LKS_COUNT(outer_then_inner); i++) {
        const json_t *object = outer_then_inner[i];

        LKS_TRY(lks_setting_number(object, theta, 1, most, &rope->theta, err));
        LKS_TRY(lks_setting_number(object, "partial_rotary_factor", 0, 1, &partial, err));
    }
    LKS_TRY(read_type(scaling, &rope->type, err));
    mixer->rope = config->n_ropes++;
    rope->dim = (int)(mixer->head_dim * partial);
    if (partial != 1 && !(config->features & LKS_PARTIAL_ROTARY) &&
        rope->type != LKS_ROPE_PROPORTIONAL)
        return lks_fail(err, LKS_EUNSUPPORTED, "partial_rotary_factor %g is not supported for %s",
                        partial, config->architecture);
    if (rope->dim == 0 || rope->dim % 16 != 0)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "partial_rotary_factor %g rotates %d of a head's values, but that must be "
                        "a positive multiple of 16",
                        partial, rope->dim);
    return read_scaling(root, scaling, config, rope, err);
}

/* Ministral 3's queries grow with each multiple of the original context. */
lks_status lks_ministral3_read(const json_t *root, lks_config *config, lks_error *err)
{
    static const char beta[] = "llama_4_scaling_beta";
    lks_rope *rope = &config->ropes[0];
    const json_t *scaling;

    LKS_TRY(lks_rope_read(root, config, &config->types[0].mixer, err));
    LKS_TRY(find_scaling(root, &scaling, err));
    if (!lks_setting(scaling, beta))
        return lks_fail(err, LKS_EFORMAT, "the RoPE scaling has no %s", beta);
    LKS_TRY(lks_setting_number(scaling, beta, 0, most_amplitude, &rope->query_beta, err));
    LKS_TRY(read_original(root, scaling, config, rope, err));
    return lks_masks_read(root, config, err);
}

float lks_query_scale(const lks_rope *rope, int position)
{
    return (float)(1 + rope->query_beta * log(1 + floor(position / rope->original_positions)));
}

void lks_config_fit_rope(lks_config *config, int context)
{
    for (lks_rope *rope = config->ropes; rope < config->ropes + config->n_ropes; rope++)
        rope->is_long = rope->type == LKS_ROPE_LONGROPE && context > rope->original_positions;
}

/* Long waves are slowed by `factor`, short ones are kept, and those between are blended. */
static float llama3_frequency(const lks_rope *rope, float f)
{
    const double low = rope->low_freq_factor, high = rope->high_freq_factor;
    const float wavelength = 1 / f * (float)(2 * M_PI), factor = (float)rope->factor;

    if (wavelength < (float)(rope->original_positions / high))
        return f;
    if (wavelength > (float)(rope->original_positions / low))
        return f / factor;

    const float turns = 1 / wavelength * (float)rope->original_positions;
    const float kept = (turns - (float)low) / (float)(high - low);
    return (1 - kept) * f / factor + kept * f;
}

/* The same, by the pair's number. `slowness` is 1 / f. */
static float yarn_frequency(const lks_rope *rope, int pair, float slowness)
{
    const float ramp =
        ((float)pair - (float)rope->ramp_start) / (float)(rope->ramp_end - rope->ramp_start);
    const float kept = 1 - fminf(fmaxf(ramp, 0), 1);

    return 1 / ((float)rope->factor * slowness) * (1 - kept) + 1 / slowness * kept;
}

float lks_rope_frequency(const lks_rope *rope, int pair)
{
    const int dim = rope->type == LKS_ROPE_PROPORTIONAL ? rope->head_dim : rope->dim;
    /* In double and then rounded, so that the C library's last bit does not matter. */
    const double theta = (float)rope->theta, exponent = (float)(2 * pair) / (float)dim;
    const float slowness = (float)pow(theta, exponent);

    switch (rope->type) {
    case LKS_ROPE_LLAMA3:
        return llama3_frequency(rope, 1 / slowness);
    case LKS_ROPE_YARN:
        return yarn_frequency(rope, pair, slowness);
    case LKS_ROPE_LONGROPE:
        return 1 / (rope->pair_factors[rope->is_long][pair] * slowness);
    case LKS_ROPE_DEFAULT:
    case LKS_ROPE_LINEAR:
    case LKS_ROPE_PROPORTIONAL:
        return 1 / slowness / (float)rope->factor;
    }
    abort();
}

void lks_rope_table(const lks_rope *rope, int positions, float *table)
{
    const int pairs = rope->dim / 2;
    const float amplitude = (float)rope->amplitudes[rope->is_long];
    float frequencies[LKS_MAX_ROPE_PAIRS];

    for (int i = 0; i < pairs; i++)
        frequencies[i] = lks_rope_frequency(rope, i);
    for (int position = 0; position < positions; position++, table += rope->dim) {
        for (int i = 0; i < pairs; i++) {
            const float angle = (float)position * frequencies[i];
            double sine, cosine;

            sincos(angle, &sine, &cosine);
            table[i] = (float)cosine * amplitude;
            table[pairs + i] = (float)sine * amplitude;
        }
    }
}
