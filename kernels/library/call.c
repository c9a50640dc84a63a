/* Contexts, errors and the checks that several calls make. */
#include "kernels/library/call.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/mem.h"

enum { MAX_STRUCT_BYTES = 4096, MAX_THREADS = 1024 };

struct lockstep_context {
    pthread_mutex_t turn;
    lks_device *dev;
    void *own_stream;
};

static _Thread_local lks_error last_error;

const char *lockstep_version(void)
{
    return LKS_LIBRARY_VERSION;
}

const char *lockstep_last_error(void)
{
    return last_error.message;
}

lockstep_status lks_call_end(const char *name, lks_op_call *call)
{
    if (lks_passed(call))
        return LOCKSTEP_OK;
    lks_error_wrap(&call->err, "%s", name);
    last_error = call->err;
    if (call->err.status == LKS_EDEVICE)
        return LOCKSTEP_FAILED;
    return call->err.status == LKS_EUNSUPPORTED ? LOCKSTEP_UNSUPPORTED : LOCKSTEP_INVALID;
}

static lks_status open_device(const lockstep_open_args *a, lks_device **dev, lks_error *err)
{
    const lks_device_options options = {.ordinal = (int)a->ordinal,
                                        .threads = (int)LKS_MAX(a->threads, 1)};
    const lks_kernels *k = lks_cpu_kernels();
    int devices;

    if (a->device == LOCKSTEP_CUDA &&
        (lks_cuda_kernels(&k, err) != LKS_OK || k->count(&devices, err) != LKS_OK))
        return err->status = LKS_EUNSUPPORTED;
    return k->open(&options, dev, err);
}

lockstep_status lockstep_open(const lockstep_open_args *args, lockstep_context **out)
{
    lks_op_call *call = &(lks_op_call){0};
    lockstep_open_args a;

    if (out)
        *out = NULL;
    lks_require(call, out, "out is NULL");
    lks_read_args(call, args, &a, sizeof a);
    LKS_RANGE(device, LOCKSTEP_CPU, LOCKSTEP_CUDA);
    LKS_RANGE(ordinal, 0, INT32_MAX);
    LKS_RANGE(threads, 0, MAX_THREADS);
    if (out && lks_passed(call) && open_device(&a, &call->dev, &call->err) == LKS_OK) {
        *out = lks_alloc(1, sizeof **out);
        pthread_mutex_init(&(*out)->turn, NULL);
        (*out)->dev = call->dev;
        (*out)->own_stream = call->dev->stream;
    }
    return lks_call_end("open", call);
}

static void use_stream(lks_device *dev, void *stream)
{
    if (!dev->k->host_memory)
        dev->k->use_stream(dev, stream);
}

void lockstep_close(lockstep_context *context)
{
    if (!context)
        return;
    use_stream(context->dev, context->own_stream);
    context->dev->k->close(context->dev);
    pthread_mutex_destroy(&context->turn);
    free(context);
}

lockstep_status lks_call_run(const char *name, lockstep_context *context, void *stream,
                             lks_call_body *body, const void *args)
{
    lks_op_call call = {0};

    lks_require(&call, context, "the context is NULL");
    if (context) {
        pthread_mutex_lock(&context->turn);
        call.dev = context->dev;
        use_stream(call.dev, stream);
        body(&call, args);
        if (lks_passed(&call) && call.dev->k->check(call.dev, &call.err) != LKS_OK)
            call.err.status = LKS_EDEVICE;
        pthread_mutex_unlock(&context->turn);
    }
    return lks_call_end(name, &call);
}

void lks_require(lks_op_call *call, bool holds, const char *format, ...)
{
    va_list args;

    if (holds || !lks_passed(call))
        return;
    call->err.status = LKS_EINVAL;
    va_start(args, format);
    vsnprintf(call->err.message, sizeof call->err.message, format, args);
    va_end(args);
}

void lks_read_args(lks_op_call *call, const void *theirs, void *ours, size_t size)
{
    const uint64_t their_size = theirs ? *(const uint64_t *)theirs : 0;

    memset(ours, 0, size);
    lks_require(call, theirs, "the arguments are NULL");
    lks_require(call, their_size > 0 && their_size % 8 == 0 && their_size <= MAX_STRUCT_BYTES,
                "struct_size is %" PRIu64 "; set it to the size of the struct", their_size);
    if (!theirs || !lks_passed(call))
        return;
    memcpy(ours, theirs, LKS_MIN(size, their_size));
    for (size_t i = size; i < their_size; i++) {
        if (((const char *)theirs)[i])
            lks_error_set(&call->err, LKS_EUNSUPPORTED,
                          "a field is set that version %s lacks; upgrade liblockstep_kernels",
                          lockstep_version());
    }
}

void lks_check_range(lks_op_call *call, const char *name, int64_t value, int64_t low, int64_t high,
                     int multiple)
{
    lks_require(call, value >= low && value <= high,
                "%s is %" PRId64 ", and must be from %" PRId64 " to %" PRId64, name, value, low,
                high);
    lks_require(call, value % multiple == 0, "%s is %" PRId64 ", and must be a multiple of %d",
                name, value, multiple);
}

void lks_check_array(lks_op_call *call, const char *name, const void *array, bool needed, int align)
{
    lks_require(call, array || !needed, "%s is NULL", name);
    lks_require(call, (uintptr_t)array % (uintptr_t)align == 0,
                "%s must start at a multiple of %d bytes", name, align);
}

void lks_check_workspace(lks_op_call *call, const void *workspace, int64_t has, size_t needs)
{
    lks_require(call, has >= (int64_t)needs, "the workspace has %" PRId64 " bytes, and needs %zu",
                has, needs);
    lks_check_array(call, "workspace", workspace, needs > 0, 16);
}

void lks_check_head_dim(lks_op_call *call, int64_t d)
{
    lks_require(call, d == 64 || d == 80 || d == 96 || d == 128 || d == 256 || d == 512,
                "head_dim is %" PRId64 ", and must be 64, 80, 96, 128, 256 or 512", d);
}

void lks_check_page_size(lks_op_call *call, int64_t size)
{
    lks_require(call, size > 0 && size <= LKS_MAX_PAGE_SIZE && (size & (size - 1)) == 0,
                "page_size is %" PRId64 ", and must be a power of two up to %d", size,
                LKS_MAX_PAGE_SIZE);
}

void lks_check_cache(lks_op_call *call, const lks_heads *heads, lks_kv_cache cache, int64_t pages)
{
    const int64_t in_page = (int64_t)heads->kv_heads * heads->page_size;

    lks_check_range(call, "pages", pages, 1, INT32_MAX / heads->page_size, 1);
    lks_check_range(call, "page_stride", cache.page_stride, in_page * heads->head_dim, INT32_MAX,
                    cache.scales ? 16 : 8);
    if (cache.scales)
        lks_check_range(call, "scale_stride", cache.scale_stride, 2 * in_page, INT32_MAX, 2);
    lks_check_array(call, "kv_scales", cache.scales, false, 16);
    lks_check_array(call, "k_cache", cache.k, true, 16);
    lks_check_array(call, "v_cache", cache.v, true, 16);
}

lks_dtype lks_check_dtype(lks_op_call *call, int64_t dtype)
{
    lks_check_range(call, "dtype", dtype, LOCKSTEP_FLOAT32, LOCKSTEP_FLOAT16, 1);
    lks_require(call, dtype != LOCKSTEP_FLOAT32 || call->dev->k->host_memory,
                "float32 runs on the CPU only; use bfloat16 or float16");
    return dtype == LOCKSTEP_BFLOAT16 ? LKS_BF16 : dtype == LOCKSTEP_FLOAT16 ? LKS_F16 : LKS_F32;
}
