#include "text/chat.h"

#include <unistd.h>
#include <xxhash.h>

#include "base/mem.h"
#include "text/files.h"
#include "text/jinja/jinja.h"

/* What transformers appends to a message, to find the message's end in the rendered text. */
#define END_MARK "CONTINUE_FINAL_MESSAGE_TAG"

extern const unsigned char lks_harmony_template[]; /* harmony.jinja */
extern const size_t lks_harmony_template_size;

struct lks_chat {
    lks_buf source;
    lks_template *template;
    json_t *variables; /* those that a request may override; never changed after loading */
    json_t *defaults;  /* the ones among them that lks_chat_set_defaults gave, or NULL */
};

static lks_status read_override(const char *override, lks_buf *source, lks_error *err)
{
    if (access(override, F_OK) != 0 && strpbrk(override, "{}\n")) {
        lks_buf_puts(source, override);
        return LKS_OK;
    }
    if (lks_text_read_file(override, source, err) == LKS_OK)
        return LKS_OK;
    err->status = LKS_EINVAL; /* LKS_ENOTFOUND would say that the model merely has no template. */
    return lks_error_wrap(err, "--chat-template");
}

/* Where a multimodal checkpoint's processor used to keep it. */
static lks_status read_processors(const char *folder, lks_buf *source, lks_error *err)
{
    json_t *file;

    LKS_TRY(lks_text_read_json(folder, "chat_template.json", &file, err));

    const lks_text text = lks_field_text(json_object_get(file, "chat_template"));

    if (text.data)
        lks_buf_add(source, text.data, text.size);
    json_decref(file);
    return text.data ? LKS_OK : LKS_ENOTFOUND;
}

static lks_status read_source(const char *folder, const char *name, const json_t *settings,
                              lks_buf *source, lks_error *err)
{
    const bool usual = strcmp(name, "default") == 0;
    char *path = usual ? lks_format("%s/chat_template.jinja", folder)
                       : lks_format("%s/additional_chat_templates/%s.jinja", folder, name);
    lks_status rc = lks_text_read_file(path, source, err);
    const json_t *entry = json_object_get(settings, "chat_template");
    lks_text text = lks_field_text(usual ? entry : NULL);

    free(path);
    if (rc != LKS_ENOTFOUND)
        return rc;
    for (size_t i = 0; i < json_array_size(entry); i++)
        if (lks_field_is(json_array_get(entry, i), "name", name))
            text = lks_field_text(json_object_get(json_array_get(entry, i), "template"));
    if (!text.data && usual && (rc = read_processors(folder, source, err)) != LKS_ENOTFOUND)
        return rc;
    if (!text.data)
        return lks_fail(err, LKS_ENOTFOUND,
                        "the model has no chat template%s; give one with --chat-template",
                        json_is_array(entry) ? " named \"default\"" : "");
    lks_buf_add(source, text.data, text.size);
    return LKS_OK;
}

static bool has_text(const lks_buf *source, const char *text)
{
    return lks_text_find(lks_buf_text(source), 0, lks_text_of(text)) < source->size;
}

static void replace_gpt_oss_template(lks_buf *source)
{
    if (!has_text(source, "<|start|>system<|message|>") || !has_text(source, "# Valid channels"))
        return;
    lks_buf_truncate(source, 0);
    lks_buf_add(source, lks_harmony_template, lks_harmony_template_size);
}

static void set_token(json_t *variables, const char *key, const json_t *token)
{
    const lks_text text = lks_field_token(token);

    if (text.data)
        json_object_set_new(variables, key, json_stringn(text.data, text.size));
}

static json_t *default_variables(const json_t *settings)
{
    json_t *variables = json_pack("{snsn}", "tools", "documents");
    json_t *extra = json_object_get(settings, "extra_special_tokens");

    for (const char *const *key = lks_special_token_keys; *key; key++)
        set_token(variables, *key, json_object_get(settings, *key));
    for (void *it = json_object_iter(extra); it; it = json_object_iter_next(extra, it))
        set_token(variables, json_object_iter_key(it), json_object_iter_value(it));
    return variables;
}

/* A tokenizer_config.json would compile, and put its braces and quotes into every prompt. */
static lks_status compile(lks_chat *chat, lks_error *err)
{
    const lks_text source = lks_buf_text(&chat->source);
    json_t *json = json_loadb(source.data, source.size, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    const bool wrapped = json_is_string(json) || json_object_get(json, "chat_template");

    json_decref(json);
    if (wrapped)
        return lks_fail(err, LKS_EFORMAT, "it is JSON: give the template alone, without quotes");
    return lks_template_compile(source, &chat->template, err);
}

static lks_status load(const char *folder, const char *name, const char *override, lks_chat **out,
                       lks_error *err)
{
    json_t *settings;

    *out = NULL;
    LKS_TRY(lks_text_read_settings(folder, &settings, err));

    lks_chat *chat = lks_alloc(1, sizeof *chat);
    lks_status rc = override ? read_override(override, &chat->source, err)
                             : read_source(folder, name, settings, &chat->source, err);

    if (!override)
        replace_gpt_oss_template(&chat->source);
    chat->variables = default_variables(settings);
    json_decref(settings);
    if (rc == LKS_OK && compile(chat, err) != LKS_OK)
        rc = lks_error_wrap(err, "chat template");
    if (rc == LKS_OK)
        *out = chat;
    else
        lks_chat_destroy(chat);
    return rc;
}

lks_status lks_chat_load(const char *folder, const char *override, lks_chat **out, lks_error *err)
{
    return load(folder, "default", override, out, err);
}

lks_status lks_chat_load_for_tools(const char *folder, lks_chat **out, lks_error *err)
{
    return load(folder, "tool_use", NULL, out, err);
}

void lks_chat_destroy(lks_chat *chat)
{
    if (!chat)
        return;
    lks_buf_free(&chat->source);
    lks_template_destroy(chat->template);
    json_decref(chat->variables);
    json_decref(chat->defaults);
    free(chat);
}

uint64_t lks_chat_identity(const lks_chat *chat)
{
    uint64_t hash = XXH3_64bits(chat->source.data, chat->source.size);

    /* A sum, as a template cannot see the order of its variables. */
    for (void *it = json_object_iter(chat->variables); it;
         it = json_object_iter_next(chat->variables, it)) {
        const char *key = json_object_iter_key(it);
        char *value = json_dumps(json_object_iter_value(it), JSON_COMPACT | JSON_ENCODE_ANY);

        hash += XXH3_64bits_withSeed(value, strlen(value), XXH3_64bits(key, strlen(key)));
        free(value);
    }
    return hash;
}

const char *lks_chat_source(const lks_chat *chat, size_t *size)
{
    *size = chat->source.size;
    return lks_buf_text(&chat->source).data;
}

bool lks_chat_has_field(const lks_chat *chat, const char *name)
{
    return lks_template_has_name(chat->template, name) || lks_chat_has_string(chat, name);
}

bool lks_chat_has_string(const lks_chat *chat, const char *string)
{
    return lks_template_has_string(chat->template, string);
}

static lks_status check_kwargs(const char *name, const json_t *kwargs, lks_error *err)
{
    static const char *const reserved[] = {"messages", "add_generation_prompt",
                                           "continue_final_message"};

    if (kwargs && !json_is_object(kwargs) && !json_is_null(kwargs))
        return lks_fail_field(err, name, LKS_EINVAL, "%s must be an object", name);
    for (size_t i = 0; i < LKS_COUNT(reserved); i++)
        if (json_object_get(kwargs, reserved[i]))
            return lks_fail_field(err, name, LKS_EINVAL,
                                  "%s cannot set %s: it is a field of the request", name,
                                  reserved[i]);
    return LKS_OK;
}

lks_status lks_chat_set_defaults(lks_chat *chat, const json_t *kwargs, lks_error *err)
{
    LKS_TRY(check_kwargs("--default-chat-template-kwargs", kwargs, err));
    if (json_object_size(kwargs) == 0)
        return LKS_OK;
    chat->defaults = json_deep_copy(kwargs);
    json_object_update(chat->variables, chat->defaults);
    return LKS_OK;
}

static lks_status check_request(const lks_chat_request *request, lks_error *err)
{
    if (json_array_size(request->messages) == 0)
        return lks_fail(err, LKS_EINVAL, "messages must be a list of at least one message");
    for (size_t i = 0; i < json_array_size(request->messages); i++)
        if (!json_is_object(json_array_get(request->messages, i)))
            return lks_fail(err, LKS_EINVAL, "messages[%zu] must be an object", i);
    LKS_TRY(check_kwargs("chat_template_kwargs", request->kwargs, err));
    if (request->add_generation_prompt && request->continue_final_message)
        return lks_fail_field(err, "continue_final_message", LKS_EINVAL,
                              "continue_final_message needs add_generation_prompt to be false");
    return LKS_OK;
}

/* Adds the entries of `from` that are not null to `to`, which shares their values. */
static void share_entries(json_t *to, const json_t *from)
{
    json_t *object = (json_t *)from; /* jansson's iterators lack const */

    for (void *it = json_object_iter(object); it; it = json_object_iter_next(object, it))
        if (!json_is_null(json_object_iter_value(it)))
            json_object_set(to, json_object_iter_key(it), json_object_iter_value(it));
}

/* As transformers does: null fields go, and reasoning gets the names that templates read. */
static json_t *prepare_message(const json_t *given)
{
    static const char *const names[] = {"reasoning_content", "thinking", "reasoning"};
    json_t *message = json_object(), *reasoning = NULL;

    for (size_t i = 0; i < LKS_COUNT(names) && !reasoning; i++)
        if (!json_is_null(json_object_get(given, names[i])))
            reasoning = json_object_get(given, names[i]);
    if (reasoning)
        json_object_set(message, "thinking", reasoning);
    share_entries(message, given);
    if (reasoning)
        json_object_set(message, "reasoning_content", reasoning);
    return message;
}

/* Ministral 3's template reads reasoning from no field, but from a part of the content. */
static bool wants_thinking_parts(const lks_chat *chat)
{
    return has_text(&chat->source, "[THINK]") && lks_chat_has_string(chat, "thinking") &&
           !lks_chat_has_field(chat, "reasoning_content");
}

static void add_thinking_part(json_t *message)
{
    json_t *reasoning = json_object_get(message, "reasoning_content");
    json_t *content = json_object_get(message, "content");

    if (json_string_length(reasoning) == 0 || !json_is_string(content) ||
        !lks_field_is(message, "role", "assistant"))
        return;
    json_object_set_new(message, "content",
                        json_pack("[{ss sO} {ss sO}]", "type", "thinking", "thinking", reasoning,
                                  "type", "text", "text", content));
}

/* Appends END_MARK to the message's content, or to its last text part. Sets *content to that text
 * as it was, which the request still holds. */
static lks_status mark_end(json_t *message, const json_t *given, lks_text *content, lks_error *err)
{
    const json_t *original = json_object_get(given, "content"), *parts = original;
    json_t *holder = message;
    const char *key = "content";
    lks_buf marked = {0};

    for (size_t i = json_array_size(parts); i-- > 0 && holder == message;) {
        original = json_object_get(json_array_get(parts, i), "text");
        if (original) {
            json_t *copy = json_copy(json_object_get(message, "content"));

            holder = json_copy(json_array_get(parts, i));
            key = "text";
            json_array_set_new(copy, i, holder);
            json_object_set_new(message, "content", copy);
        }
    }
    *content = lks_field_text(original);
    if (!content->data)
        return lks_fail_field(err, "continue_final_message", LKS_EINVAL,
                              "continue_final_message needs text in the last message");
    lks_buf_add(&marked, content->data, content->size);
    lks_buf_puts(&marked, END_MARK " ");
    json_object_set_new(holder, key, json_stringn(marked.data, marked.size));
    lks_buf_free(&marked);
    return LKS_OK;
}

/* Cuts the text after `start` at its last END_MARK. A template that trimmed the space after the
 * mark would have trimmed the content's own end as well. */
static lks_status cut_at_mark(lks_buf *text, size_t start, lks_text content, lks_error *err)
{
    const lks_text all = lks_text_slice(lks_buf_text(text), start, text->size);
    const lks_text mark = lks_text_of(END_MARK), bare = lks_text_strip(content, LKS_BOTH_ENDS);
    size_t last = all.size;

    for (size_t at = 0; (at = lks_text_find(all, at, mark)) < all.size; at += mark.size)
        last = at;
    if (last == all.size || (bare.size > 0 && lks_text_find(all, 0, bare) == all.size)) {
        lks_buf_truncate(text, start);
        return lks_fail_field(
            err, "continue_final_message", LKS_EINVAL,
            "continue_final_message cannot work: the chat template drops or changes "
            "the last message");
    }
    const lks_text kept = lks_text_slice(all, 0, last);
    const bool trimmed = all.data[last + mark.size] != ' ';
    lks_buf_truncate(text, start + (trimmed ? lks_text_strip(kept, LKS_RIGHT) : kept).size);
    return LKS_OK;
}

static json_t *merge_kwargs(const lks_chat *chat, const json_t *given)
{
    json_t *variables = json_deep_copy(chat->variables), *kwargs = (json_t *)given;

    for (void *it = json_object_iter(kwargs); it; it = json_object_iter_next(kwargs, it)) {
        const char *key = json_object_iter_key(it);
        json_t *value = json_object_iter_value(it);
        const bool unset = json_is_null(value) || lks_field_is(kwargs, key, "auto");

        if (!unset || !json_object_get(chat->defaults, key))
            json_object_set(variables, key, value);
    }
    return variables;
}

static lks_status render(const lks_chat *chat, const lks_chat_request *request, json_t *messages,
                         lks_buf *text, lks_error *err)
{
    json_t *variables = merge_kwargs(chat, request->kwargs);
    lks_template_clock clock = {.now = request->now};
    lks_status rc = LKS_OK;

    json_object_set(variables, "messages", messages);
    json_object_set_new(variables, "add_generation_prompt",
                        json_boolean(request->add_generation_prompt));
    if (lks_template_render(chat->template, variables, &clock, text, err) != LKS_OK)
        rc = lks_error_wrap(err, "chat template");
    if (request->used_date)
        *request->used_date = clock.read;
    json_decref(variables);
    return rc;
}

lks_status lks_chat_render(const lks_chat *chat, const lks_chat_request *request, lks_buf *text,
                           lks_error *err)
{
    const size_t start = text->size, count = json_array_size(request->messages);
    lks_text content = {"", 0};
    lks_status rc = LKS_OK;

    LKS_TRY(check_request(request, err));
    json_t *messages = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(messages, prepare_message(json_array_get(request->messages, i)));
    if (request->continue_final_message)
        rc = mark_end(json_array_get(messages, count - 1),
                      json_array_get(request->messages, count - 1), &content, err);
    if (wants_thinking_parts(chat))
        for (size_t i = 0; i < count; i++)
            add_thinking_part(json_array_get(messages, i));
    if (rc == LKS_OK)
        rc = render(chat, request, messages, text, err);
    if (rc == LKS_OK && request->continue_final_message)
        rc = cut_at_mark(text, start, content, err);
    json_decref(messages);
    return rc;
}
