#include "coordinator/request/reply/constrain.h"

#include "coordinator/request/reply/call_grammar.h"

static bool may_reason(const lks_reply_options *reply)
{
    return reply->reasoning && (reply->start & (LKS_AT_OPENING | LKS_IN_REASONING));
}

/* Where every message has a header, the first token does not tell reasoning from an answer. */
static bool has_headers(const lks_reply_options *reply)
{
    return reply->reasoning && *reply->reasoning->before_answer && reply->start != LKS_IN_CONTENT;
}

/* Tells the constraint where the reasoning is, if single tokens show that. It then leaves that part
 * free, and keeps the budget. */
static lks_status mark_reasoning(lks_request *request, lks_error *err)
{
    lks_reply_options *reply = &request->reply;
    const int32_t budget = request->thinking_token_budget;
    const char *opener = reply->reasoning->open;

    if (budget >= 0 && has_headers(reply) && reply->start == LKS_AT_OPENING) {
        LKS_TRY(lks_tokenizer_encode(request->tokenizer, opener, strlen(opener), false,
                                     &request->prompt, err));
        reply->start = LKS_IN_REASONING;
    }

    lks_reasoning_span span = {
        .open = reply->start == LKS_IN_REASONING,
        .start = has_headers(reply) ? -1 : lks_marker_token(request->tokenizer, opener, false),
        .end = lks_marker_token(request->tokenizer, reply->reasoning->close, true),
        .budget = budget};

    span.exists = span.end >= 0 && (span.open || span.start >= 0);
    if (span.exists)
        request->constraint.reasoning = span;
    else if (budget >= 0)
        return lks_fail_field(err, "thinking_token_budget", LKS_EUNSUPPORTED,
                              "thinking_token_budget needs a model with a token for %s",
                              reply->reasoning->close);
    return LKS_OK;
}

/* Adds `start`, which is the reasoning or what follows it, and then `reply`. */
static void put_start(lks_lark *lark, const lks_request *request)
{
    const lks_reply_options *reply = &request->reply;
    const bool spelt = !request->constraint.reasoning.exists,
               open = reply->start == LKS_IN_REASONING;

    if (!may_reason(reply)) {
        lks_buf_puts(&lark->source, "start: reply\n");
        return;
    }
    lks_lark_until(lark, "reasoning", reply->reasoning->close);
    lks_buf_puts(&lark->source, "start: (");
    lks_lark_literal(lark, spelt && !open ? reply->reasoning->open : "");
    lks_buf_puts(&lark->source, spelt ? " reasoning (\"\"" : " (\"\"");
    lks_lark_literal(lark, reply->reasoning->after_close);
    lks_buf_printf(&lark->source, ")%s)%s reply\n", has_headers(reply) ? "" : "?", open ? "" : "?");
}

/* Adds `answer`: what the request's own grammar allows, or else text that holds no call. */
static void put_answer(lks_lark *lark, const lks_request *request)
{
    const lks_reply_options *reply = &request->reply;

    lks_buf_puts(&lark->source, "answer:");
    lks_lark_literal(lark, has_headers(reply) ? reply->reasoning->before_answer : "");
    if (reply->content_constrained) {
        lks_buf_puts(&lark->source, " content\ncontent: ");
        lks_constraint_write_rule(&request->constraint, &lark->source);
        lks_buf_putc(&lark->source, '\n');
    } else if (*reply->calls->marker || has_headers(reply)) {
        lks_buf_puts(&lark->source, " TEXT?\n");
        lks_lark_text_without(lark, "TEXT",
                              has_headers(reply) ? reply->reasoning->close : reply->calls->marker);
    } else {
        lks_buf_puts(&lark->source, " TEXT?\nTEXT: /(?s:.+)/ & "
                                    "~/\\s*\\{[\\s,]*\"(name|arguments|parameters)\"(?s:.*)/\n");
    }
}

/* Adds `reply`. Calls may follow text, unless they are forced or the text has a grammar. */
static lks_status put_reply(lks_lark *lark, const lks_request *request, lks_error *err)
{
    const lks_reply_options *reply = &request->reply;
    const bool forced = lks_tools_force_call(&request->tools);

    if (!forced)
        put_answer(lark, request);
    /* Calls without a marker can only open a message. */
    if (!reply->calls || (!*reply->calls->marker && reply->start == LKS_IN_CONTENT)) {
        lks_buf_puts(&lark->source, "reply: answer\n");
        return LKS_OK;
    }

    const bool after_text = !forced && !reply->content_constrained && *reply->calls->marker;

    if (after_text)
        lks_lark_until(lark, "preamble", reply->calls->marker);
    lks_buf_puts(&lark->source, forced ? "reply:" : "reply: answer |");
    if (after_text)
        lks_buf_puts(&lark->source, " preamble");
    else
        lks_lark_literal(lark, reply->calls->marker);
    lks_buf_puts(&lark->source, " calls\n");
    return lks_call_grammar_write(lark, reply, err);
}

static lks_status check_continuation(const lks_request *request, lks_error *err)
{
    const lks_reply_options *reply = &request->reply;

    if (reply->start == LKS_IN_CONTENT && reply->calls &&
        (lks_tools_force_call(&request->tools) || reply->content_constrained))
        return lks_fail_field(err, "continue_final_message", LKS_EUNSUPPORTED,
                              "continue_final_message cannot go with a forced call, or with both "
                              "tools and structured output");
    return LKS_OK;
}

lks_status lks_reply_constrain(lks_request *request, lks_error *err)
{
    const lks_reply_options *reply = &request->reply;
    lks_constraint_spec *constraint = &request->constraint;
    const bool has_grammar = reply->calls_constrained || reply->content_constrained;

    LKS_TRY(check_continuation(request, err));
    if (may_reason(reply) && (has_grammar || request->thinking_token_budget >= 0))
        LKS_TRY(mark_reasoning(request, err));

    const bool needs_frame =
        has_headers(reply) || (may_reason(reply) && !constraint->reasoning.exists);

    if (!reply->calls_constrained && !(reply->content_constrained && needs_frame))
        return LKS_OK;

    const char *field = reply->calls_constrained ? "tools" : constraint->field;
    lks_lark lark = {.tokenizer = request->tokenizer,
                     .schema_options = &constraint->schema_defaults,
                     .beside_json = reply->content_constrained && reply->calls &&
                                    !*reply->calls->marker && reply->calls->quotes_name};

    put_start(&lark, request);
    if (put_reply(&lark, request, err) != LKS_OK) {
        lks_buf_free(&lark.source);
        return lks_error_blame(err, field);
    }
    lks_constraint_set_grammar(constraint, field, LKS_GRAMMAR_LARK, lark.source.data);
    constraint->free_text = !reply->content_constrained && !lks_tools_force_call(&request->tools);
    return LKS_OK;
}
