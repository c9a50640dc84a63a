#include "launch/rank.h"

#include <errno.h>
#include <mpi.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/log.h"
#include "base/log_queue.h"
#include "base/module.h"
#include "launch/group.h"
#include "launch/job.h"
#include "launch/lifeline.h"
#include "launch/process.h"
#include "launch/program.h"
#include "launch/secrets.h"
#include "worker/worker.h"

/* The first rank to exit makes mpirun kill the others. So a rank with nothing to say lingers this
 * many seconds, which lets the process that knows the cause report it and set the job's status. */
enum { LINGER = 3 };

typedef struct {
    int rank;
    int line;             /* the lifeline, or -1 */
    pid_t coordinator;    /* 0 until the go-ahead */
    pid_t child;          /* the coordinator, on a rank 0 that forked it */
    lks_rendezvous place; /* with a child */
    atomic_bool finished;
} rank_state;

static bool read_variable(const char *name, int *out)
{
    const char *text = getenv(name);

    if (text)
        *out = (int)strtol(text, NULL, 10);
    return text != NULL;
}

bool lks_job_find(lks_mpi_job *job)
{
    *job = (lks_mpi_job){0};
    return read_variable("OMPI_COMM_WORLD_SIZE", &job->ranks) &&
           read_variable("OMPI_COMM_WORLD_RANK", &job->rank) &&
           read_variable("OMPI_COMM_WORLD_LOCAL_SIZE", &job->local_ranks);
}

lks_status lks_job_refuse_copies(lks_error *err)
{
    static const struct {
        const char *variable, *launcher;
    } counts[] = {{"SLURM_STEP_NUM_TASKS", "srun"}, {"PMI_SIZE", "the mpiexec of another MPI"}};

    /* `srun --pty` starts one shell, however many tasks it counts. */
    for (size_t i = 0; i < LKS_COUNT(counts) && !getenv("SLURM_PTY_PORT"); i++) {
        int copies;

        if (read_variable(counts[i].variable, &copies) && copies > 1)
            return lks_fail(
                err, LKS_EINVAL,
                "%s started %d separate copies of lockstep: start one, with --tp %d, or "
                "use Open MPI's mpirun. If separate copies are meant, unset %s for them",
                counts[i].launcher, copies, copies, counts[i].variable);
    }
    return LKS_OK;
}

static int report(const lks_error *err)
{
    lks_log(LKS_LOG_ERROR, "%s", err->message);
    return 1;
}

static void name_log(int rank)
{
    char name[32];

    snprintf(name, sizeof name, "lockstep rank %d", rank);
    lks_log_setup(name, lks_log_threshold());
}

/* Returns the status that a shell would. */
static int await_child(rank_state *self)
{
    const int status = lks_reap(self->child);

    lks_rendezvous_close(&self->place);
    if (!WIFSIGNALED(status))
        return WEXITSTATUS(status);

    char *how = lks_describe_exit(status);
    lks_log(LKS_LOG_ERROR, "the coordinator (pid %d) %s", self->child, how);
    free(how);
    return 128 + WTERMSIG(status);
}

/* A thread, as the rank itself may be deep in a collective or a long load. */
static void *guard(void *arg)
{
    rank_state *self = arg;
    char byte;

    while (read(self->line, &byte, 1) > 0)
        continue;
    if (self->finished)
        return NULL;
    if (self->child)
        _exit(await_child(self));
    alarm(2 * LINGER); /* Standard error may be a full pipe. */
    if (self->rank == 0)
        lks_log(LKS_LOG_ERROR, "the coordinator (pid %d) died", self->coordinator);
    else
        sleep(LINGER);
    _exit(1);
}

static void start_mpi(void)
{
    int provided;

    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided); /* It aborts if it fails. */
}

static lks_status open_world(lks_worker_options *worker, lks_error *err)
{
    int started;

    MPI_Initialized(&started);
    if (!started)
        start_mpi();
    return lks_collective_open_mpi(&worker->host, err);
}

static void close_worker(lks_worker_options *worker)
{
    lks_link_close(worker->link);
    worker->host->close(worker->host);
}

/* Runs the worker under guard, and returns only after an orderly shutdown. */
static void work(rank_state *self, const char *address)
{
    lks_worker_options worker = {0};
    pthread_t thread;
    lks_error err;

    if (lks_start_thread(&thread, guard, self, &err) != LKS_OK)
        _exit(report(&err));
    if (open_world(&worker, &err) != LKS_OK ||
        lks_link_open(address, self->rank, &worker.link, &err) != LKS_OK)
        _exit(report(&err));
    if (lks_worker_run(&worker, &err) != LKS_OK) {
        sleep(LINGER);
        _exit(report(&err)); /* exit() could wait for a device that is stuck in a collective. */
    }
    close_worker(&worker);
    self->finished = true;
    shutdown(self->line, SHUT_RDWR);
    pthread_join(thread, NULL);
}

static int work_on_this_host(const lks_mpi_job *job, const char *address)
{
    rank_state self = {.rank = job->rank};
    lks_error err;

    lks_module_prefer(getenv(LKS_MODULES_VARIABLE));
    lks_log_queue_start(); /* Standard error will be the coordinator's. */
    if (lks_lifeline_connect(address, job->rank, &self.line, &err) != LKS_OK)
        return report(&err);
    self.coordinator = lks_lifeline_await_go(self.line);
    if (!self.coordinator)
        return 1;
    work(&self, address);
    MPI_Finalize();
    return 0;
}

typedef struct {
    const lks_launch_options *options;
    lks_worker_options worker;
    pthread_t guard;
    atomic_bool whole; /* every rank of the job has joined */
    int finished;      /* an eventfd */
} remote_state;

/* Over TCP the step channel is the lifeline. The coordinator may wait for a job without limit, so a
 * job whose ranks cannot reach each other must end itself. */
static void *guard_link(void *arg)
{
    const remote_state *self = arg;
    const lks_launch_options *options = self->options;
    const int seconds = options->start_timeout ? options->start_timeout : LKS_START_TIMEOUT;
    bool lost = lks_link_await_loss(self->worker.link, self->finished, 1000 * seconds);

    if (!lost && self->whole) {
        lost = lks_link_await_loss(self->worker.link, self->finished, LKS_WAIT_FOREVER);
        if (!lost)
            return NULL;
    }
    alarm(LINGER); /* Standard error may be a full pipe. */
    if (lost)
        lks_log(LKS_LOG_ERROR,
                "the coordinator at %s is lost: it died, gave up on these workers, or was cut off "
                "for --heartbeat-timeout, %d s",
                options->coordinator, options->heartbeat_timeout);
    else
        lks_log(LKS_LOG_ERROR,
                "the other ranks did not join within --worker-start-timeout, %d s; check that each "
                "host reaches the coordinator, and the others by MPI (--mca btl_tcp_if_include)",
                seconds);
    _exit(1);
}

static lks_status open_guarded_link(remote_state *self, lks_tcp *tcp, lks_error *err)
{
    const lks_collective *world = self->worker.host;
    const int seconds = self->options->start_timeout;

    LKS_TRY(lks_link_open_tcp(tcp, world->rank, world->ranks,
                              seconds ? 1000 * seconds : LKS_WAIT_FOREVER, &self->worker.link,
                              err));
    return lks_start_thread(&self->guard, guard_link, self, err);
}

/* Rank 0 goes first, and its ticket lets in the others of its job. */
static lks_status join(remote_state *self, lks_error *err)
{
    uint32_t tickets[LKS_MAX_RANKS];
    lks_tcp tcp;

    LKS_TRY(lks_launch_tcp(self->options, &tcp, err));
    LKS_TRY(open_world(&self->worker, err));

    lks_collective *world = self->worker.host;
    if (world->rank == 0) {
        lks_info("joining the coordinator at %s", self->options->coordinator);
        LKS_TRY(open_guarded_link(self, &tcp, err));
    }
    world->all_gather(world, &tcp.ticket, tickets, sizeof tcp.ticket);
    tcp.ticket = tickets[0];
    if (world->rank != 0)
        LKS_TRY(open_guarded_link(self, &tcp, err));
    /* No rank reports until all are in, so that the coordinator can forget a job that fails to. */
    MPI_Barrier(MPI_COMM_WORLD);
    self->whole = true;
    return LKS_OK;
}

static int work_over_tcp(const lks_launch_options *options)
{
    remote_state self = {
        .options = options,
        .worker = {.model_dir = options->model_dir, .draft_dir = options->draft_dir},
        .finished = eventfd(0, EFD_CLOEXEC)};
    lks_error err;

    if (join(&self, &err) != LKS_OK)
        _exit(report(&err));
    if (lks_worker_run(&self.worker, &err) != LKS_OK) {
        report(&err);
        sleep(LINGER); /* The coordinator hangs up once it has the failure. */
        _exit(1);
    }
    eventfd_write(self.finished, 1);
    pthread_join(self.guard, NULL);
    close_worker(&self.worker);
    MPI_Finalize();
    return 0;
}

/* By default mpirun pins each of one or two ranks to a core, and more to a socket, which would
 * leave all of a rank's threads and the coordinator there. A binding that the user chose stays. */
static void undo_default_binding(void)
{
    static const char *const choices[] = {"OMPI_MCA_hwloc_base_binding_policy",
                                          "OMPI_MCA_hwloc_base_cpu_list",
                                          "OMPI_MCA_rmaps_base_mapping_policy",
                                          "OMPI_MCA_rmaps_rank_file_path",
                                          "OMPI_MCA_orte_rankfile",
                                          "PRTE_MCA_hwloc_default_binding_policy"};
    cpu_set_t cores;

    for (size_t i = 0; i < LKS_COUNT(choices); i++) {
        if (getenv(choices[i]))
            return;
    }
    if (sched_getaffinity(getppid(), sizeof cores, &cores) == 0)
        sched_setaffinity(0, sizeof cores, &cores);
}

/* Returns if the variables are set already, or if the restart fails, which costs only speed. */
static void restart_without_spinning(char **argv)
{
    static char *const variables[] = {LKS_SPIN_VARIABLES};
    char *program = getenv("GOMP_SPINCOUNT") ? NULL : realpath("/proc/self/exe", NULL);
    bool set = program != NULL;

    for (size_t i = 0; i < LKS_COUNT(variables) && set; i++)
        set = putenv(variables[i]) == 0;
    if (set)
        execv(program, argv);
    free(program);
}

void lks_rank_prepare(char **argv)
{
    undo_default_binding();
    restart_without_spinning(argv);
}

/* The coordinator's folder is on its own host. On the others, mpirun's daemon cleans up. */
static void forget_foreign_memory_folder(void)
{
    const char *folder = getenv(LKS_MEMORY_VARIABLE);
    struct stat found;

    if (folder && (lstat(folder, &found) != 0 || found.st_uid != geteuid()))
        unsetenv(LKS_MEMORY_VARIABLE);
}

int lks_rank_work(const lks_mpi_job *job, const lks_launch_options *options, char **argv)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    name_log(job->rank);
    lks_secrets_clear_environment(true);
    if (!options->key_file)
        return work_on_this_host(job, options->coordinator);
    lks_rank_prepare(argv);
    if (options->ticket)
        forget_foreign_memory_folder();
    return work_over_tcp(options);
}

/* Sets self->child as fork() does. Rank 0 connects first, so that its death is never missed. */
static lks_status fork_coordinator(rank_state *self, lks_error *err)
{
    LKS_TRY(lks_rendezvous_open(&self->place, err));
    LKS_TRY(lks_lifeline_connect(self->place.address, 0, &self->line, err));
    self->child = fork();
    if (self->child < 0)
        return lks_fail(err, LKS_EFULL, "cannot start the coordinator: %s", strerror(errno));
    lks_close(self->child ? &self->place.listener : &self->line);
    return LKS_OK;
}

int lks_rank_host(const lks_mpi_job *job, const lks_launch_options *options,
                  int (*coordinate)(lks_launcher *launcher, void *context), void *context)
{
    rank_state self = {.rank = job->rank, .line = -1};
    char *address = self.place.address;
    lks_error err;

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (job->rank == 0 && fork_coordinator(&self, &err) != LKS_OK)
        return report(&err);
    if (job->rank == 0 && self.child == 0) {
        lks_launcher launcher;
        const int status =
            lks_launcher_adopting(&launcher, options, &self.place, job->ranks, &err) == LKS_OK
                ? coordinate(&launcher, context)
                : report(&err);

        lks_launcher_abandon(&launcher);
        return status;
    }

    name_log(job->rank);
    lks_secrets_clear_environment(true);
    start_mpi();
    MPI_Bcast(address, sizeof self.place.address, MPI_CHAR, 0, MPI_COMM_WORLD);
    /* A coordinator that has ended already, say over a bad flag, simply needs no workers. */
    if (self.line >= 0 || lks_lifeline_connect(address, job->rank, &self.line, &err) == LKS_OK)
        self.coordinator = lks_lifeline_await_go(self.line);
    if (self.coordinator)
        work(&self, address);

    const int status = self.child ? await_child(&self) : 0;
    MPI_Finalize();
    return status;
}
