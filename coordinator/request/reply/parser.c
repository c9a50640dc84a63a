#include "coordinator/request/reply/parser.h"

#include <xxhash.h>

#include "coordinator/request/reply/arguments.h"
#include "coordinator/request/reply/match.h"

enum { SHORT_ID = 9, LONG_ID = 24 }; /* letters and digits */

/* The call that is being read. */
typedef struct {
    lks_buf source;         /* all of its text, in case it does not parse */
    lks_reply_place origin; /* where that text then belongs */
    bool unmarked;          /* it may just as well be an answer in JSON */
    lks_buf name;
    lks_arguments arguments;
    bool announced;
    size_t sent; /* bytes of the arguments */
} open_call;

struct lks_reply_parser {
    lks_reply_options options;
    uint64_t id_seed;
    lks_reply_place place;
    lks_buf pending; /* the start of what may be a marker */
    open_call call;
    int32_t n_calls;
    bool has_text[2]; /* content, reasoning */
    bool needs_break; /* a second message of a kind has begun */
    bool cut_call;
};

lks_reply_parser *lks_reply_parser_create(const lks_reply_options *options, uint64_t id_seed)
{
    lks_reply_parser *p = lks_alloc(1, sizeof *p);

    p->options = *options;
    p->id_seed = id_seed;
    p->place = options->start ? options->start : LKS_AT_OPENING;
    json_incref(options->functions);
    return p;
}

static bool is_in_call(lks_reply_place place)
{
    return place >= LKS_IN_HEADER;
}

static void put_text(lks_reply_parser *p, lks_text text, lks_parts *out)
{
    const bool reasoning = p->place == LKS_IN_REASONING;
    const lks_part_kind kind = reasoning ? LKS_PART_REASONING : LKS_PART_CONTENT;

    if (!reasoning)
        p->place = LKS_IN_CONTENT;
    if (reasoning && p->options.hide_reasoning)
        return;
    if (p->needs_break && p->has_text[reasoning])
        lks_parts_add(out, kind, 0, lks_text_of("\n"));
    lks_parts_add(out, kind, 0, text);
    p->needs_break = false;
    p->has_text[reasoning] = true;
}

static const json_t *called_function(const lks_reply_parser *p)
{
    return json_object_get(p->options.functions, lks_buf_text(&p->call.name).data);
}

static void announce_call(lks_reply_parser *p, lks_parts *out)
{
    static const char digits[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    const bool brief = p->options.calls->short_ids;
    lks_buf id = {0};

    lks_buf_puts(&id, brief ? "" : "call_");
    for (int32_t i = 0; i < (brief ? SHORT_ID : LONG_ID); i++) {
        const int32_t position[] = {p->n_calls, i};

        lks_buf_putc(
            &id,
            digits[XXH3_64bits_withSeed(position, sizeof position, p->id_seed) % strlen(digits)]);
    }
    lks_parts_open_call(out, p->n_calls, id.data, p->call.name.data);
    lks_buf_free(&id);
    p->call.announced = true;
}

static void send_arguments(lks_reply_parser *p, lks_parts *out)
{
    const lks_text json = lks_buf_text(&p->call.arguments.json);

    if (!p->call.announced)
        announce_call(p, out);
    lks_parts_add(out, LKS_PART_CALL, p->n_calls, lks_text_slice(json, p->call.sent, json.size));
    p->call.sent = json.size;
}

static void forget_call(open_call *call)
{
    lks_buf_free(&call->source);
    lks_buf_free(&call->name);
    lks_arguments_clear(&call->arguments);
    *call = (open_call){0};
}

/* A call that has been announced cannot be taken back, so it stays as far as it got. */
static void end_call(lks_reply_parser *p, bool parsed, lks_parts *out)
{
    if (parsed || p->call.announced) {
        send_arguments(p, out);
        p->n_calls++;
        p->place = LKS_AFTER_CALL;
    } else {
        p->place = p->call.origin;
        put_text(p, lks_buf_text(&p->call.source), out);
    }
    forget_call(&p->call);
}

/* A call of an unknown tool is still a call, so that the client can tell the model. Without a
 * marker there is too little to go by. */
static void complete_call(lks_reply_parser *p, lks_parts *out)
{
    open_call *call = &p->call;
    const bool has_arguments = call->arguments.json.size > 0;
    const bool is_call = call->unmarked ? called_function(p) && has_arguments : call->name.size > 0;

    if (p->place == LKS_IN_PARAMETER || !has_arguments)
        lks_arguments_close_tags(&call->arguments);
    end_call(p, is_call && lks_arguments_are_valid(&call->arguments), out);
}

/* Writes what a move within a call means for its arguments. */
static void translate(lks_reply_parser *p, lks_reply_place to, lks_text key)
{
    lks_arguments *arguments = &p->call.arguments;

    if (to == LKS_IN_PARAMETER) {
        const json_t *function = called_function(p);

        lks_arguments_open_tag(arguments, key, json_object_get(function, "parameters"),
                               p->options.calls_constrained &&
                                   json_is_true(json_object_get(function, "strict")));
    } else if (key.size > 0) {
        lks_arguments_put_key(arguments, key);
    } else if (to == LKS_IN_QUOTES || p->place == LKS_IN_QUOTES) {
        lks_buf_putc(&arguments->json, '"');
    } else if (to == LKS_IN_JSON || to == LKS_IN_JSON_MEMBER) {
        lks_arguments_put_json(arguments, '{');
    }
}

static void follow_call_rule(lks_reply_parser *p, const lks_reply_rule *rule, lks_text text,
                             const lks_match *match, lks_parts *out)
{
    open_call *call = &p->call;

    if (!is_in_call(p->place)) {
        call->origin = p->place;
        call->unmarked = strcmp(rule->pattern, " {") == 0;
    }
    lks_buf_add(&call->source, text.data, match->size);
    if (match->name.size > 0) {
        lks_buf_truncate(&call->name, 0);
        lks_buf_add(&call->name, match->name.data, match->name.size);
    }
    if (rule->to == LKS_AFTER_CALL) {
        complete_call(p, out);
    } else if (rule->json) {
        lks_buf_puts(&call->arguments.json, rule->json);
    } else {
        translate(p, rule->to, match->key);
        p->place = rule->to;
    }
}

/* Returns how many bytes the rule took. */
static size_t follow_rule(lks_reply_parser *p, const lks_reply_rule *rule, lks_text text,
                          const lks_match *match, lks_parts *out)
{
    if (is_in_call(p->place) || is_in_call(rule->to)) {
        follow_call_rule(p, rule, text, match, out);
        return match->size;
    }
    p->needs_break = rule->to == LKS_IN_REASONING || rule->to == LKS_IN_CONTENT;
    p->place = rule->to;
    /* The client's grammar starts right at the marker, so line breaks after it are its own. */
    if (p->place == LKS_AT_ANSWER && p->options.content_constrained && !p->options.calls)
        return lks_text_strip(lks_text_slice(text, 0, match->size), LKS_RIGHT).size;
    return match->size;
}

/* Takes a byte that no rule wants. False if it ended a call instead, and is still to be taken. */
static bool take_byte(lks_reply_parser *p, const char *byte, lks_parts *out)
{
    lks_arguments *arguments = &p->call.arguments;
    const bool json = p->place == LKS_IN_JSON || p->place == LKS_IN_JSON_MEMBER;

    if (!is_in_call(p->place)) {
        put_text(p, (lks_text){byte, 1}, out);
        return true;
    }
    if (p->place == LKS_IN_QUOTES || p->place == LKS_IN_PARAMETER) {
        lks_arguments_put_raw(arguments, *byte);
    } else if (json ? !lks_arguments_put_json(arguments, *byte) : p->place != LKS_IN_HEADER) {
        end_call(p, false, out);
        return false;
    }
    lks_buf_putc(&p->call.source, *byte);
    if (json && arguments->depth == 0 && p->place == LKS_IN_JSON)
        complete_call(p, out);
    else if (json && arguments->depth == 0)
        p->place = LKS_IN_MEMBERS;
    return true;
}

/* Under a grammar, a call that the grammar did not see must not be found. */
static bool applies(const lks_reply_parser *p, const lks_reply_rule *rule)
{
    const bool unseen = is_in_call(rule->to) && (rule->variant || p->place == LKS_IN_REASONING);

    return (rule->from & p->place) && !(unseen && p->options.calls_constrained);
}

static lks_verdict find_rule(const lks_reply_parser *p, lks_text text, bool ended,
                             const lks_reply_rule **rule, lks_match *match)
{
    const lks_reply_options *o = &p->options;
    const lks_reply_rule *lists[] = {o->reasoning ? o->reasoning->rules : NULL,
                                     o->calls ? o->calls->rules : NULL};

    if (p->call.arguments.in_string || (o->content_constrained && p->place == LKS_IN_CONTENT))
        return LKS_MATCH_NO;
    for (size_t i = 0; i < LKS_COUNT(lists); i++) {
        for (*rule = lists[i]; *rule && (*rule)->pattern; ++*rule) {
            const lks_verdict verdict =
                applies(p, *rule) ? lks_match_pattern((*rule)->pattern, text, ended, match)
                                  : LKS_MATCH_NO;

            if (verdict != LKS_MATCH_NO)
                return verdict;
        }
    }
    return LKS_MATCH_NO;
}

static bool can_stream(const lks_reply_parser *p)
{
    return p->options.calls_constrained && p->call.arguments.json.size > 0 && called_function(p);
}

static void read_pending(lks_reply_parser *p, bool ended, lks_parts *out)
{
    const lks_text all = lks_buf_text(&p->pending);
    size_t at = 0;

    while (at < all.size && !lks_reply_parser_is_done(p)) {
        const lks_text rest = lks_text_slice(all, at, all.size);
        const lks_reply_rule *rule;
        lks_match match;
        const lks_verdict verdict = find_rule(p, rest, ended, &rule, &match);

        if (verdict == LKS_MATCH_UNDECIDED)
            break;
        at += verdict == LKS_MATCH_YES ? follow_rule(p, rule, rest, &match, out)
                                       : take_byte(p, rest.data, out);
        if (is_in_call(p->place) && can_stream(p))
            send_arguments(p, out);
    }
    lks_buf_drop(&p->pending, lks_reply_parser_is_done(p) ? all.size : at);
}

void lks_reply_parser_push(lks_reply_parser *p, lks_text text, lks_parts *out)
{
    lks_buf_add(&p->pending, text.data, text.size);
    read_pending(p, false, out);
}

static bool awaits_header(const lks_reply_parser *p)
{
    return p->options.reasoning && *p->options.reasoning->before_answer &&
           (p->place & (LKS_AT_OPENING | LKS_AT_ANSWER));
}

void lks_reply_parser_finish(lks_reply_parser *p, lks_parts *out)
{
    /* A header with no message after it is no text. */
    if (awaits_header(p) || (p->place & (LKS_IN_HEADER | LKS_AFTER_HEADER))) {
        lks_buf_truncate(&p->pending, 0);
        forget_call(&p->call);
        p->place = LKS_AT_ANSWER;
    }
    /* Half of a tag or of a bare name is no JSON, and clients parse a stream's arguments. */
    if (p->call.announced)
        lks_buf_truncate(&p->pending, 0);
    read_pending(p, true, out);
    p->cut_call = p->call.announced;
    if (is_in_call(p->place))
        end_call(p, false, out);
}

bool lks_reply_parser_cut_a_call(const lks_reply_parser *p)
{
    return p->cut_call;
}

bool lks_reply_parser_is_reasoning(const lks_reply_parser *p)
{
    return p->place == LKS_IN_REASONING;
}

static bool awaits_channel_name(const lks_reply_parser *p)
{
    const char *marker = p->options.reasoning ? p->options.reasoning->channel : NULL;
    const lks_text pending = lks_text_strip(lks_buf_text(&p->pending), LKS_LEFT);

    return marker && lks_text_starts_with(pending, lks_text_of(marker));
}

bool lks_reply_parser_is_header(const lks_reply_parser *p, lks_text next)
{
    const bool in_name = awaits_channel_name(p);

    if (!in_name && !awaits_header(p))
        return p->place == LKS_IN_HEADER;

    lks_buf text = {0};
    const lks_reply_rule *rule;
    lks_match match;

    lks_buf_add(&text, p->pending.data, p->pending.size);
    lks_buf_add(&text, next.data, next.size);

    const lks_verdict verdict = find_rule(p, lks_buf_text(&text), false, &rule, &match);
    /* No token ends a name, so `next` may be the first of the text that follows it. */
    const bool past_name = in_name && verdict == LKS_MATCH_YES && match.size < text.size;

    lks_buf_free(&text);
    return verdict != LKS_MATCH_NO && !past_name;
}

bool lks_reply_parser_is_done(const lks_reply_parser *p)
{
    return p->options.one_call && p->n_calls > 0;
}

static bool rules_have(const lks_reply_rule *rules, lks_text token)
{
    for (; rules->pattern; rules++)
        if (memmem(rules->pattern, strlen(rules->pattern), token.data, token.size))
            return true;
    return false;
}

bool lks_reply_parser_reads(const lks_reply_parser *p, lks_text token)
{
    const lks_reply_options *o = &p->options;

    return (o->reasoning && rules_have(o->reasoning->rules, token)) ||
           (o->calls && rules_have(o->calls->rules, token));
}

void lks_reply_parser_destroy(lks_reply_parser *p)
{
    if (!p)
        return;
    forget_call(&p->call);
    lks_buf_free(&p->pending);
    json_decref(p->options.functions);
    free(p);
}
