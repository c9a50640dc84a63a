#include "cli/doctor/driver.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

/* Values of CUdevice_attribute and CUcomputemode. */
enum { COMPUTE_MODE = 20, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
enum { EXCLUSIVE_PROCESS = 3 };

/* As in cuda.h, where a device is an int. */
typedef struct {
    int (*cuInit)(unsigned flags);
    int (*cuGetErrorString)(int result, const char **text);
    int (*cuDriverGetVersion)(int *version);
    int (*cuDeviceGetCount)(int *count);
    int (*cuDeviceGet)(int *device, int ordinal);
    int (*cuDeviceGetName)(char *name, int size, int device);
    int (*cuDeviceGetAttribute)(int *value, int attribute, int device);
    int (*cuDeviceCanAccessPeer)(int *can, int device, int peer);
    int (*cuDevicePrimaryCtxRetain)(void **context, int device);
    int (*cuCtxSetCurrent)(void *context);
    int (*cuMemGetInfo_v2)(size_t *free_bytes, size_t *total_bytes);
} driver;

static bool find(void *library, const char *name, void *function)
{
    void *symbol = dlsym(library, name);

    memcpy(function, &symbol, sizeof symbol);
    return symbol != NULL;
}

static lks_status load(driver *d, lks_error *err)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);

#define FIND(name) find(library, #name, &d->name)
    if (library && FIND(cuInit) && FIND(cuGetErrorString) && FIND(cuDriverGetVersion) &&
        FIND(cuDeviceGetCount) && FIND(cuDeviceGet) && FIND(cuDeviceGetName) &&
        FIND(cuDeviceGetAttribute) && FIND(cuDeviceCanAccessPeer) &&
        FIND(cuDevicePrimaryCtxRetain) && FIND(cuCtxSetCurrent) && FIND(cuMemGetInfo_v2))
        return LKS_OK;
    return lks_fail(err, LKS_ENOTFOUND, "%s", dlerror());
}

static bool succeeded(const driver *d, int result, const char *call, lks_driver_error *error)
{
    const char *text = NULL;

    if (result == 0)
        return true;
    d->cuGetErrorString(result, &text);
    error->result = result;
    snprintf(error->text, sizeof error->text, "%s gave error %d (%s)", call, result,
             text ? text : "which has no name");
    return false;
}

#define CALL(error, name, ...) succeeded(d, d->name(__VA_ARGS__), #name, error)

/* The context, which only the free memory needs, also shows that a process can use the GPU. */
static void describe(const driver *d, int ordinal, int count, lks_gpu_facts *gpu)
{
    lks_driver_error *e = &gpu->error;
    int device = 0, mode = 0;
    void *context;
    bool ok = CALL(e, cuDeviceGet, &device, ordinal) &&
              CALL(e, cuDeviceGetName, gpu->name, (int)sizeof gpu->name - 1, device) &&
              CALL(e, cuDeviceGetAttribute, &gpu->major, CAPABILITY_MAJOR, device) &&
              CALL(e, cuDeviceGetAttribute, &gpu->minor, CAPABILITY_MINOR, device) &&
              CALL(e, cuDeviceGetAttribute, &mode, COMPUTE_MODE, device) &&
              CALL(e, cuDevicePrimaryCtxRetain, &context, device) &&
              CALL(e, cuCtxSetCurrent, context) &&
              CALL(e, cuMemGetInfo_v2, &gpu->free_bytes, &gpu->total_bytes);

    gpu->exclusive = mode == EXCLUSIVE_PROCESS;
    for (int other = 0; ok && other < count; other++) {
        int peer = 0, can = 1;

        ok = other == ordinal || (CALL(e, cuDeviceGet, &peer, other) &&
                                  CALL(e, cuDeviceCanAccessPeer, &can, device, peer));
        gpu->peers |= (unsigned)(can != 0) << other;
    }
}

lks_status lks_driver_ask(void *facts, lks_error *err)
{
    lks_driver_facts *out = facts;
    driver functions, *d = &functions;

    LKS_TRY(load(d, err));
    if (!CALL(&out->error, cuDriverGetVersion, &out->version) || !CALL(&out->error, cuInit, 0) ||
        !CALL(&out->error, cuDeviceGetCount, &out->count))
        return LKS_OK;

    const int count = LKS_MIN(out->count, out->wanted);

    for (int g = 0; g < count; g++)
        describe(d, g, count, &out->gpus[g]);
    return LKS_OK;
}
