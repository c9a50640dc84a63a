#include "coordinator/api/http/blocks.h"

#include <inttypes.h>

#include "coordinator/request/fingerprint.h"
#include "coordinator/request/json_text.h"

void lks_blocks_write_news(lks_generation *g, const lks_block_writer *writer, lks_buf *out)
{
    const lks_choice *choice = lks_blocks_choice(g);

    if (g->n_events == 0)
        writer->start(g, out);
    while (g->n_closed < choice->parts.count) {
        const size_t index = g->n_closed;
        const lks_text text = lks_buf_text(&lks_block_at(g, index)->text);

        if (g->n_opened == index)
            writer->open(g, g->n_opened++, out);
        if (g->sent < text.size)
            writer->add(g, index, lks_text_slice(text, g->sent, text.size), out);
        g->sent = text.size;
        if (index + 1 == choice->parts.count && choice->finish == LKS_REASON_NONE)
            return; /* It may still grow. */
        writer->close(g, g->n_closed++, out);
        g->sent = 0;
    }
}

void lks_blocks_write_envelope(lks_exchange *x)
{
    lks_completion *c = lks_exchange_completion(x);
    const lks_request *request = &c->requests.items[0];
    lks_buf *out = &c->envelope;

    lks_buf_printf(out, "{\"seed\":%" PRId64, (int64_t)request->sampling.seed);
    c->fingerprint = lks_reply_fingerprint(x->server->runtime, "");
    if (request->chat_date[0])
        lks_put_member(out, "chat_template_date", lks_text_of(request->chat_date));
    lks_put_member(out, "id", lks_text_of(lks_call_id(x->call)));
    lks_put_member(out, "model", lks_text_of(x->server->model_name));
}

void lks_event_start(lks_generation *g, const char *type, lks_buf *out)
{
    lks_buf_printf(out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
    g->n_events++;
}

void lks_event_end(lks_buf *out)
{
    lks_buf_puts(out, "}\n\n");
}

void lks_put_member(lks_buf *out, const char *name, lks_text text)
{
    lks_buf_printf(out, ",\"%s\":", name);
    lks_json_string(out, text.data, text.size);
}
