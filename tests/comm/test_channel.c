#include <endian.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <zmq.h>

#include "base/mem.h"
#include "comm/channel.h"
#include "tests/comm/check.h"

enum { RANKS = 3, PATIENCE_MS = 20000, MANY = 5000 /* past ZeroMQ's default queues */ };

typedef struct {
    char folder[32], address[64];
    lks_channel *channel;
    lks_link *links[RANKS];
} fixture;

static int set_up(void **state)
{
    fixture *f = lks_alloc(1, sizeof *f);

    *f = (fixture){.folder = "/tmp/lockstep-test-XXXXXX"};
    *state = f;
    if (!mkdtemp(f->folder))
        return -1;
    snprintf(f->address, sizeof f->address, "ipc://%s/steps", f->folder);
    return lks_channel_open(f->address, RANKS, &f->channel, &err) == LKS_OK ? 0 : -1;
}

static int tear_down(void **state)
{
    fixture *f = *state;

    for (int rank = 0; rank < RANKS; rank++)
        lks_link_close(f->links[rank]);
    lks_channel_close(f->channel);
    unlink(f->address + strlen("ipc://"));

    const int rc = rmdir(f->folder);
    free(f);
    return rc;
}

static lks_status send_step(fixture *f, uint64_t number, size_t n_pages, uint32_t *pages)
{
    Lks__Wire__Step step = LKS__WIRE__STEP__INIT;
    Lks__Wire__Command command = LKS__WIRE__COMMAND__INIT;

    step.number = number;
    step.n_pages = n_pages;
    step.pages = pages;
    command.kind_case = LKS__WIRE__COMMAND__KIND_STEP;
    command.step = &step;
    return lks_channel_broadcast(f->channel, &command, &err);
}

static void send_done(lks_link *link, uint64_t number)
{
    Lks__Wire__StepDone done = LKS__WIRE__STEP_DONE__INIT;
    Lks__Wire__Report report = LKS__WIRE__REPORT__INIT;

    done.number = number;
    report.kind_case = LKS__WIRE__REPORT__KIND_STEP_DONE;
    report.step_done = &done;
    assert_ok(lks_link_send(link, &report, &err));
}

/* Returns the step's number. */
static uint64_t receive_step(lks_link *link)
{
    Lks__Wire__Command *command;

    assert_ok(lks_link_receive(link, -1, PATIENCE_MS, &command, &err));

    const uint64_t number = command ? command->step->number : 0;
    lks__wire__command__free_unpacked(command, NULL);
    return number;
}

/* Returns the step's number, or 0 if no report came. */
static uint64_t receive_done(fixture *f, int timeout_ms, uint32_t *rank)
{
    Lks__Wire__Report *report;

    assert_ok(lks_channel_receive(f->channel, -1, timeout_ms, &report, &err));
    *rank = report ? report->rank : 0;

    const uint64_t number = report ? report->step_done->number : 0;
    lks__wire__report__free_unpacked(report, NULL);
    return number;
}

/* The rank connects and reports step 1. */
static void join(fixture *f, int rank)
{
    uint32_t from;

    assert_ok(lks_link_open(f->address, rank, &f->links[rank], &err));
    send_done(f->links[rank], 1);
    assert_int_equal(receive_done(f, PATIENCE_MS, &from), 1);
    assert_int_equal(from, rank);
}

static void expect_error(const char *name, lks_status status, const char *message)
{
    if (status == LKS_OK || !strstr(err.message, message))
        fail_msg("%s: got \"%s\", want \"%s\"", name, status ? err.message : "no error", message);
}

static void late_and_slow_ranks_get_every_command_in_order(void **state)
{
    static uint32_t pages[256];
    fixture *f = *state;
    uint64_t sent = 0;

    for (int rank = 0; rank <= RANKS; rank++) {
        for (int i = 0; i < MANY; i++)
            assert_ok(send_step(f, ++sent, LKS_COUNT(pages), pages));
        if (rank < RANKS)
            join(f, rank);
    }
    for (int rank = 0; rank < RANKS; rank++) {
        for (uint64_t number = 1; number <= sent; number++)
            assert_int_equal(receive_step(f->links[rank]), number);
    }
}

static void reports_outlive_their_link_and_wait_for_a_late_coordinator(void **state)
{
    fixture *f = *state;
    uint64_t last[RANKS] = {0};

    lks_channel_close(f->channel);
    f->channel = NULL;
    for (int rank = 0; rank < RANKS; rank++) {
        assert_ok(lks_link_open(f->address, rank, &f->links[rank], &err));
        for (int number = 1; number <= MANY; number++)
            send_done(f->links[rank], number);
    }
    assert_ok(lks_channel_open(f->address, RANKS, &f->channel, &err));
    for (int i = 0; i < RANKS * MANY; i++) {
        uint32_t rank;
        const uint64_t number = receive_done(f, PATIENCE_MS, &rank);

        assert_int_equal(number, ++last[rank]);
        lks_link_close(f->links[rank]);
        f->links[rank] = NULL;
    }
}

static void a_gap_in_the_steps_is_an_error_both_ways(void **state)
{
    fixture *f = *state;
    Lks__Wire__Command *command;
    Lks__Wire__Report *report;

    join(f, 2);
    assert_ok(send_step(f, 1, 0, NULL));
    assert_ok(send_step(f, 3, 0, NULL));
    assert_int_equal(receive_step(f->links[2]), 1);
    expect_error("skipped", lks_link_receive(f->links[2], -1, PATIENCE_MS, &command, &err),
                 "step 3 arrived where 2 was due");
    assert_null(command);

    send_done(f->links[2], 1);
    expect_error("repeated", lks_channel_receive(f->channel, -1, PATIENCE_MS, &report, &err),
                 "from rank 2: step 1 arrived where 2 was due");
    assert_null(report);
}

static void bad_messages_are_errors(void **state)
{
    static const struct {
        const char *name;
        bool joins; /* as rank 1, first */
        uint64_t number, rank;
        size_t size; /* the header has 16 bytes, and 0xff follows it */
        const char *message;
    } cases[] = {
        {"too short", false, 0, 0, 15, "not Lockstep's"},
        {"rank past the group", false, 0, RANKS, 16, "claims rank 3 in a group of 3"},
        {"rank taken", true, 0, 1, 16, "two workers claim rank 1"},
        {"never joined", false, 5, 1, 16, "rank 1's connection was broken"},
        {"message lost", true, 2, 1, 16, "report 2 arrived where 1 was due"},
        {"damaged body", true, 1, 1, 17, "a damaged Report"},
    };
    fixture *f = *state;

    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        const uint64_t greeting[] = {0, htole64(1)};
        const uint64_t frame[] = {htole64(cases[i].number), htole64(cases[i].rank), UINT64_MAX};
        void *context = zmq_ctx_new(), *socket = zmq_socket(context, ZMQ_DEALER);
        Lks__Wire__Report *report;

        assert_int_equal(zmq_connect(socket, f->address), 0);
        if (cases[i].joins)
            zmq_send(socket, greeting, sizeof greeting, 0);
        zmq_send(socket, frame, cases[i].size, 0);
        expect_error(cases[i].name, lks_channel_receive(f->channel, -1, PATIENCE_MS, &report, &err),
                     cases[i].message);
        zmq_close(socket);
        zmq_ctx_term(context);
        lks_channel_close(f->channel);
        assert_ok(lks_channel_open(f->address, RANKS, &f->channel, &err));
    }
}

static void a_large_command_arrives_and_one_past_the_limit_is_refused(void **state)
{
    enum { LARGE = 4 << 20, TOO_MANY = LKS_MAX_MESSAGE_BYTES };
    fixture *f = *state;
    uint32_t *pages = lks_alloc(TOO_MANY, sizeof *pages); /* mostly never touched */
    Lks__Wire__Command *command;

    for (uint32_t i = 0; i < LARGE; i++)
        pages[i] = i * 2654435761U;
    join(f, 0);
    assert_ok(send_step(f, 1, LARGE, pages));
    assert_ok(lks_link_receive(f->links[0], -1, PATIENCE_MS, &command, &err));
    assert_true(command && command->step->n_pages == LARGE &&
                memcmp(command->step->pages, pages, LARGE * sizeof *pages) == 0);
    lks__wire__command__free_unpacked(command, NULL);

    expect_error("too large", send_step(f, 2, TOO_MANY, pages),
                 "passes the step channel's 256 MiB");
    free(pages);
}

static void a_wait_ends_for_the_wake_descriptor_but_commands_come_first(void **state)
{
    fixture *f = *state;
    const int wake = eventfd(1, 0);
    Lks__Wire__Command *command;

    join(f, 0);
    assert_ok(lks_link_receive(f->links[0], wake, LKS_WAIT_FOREVER, &command, &err));
    assert_null(command);
    assert_ok(lks_link_receive(f->links[0], -1, 20, &command, &err));
    assert_null(command);

    assert_ok(send_step(f, 1, 0, NULL));
    for (int ms = 0; ms < PATIENCE_MS && !command; ms++, usleep(1000))
        assert_ok(lks_link_receive(f->links[0], wake, LKS_WAIT_FOREVER, &command, &err));
    assert_non_null(command);
    lks__wire__command__free_unpacked(command, NULL);
    close(wake);
}

static void an_event_loop_misses_no_report(void **state)
{
    fixture *f = *state;
    struct pollfd item = {.fd = lks_channel_fd(f->channel), .events = POLLIN};
    uint32_t rank;

    join(f, 0);
    for (uint64_t number = 2; number < 200; number++) {
        uint64_t got;

        send_done(f->links[0], number);
        assert_ok(send_step(f, number - 1, 0, NULL));
        while ((got = receive_done(f, 0, &rank)) == 0)
            assert_int_equal(poll(&item, 1, PATIENCE_MS), 1);
        assert_int_equal(got, number);
    }
    assert_int_equal(receive_done(f, 0, &rank), 0);
    assert_int_equal(poll(&item, 1, 20), 0);
}

static void a_rank_that_left_is_named_and_the_others_still_hear(void **state)
{
    fixture *f = *state;
    lks_status rc = LKS_OK;
    uint64_t sent = 0;

    join(f, 0);
    join(f, 1);
    lks_link_close(f->links[0]);
    f->links[0] = NULL;
    for (; sent < PATIENCE_MS && rc == LKS_OK; usleep(1000))
        rc = send_step(f, ++sent, 0, NULL);
    expect_error("left", rc, "rank 0 has left");
    for (uint64_t number = 1; number <= sent; number++)
        assert_int_equal(receive_step(f->links[1]), number);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(late_and_slow_ranks_get_every_command_in_order),
        TEST(reports_outlive_their_link_and_wait_for_a_late_coordinator),
        TEST(a_gap_in_the_steps_is_an_error_both_ways),
        TEST(bad_messages_are_errors),
        TEST(a_large_command_arrives_and_one_past_the_limit_is_refused),
        TEST(a_wait_ends_for_the_wake_descriptor_but_commands_come_first),
        TEST(an_event_loop_misses_no_report),
        TEST(a_rank_that_left_is_named_and_the_others_still_hear),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
