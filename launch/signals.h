/* SIGINT, SIGTERM and SIGHUP. They end the process at once, except while they are caught: then the
 * first one asks it to stop, and only a second one ends it. One that comes within a second of the
 * first is the same request: `timeout` signals both its child and the child's group. */
#pragma once

#include "base/error.h"

/* A signal that the parent had us ignore, as nohup does, stays ignored. */
void lks_signals_catch(void);
void lks_signals_release(void);

/* From the first catch on: a descriptor that is readable once a signal has been caught. It is never
 * closed. */
int lks_signals_fd(void);

/* While they are caught: SIGINT no longer asks to stop, and only adds 1 to the eventfd that this
 * returns, which never blocks and is never closed. */
int lks_signals_divert_interrupts(void);

/* The signal that was caught, or 0. */
int lks_signal_caught(void);

/* Fails with LKS_ECANCELLED if one was. */
lks_status lks_signals_check(lks_error *err);

/* Dies of the signal that was caught, if any: a shell stops a script's loop only for that. */
void lks_signals_reraise(void);
