/* What the library's entry points share: reading arguments, checking them, and taking turns.
 *
 * Every field of a public struct is 8 bytes wide. Keep it so: a struct then has no padding for a
 * later field to hide in, and a binding needs only the order of the fields. */
#pragma once

#include <lockstep_kernels.h>

#include "kernels/kernels.h"

enum {
    LKS_MAX_WIDTH = 1 << 20, /* of a matrix */
    LKS_MAX_HEADS = 1024,
    LKS_WORKSPACE_ALIGN = 256,
};

/* The checks keep the first failure and do nothing after it, so a function lists them and looks
 * once. Until it has looked, it must not compute with the values. */
typedef struct {
    lks_device *dev; /* NULL for a call without a context */
    lks_error err;
} lks_op_call;

/* Runs body(call, args) alone on the context, with the device's stream set to `stream`. */
typedef void lks_call_body(lks_op_call *call, const void *args);
lockstep_status lks_call_run(const char *name, lockstep_context *context, void *stream,
                             lks_call_body *body, const void *args);

/* Defines lockstep_NAME, which runs the function NAME on a lockstep_NAME_args. */
#define LKS_ENTRY(name)                                                                            \
    lockstep_status lockstep_##name(lockstep_context *context, void *stream,                       \
                                    const lockstep_##name##_args *args)                            \
    {                                                                                              \
        return lks_call_run(#name, context, stream, name, args);                                   \
    }

/* The call's status. A failure becomes the thread's last error. */
lockstep_status lks_call_end(const char *name, lks_op_call *call);

static inline bool lks_passed(const lks_op_call *call)
{
    return call->err.status == LKS_OK;
}

/* Whether the checks have passed, and arrays can be checked too. */
static inline bool lks_can_read(const lks_op_call *call)
{
    return lks_passed(call) && call->dev->k->host_memory;
}

/* Copies a caller's struct, of any version, into ours. What it lacks is zero. */
void lks_read_args(lks_op_call *call, const void *theirs, void *ours, size_t size);

void lks_require(lks_op_call *call, bool holds, const char *format, ...) LKS_PRINTF(3, 4);
void lks_check_range(lks_op_call *call, const char *name, int64_t value, int64_t low, int64_t high,
                     int multiple);
void lks_check_array(lks_op_call *call, const char *name, const void *array, bool needed,
                     int align);
void lks_check_workspace(lks_op_call *call, const void *workspace, int64_t has, size_t needs);
void lks_check_head_dim(lks_op_call *call, int64_t head_dim);
void lks_check_page_size(lks_op_call *call, int64_t page_size);
void lks_check_cache(lks_op_call *call, const lks_heads *heads, lks_kv_cache cache, int64_t pages);
lks_dtype lks_check_dtype(lks_op_call *call, int64_t dtype);

/* For a field of the struct `a`. LKS_DATA is for the arrays that kernels load as vectors. */
#define LKS_RANGE(field, low, high) lks_check_range(call, #field, a.field, low, high, 1)
#define LKS_MULTIPLE(field, of, low, high) lks_check_range(call, #field, a.field, low, high, of)
#define LKS_DATA(field, needed) lks_check_array(call, #field, a.field, needed, 16)
#define LKS_ARRAY(field, needed) lks_check_array(call, #field, a.field, needed, sizeof *a.field)
