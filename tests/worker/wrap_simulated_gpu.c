/* Linked with --wrap, this makes --device cuda mean the simulated GPU. The host has one, or as
 * many as SIMULATED_GPUS says. These give it faults:
 *
 *   SIMULATED_NCCL    "fails" or "hangs" at the start; "misadds"; "breaks" during a step
 *   SIMULATED_PEERS   the memory of other ranks is "unmapped"; the link "garbles" the result,
 * "loses" all that is sent, or "stalls" during a step */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "launch/gpus.h"
#include "tests/worker/simulated_gpu.h"

__typeof__(lks_gpus_choose) __wrap_lks_gpus_choose;
__typeof__(lks_cuda_kernels) __wrap_lks_cuda_kernels;
__typeof__(lks_collective_open_nccl) __wrap_lks_collective_open_nccl;

enum { FAULTY_STEP = 3 };

static lks_kernels real, faulty;
static lks_collective real_group;
static _Atomic int steps;

static bool has_fault(const char *variable, const char *fault)
{
    const char *value = getenv(variable);

    return value && strcmp(value, fault) == 0;
}

lks_status __wrap_lks_gpus_choose(lks_gpus gpus, bool demanded, bool built_with_cuda,
                                  lks_device_choice *out, lks_error *err)
{
    (void)gpus, (void)built_with_cuda, (void)err;
    *out = (lks_device_choice){.cuda = demanded};
    return LKS_OK;
}

static lks_status count_gpus(int *count, lks_error *err)
{
    const char *text = getenv("SIMULATED_GPUS");

    (void)err;
    *count = text ? (int)strtol(text, NULL, 10) : 1;
    return LKS_OK;
}

static void count_steps(lks_device *dev, const char *name)
{
    (void)dev;
    steps += strcmp(name, "step") == 0;
}

static lks_status ipc_open(lks_device *dev, const lks_ipc_handle *handle, void **out,
                           lks_error *err)
{
    if (has_fault("SIMULATED_PEERS", "unmapped"))
        return lks_fail(err, LKS_EUNSUPPORTED, "peer access is not supported");
    return real.ipc_open(dev, handle, out, err);
}

/* Only the last rank's link is faulty. */
static void reduce_add_norm(lks_device *dev, const lks_reduce_add_norm_args *args)
{
    lks_reduce_add_norm_args a = *args;

    if (a.peers.rank == a.peers.ranks - 1) {
        if (has_fault("SIMULATED_PEERS", "loses") ||
            (has_fault("SIMULATED_PEERS", "stalls") && steps >= FAULTY_STEP))
            a.peers.to[0] = a.peers.to[a.peers.rank];
        if (has_fault("SIMULATED_PEERS", "garbles") && a.two_shot)
            a.norm.eps *= 1e9f;
    }
    if (has_fault("SIMULATED_PEERS", "stalls") && steps >= FAULTY_STEP)
        a.peers.patience = 1;
    real.reduce_add_norm(dev, &a);
}

static bool is_broken(void)
{
    return has_fault("SIMULATED_NCCL", "breaks") && steps >= FAULTY_STEP;
}

/* As with NCCL, the step never ends, and the cause is there only for the asking. */
static _Atomic bool stuck;

static lks_status event_wait(lks_device *dev, lks_event *event, lks_error *err)
{
    while (is_broken()) {
        sleep(1);
        stuck = true;
    }
    return real.event_wait(dev, event, err);
}

static lks_status check_group(lks_collective *self, lks_error *err)
{
    return stuck ? lks_fail(err, LKS_EDEVICE, "the simulated network went down")
                 : real_group.check(self, err);
}

static void add_as_other_type(lks_collective *self, void *data, size_t count, lks_dtype dtype)
{
    real_group.all_reduce(self, data, count, dtype == LKS_BF16 ? LKS_F16 : LKS_BF16);
}

static lks_status open_device(const lks_device_options *options, lks_device **out, lks_error *err)
{
    LKS_TRY(real.open(options, out, err));
    (*out)->k = &faulty;
    return LKS_OK;
}

lks_status __wrap_lks_cuda_kernels(const lks_kernels **out, lks_error *err)
{
    (void)err;
    faulty = real = *simulated_gpu();
    faulty.count = count_gpus;
    faulty.open = open_device;
    faulty.ipc_open = ipc_open;
    faulty.event_wait = event_wait;
    faulty.range_push = count_steps;
    faulty.reduce_add_norm = reduce_add_norm;
    *out = &faulty;
    return LKS_OK;
}

lks_status __wrap_lks_collective_open_nccl(lks_collective *host, const lks_nccl_options *options,
                                           lks_collective **out, lks_error *err)
{
    (void)options;
    while (has_fault("SIMULATED_NCCL", "hangs"))
        pause();
    if (has_fault("SIMULATED_NCCL", "fails"))
        return lks_fail(err, LKS_EDEVICE, "the simulated NCCL failed");
    *out = simulated_gpu_group(host);
    real_group = **out;
    (*out)->check = check_group;
    if (has_fault("SIMULATED_NCCL", "misadds"))
        (*out)->all_reduce = add_as_other_type;
    return LKS_OK;
}
