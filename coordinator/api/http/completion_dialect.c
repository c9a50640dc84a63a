/* The dialect of /v1/completions and /v1/chat/completions. */
#include "coordinator/api/http/dialect.h"
#include "coordinator/api/http/generation.h"

#define LAST_EVENT "data: [DONE]\n\n"

void lks_write_openai_error(const lks_exchange *x, const lks_api_error *error, lks_buf *out)
{
    (void)x;
    lks_api_error_write(out, error);
}

static void write_failure(lks_exchange *x, const lks_api_error *error, lks_buf *out)
{
    lks_buf_puts(out, "data: ");
    lks_write_openai_error(x, error, out);
    lks_buf_puts(out, "\n\n" LAST_EVENT);
}

static void begin(lks_exchange *x)
{
    lks_completion_write_envelope(lks_exchange_completion(x), x->server, lks_call_id(x->call));
}

static void write_whole(lks_exchange *x)
{
    lks_completion_write_whole(lks_exchange_completion(x), &x->text);
}

static void write_opening(lks_exchange *x)
{
    lks_completion_write_opening(lks_exchange_completion(x), &x->text);
}

static void write_news(lks_exchange *x, int32_t prompt, int32_t choice)
{
    lks_completion_write_news(lks_exchange_completion(x), prompt, choice, &x->text);
}

static void write_closing(lks_exchange *x)
{
    const lks_completion *c = lks_exchange_completion(x);

    if (c->include_usage)
        lks_completion_write_usage_event(c, &x->text);
    lks_buf_puts(&x->text, LAST_EVENT);
}

const lks_dialect lks_completions_dialect = {.write_error = lks_write_openai_error,
                                             .write_failure = write_failure,
                                             .begin = begin,
                                             .write_whole = write_whole,
                                             .write_opening = write_opening,
                                             .write_news = write_news,
                                             .write_closing = write_closing};
