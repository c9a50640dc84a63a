#include "coordinator/api/http/provenance.h"

static const char *date_of(const lks_completion *c)
{
    return c->requests.items[0].chat_date;
}

static void put_fingerprint(lks_buf *out, const lks_completion *c, lks_common_weights common)
{
    const char *own = common.fingerprint ? common.fingerprint : c->fingerprint.text;

    lks_buf_puts(out, ",\"system_fingerprint\":\"");
    lks_buf_puts(out, common.mixed ? "mixed" : lks_dated_fingerprint(own, date_of(c)).text);
    lks_buf_putc(out, '"');
}

void lks_put_reply_fingerprint(lks_buf *out, const lks_completion *c)
{
    put_fingerprint(out, c, (lks_common_weights){.mixed = c->mixed});
}

void lks_put_event_fingerprint(lks_buf *out, const lks_completion *c, const lks_weight_spans *spans,
                               size_t first)
{
    lks_common_weights common = {0};

    lks_common_weights_add(&common, spans, first);
    put_fingerprint(out, c, common);
}

static bool spans_are_due(const lks_completion *c)
{
    return c->return_weight_versions || c->mixed;
}

void lks_put_weight_versions(lks_buf *out, const lks_completion *c, const lks_choice *choice)
{
    lks_buf_puts(out, ",\"weight_versions\":");
    if (choice && choice->finish != LKS_REASON_NONE && spans_are_due(c))
        lks_weight_spans_write(out, &choice->weights, 0, date_of(c));
    else
        lks_buf_puts(out, "null");
}

void lks_put_prompt_weight_versions(lks_buf *out, const lks_completion *c, const lks_answer *answer,
                                    bool in_event)
{
    const lks_weight_spans *spans = &answer->prompt_weights;
    const bool due = in_event ? c->return_weight_versions || spans->count > 1 : spans_are_due(c);

    if (spans->count == 0 || !due)
        return;
    lks_buf_puts(out, ",\"prompt_weight_versions\":");
    lks_weight_spans_write(out, spans, 1, date_of(c));
}

void lks_put_provenance(lks_buf *out, const lks_completion *c)
{
    lks_put_reply_fingerprint(out, c);
    if (spans_are_due(c))
        lks_put_weight_versions(out, c, &c->answers[0].choices[0]);
}
