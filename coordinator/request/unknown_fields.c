/* The part of request.h that judges the fields which Lockstep does not read. */
#include <ctype.h>
#include <pthread.h>
#include <string.h>

#include "base/log.h"
#include "base/spelling.h"
#include "coordinator/request/request.h"

enum { MAX_LOGGED = 256 }; /* names that are remembered, so that each is logged once */

/* Fields that OpenAI or vLLM defines. They pass only with a value that asks for nothing; some have
 * two. */
static const struct {
    const char *name;
    const char *harmless; /* as compact JSON; NULL: any value */
} foreign[] = {
    /* Labels and hints, which change no answer. */
    {"metadata", NULL},
    {"model", NULL},
    {"prediction", NULL},
    {"prompt_cache_key", NULL},
    {"prompt_cache_options", NULL},
    {"prompt_cache_retention", NULL},
    {"request_id", NULL},
    {"return_token_ids", NULL},
    {"safety_identifier", NULL},
    {"service_tier", NULL},
    {"session_id", NULL},
    {"user", NULL},

    /* Read over HTTP, and nowhere else. */
    {"max_completion_tokens", "null"},
    {"return_prompt_text", "false"},
    {"return_tokens_as_token_ids", "false"},
    {"return_weight_versions", "false"},
    {"stream", "false"},
    {"stream_options", "{}"},
    {"top_logprobs", "0"},

    /* Other ways to decode. */
    {"best_of", "1"},
    {"early_stopping", "false"},
    {"length_penalty", "1"},
    {"logits_processors", "[]"},
    {"repetition_detection", "null"},
    {"spaces_between_special_tokens", "true"},
    {"suffix", "\"\""},
    {"use_beam_search", "false"},
    {"verbosity", "\"medium\""},
    {"vllm_xargs", "{}"},
    {"watermarking", "false"},

    /* Older ways to ask for structured output. */
    {"guided_choice", "null"},
    {"guided_decoding_backend", "null"},
    {"guided_grammar", "null"},
    {"guided_json", "null"},
    {"guided_regex", "null"},
    {"guided_whitespace_pattern", "null"},
    {"structural_tag", "null"},

    /* Older and built-in tools. */
    {"function_call", "\"auto\""},
    {"function_call", "\"none\""},
    {"functions", "[]"},
    {"web_search_options", "null"},

    /* Other inputs. */
    {"audio", "null"},
    {"chat_template", "null"},
    {"documents", "[]"},
    {"ec_transfer_params", "{}"},
    {"kv_transfer_params", "{}"},
    {"media_io_kwargs", "{}"},
    {"mm_payload", "\"tensors\""},
    {"mm_processor_kwargs", "{}"},
    {"prompt_embeds", "[]"},

    /* Other outputs. */
    {"modalities", "[\"text\"]"},
    {"moderation", "null"},
    {"return_mm_kwargs", "false"},
    {"return_token_offsets", "false"},
    {"store", "false"},
    {"stream_interval", "1"},
};

/* Names that people bring from elsewhere. */
static const struct {
    const char *theirs, *ours;
} hints[] = {
    {"max_new_tokens", "max_tokens"},
    {"max_completion_tokens", "max_tokens"},
    {"max_output_tokens", "max_tokens"},
    {"min_new_tokens", "min_tokens"},
    {"stop_sequences", "stop"},
    {"trace_decode_token_ids", "output_prefix"},
    {"routed_experts_start_len", "routed_experts_prompt_start"},
    {"temp", "temperature"},
    {"top_logprobs", "logprobs"},
    {"prompt_token_ids", "prompt"},
    {"text", "prompt"},
    {"input", "prompt"},
    {"custom_id", "id"},
    {"request_id", "id"},
};

/* Other APIs' names for a system prompt, which must not be lost. */
static const char *const system_prompts[] = {"system", "system_prompt", "instructions", NULL};

bool lks_is_listed(const char *name, const char *const *names)
{
    for (; *names; names++)
        if (strcmp(*names, name) == 0)
            return true;
    return false;
}

/* So that maxTokens and max-tokens are spelt as max_tokens is. */
static void fold(const char *name, char folded[LKS_MAX_SPELLING + 1])
{
    size_t length = 0;

    for (; *name && length < LKS_MAX_SPELLING; name++)
        if (*name != '_' && *name != '-' && *name != ' ')
            folded[length++] = (char)tolower((unsigned char)*name);
    folded[length] = '\0';
}

/* The known name that a field is closest to, of those that it may be a slip for. */
typedef struct {
    char typed[LKS_MAX_SPELLING + 1];
    const char *meant; /* or NULL */
    size_t distance;
} near_miss;

static void consider(near_miss *miss, const char *known)
{
    char folded[LKS_MAX_SPELLING + 1];

    fold(known, folded);

    const size_t length = strlen(folded), slips = length >= 10 ? 2 : length >= 4;

    if (strlen(miss->typed) > length + slips)
        return;

    const size_t distance = lks_edit_distance(miss->typed, folded);

    if (distance <= slips && (!miss->meant || distance < miss->distance)) {
        miss->meant = known;
        miss->distance = distance;
    }
}

static void log_once(const char *name)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static char logged[MAX_LOGGED][LKS_MAX_SPELLING + 1];
    static size_t n_logged;
    size_t at = 0;

    pthread_mutex_lock(&lock);
    while (at < n_logged && strncmp(logged[at], name, LKS_MAX_SPELLING) != 0)
        at++;
    if (at == n_logged && at < MAX_LOGGED) {
        memcpy(logged[n_logged++], name, strnlen(name, LKS_MAX_SPELLING));
        lks_warn("ignoring the unknown field '%s' in requests%s", logged[at],
                 n_logged == MAX_LOGGED ? "; no more such fields will be logged" : "");
    }
    pthread_mutex_unlock(&lock);
}

static lks_status refuse_or_ignore(const char *name, const char *meant, int *n_ignored,
                                   lks_error *err)
{
    if (meant)
        return lks_fail(err, LKS_EINVAL, "unknown field '%.80s': did you mean %s?", name, meant);
    if (++*n_ignored > LKS_MAX_UNKNOWN_FIELDS)
        return lks_fail(err, LKS_EINVAL, "there are more unknown fields than the limit of %d",
                        LKS_MAX_UNKNOWN_FIELDS);
    log_once(name);
    return LKS_OK;
}

static near_miss nearest_of(const char *name, const char *const *known)
{
    near_miss miss = {0};

    fold(name, miss.typed);
    for (; *known; known++)
        consider(&miss, *known);
    return miss;
}

lks_status lks_check_members(json_t *object, const char *const *known, lks_error *err)
{
    const char *name;
    json_t *value;
    int n_ignored = 0;

    json_object_foreach (object, name, value) {
        if (lks_is_given(value) && !lks_is_listed(name, known))
            LKS_TRY(refuse_or_ignore(name, nearest_of(name, known).meant, &n_ignored, err));
    }
    return LKS_OK;
}

/* A hint counts where its field can be used and is missing. Beside a prompt, "text" is only data.
 */
static const char *find_hint(const json_t *object, const char *name, const char *const *fields,
                             const char *const *others)
{
    for (size_t i = 0; i < LKS_COUNT(hints); i++) {
        const char *ours = hints[i].ours;
        const bool has_it =
            lks_is_given(json_object_get(object, ours)) ||
            (strcmp(ours, "prompt") == 0 && lks_is_given(json_object_get(object, "messages")));

        if (strcmp(hints[i].theirs, name) == 0 && !has_it &&
            (lks_is_listed(ours, fields) || lks_is_listed(ours, others)))
            return ours;
    }
    return NULL;
}

static bool is_harmless(const json_t *value, const char *harmless)
{
    json_t *wanted = json_loads(harmless, JSON_DECODE_ANY, NULL);
    const bool same = json_is_number(wanted) && json_is_number(value)
                          ? json_number_value(wanted) == json_number_value(value)
                          : json_equal(wanted, value);

    json_decref(wanted);
    return same;
}

lks_status lks_request_check_unread(const json_t *object, const char *name,
                                    const char *const *fields, const char *const *others,
                                    int *n_ignored, lks_error *err)
{
    const char *hint = find_hint(object, name, fields, others);
    bool defined = false;

    if (hint)
        return lks_fail(err, LKS_EINVAL, "unknown field '%s': use %s", name, hint);
    if (lks_is_listed(name, system_prompts) && !is_harmless(json_object_get(object, name), "\"\""))
        return lks_fail(err, LKS_EINVAL,
                        "unknown field '%s': put its text in a system message, or in the prompt",
                        name);
    /* An argument of the SDKs, which send its members and not its name. */
    if (strcmp(name, "extra_body") == 0 && !is_harmless(json_object_get(object, name), "{}"))
        return lks_fail(err, LKS_EINVAL,
                        "unknown field 'extra_body': put its members beside the other fields");
    for (size_t i = 0; i < LKS_COUNT(foreign); i++) {
        if (strcmp(foreign[i].name, name) != 0)
            continue;
        if (!foreign[i].harmless || is_harmless(json_object_get(object, name), foreign[i].harmless))
            return LKS_OK;
        defined = true;
    }
    if (defined)
        return lks_fail(err, LKS_EUNSUPPORTED, "%s is not supported here: leave it out", name);

    near_miss miss = nearest_of(name, others);

    for (size_t i = 0; fields[i]; i++)
        consider(&miss, fields[i]);
    for (size_t i = 0; i < LKS_COUNT(foreign); i++)
        consider(&miss, foreign[i].name);
    return refuse_or_ignore(name, miss.meant, n_ignored, err);
}
