/* The flags that say where the workers run and how they meet their coordinator. Strings are
 * borrowed. */
#pragma once

#include "comm/tcp.h"

#define LKS_START_TIMEOUT 120 /* seconds, where start_timeout is 0 */

typedef struct {
    bool external;           /* --workers external */
    const char *hostfile;    /* --hostfile */
    const char *mpirun_args; /* --mpirun-args */
    const char *coordinator; /* --coordinator */
    const char *key_file;  /* --worker-key-file; the channel is over TCP if and only if it is set */
    int heartbeat_timeout; /* --heartbeat-timeout */
    int start_timeout;     /* --worker-start-timeout */

    /* From lks_launch_read_files, so that a restart does not depend on these files. */
    char *hosts; /* the hostfile's text */
    lks_keys keys;

    /* Of a worker alone. */
    int ticket;                        /* --group */
    const char *model_dir, *draft_dir; /* --model, --draft-model */
} lks_launch_options;

/* Refuses flags that do not go together, and reads no file. `in_job`: mpirun started this process.
 */
lks_status lks_launch_check_coordinator(const lks_launch_options *options, bool in_job,
                                        lks_error *err);
lks_status lks_launch_check_worker(const lks_launch_options *options, lks_error *err);

/* Reads a coordinator's hostfile and key file. The caller frees options->hosts. */
lks_status lks_launch_read_files(lks_launch_options *options, lks_error *err);

/* Without --coordinator, the address is a free port on every interface. */
lks_status lks_launch_tcp(const lks_launch_options *options, lks_tcp *out, lks_error *err);

/* 0 for none. */
int lks_start_timeout(const lks_launch_options *options);
