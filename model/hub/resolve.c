/* Decides which of a model's files are needed, and whether the cache or the hub provides them. */
#include "model/hub.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "base/log.h"
#include "model/config.h"
#include "model/hub/cache.h"
#include "model/quant/choice.h"
#include "model/quant/methods.h"
#include "model/safetensors.h"

enum { MAX_NAME_PART = 96, MAX_REVISION = 255 };

static const int64_t max_file_bytes = (int64_t)1 << 50;

typedef struct {
    const char *name, *revision;
    const lks_hub_options *options;
    lks_hub_environment env;
    lks_cache cache;
    lks_hub_client *http;             /* NULL while the cache alone is asked */
    LKS_VEC(lks_remote_file) pending; /* on the hub, and not yet in the snapshot */
    bool unsure; /* the cache neither has some optional file, nor knows that the hub lacks it */
} repository;

/* The hub's rule: [OWNER/]NAME, each of letters, digits and -_. with no - or . at either end. */
static bool is_repository_name(const char *name)
{
    int parts = 0;

    if (strstr(name, "--") || strstr(name, ".."))
        return false;
    for (const char *part = name; ++parts <= 2; part++) {
        size_t n = 0;

        while (isalnum((unsigned char)part[n]) || (part[n] && strchr("-_.", part[n])))
            n++;
        if (n == 0 || n > MAX_NAME_PART || strchr("-.", part[0]) || strchr("-.", part[n - 1]))
            return false;
        part += n;
        if (*part != '/')
            return *part == '\0';
    }
    return false;
}

static bool has_code(const lks_http_reply *reply, const char *code)
{
    return strcmp(reply->error_code, code) == 0;
}

static lks_status explain_refusal(const repository *r, const lks_http_reply *reply,
                                  const char *file, lks_error *err)
{
    const char *site = lks_http_site(r->http);
    const char *token = r->env.token ? "check that your token (HF_TOKEN or the saved login) is "
                                       "valid and may read it"
                                     : "set HF_TOKEN or run `hf auth login`";

    if (has_code(reply, "GatedRepo"))
        return lks_fail(err, LKS_EDENIED, "%s is gated: accept its licence at %s/%s, then %s",
                        r->name, site, r->name, token);
    if (has_code(reply, "RevisionNotFound"))
        return lks_fail(err, LKS_EINVAL, "%s has no revision \"%s\" on %s", r->name, r->revision,
                        site);
    if (has_code(reply, "EntryNotFound"))
        return lks_fail(err, LKS_ENOTFOUND, "%s has no %s", r->name, file);
    if (reply->status == 401 || reply->status == 403 || reply->status == 404)
        return lks_fail(err, LKS_ENOTFOUND,
                        "%s is not a folder here, and %s does not offer such a model (HTTP %ld for "
                        "%s); check the name, or if the model is private, %s",
                        r->name, site, reply->status, file, token);
    return lks_fail(err, LKS_EIO, "%s answered with HTTP status %ld for %s of %s", site,
                    reply->status, file, r->name);
}

static lks_status ask_hub(const repository *r, const char *revision, const char *file, bool patient,
                          lks_http_reply *reply, lks_error *err)
{
    char *url = lks_http_file_url(r->http, r->name, revision, file);
    const lks_status rc = lks_http_head(r->http, url, patient, reply, err);

    free(url);
    return rc == LKS_OK ? rc : lks_error_wrap(err, "cannot look up %s", r->name);
}

/* Finds whether the commit has the file. If the snapshot lacks it, it becomes pending. */
static lks_status want(repository *r, const char *name, bool *exists, lks_error *err)
{
    lks_http_reply reply;

    *exists = lks_cache_has(&r->cache, name);
    if (*exists || lks_cache_knows_absent(&r->cache, name))
        return LKS_OK;
    if (!r->http) {
        r->unsure = true;
        return LKS_OK;
    }
    LKS_TRY(ask_hub(r, r->cache.commit, name, true, &reply, err));
    if (reply.status == 404) {
        if (has_code(&reply, "EntryNotFound")) /* A mirror's bare 404 may not last. */
            lks_cache_note_absent(&r->cache, name);
        return LKS_OK;
    }
    if (reply.status != 200)
        return explain_refusal(r, &reply, name, err);
    if (reply.size < 0 || reply.size > max_file_bytes ||
        !(lks_is_hex(reply.etag, LKS_SHA1_DIGITS) || lks_is_hex(reply.etag, LKS_SHA256_DIGITS)))
        return lks_fail(err, LKS_EFORMAT, "%s gave no usable size and checksum for %s of %s",
                        lks_http_site(r->http), name, r->name);

    lks_remote_file file = {.name = name, .size = reply.size};
    memcpy(file.etag, reply.etag, sizeof file.etag);
    LKS_PUSH(&r->pending, file);
    *exists = true;
    return LKS_OK;
}

static lks_status lacks(const repository *r, const char *name, const char *remedy, lks_error *err)
{
    if (!r->http)
        return lks_fail(err, LKS_ENOTFOUND, "the cache in %s lacks %s of %s", r->env.cache, name,
                        r->name);
    return lks_fail(err, LKS_ENOTFOUND, "%s has no %s%s", r->name, name, remedy);
}

static lks_status need(repository *r, const char *name, const char *remedy, lks_error *err)
{
    bool exists;

    LKS_TRY(want(r, name, &exists, err));
    return exists ? LKS_OK : lacks(r, name, remedy, err);
}

static lks_status fetch_one(const repository *r, size_t i, lks_error *err)
{
    const lks_remote_file *file = &r->pending.items[i];
    char *url = lks_http_file_url(r->http, r->name, r->cache.commit, file->name);
    const lks_status rc = lks_cache_fetch(&r->cache, file, r->http, url, err);

    free(url);
    return rc == LKS_OK ? rc : lks_error_wrap(err, "cannot download %s of %s", file->name, r->name);
}

static lks_status fetch_pending(repository *r, const char *what, lks_error *err)
{
    uint64_t bytes = 0;

    for (size_t i = 0; i < r->pending.count; i++)
        bytes += (uint64_t)lks_cache_missing_bytes(&r->cache, &r->pending.items[i]);
    if (bytes > 0) {
        LKS_TRY(lks_cache_check_space(&r->cache, bytes, err));
        if (what)
            lks_info("downloading %s of %s (%.0f MB) to %s", what, r->name, 1e-6 * (double)bytes,
                     r->env.cache);
    }
    for (size_t i = 0; i < r->pending.count; i++)
        LKS_TRY(fetch_one(r, i, err));
    r->pending.count = 0;
    return LKS_OK;
}

/* In each group the required file comes last, so that with it the cache has the others too. */
static lks_status gather_configs(repository *r, lks_error *err)
{
    lks_config config;
    bool exists;

    LKS_TRY(want(r, "generation_config.json", &exists, err));
    if (r->options->refuse_adapter)
        LKS_TRY(want(r, LKS_ADAPTER_FILE, &exists, err));
    LKS_TRY(want(r, LKS_MODELOPT_FILE, &exists, err));
    LKS_TRY(need(r, "config.json", "", err));
    LKS_TRY(fetch_pending(r, NULL, err));
    if (!r->http)
        return LKS_OK;
    /* A model that cannot run is refused before its weights are downloaded. */
    if (r->options->refuse_adapter)
        LKS_TRY(lks_refuse_adapter(r->cache.snapshot, err));
    LKS_TRY(lks_config_load_with(r->cache.snapshot, r->options->overrides, &config, err));
    return lks_quantization_choose(&config, r->options->quantization, err);
}

static lks_status gather_tokenizer(repository *r, lks_error *err)
{
    /* config.json says which special tokens go with a tokenizer that names no class. */
    static const char *const tokenizer[] = {"config.json", "tokenizer_config.json",
                                            "special_tokens_map.json", "chat_template.jinja"};
    bool exists;

    for (size_t i = 0; i < LKS_COUNT(tokenizer); i++)
        LKS_TRY(want(r, tokenizer[i], &exists, err));
    /* Few models have this one, so a cache that knows nothing of it is still whole. */
    if (r->http)
        LKS_TRY(want(r, "chat_template.json", &exists, err));
    LKS_TRY(want(r, "tokenizer.json", &exists, err));
    if (!exists)
        LKS_TRY(want(r, "cl100k_base.tiktoken", &exists, err));
    if (!exists)
        return lacks(r, "tokenizer.json", "; --skip-tokenizer-init runs on token ids", err);
    return fetch_pending(r, NULL, err);
}

static lks_status gather_shards(repository *r, json_t *shards, lks_error *err)
{
    const char *name;
    json_t *tensors;

    json_object_foreach (shards, name, tensors)
        LKS_TRY(need(r, name, ", which " LKS_INDEX_FILE " names", err));
    return fetch_pending(r, "the weights", err);
}

static lks_status explain_no_weights(repository *r, lks_error *err)
{
    static const char *const pickles[] = {"pytorch_model.bin", "pytorch_model.bin.index.json"};
    bool exists;

    for (size_t i = 0; r->http && i < LKS_COUNT(pickles); i++) {
        LKS_TRY(want(r, pickles[i], &exists, err));
        if (exists)
            return lks_fail(err, LKS_EUNSUPPORTED, "%s " LKS_PICKLE_REMEDY, r->name);
    }
    return lacks(r, LKS_WEIGHTS_FILE, "; --load-format dummy runs without weights", err);
}

static lks_status gather_weights(repository *r, lks_error *err)
{
    json_t *shards;
    bool exists;

    LKS_TRY(want(r, LKS_WEIGHTS_FILE, &exists, err));
    if (exists)
        return fetch_pending(r, "the weights", err);
    LKS_TRY(want(r, LKS_INDEX_FILE, &exists, err));
    if (!exists)
        return explain_no_weights(r, err);
    LKS_TRY(fetch_pending(r, NULL, err));
    LKS_TRY(lks_index_read(r->cache.snapshot, &shards, err));

    const lks_status rc = gather_shards(r, shards, err);
    json_decref(shards);
    return rc;
}

/* Makes the revision's snapshot hold all that is needed. Without r->http it only checks. */
static lks_status gather(repository *r, const char *revision, lks_error *err)
{
    if (!lks_cache_choose(&r->cache, revision))
        return lks_fail(err, LKS_ENOTFOUND,
                        "%s is not a folder here, and the cache in %s lacks its revision %s",
                        r->name, r->env.cache, revision);
    if (r->options->only_tokenizer)
        return gather_tokenizer(r, err);
    LKS_TRY(gather_configs(r, err));
    if (!r->options->skip_tokenizer)
        LKS_TRY(gather_tokenizer(r, err));
    return r->options->skip_weights ? LKS_OK : gather_weights(r, err);
}

/* Pins the revision to one commit, so that a push during the download cannot mix two. */
static lks_status find_commit(const repository *r, bool patient, lks_http_reply *reply,
                              lks_error *err)
{
    const char *file = r->options->only_tokenizer ? "tokenizer_config.json" : "config.json";

    LKS_TRY(ask_hub(r, r->revision, file, patient, reply, err));
    if (reply->status != 200)
        return explain_refusal(r, reply, file, err);
    if (!lks_is_hex(reply->commit, LKS_SHA1_DIGITS))
        return lks_fail(err, LKS_EFORMAT,
                        "%s named no commit for %s, so it is not a Hugging Face hub; check "
                        "HF_ENDPOINT and any proxy",
                        lks_http_site(r->http), r->name);
    return LKS_OK;
}

static lks_status resolve_name(repository *r, lks_error *err)
{
    const bool cached = gather(r, r->revision, err) == LKS_OK;
    lks_http_reply reply;

    if (r->env.offline)
        return cached ? LKS_OK : lks_error_wrap(err, "HF_HUB_OFFLINE is set");
    /* Another program may have cached the commit without, say, its generation_config.json. */
    if (cached && !r->unsure && lks_is_hex(r->revision, LKS_SHA1_DIGITS))
        return LKS_OK;

    LKS_TRY(lks_http_open(&r->env, &r->http, err));
    const lks_status rc = find_commit(r, !cached, &reply, err);
    if (rc != LKS_OK && cached) {
        lks_warn("using the cached copy: %s", err->message);
        return LKS_OK;
    }
    LKS_TRY(rc);
    LKS_TRY(gather(r, reply.commit, err));
    /* Last, so that an interrupted update leaves the old snapshot in use. */
    return lks_cache_set_ref(&r->cache, r->revision, err);
}

static lks_status absolute(const char *path, char **dir, lks_error *err)
{
    *dir = realpath(path, NULL);
    return *dir ? LKS_OK : lks_fail(err, LKS_EIO, "cannot read %s: %s", path, strerror(errno));
}

lks_status lks_hub_resolve(const char *model, const lks_hub_options *options, char **dir,
                           lks_error *err)
{
    repository r = {.name = model, .revision = options->revision, .options = options};
    struct stat st;
    const int cause = stat(model, &st) == 0 ? 0 : errno;

    *dir = NULL;
    if (cause == 0 && S_ISDIR(st.st_mode))
        return absolute(model, dir, err);
    if (cause == 0)
        return lks_fail(err, LKS_EINVAL, "%s is a file; give the folder that holds %s", model,
                        options->only_tokenizer ? "it" : "config.json");
    if (!is_repository_name(model))
        return lks_fail(err, LKS_ENOTFOUND,
                        "\"%.300s\" is neither a folder (%s) nor a Hugging Face name such as "
                        "openai-community/gpt2",
                        model, strerror(cause));
    r.revision = r.revision ? r.revision : "main";
    if (strlen(r.revision) > MAX_REVISION || !lks_is_inner_path(r.revision))
        return lks_fail(err, LKS_EINVAL, "--revision \"%.300s\" is not a branch, tag or commit",
                        r.revision);

    lks_status rc = lks_hub_environment_read(options->cache_dir, &r.env, err);
    r.cache = lks_cache_open(r.env.cache, model);
    if (rc == LKS_OK)
        rc = resolve_name(&r, err);
    if (rc == LKS_OK)
        rc = absolute(r.cache.snapshot, dir, err);
    free(r.pending.items);
    lks_http_close(r.http);
    lks_cache_close(&r.cache);
    lks_hub_environment_free(&r.env);
    return rc;
}
