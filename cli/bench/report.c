#include "cli/bench/report.h"

#include <string.h>

FILE *lks_report_table(const char *output)
{
    return output && strcmp(output, "-") == 0 ? stderr : stdout;
}

static lks_status write_json(const json_t *report, lks_sink *sink, lks_error *err)
{
    char *text = json_dumps(report, JSON_INDENT(2) | JSON_REAL_PRECISION(6));

    if (!text)
        return lks_fail(err, LKS_EFULL, "out of memory for the report");
    lks_buf_printf(&sink->pending, "%s\n", text);
    free(text);
    LKS_TRY(lks_sink_drain(sink, err));
    return lks_sink_close(sink, err);
}

lks_status lks_report_finish(const json_t *report, lks_sink *sink, FILE *table, lks_error *err)
{
    if (sink->name)
        LKS_TRY(write_json(report, sink, err));
    if (fflush(table) != 0 || ferror(table))
        return lks_fail(err, LKS_EIO, "cannot write the table to standard output");
    return LKS_OK;
}
