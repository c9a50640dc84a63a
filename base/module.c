#include "base/module.h"

#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <unistd.h>

#include "base/mem.h"

static const char *preferred_folder;

/* The path of the program or shared library that this code is part of, or NULL. */
static char *own_path(void)
{
    static const char marker;
    struct link_map *object;
    Dl_info info;

    if (dladdr1(&marker, &info, (void **)&object, RTLD_DL_LINKMAP) && object->l_name[0])
        return realpath(object->l_name, NULL);
    return realpath("/proc/self/exe", NULL);
}

static char *find_in(const char *folder, const char *subfolder, const char *name)
{
    char *path = lks_format("%s/%s/" LKS_MODULE_FILE, folder, subfolder, name);

    if (access(path, F_OK) == 0)
        return path;
    free(path);
    return NULL;
}

char *lks_module_find(const char *name)
{
    /* From a build folder; from bin, lib or lib64; from lib/TRIPLET; from a copy of the library. */
    static const char *const folders[] = {"../lib", "../lib/lockstep", "../lockstep", "lockstep"};
    char *path = preferred_folder ? find_in(preferred_folder, ".", name) : NULL;
    char *program = own_path();

    if (program)
        *strrchr(program, '/') = '\0';
    for (size_t i = 0; i < LKS_COUNT(folders) && program && !path; i++)
        path = find_in(program, folders[i], name);
    free(program);
    return path;
}

void lks_module_prefer(const char *folder)
{
    preferred_folder = folder;
}

lks_status lks_module_symbol(const char *name, const char *symbol, void **out, lks_error *err)
{
    char *path = lks_module_find(name);

    *out = NULL;
    if (!path)
        return lks_fail(err, LKS_ENOTFOUND, "this build has no " LKS_MODULE_FILE, name);

    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);

    *out = module ? dlsym(module, symbol) : NULL;
    if (!*out) {
        char *file = realpath(path, NULL); /* A worker's path is a link that users never made. */

        lks_error_set(err, LKS_EIO, "cannot load %s: %s", file ? file : path, dlerror());
        free(file);
    }
    free(path);
    return *out ? LKS_OK : LKS_EIO;
}
