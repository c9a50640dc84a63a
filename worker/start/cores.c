#include "worker/start/cores.h"

#include <dirent.h>
#include <stdio.h>

#include "base/mem.h"

/* A rank has its own thread, the driver's, NCCL's and ZeroMQ's, and at worst every rank's GPU is
 * near the same cores. */
enum { LEAST_CORES = 4, CORES_PER_RANK = 2 };

/* The kernel's form: "0-15,32-47". */
static void parse_list(const char *text, cpu_set_t *cores)
{
    for (char *end;; text = end + 1) {
        const unsigned long first = strtoul(text, &end, 10);

        if (end == text)
            return;

        const unsigned long last = *end == '-' ? strtoul(end + 1, &end, 10) : first;
        for (unsigned long core = first; core <= last && core < CPU_SETSIZE; core++)
            CPU_SET(core, cores);
        if (*end != ',')
            return;
    }
}

bool lks_cores_near(const char *root, const char *bus_id, int ranks, cpu_set_t *cores)
{
    char *path = lks_format("%s/sys/bus/pci/devices/%s/local_cpulist", root, bus_id);
    FILE *file = fopen(path, "re");
    char text[4096];
    cpu_set_t near;

    CPU_ZERO(&near);
    if (file && fgets(text, sizeof text, file))
        parse_list(text, &near);
    if (file)
        fclose(file);
    free(path);
    CPU_AND(&near, &near, cores);
    if (CPU_EQUAL(&near, cores) || CPU_COUNT(&near) < LKS_MAX(LEAST_CORES, CORES_PER_RANK * ranks))
        return false;
    *cores = near;
    return true;
}

void lks_cores_bind(const cpu_set_t *cores)
{
    DIR *threads = opendir("/proc/self/task");

    /* "." and ".." come out as 0, which is the calling thread. */
    for (const struct dirent *entry; threads && (entry = readdir(threads));)
        sched_setaffinity((pid_t)strtol(entry->d_name, NULL, 10), sizeof *cores, cores);
    if (threads)
        closedir(threads);
}
