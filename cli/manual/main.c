/* write_manual FORMAT <TEMPLATE >OUTPUT */
#include <string.h>

#include "cli/manual/manual.h"

static const char marker[] = "The build puts the commands and options here.";

static const struct {
    const char *name;
    void (*write)(FILE *out);
} formats[] = {{"man", lks_manual_man},
               {"bash", lks_manual_bash},
               {"zsh", lks_manual_zsh},
               {"fish", lks_manual_fish}};

static int fill_in(void (*write)(FILE *out))
{
    char *line = NULL;
    size_t capacity = 0;

    while (getline(&line, &capacity, stdin) > 0) {
        if (strstr(line, marker))
            write(stdout);
        else
            fputs(line, stdout);
    }
    free(line);
    return fflush(stdout) == 0 && !ferror(stdout) && !ferror(stdin) ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char **argv)
{
    for (size_t i = 0; argc == 2 && i < LKS_COUNT(formats); i++) {
        if (strcmp(argv[1], formats[i].name) == 0)
            return fill_in(formats[i].write);
    }
    fputs("Usage: write_manual man|bash|zsh|fish <TEMPLATE >OUTPUT\n", stderr);
    return EXIT_FAILURE;
}
