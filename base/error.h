/* A function that can fail returns a status and describes the cause in the caller's lks_error.
 * Callers add context on the way up, and the top level reports it once. */
#pragma once

#include "base/macros.h"

LKS_BEGIN_C

typedef enum {
    LKS_OK = 0,
    LKS_EINVAL,       /* a bad argument, flag or request */
    LKS_EFORMAT,      /* a damaged or inconsistent file or message */
    LKS_EUNSUPPORTED, /* valid, but beyond what Lockstep does */
    LKS_ENOTFOUND,
    LKS_EEXIST,
    LKS_EDENIED,
    LKS_EFULL,  /* out of memory, pages, slots or disk; past a limit */
    LKS_ESTATE, /* not allowed at this moment */
    LKS_EIO,
    LKS_EDEVICE, /* CUDA, NCCL or MPI failed */
    LKS_EWORKER, /* another process failed or went away */
    LKS_ECANCELLED,
    LKS_ECONTEXT, /* a prompt and its output do not fit in the context */
} lks_status;

typedef struct {
    lks_status status;
    char message[1024];
    char field[64]; /* of a request, if one is at fault; else empty */
} lks_error;

/* Fills *err. Prefer lks_fail. */
void lks_error_set(lks_error *err, lks_status status, const char *format, ...) LKS_PRINTF(3, 4);

/* Fills *err and yields `status`. A macro, so that static analysis sees the value. */
#define lks_fail(err, status, ...) (lks_error_set(err, status, __VA_ARGS__), (status))

/* Puts "CONTEXT: " before the message and returns the error's status. */
lks_status lks_error_wrap(lks_error *err, const char *format, ...) LKS_PRINTF(2, 3);

/* Notes which of a request's fields is at fault, and returns the error's status. */
lks_status lks_error_blame(lks_error *err, const char *field);

/* lks_fail, and then lks_error_blame. */
#define lks_fail_field(err, field, status, ...)                                                    \
    (lks_error_set(err, status, __VA_ARGS__), lks_error_blame(err, field), (status))

/* Returns a failed status to the caller. Only for functions that hold nothing to clean up. */
#define LKS_TRY(call)                                                                              \
    do {                                                                                           \
        const lks_status try_status = (call);                                                      \
        if (try_status != LKS_OK)                                                                  \
            return try_status;                                                                     \
    } while (0)

/* LKS_TRY, for a call whose every failure is the fault of one field. */
#define LKS_TRY_FIELD(err, field, call)                                                            \
    do {                                                                                           \
        const lks_status try_status = (call);                                                      \
        if (try_status != LKS_OK) {                                                                \
            lks_error_blame(err, field);                                                           \
            return try_status;                                                                     \
        }                                                                                          \
    } while (0)

LKS_END_C
