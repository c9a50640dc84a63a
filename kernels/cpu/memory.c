/* Host memory: how much there is, and allocation. */
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/mem.h"
#include "kernels/cpu/cpu.h"

enum { ALIGNMENT = 256, HUGE_PAGE = 2 << 20 };

/* Where each version of cgroups keeps a group's memory accounts. */
typedef struct {
    const char *marker; /* comes before the group's path in /proc/self/cgroup */
    const char *mount, *limit, *usage;
    const char *file_cache[2]; /* keys in memory.stat */
} cgroup_files;

static const cgroup_files cgroup_versions[] = {
    {"0::", "/sys/fs/cgroup", "memory.max", "memory.current", {"active_file ", "inactive_file "}},
    {":memory:",
     "/sys/fs/cgroup/memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_active_file ", "total_inactive_file "}},
};

/* The number after `key` on the first line that starts with it, or else `otherwise`. */
static size_t read_number(const char *folder, const char *name, const char *key, size_t otherwise)
{
    char *path = lks_format("%s/%s", folder, name), line[256], *end;
    FILE *file = fopen(path, "re");
    size_t number = otherwise;

    free(path);
    if (!file)
        return otherwise;
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) != 0)
            continue;
        number = strtoull(line + strlen(key), &end, 10);
        if (end == line + strlen(key))
            number = otherwise;
        break;
    }
    fclose(file);
    return number;
}

/* This process's group, or NULL. The caller frees it. */
static char *cgroup_folder(const cgroup_files *files)
{
    FILE *file = fopen("/proc/self/cgroup", "re");
    char line[PATH_MAX], *folder = NULL;

    if (!file)
        return NULL;
    while (!folder && fgets(line, sizeof line, file)) {
        const char *found = strstr(line, files->marker);

        line[strcspn(line, "\n")] = '\0';
        if (found)
            folder = lks_format("%s%s", files->mount, found + strlen(files->marker));
    }
    fclose(file);
    return folder;
}

static void apply_limit(const cgroup_files *files, const char *folder, size_t *free_bytes,
                        size_t *total_bytes)
{
    const size_t limit = read_number(folder, files->limit, "", SIZE_MAX);
    size_t used = read_number(folder, files->usage, "", 0);

    /* The kernel drops cached files, such as a checkpoint just read, before it refuses memory. */
    for (size_t i = 0; i < LKS_COUNT(files->file_cache); i++) {
        const size_t cached = read_number(folder, "memory.stat", files->file_cache[i], 0);

        used -= LKS_MIN(used, cached);
    }
    *total_bytes = LKS_MIN(*total_bytes, limit);
    *free_bytes = LKS_MIN(*free_bytes, limit - LKS_MIN(limit, used));
}

void lks_cpu_memory(lks_device *dev, size_t *free_bytes, size_t *total_bytes)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const size_t unused_kib = (size_t)sysconf(_SC_AVPHYS_PAGES) * page / 1024;

    (void)dev;
    *total_bytes = (size_t)sysconf(_SC_PHYS_PAGES) * page;
    *free_bytes = read_number("/proc", "meminfo", "MemAvailable:", unused_kib) * 1024;
    for (size_t i = 0; i < LKS_COUNT(cgroup_versions); i++) {
        const cgroup_files *files = &cgroup_versions[i];
        char *folder = cgroup_folder(files);

        /* Any ancestor may hold the limit, and a container sees its own group at the mount. */
        while (folder && strlen(folder) >= strlen(files->mount)) {
            apply_limit(files, folder, free_bytes, total_bytes);
            *strrchr(folder, '/') = '\0';
        }
        free(folder);
    }
}

static char *align_up(char *p, size_t alignment)
{
    return p + (alignment - (uintptr_t)p % alignment) % alignment;
}

/* calloc maps a large block afresh, so its pages cost nothing until they are touched. The block's
 * address is kept just before the aligned part. */
void *lks_cpu_alloc(lks_device *dev, size_t bytes)
{
    char *block = bytes < PTRDIFF_MAX - ALIGNMENT ? calloc(1, bytes + ALIGNMENT) : NULL;

    (void)dev;
    if (!block)
        return NULL;

    char *memory = align_up(block + sizeof block, ALIGNMENT);
    memcpy(memory - sizeof block, &block, sizeof block);

    /* Streaming weights through small pages misses the TLB. Only advice: it may be refused. */
    const size_t skipped = (size_t)(align_up(memory, HUGE_PAGE) - memory);
    if (bytes >= skipped + HUGE_PAGE)
        madvise(memory + skipped, (bytes - skipped) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    return memory;
}

void lks_cpu_free(lks_device *dev, void *memory)
{
    (void)dev;
    if (memory)
        free(((void **)memory)[-1]);
}

/* Pages that are dropped come back as zeros when they are touched. */
void lks_cpu_unmap(lks_device *dev, void *memory, size_t bytes)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *start = memory;
    const size_t head = LKS_MIN((size_t)(align_up(start, page) - start), bytes);
    const size_t whole = (bytes - head) / page * page;

    (void)dev;
    memset(start, 0, head);
    if (whole > 0 && madvise(start + head, whole, MADV_DONTNEED) != 0)
        memset(start + head, 0, whole);
    memset(start + head + whole, 0, bytes - head - whole);
}

bool lks_cpu_remap(lks_device *dev, void *memory, size_t bytes)
{
    (void)dev, (void)memory, (void)bytes;
    return true;
}

void *lks_scratch_reserve(lks_scratch *scratch, size_t bytes)
{
    if (bytes + ALIGNMENT > scratch->size) {
        free(scratch->data);
        scratch->size = LKS_MAX(bytes + ALIGNMENT, 2 * scratch->size);
        scratch->data = lks_alloc(scratch->size, 1);
    }
    return align_up(scratch->data, ALIGNMENT);
}
