#include "model/quant/modules.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/mem.h"
#include "model/wrapper.h"

/* One expression of compressed-tensors may spell out the number of every layer and expert. */
enum { MAX_PATTERN_BYTES = 4096, MAX_PATTERN_STEPS = 10000, MAX_PATTERNS = 1 << 16 };

/* The head is in the row of layer 0. */
static const lks_role linear_roles[LKS_LINEAR_ROLES] = {
    LKS_ROLE_Q,           LKS_ROLE_K,           LKS_ROLE_V,           LKS_ROLE_OUT,
    LKS_ROLE_GATE,        LKS_ROLE_UP,          LKS_ROLE_DOWN,        LKS_ROLE_SHARED_GATE,
    LKS_ROLE_SHARED_UP,   LKS_ROLE_SHARED_DOWN, LKS_ROLE_EXPERT_GATE, LKS_ROLE_EXPERT_UP,
    LKS_ROLE_EXPERT_DOWN, LKS_ROLE_ATTN_GATE,   LKS_ROLE_DELTA_Q,     LKS_ROLE_DELTA_K,
    LKS_ROLE_DELTA_V,     LKS_ROLE_DELTA_Z,     LKS_ROLE_DELTA_B,     LKS_ROLE_DELTA_A,
    LKS_ROLE_DELTA_OUT,   LKS_ROLE_HEAD,
};
enum { LAYER_MATRICES = LKS_LINEAR_ROLES - 1 };

static int slot_of(lks_role role)
{
    for (int slot = 0; slot < LKS_LINEAR_ROLES; slot++) {
        if (linear_roles[slot] == role)
            return slot;
    }
    return -1;
}

bool lks_is_linear(lks_role role)
{
    return slot_of(role) >= 0;
}

lks_scheme lks_configured_scheme(const lks_config *config, lks_role role, int layer)
{
    const lks_quantization *q = &config->quantization;

    return q->schemes[lks_is_linear(role) ? q->scheme_of[layer][slot_of(role)] : 0];
}

void lks_module_name(const lks_arch *arch, const char *prefix, lks_role role, int layer,
                     char name[LKS_MAX_TENSOR_NAME])
{
    const char *own = lks_arch_rule(arch, role)->name;
    const int length = (int)(strrchr(own, '.') - own);

    if (role >= LKS_FIRST_LAYER_ROLE)
        snprintf(name, LKS_MAX_TENSOR_NAME, "%s%s%d%s%.*s", prefix, arch->layer_prefix, layer,
                 length ? "." : "", length, own);
    else
        snprintf(name, LKS_MAX_TENSOR_NAME, "%s%.*s",
                 role == LKS_ROLE_HEAD ? lks_head_prefix(prefix) : prefix, length, own);
}

void lks_expert_name(const lks_arch *arch, const char *prefix, lks_role role, int layer, int expert,
                     char name[LKS_MAX_TENSOR_NAME])
{
    char module[LKS_MAX_TENSOR_NAME];

    lks_module_name(arch, prefix, role, layer, module);

    const char *last = strrchr(module, '.');
    snprintf(name, LKS_MAX_TENSOR_NAME, "%.*s.%d%s", (int)(last - module), module, expert, last);
}

lks_status lks_scheme_add(lks_config *config, lks_scheme scheme, int *index, lks_error *err)
{
    lks_quantization *q = &config->quantization;

    if (scheme.group < LKS_MIN_GROUP || (scheme.group & (scheme.group - 1)))
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "groups of %d columns are not supported; powers of two from %d up are, and "
                        "whole rows",
                        scheme.group, LKS_MIN_GROUP);
    for (*index = 1; *index <= q->n_schemes; ++*index) {
        if (memcmp(&q->schemes[*index], &scheme, sizeof scheme) == 0)
            return LKS_OK;
    }
    if (q->n_schemes == LKS_MAX_SCHEMES)
        return lks_fail(err, LKS_EUNSUPPORTED, "it has more than %d schemes", LKS_MAX_SCHEMES);
    q->schemes[++q->n_schemes] = scheme;
    return LKS_OK;
}

void lks_assign_layers(lks_config *config, int index)
{
    for (int layer = 0; layer < config->layers; layer++)
        memset(config->quantization.scheme_of[layer], index, LAYER_MATRICES);
}

/* One of `glob`, `names` and `code` is set. */
typedef struct {
    char *glob;
    json_t *names; /* as its keys */
    pcre2_code *code;
    pcre2_match_data *match;
    pcre2_match_context *limits;
} matcher;

static lks_status compile(const char *expression, matcher *m, lks_error *err)
{
    PCRE2_UCHAR why[128];
    PCRE2_SIZE offset;
    int cause;

    m->code = pcre2_compile((PCRE2_SPTR)expression, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &cause,
                            &offset, NULL);
    if (!m->code) {
        pcre2_get_error_message(cause, why, sizeof why);
        return lks_fail(err, LKS_EFORMAT, "\"%.200s\" is not a regular expression: %s", expression,
                        (const char *)why);
    }
    m->match = pcre2_match_data_create(1, NULL);
    m->limits = pcre2_match_context_create(NULL);
    pcre2_set_match_limit(m->limits, MAX_PATTERN_STEPS);
    return LKS_OK;
}

/* compressed-tensors also joins whole names, as in ^(?:a\.b|c\.d)\Z, and often too many to compile.
 * NULL for any other pattern. */
static json_t *split_names(const char *pattern)
{
    static const char start[] = "re:^(?:";
    char name[LKS_MAX_TENSOR_NAME];
    size_t length = 0;

    if (strncmp(pattern, start, strlen(start)) != 0)
        return NULL;

    json_t *names = json_object();
    for (const char *at = pattern + strlen(start); length < sizeof name; at++) {
        const bool is_end = strcmp(at, ")\\Z") == 0;

        if (is_end || *at == '|') {
            json_object_setn_new(names, name, length, json_true());
            length = 0;
        } else if (at[0] == '\\' && at[1] == '.') {
            name[length++] = *++at;
        } else if (isalnum((unsigned char)*at) || *at == '_') {
            name[length++] = *at;
        } else {
            break;
        }
        if (is_end)
            return names;
    }
    json_decref(names);
    return NULL;
}

static lks_status make_matcher(const char *pattern, matcher *m, lks_error *err)
{
    m->names = split_names(pattern);
    if (m->names)
        return LKS_OK;
    if (strlen(pattern) > MAX_PATTERN_BYTES)
        return lks_fail(err, LKS_EUNSUPPORTED, "\"%.60s...\" has more than %d bytes", pattern,
                        MAX_PATTERN_BYTES);
    if (strncmp(pattern, "re:", 3) == 0)
        return compile(pattern + 3, m, err);
    m->glob = lks_format("*.%s.*", strcmp(pattern, "Linear") == 0 ? "*" : pattern);
    return LKS_OK;
}

/* 1 for a match, 0 for none, and less if the expression ran into its limit. */
static int matches(const matcher *m, const char *name)
{
    char dotted[LKS_MAX_TENSOR_NAME + 2];

    if (m->names)
        return json_object_get(m->names, name) != NULL;
    if (m->code) {
        const int rc = pcre2_match(m->code, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0, m->match,
                                   m->limits);

        return rc >= 0 ? 1 : rc == PCRE2_ERROR_NOMATCH ? 0 : -1;
    }
    snprintf(dotted, sizeof dotted, ".%s.", name);
    return fnmatch(m->glob, dotted, 0) == 0;
}

static void name_first_module(const lks_arch *arch, const char *prefix, lks_role role, int layer,
                              char name[LKS_MAX_TENSOR_NAME])
{
    if (lks_roles[role].per_expert)
        lks_expert_name(arch, prefix, role, layer, 0, name);
    else
        lks_module_name(arch, prefix, role, layer, name);
}

/* The same for a module, under any of the names that a config may have for it. */
static int matches_module(const matcher *m, const lks_arch *arch, lks_role role, int layer)
{
    char name[LKS_MAX_TENSOR_NAME];

    name_first_module(arch, arch->prefix, role, layer, name);

    int found = matches(m, name);
    for (size_t i = 0; !found && arch->wrapper && lks_wrapped_prefixes[i]; i++) {
        name_first_module(arch, lks_wrapped_prefixes[i], role, layer, name);
        found = matches(m, name);
    }
    for (size_t i = 0; !found && arch->other_rules && arch->other_rules[i]; i++) {
        lks_arch renamed = *arch;

        renamed.rules = arch->other_rules[i];
        name_first_module(&renamed, arch->prefix, role, layer, name);
        found = matches(m, name);
    }
    return found;
}

static lks_status assign_matches(lks_config *c, const matcher *m, const char *pattern, int index,
                                 lks_error *err)
{
    for (int layer = 0; layer < c->layers; layer++) {
        for (int slot = 0; slot < (layer ? LAYER_MATRICES : LKS_LINEAR_ROLES); slot++) {
            const lks_role role = linear_roles[slot];
            /* A tied head may yet be untied. */
            const bool exists = role == LKS_ROLE_HEAD || lks_has_role(c, role, layer);
            const int found = exists ? matches_module(m, c->arch, role, layer) : 0;

            if (found < 0)
                return lks_fail(err, LKS_EUNSUPPORTED, "\"%.200s\" takes over %d steps to match",
                                pattern, MAX_PATTERN_STEPS);
            if (found)
                c->quantization.scheme_of[layer][slot] = (uint8_t)index;
        }
    }
    return LKS_OK;
}

/* Some lists name each of tens of thousands. */
static bool names_later_expert(const char *pattern)
{
    static const char part[] = ".experts.";
    const char *number = strstr(pattern, part);

    return number && strncmp(pattern, "re:", 3) != 0 && strspn(number + strlen(part), "123456789");
}

lks_status lks_assign(lks_config *config, const char *pattern, int index, lks_error *err)
{
    matcher m = {0};

    if (names_later_expert(pattern))
        return LKS_OK;
    if (++config->quantization.n_patterns > MAX_PATTERNS)
        return lks_fail(err, LKS_EUNSUPPORTED, "more than %d modules are named", MAX_PATTERNS);
    LKS_TRY(make_matcher(pattern, &m, err));

    const lks_status rc = assign_matches(config, &m, pattern, index, err);
    pcre2_match_context_free(m.limits);
    pcre2_match_data_free(m.match);
    pcre2_code_free(m.code);
    json_decref(m.names);
    free(m.glob);
    return rc;
}

lks_status lks_assign_list(lks_config *config, const json_t *object, const char *key, int index,
                           lks_error *err)
{
    const json_t *list = lks_setting(object, key);

    if (list && !json_is_array(list))
        return lks_fail(err, LKS_EFORMAT, "%s must be a list of strings", key);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *pattern = json_string_value(json_array_get(list, i));

        if (!pattern)
            return lks_fail(err, LKS_EFORMAT, "%s must be a list of strings", key);
        if (lks_assign(config, pattern, index, err) != LKS_OK)
            return lks_error_wrap(err, "%s", key);
    }
    return LKS_OK;
}
