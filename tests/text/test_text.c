/* The tokenizer's C interface and the text stream, on a small SentencePiece-style vocabulary.
 * test_tokenizer.py compares the pipelines with the tokenizers library. */
#include "tests/unit.h"

#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "text/chat.h"
#include "text/detokenizer.h"
#include "text/utf8.h"

#define FFFD LKS_REPLACEMENT_CHAR

enum { END = -99, BOS = 0, EOS, SPACE, A, B, SPACE_A, AB, E2, X82, AC, NEWLINE, NUL, N_TOKENS };

static const char tokenizer_json[] =
    "{'added_tokens': [{'content': '<s>', 'special': true}, {'content': '</s>', 'special': true}],"
    " 'normalizer': {'type': 'Replace', 'pattern': {'String': ' '}, 'content': '▁'},"
    " 'pre_tokenizer': {'type': 'Split', 'pattern': {'Regex': '\\\\s*\\\\n|\\\\s+(?!\\\\S)'},"
    "  'behavior': 'Isolated'},"
    " 'decoder': {'type': 'Sequence', 'decoders': ["
    "  {'type': 'Replace', 'pattern': {'String': '▁'}, 'content': ' '}, {'type': 'ByteFallback'},"
    "  {'type': 'Fuse'}, {'type': 'Strip', 'content': ' ', 'start': 1, 'stop': 0}]},"
    " 'model': {'type': 'BPE', 'byte_fallback': true, 'merges': ['a b', '▁ a'], 'vocab': {"
    "  '<s>': 0, '</s>': 1, '▁': 2, 'a': 3, 'b': 4, '▁a': 5, 'ab': 6, '<0xE2>': 7, '<0x82>': 8,"
    "  '<0xAC>': 9, '<0x0A>': 10, '<0x00>': 11}}}";

static int load_tokenizer(void **state)
{
    char folder[] = "/tmp/lockstep-test-XXXXXX";
    lks_tokenizer *tokenizer;
    lks_error err;

    assert_non_null(mkdtemp(folder));
    assert_int_equal(lks_tokenizer_load(folder, &tokenizer, &err), LKS_ENOTFOUND);
    char *path = lks_format("%s/tokenizer.json", folder);
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    for (const char *c = tokenizer_json; *c; c++)
        fputc(*c == '\'' ? '"' : *c, file);
    fclose(file);
    const lks_status rc = lks_tokenizer_load(folder, &tokenizer, &err);
    unlink(path);
    rmdir(folder);
    free(path);
    if (rc != LKS_OK)
        fail_msg("%s", err.message);
    *state = tokenizer;
    return 0;
}

static int destroy_tokenizer(void **state)
{
    lks_tokenizer_destroy(*state);
    return 0;
}

static size_t count_ids(const int32_t *ids)
{
    size_t count = 0;

    while (ids[count] != END)
        count++;
    return count;
}

static void invalid_utf8_is_refused(void **state)
{
    static const struct {
        const char *name, *text;
        bool valid;
    } cases[] = {
        {"last character", "a\xF4\x8F\xBF\xBF", true},
        {"before the surrogates", "a\xED\x9F\xBF", true},
        {"stray continuation", "a\x80", false},
        {"cut short", "a\xE2\x82", false},
        {"overlong of two", "a\xC1\xBF", false},
        {"overlong of three", "a\xE0\x9F\xBF", false},
        {"overlong of four", "a\xF0\x8F\xBF\xBF", false},
        {"surrogate", "a\xED\xA0\x80", false},
        {"past U+10FFFF", "a\xF4\x90\x80\x80", false},
    };

    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_token_list ids = {0};
        lks_error err;
        const lks_status rc =
            lks_tokenizer_encode(*state, cases[i].text, strlen(cases[i].text), true, &ids, &err);

        if (cases[i].valid
                ? rc != LKS_OK
                : rc != LKS_EINVAL || ids.count > 0 || !strstr(err.message, "UTF-8 at byte 1"))
            fail_msg("%s: status %d", cases[i].name, rc);
        free(ids.items);
    }
}

static void encoding_appends_and_keeps_nuls(void **state)
{
    static const int32_t want[] = {B, NUL, SPACE, AB, E2, X82, AC};
    lks_token_list ids = {0};
    lks_error err;

    assert_int_equal(lks_tokenizer_encode(*state, NULL, 0, true, &ids, &err), LKS_OK);
    assert_int_equal(lks_tokenizer_encode(*state, "b\0", 2, true, &ids, &err), LKS_OK);
    assert_int_equal(lks_tokenizer_encode(*state, " ab€", 6, true, &ids, &err), LKS_OK);
    assert_int_equal(ids.count, LKS_COUNT(want));
    assert_memory_equal(ids.items, want, sizeof want);
    free(ids.items);
}

/* The pattern walks back over the whole run. The vocabulary has no tab, so one id is left. */
static void white_space_up_to_the_size_limit(void **state)
{
    char *text = memset(lks_alloc(LKS_MAX_TEXT_BYTES + 1, 1), '\t', LKS_MAX_TEXT_BYTES + 1);
    lks_token_list ids = {0};
    lks_error err;

    text[LKS_MAX_TEXT_BYTES - 1] = 'a';
    assert_int_equal(lks_tokenizer_encode(*state, text, LKS_MAX_TEXT_BYTES, true, &ids, &err),
                     LKS_OK);
    assert_int_equal(lks_tokenizer_encode(*state, text, LKS_MAX_TEXT_BYTES + 1, true, &ids, &err),
                     LKS_EINVAL);
    assert_int_equal(ids.count, 1);
    free(ids.items);
    free(text);
}

static void one_token_has_three_spellings(void **state)
{
    static const struct {
        int32_t id;
        const char *piece, *bytes, *text;
    } cases[] = {
        {SPACE_A, "▁a", " a", " a"},  {NEWLINE, "<0x0A>", "\n", "\n"},
        {E2, "<0xE2>", "\xE2", FFFD}, {EOS, "</s>", "</s>", "</s>"},
        {N_TOKENS, "", "", ""},       {-1, "", "", ""},
    };

    assert_int_equal(lks_tokenizer_size(*state), N_TOKENS);
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_text piece, bytes;
        lks_buf text = {0};

        piece.data = lks_tokenizer_piece(*state, cases[i].id, &piece.size);
        bytes.data = lks_tokenizer_bytes(*state, cases[i].id, &bytes.size);
        lks_tokenizer_text(*state, cases[i].id, &text);
        if (!lks_text_is(piece, cases[i].piece) || !lks_text_is(bytes, cases[i].bytes) ||
            !lks_text_is(lks_buf_text(&text), cases[i].text))
            fail_msg("id %d", cases[i].id);
        lks_buf_free(&text);
    }
}

static void stream_gives_final_text_only(void **state)
{
    static const struct {
        const char *name;
        int32_t prompt[12], ids[8];
        const char *deltas; /* "|" follows each push, and "!N" a stop */
        const char *stops[2];
        uint32_t min_tokens;
        bool include_stop, show_special;
    } cases[] = {
        {"first space of a text", {BOS, END}, {SPACE_A, SPACE_A, END}, .deltas = "a| a|"},
        {"first space after a prompt", {BOS, B, END}, {SPACE_A, END}, .deltas = " a|"},
        {"character in three tokens", {END}, {A, E2, X82, AC, END}, .deltas = "a|||€|"},
        {"character begun by a long prompt",
         {A, A, A, A, A, A, A, A, A, E2, X82, END},
         {AC, END},
         .deltas = "€|"},
        {"character left unfinished", {END}, {E2, X82, END}, .deltas = "||" FFFD FFFD},
        {"character interrupted", {END}, {E2, A, AC, END}, .deltas = "|" FFFD "a|" FFFD "|"},
        {"ids past the end", {N_TOKENS, END}, {N_TOKENS, INT32_MAX, -1, A, END}, .deltas = "|||a|"},
        {"special token skipped", {END}, {A, EOS, B, END}, .deltas = "a||b|"},
        {"special token shown", {END}, {A, EOS, END}, "a|</s>|", .show_special = true},
        {"stop in four tokens", {END}, {B, A, B, SPACE, A, B, END}, "b||||!0||", .stops = {"ab a"}},
        {"false start released", {END}, {A, B, B, END}, "||abb|", .stops = {"aba"}},
        {"held tail released at the end", {END}, {B, A, END}, "b||a", .stops = {"ab"}},
        {"stop inside a token", {END}, {AB, END}, "a!0|", .stops = {"b"}},
        {"stop at a byte token", {END}, {A, NEWLINE, END}, "a|!0|", .stops = {"\n"}},
        {"list order wins", {END}, {AB, END}, "a!0|", .stops = {"b", "a"}},
        {"second in the list", {END}, {A, END}, "!1|", .stops = {"b", "a"}},
        {"stop included", {END}, {B, AB, END}, "b|a!0|", {"ba"}, .include_stop = true},
        {"prompt is not searched", {A, END}, {B, END}, "b|", .stops = {"ab"}},
        {"before min_tokens", {END}, {B, A, B, END}, "b|a|!0|", {"b"}, .min_tokens = 2},
        {"across min_tokens", {END}, {A, B, END}, "|!0|", {"ab"}, .min_tokens = 1},
    };

    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_stop_string stops[2];
        lks_detokenizer_options options = {.prompt = cases[i].prompt,
                                           .prompt_count = count_ids(cases[i].prompt),
                                           .stops = stops,
                                           .min_tokens = cases[i].min_tokens,
                                           .include_stop_str_in_output = cases[i].include_stop,
                                           .skip_special_tokens = !cases[i].show_special};
        lks_buf got = {0};

        for (size_t k = 0; k < LKS_COUNT(stops) && cases[i].stops[k]; k++)
            stops[options.stop_count++] =
                (lks_stop_string){cases[i].stops[k], strlen(cases[i].stops[k])};
        lks_detokenizer *stream = lks_detokenizer_create(*state, &options);
        for (const int32_t *id = cases[i].ids; *id != END; id++) {
            const int stop = lks_detokenizer_push(stream, *id, &got);

            if (stop != LKS_NO_STOP)
                lks_buf_printf(&got, "!%d", stop);
            lks_buf_putc(&got, '|');
        }
        lks_detokenizer_finish(stream, &got);
        if (!lks_text_is(lks_buf_text(&got), cases[i].deltas))
            fail_msg("%s: got \"%s\", want \"%s\"", cases[i].name, got.data, cases[i].deltas);
        lks_detokenizer_destroy(stream);
        lks_buf_free(&got);
    }
}

static void stop_strings_have_limits(void **state)
{
    static const char zeros[LKS_MAX_STOP_BYTES + 1];
    static const struct {
        const char *name;
        lks_stop_string stop;
        size_t count;
        lks_status want;
    } cases[] = {
        {"at both limits", {zeros, LKS_MAX_STOP_BYTES}, LKS_MAX_STOP_STRINGS, LKS_OK},
        {"too long", {zeros, LKS_MAX_STOP_BYTES + 1}, 1, LKS_EINVAL},
        {"too many", {"a", 1}, LKS_MAX_STOP_STRINGS + 1, LKS_EINVAL},
        {"empty", {"", 0}, 1, LKS_EINVAL},
        {"half a character", {"\xE2\x82", 2}, 1, LKS_EINVAL},
    };
    lks_stop_string stops[LKS_MAX_STOP_STRINGS + 1];
    lks_error err;

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        for (size_t k = 0; k < cases[i].count; k++)
            stops[k] = cases[i].stop;
        if (lks_stops_check(stops, cases[i].count, &err) != cases[i].want)
            fail_msg("%s", cases[i].name);
    }
}

typedef struct {
    const lks_tokenizer *tokenizer;
    const lks_chat *chat;
    int lines, right;
} job;

static void *render_and_encode(void *context)
{
    job *j = context;
    json_t *messages = json_pack("[{si}]", "n", j->lines);

    for (int i = 0; i < 500; i++) {
        lks_token_list ids = {0};
        lks_buf text = {0};
        lks_error err;

        j->right +=
            lks_chat_render(j->chat, &(lks_chat_request){.messages = messages}, &text, &err) ==
                LKS_OK &&
            lks_tokenizer_encode(j->tokenizer, text.data, text.size, false, &ids, &err) == LKS_OK &&
            ids.count == 1U + j->lines && ids.items[0] == AB && ids.items[j->lines] == NEWLINE;
        free(ids.items);
        lks_buf_free(&text);
    }
    json_decref(messages);
    return NULL;
}

static void threads_share_a_template_and_a_tokenizer(void **state)
{
    pthread_t threads[4];
    job jobs[LKS_COUNT(threads)];
    lks_chat *chat;
    lks_error err;

    assert_int_equal(
        lks_chat_load("/nonexistent", "{{ 'a' 'b' + '\n' * messages[0].n }}", &chat, &err), LKS_OK);
    for (size_t i = 0; i < LKS_COUNT(threads); i++) {
        jobs[i] = (job){*state, chat, (int)i + 1, 0};
        assert_int_equal(pthread_create(&threads[i], NULL, render_and_encode, &jobs[i]), 0);
    }
    for (size_t i = 0; i < LKS_COUNT(threads); i++) {
        pthread_join(threads[i], NULL);
        assert_int_equal(jobs[i].right, 500);
    }
    lks_chat_destroy(chat);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(invalid_utf8_is_refused),
        cmocka_unit_test(encoding_appends_and_keeps_nuls),
        cmocka_unit_test(white_space_up_to_the_size_limit),
        cmocka_unit_test(one_token_has_three_spellings),
        cmocka_unit_test(stream_gives_final_text_only),
        cmocka_unit_test(stop_strings_have_limits),
        cmocka_unit_test(threads_share_a_template_and_a_tokenizer),
    };

    return cmocka_run_group_tests(tests, load_tokenizer, destroy_tokenizer);
}
