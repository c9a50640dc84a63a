#include "worker/update/receiver.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "worker/update/host_copy.h"

void lks_receiver_init(lks_receiver *r, const lks_device_context *context,
                       const Lks__Wire__Setup *setup, lks_patience listen)
{
    *r = (lks_receiver){.context = context,
                        .listen = listen,
                        .remote = setup->remote_trainer,
                        .timeout = (int)setup->trainer_timeout,
                        .file = -1};
}

static lks_status wait_a_moment(void *receiver, lks_error *err)
{
    const lks_receiver *r = receiver;

    if (lks_now() > r->deadline)
        return lks_fail(err, LKS_EWORKER, "nothing came in %d s (--weight-update-timeout)",
                        r->timeout);
    return r->listen.wait(r->listen.context, err);
}

static void renew_deadline(lks_receiver *r)
{
    r->deadline = lks_now() + r->timeout;
}

/* The file has no name, so it goes with the processes however they end. */
static lks_status share_file(lks_receiver *r, lks_error *err)
{
    lks_collective *host = r->context->host;
    const int first = __builtin_ctz(r->context->neighbours);
    struct {
        int pid, file;
    } all[LKS_MAX_RANKS], *own = &all[host->rank];

    if (host->rank == first)
        r->file = memfd_create("lockstep weights", MFD_CLOEXEC);
    own->pid = getpid();
    own->file = r->file;
    host->all_gather(host, own, all, sizeof *own);
    if (all[first].file < 0)
        return lks_fail(err, LKS_EIO, "rank %d cannot make a file in memory", first);
    snprintf(r->path, sizeof r->path, "/proc/%d/fd/%d", all[first].pid, all[first].file);
    return LKS_OK;
}

static lks_status open_group(lks_receiver *r, const Lks__Wire__Join *join, float *zero,
                             lks_error *err)
{
    lks_device *dev = r->context->dev;
    lks_trainer_options options = {.rank = (int)join->first_rank + r->context->host->rank,
                                   .ranks = (int)join->ranks,
                                   .remote = r->remote,
                                   .stream = dev->stream,
                                   .zero = zero,
                                   .patience = {wait_a_moment, r}};

    renew_deadline(r);
    if (join->id.len == sizeof options.id)
        memcpy(options.id, join->id.data, sizeof options.id);
    else
        LKS_TRY(
            lks_trainer_fetch_id(join->host, (int)join->port, options.patience, options.id, err));
    if (lks_trainer_open(&options, &r->trainer, err) != LKS_OK)
        return lks_error_wrap(err, "cannot join the trainer's group");
    return LKS_OK;
}

lks_status lks_receiver_join(lks_receiver *r, const Lks__Wire__Join *join, lks_error *err)
{
    lks_device *dev = r->context->dev;

    lks_receiver_leave(r);
    LKS_TRY(share_file(r, err));

    float *zero = dev->k->alloc(dev, sizeof *zero);
    const lks_status rc = zero ? open_group(r, join, zero, err)
                               : lks_fail(err, LKS_EFULL, "the GPU has no memory left");

    dev->k->sync(dev, &(lks_error){0});
    dev->k->free(dev, zero);
    return rc;
}

/* `file` is where the first broadcast belongs, or NULL if this rank keeps none. */
static lks_status take_broadcasts(lks_receiver *r, const Lks__Wire__Receive *receive, void *buffer,
                                  char *file, lks_error *err)
{
    lks_device *dev = r->context->dev;

    for (size_t i = 0; i < receive->n_sizes; i++) {
        renew_deadline(r);
        if (r->trainer->receive(r->trainer, buffer, receive->sizes[i], (int)receive->root, err) !=
            LKS_OK)
            return lks_error_wrap(err, "the trainer's broadcast %zu of %zu", i + 1,
                                  receive->n_sizes);
        if (!file)
            continue;
        dev->k->copy(dev, file, buffer, receive->sizes[i]);
        LKS_TRY(dev->k->sync(dev, err));
        file += receive->sizes[i];
    }
    return LKS_OK;
}

static lks_status take_through_device(lks_receiver *r, const Lks__Wire__Receive *receive,
                                      char *file, lks_error *err)
{
    lks_device *dev = r->context->dev;
    size_t largest = 0;

    for (size_t i = 0; i < receive->n_sizes; i++)
        largest = LKS_MAX(largest, receive->sizes[i]);

    void *buffer = dev->k->alloc(dev, largest);
    if (!buffer)
        return lks_fail(err, LKS_EFULL,
                        "the GPU has no room for a broadcast of %.2f GiB; lower "
                        "--gpu-memory-utilization",
                        lks_gib(largest));

    const lks_status rc = take_broadcasts(r, receive, buffer, file, err);

    if (rc != LKS_OK) /* Or its kernel would wait for ever. */
        lks_receiver_leave(r);
    dev->k->sync(dev, &(lks_error){0});
    dev->k->free(dev, buffer);
    return rc;
}

lks_status lks_receiver_receive(lks_receiver *r, const Lks__Wire__Receive *receive, lks_error *err)
{
    size_t end = receive->offset;

    if (!r->trainer)
        return lks_fail(err, LKS_ESTATE, "this rank is in no trainer's group");
    for (size_t i = 0; i < receive->n_sizes; i++)
        end += receive->sizes[i];
    if (r->file < 0 || end == receive->offset)
        return take_through_device(r, receive, NULL, err);
    if (receive->offset == 0)
        lks_receiver_forget(r);
    LKS_TRY(lks_check_host_memory(end - receive->offset, "receiving the weights", err));

    char *file = ftruncate(r->file, (off_t)end) == 0
                     ? mmap(NULL, end, PROT_READ | PROT_WRITE, MAP_SHARED, r->file, 0)
                     : MAP_FAILED;
    if (file == MAP_FAILED)
        return lks_fail(err, LKS_EFULL, "cannot hold %.2f GiB of weights in memory: %s",
                        lks_gib(end), strerror(errno));

    const lks_status rc = take_through_device(r, receive, file + receive->offset, err);

    munmap(file, end);
    return rc;
}

void lks_receiver_forget(lks_receiver *r)
{
    if (r->file >= 0)
        (void)!ftruncate(r->file, 0);
}

void lks_receiver_leave(lks_receiver *r)
{
    if (r->trainer)
        r->trainer->close(r->trainer);
    if (r->file >= 0)
        close(r->file);
    r->trainer = NULL;
    r->file = -1;
    r->path[0] = '\0';
}
