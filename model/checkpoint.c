#include "model/checkpoint.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "model/binding.h"
#include "model/quant/modules.h"

/* To read a mapped page past the end of its file raises SIGBUS. */
static void report_shrunken_file(int signal)
{
    static const char message[] = "lockstep: error: a file of weights shrank while it was being "
                                  "read; start again when nothing is writing to it\n";

    (void)signal;
    (void)!write(STDERR_FILENO, message, sizeof message - 1);
    _exit(EXIT_FAILURE);
}

/* The handler is in place while any checkpoint is open. */
static void count_open(int change)
{
    static int count;

    count += change;
    signal(SIGBUS, count ? report_shrunken_file : SIG_DFL);
}

static lks_checkpoint *create(void)
{
    count_open(1);
    return lks_alloc(1, sizeof(lks_checkpoint));
}

/* Takes over `c`, whose tensor set was opened with the status `rc`. */
static lks_status bind_set(lks_checkpoint *c, lks_status rc, const char *dir,
                           const lks_config *config, lks_checkpoint **out, lks_error *err)
{
    if (rc == LKS_OK)
        rc = lks_bind_tensors(c, dir, config, err);
    *out = rc == LKS_OK ? c : NULL;
    if (rc != LKS_OK)
        lks_checkpoint_close(c);
    return rc;
}

static void check_tied_head(lks_checkpoint *c, const char *dir, lks_config *config)
{
    if (!(config->features & LKS_TIED_HEAD))
        return;
    lks_untie_trained_head(c, dir, config);
    lks_checkpoint_drop_pages(c);
}

lks_status lks_checkpoint_open(const char *dir, lks_config *config, lks_checkpoint **out,
                               lks_error *err)
{
    lks_checkpoint *c = create();
    const lks_status rc = lks_tensor_set_open(dir, &c->set, err);

    if (rc == LKS_OK)
        check_tied_head(c, dir, config);
    return bind_set(c, rc, dir, config, out, err);
}

lks_status lks_checkpoint_open_bare(const char *path, const char *header, lks_config *config,
                                    lks_checkpoint **out, lks_error *err)
{
    lks_checkpoint *c = create();
    const lks_status rc = lks_tensor_set_open_bare(path, header, &c->set, err);

    if (rc == LKS_OK)
        check_tied_head(c, LKS_BARE_NAME, config);
    return bind_set(c, rc, LKS_BARE_NAME, config, out, err);
}

lks_status lks_checkpoint_reopen(const char *dir, lks_file_names files, const lks_config *config,
                                 lks_checkpoint **out, lks_error *err)
{
    lks_checkpoint *c = create();
    bool has_all = files.count > 0;

    for (size_t i = 0; i < files.count; i++)
        has_all &= lks_file_exists(dir, files.items[i]);
    return bind_set(c,
                    has_all ? lks_tensor_set_open_files(dir, files.items, files.count, &c->set, err)
                            : lks_tensor_set_open(dir, &c->set, err),
                    dir, config, out, err);
}

void lks_checkpoint_close(lks_checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    lks_tensor_set_close(&checkpoint->set);
    for (uint32_t i = 0; i < checkpoint->n_numbers; i++)
        free(checkpoint->stored[i]);
    free(checkpoint->stored);
    free(checkpoint);
    count_open(-1);
}

void lks_checkpoint_drop_pages(const lks_checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->set.files.count; i++) {
        const lks_mapping *mapping = &checkpoint->set.files.items[i].mapping;

        madvise((void *)mapping->data, mapping->size, MADV_DONTNEED);
    }
}

const lks_stored *lks_checkpoint_stored(const lks_checkpoint *checkpoint, uint32_t tensor)
{
    return &checkpoint->stored[lks_first_expert_tensor(tensor)][tensor >> LKS_EXPERT_SHIFT];
}

const lks_tensor *lks_checkpoint_kv_scales(const lks_checkpoint *checkpoint, int layer, bool values)
{
    return checkpoint ? checkpoint->kv_scales[layer][values] : NULL;
}

lks_file_names lks_checkpoint_files(const lks_checkpoint *checkpoint)
{
    const size_t count = checkpoint->set.files.count;
    const lks_file_names names = {lks_alloc(count, sizeof(char *)), count};

    for (size_t i = 0; i < count; i++)
        names.items[i] = lks_strdup(checkpoint->set.files.items[i].name);
    return names;
}

lks_scheme lks_scheme_of(const lks_config *config, const lks_checkpoint *checkpoint, lks_role role,
                         int layer)
{
    if (!lks_count_tensors(config, role, layer))
        return (lks_scheme){0};
    return checkpoint ? checkpoint->stored[lks_tensor_number(role, layer)]->scheme
                      : lks_configured_scheme(config, role, layer);
}

lks_dtype lks_checkpoint_dtype(const lks_config *config, const lks_checkpoint *checkpoint)
{
    static const lks_role witnesses[] = {LKS_ROLE_Q, LKS_ROLE_DELTA_Q, LKS_ROLE_EMBEDDING};

    for (size_t i = 0; checkpoint && i < LKS_COUNT(witnesses); i++) {
        const lks_stored *m = checkpoint->stored[lks_tensor_number(witnesses[i], 0)];

        if (m && !m->packed.codes)
            return m->dtype;
    }
    return config->dtype;
}
