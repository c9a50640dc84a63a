#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void lks_error_set(lks_error *err, lks_status status, const char *format, ...)
{
    char message[sizeof err->message]; /* An argument may be the old message. */
    va_list args;

    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    err->status = status;
    memcpy(err->message, message, strlen(message) + 1);
    err->field[0] = '\0';
}

lks_status lks_error_wrap(lks_error *err, const char *format, ...)
{
    char context[sizeof err->message / 2];
    const lks_error cause = *err;
    va_list args;

    va_start(args, format);
    vsnprintf(context, sizeof context, format, args);
    va_end(args);
    return lks_fail_field(err, cause.field, cause.status, "%s: %s", context, cause.message);
}

lks_status lks_error_blame(lks_error *err, const char *field)
{
    snprintf(err->field, sizeof err->field, "%s", field);
    return err->status;
}
