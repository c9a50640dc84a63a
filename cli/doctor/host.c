#include "cli/doctor/host.h"

#include <errno.h>
#include <glob.h>
#include <inttypes.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/mem.h"
#include "cli/arguments.h"
#include "worker/model/setup.h"

enum {
    RANK_BYTES = 1 << 30,     /* a CUDA context's host side, or the CPU's KV cache */
    MPI_SHM_BYTES = 16 << 20, /* for each rank */
    NCCL_SHM_BYTES = 512 << 20,
};

/* What follows `key` on the first line that has it, or NULL. The caller frees it. */
static char *read_after(const char *folder, const char *name, const char *key)
{
    char *path = lks_format("%s/%s", folder, name), *found = NULL, line[4096];
    FILE *file = fopen(path, "re");

    while (file && !found && fgets(line, sizeof line, file)) {
        const char *at = strstr(line, key);

        line[strcspn(line, "\n")] = '\0';
        found = at ? lks_strdup(at + strlen(key)) : NULL;
    }
    if (file)
        fclose(file);
    free(path);
    return found;
}

static uint64_t read_bytes(const char *folder, const char *name, const char *key, uint64_t unit)
{
    char *text = read_after(folder, name, key), *end = text;
    const uint64_t number = text ? strtoull(text, &end, 10) : 0;
    const bool found = end != text;

    free(text);
    return found ? number * unit : LKS_UNLIMITED;
}

/* A batch system puts its limit on a parent of the process's own group. */
static uint64_t cgroup_limit(const char *root, const char *key, const char *mount, const char *name)
{
    char *group = read_after(root, "proc/self/cgroup", key);
    char *folder = lks_format("%s%s%s/", root, mount, group ? group : "");
    const char *top = folder + strlen(root) + strlen(mount);
    uint64_t lowest = LKS_UNLIMITED;

    for (char *slash; (slash = strrchr(top, '/'));) {
        *slash = '\0';

        const uint64_t limit = read_bytes(folder, name, "", 1);

        lowest = LKS_MIN(lowest, limit);
    }
    free(folder);
    free(group);
    return lowest;
}

static uint64_t as_limit(rlim_t value)
{
    return value == RLIM_INFINITY ? LKS_UNLIMITED : value;
}

lks_host_facts lks_host_facts_read(const char *root)
{
    const uint64_t v2 = cgroup_limit(root, "0::", "/sys/fs/cgroup", "memory.max");
    const uint64_t v1 =
        cgroup_limit(root, ":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes");
    char *shm = lks_format("%s/dev/shm", root);
    char *adapters = lks_format("%s/sys/class/infiniband/*", root);
    lks_host_facts host = {.available_bytes =
                               read_bytes(root, "proc/meminfo", "MemAvailable:", 1024),
                           .cgroup_bytes = LKS_MIN(v1, v2)};
    struct rlimit files = {0}, locked = {0};
    struct statvfs space;
    glob_t found;

    if (access(shm, W_OK) == 0 && statvfs(shm, &space) == 0)
        host.shm_bytes = (uint64_t)space.f_bavail * space.f_frsize;
    else
        host.shm_error = errno;
    getrlimit(RLIMIT_NOFILE, &files);
    getrlimit(RLIMIT_MEMLOCK, &locked);
    host.open_files = as_limit(files.rlim_max);
    host.locked_bytes = as_limit(locked.rlim_cur);
    host.infiniband = glob(adapters, 0, NULL, &found) == 0;
    globfree(&found);
    free(adapters);
    free(shm);
    return host;
}

static void check_memory(const lks_host_facts *host, int ranks, lks_findings *f)
{
    const bool capped = host->cgroup_bytes < host->available_bytes;
    const uint64_t bytes = capped ? host->cgroup_bytes : host->available_bytes;
    const char *what = capped ? "is the control group's limit" : "is available";

    if (bytes == LKS_UNLIMITED)
        lks_found_skipped(f, "host memory", "/proc/meminfo does not tell");
    else if (bytes < (uint64_t)ranks * RANK_BYTES)
        lks_found_warning(f, "host memory",
                          capped ? "raise the container's or the job's memory limit, or lower --tp"
                                 : "stop other programs, or lower --tp",
                          "%.1f GiB %s, and a rank may take 1 GiB beside any weights",
                          lks_gib(bytes), what);
    else
        lks_found_ok(f, "host memory", "%.1f GiB %s", lks_gib(bytes), what);
}

static void check_shm(const lks_host_facts *host, int ranks, bool nccl, lks_findings *f)
{
    static const char remedy[] = "mount a tmpfs of 1 GiB there: --shm-size=1g under Docker, and an "
                                 "emptyDir with medium Memory under Kubernetes";
    const uint64_t wanted = nccl ? NCCL_SHM_BYTES : (uint64_t)ranks * MPI_SHM_BYTES;

    if (host->shm_error)
        lks_found_warning(f, "/dev/shm", remedy, "cannot be written: %s",
                          strerror(host->shm_error));
    else if (host->shm_bytes < wanted)
        lks_found_warning(f, "/dev/shm", remedy,
                          "%" PRIu64 " MiB free, and %s may need %" PRIu64 " MiB",
                          host->shm_bytes >> 20, nccl ? "NCCL" : "Open MPI", wanted >> 20);
    else
        lks_found_ok(f, "/dev/shm", "%" PRIu64 " MiB free", host->shm_bytes >> 20);
}

static void check_open_files(const lks_host_facts *host, lks_findings *f)
{
    const int connections = lks_command_defaults(LKS_SERVE).serve.max_connections;

    if (host->open_files <= (uint64_t)connections)
        lks_found_warning(f, "open files",
                          "raise ulimit -Hn (LimitNOFILE under systemd, --ulimit nofile under "
                          "Docker), or lower --max-connections",
                          "at most %" PRIu64 ", too few for the %d connections that serve allows",
                          host->open_files, connections);
    else
        lks_found_ok(f, "open files", "at most %" PRIu64, host->open_files);
}

static void check_locked_memory(const lks_host_facts *host, bool cuda, lks_findings *f)
{
    if (host->locked_bytes == LKS_UNLIMITED)
        lks_found_ok(f, "locked memory", "unlimited");
    else if (cuda && host->infiniband)
        lks_found_warning(f, "locked memory",
                          "set ulimit -l unlimited (LimitMEMLOCK=infinity under systemd, --ulimit "
                          "memlock=-1 under Docker)",
                          "at most %" PRIu64 " KiB, and NCCL locks its buffers for InfiniBand",
                          host->locked_bytes >> 10);
    else
        lks_found_ok(f, "locked memory",
                     "at most %" PRIu64 " KiB, which matters only to NCCL over InfiniBand",
                     host->locked_bytes >> 10);
}

void lks_check_host(const lks_host_facts *host, int ranks, bool cuda, lks_findings *f)
{
    check_memory(host, ranks, f);
    check_shm(host, ranks, cuda && ranks > 1, f);
    check_open_files(host, f);
    check_locked_memory(host, cuda, f);
}
