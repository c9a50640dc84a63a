#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "base/buf.h"
#include "base/log_queue.h"
#include "base/version.h"
#include "cli/arguments.h"
#include "coordinator/request/seeds.h"
#include "launch/gpus.h"
#include "launch/group.h"
#include "launch/mpirun_output.h"
#include "launch/program.h"
#include "launch/rank.h"
#include "launch/signals.h"

enum { EXIT_USAGE = 2 };

/* Undoes what a parent can leave behind that would break us. */
static void prepare_process(void)
{
    /* A closed standard stream's number would go to a socket, and then get our output. */
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDONLY) != fd)
            _exit(EXIT_FAILURE);
    }
    signal(SIGCHLD, SIG_DFL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN); /* so that a write past `ulimit -f` fails like any other */
}

static lks_status choose_device(const lks_arguments *arguments, lks_launcher *launcher,
                                lks_error *err)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    lks_device_choice choice = {0};
    const bool automatic = strcmp(arguments->device, "auto") == 0;
    lks_gpus gpus = lks_gpus_find("", visible);

    /* Workers on other hosts count their own GPUs, and the coordinator needs none. */
    if (arguments->launch.key_file) {
        if (automatic && !gpus.wanted)
            return lks_fail(
                err, LKS_EINVAL,
                "this host shows no GPU, but the workers' hosts may; pass --device cuda "
                "or --device cpu");
        gpus = (lks_gpus){.wanted = true};
    }
    if (strcmp(arguments->device, "cpu") != 0)
        LKS_TRY(lks_gpus_choose(gpus, !automatic, lks_built_with_cuda, &choice, err));
    launcher->cuda = choice.cuda;
    launcher->max_ranks = choice.gpus == 0 || arguments->options.share_gpu
                              ? LKS_MAX_RANKS
                              : LKS_MIN(choice.gpus, LKS_MAX_RANKS);
    return LKS_OK;
}

static lks_status run_command(lks_arguments *arguments, lks_launcher *launcher, lks_error *err)
{
    if (arguments->bench.url)
        return lks_bench_remote(&arguments->options, &arguments->bench, err);
    LKS_TRY(lks_program_hold(err));
    if (arguments->command == LKS_DOCTOR)
        return lks_doctor(&arguments->options, &arguments->doctor, arguments->device, launcher,
                          err);
    LKS_TRY(lks_launch_read_files(&arguments->launch, err));
    LKS_TRY(choose_device(arguments, launcher, err));
    switch (arguments->command) {
    case LKS_SERVE:
        lks_log_queue_start();
        if (lks_flag_was_given(arguments, "seed"))
            lks_seeds_fix((uint64_t)arguments->seed);
        return lks_serve(&arguments->options, &arguments->serve, launcher, err);
    case LKS_CHAT:
        return lks_converse(&arguments->options, &arguments->generate, launcher,
                            lks_signals_divert_interrupts, err);
    case LKS_VERIFY:
        return lks_verify(&arguments->options, &arguments->verify, launcher, err);
    case LKS_BENCH:
        return lks_bench(&arguments->options, &arguments->bench, launcher, err);
    default:
        return lks_generate(&arguments->options, &arguments->generate, launcher, lks_signal_caught,
                            err);
    }
}

static void log_idle_flags(const lks_word_list *names)
{
    lks_buf list = {0};

    for (size_t i = 0; i < names->count; i++)
        lks_buf_printf(&list, " --%s", names->items[i]);
    if (list.size)
        lks_info("these options of vLLM's change nothing here:%s", list.data);
    lks_buf_free(&list);
}

static int coordinate(lks_launcher *launcher, void *arguments)
{
    lks_error err;

    log_idle_flags(&((const lks_arguments *)arguments)->idle_flags);
    if (run_command(arguments, launcher, &err) == LKS_OK)
        return EXIT_SUCCESS;
    if (!lks_signal_caught() || ((const lks_arguments *)arguments)->command == LKS_SERVE)
        lks_log(LKS_LOG_ERROR, "%s", err.message);
    return EXIT_FAILURE;
}

/* Whether the command line makes sense inside this job, or outside any if `job` is NULL. */
static lks_status check_job(lks_arguments *arguments, const lks_mpi_job *job, lks_error *err)
{
    int *size = &arguments->options.tensor_parallel_size;

    if (arguments->command == LKS_WORKER)
        return job ? LKS_OK
                   : lks_fail(err, LKS_EINVAL, "a worker must be started by Open MPI's mpirun");
    if (arguments->command == LKS_KEYGEN)
        return LKS_OK;
    LKS_TRY(lks_launch_check_coordinator(&arguments->launch, job != NULL, err));
    if (!job && (arguments->command == LKS_DOCTOR || arguments->bench.url))
        return LKS_OK;
    if (!job)
        return lks_job_refuse_copies(err);
    if (arguments->command == LKS_DOCTOR)
        return lks_fail(err, LKS_EINVAL, "doctor starts its own ranks: run it without mpirun");
    if (job->ranks > LKS_MAX_RANKS)
        return lks_fail(err, LKS_EINVAL, "mpirun started %d ranks, and the most is %d", job->ranks,
                        LKS_MAX_RANKS);
    if (job->local_ranks != job->ranks)
        return lks_fail(err, LKS_EINVAL,
                        "mpirun put the ranks on several hosts; for that, run lockstep without "
                        "mpirun and with --hostfile, or with --workers external");
    if (arguments->command == LKS_VERIFY)
        return LKS_OK; /* It refuses the job itself. */
    if (lks_flag_was_given(arguments, "tensor-parallel-size") && *size != job->ranks)
        return lks_fail(err, LKS_EINVAL, "--tp is %d, but mpirun started %d ranks; leave --tp out",
                        *size, job->ranks);
    *size = job->ranks;
    return LKS_OK;
}

/* Every rank does this, as NCCL may print there too. Only rank 0's output holds results. */
static lks_status take_standard_output(const lks_generate_options *generate, const lks_mpi_job *job,
                                       lks_error *err)
{
    const bool has_results =
        generate->output ? strcmp(generate->output, "-") == 0 : generate->input != NULL;

    if (lks_bypass_mpirun() || !has_results || job->rank != 0)
        return LKS_OK;
    return lks_fail(err, LKS_EINVAL,
                    "the results would pass through mpirun, which hides a failure to write them: "
                    "give --output FILE");
}

static int make_key(const char *path)
{
    lks_error err;

    if (lks_key_create(path, &err) == LKS_OK)
        return EXIT_SUCCESS;
    lks_log(LKS_LOG_ERROR, "%s", err.message);
    return EXIT_FAILURE;
}

static int print_information(const lks_arguments *arguments)
{
    if (arguments->help)
        lks_command_help(arguments->command, stdout);
    else
        printf("lockstep %s (build %s, %s CUDA)\n", lks_version, lks_build_id,
               lks_built_with_cuda ? "with" : "without");
    if (fflush(stdout) == 0 || errno == EPIPE)
        return EXIT_SUCCESS;
    lks_log(LKS_LOG_ERROR, "cannot write to standard output: %s", strerror(errno));
    return EXIT_FAILURE;
}

static int print_usage_error(int argc, const lks_arguments *arguments, const lks_error *err)
{
    const lks_command command = arguments->command;
    const lks_words *problems = &arguments->problems;

    if (argc < 2) {
        lks_command_help(LKS_NO_COMMAND, stderr);
    } else {
        lks_log(LKS_LOG_ERROR, "%s", err->message);
        for (size_t i = 0; problems->count > 1 && i < problems->count; i++)
            lks_log_item(LKS_LOG_ERROR, problems->items[i]);
        fprintf(stderr, "Try 'lockstep %s%s--help'.\n", lks_command_name(command),
                command == LKS_NO_COMMAND ? "" : " ");
    }
    return EXIT_USAGE;
}

static int run(int argc, char **argv, lks_arguments *arguments)
{
    lks_launcher launcher;
    lks_error err;
    lks_mpi_job job;
    const bool in_job = lks_job_find(&job);
    lks_status rc = lks_arguments_parse(argc, argv, arguments, &err);

    /* Under mpirun every rank comes to the same answer here, and rank 0 gives it. */
    if (rc == LKS_OK && (arguments->help || arguments->version))
        return job.rank == 0 ? print_information(arguments) : EXIT_SUCCESS;
    if (rc == LKS_OK)
        rc = check_job(arguments, in_job ? &job : NULL, &err);
    if (rc == LKS_OK && 1U << arguments->command & LKS_MODEL_COMMANDS)
        rc = lks_check_usage(&arguments->options, &arguments->generate, &arguments->bench, &err);
    if (rc != LKS_OK)
        return job.rank == 0 ? print_usage_error(argc, arguments, &err) : EXIT_SUCCESS;

    if (arguments->command == LKS_KEYGEN)
        return make_key(arguments->launch.key_file);
    lks_log_setup("lockstep", arguments->log_level);
    if (arguments->command == LKS_WORKER)
        return lks_rank_work(&job, &arguments->launch, argv);
    if (in_job)
        lks_rank_prepare(argv);
    if (in_job && take_standard_output(&arguments->generate, &job, &err) != LKS_OK)
        return print_usage_error(argc, arguments, &err);
    lks_arguments_hide_secrets(arguments);
    if (in_job)
        return lks_rank_host(&job, &arguments->launch, coordinate, arguments);
    lks_launcher_spawning(&launcher, &arguments->launch);
    return coordinate(&launcher, arguments);
}

int main(int argc, char **argv)
{
    lks_arguments arguments;

    prepare_process();

    const int status = run(argc, argv, &arguments);
    lks_arguments_free(&arguments);
    fflush(stdout);
    /* For a server, a signal is the usual way to end. */
    if (arguments.command != LKS_SERVE || status != EXIT_SUCCESS)
        lks_signals_reraise();
    return status;
}
