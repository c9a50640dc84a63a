/* One line a message on standard error. Safe from any thread.
 * Control characters are escaped, so that text from a user cannot forge a line. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/macros.h"

LKS_BEGIN_C

typedef enum { LKS_LOG_DEBUG, LKS_LOG_INFO, LKS_LOG_WARNING, LKS_LOG_ERROR } lks_log_level;

/* Call before starting threads. `name` starts each line ("lockstep", "rank 3") and is copied. */
void lks_log_setup(const char *name, lks_log_level threshold);

/* Takes each line, with its newline, in place of standard error. Set it before starting threads. */
typedef void lks_log_writer(lks_log_level level, const char *line, size_t size);
void lks_log_set_writer(lks_log_writer *writer);

lks_log_level lks_log_threshold(void);
bool lks_log_enabled(lks_log_level level);
void lks_log(lks_log_level level, const char *format, ...) LKS_PRINTF(2, 3);

/* An indented line that goes on with the message before it, as one item of a list. */
void lks_log_item(lks_log_level level, const char *text);

#define lks_debug(...) lks_log(LKS_LOG_DEBUG, __VA_ARGS__)
#define lks_info(...) lks_log(LKS_LOG_INFO, __VA_ARGS__)
#define lks_warn(...) lks_log(LKS_LOG_WARNING, __VA_ARGS__)

LKS_END_C
