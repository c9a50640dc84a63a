#include "text/jinja/jinja.h"

#include "text/jinja/eval.h"
#include "text/jinja/parser.h"

struct lks_template {
    lks_render memory; /* the compilation's, which holds the tree */
    const lks_node *body;
    lks_values names, strings; /* every identifier and string literal */
};

typedef struct {
    lks_text source;
    lks_template *template;
} compiling;

typedef struct {
    const lks_node *body;
    const json_t *variables;
    lks_buf *text;
} rendering;

static void list_words(lks_render *run, lks_text source, lks_template *template)
{
    lks_lexer lexer = lks_lexer_start(run, source);

    for (lks_lexeme word; (word = lks_lexer_next(&lexer)).kind != LKS_LEX_END;) {
        if (word.kind == LKS_LEX_NAME)
            lks_values_push(run, &template->names, LKS_STRING(word.text));
        else if (word.kind == LKS_LEX_LITERAL && word.value.type == LKS_V_STRING)
            lks_values_push(run, &template->strings, word.value);
    }
}

static void compile(lks_render *run, void *context)
{
    const compiling *c = context;
    const size_t valid = lks_utf8_valid(c->source.data, c->source.size);

    if (c->source.size > LKS_JINJA_MAX_SOURCE)
        lks_render_fail(run, LKS_EFULL, "it is larger than the limit of %d MiB",
                        LKS_JINJA_MAX_SOURCE >> 20);
    if (valid < c->source.size)
        lks_render_fail(run, LKS_EFORMAT, "it is not valid UTF-8 at byte %zu", valid);
    c->template->body = lks_parse_template(run, c->source);
    list_words(run, c->source, c->template);
}

lks_status lks_template_compile(lks_text source, lks_template **out, lks_error *err)
{
    compiling c = {source, lks_alloc(1, sizeof *c.template)};
    const lks_status rc = lks_render_guard(&c.template->memory, compile, &c, err);

    *out = rc == LKS_OK ? c.template : NULL;
    if (rc != LKS_OK)
        lks_template_destroy(c.template);
    return rc;
}

void lks_template_destroy(lks_template *template)
{
    if (template)
        lks_render_free(&template->memory);
    free(template);
}

static bool has_word(const lks_values *words, const char *word)
{
    for (size_t i = 0; i < words->count; i++)
        if (lks_text_is(words->items[i].text, word))
            return true;
    return false;
}

bool lks_template_has_name(const lks_template *template, const char *name)
{
    return has_word(&template->names, name);
}

bool lks_template_has_string(const lks_template *template, const char *string)
{
    return has_word(&template->strings, string);
}

static void render(lks_render *run, void *context)
{
    const rendering *r = context;
    lks_scope *given = lks_scope_create(run, NULL);

    given->variables = *lks_value_from_json(run, r->variables).values;
    const lks_text text = lks_execute(run, given, r->body);
    lks_buf_add(r->text, text.data, text.size);
}

lks_status lks_template_render(const lks_template *template, const json_t *variables,
                               lks_template_clock *clock, lks_buf *text, lks_error *err)
{
    rendering r = {template->body, variables, text};
    lks_render run = {.clock = clock};
    const lks_status rc = lks_render_guard(&run, render, &r, err);

    lks_render_free(&run);
    return rc;
}
