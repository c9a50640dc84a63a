#include "text/grammar/llguidance.h"

#include <pthread.h>
#include <string.h>

#include "base/module.h"
#include "text/grammar/grammar.h"
#include "text/utf8.h"

const char lks_grammar_engine_id[] = LKS_LLGUIDANCE_SHA256;

struct lks_llguidance lks_llg;

static lks_error load_error;

static void load(void)
{
#define ENTRY(result, name, ...) {"llg_" #name, (void **)&lks_llg.name},
    const struct {
        const char *name;
        void **slot;
    } entries[] = {LLG_FUNCTIONS(ENTRY)};

    for (size_t i = 0; i < LKS_COUNT(entries); i++)
        if (lks_module_symbol("grammar", entries[i].name, entries[i].slot, &load_error) != LKS_OK)
            return;
}

lks_status lks_llguidance_load(lks_error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load);
    if (load_error.status == LKS_OK)
        return LKS_OK;
    return lks_fail(err, LKS_EUNSUPPORTED, "the grammar engine is missing: %s", load_error.message);
}

/* On one line, and without the backtrace of a panic. */
static void describe(const char *message, lks_error *err)
{
    const char *end = strstr(message, "<backtrace>");
    char line[600];
    size_t size = 0;

    for (; *message && message != end && size < sizeof line; message++) {
        const bool blank = *message == '\n' || *message == ' ';

        if (!blank || (size > 0 && line[size - 1] != ' '))
            line[size++] = (char)(blank ? ' ' : *message);
    }
    lks_error_set(err, LKS_EINVAL, "%.*s", (int)lks_utf8_valid(line, size), line);
}

lks_status lks_llguidance_check(llg_matcher *matcher, lks_error *err)
{
    const char *message = lks_llg.matcher_get_error(matcher);

    if (!message)
        return LKS_OK;
    if (strstr(message, "coerce_one_of")) /* It advises an option that would enforce less. */
        return lks_fail(err, LKS_EINVAL,
                        "\"oneOf\" cannot be enforced where its branches may overlap: use anyOf");

    describe(message, err);
    return LKS_EINVAL;
}
