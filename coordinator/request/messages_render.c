/* The part of messages.h that renders a chat, and sees to it that no message is lost.
 *
 * A template passes over what it does not know, without a word. So it is run a second time, on a
 * copy in which each text ends with a numbered mark, and the marks are sought in the result. */
#include "base/mem.h"
#include "coordinator/request/messages.h"
#include "text/files.h"

/* Digits alone come through trimming, escaping and changes of case. */
#define MARK "90817263541"
enum { MARK_DIGITS = 9 }; /* of the number that follows it */

static bool has_role(const json_t *message, const char *role)
{
    return lks_field_is(message, "role", role);
}

static const json_t *calls_of(const json_t *message)
{
    return json_object_get(message, "tool_calls");
}

static lks_text content_of(const json_t *message)
{
    return lks_field_text(json_object_get(message, "content"));
}

static void add_mark(json_t *object, const char *key, size_t number)
{
    const lks_text text = lks_field_text(json_object_get(object, key));
    lks_buf marked = {0};

    if (text.size == 0)
        return;
    lks_buf_add(&marked, text.data, text.size);
    lks_buf_printf(&marked, MARK "%0*zu", MARK_DIGITS, number);
    json_object_set_new(object, key, json_stringn_nocheck(marked.data, marked.size));
    lks_buf_free(&marked);
}

/* A message's content takes the next number, and the names of its calls those after it. */
static json_t *marked_copy(const json_t *messages, size_t *n_marks)
{
    json_t *copy = json_deep_copy(messages);

    *n_marks = 0;
    for (size_t i = 0; i < json_array_size(copy); i++) {
        json_t *message = json_array_get(copy, i);

        add_mark(message, "content", (*n_marks)++);
        for (size_t k = 0; k < json_array_size(calls_of(message)); k++) {
            json_t *call = json_array_get(calls_of(message), k);
            json_t *function = json_object_get(call, "function");

            add_mark(function ? function : call, "name", (*n_marks)++);
        }
    }
    return copy;
}

static void find_marks(lks_text text, bool *found, size_t n_marks)
{
    const lks_text mark = lks_text_of(MARK);

    for (size_t at = 0; (at = lks_text_find(text, at, mark)) < text.size;) {
        char digits[MARK_DIGITS + 1] = {0};

        at += mark.size;
        memcpy(digits, text.data + at, LKS_MIN(text.size - at, MARK_DIGITS));

        const size_t number = strtoul(digits, NULL, 10);

        if (number < n_marks)
            found[number] = true;
    }
}

/* `found` holds the message's own marks. Templates that know calls may leave out the text beside
 * them, or their names, as the model was trained. */
static lks_status check_message(const json_t *message, const bool *found, bool knows_calls,
                                lks_error *err)
{
    const size_t n_calls = json_array_size(calls_of(message));
    size_t n_named = 0;

    for (size_t k = 0; k < n_calls; k++)
        n_named += found[1 + k];
    if (n_calls > 0 && n_named == 0 && !knows_calls)
        return lks_fail(err, LKS_EINVAL, "the chat template would drop its tool_calls");
    if (n_named > 0 && n_named < n_calls)
        return lks_fail(err, LKS_EINVAL,
                        "the chat template would drop some of its tool_calls: send one call in "
                        "each message");
    if (!found[0] && content_of(message).size > 0 && n_calls == 0)
        return lks_fail(err, LKS_EINVAL,
                        "the chat template would drop this message, whose role is '%.40s': give it "
                        "another role or place",
                        json_string_value(json_object_get(message, "role")));
    return LKS_OK;
}

static lks_status check_marks(const lks_chat *chat, const json_t *messages, const bool *found,
                              lks_error *err)
{
    const bool knows_calls = lks_chat_has_field(chat, "tool_calls");

    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *message = json_array_get(messages, i);

        if (check_message(message, found, knows_calls, err) != LKS_OK)
            return lks_error_wrap(err, "messages[%zu]", i);
        found += 1 + json_array_size(calls_of(message));
    }
    return LKS_OK;
}

static lks_status check_nothing_dropped(const lks_chat *chat, const lks_chat_request *request,
                                        lks_error *err)
{
    size_t n_marks;
    json_t *marked = marked_copy(request->messages, &n_marks);
    bool *found = lks_alloc(n_marks, sizeof *found);
    lks_chat_request trial = *request;
    lks_status rc = LKS_OK;
    lks_error ignored; /* A template that objects to the marks has at least read them. */
    lks_buf text = {0};

    trial.messages = marked;
    trial.used_date = NULL;
    trial.continue_final_message = false;
    if (lks_chat_render(chat, &trial, &text, &ignored) == LKS_OK) {
        find_marks(lks_buf_text(&text), found, n_marks);
        rc = check_marks(chat, request->messages, found, err);
    }
    lks_buf_free(&text);
    free(found);
    json_decref(marked);
    return rc;
}

static lks_status render_whole(const lks_chat *chat, const lks_chat_request *request, lks_buf *text,
                               lks_error *err)
{
    lks_buf_truncate(text, 0);
    LKS_TRY(lks_chat_render(chat, request, text, err));
    return check_nothing_dropped(chat, request, err);
}

/* Returns whether there were any. */
static bool rename_developers(const json_t *messages)
{
    bool renamed = false;

    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);

        if (has_role(message, "developer")) {
            json_object_set_new(message, "role", json_string("system"));
            renamed = true;
        }
    }
    return renamed;
}

/* A list that starts with one system message, which holds the text of them all, as in vLLM. */
static json_t *merge_system_messages(const json_t *messages)
{
    json_t *merged = json_array();
    lks_buf text = {0};

    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        const lks_text content = content_of(message);

        if (!has_role(message, "system")) {
            json_array_append(merged, message);
        } else if (content.size > 0) {
            lks_buf_puts(&text, text.size > 0 ? "\n\n" : "");
            lks_buf_add(&text, content.data, content.size);
        }
    }
    json_array_insert_new(
        merged, 0,
        json_pack("{ss ss%}", "role", "system", "content", lks_buf_text(&text).data, text.size));
    lks_buf_free(&text);
    return merged;
}

lks_status lks_messages_render(const lks_chat *chat, const lks_chat_request *request, lks_buf *text,
                               lks_error *err)
{
    const json_t *last = json_array_get(request->messages, json_array_size(request->messages) - 1);
    const bool renamed =
        !lks_chat_has_string(chat, "developer") && rename_developers(request->messages);
    const lks_status rc = render_whole(chat, request, text, err);

    if (rc != LKS_EINVAL || !(renamed || rename_developers(request->messages)) ||
        (request->continue_final_message && has_role(last, "system")))
        return rc;

    /* Many templates take a system message only at the start, and some a developer's too. If this
     * fails as well, the first error is the one to report: its numbers are the client's. */
    json_t *merged = merge_system_messages(request->messages);
    lks_chat_request again = *request;
    lks_error ignored;

    again.messages = merged;

    const bool mended = render_whole(chat, &again, text, &ignored) == LKS_OK;

    json_decref(merged);
    return mended ? LKS_OK : rc;
}
