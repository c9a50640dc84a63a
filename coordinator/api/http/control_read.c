#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <openssl/evp.h>
#include <strings.h>

#include "coordinator/api/http/body.h"
#include "coordinator/api/http/control.h"

enum { MAX_GROUP = 1 << 16, NCCL_ID_BYTES = 128, MAX_IDS = 1 << 16 };

static void free_call(void *state)
{
    lks_control_call *call = state;

    if (call->operation)
        lks_control_abandon(call->control, call->operation);
    lks_control_request_free(&call->request);
    json_decref(call->ids);
    free(call);
}

lks_control_call *lks_control_call_attach(lks_exchange *x, lks_operation_kind kind)
{
    lks_control_call *call = lks_alloc(1, sizeof *call);

    call->request.kind = kind;
    x->state = call;
    x->free_state = free_call;
    return call;
}

/* Queries. */

/* `words` ends with NULL. */
static lks_status read_word(const struct evkeyval *pair, const char *const *words, int *index,
                            const char *wanted, lks_error *err)
{
    for (*index = 0; words[*index]; ++*index)
        if (strcasecmp(pair->value, words[*index]) == 0)
            return LKS_OK;
    return lks_fail_field(err, pair->key, LKS_EINVAL, "%s must be %s, not '%.40s'", pair->key,
                          wanted, pair->value);
}

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

typedef struct {
    bool tagged;
    bool waits; /* older vLLM's way to ask for the mode wait, which overrides any other */
} query_state;

static lks_status read_switch(const struct evkeyval *pair, bool *out, lks_error *err)
{
    int index;

    LKS_TRY(read_word(pair, WORDS("false", "true", "0", "1"), &index, "true or false", err));
    *out = index % 2;
    return LKS_OK;
}

static lks_status read_parameter(const struct evkeyval *pair, lks_control_request *r,
                                 query_state *seen, lks_error *err)
{
    const bool pauses = r->kind == LKS_PAUSE, sleeps = r->kind == LKS_SLEEP;
    int index;

    if ((pauses || sleeps) && strcmp(pair->key, "mode") == 0) {
        LKS_TRY(
            read_word(pair, WORDS("abort", "wait", "keep"), &index, "abort, wait or keep", err));
        r->mode = (lks_pause_mode)index;
    } else if (pauses && strcmp(pair->key, "clear_cache") == 0) {
        LKS_TRY(read_switch(pair, &r->clear_cache, err));
    } else if (pauses && strcmp(pair->key, "wait_for_inflight_requests") == 0) {
        LKS_TRY(read_switch(pair, &seen->waits, err));
    } else if (sleeps && strcmp(pair->key, "level") == 0) {
        LKS_TRY(read_word(pair, WORDS("0", "1", "2"), &r->level, "0, 1 or 2", err));
    } else if (r->kind == LKS_WAKE && strcmp(pair->key, "tags") == 0) {
        static const unsigned memories[] = {LKS_WEIGHT_MEMORY, LKS_CACHE_MEMORY, 0};

        LKS_TRY(read_word(pair, WORDS("weights", "kv_cache", "scheduling"), &index,
                          "weights, kv_cache or scheduling", err));
        r->memory = (seen->tagged ? r->memory : 0) | memories[index];
        seen->tagged = true;
    } else if (strcmp(pair->key, "reset_connector") != 0) {
        return lks_fail(err, LKS_EINVAL, "this route has no parameter '%.40s'", pair->key);
    }
    return LKS_OK;
}

lks_status lks_control_read_query(const char *query, lks_control_request *r, lks_error *err)
{
    struct evkeyvalq pairs;
    lks_status rc = LKS_OK;
    query_state seen = {0};

    r->clear_cache = r->kind == LKS_PAUSE;
    r->level = r->kind == LKS_SLEEP;
    r->memory = LKS_ALL_MEMORY;
    if (evhttp_parse_query_str(query, &pairs) != 0)
        return lks_fail(err, LKS_EINVAL, "the query must be NAME=VALUE pairs, joined by &");
    for (const struct evkeyval *p = TAILQ_FIRST(&pairs); p && rc == LKS_OK; p = TAILQ_NEXT(p, next))
        rc = read_parameter(p, r, &seen, err);
    evhttp_clear_headers(&pairs);
    if (seen.waits)
        r->mode = LKS_WAIT;
    return rc;
}

/* Bodies. */

static lks_status refuse_absence(const char *name, lks_error *err)
{
    return lks_fail_field(err, name, LKS_EINVAL, "%s is missing", name);
}

static lks_status read_text(const json_t *object, const char *name, lks_text *out, lks_error *err)
{
    const json_t *value = json_object_get(object, name);

    *out = (lks_text){json_string_value(value), json_string_length(value)};
    return out->data || !lks_is_given(value) ? LKS_OK
                                             : lks_body_wrong_value(name, "a string", value, err);
}

/* Leaves *out as it is if the member is absent, unless that is outside the range. */
static lks_status read_number(const json_t *object, const char *name, int64_t low, int64_t high,
                              int64_t *out, lks_error *err)
{
    const json_t *value = json_object_get(object, name);
    char wanted[64];

    if (!lks_is_given(value))
        return *out >= low ? LKS_OK : refuse_absence(name, err);
    snprintf(wanted, sizeof wanted, "a whole number from %jd to %jd", (intmax_t)low,
             (intmax_t)high);
    return lks_as_integer(value, low, high, out) ? LKS_OK
                                                 : lks_body_wrong_value(name, wanted, value, err);
}

static lks_status read_object(json_t *body, const char *name, const char *const *known,
                              json_t **out, lks_error *err)
{
    *out = json_object_get(body, name);
    if (!lks_is_given(*out))
        return refuse_absence(name, err);
    if (!json_is_object(*out))
        return lks_body_wrong_value(name, "an object", *out, err);
    return lks_check_members(*out, known, err);
}

static lks_status read_version(const json_t *body, const char *name, lks_control_request *r,
                               lks_error *err)
{
    lks_text version;

    LKS_TRY(read_text(body, name, &version, err));
    return version.data ? lks_control_set_version(r, version.data, version.size, err) : LKS_OK;
}

lks_status lks_route_read_abort(lks_exchange *x, json_t *body, lks_error *err)
{
    json_t *ids = json_object_get(body, "request_ids");
    bool good = !lks_is_given(ids) || (json_is_array(ids) && json_array_size(ids) <= MAX_IDS);

    for (size_t i = 0; i < json_array_size(ids); i++)
        good &= json_is_string(json_array_get(ids, i));
    if (!good)
        return lks_body_wrong_value("request_ids", "a list of up to 65,536 strings", ids, err);
    lks_control_call_attach(x, LKS_PAUSE)->ids = json_incref(ids);
    return lks_check_members(body, WORDS("request_ids"), err);
}

lks_status lks_route_read_folder(lks_exchange *x, json_t *body, lks_error *err)
{
    lks_control_request *r = &lks_control_call_attach(x, LKS_UPDATE_FROM_DISK)->request;
    lks_text dir;

    /* The last three are SGLang's, and change nothing: the cache is always flushed. */
    LKS_TRY(lks_check_members(body,
                              WORDS("model_path", "weight_version", "abort_all_requests",
                                    "flush_cache", "load_format", "torch_empty_cache"),
                              err));
    LKS_TRY(read_text(body, "model_path", &dir, err));
    if (!dir.data)
        return refuse_absence("model_path", err);
    LKS_TRY(lks_control_set_dir(r, dir.data, dir.size, err));
    LKS_TRY(lks_body_boolean(body, "abort_all_requests", &r->abort_all, err));
    return read_version(body, "weight_version", r, err);
}

lks_status lks_route_read_version(lks_exchange *x, json_t *body, lks_error *err)
{
    lks_control_request *r = &lks_control_call_attach(x, LKS_SET_VERSION)->request;

    LKS_TRY(read_version(body, "new_version", r, err));
    return r->version ? LKS_OK : refuse_absence("new_version", err);
}

lks_status lks_route_read_finish(lks_exchange *x, json_t *body, lks_error *err)
{
    LKS_TRY(lks_check_members(body, WORDS("weight_version"), err));
    return read_version(body, "weight_version",
                        &lks_control_call_attach(x, LKS_FINISH_UPDATE)->request, err);
}

static lks_status read_packing(const json_t *info, lks_packing *packing, lks_error *err)
{
    int64_t bytes = LKS_PACKED_BYTES;
    bool packed = false;

    LKS_TRY(lks_body_boolean(info, "packed", &packed, err));
    LKS_TRY(read_number(info, "packed_buffer_size_bytes", 16, INT64_C(1) << 40, &bytes, err));
    *packing = (lks_packing){packed ? LKS_PACKED_WHOLE : LKS_UNPACKED, (uint64_t)bytes};
    return LKS_OK;
}

static lks_status decode_id(lks_text text, lks_buf *id, lks_error *err)
{
    unsigned char bytes[NCCL_ID_BYTES + 1]; /* The padding comes out as a byte. */

    if (text.size != sizeof bytes / 3 * 4 || text.data[text.size - 1] != '=' ||
        EVP_DecodeBlock(bytes, (const unsigned char *)text.data, (int)text.size) != sizeof bytes)
        return lks_fail_field(err, "nccl_unique_id_b64", LKS_EINVAL,
                              "nccl_unique_id_b64 must be %d bytes in standard base64",
                              NCCL_ID_BYTES);
    lks_buf_add(id, bytes, NCCL_ID_BYTES);
    return LKS_OK;
}

static lks_status read_rendezvous(const json_t *info, lks_control_request *r, lks_error *err)
{
    lks_text host, id;
    int64_t port = 0;

    LKS_TRY(read_text(info, "master_address", &host, err));
    LKS_TRY(read_text(info, "nccl_unique_id_b64", &id, err));
    if ((host.size > 0) == (id.size > 0))
        return lks_fail(err, LKS_EINVAL,
                        "give either master_address and master_port, or nccl_unique_id_b64");
    if (id.size > 0)
        return decode_id(id, &r->id, err);
    if (host.size > 255 || strlen(host.data) != host.size)
        return lks_fail_field(err, "master_address", LKS_EINVAL,
                              "master_address must be a host's name or address");
    LKS_TRY(read_number(info, "master_port", 1, 65535, &port, err));
    r->host = lks_strdup(host.data);
    r->port = (int)port;
    return LKS_OK;
}

lks_status lks_route_read_group(lks_exchange *x, json_t *body, lks_error *err)
{
    lks_control_request *r = &lks_control_call_attach(x, LKS_JOIN_TRAINER)->request;
    const char *packing = x->server->options->weight_packing;
    const int own = x->server->runtime->n_ranks;
    int64_t first = 0, ranks = 0;
    json_t *info;

    /* The last three only tune vLLM's receiving end. */
    LKS_TRY(read_object(body, "init_info",
                        WORDS("master_address", "master_port", "nccl_unique_id_b64", "rank_offset",
                              "world_size", "packed", "packed_buffer_size_bytes",
                              "packed_num_buffers", "use_load_plan", "metadata"),
                        &info, err));
    LKS_TRY(read_number(info, "rank_offset", 1, MAX_GROUP, &first, err));
    LKS_TRY(read_number(info, "world_size", 2, MAX_GROUP, &ranks, err));
    if (first + own > ranks)
        return lks_fail_field(err, "world_size", LKS_EINVAL,
                              "world_size must be at least %d: rank_offset, and this server's %d",
                              (int)first + own, own);
    r->first_rank = (int)first;
    r->ranks = (int)ranks;
    LKS_TRY(read_packing(info, &r->packing, err));
    if (r->packing.kind != LKS_UNPACKED && strcmp(packing, "whole") != 0)
        r->packing.kind = strcmp(packing, "split") == 0 ? LKS_PACKED_SPLIT : LKS_PACKED_EITHER;
    return read_rendezvous(info, r, err);
}

/* Only releases of vLLM that pack whole tensors say so with each transfer. */
lks_status lks_route_read_tensors(lks_exchange *x, json_t *body, lks_error *err)
{
    lks_control_request *r = &lks_control_call_attach(x, LKS_RECEIVE_WEIGHTS)->request;
    int64_t root = 0;
    json_t *info;

    LKS_TRY(read_object(body, "update_info",
                        WORDS("names", "dtype_names", "shapes", "src", "packed",
                              "packed_buffer_size_bytes", "packed_num_buffers"),
                        &info, err));
    LKS_TRY(read_number(info, "src", 0, MAX_GROUP, &root, err));
    r->root = (int)root;
    LKS_TRY(read_packing(info, &r->packing, err));
    LKS_TRY_FIELD(err, "update_info", lks_tensor_list_read(info, &r->tensors, err));
    return LKS_OK;
}
