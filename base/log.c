#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>

enum { MAX_MESSAGE = 2048, MAX_NAME = 64, ESCAPE_WIDTH = 4 };

static void write_now(lks_log_level level, const char *line, size_t size)
{
    (void)level;
    fwrite(line, 1, size, stderr); /* One write, so that the ranks' lines do not mix. */
}

static lks_log_writer *log_writer = write_now;
static char log_name[MAX_NAME] = "lockstep";
static lks_log_level log_threshold = LKS_LOG_INFO;

void lks_log_setup(const char *name, lks_log_level threshold)
{
    snprintf(log_name, sizeof log_name, "%s", name);
    log_threshold = threshold;
}

void lks_log_set_writer(lks_log_writer *writer)
{
    log_writer = writer;
}

lks_log_level lks_log_threshold(void)
{
    return log_threshold;
}

bool lks_log_enabled(lks_log_level level)
{
    return level >= log_threshold;
}

static void put_line(lks_log_level level, const char *prefix, const char *message)
{
    char line[2 * MAX_NAME + ESCAPE_WIDTH * MAX_MESSAGE];
    size_t n = (size_t)snprintf(line, sizeof line, "%s", prefix);

    for (size_t i = 0; message[i] && i < MAX_MESSAGE; i++) {
        const unsigned char c = (unsigned char)message[i];

        if (c < ' ' || c == 0x7f)
            n += (size_t)snprintf(line + n, sizeof line - n, "\\x%02x", c);
        else
            line[n++] = (char)c;
    }
    line[n++] = '\n';
    log_writer(level, line, n);
}

void lks_log(lks_log_level level, const char *format, ...)
{
    static const char *const labels[] = {"debug: ", "", "warning: ", "error: "};
    char message[MAX_MESSAGE], prefix[2 * MAX_NAME];
    va_list args;

    if (!lks_log_enabled(level))
        return;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    snprintf(prefix, sizeof prefix, "%s: %s", log_name, labels[level]);
    put_line(level, prefix, message);
}

void lks_log_item(lks_log_level level, const char *text)
{
    if (lks_log_enabled(level))
        put_line(level, "  ", text);
}
