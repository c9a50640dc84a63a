/* The host's memory and this process's limits. None of them is sure to stop a run, so they give
 * warnings at worst. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "cli/doctor/findings.h"

#define LKS_UNLIMITED UINT64_MAX

typedef struct {
    uint64_t available_bytes; /* on the host; LKS_UNLIMITED if it does not tell */
    uint64_t cgroup_bytes;    /* the lowest limit of this process's control groups */
    int shm_error;            /* an errno if /dev/shm cannot be written */
    uint64_t shm_bytes;       /* free there */
    uint64_t open_files;      /* the hard limit, as `serve` raises the soft one */
    uint64_t locked_bytes;
    bool infiniband;
} lks_host_facts;

/* Looks under `root` ("" but for tests) at /proc, /sys and /dev. */
lks_host_facts lks_host_facts_read(const char *root);

void lks_check_host(const lks_host_facts *host, int ranks, bool cuda, lks_findings *f);
