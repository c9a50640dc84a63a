#include "cli/doctor/findings.h"

#include <ctype.h>
#include <stdarg.h>

static void print_line(FILE *out, const char *grade, const char *check, const char *text)
{
    fprintf(out, "%-9s%-15s", grade, check);
    /* Part of it may come from a driver or from mpirun. */
    for (; *text; text++)
        fputc(iscntrl((unsigned char)*text) ? ' ' : *text, out);
    fputc('\n', out);
    fflush(out);
}

void lks_found(lks_findings *f, lks_grade grade, const char *check, const char *remedy,
               const char *format, ...)
{
    static const char *const names[] = {[LKS_GRADE_OK] = "ok",
                                        [LKS_GRADE_SKIPPED] = "skipped",
                                        [LKS_GRADE_WARNING] = "warning",
                                        [LKS_GRADE_FAILURE] = "FAILED"};
    char text[2048];
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    f->warnings += grade == LKS_GRADE_WARNING;
    f->failures += grade == LKS_GRADE_FAILURE;
    print_line(f->out, names[grade], check, text);
    if (remedy)
        print_line(f->out, "", "  what to do:", remedy);
}
