/* A client of PyTorch's TCPStore, as far as it takes to read one key. A query is a byte for its
 * kind and then its arguments. Numbers are in the host's order, and a string follows its 64-bit
 * length. */
#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/buf.h"
#include "comm/trainer.h"

enum { VALIDATE = 0, GET = 3, ADD = 4, WAIT = 6 };
enum { MAGIC = 0x3C85F7CE, MAX_VALUE_BYTES = 4096, WAITS_BETWEEN_TRIES = 50 };

/* The trainer waits until as many have added to the first as the group has ranks. */
static const char count_key[] = "init/", id_key[] = "/broadcast_from/0/0";

typedef struct {
    int fd;
    lks_patience patience;
} store;

static lks_status await(const store *s, short events, lks_error *err)
{
    while (poll(&(struct pollfd){s->fd, events, 0}, 1, 0) <= 0)
        LKS_TRY(s->patience.wait(s->patience.context, err));
    return LKS_OK;
}

/* Leaves s->fd at -1 if nothing listens there. */
static lks_status try_address(store *s, const struct addrinfo *address, lks_error *err)
{
    int refusal = 0;

    s->fd = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (connect(s->fd, address->ai_addr, address->ai_addrlen) == 0 || errno == EINPROGRESS) {
        LKS_TRY(await(s, POLLOUT, err));
        getsockopt(s->fd, SOL_SOCKET, SO_ERROR, &refusal, &(socklen_t){sizeof refusal});
        if (!refusal)
            return LKS_OK;
    }
    close(s->fd);
    s->fd = -1;
    return LKS_OK;
}

/* A trainer makes its request first, and only then listens. */
static lks_status keep_trying(store *s, const struct addrinfo *addresses, lks_error *err)
{
    for (;;) {
        for (const struct addrinfo *address = addresses; address; address = address->ai_next) {
            LKS_TRY(try_address(s, address, err));
            if (s->fd >= 0)
                return LKS_OK;
        }
        for (int i = 0; i < WAITS_BETWEEN_TRIES; i++)
            LKS_TRY(s->patience.wait(s->patience.context, err));
    }
}

static lks_status connect_to(store *s, const char *host, int port, lks_error *err)
{
    struct addrinfo *addresses;
    char service[16];

    snprintf(service, sizeof service, "%d", port);

    const int result =
        getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &addresses);
    if (result != 0)
        return lks_fail(err, LKS_ENOTFOUND, "%s", gai_strerror(result));

    const lks_status rc = keep_trying(s, addresses, err);

    freeaddrinfo(addresses);
    return rc;
}

static lks_status read_exactly(const store *s, void *out, size_t size, lks_error *err)
{
    for (size_t done = 0; done < size;) {
        LKS_TRY(await(s, POLLIN, err));

        const ssize_t got = recv(s->fd, (char *)out + done, size - done, 0);

        if (got <= 0)
            return lks_fail(err, LKS_EWORKER, "it closed the connection");
        done += (size_t)got;
    }
    return LKS_OK;
}

/* Sends and frees `query`, which is short enough for one write, and reads the reply. */
static lks_status ask(const store *s, lks_buf *query, void *reply, size_t size, lks_error *err)
{
    const bool sent = send(s->fd, query->data, query->size, MSG_NOSIGNAL) == (ssize_t)query->size;

    lks_buf_free(query);
    return sent ? read_exactly(s, reply, size, err)
                : lks_fail(err, LKS_EWORKER, "it closed the connection");
}

static void put_number(lks_buf *query, uint64_t number)
{
    lks_buf_add(query, &number, sizeof number);
}

static void put_key(lks_buf *query, const char *key)
{
    put_number(query, strlen(key));
    lks_buf_puts(query, key);
}

static lks_status announce(const store *s, lks_error *err)
{
    const uint32_t magic = MAGIC;
    lks_buf query = {0};
    uint64_t count;

    lks_buf_putc(&query, VALIDATE);
    lks_buf_add(&query, &magic, sizeof magic);
    lks_buf_putc(&query, ADD);
    put_key(&query, count_key);
    put_number(&query, 1);
    return ask(s, &query, &count, sizeof count, err);
}

/* The value is pickled. Nothing in it is run: the id is its one byte string of that length. */
static lks_status read_id(const store *s, char id[LKS_NCCL_ID_BYTES], lks_error *err)
{
    static const unsigned char short_bytes[] = {'C', LKS_NCCL_ID_BYTES};
    char value[MAX_VALUE_BYTES], present;
    lks_buf query = {0};
    uint64_t size;

    lks_buf_putc(&query, WAIT);
    put_number(&query, 1);
    put_key(&query, id_key);
    LKS_TRY(ask(s, &query, &present, sizeof present, err));
    lks_buf_putc(&query, GET);
    put_key(&query, id_key);
    LKS_TRY(ask(s, &query, &size, sizeof size, err));
    if (size > sizeof value)
        return lks_fail(err, LKS_EFORMAT, "it does not answer as a TCPStore with NCCL's id would");
    LKS_TRY(read_exactly(s, value, size, err));

    const char *found = memmem(value, size, short_bytes, sizeof short_bytes);

    if (!found || found + sizeof short_bytes + LKS_NCCL_ID_BYTES > value + size)
        return lks_fail(err, LKS_EFORMAT, "its key %s holds no pickled id of NCCL's", id_key + 1);
    memcpy(id, found + sizeof short_bytes, LKS_NCCL_ID_BYTES);
    return LKS_OK;
}

lks_status lks_trainer_fetch_id(const char *host, int port, lks_patience patience,
                                char id[LKS_NCCL_ID_BYTES], lks_error *err)
{
    store s = {-1, patience};
    const bool found = connect_to(&s, host, port, err) == LKS_OK && announce(&s, err) == LKS_OK &&
                       read_id(&s, id, err) == LKS_OK;

    if (s.fd >= 0)
        close(s.fd);
    return found ? LKS_OK : lks_error_wrap(err, "the trainer's store at %s:%d", host, port);
}
