/* Parts: a --config file, and then the other arguments of `lockstep serve`, one a part. */
#include "cli/arguments.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_ARGUMENTS = 32 };

static void check_names(const lks_names *names)
{
    assert(names->count >= 0 && names->count <= LKS_MAX_NAMES);
    for (int i = 0; i < names->count; i++)
        assert(names->items[i][0] && fuzz_is_utf8(lks_text_of(names->items[i])));
}

static void check_accepted(const lks_arguments *a)
{
    assert(a->problems.count == 0 && a->options.model[0]);
    assert(a->options.gpu_memory_utilization > 0 && a->options.gpu_memory_utilization <= 1);
    assert(!a->options.draft_model || !a->options.ngram);
    check_names(&a->serve.api_keys);
    check_names(&a->serve.served_model_names);
    check_names(&a->serve.allowed_origins);
}

void fuzz_one(lks_text input)
{
    static const char config_flag[] = "--config";
    const lks_text config = fuzz_part(&input);
    lks_words words = {0};
    lks_arguments arguments;
    lks_error err = {0};

    LKS_PUSH(&words, lks_strdup("lockstep"));
    LKS_PUSH(&words, lks_strdup("serve"));
    fuzz_file("serve.yaml", config);
    if (config.size > 0)
        LKS_PUSH(&words, lks_format("%s=%s/serve.yaml", config_flag, fuzz_folder()));
    while (input.size > 0 && words.count < MAX_ARGUMENTS) {
        const lks_text part = fuzz_part(&input);

        /* Another --config could name any file of the host. */
        if (lks_text_find(part, 0, lks_text_of(config_flag)) == part.size)
            LKS_PUSH(&words, lks_format("%.*s", (int)part.size, part.data));
    }
    if (fuzz_ok(lks_arguments_parse((int)words.count, words.items, &arguments, &err), &err) &&
        !arguments.help && !arguments.version)
        check_accepted(&arguments);
    lks_arguments_free(&arguments);
    lks_words_free(&words);
}
