/* Linked with --wrap, this gives the simulated GPU a trainer's group without NCCL. The group's id
 * is the path of a Unix socket. Each rank connects and sends its number, and a broadcast is its
 * size and then its bytes. Unlike NCCL, it notices if the two ends expect different sizes. */
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/mem.h"
#include "comm/trainer.h"
#include "tests/worker/simulated_gpu.h"

__typeof__(lks_trainer_open) __wrap_lks_trainer_open;

typedef struct {
    lks_trainer base;
    int fd;
    lks_patience patience;
} group;

/* As with NCCL over shared memory, a trainer that has died is only silent. */
static lks_status read_exactly(const group *g, void *out, size_t size, lks_error *err)
{
    for (size_t done = 0; done < size;) {
        const ssize_t got = recv(g->fd, (char *)out + done, size - done, MSG_DONTWAIT);

        if (got > 0)
            done += (size_t)got;
        else
            LKS_TRY(g->patience.wait(g->patience.context, err));
    }
    return LKS_OK;
}

static lks_status receive(lks_trainer *self, void *buffer, size_t bytes, int root, lks_error *err)
{
    const group *g = (group *)self;
    uint64_t sent;

    (void)root;
    LKS_TRY(read_exactly(g, &sent, sizeof sent, err));
    if (sent != bytes)
        return lks_fail(err, LKS_EWORKER, "it has %zu bytes, not %zu", (size_t)sent, bytes);

    char *data = lks_alloc(bytes, 1);
    const lks_status rc = read_exactly(g, data, bytes, err);

    simulated_gpu()->copy(NULL, buffer, data, bytes);
    simulated_gpu()->sync(NULL, &(lks_error){0});
    free(data);
    return rc;
}

static void close_group(lks_trainer *self)
{
    close(((group *)self)->fd);
    free(self);
}

lks_status __wrap_lks_trainer_open(const lks_trainer_options *options, lks_trainer **out,
                                   lks_error *err)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const group g = {{receive, close_group}, socket(AF_UNIX, SOCK_STREAM, 0), options->patience};

    *out = NULL;
    snprintf(address.sun_path, sizeof address.sun_path, "%.100s", options->id);
    if (connect(g.fd, (struct sockaddr *)&address, sizeof address) != 0 ||
        send(g.fd, &options->rank, sizeof options->rank, MSG_NOSIGNAL) < 0) {
        close(g.fd);
        return lks_fail(err, LKS_EWORKER, "there is no trainer at %s", address.sun_path);
    }
    *out = lks_memdup(&g, sizeof g);
    return LKS_OK;
}
