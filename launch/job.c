#include "launch/job.h"

#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "launch/hostfile.h"
#include "launch/mpirun_path.h"
#include "launch/program.h"
#include "launch/secrets.h"

/* The user's environment overrides these defaults. They are variables rather than options because
 * Open MPI 4 and 5 each ignore the other's. */
static const char *const defaults[] = {
    LKS_SPIN_VARIABLES,
    /* Probing for fabrics and GPUs takes seconds, and GPUs talk through NCCL. */
    "OMPI_MCA_pml=ob1",
    "OMPI_MCA_btl=self,vader,tcp",
    "OMPI_MCA_coll=^hcoll,ucc",
    "OMPI_MCA_osc=^ucx",
    "OMPI_MCA_opal_warn_on_missing_libcuda=0",
    "HWLOC_COMPONENTS=-gl,-opencl,-cuda,-nvml,-rsmi,-levelzero",
    /* Containers forbid one process to read another's memory. */
    "OMPI_MCA_btl_vader_single_copy_mechanism=none",
    "OMPI_MCA_smsc=^cma",
    /* Ranks may outnumber the cores. */
    "OMPI_MCA_mpi_yield_when_idle=1",
    /* When a rank dies, the others have nothing to save. */
    "OMPI_MCA_odls_base_sigkill_timeout=0",
};

/* Stay on this host, also inside a batch system's allocation, and need no ssh. */
static const char *const one_host_defaults[] = {
    "OMPI_MCA_btl=self,vader",
    "OMPI_MCA_ras=^slurm,gridengine,tm,lsf",
    "PRTE_MCA_ras=^slurm,gridengine,pbs,lsf",
    "OMPI_MCA_plm=^slurm,tm,lsf",
    "PRTE_MCA_plm=^slurm,tm,lsf",
    "OMPI_MCA_plm_rsh_agent=/bin/sh",
    "PRTE_MCA_plm_ssh_agent=/bin/sh",
    "OMPI_MCA_oob_tcp_if_include=127.0.0.0/8",
};

/* Takes "NAME=VALUE", unless the list already has that name. */
static void add_variable(lks_words *env, char *variable)
{
    const size_t length = strcspn(variable, "=") + 1;

    for (size_t i = 0; i < env->count; i++) {
        if (strncmp(env->items[i], variable, length) == 0) {
            free(variable);
            return;
        }
    }
    LKS_PUSH(env, variable);
}

lks_words lks_job_environment(const lks_job_plan *plan)
{
    lks_words env = {0};

    add_variable(&env, lks_format("TMPDIR=%s", plan->place->folder));
    add_variable(&env, lks_format(LKS_MODULES_VARIABLE "=%s", plan->place->folder));
    for (char **variable = environ; *variable; variable++) {
        if (!lks_is_secret_variable(*variable))
            add_variable(&env, lks_strdup(*variable));
    }
    add_variable(&env, lks_format(LKS_MEMORY_VARIABLE "=%s", plan->place->memory_folder));
    for (size_t i = 0; i < LKS_COUNT(one_host_defaults) && !plan->tcp; i++)
        add_variable(&env, lks_strdup(one_host_defaults[i]));
    for (size_t i = 0; i < LKS_COUNT(defaults); i++)
        add_variable(&env, lks_strdup(defaults[i]));
    LKS_PUSH(&env, NULL);
    return env;
}

static void add_word(lks_words *argv, const char *word)
{
    LKS_PUSH(argv, lks_strdup(word));
}

/* Takes `value`. */
static void add_option(lks_words *argv, const char *name, char *value)
{
    add_word(argv, name);
    LKS_PUSH(argv, value);
}

/* mpirun takes an option with one dash or two. */
static bool has_option(const lks_words *argv, const char *name)
{
    for (size_t i = 0; i < argv->count; i++) {
        const char *word = argv->items[i];

        if (word[0] == '-' && strcmp(word + strspn(word, "-"), name) == 0)
            return true;
    }
    return false;
}

static lks_status add_placement(const lks_job_plan *plan, lks_words *argv, lks_error *err)
{
    const lks_launch_options *options = plan->options;

    if (options->mpirun_args)
        LKS_TRY(lks_words_split(options->mpirun_args, argv, err));
    if (has_option(argv, "np") || has_option(argv, "n"))
        return lks_fail(err, LKS_EINVAL, "--mpirun-args cannot set the number of ranks; use --tp");
    if (!plan->tcp && (has_option(argv, "host") || has_option(argv, "H") ||
                       has_option(argv, "hostfile") || has_option(argv, "machinefile")))
        return lks_fail(err, LKS_EINVAL,
                        "--mpirun-args can name hosts only with --worker-key-file");
    if (!has_option(argv, "bind-to"))
        add_option(argv, "--bind-to", lks_strdup("none"));
    if (options->hosts) {
        char *copy = lks_format("%s/hostfile", plan->place->folder);

        add_option(argv, "--hostfile", copy);
        LKS_TRY(lks_hostfile_write(copy, options->hosts, err));
    }
    if (!plan->tcp) {
        add_word(argv, "--oversubscribe");
        add_option(argv, "--host", lks_strdup("localhost"));
    }
    add_option(argv, "-np", lks_format("%d", plan->ranks));
    return LKS_OK;
}

/* Links are left as they are, as they may lead elsewhere on another host. */
static char *absolute(const char *path)
{
    char *folder = path[0] == '/' ? NULL : get_current_dir_name();
    char *whole = folder ? lks_format("%s/%s", folder, path) : lks_strdup(path);

    free(folder);
    return whole;
}

static void add_worker_flags(const lks_job_plan *plan, lks_words *argv)
{
    /* The coordinator says what is worth knowing once, not once for each rank. */
    static const char *const levels[] = {"debug", "warning", "warning", "error"};
    const lks_tcp *tcp = plan->tcp;

    add_option(argv, "--coordinator",
               tcp ? lks_format("%s:%d", tcp->address.host, tcp->address.port)
                   : lks_strdup(plan->place->address));
    add_option(argv, "--log-level", lks_strdup(levels[lks_log_threshold()]));
    if (tcp) {
        add_option(argv, "--worker-key-file", absolute(plan->options->key_file));
        add_option(argv, "--heartbeat-timeout", lks_format("%d", tcp->timeout));
        add_option(argv, "--worker-start-timeout",
                   lks_format("%d", lks_start_timeout(plan->options)));
        add_option(argv, "--group", lks_format("%u", tcp->ticket));
    }
}

lks_status lks_job_command(const lks_job_plan *plan, lks_words *argv, lks_error *err)
{
    *argv = (lks_words){0};
    LKS_PUSH(argv, lks_mpirun_choose());
    add_word(argv, "--allow-run-as-root");
    LKS_TRY(add_placement(plan, argv, err));
    LKS_PUSH(argv,
             plan->tcp ? lks_strdup(lks_program_path()) : lks_program_link(plan->place->folder));
    add_word(argv, "worker");
    add_worker_flags(plan, argv);
    LKS_PUSH(argv, NULL);
    return LKS_OK;
}
