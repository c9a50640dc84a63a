/* What both forms of `bench` do with --output. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "cli/sink.h"

/* Where the table goes: standard output, unless `output`, which may be NULL, sends the JSON there.
 */
FILE *lks_report_table(const char *output);

/* Writes the report and closes the sink, if it was opened. Then checks that the table was written.
 */
lks_status lks_report_finish(const json_t *report, lks_sink *sink, FILE *table, lks_error *err);
