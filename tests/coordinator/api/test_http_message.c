/* Request framing against RFC 9112. The routes are tested in tests/e2e/openai_api. */
#include "coordinator/api/http/message.h"
#include "tests/unit.h"

#define POST "POST /p HTTP/1.1\r\n"
#define CHUNKED POST "Transfer-Encoding: chunked\r\n\r\n"

/* `outcome` is the method, path, body and unread rest, or a status, or "more". */
static const struct {
    const char *name, *bytes, *outcome;
} cases[] = {
    {"no body", "GET /p HTTP/1.1\r\nHost: h\r\n\r\n", "GET /p [] []"},
    {"query", "GET /p?a=b HTTP/1.1\r\n\r\n", "GET /p [] []"},
    {"absolute form", "GET http://h:1/p HTTP/1.1\r\n\r\n", "GET /p [] []"},
    {"empty lines first", "\r\n\r\nGET /p HTTP/1.1\r\n\r\n", "GET /p [] []"},
    {"head with bare line feeds", "GET /p HTTP/1.1\nA: b\n\n", "GET /p [] []"},
    {"old version", "GET /p HTTP/1.0\r\n\r\n", "GET /p [] [] close"},
    {"close in a list", POST "connection: TE, Close\r\n\r\n", "POST /p [] [] close"},
    {"upgrade", POST "Connection: Upgrade\r\nUpgrade: h2c\r\n\r\n", "POST /p [] []"},
    {"length", POST "content-length:\t3 \r\n\r\na\r\nGET", "POST /p [a\r\n] [GET]"},
    {"chunks", CHUNKED "1\r\na\r\nA ;x=y\r\n0123456789\r\n0\r\n\r\nG", "POST /p [a0123456789] [G]"},
    {"trailer", CHUNKED "0\r\nContent-Length: 1\r\n\r\nG", "POST /p [] [G]"},
    {"head cut short", POST "A: b\r\n\r", "more"},
    {"body cut short", POST "Content-Length: 3\r\n\r\nab", "more"},
    {"trailer cut short", CHUNKED "0\r\n", "more"},

    {"no version", "GET /p\r\n\r\n", "400"},
    {"space in the path", "GET /a b HTTP/1.1\r\n\r\n", "400"},
    {"later version", "GET /p HTTP/3.0\r\n\r\n", "505"},
    {"header without a colon", POST "Host\r\n\r\n", "400"},
    {"space before the colon", POST "Content-Length : 1\r\n\r\na", "400"},
    {"folded header", POST "A: b\r\n c: d\r\n\r\n", "400"},
    {"carriage return in a value", POST "A: b\rC: d\r\n\r\n", "400"},
    {"escape in a value", POST "A: \x1b[2J\r\n\r\n", "400"},
    {"signed length", POST "Content-Length: +1\r\n\r\na", "400"},
    {"empty length", POST "Content-Length:\r\n\r\n", "400"},
    {"list of lengths", POST "Content-Length: 1, 1\r\n\r\na", "400"},
    {"two lengths", POST "Content-Length: 1\r\nContent-Length: 2\r\n\r\nab", "400"},
    {"length and chunks", POST "Content-Length: 0\r\nTransfer-Encoding: chunked\r\n\r\n", "400"},
    {"another coding", POST "Transfer-Encoding: gzip, chunked\r\n\r\n", "400"},
    {"chunks in the old version", "POST /p HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n", "400"},
    {"size with a prefix", CHUNKED "0x1\r\na\r\n0\r\n\r\n", "400"},
    {"size past 64 bits", CHUNKED "10000000000000001\r\na\r\n0\r\n\r\n", "400"},
    {"size with a bare line feed", CHUNKED "1\na\r\n0\r\n\r\n", "400"},
    {"chunk longer than its size", CHUNKED "1\r\nab\r\n0\r\n\r\n", "400"},
};

/* Hands over the bytes `step` at a time. */
static lks_buf outcome_of(lks_text bytes, size_t step)
{
    lks_http_progress progress = LKS_HTTP_MORE;
    lks_http_message m = {0};
    lks_http_fault fault;
    lks_buf outcome = {0};
    size_t at = 0;

    while (progress == LKS_HTTP_HEAD || (progress == LKS_HTTP_MORE && at < bytes.size)) {
        lks_text input = lks_text_slice(bytes, at, LKS_MIN(at + step, bytes.size));

        progress = lks_http_read(&m, &input, &fault);
        at = (size_t)(input.data - bytes.data);
    }
    if (progress == LKS_HTTP_WHOLE)
        lks_buf_printf(&outcome, "%s %s [%s] [%s]%s", m.method, m.path, lks_buf_text(&m.body).data,
                       bytes.data + at, m.keep_alive ? "" : " close");
    else if (progress == LKS_HTTP_FAULT)
        lks_buf_printf(&outcome, "%d", fault.status);
    else
        lks_buf_puts(&outcome, "more");
    lks_http_message_free(&m);
    return outcome;
}

static void a_request_reads_the_same_in_pieces_of_any_size(void **state)
{
    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        for (size_t step = 1; step <= strlen(cases[i].bytes); step++) {
            lks_buf got = outcome_of(lks_text_of(cases[i].bytes), step);

            if (strcmp(got.data, cases[i].outcome) != 0)
                fail_msg("%s, by %zu: got '%s'", cases[i].name, step, got.data);
            lks_buf_free(&got);
        }
    }
}

static void so_does_one_with_any_byte_damaged(void **state)
{
    static const char damage[] = "\r\n :;0f\t\x80"; /* and its NUL */

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        for (size_t k = 0; k < strlen(cases[i].bytes) * sizeof damage; k++) {
            lks_buf bytes = {0};

            lks_buf_puts(&bytes, cases[i].bytes);
            bytes.data[k / sizeof damage] = damage[k % sizeof damage];

            lks_buf whole = outcome_of(lks_buf_text(&bytes), bytes.size);
            lks_buf pieces = outcome_of(lks_buf_text(&bytes), 1);

            if (strcmp(whole.data, pieces.data) != 0)
                fail_msg("%s, damage %zu: '%s' and '%s'", cases[i].name, k, whole.data,
                         pieces.data);
            lks_buf_free(&bytes);
            lks_buf_free(&whole);
            lks_buf_free(&pieces);
        }
    }
}

static void what_repeats_for_ever_is_cut_off(void **state)
{
    static const struct {
        const char *name, *start, *repeated, *status;
    } rows[] = {
        {"path", "GET /", "aa", "431"},
        {"headers", POST, "A: b\r\n", "431"},
        {"trailers", CHUNKED "0\r\n", "A: b\r\n", "431"},
        {"chunk extension", CHUNKED "1;", "a", "400"},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(rows); i++) {
        lks_buf bytes = {0};

        lks_buf_puts(&bytes, rows[i].start);
        while (bytes.size < (size_t)2 * LKS_MAX_HEAD_BYTES)
            lks_buf_puts(&bytes, rows[i].repeated);

        lks_buf got = outcome_of(lks_buf_text(&bytes), 1000);

        if (strcmp(got.data, rows[i].status) != 0)
            fail_msg("%s: got '%s'", rows[i].name, got.data);
        lks_buf_free(&bytes);
        lks_buf_free(&got);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_request_reads_the_same_in_pieces_of_any_size),
        cmocka_unit_test(so_does_one_with_any_byte_damaged),
        cmocka_unit_test(what_repeats_for_ever_is_cut_off),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
