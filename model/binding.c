#include "model/binding.h"

#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "model/expert_tensors.h"
#include "model/quant/kv_cache.h"
#include "model/quant/kv_scales.h"
#include "model/quant/modules.h"
#include "model/shard.h"
#include "model/wrapper.h"

/* What binding roles to tensors needs. */
typedef struct {
    lks_checkpoint *checkpoint;
    const lks_config *config;
    const char *dir;
    const char *prefix; /* the architecture's, a wrapper's, or "" for a save without it */
    bool *used;         /* for each tensor of the set */
} binder;

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static bool has_layers_under(const lks_tensor_set *set, const lks_arch *arch, const char *prefix)
{
    for (size_t i = 0; i < set->tensors.count; i++) {
        const char *name = set->tensors.items[i].name;

        if (starts_with(name, prefix) && starts_with(name + strlen(prefix), arch->layer_prefix))
            return true;
    }
    return false;
}

static const char *find_prefix(const lks_tensor_set *set, const lks_arch *arch)
{
    for (const char *const *prefix = lks_wrapped_prefixes; *prefix; prefix++) {
        if (has_layers_under(set, arch, *prefix))
            return *prefix;
    }
    return has_layers_under(set, arch, "") ? "" : arch->prefix;
}

static bool can_be_quantised(lks_role role)
{
    return lks_is_linear(role) || lks_is_decoded(role);
}

/* The tensor of a role's weights in a module, or of their codes. */
static const lks_tensor *find_in(const binder *b, const char *module, lks_role role)
{
    char name[2 * LKS_MAX_TENSOR_NAME];

    if (can_be_quantised(role))
        return lks_module_weights(&b->checkpoint->set, module);
    snprintf(name, sizeof name, "%s%s", module,
             strrchr(lks_arch_rule(b->config->arch, role)->name, '.'));
    return lks_tensor_find(&b->checkpoint->set, name);
}

/* The same in the role's own module, whose name it sets. */
static const lks_tensor *look_up(const binder *b, lks_role role, int layer,
                                 char module[LKS_MAX_TENSOR_NAME])
{
    lks_module_name(b->config->arch, b->prefix, role, layer, module);
    return find_in(b, module, role);
}

/* A head may be named in another style than the layers. To miss it would leave it tied. */
static const lks_tensor *look_up_head(binder b, char module[LKS_MAX_TENSOR_NAME])
{
    const lks_tensor *head = look_up(&b, LKS_ROLE_HEAD, 0, module);
    char other[LKS_MAX_TENSOR_NAME];

    for (size_t i = 0; !head && lks_wrapped_prefixes[i]; i++) {
        b.prefix = lks_wrapped_prefixes[i];
        head = look_up(&b, LKS_ROLE_HEAD, 0, other);
    }
    return head;
}

static lks_status refuse_missing(const binder *b, const char *module, lks_role role, lks_error *err)
{
    const char *file = strcmp(b->dir, LKS_BARE_NAME) == 0          ? ""
                       : lks_file_exists(b->dir, LKS_WEIGHTS_FILE) ? "/" LKS_WEIGHTS_FILE
                                                                   : "/" LKS_INDEX_FILE;

    return lks_fail(err, LKS_EFORMAT, "%s%s lacks tensor %s%s, %s", b->dir, file, module,
                    strrchr(lks_arch_rule(b->config->arch, role)->name, '.'),
                    role == LKS_ROLE_HEAD ? "and config.json does not set tie_word_embeddings"
                                          : "which config.json calls for");
}

static lks_status find_tensor(const binder *b, lks_role role, int layer, const lks_tensor **out,
                              lks_error *err)
{
    char module[LKS_MAX_TENSOR_NAME], head[LKS_MAX_TENSOR_NAME];

    *out = role == LKS_ROLE_HEAD ? look_up_head(*b, module) : look_up(b, role, layer, module);
    /* Of two tensors that share memory, safetensors' own save_model may keep either name. */
    if (!*out && role == LKS_ROLE_EMBEDDING && (b->config->features & LKS_TIED_HEAD))
        *out = look_up_head(*b, head);
    return *out ? LKS_OK : refuse_missing(b, module, role, err);
}

/* The rows that the roles below `end` take in the tensor that holds `role`. */
static size_t stacked_rows(const lks_config *config, int layer, lks_role role, lks_role end)
{
    const char *name = lks_arch_rule(config->arch, role)->name;
    size_t rows = 0;

    for (lks_role other = 0; other < end; other++) {
        if (lks_has_role(config, other, layer) &&
            strcmp(lks_arch_rule(config->arch, other)->name, name) == 0)
            rows += (size_t)lks_axis_size(config, layer, lks_roles[other].rows);
    }
    return rows;
}

static size_t count_groups(const lks_mixer *mixer, lks_layout layout, size_t rows)
{
    switch (layout) {
    case LKS_BY_KV_HEAD:
        return (size_t)mixer->kv_heads;
    case LKS_BY_QUERY_HEAD:
        return (size_t)mixer->heads;
    case LKS_BY_KEY_HEAD:
        return (size_t)mixer->delta.key_heads;
    case LKS_BY_ROW:
        return rows;
    case LKS_STACKED:
    case LKS_TRANSPOSED:
        break;
    }
    return 1;
}

static void cut_into_cells(const lks_config *config, int layer, lks_axis columns,
                           lks_stored *stored)
{
    const lks_layer_shard whole = lks_shard_plan(config, 0, 1).types[config->layer[layer].type];
    const int one_cell[] = {0, stored->columns};
    const int *bounds = columns == LKS_AXIS_QUERY          ? whole.attention_bounds
                        : columns == LKS_AXIS_DELTA_VALUES ? whole.delta_bounds
                        : columns == LKS_AXIS_FFN          ? whole.ffn_bounds
                                                           : one_cell;

    stored->n_cells = bounds == one_cell ? 1 : LKS_LEAVES;
    for (int i = 0; i <= stored->n_cells; i++)
        stored->cell_bounds[i] = LKS_MIN(bounds[i], stored->columns);
}

/* `rows` are those of the whole tensor. */
static lks_status bind_dense(lks_role role, bool transposed, size_t rows, lks_stored *stored,
                             lks_error *err)
{
    const size_t columns = (size_t)stored->columns, size = lks_dtype_size(stored->dtype);
    const uint64_t shape[] = {transposed ? columns : rows, transposed ? rows : columns};

    stored->row_step = size * (transposed ? 1 : columns);
    stored->column_step = size * (transposed ? rows : 1);
    if (lks_roles[role].columns == LKS_AXIS_TAPS) /* A Conv1d with a group for each channel. */
        return lks_tensor_check_shape(stored->source, 3, (uint64_t[]){rows, 1, columns}, err);
    return lks_tensor_check_shape(stored->source, lks_roles[role].columns == LKS_AXIS_NONE ? 1 : 2,
                                  shape, err);
}

static lks_status bind_packed(const binder *b, lks_role role, int layer, size_t rows,
                              lks_stored *stored, lks_error *err)
{
    const lks_quantization *q = &b->config->quantization;
    const lks_tensor *t = stored->source;
    char name[LKS_MAX_TENSOR_NAME];
    const lks_module module = {.set = &b->checkpoint->set,
                               .used = b->used,
                               .name = name,
                               .rows = rows,
                               .columns = (uint64_t)stored->columns,
                               .expected = lks_configured_scheme(b->config, role, layer)};

    if (!can_be_quantised(role) || q->n_schemes == 0 || q->at_load)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "%s: tensor %s is %s, but %s; it must be BF16, F16 or F32", t->path,
                        t->name, t->dtype,
                        can_be_quantised(role) ? "config.json has no quantization_config for it"
                                               : "only matrices can be quantised");
    snprintf(name, sizeof name, "%.*s", (int)(strrchr(t->name, '.') - t->name), t->name);
    LKS_TRY(lks_packed_bind(q, &module, &stored->packed, err));
    /* Nothing says which way round the codes of a square one would lie. */
    if (lks_arch_rule(b->config->arch, role)->layout == LKS_TRANSPOSED &&
        !lks_packed_is_transposed(&stored->packed))
        return lks_fail(
            err, LKS_EUNSUPPORTED,
            "%s: tensor %s: the Conv1D modules of %s can be quantised with AWQ, GPTQ or "
            "--quantization fp8 only",
            t->path, t->name, b->config->architecture);
    stored->scheme = stored->packed.scheme;
    return LKS_OK;
}

/* Where a role lies in its tensor, whose rows are in groups. */
typedef struct {
    const lks_tensor *source;
    size_t rows, rows_before, groups; /* the second are those of the roles before it */
    bool transposed;
} place;

static lks_status find_role(const binder *b, lks_role role, int layer, place *out, lks_error *err)
{
    const lks_config *c = b->config;
    const lks_layout layout = lks_arch_rule(c->arch, role)->layout;
    const size_t own_rows = (size_t)lks_axis_size(c, layer, lks_roles[role].rows);

    *out = (place){.rows = stacked_rows(c, layer, role, LKS_ROLES),
                   .rows_before = stacked_rows(c, layer, role, role),
                   .groups = count_groups(&lks_type_of(c, layer)->mixer, layout, own_rows),
                   .transposed = layout == LKS_TRANSPOSED};
    return find_tensor(b, role, layer, &out->source, err);
}

/* An expert's rule gives the layout of gate and up, in case they are fused. */
static lks_status find_expert(const binder *b, lks_role role, int layer, int expert, place *out,
                              lks_error *err)
{
    const lks_config *c = b->config;
    const lks_expert_module found =
        lks_find_expert(&b->checkpoint->set, c, b->prefix, role, layer, expert);
    const size_t own_rows = (size_t)lks_axis_size(c, layer, lks_roles[role].rows);

    *out = (place){find_in(b, found.module, role), own_rows, 0, 1, found.transposed};
    if (found.fused) {
        out->rows = 2 * own_rows;
        if (role == LKS_ROLE_EXPERT_UP || role == LKS_ROLE_EXPERT_UP_BIAS)
            out->rows_before = own_rows;
        if (lks_arch_rule(c->arch, role)->layout == LKS_BY_ROW)
            out->groups = own_rows;
    }
    return out->source ? LKS_OK : refuse_missing(b, found.module, role, err);
}

static lks_status bind_tensor(const binder *b, lks_role role, int layer, int expert,
                              lks_stored *stored, lks_error *err)
{
    const lks_config *c = b->config;
    const int own_rows = lks_axis_size(c, layer, lks_roles[role].rows);
    place at;

    LKS_TRY(lks_roles[role].per_expert ? find_expert(b, role, layer, expert, &at, err)
                                       : find_role(b, role, layer, &at, err));
    *stored = (lks_stored){
        .source = at.source,
        .first_row = at.rows_before / at.groups,
        .group_rows = own_rows / at.groups,
        .group_step = at.rows / at.groups,
        .tensor = lks_expert_tensor(lks_tensor_number(role, layer), expert),
        .rows = own_rows,
        .columns = lks_axis_size(c, layer, lks_roles[role].columns),
    };
    if (c->quantization.at_load)
        stored->scheme = lks_configured_scheme(c, role, layer);
    /* To quantise a row takes all of it. */
    cut_into_cells(c, layer, stored->scheme.code ? LKS_AXIS_HIDDEN : lks_roles[role].columns,
                   stored);

    b->used[stored->source - b->checkpoint->set.tensors.items] = true;
    if (lks_tensor_dtype(stored->source, &stored->dtype))
        return bind_dense(role, at.transposed, at.rows, stored, err);
    return bind_packed(b, role, layer, at.rows, stored, err);
}

/* A layer's experts become one matrix on the device, so they must be stored alike. */
static lks_status bind_role(const binder *b, lks_role role, int layer, lks_error *err)
{
    const int count = lks_count_tensors(b->config, role, layer);
    lks_stored *first = lks_alloc((size_t)count, sizeof *first);

    b->checkpoint->stored[lks_tensor_number(role, layer)] = first;
    for (lks_stored *m = first; m < first + count; m++) {
        LKS_TRY(bind_tensor(b, role, layer, (int)(m - first), m, err));
        if (m->dtype != first->dtype || memcmp(&m->scheme, &first->scheme, sizeof m->scheme) != 0)
            return lks_fail(err, LKS_EUNSUPPORTED,
                            "%s: tensor %s is not stored as %s is; a layer's experts must all "
                            "have one type and one quantisation",
                            m->source->path, m->source->name, first->source->name);
    }
    return LKS_OK;
}

/* Such as lm_head.base_layer.weight, from a trainer's wrapper. */
static bool is_misnamed_head(const char *name)
{
    static const char head[] = "lm_head.";

    return starts_with(name, head) && strstr(name + strlen(head), ".weight");
}

/* A bias or a layer that nothing reads means that the config describes another model. Tensors
 * outside the layers, such as a value head, do not change the logits. */
static lks_status check_unused(const binder *b, const lks_tensor *t, lks_error *err)
{
    const lks_arch *arch = b->config->arch;
    char layers[LKS_MAX_TENSOR_NAME];

    if (b->config->features & LKS_TIED_HEAD && is_misnamed_head(t->name))
        return lks_fail(err, LKS_EFORMAT,
                        "%s: tensor %s would be ignored, as the head is tied to the embedding; "
                        "name it lm_head.weight, or remove it",
                        t->path, t->name);
    snprintf(layers, sizeof layers, "%s%s", b->prefix, arch->layer_prefix);
    if (!starts_with(t->name, layers) || lks_is_spare_tensor(&b->config->quantization, t))
        return LKS_OK;
    for (size_t i = 0; i < LKS_COUNT(arch->ignored) && arch->ignored[i]; i++) {
        const char *dot = strchr(t->name + strlen(layers), '.');

        if (dot && starts_with(dot + 1, arch->ignored[i]))
            return LKS_OK;
    }
    return lks_fail(err, LKS_EFORMAT,
                    "%s: tensor %s has no place in the model that config.json describes", t->path,
                    t->name);
}

static lks_status bind_kv_scales(const binder *b, lks_error *err)
{
    lks_checkpoint *c = b->checkpoint;

    for (int layer = 0; layer < b->config->layers; layer++) {
        const lks_stored *k = c->stored[lks_tensor_number(LKS_ROLE_K, layer)];

        if (k)
            LKS_TRY(lks_kv_scales_bind(&c->set, k->source,
                                       lks_type_of(b->config, layer)->mixer.kv_heads,
                                       c->kv_scales[layer], err));
    }
    return LKS_OK;
}

static lks_status bind_all(const binder *b, lks_error *err)
{
    const lks_tensor_set *set = &b->checkpoint->set;

    for (int layer = 0; layer < b->config->layers; layer++) {
        for (lks_role role = layer ? LKS_FIRST_LAYER_ROLE : 0; role < LKS_ROLES; role++) {
            if (lks_has_role(b->config, role, layer))
                LKS_TRY(bind_role(b, role, layer, err));
        }
    }
    for (size_t i = 0; i < set->tensors.count; i++) {
        if (!b->used[i])
            LKS_TRY(check_unused(b, &set->tensors.items[i], err));
    }
    return lks_takes_kv_scales(b->config) ? bind_kv_scales(b, err) : LKS_OK;
}

lks_status lks_bind_tensors(lks_checkpoint *c, const char *dir, const lks_config *config,
                            lks_error *err)
{
    const char *prefix = find_prefix(&c->set, config->arch);
    const lks_arch arch = lks_find_expert_names(&c->set, config->arch, prefix);
    lks_config named = *config;

    named.arch = &arch;
    c->n_numbers = lks_tensor_number(0, config->layers);
    c->stored = lks_alloc(c->n_numbers, sizeof(lks_stored *));
    LKS_TRY(lks_unstack_experts(&c->set, &named, prefix, err));

    const binder b = {c, &named, dir, prefix, lks_alloc(c->set.tensors.count, sizeof(bool))};
    const lks_status rc = bind_all(&b, err);

    free(b.used);
    return rc;
}

void lks_untie_trained_head(lks_checkpoint *c, const char *dir, lks_config *config)
{
    const binder b = {c, config, dir, find_prefix(&c->set, config->arch), NULL};
    const lks_tensor *head, *embedding;
    lks_error absent;

    if (find_tensor(&b, LKS_ROLE_HEAD, 0, &head, &absent) != LKS_OK ||
        find_tensor(&b, LKS_ROLE_EMBEDDING, 0, &embedding, &absent) != LKS_OK || head == embedding)
        return;
    if (strcmp(head->dtype, embedding->dtype) != 0 || head->bytes != embedding->bytes ||
        memcmp(head->data, embedding->data, head->bytes) != 0) {
        config->features &= ~LKS_TIED_HEAD;
        lks_info("%s: using the stored %s, which differs from the embedding, in spite of "
                 "tie_word_embeddings",
                 dir, head->name);
    }
}
