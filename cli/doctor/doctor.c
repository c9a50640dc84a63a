#include "cli/doctor/doctor.h"

#include <string.h>

#include "base/clock.h"
#include "base/mem.h"
#include "base/tree.h"
#include "base/version.h"
#include "cli/doctor/devices.h"
#include "cli/doctor/host.h"
#include "cli/doctor/isolate.h"
#include "cli/doctor/paths.h"
#include "cli/doctor/trial.h"
#include "launch/gpus.h"

enum { DEFAULT_CPU_RANKS = 2 };

/* What it takes to run one rank, and then what several need besides. */
typedef struct {
    bool cuda;
    struct {
        const char *check, *remedy;
    } alone, together;
} back_end;

static const back_end on_cpu = {
    false,
    {"mpirun",
     "install Open MPI, and see that the first mpirun on PATH is the one that Lockstep was "
     "built with and that `mpirun -np 1 true` ends; unset any OMPI_MCA_ variables"},
    {"MPI", "see that /dev/shm has room and that the loopback interface is up, and unset any "
            "OMPI_MCA_ variables; --log-level debug shows how far the ranks get"}};

static const back_end on_cuda = {
    true,
    {"CUDA",
     "the driver must support the major version of the toolkit that Lockstep was built with, "
     "and the loader must find that toolkit's libcudart and libcublasLt"},
    {"NCCL",
     "run again with NCCL_DEBUG=INFO. If NCCL_P2P_DISABLE=1 helps, turn off PCIe ACS or the "
     "IOMMU, or keep that setting; if NCCL_SHM_DISABLE=1 does, enlarge /dev/shm"}};

typedef struct {
    const lks_launcher *launcher;
    int ranks, seconds;
    bool share_gpu, disable_custom_all_reduce;
    lks_findings findings;
} examination;

/* With a `reference`, the output must be the same. */
static bool try_ranks(examination *x, const back_end *b, lks_doctor_trial *trial,
                      const lks_doctor_trial *reference)
{
    const char *check = reference ? b->together.check : b->alone.check;
    const char *remedy = reference ? b->together.remedy : b->alone.remedy;
    const double start = lks_now();
    lks_error err;

    *trial = (lks_doctor_trial){.launcher = *x->launcher,
                                .ranks = reference ? x->ranks : 1,
                                .share_gpu = x->share_gpu,
                                .disable_custom_all_reduce = x->disable_custom_all_reduce};
    trial->launcher.cuda = b->cuda;
    trial->launcher.max_ranks = LKS_MAX_RANKS;

    lks_status rc = lks_isolate(lks_trial_run, trial, sizeof *trial, x->seconds, &err);

    if (rc == LKS_OK && reference &&
        memcmp(trial->output, reference->output, sizeof trial->output) != 0)
        rc = lks_fail(&err, LKS_EDEVICE, "%d ranks gave other bits than one rank", x->ranks);
    if (rc != LKS_OK)
        lks_found_failure(&x->findings, check, remedy, "%s", err.message);
    else if (reference)
        lks_found_ok(&x->findings, check, "%d ranks gave the bits of one, in %.1f s", x->ranks,
                     lks_now() - start);
    else
        lks_found_ok(&x->findings, check, "one rank ran a tiny model on %s, in %.1f s",
                     b->cuda ? "GPU 0" : "the CPU", lks_now() - start);
    return rc == LKS_OK;
}

static void try_back_end(examination *x, const back_end *b)
{
    lks_doctor_trial one, several;
    const bool runs = try_ranks(x, b, &one, NULL);

    if (!runs || x->ranks == 1)
        lks_found_skipped(&x->findings, b->together.check,
                          runs ? "one rank needs no collectives" : "one rank must run first");
    else if (try_ranks(x, b, &several, &one) && b->cuda)
        lks_report_paths(&several.reduce_plan, &x->findings);
}

/* Returns whether there is a GPU to look at, as `generate` would see it. */
static bool check_device(const char *device, lks_findings *f)
{
    const bool demanded = strcmp(device, "cuda") == 0;
    lks_device_choice choice;
    lks_error err;

    if (strcmp(device, "cpu") == 0) {
        lks_found_skipped(f, "GPUs", "--device is cpu");
        return false;
    }

    const lks_gpus gpus = lks_gpus_find("", getenv("CUDA_VISIBLE_DEVICES"));

    if (lks_gpus_choose(gpus, demanded, lks_built_with_cuda, &choice, &err) == LKS_OK) {
        if (!choice.cuda)
            lks_found_skipped(f, "GPUs", "none is visible, so models will run on the CPU");
        return choice.cuda;
    }

    /* Each of its messages is "CAUSE; REMEDY". */
    const int length = (int)strcspn(err.message, ";");

    lks_found_failure(f, "device", err.message[length] ? err.message + length + 2 : NULL, "%.*s",
                      length, err.message);
    return gpus.driver && gpus.visible > 0;
}

lks_status lks_doctor(const lks_options *options, const lks_doctor_options *doctor,
                      const char *device, const lks_launcher *launcher, lks_error *err)
{
    examination x = {.launcher = launcher,
                     .ranks = options->tensor_parallel_size,
                     .seconds = doctor->timeout,
                     .share_gpu = options->share_gpu,
                     .disable_custom_all_reduce = options->disable_custom_all_reduce,
                     .findings.out = stdout};
    lks_findings *f = &x.findings;
    const lks_host_facts host = lks_host_facts_read("");

    lks_found_ok(f, "build", "%s, %s CUDA", lks_build_id, lks_built_with_cuda ? "with" : "without");

    const bool cuda = check_device(device, f);

    if (cuda)
        x.ranks = lks_check_devices(x.ranks, x.share_gpu, x.seconds, f);
    x.ranks = x.ranks ? x.ranks : DEFAULT_CPU_RANKS;
    lks_check_host(&host, x.ranks, cuda, f);
    /* The CPU goes first, so that a fault of MPI is never taken for one of NCCL. */
    try_back_end(&x, &on_cpu);
    if (cuda && f->failures == 0)
        try_back_end(&x, &on_cuda);
    else if (cuda)
        lks_found_skipped(f, "CUDA, NCCL", "the failures above come first");
    if (f->failures > 0)
        return lks_fail(err, LKS_EDEVICE, "%d check%s failed", f->failures,
                        f->failures == 1 ? "" : "s");
    printf("\nThis host can run --tp %d on %s%s.\n", x.ranks, cuda ? "CUDA" : "the CPU",
           f->warnings ? ", but see the warnings" : "");
    if (fflush(stdout) != 0 || ferror(stdout))
        return lks_fail(err, LKS_EIO, "cannot write to standard output");
    return LKS_OK;
}
