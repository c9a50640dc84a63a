#include "coordinator/api/listener.h"

#include <errno.h>
#include <event2/listener.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/log.h"
#include "base/mem.h"

#define UNIX_PREFIX "unix:"

enum { BACKLOG = 65535 /* The kernel lowers it to net.core.somaxconn. */, MAX_PORT = 65535 };

struct lks_listener {
    struct event_base *base;
    lks_accept_handler *handler;
    void *context;
    LKS_VEC(struct evconnlistener *) sockets; /* a host name may have several addresses */
    struct event *retry;
    char *address;
    bool is_unix, failing;
};

static void on_accept(struct evconnlistener *socket, evutil_socket_t fd, struct sockaddr *peer,
                      int peer_size, void *argument)
{
    lks_listener *listener = argument;
    const int on = 1;

    (void)socket, (void)peer, (void)peer_size;
    listener->failing = false;
    if (!listener->is_unix)
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    listener->handler(listener->context, fd);
}

/* The socket stays readable, so accepting again at once would spin. */
static void on_accept_error(struct evconnlistener *socket, void *argument)
{
    lks_listener *listener = argument;

    if (!listener->failing)
        lks_warn("cannot accept connections on %s for now: %s", listener->address, strerror(errno));
    listener->failing = true;
    evconnlistener_disable(socket);
    evtimer_add(listener->retry, &(struct timeval){.tv_usec = 100000});
}

static void on_retry(evutil_socket_t fd, short what, void *argument)
{
    const lks_listener *listener = argument;

    (void)fd, (void)what;
    for (size_t i = 0; i < listener->sockets.count; i++)
        evconnlistener_enable(listener->sockets.items[i]);
}

/* Returns 0 or an errno. */
static int add_socket(lks_listener *listener, const struct sockaddr *address, socklen_t size)
{
    struct evconnlistener *socket =
        evconnlistener_new_bind(listener->base, on_accept, listener,
                                LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_REUSEABLE,
                                BACKLOG, address, (int)size);

    if (!socket)
        return errno;
    evconnlistener_set_error_cb(socket, on_accept_error);
    LKS_PUSH(&listener->sockets, socket);
    return 0;
}

static bool is_stale(const struct sockaddr_un *address)
{
    struct stat status;

    if (lstat(address->sun_path, &status) != 0 || !S_ISSOCK(status.st_mode))
        return false;

    const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

    if (fd < 0)
        return false;

    const bool stale = connect(fd, (const struct sockaddr *)address, sizeof *address) != 0 &&
                       errno == ECONNREFUSED;

    close(fd);
    return stale;
}

static lks_status bind_unix(lks_listener *listener, const char *path, lks_error *err)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const size_t length = strlen(path);

    if (length == 0 || length >= sizeof address.sun_path)
        return lks_fail(err, LKS_EINVAL, "a socket's path must have from 1 to %zu bytes",
                        sizeof address.sun_path - 1);
    memcpy(address.sun_path, path, length + 1);
    if (is_stale(&address))
        unlink(path);

    const int error = add_socket(listener, (const struct sockaddr *)&address, sizeof address);

    if (error)
        return lks_fail(err, LKS_EIO, "%s", strerror(error));
    listener->is_unix = true;
    listener->address = lks_format(UNIX_PREFIX "%s", path);
    return LKS_OK;
}

static in_port_t *port_of(struct sockaddr *address)
{
    return address->sa_family == AF_INET6 ? &((struct sockaddr_in6 *)address)->sin6_port
                                          : &((struct sockaddr_in *)address)->sin_port;
}

/* Names the listener after its first socket, and returns that socket's port. */
static in_port_t name_listener(lks_listener *listener)
{
    struct sockaddr_in6 storage = {0}; /* the larger kind */
    struct sockaddr *bound = (struct sockaddr *)&storage;
    socklen_t size = sizeof storage;
    char host[NI_MAXHOST] = "";

    getsockname(evconnlistener_get_fd(listener->sockets.items[0]), bound, &size);
    getnameinfo(bound, size, host, sizeof host, NULL, 0, NI_NUMERICHOST);
    listener->address = lks_format(bound->sa_family == AF_INET6 ? "[%s]:%d" : "%s:%d", host,
                                   ntohs(*port_of(bound)));
    return *port_of(bound);
}

static bool is_repeated(const struct addrinfo *list, const struct addrinfo *item)
{
    for (; list != item; list = list->ai_next)
        if (list->ai_addrlen == item->ai_addrlen &&
            memcmp(list->ai_addr, item->ai_addr, item->ai_addrlen) == 0)
            return true;
    return false;
}

/* Binds all addresses at one port, except those that this host lacks, as it may lack ::1. */
static lks_status bind_all(lks_listener *listener, struct addrinfo *list, lks_error *err)
{
    in_port_t port = *port_of(list->ai_addr);
    int error = 0;

    for (struct addrinfo *a = list; a; a = a->ai_next) {
        *port_of(a->ai_addr) = port;
        if (is_repeated(list, a))
            continue;
        error = add_socket(listener, a->ai_addr, a->ai_addrlen);
        if (error && error != EADDRNOTAVAIL && error != EAFNOSUPPORT)
            break;
        if (!error && !listener->address)
            port = *port_of(a->ai_addr) = name_listener(listener);
        if (listener->address)
            error = 0;
    }
    if (error)
        return lks_fail(err, LKS_EIO, "%s%s", strerror(error),
                        error == EADDRINUSE ? "; stop what holds the port, or choose another" : "");
    return LKS_OK;
}

static lks_status bind_tcp(lks_listener *listener, const char *address, lks_error *err)
{
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    const char *colon = strrchr(address, ':'), *port = colon ? colon + 1 : address;
    const int length = colon ? (int)(colon - address) : 0;
    const int brackets = length > 2 && address[0] == '[' && address[length - 1] == ']';
    struct addrinfo *list;

    if (!*port || port[strspn(port, "0123456789")] || strtol(port, NULL, 10) > MAX_PORT)
        return lks_fail(err, LKS_EINVAL,
                        "an address is HOST:PORT or unix:PATH, with a port up to %d", MAX_PORT);

    char *host = lks_format("%.*s", length - 2 * brackets, address + brackets);
    const int error = getaddrinfo(*host ? host : "127.0.0.1", port, &hints, &list);

    free(host);
    if (error)
        return lks_fail(err, LKS_EINVAL, "%s", gai_strerror(error));

    const lks_status rc = bind_all(listener, list, err);

    freeaddrinfo(list);
    return rc;
}

lks_status lks_listener_open(struct event_base *base, const char *address,
                             lks_accept_handler *handler, void *context, lks_listener **out,
                             lks_error *err)
{
    lks_listener *listener = lks_alloc(1, sizeof *listener);

    *listener = (lks_listener){.base = base, .handler = handler, .context = context};
    listener->retry = evtimer_new(base, on_retry, listener);

    const lks_status rc = strncmp(address, UNIX_PREFIX, strlen(UNIX_PREFIX)) == 0
                              ? bind_unix(listener, address + strlen(UNIX_PREFIX), err)
                              : bind_tcp(listener, address, err);

    *out = rc == LKS_OK ? listener : NULL;
    if (rc == LKS_OK)
        return LKS_OK;
    lks_listener_close(listener);
    return lks_error_wrap(err, "cannot listen on %s", address);
}

const char *lks_listener_address(const lks_listener *listener)
{
    return listener->address;
}

bool lks_listener_is_local(const lks_listener *listener)
{
    const char *address = lks_listener_address(listener);

    return strncmp(address, "127.", 4) == 0 || strncmp(address, "[::1]", 5) == 0 ||
           strncmp(address, "unix:", 5) == 0;
}

void lks_listener_close(lks_listener *listener)
{
    if (!listener)
        return;
    if (listener->is_unix)
        unlink(listener->address + strlen(UNIX_PREFIX));
    for (size_t i = 0; i < listener->sockets.count; i++)
        evconnlistener_free(listener->sockets.items[i]);
    event_free(listener->retry);
    free(listener->sockets.items);
    free(listener->address);
    free(listener);
}
