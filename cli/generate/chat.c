/* `lockstep chat`: reads a message, streams the answer, and keeps both for the next turn. Each turn
 * sends the whole conversation, of which the prefix cache holds all but the end. */
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/log.h"
#include "cli/commands.h"
#include "cli/generate/conversation.h"
#include "cli/generate/defaults.h"
#include "cli/generate/transcript.h"
#include "coordinator/request/service.h"
#include "text/utf8.h"

enum { PASTE_MS = 20 }; /* Lines that follow each other this closely are one message. */

static const char clear_command[] = "/clear", byte_order_mark[] = "\xef\xbb\xbf";

typedef struct {
    const lks_generate_options *options;
    json_t *defaults, *messages;
    lks_model_files model;
    lks_runtime *runtime;
    lks_service *service;
    bool interactive, to_terminal;
    int interrupts; /* an eventfd that counts Ctrl-C, or -1 if that ends the program */
    lks_buf input;
    bool input_ended;
    lks_parts answer;
    lks_transcript transcript;
    lks_finish_reason finish; /* of the answer */
    bool answering;
} chat;

/* Pumps the service, and if it is idle waits for it, for Ctrl-C, or for `fd` unless that is -1. */
static lks_status take_turn(const chat *c, int fd, bool *readable, bool *interrupted,
                            lks_error *err)
{
    struct pollfd fds[] = {
        {fd, POLLIN, 0}, {c->interrupts, POLLIN, 0}, {lks_runtime_fd(c->runtime), POLLIN, 0}};
    eventfd_t count;
    bool busy;

    LKS_TRY(lks_service_pump(c->service, 0, &busy, err));
    poll(fds, LKS_COUNT(fds), busy ? 0 : -1);
    *readable = fds[0].revents != 0;
    *interrupted = c->interrupts >= 0 && eventfd_read(c->interrupts, &count) == 0;
    return LKS_OK;
}

static lks_status read_input(chat *c, lks_error *err)
{
    char bytes[4096];
    const ssize_t n = read(STDIN_FILENO, bytes, sizeof bytes);

    if (n < 0 && errno != EINTR && errno != EAGAIN)
        return lks_fail(err, LKS_EIO, "cannot read standard input: %s", strerror(errno));
    c->input_ended = n == 0;
    lks_buf_add(&c->input, bytes, (size_t)LKS_MAX(n, 0));
    if (c->input.size > LKS_MAX_TEXT_BYTES)
        return lks_fail(err, LKS_EFULL, "a message may have at most %d MiB",
                        LKS_MAX_TEXT_BYTES >> 20);
    return LKS_OK;
}

/* The bytes of the first message in the input, or 0 if more must be read first. */
static size_t message_size(const chat *c)
{
    const char *end = c->input.size ? memchr(c->input.data, '\n', c->input.size) : NULL;

    if (!end)
        return c->input_ended ? c->input.size : 0;
    if (!c->interactive)
        return (size_t)(end - c->input.data) + 1;
    if (!c->input_ended && poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, PASTE_MS) > 0)
        return 0;
    return c->input.size;
}

static void show_prompt(const chat *c)
{
    if (c->interactive)
        fputs("> ", stderr);
}

/* *size is 0 at the end of the input. */
static lks_status await_message(chat *c, size_t *size, lks_error *err)
{
    show_prompt(c);
    while ((*size = message_size(c)) == 0 && !c->input_ended) {
        bool readable, interrupted;

        LKS_TRY(take_turn(c, STDIN_FILENO, &readable, &interrupted, err));
        if (interrupted) {
            lks_buf_truncate(&c->input, 0);
            fputs("\nCtrl-D ends the chat.\n", stderr);
            show_prompt(c);
        } else if (readable) {
            LKS_TRY(read_input(c, err));
        }
    }
    return LKS_OK;
}

static void show(chat *c, const lks_parts *parts, bool ended)
{
    lks_buf text = {0};

    lks_transcript_add(&c->transcript, parts, ended, &text);
    for (size_t i = 0; i < text.size; i++) {
        const unsigned char byte = (unsigned char)text.data[i];

        /* The model does not get to drive the terminal. */
        if (!c->to_terminal || byte >= ' ' || byte == '\n' || byte == '\t')
            putchar(byte);
    }
    fflush(stdout);
    lks_buf_free(&text);
}

static void on_delta(void *context, const lks_delta *delta)
{
    chat *c = context;

    show(c, delta->parts, false);
    lks_parts_extend(&c->answer, delta->parts);
    c->finish = delta->finish;
    c->answering = !delta->last;
}

/* An answer may fill the context, and --max-tokens gives way to it. */
static lks_status submit(chat *c, lks_request *request, lks_open_request **open, lks_error *err)
{
    const lks_engine_config *capacity = &c->runtime->capacity;
    lks_sampling *sampling = &request->sampling;

    LKS_TRY(lks_request_read(request, c->defaults, (const char *const[]){NULL}, err));
    LKS_TRY(lks_request_set_messages(request, &c->model, c->messages, err));

    const int32_t room = capacity->max_model_len - (int32_t)request->prompt.count;

    if (room < LKS_MAX(sampling->min_tokens, 1))
        return lks_fail(err, LKS_EFULL,
                        "the context is full: it holds %d tokens, and with this message the "
                        "conversation has %zu. Type %s to start a new one",
                        capacity->max_model_len, request->prompt.count, clear_command);
    sampling->max_tokens = LKS_MIN(sampling->max_tokens, room);
    LKS_TRY(lks_request_complete(request, capacity, room, err));
    LKS_TRY(lks_requests_compile(request, 1, c->runtime->model, capacity, err));
    return lks_service_submit(c->service, request, 1, on_delta, c, open, err);
}

static void explain_ending(const chat *c, const lks_request *request)
{
    const int32_t context = c->runtime->capacity.max_model_len;

    if (lks_finish_error(c->finish))
        lks_warn("the answer broke off: %s", lks_finish_error(c->finish));
    else if (c->finish != LKS_REASON_LENGTH)
        return;
    else if ((int32_t)request->prompt.count + request->sampling.max_tokens < context)
        lks_info("the answer was cut at --max-tokens");
    else
        lks_warn("the answer was cut, as the context of %d tokens is full. Type %s to start a new "
                 "conversation",
                 context, clear_command);
}

/* The template decides whether the model sees its earlier reasoning again. */
static void keep_answer(chat *c)
{
    lks_buf content = {0}, reasoning = {0};

    lks_parts_join(&c->answer, LKS_PART_CONTENT, &content);
    lks_parts_join(&c->answer, LKS_PART_REASONING, &reasoning);
    lks_conversation_add(c->messages, "assistant", content.data, content.size);
    if (reasoning.size > 0)
        json_object_set_new(json_array_get(c->messages, json_array_size(c->messages) - 1),
                            "reasoning", json_stringn(reasoning.data, reasoning.size));
    lks_buf_free(&content);
    lks_buf_free(&reasoning);
}

/* What was shown of an interrupted answer stays in the conversation. */
static lks_status stream_answer(chat *c, const lks_request *request, lks_open_request *open,
                                lks_error *err)
{
    bool readable, interrupted = false;

    lks_parts_clear(&c->answer);
    for (c->answering = true; c->answering && !interrupted && !ferror(stdout);)
        LKS_TRY(take_turn(c, -1, &readable, &interrupted, err));
    if (c->answering)
        lks_service_cancel(c->service, open);
    show(c, &(lks_parts){0}, true);
    if (putchar('\n') == EOF || fflush(stdout) != 0 || ferror(stdout))
        return lks_fail(err, LKS_EIO, "cannot write to standard output");
    if (!c->interactive && lks_finish_error(c->finish))
        return lks_fail(err, LKS_EWORKER, "the answer broke off: %s", lks_finish_error(c->finish));
    if (!c->answering)
        explain_ending(c, request);
    keep_answer(c);
    return LKS_OK;
}

/* A message that cannot be answered is dropped. Without a person to see that, it ends the chat. */
static lks_status answer(chat *c, const char *text, size_t size, lks_error *err)
{
    const size_t before = json_array_size(c->messages);
    lks_open_request *open = NULL;
    lks_request request;

    lks_request_init(&request, &c->model);

    lks_status rc = lks_conversation_add(c->messages, "user", text, size)
                        ? submit(c, &request, &open, err)
                        : lks_fail(err, LKS_EINVAL, "the message is not valid UTF-8");

    if (rc == LKS_OK) {
        rc = stream_answer(c, &request, open, err);
    } else if (c->interactive) {
        lks_warn("%s", err->message);
        json_array_remove(c->messages, before);
        rc = LKS_OK;
    }
    lks_request_free(&request);
    return rc;
}

static void start_over(chat *c)
{
    json_decref(c->messages);
    c->messages = lks_conversation_start(c->options->system_prompt);
}

static lks_status converse(chat *c, lks_error *err)
{
    start_over(c);
    for (;;) {
        size_t size;

        LKS_TRY(await_message(c, &size, err));
        if (size == 0)
            return LKS_OK;
        if (lks_text_starts_with(lks_buf_text(&c->input), lks_text_of(byte_order_mark))) {
            lks_buf_drop(&c->input, strlen(byte_order_mark));
            size -= strlen(byte_order_mark);
        }

        const char *text = c->input.data;
        size_t length = size;

        while (length > 0 && strchr(" \t\r\n", text[length - 1]))
            length--;
        if (length == strlen(clear_command) && memcmp(text, clear_command, length) == 0)
            start_over(c);
        else if (length > 0)
            LKS_TRY(answer(c, text, length, err));
        lks_buf_drop(&c->input, size);
    }
}

static lks_status run(chat *c, const lks_options *options, const lks_launcher *launcher,
                      int (*divert_interrupts)(void), lks_error *err)
{
    LKS_TRY(lks_batch_read_flags(c->options, c->defaults, err));
    LKS_TRY(lks_model_files_open(options, launcher, &c->model, err));
    LKS_TRY(lks_conversation_check(&c->model, c->options->system_prompt, err));
    LKS_TRY(lks_batch_check_defaults(c->defaults, &c->model, err));
    LKS_TRY(lks_runtime_start(options, &c->model, launcher, &c->runtime, err));
    lks_runtime_log(c->runtime);
    c->service = lks_service_create(c->runtime);
    if (!c->interactive)
        return converse(c, err);
    c->interrupts = divert_interrupts();
    fprintf(stderr, "Ctrl-C stops an answer, %s starts over, and Ctrl-D ends the chat.\n",
            clear_command);

    const lks_status rc = converse(c, err);

    fputc('\n', stderr);
    return rc;
}

lks_status lks_converse(const lks_options *options, const lks_generate_options *generate,
                        const lks_launcher *launcher, int (*divert_interrupts)(void),
                        lks_error *err)
{
    chat c = {.options = generate,
              .defaults = json_object(),
              .interactive = isatty(STDIN_FILENO),
              .to_terminal = isatty(STDOUT_FILENO),
              .interrupts = -1};
    const lks_status rc = run(&c, options, launcher, divert_interrupts, err);

    lks_service_destroy(c.service);
    lks_runtime_stop(c.runtime);
    lks_model_files_close(&c.model);
    lks_buf_free(&c.input);
    lks_parts_clear(&c.answer);
    json_decref(c.messages);
    json_decref(c.defaults);
    return rc;
}
