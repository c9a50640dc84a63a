#include "model/successor.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "model/files.h"
#include "model/identity.h"

lks_status lks_config_identity(const char *dir, const char *overrides, uint64_t *out,
                               lks_error *err)
{
    lks_config config;

    LKS_TRY(lks_config_load_with(dir, overrides, &config, err));
    config.dtype = LKS_F32; /* A trainer may keep its weights in another. */

    lks_identity *identity = lks_identity_start(&config, NULL);

    *out = lks_identity_get(identity);
    lks_identity_destroy(identity);
    return LKS_OK;
}

lks_status lks_successor_check_config(const char *dir, const char *overrides, uint64_t identity,
                                      lks_error *err)
{
    struct stat status;
    uint64_t found;

    if (stat(dir, &status) != 0)
        return lks_fail(err, LKS_ENOTFOUND, "cannot read the folder %s: %s", dir, strerror(errno));
    if (!S_ISDIR(status.st_mode))
        return lks_fail(err, LKS_EINVAL, "%s is not a folder; name the one that holds it", dir);
    if (!lks_file_exists(dir, "config.json"))
        return LKS_OK;
    LKS_TRY(lks_config_identity(dir, overrides, &found, err));
    if (found != identity)
        return lks_fail(err, LKS_EINVAL,
                        "%s/config.json describes another model than the one being served; its "
                        "shapes, RoPE and quantisation can change only with a restart",
                        dir);
    return LKS_OK;
}

/* `found` is the config as opening the checkpoint has left it. */
static lks_status check_head(const lks_config *config, const lks_config *found,
                             lks_checkpoint **out, lks_error *err)
{
    if (found->features == config->features)
        return LKS_OK;
    lks_checkpoint_close(*out);
    *out = NULL;
    return lks_fail(err, LKS_EINVAL,
                    "the new head differs from the new embedding, but the model being served ties "
                    "them; that can change only with a restart");
}

lks_status lks_successor_open(const char *dir, const lks_config *config, lks_checkpoint **out,
                              lks_error *err)
{
    lks_config found = *config;

    LKS_TRY(lks_checkpoint_open(dir, &found, out, err));
    return check_head(config, &found, out, err);
}

lks_status lks_successor_open_received(const char *path, const char *header,
                                       const lks_config *config, lks_checkpoint **out,
                                       lks_error *err)
{
    lks_config found = *config;

    LKS_TRY(lks_checkpoint_open_bare(path, header, &found, out, err));
    return check_head(config, &found, out, err);
}
