#include "launch/secrets.h"

#include <string.h>
#include <unistd.h>

#include "base/mem.h"

static const struct {
    const char *name;
    bool read_later; /* by a download, or by `bench --url` */
} variables[] = {
    {"LOCKSTEP_API_KEY", false}, {"VLLM_API_KEY", false}, {"LOCKSTEP_HF_TOKEN", false},
    {"OMPI_ARGV", false}, /* mpirun's copy of a rank's command line */
    {"OPENAI_API_KEY", true},    {"HF_TOKEN", true},      {"HUGGING_FACE_HUB_TOKEN", true},
};

bool lks_is_secret_variable(const char *entry)
{
    for (size_t i = 0; i < LKS_COUNT(variables); i++) {
        const size_t length = strlen(variables[i].name);

        if (strncmp(entry, variables[i].name, length) == 0 && entry[length] == '=')
            return true;
    }
    return false;
}

/* /proc shows the very bytes that the process was started with, whatever unsetenv does. */
static void overwrite(const char *secret)
{
    memset((char *)secret, '*', strlen(secret));
}

char *lks_secret_take(const char *secret)
{
    char *copy = lks_strdup(secret);

    overwrite(secret);
    return copy;
}

void lks_secrets_clear_environment(bool all)
{
    for (size_t i = 0; i < LKS_COUNT(variables); i++) {
        const char *value = getenv(variables[i].name);

        if (value && (all || !variables[i].read_later)) {
            overwrite(value);
            unsetenv(variables[i].name);
        }
    }
}
