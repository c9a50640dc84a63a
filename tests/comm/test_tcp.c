/* The step channel over TCP, on loopback: who gets in, and what a loss looks like. */
#include <arpa/inet.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/mem.h"
#include "base/thread.h"
#include "comm/channel.h"
#include "tests/comm/check.h"

enum { RANKS = 2, TICKET = 77, PATIENCE_MS = 20000 };
enum { BEFORE_TIMEOUT = 8 }; /* seconds, in which no handshake times out */

#define DIGITS "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f"

typedef struct {
    lks_tcp tcp;
    lks_channel *channel;
    lks_link *links[RANKS];
} fixture;

static void expect_error(const char *name, lks_status status, const char *message)
{
    if (status == LKS_OK || !strstr(err.message, message))
        fail_msg("%s: got \"%s\", want \"%s\"", name, status ? err.message : "no error", message);
}

static lks_status load_keys(const char *text, mode_t mode, lks_keys *out)
{
    char path[] = "/tmp/lockstep-test-XXXXXX";
    const int fd = mkstemp(path);

    assert_int_equal(write(fd, text, strlen(text)), strlen(text));
    fchmod(fd, mode);
    close(fd);

    const lks_status rc = lks_keys_load(path, out, &err);
    unlink(path);
    return rc;
}

static int set_up(void **state)
{
    fixture *f = lks_alloc(1, sizeof *f);

    *state = f;
    f->tcp = (lks_tcp){.address.host = "127.0.0.1", .timeout = 60, .build = "b", .ticket = TICKET};
    assert_ok(load_keys(DIGITS, 0600, &f->tcp.keys));
    assert_ok(lks_channel_open_tcp(&f->tcp, RANKS, true, &f->channel, &err));
    f->tcp.address.port = lks_channel_port(f->channel);
    return 0;
}

static int tear_down(void **state)
{
    fixture *f = *state;

    for (int rank = 0; rank < RANKS; rank++)
        lks_link_close(f->links[rank]);
    lks_channel_close(f->channel);
    free(f);
    return 0;
}

static void serve_briefly(fixture *f)
{
    Lks__Wire__Report *report;

    assert_ok(lks_channel_receive(f->channel, -1, 2, &report, &err));
    assert_null(report);
}

typedef struct {
    lks_tcp *tcp;
    int rank, ranks;
    lks_link **link;
    lks_error err;
    atomic_bool done;
} attempt;

static void *run_attempt(void *argument)
{
    attempt *a = argument;

    lks_link_open_tcp(a->tcp, a->rank, a->ranks, PATIENCE_MS, a->link, &a->err);
    a->done = true;
    return NULL;
}

static lks_status try_to_join(fixture *f, lks_tcp *tcp, int rank, int ranks, lks_link **link)
{
    attempt a = {.tcp = tcp, .rank = rank, .ranks = ranks, .link = link};
    pthread_t thread;

    assert_ok(lks_start_thread(&thread, run_attempt, &a, &err));
    while (!a.done)
        serve_briefly(f);
    pthread_join(thread, NULL);
    err = a.err;
    return err.status;
}

static void join(fixture *f, int rank)
{
    assert_ok(try_to_join(f, &f->tcp, rank, RANKS, &f->links[rank]));
}

/* Sends `count` numbers to every rank, and has rank 1 send them back. */
static void echo(fixture *f, size_t count)
{
    uint32_t *numbers = lks_alloc(count, sizeof *numbers);
    Lks__Wire__Step step = LKS__WIRE__STEP__INIT;
    Lks__Wire__StepDone done = LKS__WIRE__STEP_DONE__INIT;
    Lks__Wire__Command sent = LKS__WIRE__COMMAND__INIT, *command;
    Lks__Wire__Report answer = LKS__WIRE__REPORT__INIT, *report;

    for (uint32_t i = 0; i < count; i++)
        numbers[i] = i * 2654435761U;
    step.number = done.number = 1;
    step.n_pages = done.n_ranks = count;
    step.pages = numbers;
    sent.kind_case = LKS__WIRE__COMMAND__KIND_STEP;
    sent.step = &step;
    assert_ok(lks_channel_broadcast(f->channel, &sent, &err));
    assert_ok(lks_link_receive(f->links[1], -1, PATIENCE_MS, &command, &err));
    assert_true(command && command->step->n_pages == count);
    done.ranks = command ? command->step->pages : NULL;
    answer.kind_case = LKS__WIRE__REPORT__KIND_STEP_DONE;
    answer.step_done = &done;
    assert_ok(lks_link_send(f->links[1], &answer, &err));
    assert_ok(lks_channel_receive(f->channel, -1, PATIENCE_MS, &report, &err));
    assert_true(report && report->step_done->n_ranks == count &&
                memcmp(report->step_done->ranks, numbers, count * sizeof *numbers) == 0);
    lks__wire__command__free_unpacked(command, NULL);
    lks__wire__report__free_unpacked(report, NULL);
    free(numbers);
}

static void rank_0_gets_the_ticket_and_long_messages_pass(void **state)
{
    fixture *f = *state;

    f->tcp.ticket = 0;
    join(f, 0);
    assert_int_equal(f->tcp.ticket, TICKET);
    join(f, 1);
    echo(f, 300000);
}

static void wrong_workers_are_refused_and_harm_nothing(void **state)
{
    fixture *f = *state;
    const lks_key_pair *const c = &f->tcp.keys.coordinator, *const w = &f->tcp.keys.worker;
    const struct {
        const char *name;
        const lks_key_pair *coordinator, *worker;
        const char *build;
        uint32_t ticket;
        int rank, ranks;
        const char *message;
    } cases[] = {
        {"expects another coordinator", w, w, "b", TICKET, 1, RANKS, "is not the coordinator's"},
        {"has only the public key", c, c, "b", TICKET, 1, RANKS, "is not the coordinator's"},
        {"another build", c, w, "c", TICKET, 1, RANKS, "build c, and the coordinator is b"},
        {"another size", c, w, "b", TICKET, 1, 3, "one of 3 ranks"},
        {"stale", c, w, "b", TICKET - 1, 1, RANKS, "or an earlier one"},
        {"no ticket", c, w, "b", 0, 1, RANKS, "another group"},
        {"second job", c, w, "b", 0, 0, RANKS, "has its workers already"},
        {"rank taken", c, w, "b", TICKET, 0, RANKS, "two workers claim rank 0"},
        {"rank past the group", c, w, "b", TICKET, 9, RANKS, "claims rank 9"},
    };

    join(f, 0);
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_tcp tcp = f->tcp;
        lks_link *link;

        tcp.build = cases[i].build;
        tcp.ticket = cases[i].ticket;
        tcp.keys = (lks_keys){*cases[i].coordinator, *cases[i].worker};
        expect_error(cases[i].name, try_to_join(f, &tcp, cases[i].rank, cases[i].ranks, &link),
                     cases[i].message);
    }
    join(f, 1); /* likely on a descriptor that one of those had */
    echo(f, 1);
}

static int connect_stranger(const fixture *f)
{
    const struct sockaddr_in to = {
        AF_INET, htons((uint16_t)f->tcp.address.port), {htonl(INADDR_LOOPBACK)}, {0}};
    const int fd = socket(AF_INET, SOCK_STREAM, 0);

    assert_int_equal(connect(fd, (const struct sockaddr *)&to, sizeof to), 0);
    return fd;
}

/* Returns whether the channel hangs up in this time, and closes `fd`. */
static bool is_cut_off(fixture *f, int fd, double seconds)
{
    const double deadline = lks_now() + seconds;
    struct pollfd item = {.fd = fd, .events = POLLRDHUP};

    while (poll(&item, 1, 0) == 0 && lks_now() < deadline)
        serve_briefly(f);
    close(fd);
    return item.revents != 0;
}

static bool hangs_up_on(fixture *f, const void *bytes, size_t size)
{
    const int fd = connect_stranger(f);

    assert_int_equal(write(fd, bytes, size), size);
    return is_cut_off(f, fd, BEFORE_TIMEOUT);
}

static void strangers_are_cut_off_before_they_cost_memory(void **state)
{
    /* ZMTP 3's greeting, and the head of a command of 1 MiB. */
    static const uint8_t large[73] = {0xff, [9] = 0x7f, 3,   0,        'C',        'U',
                                      'R',  'V',        'E', [64] = 6, [70] = 0x10};
    static const uint8_t plain[64] = {0xff, [9] = 0x7f, 3, 0, 'N', 'U', 'L', 'L'};
    static const char http[] = "GET / HTTP/1.1\r\n\r\n";
    fixture *f = *state;

    join(f, 0);
    join(f, 1);
    assert_true(hangs_up_on(f, large, sizeof large));
    assert_true(hangs_up_on(f, plain, sizeof plain));
    assert_true(hangs_up_on(f, http, strlen(http)));
    echo(f, 1);
}

static void idle_strangers_make_room_and_ranks_stay(void **state)
{
    enum { EXCESS = 20 };
    fixture *f = *state;
    int fds[EXCESS + LKS_MAX_STRANGERS];

    join(f, 0);
    for (size_t i = 0; i < LKS_COUNT(fds); i++)
        fds[i] = connect_stranger(f);
    join(f, 1); /* which takes the place of one more */
    for (size_t i = 0; i < LKS_COUNT(fds); i++) {
        const bool old = i <= EXCESS;

        if (is_cut_off(f, fds[i], old ? BEFORE_TIMEOUT : 0) != old)
            fail_msg("stranger %zu is %s", i, old ? "still there" : "gone");
    }
    echo(f, 1);
}

static void each_end_notices_a_loss(void **state)
{
    fixture *f = *state;
    Lks__Wire__Report *report;

    join(f, 0);
    join(f, 1);
    lks_link_close(f->links[1]);
    f->links[1] = NULL;
    expect_error("rank", lks_channel_receive(f->channel, -1, PATIENCE_MS, &report, &err),
                 "rank 1 is lost");
    lks_channel_close(f->channel);
    f->channel = NULL;
    assert_true(lks_link_await_loss(f->links[0], -1, LKS_WAIT_FOREVER));
}

static void key_files(void **state)
{
    static const struct {
        const char *name, *text;
        mode_t mode;
        const char *message;
    } cases[] = {
        {"for a group", DIGITS "\n", 0440, NULL},
        {"from an editor", "\xEF\xBB\xBF " DIGITS "\r\n\r\n", 0600, NULL},
        {"for everyone", DIGITS, 0604, "open to every user"},
        {"empty", "", 0600, "64 hexadecimal digits"},
        {"long", DIGITS "0", 0600, "64 hexadecimal digits"},
        {"two keys", DIGITS "\n" DIGITS, 0600, "64 hexadecimal digits"},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_keys keys = {0};
        const lks_status rc = load_keys(cases[i].text, cases[i].mode, &keys);

        if (cases[i].message) {
            expect_error(cases[i].name, rc, cases[i].message);
        } else { /* from Python's hmac, in RFC 32's Z85 */
            assert_string_equal(keys.coordinator.secret,
                                "rd9>O[xRc^-b!xIZ-XUYhJ@U?+3NWSh26:Aly<YX");
            assert_string_equal(keys.worker.secret, "mO5Vo}{#r1%03=N>9rN1dXunWm2lq<y$UnJb*0&V");
        }
    }
}

static void addresses(void **state)
{
    static const struct {
        const char *text;
        int port; /* 0 if it is refused */
    } cases[] = {
        {"node-1.example:29500", 29500},
        {"[::1]:1", 1},
        {"0.0.0.0:65535", 65535},
        {"node", 0},
        {"node:", 0},
        {":1", 0},
        {"node:0", 0},
        {"node:65536", 0},
        {"node:4294967297", 0},
        {"node:+1", 0},
        {"::1:1", 0},
        {"[:1", 0},
        {"[]:1", 0},
        {"a;b:1", 0},
        {"-a:1", 0},
        {"tcp://node:1", 0},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_address address;
        const int port =
            lks_address_parse(cases[i].text, &address, &err) == LKS_OK ? address.port : 0;

        if (port != cases[i].port)
            fail_msg("%s: got port %d, want %d", cases[i].text, port, cases[i].port);
    }
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(rank_0_gets_the_ticket_and_long_messages_pass),
        TEST(wrong_workers_are_refused_and_harm_nothing),
        TEST(strangers_are_cut_off_before_they_cost_memory),
        TEST(idle_strangers_make_room_and_ranks_stay),
        TEST(each_end_notices_a_loss),
        cmocka_unit_test(key_files),
        cmocka_unit_test(addresses),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
