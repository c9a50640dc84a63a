#pragma once

#include <pthread.h>

#include "base/error.h"

/* Starts a thread that handles no signals, with 8 MiB of stack whatever `ulimit -s` says. */
lks_status lks_start_thread(pthread_t *thread, void *(*run)(void *), void *arg, lks_error *err);
