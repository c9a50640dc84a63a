#include "launch/options.h"

#include "base/version.h"
#include "launch/hostfile.h"
#include "launch/words.h"

static lks_status check_address(const char *text, lks_error *err)
{
    lks_address address;

    return lks_address_parse(text, &address, err) == LKS_OK ? LKS_OK
                                                            : lks_error_wrap(err, "--coordinator");
}

static lks_status check_mpirun_args(const char *text, lks_error *err)
{
    lks_words words = {0};
    const lks_status rc = lks_words_split(text, &words, err);

    lks_words_free(&words);
    return rc == LKS_OK ? LKS_OK : lks_error_wrap(err, "--mpirun-args");
}

static lks_status demand_key(const char *what, lks_error *err)
{
    return lks_fail(err, LKS_EINVAL,
                    "%s needs --worker-key-file FILE; make one with 'lockstep keygen FILE', and "
                    "copy it to every host",
                    what);
}

lks_status lks_launch_check_coordinator(const lks_launch_options *options, bool in_job,
                                        lks_error *err)
{
    const bool places = options->hostfile || options->mpirun_args;

    if (in_job && (places || options->external || options->coordinator || options->key_file))
        return lks_fail(
            err, LKS_EINVAL,
            "mpirun has started the workers already, so --workers external, --hostfile, "
            "--mpirun-args, --coordinator and --worker-key-file do not apply");
    if (options->external && places)
        return lks_fail(err, LKS_EINVAL,
                        "--hostfile and --mpirun-args do not go with --workers external");
    if (options->external && !options->coordinator)
        return lks_fail(err, LKS_EINVAL, "--workers external needs --coordinator HOST:PORT");
    if (options->coordinator)
        LKS_TRY(check_address(options->coordinator, err));
    if (!options->key_file && (options->hostfile || options->coordinator))
        return demand_key(options->hostfile ? "--hostfile" : "--coordinator", err);
    return options->mpirun_args ? check_mpirun_args(options->mpirun_args, err) : LKS_OK;
}

lks_status lks_launch_check_worker(const lks_launch_options *options, lks_error *err)
{
    static const char local[] = "ipc://";

    if (!options->coordinator)
        return lks_fail(err, LKS_EINVAL, "--coordinator is missing");
    if (!options->key_file && strncmp(options->coordinator, local, strlen(local)) == 0)
        return LKS_OK;
    LKS_TRY(check_address(options->coordinator, err));
    return options->key_file ? LKS_OK : demand_key("--coordinator", err);
}

lks_status lks_launch_read_files(lks_launch_options *options, lks_error *err)
{
    if (options->key_file)
        LKS_TRY(lks_keys_load(options->key_file, &options->keys, err));
    return options->hostfile ? lks_hostfile_read(options->hostfile, &options->hosts, err) : LKS_OK;
}

lks_status lks_launch_tcp(const lks_launch_options *options, lks_tcp *out, lks_error *err)
{
    *out = (lks_tcp){.address.host = "0.0.0.0",
                     .keys = options->keys,
                     .timeout = options->heartbeat_timeout,
                     .build = lks_build_id,
                     .ticket = (uint32_t)options->ticket};
    if (options->coordinator)
        LKS_TRY(lks_address_parse(options->coordinator, &out->address, err));
    /* Workers read the file as they start, so a coordinator that starts them must follow it. */
    return options->external ? LKS_OK : lks_keys_load(options->key_file, &out->keys, err);
}

int lks_start_timeout(const lks_launch_options *options)
{
    return options->start_timeout || options->external ? options->start_timeout : LKS_START_TIMEOUT;
}
