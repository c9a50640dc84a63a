#include "cli/doctor/devices.h"

#include <string.h>

#include "base/buf.h"
#include "cli/doctor/driver.h"
#include "cli/doctor/isolate.h"
#include "worker/model/setup.h"

/* The oldest toolkit that Lockstep builds with is 12.3, which runs on any driver for CUDA 12. */
enum { MIN_DRIVER = 12000, MIN_CAPABILITY = 8 };
enum { CONTEXT_BYTES = 1 << 30 }; /* at most: memory in use beyond this is another program's */

static const char ask_the_kernel[] =
    "run nvidia-smi, and look for NVRM and Xid lines in dmesg; the host may need a reboot";

static const char *remedy_for(const lks_driver_error *error)
{
    switch (error->result) {
    case LKS_CUDA_OUT_OF_MEMORY:
    case LKS_CUDA_DEVICE_UNAVAILABLE:
        return "stop the programs that nvidia-smi lists on it and check its compute mode, or "
               "choose "
               "another GPU with CUDA_VISIBLE_DEVICES";
    case LKS_CUDA_STUB_LIBRARY:
        return "take the toolkit's stubs folder off LD_LIBRARY_PATH";
    case LKS_CUDA_NO_DEVICE:
        return "check CUDA_VISIBLE_DEVICES against nvidia-smi -L; start a container with --gpus "
               "all";
    case LKS_CUDA_ECC_UNCORRECTABLE:
        return "its memory is damaged: see nvidia-smi -q -d ECC, and reset or replace it";
    case LKS_CUDA_SYSTEM_NOT_READY:
        return "on a host with NVSwitch, start the nvidia-fabricmanager of the driver's version";
    case LKS_CUDA_DRIVER_MISMATCH:
    case LKS_CUDA_COMPAT_NOT_SUPPORTED:
        return "libcuda does not match the kernel's module: reboot if the driver was upgraded, and "
               "take any cuda/compat folder off the library path";
    default:
        return ask_the_kernel;
    }
}

static bool check_driver(lks_driver_facts *facts, int seconds, lks_findings *f)
{
    lks_error err;
    const lks_status rc = lks_isolate(lks_driver_ask, facts, sizeof *facts, seconds, &err);
    const int major = facts->version / 1000, minor = facts->version % 1000 / 10;
    const int before = f->failures;

    if (rc == LKS_ENOTFOUND)
        lks_found_failure(f, "driver",
                          "install NVIDIA's driver with its libcuda; start a container with "
                          "--gpus all, which needs the NVIDIA Container Toolkit",
                          "%s", err.message);
    else if (rc != LKS_OK)
        lks_found_failure(f, "driver", ask_the_kernel, "%s", err.message);
    else if (facts->error.result)
        lks_found_failure(f, "driver", remedy_for(&facts->error), "%s", facts->error.text);
    else if (facts->version < MIN_DRIVER)
        lks_found_failure(f, "driver", "install a driver for CUDA 12 or later",
                          "it supports CUDA up to %d.%d", major, minor);
    else
        lks_found_ok(f, "driver", "supports CUDA up to %d.%d, and shows %d GPU%s", major, minor,
                     facts->count, facts->count == 1 ? "" : "s");
    return f->failures == before;
}

/* `first` is the first GPU that works, or NULL. */
static bool check_gpu(const lks_gpu_facts *gpu, int ordinal, const lks_gpu_facts *first,
                      bool shared, lks_findings *f)
{
    const size_t used = gpu->total_bytes - gpu->free_bytes;
    const int before = f->failures;
    char check[16];

    snprintf(check, sizeof check, "GPU %d", ordinal);
    if (gpu->error.result)
        lks_found_failure(f, check, remedy_for(&gpu->error), "%s", gpu->error.text);
    else if (gpu->major < MIN_CAPABILITY)
        lks_found_failure(f, check,
                          "choose a GPU from Ampere on with CUDA_VISIBLE_DEVICES, or pass --device "
                          "cpu",
                          "%s has compute capability %d.%d, and Lockstep needs %d.0", gpu->name,
                          gpu->major, gpu->minor, MIN_CAPABILITY);
    else if (first && strcmp(gpu->name, first->name) != 0)
        lks_found_failure(f, check, "choose GPUs of one model with CUDA_VISIBLE_DEVICES",
                          "%s may not give the bits of %s", gpu->name, first->name);
    else if (gpu->exclusive && shared)
        lks_found_failure(f, check, "leave out --share-gpu, or run nvidia-smi -c DEFAULT",
                          "%s takes one process at a time", gpu->name);
    else if (used > LKS_MAX(CONTEXT_BYTES, gpu->total_bytes / 10))
        lks_found_warning(f, check,
                          "stop the programs that nvidia-smi lists on it, or the model and its "
                          "cache get only what is left",
                          "%s has only %.1f of %.1f GiB free", gpu->name, lks_gib(gpu->free_bytes),
                          lks_gib(gpu->total_bytes));
    else
        lks_found_ok(f, check, "%s, compute capability %d.%d, %.1f of %.1f GiB free", gpu->name,
                     gpu->major, gpu->minor, lks_gib(gpu->free_bytes), lks_gib(gpu->total_bytes));
    return f->failures == before;
}

static void check_peers(const lks_gpu_facts *gpus, int count, lks_findings *f)
{
    lks_buf pairs = {0};

    for (int a = 0; a < count; a++)
        for (int b = a + 1; b < count; b++)
            if (!(gpus[a].peers >> b & gpus[b].peers >> a & 1))
                lks_buf_printf(&pairs, "%s%d-%d", pairs.size ? ", " : "", a, b);
    if (pairs.size)
        lks_found_warning(f, "peer access",
                          "NCCL will go through host memory, which is slower: choose GPUs that "
                          "nvidia-smi topo -p2p r shows as OK, if there are any",
                          "none between GPUs %s", pairs.data);
    else
        lks_found_ok(f, "peer access", "between all %d GPUs", count);
    lks_buf_free(&pairs);
}

int lks_check_devices(int ranks, bool share_gpu, int seconds, lks_findings *f)
{
    lks_driver_facts facts = {.wanted = share_gpu ? 1 : ranks ? ranks : LKS_MAX_RANKS};
    const lks_gpu_facts *first = NULL;
    int working = 0;

    if (!check_driver(&facts, seconds, f))
        return ranks;

    const int count = LKS_MIN(facts.count, facts.wanted);

    ranks = ranks ? ranks : LKS_MAX(count, 1);
    if (count < (share_gpu ? 1 : ranks))
        lks_found_failure(f, "GPUs",
                          "lower --tp, check CUDA_VISIBLE_DEVICES, or pass --share-gpu to test "
                          "all ranks on one GPU",
                          "--tp %d needs more than the %d that can be seen", ranks, count);
    for (int g = 0; g < count; g++) {
        if (check_gpu(&facts.gpus[g], g, first, share_gpu && ranks > 1, f) && working++ == 0)
            first = &facts.gpus[g];
    }
    if (count > 1 && working == count)
        check_peers(facts.gpus, count, f);
    return ranks;
}
